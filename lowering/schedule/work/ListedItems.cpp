// From a ticket to its work items, and from an item's rows to their places in memory.
#include "lowering/schedule/work/WorkList.h"

namespace attnc {

using tile::Combiner;

Expr WorkList::items(KernelBuilder &b) const {
  Expr most = b.arg32(mostItems);
  return isEven ? most : min(b.load(b.arg64(counts), true, b.i32(0)), most);
}

Tickets WorkList::tickets(const Host &takers) const {
  return isEven ? Tickets{takers} : Tickets{takers, counter, 1, /*opensCounter=*/true};
}

Expr WorkList::mergedRows(KernelBuilder &b) const {
  Expr most = b.arg32(mostMergedRows);
  return isEven ? most : min(b.load(b.arg64(counts) + 4, true, b.i32(0)), most);
}

Expr WorkList::sequenceOfMergedRow(KernelBuilder &b, const Expr &row) const {
  if (isEven)
    return row / b.arg32(b.host[Quantity::Heads] * b.host[Quantity::QLen]);
  return findLast(b, b.arg32(b.host[Quantity::Batch]), [&](const Expr &tried) {
    return loadEntry(b, tried, true).firstMergedRow <= row;
  });
}

WorkList::Entry WorkList::entryOf(KernelBuilder &b, const Expr &sequence) const {
  Host heads = b.host[Quantity::Heads], queries = b.host[Quantity::QLen];
  Entry entry;
  if (isEven) {
    for (Expr *field : entry.fields())
      *field = b.i32(0);
    entry.queries = b.arg32(queries);
    entry.tiles = b.arg32(plan.keyTiles(b.host));
    entry.splits = b.arg32(evenSplits);
    entry.firstMergedRow = sequence * b.arg32(heads * queries);
    entry.firstPartial = select(entry.splits > 1, entry.firstMergedRow * entry.splits, -1);
    return entry;
  }
  entry = loadEntry(b, sequence, true);
  Expr total = b.arg32(b.host[Role::Q].size(2)), room = b.arg32(partialRows);
  entry.queries = program.isPacked() ? clamp(entry.queries, 0, total) : b.arg32(queries);
  entry.start = program.isPacked() ? clamp(entry.start, 0, total - entry.queries) : b.i32(0);
  entry.splits = clamp(entry.splits, 1, b.arg32(plan.keyTiles(b.host) + 1));
  Expr rows = min(entry.queries.i64() * b.arg64(heads), b.arg64(partialRows + 1));
  Expr isSplit = within(entry.firstPartial, room) &
                 (rows * entry.splits.i64() <= (room - entry.firstPartial).i64());
  entry.firstPartial = select(isSplit, entry.firstPartial, -1);
  entry.splits = select(isSplit, entry.splits, 1);
  if (prefixes)
    entry.sharedSplits = clamp(entry.sharedSplits, 0, entry.splits - 1);
  return entry;
}

/// Its queries are as the list saw them, so that all its splits find each other.
Sequence WorkList::sequenceOf(KernelBuilder &b, const Expr &index, const Entry &entry) const {
  Sequence sequence = Sequence::load(b, index, program.storage());
  sequence.q.start = entry.start;
  sequence.q.length = entry.queries;
  return sequence;
}

WorkList::Row WorkList::rowOf(KernelBuilder &b, const WorkItem &item, const Expr &head,
                              const Expr &query) const {
  const Expr &queries = item.sequence.q.length;
  Row row{item.sequence, head, (query < queries) & (head < item.head + item.heads)};
  Expr firstPartial = item.firstPartial;
  if (prefixes) {
    SmallVector<Expr *> state = {&row.sequence.index, &row.sequence.q.start, &row.head, &row.isReal,
                                 &firstPartial};
    for (Expr *field : {&row.sequence.index, &row.sequence.q.start, &firstPartial})
      *field = head * 0 + *field;
    // Each member's heads follow those of the one before.
    b.when(item.members > 0, state, [&] {
      Expr member = (head - item.head) / item.heads;
      row.head = head - member * item.heads;
      row.sequence.index = prefixes->memberOf(b, item, member);
      Entry entry = entryOf(b, row.sequence.index);
      row.sequence.q.start = head * 0 + entry.start;
      row.isReal = (query < queries) & (member < item.members) & equal(entry.queries, queries) &
                   (item.split < entry.sharedSplits);
      firstPartial = entry.firstPartial;
    });
  }
  row.partial =
      firstPartial + (item.split * b.arg32(b.host[Quantity::Heads]) + row.head) * queries + query;
  return row;
}

/// Of `all` that the item's row visits.
Expr WorkList::visitedBefore(KernelBuilder &b, const WorkItem &item, const Expr &all,
                             const Expr &tile) const {
  if (!plan.isNeeded)
    return min(tile, all);
  Expr isInside = tile < b.arg32(plan.keyTiles(b.host)), count = select(isInside, 0, all);
  Expr end = select(isInside, ceilDiv(tile, Plan::kTilesPerWord), 0);
  auto addWords = [&](const Expr &first) {
    Expr word = first + b.warpLanes(), left = tile - word * Plan::kTilesPerWord;
    Expr bits = b.load(plan.classWord(b, item.planRow, word), word < end, b.i32(0));
    Expr wanted = select(left < Plan::kTilesPerWord, (1 << (2 * left & 31)) - 1, -1);
    Expr ofWord = emit<math::CtPopOp>(bits & wanted & Plan::kVisitedBits);
    count = count + b.reduce(Combiner::Max, b.prefixSum(ofWord) + ofWord);
  };
  auto addRuns = [&](const TileRuns &runs) {
    runs.forEach(b, item.planRow, {&count}, [&](const TileRuns::Run &run) {
      count = count + clamp(tile - run.first, 0, run.count);
    });
  };
  plan.byForm(b, {&count}, addRuns,
              [&] { b.forRange(item.firstWord, end, {&count}, addWords, tile::kWarpThreads); });
  return min(count, all);
}

/// Splits end at multiples of `split_size`, so that a row's are the same beside any other rows.
void WorkList::takeSizedSplit(KernelBuilder &b, WorkItem &item, const Expr &all,
                              const Expr &split) const {
  Expr size = b.arg32(tilesPerSplit), isCarried = item.firstPartial < 0;
  Expr first = clamp(split, 0, b.arg32(ceilDiv(plan.keyTiles(b.host), tilesPerSplit))) * size;
  item.skipped = visitedBefore(b, item, all, first);
  Expr end = max(visitedBefore(b, item, all, first + size), item.skipped);
  item.tiles = end - item.skipped;
  item.resumes = (isCarried & (item.skipped > 0)).i32();
  item.isLast = (~isCarried | (end >= all)).i32();
}

/// Moves `firstWord` up to the item's first tile, 32 words at a time. Runs are quick to skip
/// anyway.
void WorkList::seekFirstTile(KernelBuilder &b, WorkItem &item) const {
  if (!plan.isNeeded)
    return;
  Expr advanced = b.arg32(1 - plan.usesRuns());
  b.whileLoop(
      {&item.firstWord, &item.skipped, &advanced},
      [&] { return (item.skipped >= Plan::kTilesPerWord) & (advanced > 0); },
      [&] {
        Expr lane = b.warpLanes(), word = item.firstWord + lane,
             isReal = word < b.arg32(plan.rowWords);
        Expr bits = b.load(plan.classWord(b, item.planRow, word), isReal, b.i32(0));
        Expr before = b.prefixSum(emit<math::CtPopOp>(bits & Plan::kVisitedBits));
        Expr isReached = isReal & (before <= item.skipped);
        advanced = b.reduce(Combiner::Max, select(isReached, lane, 0));
        item.firstWord = item.firstWord + advanced;
        item.skipped = item.skipped - b.reduce(Combiner::Max, select(isReached, before, 0));
      });
}

WorkItem WorkList::itemOf(KernelBuilder &b, const Expr &ticket, const Expr &round) const {
  Expr index, number, isShared = b.boolean(false);
  if (isEven) {
    index = ticket / b.arg32(evenItems);
    number = ticket - index * b.arg32(evenItems);
  } else {
    Expr place = b.load(b.arg64(places) + ticket.i64() * 8, true, b.i64(0));
    Expr run = (place >> 32).i32();
    index = clamp(run >> 1, 0, b.arg32(sequences - 1));
    number = max(place.i32(), 0);
    if (prefixes)
      isShared = unequal(run & 1, 0);
  }
  Entry entry = entryOf(b, index);
  WorkItem item{sequenceOf(b, index, entry)};
  Shape shape = shapeOf(b, entry.queries);
  isShared = isShared & (entry.sharedSplits > 0);
  Expr parts = select(isShared, entry.sharedSplits, entry.splits - entry.sharedSplits);

  // Heads change fastest, so that they read a page at the same time.
  Expr part = number / shape.columns, column = number - part * shape.columns, rowTile = b.i32(0);
  b.when(shape.rowTiles > 1, {&part, &column, &rowTile}, [&] {
    // As in a Sweep. Late rows tend to be longest.
    Expr steps = shape.rowTiles * parts;
    Expr tail = min(shape.columns, (b.arg32(2 * blocks) + steps - 1) / steps);
    Expr inTail = number - (shape.columns - tail) * steps;
    Expr step = select(inTail < 0, number % steps, max(inTail, 0) / tail);
    column = select(inTail < 0, number / steps, shape.columns - tail + max(inTail, 0) % tail);
    rowTile = max(shape.rowTiles - 1 - step / parts, 0);
    part = step % parts;
  });
  part = min(part, parts - 1);
  item.firstRow = rowTile * b.arg32(taker.blockM);
  item.rows = min(entry.queries - item.firstRow, b.arg32(taker.blockM));

  Expr ofHeads = column / b.arg32(taker.slices), group = b.arg32(groupSize(b.host));
  item.part = column - ofHeads * b.arg32(taker.slices);
  item.kvHead = ofHeads / shape.tilesPerGroup;
  Expr firstInGroup = (ofHeads - item.kvHead * shape.tilesPerGroup) * shape.headsPerTile;
  item.head = item.kvHead * group + firstInGroup;
  item.heads = min(shape.headsPerTile, group - firstInGroup);
  item.rowBits = shape.rowBits;

  item.tiles = clamp(entry.tiles, 0, ceilDiv(item.sequence.kv.length, plan.inner.block));
  item.planRow = planRowOf(b, item, rowTile);
  if (plan.isNeeded) {
    item.firstWord = clamp(entry.firstWord, 0, b.arg32(plan.rowWords - 1));
    b.when((shape.rowTiles > 1) | (b.arg32(plan.headTables) > 1), {&item.tiles, &item.firstWord},
           [&] { lookUp(b, item, true); });
  }

  item.firstPartial = entry.firstPartial;
  item.split = select(isShared, 0, entry.sharedSplits) + part;
  item.splits = entry.splits;
  item.members = select(isShared, clamp(entry.members, 1, tile::kWarpThreads), 0);
  item.firstMember = entry.firstMember;
  item.skipped = item.resumes = b.i32(0);
  item.isLast = b.i32(1);
  Expr all = item.tiles, size = b.arg32(tilesPerSplit);
  b.when(
      size > 0, {&item.tiles, &item.skipped, &item.resumes, &item.isLast},
      [&] {
        Expr firstTile = plan.isNeeded ? item.firstWord * Plan::kTilesPerWord : b.i32(0);
        plan.byForm(b, {&firstTile}, [&](const TileRuns &runs) {
          firstTile = runs.load(b, item.planRow, 1, all > 0).first;
        });
        takeSizedSplit(
            b, item, all,
            select(item.firstPartial < 0, firstTile / size + round, entry.firstSplit + item.split));
      },
      [&] {
        Expr shared = clamp(entry.sharedTiles, 0, all);
        item.tiles = select(isShared, shared, all - shared);
        item.takeRun(part, parts);
        item.skipped = item.skipped + select(isShared, 0, shared);
      });
  return item;
}

WorkItem WorkList::firstItemOf(KernelBuilder &b, const Expr &ticket) const {
  WorkItem item = itemOf(b, ticket, b.i32(0));
  seekFirstTile(b, item);
  return item;
}

void WorkList::forEachItem(KernelBuilder &b, const Expr &ticket, KernelBuilder::Carried carried,
                           function_ref<void(const WorkItem &, IsMistaken)> take) const {
  Expr round = b.i32(0), goesOn = b.boolean(true);
  SmallVector<Expr *> state(carried);
  state.append({&round, &goesOn});
  // Each round works the item out anew, which takes fewer registers than to keep it.
  auto takeRound = [&] {
    WorkItem item = itemOf(b, ticket, round);
    goesOn = equal(item.isLast, 0);
    if (prefixes)
      b.when((item.members > 0) & (round > 0),
             {&item.sequence.index, &item.members, &item.firstMember, &goesOn}, [&] {
               goesOn = round < item.members;
               item.sequence.index = prefixes->memberOf(b, item, round - 1);
               item.firstMember = item.firstMember + round - 1;
               item.members = b.i32(1);
             });
    b.when((item.rows > 0) & ((item.tiles > 0) | (item.isLast > 0)), state, [&] {
      Expr firstTile = item.skipped;
      seekFirstTile(b, item);
      if (isPersistent) {
        Expr isEmpty = equal(item.tiles, 0);
        item.sequence.kv.length = select(isEmpty, 0, item.sequence.kv.length);
        item.skipped = select(isEmpty, 0, item.skipped);
        item.tiles = max(item.tiles, 1);
        if (plan.isNeeded)
          item.firstWord = select(isEmpty, b.arg32(plan.rowWords - 1), item.firstWord);
      }
      take(item, [&] {
        Expr differs = prefixes ? prefixes->differ(b, item, firstTile) : b.boolean(false);
        goesOn = goesOn | differs;
        return differs;
      });
    });
    round = round + 1;
  };
  b.whileLoop(state, [&] { return goesOn; }, takeRound);
}

} // namespace attnc
