#include "lowering/schedule/operands/Pages.h"

namespace attnc {

std::pair<Expr, Expr> locateKey(KernelBuilder &b, const Sequence &sequence, const Expr &key,
                                const Expr &isRead) {
  HostOperand table = b.host[Role::PageTable];
  Expr pageSize = b.arg32(b.host[Role::K].size(2)), entry = key / pageSize;
  Expr address = b.arg64(table.address()) + bytesAlong(b, table, 0, sequence.index) +
                 bytesAlong(b, table, 1, entry);
  return {b.loadInput(address, isRead, b.i32(-1)), key - entry * pageSize};
}

Expr PagedTile::seenBits(KernelBuilder &b, const Expr &word, const Expr &isRead) const {
  return b.load(plan.seenWord(b, item.sequence.index, item.head, firstKey / plan.inner.block, word),
                isRead & isPartial, b.i32(-1));
}

Expr PagedTile::isWhole(KernelBuilder &b) const {
  Expr isInside = keys >= plan.inner.block;
  if (!plan.seenKeys)
    return isInside;
  Expr word = b.lanes();
  return isInside &
         ~b.any(unequal(seenBits(b, word, isInside & (word < plan.seenWordsPerTile())), -1));
}

Expr PagedTile::addresses(KernelBuilder &b, Role matrix, Value buffer,
                          const Expr &firstColumn) const {
  HostOperand cache = b.host[matrix];
  Expr skipped = (b.i32(firstColumn) * (program.widens(matrix) ? 1 : program.elementBytes())).i64();
  Expr count = min(keys, plan.inner.block);
  if (!program.isPaged()) {
    Expr row = b.gatheredRows(buffer);
    return select(row < count,
                  rowAddress(b, matrix, item.sequence, item.kvHead, firstKey + row) + skipped, 0);
  }
  Expr origin = b.arg64(cache.address()) + bytesAlong(b, cache, 1, item.kvHead) + skipped;
  Expr nans(b, tile::NanRowOp::create(b));
  return map({b.gatheredRows(buffer)},
             [&](ArrayRef<Expr> v) {
               Expr row = v[0];
               auto [page, inPage] = locateKey(b, item.sequence, firstKey + row, row < count);
               Expr isRead = row < count;
               if (plan.seenKeys)
                 isRead = isRead & unequal((seenBits(b, row / 32, row < count) >> row % 32) & 1, 0);
               Expr offset = bytesAlong(b, cache, 0, page) + bytesAlong(b, cache, 2, inPage);
               return Exprs{select(isRead, select(isInCache(b, page), origin + offset, nans), 0)};
             })
      .front();
}

PageSource::PageSource(KernelBuilder &b, const Program &program, Role matrix, Value buffer,
                       bool once)
    : b(b), matrix(matrix), buffer(buffer), once(once) {
  if (program.widens(matrix))
    return;
  // The swizzle repeats after this many rows.
  constexpr int64_t kFewestRows = 8;
  HostOperand cache = b.host[matrix];
  int64_t rows = cast<tile::BufferType>(buffer.getType()).getRows();
  for (int64_t tried = kFewestRows; rows % tried == 0; tried *= 2)
    run = max(run, (1 - (cache.size(2) / tried * tried < cache.size(2))) * tried);
  run = run * (0 < cache.size(0));
  TensorMapOf<Host> layout = describeMatrix(b.host, matrix, buffer);
  layout.box[1] = max(run, kFewestRows);
  map = b.tensorMap(layout);
}

void PageSource::load(const Ring &ring, const Expr &use, const PagedTile &tile,
                      const Expr &firstColumn, function_ref<void()> acquire) const {
  auto gather = [&] {
    Expr addresses = tile.addresses(b, matrix, buffer, firstColumn);
    acquire();
    ring.gather(use, addresses, columnsOf(tile.program, matrix) - b.i32(firstColumn), buffer,
                tile.program.widens(matrix));
  };
  if (!map) {
    gather();
    return;
  }
  Expr row = b.lanes() * b.arg32(run), hasRuns = b.arg32(run) > 0;
  Expr isRun = hasRuns & (row < min(tile.keys, tile.plan.inner.block));
  auto [page, inPage] = locateKey(b, tile.item.sequence, tile.firstKey + row, isRun);
  auto copy = [&] {
    acquire();
    ring.copyRuns(use, map, {inPage, tile.item.kvHead, page, {}, firstColumn, once}, b.arg32(run),
                  buffer);
  };
  b.when(hasRuns & tile.isWhole(b) & ~b.any(isRun & ~isInCache(b, page)), {}, copy, gather);
}

} // namespace attnc
