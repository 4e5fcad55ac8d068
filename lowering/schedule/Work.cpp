#include "lowering/schedule/Work.h"

namespace attnc {

SmallVector<Expr *> WorkItem::fields() {
  Extent &q = sequence.q, &kv = sequence.kv;
  return {&tiles,   &firstRow,  &rows,           &head,      &heads,    &kvHead,
          &planRow, &firstWord, &sequence.index, &q.start,   &q.length, &q.offset,
          &q.whole, &kv.start,  &kv.length,      &kv.offset, &kv.whole};
}

void WorkItem::write(KernelBuilder &b, Value words, const Expr &slot) const {
  WorkItem copy = *this;
  for (auto [index, field] : llvm::enumerate(copy.fields()))
    if (!field->isNull())
      b.write(*field, words, slot * kWords + index);
}

WorkItem WorkItem::read(KernelBuilder &b, Value words, const Expr &slot) {
  WorkItem item;
  for (auto [index, field] : llvm::enumerate(item.fields()))
    *field = b.read(words, slot * kWords + index);
  return item;
}

WorkOrder::WorkOrder(const Plan &plan, Formulas &host, bool sharesTiles) : plan(plan) {
  constexpr int64_t kAllRows = 30;
  Host qLen = host[Quantity::QLen], kvHeads = host[Quantity::KvHeads];
  group = max(host[Quantity::Heads] / kvHeads, 1);
  // One copy must bring in whole heads for a warpgroup.
  Host shares = sharesTiles ? (1 < group) * (qLen < tile::kMmaRows + 1) * (plan.headTables < 2) : 0;
  rowBits = select(shares, ceilLog2(qLen), kAllRows);
  headsPerTile = max(plan.queries.block / (1 << rowBits), 1);
  tilesPerGroup = ceilDiv(group, headsPerTile);
  columnsPerSequence = kvHeads * tilesPerGroup;
  columns = columnsPerSequence * (plan.queries.packed ? 1 : host[Quantity::Batch]);
  items = columns * plan.rows;

  // Going column by column keeps one head's keys in L2 while all its queries pass. Only the end
  // needs balancing, so just enough columns for a few waves go longest first together.
  constexpr int64_t kTailWaves = 2;
  tailColumns = plan.isNeeded
                    ? min(columns, ceilDiv(host[Quantity::Multiprocessors] * kTailWaves, plan.rows))
                    : 0;
}

WorkItem WorkOrder::item(KernelBuilder &b, const Expr &ticket) const {
  Expr rows = b.arg32(plan.rows), column = ticket / rows, rank = ticket % rows;
  if (plan.isNeeded) {
    Expr inTail = ticket - b.arg32((columns - tailColumns) * plan.rows),
         width = b.arg32(tailColumns);
    column = select(inTail < 0, column, b.arg32(columns - tailColumns) + inTail % width);
    rank = select(inTail < 0, rank, inTail / width);
  }
  WorkItem item;
  Expr sequence = column / b.arg32(columnsPerSequence), part = column % b.arg32(columnsPerSequence);
  Expr firstInGroup = part % b.arg32(tilesPerGroup) * b.arg32(headsPerTile);
  item.kvHead = part / b.arg32(tilesPerGroup);
  item.head = item.kvHead * b.arg32(group) + firstInGroup;
  item.heads = min(b.arg32(headsPerTile), b.arg32(group) - firstInGroup);

  // Everything read from the plan is clamped, since the caller's may be stale.
  Expr slot = rank, visited = b.i32(INT32_MAX);
  if (plan.isNeeded) {
    Expr table = plan.tableOf(b, sequence, item.head) * rows;
    auto entry = [&](Plan::OrderField field) {
      return b.load(plan.orderField(b, table + rank, field), true, b.i32(0));
    };
    slot = clamp(entry(Plan::kRow), 0, rows - 1);
    visited = entry(Plan::kVisitedTiles);
    item.firstWord = clamp(entry(Plan::kFirstWord), 0, b.arg32(plan.rowWords - 1));
    item.planRow = table + slot;
  }
  Tiling::Tile tile = plan.queries.locate(b, sequence, slot);
  item.sequence = tile.sequence;
  item.firstRow = tile.firstRow;
  item.rows = tile.rows;
  item.tiles = select(tile.rows > 0,
                      clamp(visited, 0, ceilDiv(tile.sequence.kv.length, plan.keys.block)), 0);
  return item;
}

TileCursor::TileCursor(KernelBuilder &b, const Plan &plan, const WorkItem &item)
    : b(b), plan(plan) {
  if (!plan.isNeeded)
    return;
  row = item.planRow;
  word = item.firstWord - 1;
  bits = b.i32(0);
}

TileCursor::Tile TileCursor::next(const Expr &step) {
  if (!plan.isNeeded)
    return {step, b.boolean(false)};
  b.whileLoop(
      state(),
      [&] { return equal(bits & Plan::kVisitedBits, 0) & (word < b.arg32(plan.rowWords - 1)); },
      [&] {
        word = word + 1;
        bits = b.load(plan.classWord(b, row, word), true, b.i32(0));
      });
  // A plan that runs out early repeats its last tile.
  Expr bit = emit<math::CountTrailingZerosOp>((bits & Plan::kVisitedBits) | (1 << 30));
  Tile tile{word * Plan::kTilesPerWord + bit / 2, unequal((bits >> bit) & 2, 0)};
  bits = bits & ~(3 << bit);
  return tile;
}

} // namespace attnc
