#include "lowering/schedule/work/Plan.h"

namespace attnc {

TileRuns::TileRuns(const Program &program, const Plan &plan, Formulas &host, Regions &memory)
    : tiles(plan.inner.ofLongest(host)) {
  constexpr int64_t kTableWords = 32 << 20;
  Host rows = plan.tables() * plan.rows, words = plan.rowWords, fewRows = kFewRows;
  // An engine's bound on its keys may be far above any real length.
  if (program.isPaged())
    fewRows = fewRows + plan.headTables * host[Quantity::Batch] * 2;
  fewRows = select(tiles < kTilesEnd, min(fewRows, rows), rows);
  Host room = max(min(kTableWords / 2 / rows * 2, kMostWords), kFewestWords);
  areUsed = (room < words) * (fewRows < rows);
  rowWords = select(areUsed, room, words);
  // Each term grows with the call, so that there is room for every smaller one.
  Host reserved = max(min(rows * min(words, kMostWords), kTableWords),
                      max(rows * min(words, kFewestWords), fewRows * words));
  address = memory.reserve(reserved * 4);
}

Expr TileRuns::pairAt(KernelBuilder &b, const Expr &row, const Expr &index) const {
  return b.arg64(address) + ((row * b.arg32(rowWords) + index * 2) * 4).i64();
}

Expr TileRuns::countOf(KernelBuilder &b, const Expr &row, const Expr &isReal) const {
  return clamp(b.load(pairAt(b, row, b.i32(0)), isReal, b.i32(0)), 0, capacity(b));
}

Expr TileRuns::tilesOf(KernelBuilder &b, const Expr &row, const Expr &isReal) const {
  return b.load(pairAt(b, row, b.i32(0)) + 4, isReal, b.i32(0));
}

TileRuns::Run TileRuns::load(KernelBuilder &b, const Expr &row, const Expr &index,
                             const Expr &isReal) const {
  Expr pair = pairAt(b, row, clamp(b.i32(index), 1, capacity(b)));
  Expr tagged = b.load(pair, isReal, b.i32(0)), count = b.load(pair + 4, isReal, b.i32(0));
  Expr first = clamp(tagged >> 1, 0, b.arg32(tiles - 1));
  return {first, clamp(count, 1, b.arg32(tiles) - first), unequal(tagged & 1, 0)};
}

Expr TileRuns::classOf(KernelBuilder &b, const Expr &row, const Expr &tile,
                       const Expr &isReal) const {
  // Finds the last run that starts at or before the tile.
  Expr count = countOf(b, row, isReal), index = count * 0 + tile * 0, step = b.i32(kMostWords / 4);
  b.whileLoop(
      {&index, &step}, [&] { return step > 0; },
      [&] {
        Expr tried = index + step, exists = tried <= count;
        index = select(exists & (load(b, row, tried, exists).first <= tile), tried, index);
        step = step / 2;
      });
  Run run = load(b, row, index, index > 0);
  return select((index > 0) & (tile < run.end()),
                select(run.isPartial, b.i32(int{ATTNC_TILE_PARTIAL}), int{ATTNC_TILE_FULL}),
                int{ATTNC_TILE_EMPTY});
}

void TileRuns::forEach(KernelBuilder &b, const Expr &row, KernelBuilder::Carried carried,
                       function_ref<void(const Run &)> visit) const {
  b.forRange(0, countOf(b, row, true), carried,
             [&](const Expr &earlier) { visit(load(b, row, earlier + 1, true)); });
}

void TileRuns::fill(
    KernelBuilder &b, const Expr &row, const Expr &warp,
    function_ref<void(KernelBuilder::Carried, function_ref<Expr()>, Append)> find) const {
  auto store = [&](const Expr &index, const Expr &x, const Expr &y, const Expr &condition) {
    b.store(x, pairAt(b, row, index), condition);
    b.store(y, pairAt(b, row, index) + 4, condition);
  };
  // Runs are joined across so many empty tiles, which at first is never.
  Expr slack = b.i32(-1), fits = b.boolean(false);
  auto attempt = [&] {
    Expr count = b.i32(0), visited = count;
    Run last{count, count, b.boolean(false)};
    auto hasRoom = [&] { return count <= capacity(b); };
    auto storeLast = [&](const Expr &condition) {
      store(count, last.first * 2 + last.isPartial.i32(), last.count,
            condition & (count > 0) & hasRoom());
    };
    auto append = [&](const Run &run) {
      Expr gap = run.first - last.end();
      Expr continues = equal(gap, 0) & ~(run.isPartial ^ last.isPartial);
      Expr joins = (count > 0) & (continues | (gap <= slack));
      storeLast(~joins);
      count = count + (~joins).i32();
      visited = visited + run.count + select(joins, gap, 0);
      Expr first = select(joins, last.first, run.first);
      last = {first, run.end() - first, run.isPartial | (joins & ~continues)};
    };
    find({&count, &visited, &last.first, &last.count, &last.isPartial}, hasRoom, append);
    storeLast(b.boolean(true));
    fits = hasRoom();
    store(b.i32(0), count, visited, fits);
    slack = slack * 2 + 2;
    b.sync(warp + 1, 1); // later writes must win
  };
  b.whileLoop({&slack, &fits}, [&] { return ~fits; }, attempt);
}

} // namespace attnc
