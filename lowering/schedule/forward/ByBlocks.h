// The forward pass by blocks of keys, where each query has its own lists. A block of threads holds
// a piece of K and V, and gathers the rows of Q that list it, so that it computes no other pairs. A
// row gets a partial result from each of its pieces, and a second kernel merges those in order.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_BYBLOCKS_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_BYBLOCKS_H

#include "lowering/schedule/work/InvertedLists.h"

namespace attnc {

class ByBlocks {
public:
  /// The keys of a piece, if it serves the program.
  static std::optional<int64_t> planPiece(const Program &program);

  ByBlocks(const Program &program, int64_t pieceKeys, Formulas &host);

  InvertedLists lists;

  void reserve(const ListSurvey &survey, Regions &memory, Regions &workspace, Formulas &host);
  /// The two kernels of a round.
  Kernel buildPass(ModuleOp module, Formulas &host) const;
  Kernel buildMerge(ModuleOp module, Formulas &host) const;
  /// Whether the merge found a row not to be finite.
  Expr isSpoilt(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &query,
                const Expr &isReal) const;

private:
  friend class BlockPass;
  /// A partial's sums are fp16, scaled by a power of two. Its header has the running maximum and
  /// the total as in a Split, and then what undoes that scale.
  static constexpr int64_t kHeaderBytes = 16;

  const Program &program;
  /// Addresses. The last has a byte for each row.
  Host headers, sums, spoilt;

  Expr headerAt(KernelBuilder &b, const Expr &partial) const {
    return b.arg64(headers) + partial.i64() * kHeaderBytes;
  }
  Expr sumsAt(KernelBuilder &b, const Expr &partial) const {
    return b.arg64(sums) + partial.i64() * (2 * program.vHeadDim());
  }
};

} // namespace attnc

#endif
