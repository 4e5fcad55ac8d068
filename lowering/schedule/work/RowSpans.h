// Finds the rows of a plan of runs that may visit a tile, without a look at each row.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_ROWSPANS_H
#define ATTNC_LOWERING_SCHEDULE_WORK_ROWSPANS_H

#include "lowering/schedule/builder/KernelBuilder.h"

namespace attnc {

struct Plan;

/// For each 32 rows of a table, and each 32 of those groups: the first tile that any row visits,
/// and the end of the last.
class RowSpans {
public:
  /// Takes its place in `memory`.
  RowSpans(const Plan &plan, Formulas &host, Regions &memory);

  Kernel buildKernel(ModuleOp module, StringRef name, const Plan &plan, Formulas &host) const;

  /// The first of a table's rows from `row` on that may visit a tile from `firstTile` to
  /// `lastTile`, or a number from `end` on. All arguments are scalars.
  Expr nextRow(KernelBuilder &b, const Expr &table, Expr row, const Expr &end,
               const Expr &firstTile, const Expr &lastTile) const;

private:
  static constexpr int64_t kGroup = tile::kWarpThreads, kWideGroup = kGroup * kGroup;

  Host wideGroups, address;

  /// `size` is either of the groups'.
  Expr spanAt(KernelBuilder &b, const Expr &table, int64_t size, const Expr &group) const;
};

} // namespace attnc

#endif
