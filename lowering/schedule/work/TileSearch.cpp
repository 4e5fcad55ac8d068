#include "lowering/schedule/work/TileSearch.h"

namespace attnc {

using tile::Combiner;
using tile::kWarpThreads;

TileSearch::TileSearch(const Program &program, const Plan &plan) : program(program) {
  levels.push_back(plan);
  for (size_t index = 0; index < Plan::kRangeTiles.size(); ++index)
    levels.push_back(plan.ofRanges(index));
}

Host TileSearch::addRole(KernelBuilder &b, StringRef title, const Host &units,
                         function_ref<void(Expr, Expr)> body) {
  // The mask's code is there once for each size of range. So few warps may have every register.
  constexpr int64_t kWarps = 4;
  b.kernel.setResidents(2);
  b.role(title, kWarps, 1, std::nullopt, [&](const Expr &warp) {
    b.joinChain();
    Expr unit = b.blockId() * kWarps + warp;
    b.when(unit < b.arg32(units), {}, [&] { body(unit, warp); });
  });
  return ceilDiv(units, kWarps);
}

void TileSearch::addSummaryKernel(ModuleOp module, StringRef name, Kernel::Stage stage,
                                  const Host &isNeeded, Formulas &host,
                                  std::vector<Kernel> &kernels) const {
  const Plan &plan = levels.front();
  Block *summary = program.summary(plan.inner.axis);
  if (!summary)
    return;
  KernelBuilder b(module, name, host);
  b.kernel.setResidents(2);
  int64_t words = 2 * std::ssize(resultsOf(summary));
  auto wordAt = [&](const Plan &level, const Expr &unit, const Expr &word) {
    return b.arg64(level.summaries[static_cast<size_t>(plan.inner.axis)]) +
           (unit.i64() * words + word.i64()) * 8;
  };
  auto summarise = [&](const Plan &level, const Expr &unit) {
    TilePlace place = TileBounds{program, level}.locate(b, level.inner, unit);
    Expr first = place.table * b.arg32(plan.inner.slots(host)) +
                 plan.inner.firstSlot(b, place.tile.sequence) +
                 place.tile.firstRow / plan.inner.block;
    Expr count = ceilDiv(place.tile.rows, plan.inner.block);
    auto combine = [&](const Expr &word) {
      Expr low = b.i64(INT64_MAX), high = b.i64(INT64_MIN);
      auto addTiles = [&](const Expr &earlier) {
        Expr tile = positionsAcross(first, earlier + b.lanes(), count);
        low = min(low, b.reduce(Combiner::Min, b.load(wordAt(plan, tile, word), true, b.i64(0))));
        high = max(high,
                   b.reduce(Combiner::Max, b.load(wordAt(plan, tile, word + 1), true, b.i64(0))));
      };
      b.forRange(0, count, {&low, &high}, addTiles, kWarpThreads);
      b.store(low, wordAt(level, unit, word), true);
      b.store(high, wordAt(level, unit, word + 1), true);
    };
    b.forRange(0, words, {}, combine, 2);
  };
  auto unitsOf = [&](const Plan &level) { return plan.tables() * level.inner.slots(host); };
  for (const Plan &level : llvm::drop_begin(levels))
    addWarpRole(b, "range of " + std::to_string(level.inner.block), unitsOf(level),
                [&](const Expr &unit, const Expr &) { summarise(level, unit); });
  kernels.push_back(b.finish(stage, ceilDiv(unitsOf(levels[1]) * isNeeded, kWarpsPerBlock), true));
}

void TileSearch::search(KernelBuilder &b, const TilePlace &place, const Expr &row,
                        const Expr &first, const Expr &end, const Visitor &visitor) const {
  auto goesOn = [&] { return visitor.goesOn ? visitor.goesOn() : b.boolean(true); };
  std::function<void(size_t, const Expr &)> searchFrom = [&](size_t level, const Expr &firstTile) {
    int64_t width = levels[level].inner.block / levels.front().inner.block;
    Expr range = firstTile / width + b.lanes(), live = range * width < end;
    Exprs holds = TileBounds{program, levels[level]}.of(b, place, row, range, live);
    Expr held = visitor.held ? b.ballot(holds[0]) : Expr();
    forBits(b, b.ballot(live & holds[1] & goesOn()), visitor.carried, [&](const Expr &bit) {
      Expr tile = firstTile + bit * width;
      auto lookCloser = [&] { level > 0 ? searchFrom(level - 1, tile) : visitor.undecided(tile); };
      if (!visitor.held)
        return lookCloser();
      b.when(
          unequal((held >> bit) & 1, 0), visitor.carried,
          [&] { visitor.held(tile, min(end - tile, width)); }, lookCloser);
    });
  };
  b.forRange(
      first, end, visitor.carried, [&](const Expr &tile) { searchFrom(levels.size() - 1, tile); },
      kWarpThreads * kWidest);
}

} // namespace attnc
