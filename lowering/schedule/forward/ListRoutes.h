// The host's choice among the forward kernels of a program with lists for each query.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_LISTROUTES_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_LISTROUTES_H

#include "lowering/schedule/forward/Forward.h"
#include "lowering/schedule/work/InvertedLists.h"

namespace attnc {

/// It estimates each route's time from the shapes. `inverted` is null where there is no ByBlocks.
/// The survey takes its place in `memory`.
ListRoute chooseRoute(const Program &program, const ForwardConfigs &configs,
                      const InvertedLists *inverted, Regions &memory, Formulas &host);

} // namespace attnc

#endif
