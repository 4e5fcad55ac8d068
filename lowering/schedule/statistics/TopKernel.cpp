// Turns a round's rows of sums into lists. A short row takes a warp. A long one takes a block, so
// that the rows in progress are few enough to stay in L2 between the passes over them.
#include "lowering/schedule/statistics/Selection.h"
#include "lowering/schedule/statistics/Statistics.h"

namespace attnc {
namespace {

using tile::Combiner;
using tile::kWarpThreads;

constexpr int64_t kLongRow = 2048;

struct TopRow {
  KernelBuilder &b;
  const StatisticsWork &work;
  const Selection::Teams &teams;
  /// The band's number in the round, and the row of cells in it.
  Expr warp, number, row;

  Expr hasSums(const Expr &span, const Expr &isReal) const {
    return b.load(work.pooling.scratchFlag(b, number, span), isReal, b.i32(0)) > 0;
  }

  /// Takes the cells from the first span with sums to the last, and marks the others between those.
  Selection open() const {
    const Pooling::Side &keys = work.pooling.keys;
    Expr spans = b.arg32(keys.allSpans), cells = b.arg32(keys.cells);
    Expr end = b.lanes() * 0, first = end + spans, count = end;
    auto takeSpans = [&](const Expr &start) {
      Expr span = start + b.lanes(), isVisited = hasSums(span, span < spans);
      first = select(isVisited, min(first, span), first);
      end = select(isVisited, span + 1, end);
      count = count + isVisited.i32();
    };
    b.forRange(0, spans, {&first, &end, &count}, takeSpans, kWarpThreads);
    end = b.reduce(Combiner::Max, end);
    first = min(b.reduce(Combiner::Min, first), end);

    Expr sums = work.pooling.scratchRow(b, number, row);
    Selection selection(b, teams, warp, sums, first * cells,
                        min(end * cells, b.arg32(keys.allCells)));
    // Each lane later reads what it has written itself.
    auto mark = [&](const Expr &start) {
      Expr cell = start + b.lanes(), isReal = cell < selection.end;
      b.store(b.i32(Selection::kHidden), sums + cell.i64() * 4,
              isReal & ~hasSums(cell / cells, isReal));
    };
    b.when(b.reduce(Combiner::Add, count) < end - first, {},
           [&] { b.forRange(selection.first, selection.end, {}, mark, kWarpThreads); });
    return selection;
  }

  void choose() const {
    HostOperand indices = b.host[Role::TopIndices];
    Expr k = b.arg32(indices.size(3));
    Pooling::Band band = work.pooling.locate(b, work.program, number);
    auto rowOf = [&](Role result) {
      return Pooling::resultRow(b, result, band.sequence, band.run, band.firstCell + row);
    };
    auto [list, hasList] = rowOf(Role::TopIndices);
    auto [count, hasCount] = rowOf(Role::TopCounts);
    auto store = [&](const Expr &rank, const Expr &cell, const Expr &isStored) {
      b.store(cell, list + bytesAlong(b, indices, 3, rank), isStored & hasList);
    };
    b.when(hasList | hasCount, {}, [&] {
      Selection selection = open();
      Expr chosen = selection.choose(k, store);
      auto pad = [&](const Expr &first) {
        store(first + b.lanes(), b.i32(-1), first + b.lanes() < k);
      };
      b.forRange(max(chosen, 0) + selection.member * kWarpThreads, k, {}, pad,
                 teams.warps * kWarpThreads);
      // Attention takes a count past the end of its list for a fault.
      b.store(select(chosen < 0, k + 1, chosen), count, hasCount & equal(selection.member, 0));
    });
  }
};

Kernel buildTopKernel(ModuleOp module, const StatisticsWork &work, bool forLongRows,
                      Formulas &host) {
  KernelBuilder b(module, forLongRows ? "top_of_long_rows" : "top", host);
  b.kernel.setResidents(kRoomyResidents);
  Selection::Teams teams(b, forLongRows);
  const Pooling &pooling = work.pooling;
  Host isLong = kLongRow < pooling.keys.allCells;
  Host rows = pooling.inRound * pooling.queries.cells * host[Role::TopIndices].given() *
              (forLongRows ? isLong : 1 - isLong);
  const int64_t blockRows = kWarpsPerBlock / teams.warps;
  b.role("row of cells", kWarpsPerBlock, 1, std::nullopt, [&](const Expr &warp) {
    b.joinChain();
    Expr unit = b.blockId() * blockRows + warp / teams.warps;
    Expr cells = b.arg32(pooling.queries.cells);
    b.when(unit < b.arg32(rows), {},
           [&] { TopRow{b, work, teams, warp, unit / cells, unit % cells}.choose(); });
  });
  return b.finish(Kernel::Stage::Round, ceilDiv(rows, blockRows), true);
}

} // namespace

void addTopKernels(ModuleOp module, const StatisticsWork &work, Formulas &host,
                   std::vector<Kernel> &kernels) {
  for (bool forLongRows : {false, true})
    kernels.push_back(buildTopKernel(module, work, forLongRows, host));
}

} // namespace attnc
