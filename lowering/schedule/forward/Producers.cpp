#include "lowering/schedule/forward/Producers.h"

#include "lowering/schedule/forward/Epilogue.h"
#include "lowering/schedule/forward/Scales.h"

namespace attnc {

bool ForwardProducers::isQueryTail(const TileRing &ring) const {
  return program.readsQueryTail && &ring == &shared.queries.back();
}

/// Within its tensor, and null for 0.
Expr ForwardProducers::firstColumnOf(const TileRing &ring, const WorkItem &item) const {
  if (ring.matrix == Role::V && config.itemsPerTile(program) > 1)
    return item.part * config.slices(program).width;
  return ring.firstColumn > 0 && !isQueryTail(ring) ? b.i32(ring.firstColumn) : Expr();
}

/// Each sequence packs its heads in its own way, which no tensor map could follow.
void ForwardProducers::gatherQueries(const WorkItem &item, const Expr &number) const {
  b.forRange(0, config.warpgroups(), {}, [&](const Expr &warpgroup) {
    auto [head, row] = work.packing.splitRow(b, item,
                                             warpgroup * config.warpgroupRows() +
                                                 b.gatheredRows(shared.queries.front().buffer));
    WorkList::Row own = work.list ? work.list->rowOf(b, item, head, row)
                                  : WorkList::Row{.sequence = item.sequence,
                                                  .head = head,
                                                  .isReal = row < item.sequence.q.length};
    Expr use = queryUse(number, warpgroup);
    for (const TileRing &ring : shared.queries) {
      Expr first = isQueryTail(ring) ? rowAddress(b, Role::QTail, own.sequence, own.head, row)
                                     : rowAddress(b, Role::Q, own.sequence, own.head, row) +
                                           ring.firstColumn * program.elementBytes();
      Expr addresses = select(own.isReal, first, 0);
      ring.awaitFree(use);
      ring.gather(use, addresses, program.headDim() - ring.firstColumn, ring.buffer);
    }
  });
}

void ForwardProducers::copyQueries(const WorkItem &item, const Expr &number) const {
  auto mapOf = [&](const TileRing &ring) {
    TensorMapOf<Host> layout =
        describeMatrix(b.host, isQueryTail(ring) ? Role::QTail : Role::Q, ring.buffer);
    layout.box[1] = min(1 << work.packing.rowBits, config.warpgroupRows());
    layout.box[2] = config.warpgroupRows() / layout.box[1];
    return b.tensorMap(layout);
  };
  // With an order of tokens, sequences are too long for heads to share a tile.
  auto locate = [&](const TileRing &ring, const Box &rows,
                    function_ref<void(Value, const Box &)> body) {
    Box box = rows.from(firstColumnOf(ring, item));
    b.host.order ? MatrixMap(b, program, Role::Q, ring.buffer).locate(box, body)
                 : body(mapOf(ring), box);
  };
  // Rows of a following sequence come along, but a row affects only its own results.
  auto forWarpgroups = [&](function_ref<void(Expr use, Box box)> body) {
    b.forRange(0, config.warpgroups(), {}, [&](const Expr &warpgroup) {
      auto [head, row] = work.packing.splitRow(b, item, warpgroup * config.warpgroupRows());
      Box box{row, head, program.isPacked() ? b.i32(0) : item.sequence.index};
      box.ordered = &item.sequence.q;
      body(queryUse(number, warpgroup), b.host.order ? box : box.below(item.sequence.q.start));
    });
  };
  if (config.queryStages == 1 && !config.queriesInRegisters)
    forWarpgroups([&](const Expr &, const Box &box) {
      for (const TileRing &ring : shared.queries)
        locate(ring, box, [&](Value own, const Box &at) { at.prefetch(own, ring.buffer); });
    });
  forWarpgroups([&](const Expr &use, const Box &box) {
    for (const TileRing &ring : shared.queries) {
      ring.awaitFree(use);
      locate(ring, box, [&](Value own, const Box &at) { ring.copy(use, own, at, ring.buffer); });
    }
  });
}

void ForwardProducers::schedule(const Host &blocks) const {
  if (!b.kernel.getAwaitsCaller())
    tile::AwaitPreviousKernelOp::create(b);
  // The next kernel's blocks can then prefetch wherever one of these has ended.
  if (config.finishes)
    tile::StartNextKernelOp::create(b);
  // A chunk over pages may have too few frames for a tensor map of bricks.
  bool gathers = work.list || (b.host.order && program.isPaged());
  Expr number;
  auto start = [&](const WorkItem &item, WorkList::IsMistaken isMistaken) {
    queue.push(number, item, [&] {
      shared.tables.fill(queue.slot(number), plan.siteOf(item.sequence, item.head));
    });
    if (gathers)
      gatherQueries(queue[number], number);
    else
      copyQueries(queue[number], number);
    // The item starts before its pages are compared, as they seldom differ.
    if (work.list && work.list->prefixes)
      queue.writeNote(number, isMistaken().i32());
    queue.awaitRequest(number);
    number = number + 1;
  };
  queue.schedule(work.tickets(blocks, b.host), work.items(b), number, {}, [&](const Expr &ticket) {
    if (work.list) {
      work.list->forEachItem(b, ticket, {&number}, start);
      return;
    }
    WorkItem item = work.itemOf(b, ticket);
    if (work.tileLists) {
      b.when(item.rows > 0, {&number}, [&] { start(item, nullptr); });
      return;
    }
    b.when(
        item.tiles > 0, {&number}, [&] { start(item, nullptr); },
        [&] { storeEmptyResults(b, program, item); });
  });
  if (!config.finishes)
    tile::StartNextKernelOp::create(b);
  if (gathers)
    b.awaitCopies();
}

/// Waits for a slot of K, and writes what the consumers need to know of its tile.
void ForwardProducers::acquireKeys(const Expr &use, const WorkItem &item,
                                   const TileSource::Tile &tile, const TileCursor::Tile &visited,
                                   const Expr &wantsWork) const {
  Expr slot = shared.keys.front().slot(use), entry, keyScales;
  Expr isEdge = tile.rows < config.tiles.blockN;
  if (shared.keyScales) {
    int64_t runs = config.tiles.blockN / shared.keysPerScale;
    entry = b.lanes(shared.scalesPerSlot);
    Expr key = tile.firstRow + entry % runs * shared.keysPerScale + entry / runs * 2;
    keyScales = work.quantised.keyScales.load(b, item.sequence, item.kvHead, key);
    Scales(b, work).markUneven(keyScales, isEdge);
  }
  shared.loaded(Role::K).awaitFree(use);
  if (shared.keyScales)
    b.write(keyScales.bitcast(b.getI32Type()), shared.keyScales,
            slot * shared.scalesPerSlot + entry);
  // This also brings the warp together before one lane announces the stage.
  queue.requestNext(wantsWork);
  Expr flags = logits.flagsOf(tile.isPartial, isEdge);
  Expr firstColumn = work.tileLists ? visited.index * config.tiles.blockN : tile.firstRow;
  b.write(firstColumn * int{Logits::kFlagsEnd} + flags, shared.headers, shared.headerOf(use));
  if (plan.bits)
    b.write(visited.bitsEntry, shared.headers, shared.headerOf(use) + 1);
}

TileSource::Tile ForwardProducers::tileOf(const WorkItem &item,
                                          const TileCursor::Tile &visited) const {
  if (work.tileLists) {
    Expr first = visited.index * config.tiles.blockN;
    return work.listedTile(b, item, first, TileLists::slotsOf(item) - first);
  }
  const Expr &keys = item.sequence.kv.length;
  Expr firstKey = min(visited.index * config.tiles.blockN, keys);
  TileSource::Tile tile{firstKey, keys - firstKey, visited.isPartial};
  // A tile without keys must lie past the end of the tensor.
  if (work.list && !program.gathers() && !program.isPacked())
    tile.firstRow = select(keys > 0, firstKey, b.arg32(max(b.host[Quantity::KvLen], 1)));
  return tile;
}

void ForwardProducers::load(ArrayRef<const TileRing *> rings) const {
  // The tiles before an item's end at which the next is requested. Later would stall the loads.
  constexpr int kLead = 3;
  auto sources = llvm::map_to_vector(rings, [&](const TileRing *ring) {
    return TileSource::create({b, program, plan, *ring, work.readsKeysOnce, &work.quantised});
  });
  queue.forEachItem([&](const Expr &, const WorkItem &item, const Expr &earlier) {
    for (auto [ring, source] : llvm::zip(rings, sources))
      source->open(item, firstColumnOf(*ring, item));
    TileCursor cursor(b, plan, item);
    if (work.list)
      cursor.skip(item.skipped);
    b.forRange(0, item.tiles, cursor.state(), [&](const Expr &index) {
      TileCursor::Tile next =
          cursor.next(work.list || work.tileLists ? item.skipped + index : index);
      TileSource::Tile tile = tileOf(item, next);
      Expr use = earlier + index;
      for (auto [ring, source] : llvm::zip(rings, sources))
        source->load(use, tile, [&] {
          if (ring == &shared.loaded(Role::K))
            acquireKeys(use, item, tile, next, equal(index, max(item.tiles - kLead, 0)));
          else
            ring->awaitFree(use);
        });
    });
  });
  sources.front()->drain();
}

/// Memory is idle while one kernel ends and the next finds its work. This fills that time.
void ForwardProducers::prefetch() const {
  constexpr int64_t kBytes = 128 << 10;
  SmallVector<std::unique_ptr<TileSource>> sources;
  int64_t tileBytes = 0;
  for (Role matrix : {Role::K, Role::V}) {
    sources.push_back(
        TileSource::create({b, program, plan, shared.loaded(matrix), false, &work.quantised}));
    tileBytes += shared.loaded(matrix).type().getStageBytes();
  }
  // An item is found while the count of items is still on its way.
  Expr count = work.items(b);
  WorkItem item = work.list->firstItemOf(b, b.blockId());
  for (const auto &source : sources)
    source->open(item, {});
  TileCursor cursor(b, plan, item);
  cursor.skip(item.skipped);
  Expr tiles = select((b.blockId() < count) & (item.rows > 0), item.tiles, 0);
  b.forRange(0, min(tiles, kBytes / tileBytes), cursor.state(), [&](const Expr &index) {
    TileSource::Tile tile = tileOf(item, cursor.next(item.skipped + index));
    for (const auto &source : sources)
      source->prefetch(tile);
  });
}

void ForwardProducers::widen() const {
  queue.forEachItem([&](const Expr &, const WorkItem &item, const Expr &earlier) {
    b.forRange(earlier, earlier + item.tiles, {}, [&](const Expr &use) {
      for (const TileRing *wide : {&shared.keys.front(), &shared.values.front()}) {
        const TileRing &bytes = shared.loaded(wide->matrix);
        if (&bytes != wide)
          wide->widenFrom(bytes, use);
      }
    });
  });
}

} // namespace attnc
