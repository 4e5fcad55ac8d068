// How a backward pass divides the work on each tile of rows among blocks, if the tiles are few.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_SPLITTING_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_SPLITTING_H

#include "lowering/schedule/backward/Backward.h"

namespace attnc {

struct Splitting {
  /// `taken` is the bytes of dQ's sums, which come out of the same budget.
  Splitting(const Program &program, const BackwardPass &pass, const Plan &plan, const Host &taken,
            Formulas &host);

  /// Of the gradients that the pass keeps in registers. They have no address until `place`.
  SmallVector<GradientSums, 3> parts;
  Splits splits;
  /// Tiles of partial sums: enough for every smaller call too, which may be split further.
  Host reservedTiles;

  /// Gives the bytes that the parts need from `address` on.
  Host place(const Host &address);

private:
  Host bytes;
};

} // namespace attnc

#endif
