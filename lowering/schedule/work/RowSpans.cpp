#include "lowering/schedule/work/Plan.h"

namespace attnc {

using tile::Combiner;

RowSpans::RowSpans(const Plan &plan, Formulas &host, Regions &memory)
    : wideGroups(ceilDiv(plan.rows, kWideGroup)),
      address(memory.reserve(plan.hasLongRows(host) * plan.tables() * wideGroups *
                             (8 * (kGroup + 1)))) {}

Expr RowSpans::spanAt(KernelBuilder &b, const Expr &table, int64_t size, const Expr &group) const {
  Expr first = (table * (kGroup + 1) + (size == kGroup ? 1 : 0)) * b.arg32(wideGroups);
  return b.arg64(address) + (first + group).i64() * 8;
}

Kernel RowSpans::buildKernel(ModuleOp module, StringRef name, const Plan &plan,
                             Formulas &host) const {
  KernelBuilder b(module, name, host);
  if (!plan.runs)
    llvm::report_fatal_error("only a plan that keeps runs of tiles has spans");
  const TileRuns &runs = *plan.runs;
  Host units = plan.tables() * wideGroups;
  addWarpRole(b, "group of rows", units, [&](const Expr &unit, const Expr &) {
    Expr table = unit / b.arg32(wideGroups), wide = unit % b.arg32(wideGroups);
    auto store = [&](int64_t size, const Expr &group, const Expr &first, const Expr &end) {
      b.store(first, spanAt(b, table, size, group), true);
      b.store(end, spanAt(b, table, size, group) + 4, true);
    };
    Expr wideFirst = b.i32(INT32_MAX), wideEnd = b.i32(0);
    b.forRange(wide * kGroup, (wide + 1) * kGroup, {&wideFirst, &wideEnd}, [&](const Expr &group) {
      Expr slot = group * kGroup + b.lanes(), row = table * b.arg32(plan.rows) + slot;
      Expr count = runs.countOf(b, row, slot < b.arg32(plan.rows)), visits = count > 0;
      Expr first =
          b.reduce(Combiner::Min, select(visits, runs.load(b, row, 1, visits).first, INT32_MAX));
      Expr end = b.reduce(Combiner::Max, select(visits, runs.load(b, row, count, visits).end(), 0));
      store(kGroup, group, first, end);
      wideFirst = min(wideFirst, first);
      wideEnd = max(wideEnd, end);
    });
    store(kWideGroup, wide, wideFirst, wideEnd);
  });
  return b.finish(Kernel::Stage::Plan, ceilDiv(units * runs.areUsed, kWarpsPerBlock), true);
}

Expr RowSpans::nextRow(KernelBuilder &b, const Expr &table, Expr row, const Expr &end,
                       const Expr &firstTile, const Expr &lastTile) const {
  Expr isFound = b.boolean(false);
  auto advance = [&] {
    for (int64_t size : {kWideGroup, kGroup}) {
      Expr group = row / size + b.warpLanes(), isReal = group * size < end;
      Expr span = spanAt(b, table, size, group);
      Expr meets = isReal & (b.load(span, isReal, b.i32(0)) <= lastTile) &
                   (b.load(span + 4, isReal, b.i32(0)) > firstTile);
      Expr passed = b.reduce(Combiner::Min, select(meets, b.warpLanes(), kGroup));
      row = max(row, (row / size + passed) * size);
      isFound = passed < kGroup;
    }
  };
  b.whileLoop({&row, &isFound}, [&] { return ~isFound & (row < end); }, advance);
  return row;
}

} // namespace attnc
