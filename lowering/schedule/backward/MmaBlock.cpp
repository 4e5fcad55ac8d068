#include "lowering/schedule/backward/MmaBlock.h"

namespace attnc {

using tile::kSumsBlock;

void MmaBlock::run() {
  WorkOrder::Place place = work.order.place(b, b.blockId());
  int64_t slices = pass.sliceCount(program);
  Expr runs = b.arg32(work.splits.runs), heads = b.arg32(work.splits.headsOfPart);
  slice = slices == 1 ? b.i32(0) : place.column % slices;
  WorkItem held = work.order.item(b, place, place.column / slices / runs * heads);
  held.kvHead = held.head / b.arg32(groupSize(b.host));
  held.part = place.column / slices % b.arg32(work.splits.count);

  b.when(held.rows > 0, {}, [&] {
    start(held);
    b.forRange(held.head, held.head + (pass.holdsKeys() ? heads : b.i32(1)), {&first, &second},
               [&](const Expr &head) {
                 item = work.order.forHead(b, place, held, head);
                 item.takePart(runs);
                 takeItem();
               });
    finish(held);
  });
}

Logits::Tile MmaBlock::pairsOf(const TileQueue::Tile &tile, const Logits &logits,
                               const Exprs &rowTerms) const {
  Expr isCut = (tile.columns < pass.columns()) | (item.rows < pass.rows());
  Logits::Tile pairs{{&b, rows(), tile.firstColumn, pass.columns()},
                     rowTerms,
                     b.i32(0),
                     logits.flagsOf(tile.isPartial, isCut),
                     [this] { return rows(); }};
  logits.prepare(pairs);
  return pairs;
}

MmaBlock::Fetched MmaBlock::fetchStats(const TileQueue::Tile &tile) const {
  Deltas::Queries queries =
      Deltas::columnsOf(b, item.sequence, item.head, tile.firstColumn, pass.columns());
  return {queries, work.deltas.loadLseOfPass(b, queries), work.deltas.loadDelta(b, queries)};
}

Expr MmaBlock::writeStats(const Fetched &fetched, Value words, const Expr &step) const {
  RowStats stats = work.deltas.statsOf(b, fetched.queries, fetched.lse, fetched.delta);
  statsAt(words, step).write(stats);
  return stats.isHuge;
}

ColumnStats MmaBlock::statsAt(Value words, const Expr &step) const {
  return {b, words, b.i32(step) % 2 * ColumnStats::wordsFor(pass.columns()), pass.columns()};
}

int64_t MmaBlock::dqRows() const { return pass.columns() * work.dq->panels(); }

void MmaBlock::addDq(Value dScores, Value keys, const Expr &firstQuery,
                     const Expr &firstRow) const {
  int64_t panels = work.dq->panels(), count = b.threads() / tile::kWarpThreads * tile::kWarpRows;
  Expr row = firstRow + b.rows(count), block = row / kSumsBlock;
  Value sums = tile::MmaOp::create(b, b.splat(b.f32(0), count, work.dq->panelColumns()), dScores,
                                   b.i32(0), block / panels * kSumsBlock + row % kSumsBlock, keys,
                                   b.i32(0), block % panels * kSumsBlock, false, pass.rows());
  Expr address = work.dq->addressOf(b, item.sequence, item.head, firstQuery);
  Expr offset = firstRow / kSumsBlock * work.dq->blockBytes();
  tile::StoreSumsOp::create(b, sums, address + offset.i64(), work.dq->blockBytes(), true);
}

} // namespace attnc
