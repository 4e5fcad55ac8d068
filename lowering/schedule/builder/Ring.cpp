#include "lowering/schedule/builder/Ring.h"

namespace attnc {

Ring::Ring(KernelBuilder &b, StringRef title, int64_t slots, int64_t consumerWarps,
           int64_t producers, int64_t producerWarps)
    : b(b), slots(slots), producers(producers),
      full(b.allocate((title + " full").str(),
                      b.getType<tile::BarriersType>(slots, producers * producerWarps))),
      free(b.allocate((title + " free").str(),
                      b.getType<tile::BarriersType>(slots, consumerWarps))) {}

void Ring::await(Value barriers, const Expr &use, int lag) const {
  tile::AwaitOp::create(b, barriers, slot(use), ((use / slots) & 1) ^ lag);
}

void Ring::publish(const Expr &use) const {
  tile::ArriveOp::create(b, full, slot(use), b.boolean(true));
}

void Ring::copy(const Expr &use, Value map, const Box &box, Value buffer,
                const Expr &producer) const {
  copyTo(use, map, box, {buffer, stage(use, producer)});
}

void Ring::copyTo(const Expr &use, Value map, const Box &box,
                  const KernelBuilder::Stage &to) const {
  tile::CopyOp::create(b, map, box.row, box.head, box.batch, to.buffer, to.index, full, slot(use),
                       box.column, box.fifth, box.once, box.offset);
}

void Ring::copyRuns(const Expr &use, Value map, const Box &box, const Expr &run,
                    Value buffer) const {
  tile::CopyRunsOp::create(b, map, box.row, box.head, box.batch, buffer, stage(use), full,
                           slot(use), b.i32(box.column), run, box.once);
}

void Ring::gather(const Expr &use, const Expr &addresses, const Expr &columns, Value buffer,
                  TypeAttr format, const Expr &scales, int64_t scaledColumns,
                  bool isAligned) const {
  tile::GatherRowsOp::create(b, addresses, b.i32(columns), buffer, stage(use), full, slot(use),
                             format, scales, scaledColumns, isAligned);
}

void Ring::release(const Expr &use, const Expr &condition) const {
  tile::ArriveOp::create(b, free, slot(use), b.boolean(condition));
}

} // namespace attnc
