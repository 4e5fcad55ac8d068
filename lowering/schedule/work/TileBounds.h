// A mask on intervals, a whole tile at once, and the summaries of its tensors that this needs.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_TILEBOUNDS_H
#define ATTNC_LOWERING_SCHEDULE_WORK_TILEBOUNDS_H

#include "lowering/schedule/work/Plan.h"

namespace attnc {

/// One slot of one of a plan's tables.
struct TilePlace {
  Expr table;
  Tiling::Tile tile;
  Site site;
};

/// Positions across a tile's rows or columns. Spare lanes repeat the last.
inline Expr positionsAcross(const Expr &first, const Expr &steps, const Expr &count) {
  return first + min(steps, count - 1);
}

struct TileBounds {
  const Program &program;
  const Plan &plan;

  /// `unit` counts slots through all tables.
  TilePlace locate(KernelBuilder &b, const Tiling &tiling, const Expr &unit) const;

  bool needsSummaries() const {
    return program.summary(attn::Axis::Q) || program.summary(attn::Axis::Kv);
  }
  /// Adds the roles that write them, and gives the blocks that the kernel needs.
  Host addSummaryRoles(KernelBuilder &b) const;

  /// Whether the mask holds for all pairs of each `live` lane's tile, and whether it may for any.
  /// `row` is the place's unit.
  Exprs of(KernelBuilder &b, const TilePlace &place, const Expr &row, const Expr &column,
           const Expr &live) const;

private:
  Expr summaryAddress(KernelBuilder &b, attn::Axis axis, const Expr &unit, size_t word) const;
};

} // namespace attnc

#endif
