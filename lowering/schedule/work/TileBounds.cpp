#include "lowering/schedule/work/TileBounds.h"

#include "lowering/schedule/program/Tokens.h"

namespace attnc {

using tile::Combiner;

TilePlace TileBounds::locate(KernelBuilder &b, const Tiling &tiling, const Expr &unit) const {
  Expr slots = b.arg32(tiling.slots(b.host)), table = unit / slots;
  Expr batchTables = b.arg32(plan.batchTables);
  Tiling::Tile tile = tiling.locate(b, table % batchTables, unit % slots);
  return {table, tile, plan.siteOf(tile.sequence, table / batchTables)};
}

Expr TileBounds::summaryAddress(KernelBuilder &b, attn::Axis axis, const Expr &unit,
                                size_t word) const {
  int64_t slotBytes = 16 * std::ssize(resultsOf(program.summary(axis)));
  return b.arg64(plan.summaries[static_cast<size_t>(axis)]) + unit.i64() * slotBytes + 8 * word;
}

Host TileBounds::addSummaryRoles(KernelBuilder &b) const {
  Host most = 0;
  for (attn::Axis axis : {attn::Axis::Q, attn::Axis::Kv}) {
    Block *function = program.summary(axis);
    if (!function)
      continue;
    const Tiling &tiling = plan.along(axis);
    Host units = plan.tables() * tiling.slots(b.host);
    most = max(most, units);
    addWarpRole(b, stringifyAxis(axis), units, [&](const Expr &unit, const Expr &) {
      TilePlace place = locate(b, tiling, unit);
      const Sequence &sequence = place.tile.sequence;
      b.when(place.tile.rows > 0, {}, [&] {
        Expr along = positionsAcross(sequence.along(axis).offset + place.tile.firstRow,
                                     b.lanesFor(tiling.block), place.tile.rows);
        Exprs values = map({along}, [&](ArrayRef<Expr> v) {
          return Inliner(b, program, function, place.site,
                         {sequence.index, place.site.head, v[0], v[0]})
              .results();
        });
        for (auto [index, value] : llvm::enumerate(values)) {
          b.store(b.reduce(Combiner::Min, value), summaryAddress(b, axis, unit, 2 * index), true);
          b.store(b.reduce(Combiner::Max, value), summaryAddress(b, axis, unit, 2 * index + 1),
                  true);
        }
      });
    });
  }
  return ceilDiv(most, kWarpsPerBlock);
}

Exprs TileBounds::of(KernelBuilder &b, const TilePlace &place, const Expr &row, const Expr &column,
                     const Expr &live) const {
  const Site &site = place.site;
  Expr firstRow = site.rows().offset + place.tile.firstRow;
  return map({column, live}, [&](ArrayRef<Expr> v) {
    const Extent &columns = site.columns();
    Expr first = select(v[1], v[0], 0) * plan.inner.block;
    std::array ofRows = {firstRow, firstRow + place.tile.rows - 1},
               ofColumns = {columns.offset + first,
                            columns.offset + min(first + plan.inner.block, columns.length) - 1};
    bool spansBricks = program.positionBounds && plan.inner.block > TokenOrder::kBrickRows;
    if (spansBricks) {
      ofRows = positionsAround(b, site.rows(), ofRows[0], ofRows[1]);
      ofColumns = positionsAround(b, columns, ofColumns[0], ofColumns[1]);
    }
    Exprs arguments = site.pair(site.head, ofRows[0], ofColumns[0]);
    arguments.append(site.ordered(ofRows[1], ofColumns[1]));
    // Such a range may have padding, so it is never full.
    if (spansBricks)
      return Exprs{b.boolean(false),
                   Inliner(b, program, program.positionBounds, site, arguments).result(1)};
    Exprs units = site.ordered(row, place.table * b.arg32(plan.inner.slots(b.host)) +
                                        plan.inner.firstSlot(b, site.sequence) + v[0]);
    for (auto [axis, unit] : llvm::zip(std::array{attn::Axis::Q, attn::Axis::Kv}, units))
      if (Block *summary = program.summary(axis))
        for (size_t word = 0; word < 2 * resultsOf(summary).size(); ++word)
          arguments.push_back(b.load(summaryAddress(b, axis, unit, word), v[1], b.i64(0)));
    return Inliner(b, program, program.maskBounds, place.site, arguments).results();
  });
}

} // namespace attnc
