#include "lowering/schedule/tiny/TinyStats.h"

#include <numbers>

namespace attnc {

using std::numbers::log2e;
using tile::Combiner;

static Expr loadAllLse(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                       int64_t length) {
  return Deltas::loadLse(b, Deltas::columnsOf(b, sequence, head, b.i32(0), length));
}

TinyStats::Given TinyStats::Given::load(KernelBuilder &b, const Deltas::Queries &queries,
                                        int64_t length) {
  Expr lse = Deltas::loadLse(b, queries);
  return {lse, Deltas::loadDLse(b, queries),
          length > tile::kWarpRows ? loadAllLse(b, queries.sequence, queries.head, length) : lse};
}

Expr TinyStats::anyHuge(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                        int64_t length) {
  return b.any(areHuge(loadAllLse(b, sequence, head, length)));
}

TinyStats::TinyStats(KernelBuilder &b, const Program &program, const Deltas::Queries &queries,
                     const Given &given, const Expr &isAnyHuge)
    : b(b), program(program), queries(queries), lse(given.lse), dLse(given.dLse) {
  isHuge = isAnyHuge.isNull() ? b.any(areHuge(given.allLse)) : isAnyHuge;
  base = select(equal(lse, -HUGE_VAL), HUGE_VAL, lse);
  shift = select(isHuge, 0, -base * log2e);
}

/// It is rare, so it takes few columns at a time to spare registers.
Expr TinyStats::dotWithOutput() const {
  constexpr int64_t kColumns = 8;
  Expr row = queries.first + queries.steps, sum = (row * 0).f32();
  auto addColumns = [&](const Expr &column) {
    auto load = [&](Role matrix, const Expr &at) {
      return b
          .loadInput(rowAddress(b, matrix, queries.sequence, queries.head, row) +
                         (at * program.elementBytes()).i64(),
                     queries.areReal(), Expr(0).materialized(b, program.dtype()))
          .f32();
    };
    if (row.tileType().isMma()) {
      Expr at = column + b.columns(kColumns);
      sum = sum + b.reduceRows(Combiner::Add, load(Role::Out, at) * load(Role::DOut, at));
      return;
    }
    for (int64_t step = 0; step < kColumns; ++step)
      sum = fma(load(Role::Out, column + step), load(Role::DOut, column + step), sum);
  };
  b.forRange(0, program.vHeadDim(), {&sum}, addColumns, kColumns);
  return sum;
}

void TinyStats::settle(Expr mass, const Expr &weighted) {
  Expr sink = Logits::sink(b, program, {queries.sequence, queries.head}, queries.head, {});
  if (!sink.isNull())
    mass = mass + approximate<math::Exp2Op>(min(sink - lse, 0) * log2e);
  Expr isWhole = RowStats::isWhole(mass, lse), isEmpty = equal(lse, -HUGE_VAL);
  delta = weighted * approximateReciprocal(mass);
  b.when(b.any(~isWhole & ~isEmpty), {&delta},
         [&] { delta = select(isWhole, delta, dotWithOutput()); });
  delta = select(isEmpty, 0, delta - dLse);
  correction = select(isWhole & areHuge(lse), -approximate<math::Log2Op>(mass), 0);
  shift = shift + correction;
}

void TinyStats::store(const Deltas &deltas) const {
  deltas.storeDelta(b, queries, delta, b.boolean(true));
  b.when(isHuge, {}, [&] { deltas.storeCorrection(b, queries, correction); });
}

void TinyStats::restore(const Deltas &deltas) {
  delta = deltas.loadDelta(b, queries);
  shift = shift + deltas.loadCorrection(b, queries, lse);
}

/// Each 16 queries have their planes together, with a thread's four columns side by side.
static Expr wordOf(const Expr &query) {
  return (query & ~15) * kStatPlanes.size() + (query & 6) * 2 + (query & 8) / 4 + (query & 1);
}

void TinyStats::write(Value words) const {
  for (auto [plane, which] : llvm::enumerate(kStatPlanes))
    b.write((this->*which).bitcast(b.getI32Type()), words,
            queries.first * kStatPlanes.size() + wordOf(queries.steps) + plane * tile::kWarpRows);
}

Expr TinyStats::read(Value words, const Pairs &tile, Expr RowStats::*which) {
  KernelBuilder &b = *tile.builder;
  auto word = [&](tile::Index part) { return wordOf(b.iota(part, tile.columns, b.mmaLayout())); };
  int64_t plane = llvm::find(kStatPlanes, which) - kStatPlanes.begin();
  Expr first = tile.firstColumn / tile::kWarpRows * (kStatPlanes.size() * tile::kWarpRows);
  return b
      .read(words, first + word(tile::Index::ThreadColumn) +
                       (word(tile::Index::ColumnStep) + plane * tile::kWarpRows))
      .bitcast(b.getF32Type());
}

Kernel buildIncompleteDeltas(ModuleOp module, const Program &program, const Faults &faults,
                             const Deltas &deltas, const TinyRepair &repair) {
  auto visit = [&](KernelBuilder &b, const TinyRepair::Unit &unit) {
    repair.forRows(b, unit, attn::Axis::Q, [&](const Expr &head, const Expr &row) {
      Deltas::Queries query{unit.sequence, head, row, b.lanes() * 0};
      TinyStats stats(b, program, query, TinyStats::Given::load(b, query, 1));
      RowWalk walk(b, program, faults, {unit.sequence, head}, row);
      Expr mass = b.f32(0), weighted = mass, stops = b.boolean(false);
      walk.forRuns({&mass, &weighted}, stops, [&](const RowWalk::Run &run) {
        Expr p = approximate<math::Exp2Op>(
            RowStats::rebase(walk.logits(run, false)[0], b.f32(1), stats.base) * log2e);
        Expr dP = walk.dot(run, Role::DOut, Role::V) * walk.dropout(run);
        mass = mass + b.reduce(Combiner::Add, p);
        weighted = weighted + b.reduce(Combiner::Add, select(equal(p, 0), 0, p * dP));
      });
      stats.settle(mass, weighted + (b.lanes() * 0).f32());
      stats.store(deltas);
    });
  };
  return repair.buildForIncomplete(module, "incomplete_deltas", visit);
}

} // namespace attnc
