// Joins a second schedule of a pass to the first.
#ifndef ATTNC_LOWERING_ROUTES_SIDEROUTE_H
#define ATTNC_LOWERING_ROUTES_SIDEROUTE_H

#include "dialect/tile/TileOps.h"
#include "lowering/Schedule.h"
#include "lowering/schedule/builder/Host.h"

namespace attnc {

/// A call runs only one of the two, so they share the workspace. The side's plan is no part of the
/// caller's: each call that takes the side makes it, further on in the workspace.
class SideRoute {
public:
  /// Whether both can be one PTX module, and neither runs in rounds.
  static bool canJoin(const Scheduled &main, const Scheduled &side);
  /// `isLarge` gives 1 for calls whose shapes can repay the side, and then for all larger ones.
  /// Others take neither its kernels nor its memory.
  SideRoute(Scheduled &main, Scheduled side, function_ref<Host(Formulas &)> isLarge);

  /// Those of the joined variant.
  Formulas host;
  /// It hands out what follows both workspaces.
  Regions workspace;

  /// Values for formulas of the side that mean nothing to the runtime.
  using Known = std::map<Formula, Host>;
  /// Puts the side's kernels first, with a prefix to their names. They run in the large calls where
  /// `isWanted` is 1 and that are within the side's limits. Gives 1 for those.
  Host join(StringRef prefix, Host isWanted, int64_t mostPlanBytes, Known known = {});

  // These come after that.
  /// Visits the kernels of both routes. The main plan and the checks of indices are of neither.
  void forEachKernel(function_ref<void(tile::KernelOp, Kernel &, bool isOfSide)> visit);
  /// `first` describes the kernels that have been added to the module, which run before all others.
  void finish(ArrayRef<Kernel> first = {});

private:
  Scheduled &main;
  Scheduled side;
  Host isLarge;

  /// One of the side's formulas among `host`. It adds to `known`.
  Host import(FormulaId id, Known &known);
};

} // namespace attnc

#endif
