#include "lowering/schedule/work/QueryTiles.h"

namespace attnc {

Host QueryTiles::count(Formulas &host) const {
  Host batch = host[Quantity::Batch];
  return storage.packed ? host[Role::Q].size(2) / size + batch + 1
                        : batch * ceilDiv(host[Quantity::QLen], size);
}

Expr QueryTiles::firstOf(KernelBuilder &b, const Sequence &sequence) const {
  return storage.packed ? sequence.q.start / b.arg32(size) + sequence.index
                        : sequence.index * b.arg32(ceilDiv(b.host[Quantity::QLen], size));
}

Tiling::Tile QueryTiles::locate(KernelBuilder &b, const Expr &number) const {
  Expr rows = b.arg32(size);
  auto startsBefore = [&](const Expr &tried) {
    Expr start = loadEntry(b, Role::QStarts, tried, true, b.i32(0));
    return clamp(start, 0, b.arg32(b.host[Role::Q].size(2))) / rows + tried <= number;
  };
  Expr index = storage.packed ? findLast(b, b.arg32(b.host[Quantity::Batch] + 1), startsBefore)
                              : number / b.arg32(ceilDiv(b.host[Quantity::QLen], size));
  Sequence sequence = Sequence::load(b, index, storage);
  Expr length = sequence.q.length, own = number - firstOf(b, sequence);
  Expr firstRow = select(within(own, (length + rows - 1) / rows), own * rows, length);
  return {sequence, firstRow, min(length - firstRow, rows)};
}

} // namespace attnc
