// The main kernel of ListedBackward.h, on mma.sync.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_LISTEDPASS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_LISTEDPASS_H

#include "lowering/schedule/backward/LearnedSums.h"
#include "lowering/schedule/work/TileLists.h"

namespace attnc {

struct ListedWork {
  const Program &program;
  const Tiles &tiles;
  const TileLists &lists;
  const Deltas &deltas;
  const LearnedSums &learned;
  const GradientSums &dq, &dk, &dv;

  /// dQ's rows are gathered, so its sums lie row by row.
  Expr dqRowAt(KernelBuilder &b, const Sequence &sequence, const Expr &head,
               const Expr &query) const {
    return dq.addressOf(b, sequence, head, query & -tile::kSumsBlock) +
           (query % tile::kSumsBlock * (dq.bandBytes() / tile::kSumsBlock)).i64();
  }
};

int64_t sharedBytesOfListedPass(const Program &program, const Tiles &tiles);
Kernel buildListedPass(ModuleOp module, const ListedWork &work, Formulas &host);

} // namespace attnc

#endif
