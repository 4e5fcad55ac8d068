// The search for the tiles of the forward kernel for wide heads.
#ifndef ATTNC_LOWERING_PLANNER_WGMMAWIDE_H
#define ATTNC_LOWERING_PLANNER_WGMMAWIDE_H

#include "lowering/planner/Planner.h"

namespace attnc {

bool suitsWgmmaWide(const Program &program, const Tiles &wanted);
ForwardConfigs planWgmmaWide(const Program &program, const Tiles &wanted);

} // namespace attnc

#endif
