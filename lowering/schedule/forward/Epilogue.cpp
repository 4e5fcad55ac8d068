#include "lowering/schedule/forward/Epilogue.h"

#include "lowering/schedule/forward/Scales.h"
#include "lowering/schedule/program/Dropout.h"
#include "lowering/schedule/program/Logits.h"

#include <numbers>

namespace attnc {

static void storeRowValue(KernelBuilder &b, Role result, const Sequence &sequence, const Expr &head,
                          const Expr &row, const Expr &isReal, const Expr &value) {
  b.store(value, rowAddress(b, result, sequence, head, row),
          unlessPadding(b, sequence.q, row, isReal & (b.arg32(b.host[result].given()) > 0)));
}

void storeLse(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &row,
              const Expr &isReal, const Expr &lse) {
  storeRowValue(b, Role::Lse, sequence, head, row, isReal, lse);
}

void storeMaxScore(KernelBuilder &b, const Program &program, const Sequence &sequence,
                   const Expr &head, const Expr &row, const Expr &isReal, const Expr &largest) {
  if (program.givesMaxScores())
    storeRowValue(b, Role::MaxScores, sequence, head, row, isReal, largest);
}

static void storeFinal(KernelBuilder &b, const ForwardWork &work, const WorkItem &item,
                       const Rows &rows, const Expr &row, const Summed &summed, const Split &all,
                       Value staging) {
  const Program &program = work.program;
  Scales scales(b, work);
  Expr leftOut = scales.leftOut(item, rows, row);
  const Sequence &sequence = item.sequence;
  // The rows after a packed batch's last sequence have no sink.
  Expr isSequence =
      program.isPacked() ? sequence.index < b.arg32(b.host[Quantity::Batch]) : b.boolean(true);
  Expr sink = Logits::sink(b, program, rows.site, rows.head, row);
  auto trueLogit = [&](const Expr &x) {
    return leftOut.isNull() ? x * summed.factor : fma(x, summed.factor, leftOut);
  };
  auto [normaliser, lse] =
      Softmax::ofRowSums(b, all.total, trueLogit(all.runningMax),
                         sink.isNull() ? sink : select(isSequence, sink, -HUGE_VAL));
  // The sums can be far larger than their mean, so V's scales come last.
  Expr mean = scales.restoreOutput(all.sums * (normaliser * Dropout::factor(b, program)), item,
                                   summed.slices);
  if (summed.inspect)
    summed.inspect(mean);
  summed.slices.store(b, program.dtype(), item.part, mean,
                      rowAddress(b, Role::Out, sequence, rows.head, row) +
                          summed.skipped * program.elementBytes(),
                      rows.isReal, staging);
  storeLse(b, sequence, rows.head, row, rows.isReal, lse);
  Expr largest = trueLogit(all.runningMax);
  if (!summed.heaviest.isNull())
    largest = fma(approximate<math::Log2Op>(summed.heaviest), std::numbers::ln2, largest);
  // A maximum passes over NaN, which the total has.
  storeMaxScore(b, program, sequence, rows.head, row, rows.isReal, largest + all.total * 0);
}

void storeEmptyResults(KernelBuilder &b, const Program &program, const WorkItem &item) {
  int64_t stores = program.vHeadDim() * program.elementBytes() / 8;
  Expr isReal = item.sequence.index < b.arg32(b.host[Quantity::Batch]);
  b.forRange(item.head, item.head + item.heads, {}, [&](const Expr &head) {
    auto lseOf = [&](const Expr &row) {
      Expr sink = Logits::sink(b, program, {item.sequence, head}, head, row);
      return sink.isNull() ? b.f32(-HUGE_VAL) : select(isReal, sink, -HUGE_VAL);
    };
    Expr ofHead = program.sinkReadsQuery() ? Expr() : lseOf({});
    auto clear = [&](const Expr &first) {
      Expr index = first + b.lanes(), row = item.firstRow + index / stores, part = index % stores;
      Expr live = unlessPadding(b, item.sequence.q, row, index < item.rows * stores);
      b.store(b.i64(0), rowAddress(b, Role::Out, item.sequence, head, row) + (part * 8).i64(),
              live);
      live = live & equal(part, 0);
      storeLse(b, item.sequence, head, row, live, ofHead.isNull() ? lseOf(row) : ofHead);
      storeMaxScore(b, program, item.sequence, head, row, live, b.f32(-HUGE_VAL));
    };
    b.forRange(0, item.rows * stores, {}, clear, tile::kWarpThreads);
  });
}

static void storeSplit(KernelBuilder &b, const WorkItem &item, const Summed &summed,
                       const Split &all, const Partials &partials, const Expr &at,
                       const Expr &isReal, Value staging) {
  b.store(all.runningMax, partials.softmaxAt(b, at), isReal);
  b.store(all.total, partials.softmaxAt(b, at) + 4, isReal);
  summed.slices.store(b, b.getF32Type(), item.part, all.sums,
                      partials.sumsAt(b, at) + summed.skipped * 4, isReal, staging);
}

void storeResults(KernelBuilder &b, const ForwardWork &work, const WorkItem &item, const Rows &rows,
                  const Expr &row, const Summed &summed, Value staging, const Expr &isKept) {
  Split all = summed.split;
  auto asFinal = [&] { storeFinal(b, work, item, rows, row, summed, all, staging); };
  if (const TileLists *lists = work.tileLists; lists && work.program.decodes()) {
    Expr isSplit =
        (b.arg32(lists->splits) > 1) & (item.sequence.index < b.arg32(b.host[Quantity::Batch]));
    b.when(~isSplit, {}, asFinal, [&] {
      Expr at = item.split * b.arg32(lists->rows.count(b.host)) +
                lists->rows.firstOf(b, item.sequence, rows.head) + row;
      storeSplit(b, item, summed, all, lists->partials, at, rows.isReal, staging);
    });
    return;
  }
  if (!work.list) {
    asFinal();
    return;
  }

  // A thread reads back only what it has written itself.
  const Partials &partials = work.list->partials;
  Expr carried = work.list->carriedRow(b, rows.warpgroup * rows.count() + b.rows(rows.count()));
  b.when(item.resumes > 0, all.state(), [&] {
    ValueColumns columns(b, work.program,
                         summed.slices.count > 1 ? item.part * summed.slices.width : summed.skipped,
                         all.sums.tileType().getColumns(), b.mmaLayout());
    all = all.afterStored(b, work.program, partials, carried, columns, rows.isReal);
  });
  b.when((item.isLast > 0) & (item.firstPartial < 0), {}, asFinal, [&] {
    WorkList::Row own = work.list->rowOf(b, item, rows.head, row);
    Expr at = select(item.isLast > 0, own.partial, carried);
    Expr isReal = select(item.members > 0, own.isReal & isKept, rows.isReal);
    storeSplit(b, item, summed, all, partials, at, isReal, staging);
  });
}

} // namespace attnc
