#include "lowering/schedule/backward/ListedItem.h"

namespace attnc {

using tile::kMmaRows;

Deltas::Queries ListedItem::queriesOf(const Sequence &sequence) const {
  Expr bits = b.arg32(lists.rowBits), row = b.rows(kMmaRows), head = row >> bits;
  return {sequence, item.head + min(head, item.heads - 1), item.firstRow,
          select(head < item.heads, row - (head << bits), sequence.q.length)};
}

Rows ListedItem::rows() const {
  Site site{item.sequence, item.head, &table};
  site.listed = lists.keysOf(b, item);
  Deltas::Queries own = queriesOf(item.sequence);
  Rows all = Rows::of(b, b.i32(0), site, item.firstRow, kMmaRows);
  all.head = own.head;
  all.position = clampPosition(item.sequence.q.offset + own.first + own.steps);
  all.isReal = own.areReal();
  return all;
}

Expr ListedItem::flagsAt(const Logits &logits, const Expr &first) const {
  return logits.flagsOf(lists.isPartial(b),
                        min(slots() - first, item.rows * item.heads) < kMmaRows);
}

void ListedItem::copy(const Program &program, Role matrix, const KernelBuilder::Stage &to,
                      const Expr &column) const {
  HostOperand tensor = b.host[matrix];
  Expr address = rowAddress(b, matrix, item.sequence, item.head, item.firstRow) +
                 (b.i32(column) * program.elementBytes()).i64();
  tile::CopyRowsOp::create(b, address, b.arg64(tensor.stride(2)), item.rows,
                           columnsOf(program, matrix) - b.i32(column), b.arg32(lists.rowBits),
                           b.arg64(tensor.stride(1)), item.heads, to.buffer, to.index);
}

Expr ListedItem::keysToGather(Value buffer, const Expr &first) const {
  Expr step = b.gatheredRows(buffer);
  int64_t rows = cast<tile::BufferType>(buffer.getType()).getRows();
  return select(step < min(slots() - first, rows), keysAt(first, step), -1);
}

void ListedItem::gather(const Program &program, Role matrix, const KernelBuilder::Stage &to,
                        const Expr &keys, const Expr &column) const {
  Expr addresses = rowAddress(b, matrix, item.sequence, item.kvHead, keys) +
                   (b.i32(column) * program.elementBytes()).i64();
  tile::GatherRowsOp::create(b, select(keys >= 0, addresses, 0),
                             columnsOf(program, matrix) - b.i32(column), to.buffer, to.index,
                             nullptr, nullptr, TypeAttr(), nullptr);
}

void ListedItem::storeDq(const Program &program, const Expr &sums, const Expr &column,
                         int64_t columns, Value staging) const {
  Deltas::Queries own = queriesOf(item.sequence);
  Expr addresses = rowAddress(b, Role::DQ, item.sequence, own.head, own.first + own.steps) +
                   (b.i32(column) * program.elementBytes()).i64();
  tile::StoreRowsOp::create(b, (sums * factorOf(b, program, Role::DQ)).to(program.dtype()),
                            addresses, own.areReal(), staging, columns);
}

} // namespace attnc
