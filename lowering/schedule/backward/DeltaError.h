// Decides from a small sample of the data whether a tile of queries needs the exact delta.
//
// Rounding O moves a row's delta in proportion to |O|, and so its dQ by that times the weighted
// mean of its keys. Unfused attention rounds each pair instead, and those errors average out over
// the keys. The first error is the larger where rows have nearly the same O, or see nearly one key.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_DELTAERROR_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_DELTAERROR_H

#include "lowering/schedule/program/Program.h"

namespace attnc {

/// What a warpgroup sums its sample in.
struct SampleMemory {
  Value words;
  Expr warpgroup;
  /// With dropout, each row's sum of the squares of O.
  Expr squares;

  static Value allocate(KernelBuilder &b, const Program &program, int64_t warpgroups);
};

/// For a warpgroup, of which only the first warp gets the answer. The tile has tile::kMmaRows
/// queries, of which the first is real.
Expr wouldDeltaErrorShow(KernelBuilder &b, const Program &program, const SampleMemory &memory,
                         const Sequence &sequence, const Expr &head, const Expr &firstRow,
                         bool learnsPairs = false);

} // namespace attnc

#endif
