// Chooses a schedule and tiles that fit, or explains why the user's do not.
#ifndef ATTNC_LOWERING_PLANNER_PLANNER_H
#define ATTNC_LOWERING_PLANNER_PLANNER_H

#include "lowering/schedule/backward/Backward.h"
#include "lowering/schedule/forward/Forward.h"

namespace attnc {

/// Fills in the fields of `wanted` that are 0, and never changes the others. Throws an Error.
ForwardConfigs planForward(const Program &program, const Tiles &wanted);
/// Likewise. The tiles are those of the kernel that gives dK.
BackwardConfig planBackward(const Program &program, const Tiles &wanted);

} // namespace attnc

#endif
