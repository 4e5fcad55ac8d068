#include "lowering/schedule/Results.h"

#include "lowering/schedule/Dropout.h"
#include "lowering/schedule/Logits.h"

namespace attnc {

static void storeLse(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &row,
                     const Expr &isReal, const Expr &lse) {
  b.store(lse, rowAddress(b, Role::Lse, sequence, head, row),
          isReal & (b.arg32(b.host[Role::Lse].given()) > 0));
}

void storeResults(KernelBuilder &b, const Program &program, const Program *audit,
                  const WorkItem &item, const Rows &rows, const Expr &row, const Summed &summed,
                  Value staging) {
  const Sequence &sequence = item.sequence;
  // The rows after a packed batch's last sequence have no sink.
  Expr isSequence =
      program.isPacked() ? sequence.index < b.arg32(b.host[Quantity::Batch]) : b.boolean(true);
  Expr sink = Logits::sink(b, program, audit, rows.site, rows.head, rows.isReal & isSequence);
  auto [normaliser, lse] = summed.softmax.finish(
      b, summed.factor, sink.isNull() ? sink : select(isSequence, sink, -HUGE_VAL));
  summed.slices.store(b, program, item.part,
                      summed.output * (normaliser * Dropout::factor(b, program)),
                      rowAddress(b, Role::Out, sequence, rows.head, row), rows.isReal, staging);
  storeLse(b, sequence, rows.head, row, rows.isReal, lse);
}

void storeEmptyResults(KernelBuilder &b, const Program &program, const Program *audit,
                       const WorkItem &item) {
  int64_t stores = program.vHeadDim() * program.elementBytes() / 8;
  Expr isReal = item.sequence.index < b.arg32(b.host[Quantity::Batch]);
  b.forRange(item.head, item.head + item.heads, {}, [&](const Expr &head) {
    Expr sink =
        Logits::sink(b, program, audit, {item.sequence, head}, head, isReal & (item.rows > 0));
    Expr lse = sink.isNull() ? b.f32(-HUGE_VAL) : select(isReal, sink, -HUGE_VAL);
    auto clear = [&](const Expr &first) {
      Expr index = first + b.lanes(), row = item.firstRow + index / stores, part = index % stores;
      Expr live = index < item.rows * stores;
      b.store(b.i64(0), rowAddress(b, Role::Out, item.sequence, head, row) + (part * 8).i64(),
              live);
      storeLse(b, item.sequence, head, row, live & equal(part, 0), lse);
    };
    b.forRange(0, item.rows * stores, {}, clear, tile::kWarpThreads);
  });
}

} // namespace attnc
