// A side route is a second schedule within a variant, which takes over the calls that suit it.
#ifndef ATTNC_LOWERING_ROUTES_ROUTES_H
#define ATTNC_LOWERING_ROUTES_ROUTES_H

#include "lowering/Schedule.h"

namespace attnc {

/// If a simplified program's score only adds a tensor that all heads share: a copy without the
/// score, whose mask shows just the pairs at their RowPeaks. Otherwise null.
OwningOpRef<ModuleOp> withBooleanMask(ModuleOp program);

/// Gives `main` a route through that copy, for calls whose tensor proves on the device to be no
/// more than a mask. Both programs have been expanded.
void addBooleanRoute(Scheduled &main, ModuleOp program, ModuleOp boolean);

/// Gives the forward pass of a window a route with the tall tiles of causal attention, for calls in
/// which the host sees that the window is wide. `main` must have its terms.
void addTallRoute(Scheduled &main, ModuleOp program, const Tiles &wanted);

} // namespace attnc

#endif
