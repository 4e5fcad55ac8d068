#include "lowering/schedule/operands/Pages.h"

#include "lowering/schedule/operands/Quantised.h"

namespace attnc {

std::pair<Expr, Expr> locateKey(KernelBuilder &b, const Sequence &sequence, const Expr &first,
                                const Expr &isRead, const Expr &step) {
  auto [key, isReal] = b.host.order ? tokenAt(b, sequence.kv, first, step)
                                    : Token{step.isNull() ? first : first + step, b.boolean(true)};
  HostOperand table = b.host[Role::PageTable];
  Expr pageSize = b.arg32(b.host[Role::K].size(2)), entry = key / pageSize;
  Expr address = b.arg64(table.address()) + bytesAlong(b, table, 0, sequence.index) +
                 bytesAlong(b, table, 1, entry);
  return {b.loadInput(address, isRead & isReal, b.i32(-1)), key - entry * pageSize};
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
  int64_t bytes = program.widens(matrix) ? 1 : program.elementBytes();
  return rowsOf(b, matrix, buffer, (b.i32(firstColumn) * bytes).i64());
}

Expr PagedTile::scales(KernelBuilder &b, Role matrix, Value buffer) const {
  if (!program.hasTokenScales())
    return {};
  Expr places = rowsOf(b, scaleRole(matrix), buffer, b.i64(0));
  return b.loadInput(places, unequal(places, 0), b.f32(0));
}

Expr PagedTile::rowsOf(KernelBuilder &b, Role tensor, Value buffer, const Expr &skipped) const {
  HostOperand cache = b.host[tensor];
  Expr count = min(keys, plan.inner.block);
  auto keyOf = [&](const Expr &row) {
    return listed ? listed->keyAt(firstKey, row) : firstKey + row;
  };
  if (!program.isPaged()) {
    Expr row = b.gatheredRows(buffer);
    return select(row < count,
                  rowAddress(b, tensor, item.sequence, item.kvHead, keyOf(row)) + skipped, 0);
  }
  Expr origin = b.arg64(cache.address()) + bytesAlong(b, cache, 1, item.kvHead) + skipped;
  Expr nans(b, tile::NanRowOp::create(b));
  return map({b.gatheredRows(buffer)},
             [&](ArrayRef<Expr> v) {
               Expr row = v[0];
               auto [page, inPage] = listed
                                         ? locateKey(b, item.sequence, keyOf(row), row < count)
                                         : locateKey(b, item.sequence, firstKey, row < count, row);
               Expr isRead = row < count;
               if (plan.seenKeys)
                 isRead = isRead & unequal((seenBits(b, row / 32, row < count) >> row % 32) & 1, 0);
               Expr offset = bytesAlong(b, cache, 0, page) + bytesAlong(b, cache, 2, inPage);
               return Exprs{select(isRead, select(isInCache(b, page), origin + offset, nans), 0)};
             })
      .front();
}

} // namespace attnc
