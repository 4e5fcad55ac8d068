// Which pairs add to one element of a learned gradient, and which kernel sums them.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_LEARNEDREADS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_LEARNEDREADS_H

#include "lowering/schedule/program/Program.h"

namespace attnc {

/// What chooses the element that a score reads, beside the sequence and the head.
enum class ReadShape : uint8_t {
  /// The query, or nothing.
  Query,
  Key,
  /// kv - q.
  Diagonal,
  /// The last two indices are `q` and `kv` themselves. A dimension may still have size 1 in a call.
  Pair,
  Other
};

/// Of a fetch or a read in the program's score.
ReadShape shapeOf(const Program &program, Operation *read);

/// Whether a differentiated score's slope by `s` may differ between the pairs of one head.
bool slopeVariesInHead(const Program &program);

/// Shares out a score's learned reads.
struct LearnedRoute {
  /// Leaves them all to LearnedTerms.h, which serves every schedule.
  static LearnedRoute general(const Program &program);
  static LearnedRoute onWgmma(const Program &program);

  /// Measured in the pass over keys, and added in the pass over queries, after the exact delta.
  SmallVector<Operation *> inGeneral;
  /// Otherwise the pass over queries comes first, and finds the exact delta on its way. It sums
  /// `byQueries`, and measures `byKeys` for the pass over keys.
  SmallVector<Operation *> byQueries, byKeys;
  /// Each is its parameter's only read, and has the kernel of LearnedPairs.h.
  SmallVector<attn::FetchOp> pairs;

  bool startsWithQueries() const { return !byQueries.empty() || !byKeys.empty(); }
  bool sumsDiagonals() const {
    return llvm::any_of(byKeys,
                        [](Operation *read) { return cast<attn::FetchOp>(read).getDiagonal(); });
  }
  bool needsQueryPass() const { return startsWithQueries() || !inGeneral.empty(); }
};

} // namespace attnc

#endif
