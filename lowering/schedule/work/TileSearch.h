// Finds the tiles of a long row that a mask may leave visible, deciding ranges of them at once.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_TILESEARCH_H
#define ATTNC_LOWERING_SCHEDULE_WORK_TILESEARCH_H

#include "lowering/schedule/work/TileBounds.h"

namespace attnc {

/// A warp bounds the mask on 32 ranges at once, and divides each undecided one into 32 more. A
/// range is bounded as one wide tile would be.
class TileSearch {
public:
  TileSearch(const Program &program, const Plan &plan);

  /// The tiles of the widest range.
  static constexpr int64_t kWidest = Plan::kRangeTiles.back();

  /// As addWarpRole, for a kernel that searches. Gives the blocks that it needs.
  static Host addRole(KernelBuilder &b, StringRef title, const Host &units,
                      function_ref<void(Expr unit, Expr warp)> body);

  /// Appends the kernel that gives ranges their summaries from those of tiles, if there are any.
  void addSummaryKernel(ModuleOp module, StringRef name, Kernel::Stage stage, const Host &isNeeded,
                        Formulas &host, std::vector<Kernel> &kernels) const;

  struct Visitor {
    KernelBuilder::Carried carried;
    /// A tile in which the mask may hold for some pair.
    function_ref<void(const Expr &tile)> undecided;
    /// Optional: takes the tiles in which it holds for all pairs instead.
    function_ref<void(const Expr &first, const Expr &count)> held;
    /// Optional: the search may stop once this is false.
    function_ref<Expr()> goesOn;
  };
  /// Visits a row's tiles in order. `first` is a multiple of kWidest, and so is `end` unless it is
  /// the sequence's.
  void search(KernelBuilder &b, const TilePlace &place, const Expr &row, const Expr &first,
              const Expr &end, const Visitor &visitor) const;

private:
  const Program &program;
  /// The plan, and then copies whose tiles are its ranges.
  SmallVector<Plan, 0> levels;
};

} // namespace attnc

#endif
