#include "lowering/schedule/backward/Producers.h"

namespace attnc {

void BackwardProducers::push(const Expr &number, const WorkItem &item) const {
  // Splitting it in shared memory saves the few registers that a loading warp has.
  auto split = [&] {
    WorkItem whole = queue[number], changed;
    whole.takePart(b.arg32(work.splits.runs));
    changed.skipped = whole.skipped;
    changed.tiles = whole.tiles;
    b.sync(0, 1); // every lane has read it
    queue.amend(number, changed);
  };
  queue.push(number, item, [&] {
    b.when(b.arg32(work.splits.runs) > 1, {}, split);
    WorkItem written = queue[number];
    shared.ofProgram.tables.fill(queue.slot(number), plan.siteOf(written.sequence, written.head));
  });
}

void BackwardProducers::loadHeld(ArrayRef<MatrixMap> matrices, const WorkItem &item,
                                 const Expr &use) const {
  auto forWarpgroups = [&](const MatrixMap &matrix, function_ref<void(Box, Expr)> body) {
    b.forRange(0, pass.warpgroups(), {}, [&](const Expr &warpgroup) {
      body(matrix.originOf(item.sequence, headOf(item, pass.axis))
               .below(item.firstRow + warpgroup * tile::kMmaRows),
           warpgroup);
    });
  };
  if (pass.heldStages == 1)
    for (const MatrixMap &matrix : matrices)
      forWarpgroups(matrix, [&](const Box &box, const Expr &) { matrix.prefetch(box); });
  // The second matrix is free first.
  for (auto [matrix, ring] : llvm::reverse(llvm::zip(matrices, shared.held))) {
    ring.awaitFree(use);
    forWarpgroups(matrix, [&](const Box &box, const Expr &warpgroup) {
      matrix.copy(ring, use, box, warpgroup);
    });
  }
}

void BackwardProducers::schedule(const Host &blocks) const {
  SmallVector<MatrixMap, 2> matrices;
  for (const TileRing &ring : shared.held)
    matrices.emplace_back(b, program, ring.matrix, ring.buffer);
  b.joinChain();
  const WorkOrder &order = work.order;
  bool holdsKeys = pass.holdsKeys();
  // The items so far, and the tiles of rows that they held.
  Expr number, opened = b.i32(0);
  auto takeTicket = [&](const Expr &ticket) {
    Expr index = b.i32(0), isLast = b.boolean(false), rank = b.i32(0);
    auto takeHead = [&] {
      WorkOrder::Place place = order.place(b, ticket);
      Expr splits = b.arg32(work.splits.count), heads = b.arg32(work.splits.headsOfPart),
           own = place.column / splits;
      Expr head = holdsKeys ? place.column / b.arg32(work.splits.runs) * heads + index : own;
      place.rank = select(index > 0, rank, place.rank);
      WorkItem item = order.item(b, place, head);
      isLast = holdsKeys ? (index + 1 >= heads) | (item.rows <= 0) : b.boolean(true);
      item.kvHead = holdsKeys ? own : own / b.arg32(groupSize(b.host));
      item.isLast = isLast.i32();
      item.part = place.column % splits;
      item.skipped = b.i32(0);
      b.when(~isLast, {&rank}, [&] { rank = order.rankFor(b, place, item, head + 1); });
      b.when(item.rows > 0, {&number, &opened}, [&] {
        push(number, item);
        b.when(equal(index, 0), {}, [&] { loadHeld(matrices, queue[number], opened); });
        b.when(isLast, {}, [&] { queue.awaitRequest(opened); });
        number = number + 1;
        opened = opened + isLast.i32();
      });
      index = index + 1;
    };
    b.whileLoop({&index, &isLast, &rank, &number, &opened}, [&] { return ~isLast; }, takeHead);
  };
  queue.schedule(order.tickets(blocks, work.counter), b.arg32(order.items), number, {&opened},
                 takeTicket);
}

void BackwardProducers::forEachTile(
    function_ref<void(const WorkItem &, const StreamedTile &)> visit,
    function_ref<void(const WorkItem &)> finish) const {
  queue.forEachItem([&](const Expr &number, const WorkItem &item, const Expr &earlier) {
    TileCursor cursor(b, plan, item);
    cursor.skip(item.skipped);
    b.forRange(0, item.tiles, cursor.state(), [&](const Expr &index) {
      WorkItem again = queue[number];
      auto [tile, isPartial, bitsEntry] = cursor.next(again.skipped + index);
      visit(again, {earlier + index, index, plan.firstColumnOf(again.sequence, tile), isPartial,
                    bitsEntry});
    });
    if (finish)
      finish(queue[number]);
  });
}

void BackwardProducers::load(const TileRing &stream) const {
  std::unique_ptr<TileSource> source = TileSource::create({b, program, plan, stream});
  forEachTile([&](const WorkItem &item, const StreamedTile &tile) {
    Expr rows = item.sequence.along(plan.inner.axis).length - tile.firstColumn;
    if (shared.headers.columnLoad && &stream == &shared.streams[1])
      loadColumns(item, tile);
    source->open(item, {});
    source->load(tile.use, {tile.firstColumn, rows, tile.isPartial},
                 [&] { stream.awaitFree(tile.use); });
    if (shared.bias && stream.matrix == Role::Q)
      shared.bias->copy(tile.use, plan.siteOf(item.sequence, item.head), tile.firstColumn,
                        item.firstRow);
  });
  source->drain();
}

void BackwardProducers::loadColumns(const WorkItem &item, const StreamedTile &tile) const {
  const TileHeaders &headers = shared.headers;
  Site site = plan.siteOf(item.sequence, item.head);
  auto [lane, steps] = ColumnStats::sharesOf(b, pass.columns());
  Expr position = clampPosition(site.columns().offset + tile.firstColumn + lane + steps);
  Exprs values = map({position}, [&](ArrayRef<Expr> v) {
    Inliner score(b, program, program.score, site, site.pair(site.head, {}, v[0]));
    return Exprs{score.value(attn::FetchOp(headers.columnLoad))};
  });
  headers.awaitFree(tile.use);
  headers.loaded(tile.use).writePlane(0, values[0]);
  headers.publish(tile.use);
}

void BackwardProducers::describeTiles() const {
  // The tiles before the held rows' end at which the next are requested.
  constexpr int kLead = 2;
  const TileHeaders &headers = shared.headers;
  auto wantWork = [&](const WorkItem &item, const Expr &condition) {
    queue.requestNext(condition & (item.isLast > 0));
  };
  auto describe = [&](const WorkItem &item, const StreamedTile &tile) {
    Expr isCut = (tile.firstColumn + pass.columns() > item.sequence.along(plan.inner.axis).length) |
                 (item.rows < plan.outer.block);
    Expr word = tile.firstColumn + gradients.logits.flagsOf(tile.isPartial, isCut);
    RowStats stats;
    if (pass.holdsKeys())
      stats = work.deltas.loadUncorrected(
          b, Deltas::columnsOf(b, item.sequence, item.head, tile.firstColumn, pass.columns()));
    headers.awaitFree(tile.use);
    wantWork(item, equal(tile.index, max(item.tiles - kLead, 0)));
    if (pass.holdsKeys()) {
      headers.stats(tile.use).write(stats);
      b.when(stats.isHuge, {}, [&] {
        work.deltas.correct(headers.stats(tile.use), item.sequence, item.head, tile.firstColumn);
      });
      word = word + stats.isHuge.i32() * TileHeaders::kHugeFlag;
    }
    headers.write(word, tile.use, TileHeaders::kColumnAndFlags);
    if (plan.bits)
      headers.write(tile.bitsEntry, tile.use, TileHeaders::kBitsEntry);
    headers.publish(tile.use);
  };
  forEachTile(describe, [&](const WorkItem &item) { wantWork(item, equal(item.tiles, 0)); });
}

} // namespace attnc
