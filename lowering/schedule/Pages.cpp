#include "lowering/schedule/Pages.h"

namespace attnc {

Expr PagedTile::addresses(KernelBuilder &b, Role matrix, Value buffer,
                          const Expr &firstColumn) const {
  HostOperand cache = b.host[matrix], table = b.host[Role::PageTable];
  auto bytes = [&](const Expr &index, const Host &stride) {
    return (index.i64() & UINT32_MAX) * b.arg64(stride);
  };
  int64_t elementBytes =
      cast<tile::BufferType>(buffer.getType()).getElement().getIntOrFloatBitWidth() / 8;
  Expr pages = b.arg64(table.address()) + bytes(item.sequence.index, table.stride(0));
  Expr origin = b.arg64(cache.address()) + bytes(item.kvHead, cache.stride(1)) +
                (b.i32(firstColumn) * elementBytes).i64();
  Expr count = min(keys, plan.inner.block), pageSize = b.arg32(cache.size(2));
  return map({b.gatheredRows(buffer)},
             [&](ArrayRef<Expr> v) {
               Expr row = v[0], key = firstKey + row, isRead = row < count, entry = key / pageSize;
               Expr page = b.loadInput(pages + bytes(entry, table.stride(1)), isRead, b.i32(-1));
               isRead = within(page, b.arg32(cache.size(0)));
               if (plan.seenKeys) {
                 Expr word = plan.seenWord(b, item.sequence.index, item.head,
                                           firstKey / plan.inner.block, row / 32);
                 Expr bits = b.load(word, (row < count) & isPartial, b.i32(-1));
                 isRead = isRead & unequal((bits >> row % 32) & 1, 0);
               }
               Expr offset =
                   bytes(page, cache.stride(0)) + bytes(key - entry * pageSize, cache.stride(2));
               return Exprs{select(isRead, origin + offset, 0)};
             })
      .front();
}

} // namespace attnc
