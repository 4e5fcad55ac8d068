// Chooses tiles that fit, or explains why the user's do not.
#ifndef ATTNC_LOWERING_PLANNER_PLANNER_H
#define ATTNC_LOWERING_PLANNER_PLANNER_H

#include "lowering/schedule/HopperBackward.h"
#include "lowering/schedule/HopperForward.h"

namespace attnc {

/// Fills in the fields of `wanted` that are 0, and never changes the others. Throws an Error.
ForwardConfig planForward(const Program &program, int32_t arch, const Tiles &wanted);
/// Likewise. The tiles are those of the first pass, which gives dK.
SmallVector<BackwardPass> planBackward(const Program &program, int32_t arch, const Tiles &wanted);

} // namespace attnc

#endif
