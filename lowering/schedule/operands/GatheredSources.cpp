#include "lowering/schedule/operands/GatheredSources.h"

#include "runtime/ScaledRow.h"

namespace attnc {

void GatheredSource::acquireWithScales(const Expr &use, const Tile &tile,
                                       function_ref<void()> acquire) const {
  KernelBuilder &b = setting.b;
  const TileRing &ring = setting.ring;
  if (!ring.scales) {
    acquire();
    return;
  }
  Exprs scales;
  if (setting.program.hasScaledRows()) {
    Expr first =
        keysOf(tile).addresses(b, ring.matrix, ring.buffer, ScaledRow::scaleAt(ring.firstColumn));
    for (int64_t group = 0; group < ring.scaleGroups; ++group)
      scales.push_back(b.loadInput(first + 4 * group, unequal(first, 0), b.f32(0)));
  } else {
    scales.push_back(keysOf(tile).scales(b, ring.matrix, ring.buffer));
  }
  acquire();
  // Spare lanes have a scale of 0, and put it after all rows.
  int64_t rows = ring.type().getRows();
  Expr row = b.gatheredRows(ring.buffer),
       spare = cast<tile::WordsType>(ring.scales.getType()).getCount() - 1;
  for (auto [group, scale] : llvm::enumerate(scales))
    b.write(scale.bitcast(b.getI32Type()), ring.scales,
            select(row < rows, (ring.slot(use) * ring.scaleGroups + group) * rows + row, spare));
  // One lane announces the stage for all.
  b.syncGroup(ring.matrix == Role::K ? 6 : 7);
}

void GatheredSource::load(const Expr &use, const Tile &tile, function_ref<void()> acquire) const {
  KernelBuilder &b = setting.b;
  const TileRing &ring = setting.ring;
  Expr addresses = keysOf(tile).addresses(b, ring.matrix, ring.buffer, firstColumn);
  Expr columns = columnsOf(setting.program, ring.matrix) - b.i32(firstColumn);
  if (ring.type().getElementBytes() == 1) {
    acquireWithScales(use, tile, acquire);
    ring.gather(use, addresses, columns, ring.buffer, {}, {}, 0, setting.program.hasScaledRows());
    return;
  }
  Expr scales = keysOf(tile).scales(b, ring.matrix, ring.buffer);
  acquire();
  ring.gather(use, addresses, columns, ring.buffer, setting.program.widenedFormat(ring.matrix),
              scales, scaledColumnsOf(setting.program, ring.matrix));
}

PagedSource::PagedSource(const Setting &setting) : GatheredSource(setting) {
  // The swizzle repeats after this many rows.
  constexpr int64_t kFewestRows = 8;
  KernelBuilder &b = setting.b;
  const TileRing &ring = setting.ring;
  HostOperand cache = b.host[ring.matrix];
  // A brick's tokens are consecutive only along its last axis.
  int64_t rows = ring.type().getRows();
  if (b.host.order)
    rows = std::min<int64_t>(rows, b.host.order->axes.back().brick);
  for (int64_t tried = kFewestRows; rows % tried == 0; tried *= 2)
    run = max(run, (1 - (cache.size(2) / tried * tried < cache.size(2))) * tried);
  run = run * (0 < cache.size(0)) * isAlignedForTma(b.host, ring.matrix, ring.buffer);
  TensorMapOf<Host> layout = describeMatrix(b.host, ring.matrix, ring.buffer);
  layout.box[1] = max(run, kFewestRows);
  map = b.tensorMap(layout);
}

PagedSource::Runs PagedSource::runsOf(const Tile &tile) const {
  KernelBuilder &b = setting.b;
  Expr row = b.lanes() * b.arg32(run), hasRuns = b.arg32(run) > 0;
  Expr isRun = hasRuns & (row < min(tile.rows, setting.plan.inner.block));
  auto [page, inPage] = locateKey(b, item->sequence, tile.firstRow, isRun, row);
  Expr isInPage = isInCache(b, page);
  if (b.host.order)
    isInPage = isInPage & (inPage <= b.arg32(b.host[Role::K].size(2) - run));
  return {isRun, page, inPage, hasRuns & keysOf(tile).isWhole(b) & ~b.any(isRun & ~isInPage)};
}

void PagedSource::load(const Expr &use, const Tile &tile, function_ref<void()> acquire) const {
  KernelBuilder &b = setting.b;
  Runs runs = runsOf(tile);
  auto copy = [&] {
    acquireWithScales(use, tile, acquire);
    setting.ring.copyRuns(
        use, map, {runs.inPage, item->kvHead, runs.page, {}, firstColumn, setting.readsOnce},
        b.arg32(run), setting.ring.buffer);
  };
  b.when(runs.serveTile, {}, copy, [&] { GatheredSource::load(use, tile, acquire); });
}

void PagedSource::prefetch(const Tile &tile) const {
  Runs runs = runsOf(tile);
  forLanes(setting.b, runs.isReal & runs.serveTile, {}, [&](const Lane &lane) {
    Box{lane(runs.inPage), item->kvHead, lane(runs.page)}.prefetch(map, setting.ring.buffer);
  });
}

Expr ByteSource::isCopied(const Tile &tile) const {
  KernelBuilder &b = setting.b;
  return (b.arg32(isAlignedForTma(b.host, setting.ring.matrix, setting.ring.buffer)) > 0) &
         (tile.rows > 0);
}

Box ByteSource::boxOf(const Tile &tile) const {
  Box box = matrix.originOf(item->sequence, item->kvHead).from(firstColumn).below(tile.firstRow);
  box.once = setting.readsOnce;
  return box;
}

void ByteSource::load(const Expr &use, const Tile &tile, function_ref<void()> acquire) const {
  auto copy = [&] {
    acquireWithScales(use, tile, acquire);
    matrix.copy(setting.ring, use, boxOf(tile));
  };
  setting.b.when(isCopied(tile), {}, copy, [&] { GatheredSource::load(use, tile, acquire); });
}

void ByteSource::prefetch(const Tile &tile) const {
  setting.b.when(isCopied(tile), {}, [&] { matrix.prefetch(boxOf(tile)); });
}

} // namespace attnc
