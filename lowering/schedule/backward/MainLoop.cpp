#include "lowering/schedule/backward/MainLoop.h"

#include "lowering/schedule/backward/Epilogue.h"

namespace attnc {

using tile::kMmaRows;

//===-- One tile ------------------------------------------------------------------------------===//

Rows BackwardLoop::rows() const {
  WorkItem item = queue[number];
  return Rows::of(b, warpgroup, plan.siteOf(item.sequence, item.head), firstRowOf(item), kMmaRows);
}

BackwardLoop::Tile BackwardLoop::acquireHeader() const {
  shared.headers.awaitFull(step);
  Expr header = shared.headers.read(step, TileHeaders::kColumnAndFlags);
  Logits::Tile pairs{{&b, rows(), header & -TileHeaders::kFlagsEnd, pass.columns()},
                     gradients.rowTerms,
                     queue.slot(number),
                     header % int{Logits::kFlagsEnd},
                     [this] { return rows(); }};
  if (plan.bits)
    plan.bits->load(b, pairs, shared.headers.read(step, TileHeaders::kBitsEntry),
                    warpgroup * kMmaRows);
  return {header, pairs};
}

Value BackwardLoop::multiplyHeld(size_t which) const {
  shared.streams[which].awaitFull(step);
  return b.matmul(shared.held[which].at(opened, warpgroup), shared.streams[which].at(step), true);
}

void BackwardLoop::readColumns(Logits::Tile &pairs) const {
  if (shared.headers.columnLoad && pairs.loadedColumns.isNull())
    pairs.loadedColumns = shared.headers.loaded(step).readPlane(0);
}

void BackwardLoop::prepare(Tile &tile) const {
  if (shared.bias)
    tile.pairs.loadedRows = shared.bias->take(step, gradients.logits, tile.pairs);
  // Logits must not load the columns, and an unused read of them costs nothing.
  Expr early = tile.pairs.loadedColumns;
  readColumns(tile.pairs);
  gradients.logits.prepare(tile.pairs);
  tile.pairs.loadedColumns = early;
  tile.dropout = pass.dropsByFactors ? Dropout::asFactors(program, tile.pairs, stream)
                                     : Dropout(program, tile.pairs, stream);
}

ScoreGradients::Result BackwardLoop::differentiate(const Tile &tile, const Expr &qk,
                                                   function_ref<Expr()> awaitDp,
                                                   function_ref<void()> afterScore) const {
  auto stat = [&](Expr RowStats::*which) {
    return pass.holdsKeys() ? shared.headers.stats(step).read(which) : heldStats.*which;
  };
  Expr isHuge =
      pass.holdsKeys() ? unequal(tile.header & TileHeaders::kHugeFlag, 0) : heldStats.isHuge;
  if (shared.bias)
    shared.bias->release(step);
  Logits::Tile pairs = tile.pairs;
  readColumns(pairs);
  return gradients.apply(pairs, tile.dropout,
                         {qk, isHuge, stat, [&](const Expr &) { return awaitDp(); }, afterScore});
}

void BackwardLoop::forEachStep(const Expr &end, KernelBuilder::Carried more,
                               function_ref<void()> advance) {
  SmallVector<Expr *> carried = gradients.state();
  carried.append({&step, &first, &second});
  llvm::append_range(carried, more);
  b.whileLoop(
      carried, [&] { return step < end; },
      [&] {
        advance();
        step = step + 1;
      });
}

//===-- Items ---------------------------------------------------------------------------------===//

void BackwardLoop::takeItem() {
  WorkItem item = queue[number];
  gradients.open(rows(), b.i32(0));
  stream = Dropout::streamOf(b, program, plan.siteOf(item.sequence, item.head));
  if (!pass.holdsKeys())
    heldStats =
        work.deltas.loadStats(b, {item.sequence, item.head, firstRowOf(item), b.rows(kMmaRows)});
  for (const TileRing &held : shared.held)
    held.awaitFull(opened);
  takeTiles(item, step + item.tiles);
  gradients.close();
  if (gradients.passSums)
    gradients.passSums->close(rows(), queue[number]);
}

/// Takes all the items that hold the same rows, and stores their gradients.
void BackwardLoop::takeRows() {
  if (pass.givesFirst)
    first = b.splat(b.f32(0), kMmaRows, shared.streams[0].type().getColumns());
  if (pass.givesSecond)
    second = b.splat(b.f32(0), kMmaRows, shared.streams[1].type().getColumns());
  auto hasMoreHeads = [&] {
    takeItem();
    return pass.holdsKeys() ? equal(queue[number].isLast, 0) : b.boolean(false);
  };
  b.whileLoop({&number, &step, &first, &second}, hasMoreHeads, [&] {
    queue.release(number);
    number = number + 1;
    queue.await(number);
  });
  WorkItem item = queue[number];
  for (const TileRing &held : shared.held)
    held.release(opened, stillHolds(item));
  storeGradients(b, work, item, firstRowOf(item), b.i32(0), {first, second}, shared.staging);
  queue.release(number);
  number = number + 1;
  opened = opened + 1;
}

void BackwardLoop::run() {
  gradients.start(warpgroup);
  start();
  number = opened = step = b.i32(0);
  b.whileLoop(
      {&number, &opened, &step}, [&] { return queue.awaitItem(number); }, [&] { takeRows(); });
}

} // namespace attnc
