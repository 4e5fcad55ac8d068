#include "lowering/schedule/work/Work.h"

#include "lowering/schedule/program/Frames.h"
#include "lowering/schedule/work/Counter.h"

namespace attnc {

SmallVector<Expr *> WorkItem::fields(const Formulas &host, bool isListed) {
  SmallVector<Expr *> all = {&tiles, &firstRow, &rows, &head};
  // In an order a tile has one head, and the last word must stay free for the queue's note.
  if (!host.order)
    all.push_back(&heads);
  all.append({&kvHead, &planRow, &firstWord, &sequence.index});
  if (!host.order || host.hasRaggedOrder)
    for (Extent *x : {&sequence.q, &sequence.kv})
      all.append({&x->start, &x->length, host.order ? &x->firstToken : &x->offset, &x->whole});
  all.append({&part, &skipped, &isLast});
  if (host.hasRaggedOrder)
    all.append({&sequence.q.before, &sequence.q.frames, &sequence.kv.before, &sequence.kv.frames});
  if (isListed)
    all.append({&rowBits, &resumes, &firstPartial, &split, &splits, &members, &firstMember});
  return all;
}

void WorkItem::write(KernelBuilder &b, Value words, const Expr &slot, bool isListed) const {
  WorkItem copy = *this;
  for (auto [index, field] : llvm::enumerate(copy.fields(b.host, isListed)))
    if (!field->isNull())
      b.write(*field, words, slot * wordsOf(isListed) + index);
}

WorkItem WorkItem::read(KernelBuilder &b, Value words, const Expr &slot, bool isListed) {
  WorkItem item;
  for (auto [index, field] : llvm::enumerate(item.fields(b.host, isListed)))
    *field = b.read(words, slot * wordsOf(isListed) + index);
  if (b.host.order)
    item.heads = b.i32(1);
  if (b.host.hasRaggedOrder)
    for (Extent *extent : {&item.sequence.q, &item.sequence.kv})
      completeOrder(b, *extent);
  else if (b.host.order)
    item.sequence = Sequence::load(b, item.sequence.index, {});
  return item;
}

void WorkItem::takeRun(const Expr &run, const Expr &runs) {
  Expr each = tiles / runs, longer = tiles - each * runs;
  skipped = each * run + min(run, longer);
  tiles = each + (run < longer).i32();
}

Expr Tickets::takeOr(KernelBuilder &b, Expr otherwise) const {
  if (counter && !opensCounter)
    b.when(b.arg32(takesWaves) > 0, {&otherwise},
           [&] { otherwise = {b, tile::TakeTicketOp::create(b, b.arg64(*counter))}; });
  return otherwise;
}

Expr Tickets::first(KernelBuilder &b) const { return takeOr(b, b.blockId()); }

Expr Tickets::next(KernelBuilder &b, Expr ticket, const Expr &count) const {
  if (opensCounter) {
    auto take = [&] {
      Counter shared{b, b.arg64(counter.value_or(0)), count, equal(b.lanes(), 0)};
      b.when(ticket < b.arg32(blocks), {}, [&] { shared.open(); });
      ticket = shared.takeTicket() + b.arg32(blocks);
    };
    b.when(b.arg32(blocks) < count, {&ticket}, take, [&] { ticket = count; });
    return ticket;
  }
  return takeOr(b, ticket + b.arg32(blocks));
}

Sweep::Sweep(const Host &columns, const Host &rows, bool balances, Formulas &host,
             const std::optional<Host> &takesBands)
    : columns(columns), rows(rows), balances(balances) {
  constexpr int64_t kTailWaves = 2;
  if (!balances)
    return;
  Host multiprocessors = host[Quantity::Multiprocessors];
  tailColumns = min(columns, ceilDiv(multiprocessors * kTailWaves, rows));
  if (!takesBands)
    return;
  // Bands of at least 1.4 waves measured best.
  Host bands = max(min(cells() / (multiprocessors * 7 / 5), columns), 1);
  Host width = max(columns / bands, 1);
  bandColumns = select(*takesBands, width, 1);
  tailColumns = select(*takesBands, columns - (bands - 1) * width, tailColumns);
}

std::pair<Expr, Expr> Sweep::cellOf(KernelBuilder &b, const Expr &ticket) const {
  Expr column = ticket / b.arg32(rows), row = ticket % b.arg32(rows);
  if (!balances)
    return {column, row};
  Expr inTail = ticket - b.arg32((columns - tailColumns) * rows), width = b.arg32(tailColumns);
  if (bandColumns) {
    width = select(inTail < 0, b.arg32(*bandColumns), width);
    Expr first = select(inTail < 0, column - column % width, b.arg32(columns - tailColumns));
    Expr inBand = ticket - first * b.arg32(rows);
    return {first + inBand % width, inBand / width};
  }
  return {select(inTail < 0, column, b.arg32(columns - tailColumns) + inTail % width),
          select(inTail < 0, row, inTail / width)};
}

WorkOrder::WorkOrder(const Plan &plan, Formulas &host, const Host &columnsPerSequence,
                     const std::optional<Host> &takesBands)
    : plan(plan), columnsPerSequence(columnsPerSequence),
      sweep(columnsPerSequence * (plan.outer.storage.packed ? 1 : host[Quantity::Batch]), plan.rows,
            plan.isNeeded, host, takesBands) {
  items = sweep.cells();
  takesWaves = host[Quantity::Multiprocessors] < items;
}

WorkOrder::Place WorkOrder::place(KernelBuilder &b, const Expr &ticket) const {
  auto [column, rank] = sweep.cellOf(b, ticket);
  if (!plan.goesByHeads)
    return {column / b.arg32(columnsPerSequence), column % b.arg32(columnsPerSequence), rank};
  Expr byHeads = b.arg32(*plan.goesByHeads) > 0;
  Expr base = b.arg32(select(*plan.goesByHeads, b.host[Quantity::Batch], columnsPerSequence));
  Expr slow = column / base, fast = column % base;
  return {select(byHeads, fast, slow), select(byHeads, slow, fast), rank};
}

WorkItem WorkOrder::item(KernelBuilder &b, const Place &place, const Expr &head,
                         const Expr &known) const {
  const auto &[sequence, column, rank] = place;
  Expr rows = b.arg32(plan.rows);
  WorkItem item;
  item.head = head;
  // Everything read from the plan is clamped, since the caller's may be stale.
  Expr slot = rank, visited = b.i32(INT32_MAX);
  if (plan.isNeeded) {
    Expr table = plan.tableOf(b, sequence, item.head) * rows;
    auto entry = [&](Plan::OrderField field) {
      return b.load(plan.orderField(b, table + rank, field), true, b.i32(0));
    };
    slot = known.isNull() ? clamp(entry(Plan::kRow), 0, rows - 1) : known;
    visited = entry(Plan::kVisitedTiles);
    item.firstWord = clamp(entry(plan.descends ? Plan::kLastWord : Plan::kFirstWord), 0,
                           b.arg32(plan.rowWords - 1));
    item.planRow = table + slot;
  }
  Tiling::Tile tile = plan.outer.locate(b, sequence, slot);
  item.sequence = tile.sequence;
  item.firstRow = tile.firstRow;
  item.rows = tile.rows;
  Expr most = ceilDiv(tile.sequence.along(plan.inner.axis).length, plan.inner.block);
  item.tiles = select(tile.rows > 0, clamp(visited, 0, most), 0);
  return item;
}

Expr WorkOrder::rankFor(KernelBuilder &b, const Place &place, const WorkItem &item,
                        const Expr &head) const {
  if (!plan.isNeeded)
    return place.rank;
  Expr rows = b.arg32(plan.rows),
       row = plan.tableOf(b, place.sequence, head) * rows + item.planRow % rows;
  return clamp(
      b.load(plan.orderField(b, row, Plan::kRank), b.arg32(plan.headTables) > 1, place.rank), 0,
      rows - 1);
}

WorkItem WorkOrder::forHead(KernelBuilder &b, const Place &place, WorkItem item,
                            const Expr &head) const {
  if (plan.isNeeded) {
    b.when(b.arg32(plan.headTables) > 1, {&item.tiles, &item.planRow, &item.firstWord}, [&] {
      WorkItem other = itemInSlot(b, place.sequence, head, item.planRow % b.arg32(plan.rows));
      item.tiles = other.tiles;
      item.planRow = other.planRow;
      item.firstWord = other.firstWord;
    });
  }
  item.head = head;
  return item;
}

WorkItem WorkOrder::itemInSlot(KernelBuilder &b, const Expr &sequence, const Expr &head,
                               const Expr &slot) const {
  Expr rank = slot, rows = b.arg32(plan.rows);
  if (plan.isNeeded)
    rank =
        clamp(b.load(plan.orderField(b, plan.tableOf(b, sequence, head) * rows + slot, Plan::kRank),
                     true, b.i32(0)),
              0, rows - 1);
  return item(b, {sequence, {}, rank}, head, slot);
}

void WorkOrder::require(Variant &variant, Formulas &host) const {
  variant.requirements.push_back({items.in(host), int64_t{1} << 30,
                                  plan.outer.axis == attn::Axis::Q
                                      ? "tiles of queries; the limit is 2^30"
                                      : "tiles of keys; the limit is 2^30"});
}

HeadPacking::HeadPacking(const Plan &plan, Formulas &host, bool isAllowed, int64_t slices,
                         bool allowsPackedBatch)
    : isAllowed(isAllowed), slices(slices), group(groupSize(host)) {
  Host qLen = host[Quantity::QLen];
  // One copy must bring in whole heads for a warpgroup.
  Host shares =
      isAllowed
          ? (1 < group) *
                (qLen < std::min(tile::kMmaRows, static_cast<int64_t>(
                                                     llvm::bit_floor<uint64_t>(plan.outer.block))) +
                            1) *
                (plan.headTables < 2)
          : 0;
  // A block that has only one item stores the rows after a packed batch's last sequence as a tile
  // too, and max_q_len does not bound them.
  if (!allowsPackedBatch)
    shares = shares * (1 - host[Role::QStarts].given());
  rowBits = select(shares, ceilLog2(qLen), kAllRows);
  headsPerTile = max(plan.outer.block / (1 << rowBits), 1);
  tilesPerGroup = ceilDiv(group, headsPerTile);
  columnsPerSequence = host[Quantity::KvHeads] * tilesPerGroup * slices;
}

WorkItem HeadPacking::item(KernelBuilder &b, const WorkOrder &order, const Expr &ticket) const {
  WorkOrder::Place place = order.place(b, ticket);
  Expr column = place.column / slices;
  Expr firstInGroup = column % b.arg32(tilesPerGroup) * b.arg32(headsPerTile);
  Expr kvHead = column / b.arg32(tilesPerGroup);
  Expr heads = min(b.arg32(headsPerTile), b.arg32(group) - firstInGroup);
  WorkItem item = order.item(b, place, kvHead * b.arg32(group) + firstInGroup);
  item.kvHead = kvHead;
  item.heads = heads;
  if (slices > 1)
    item.part = place.column % slices;
  return item;
}

std::pair<Expr, Expr> HeadPacking::splitRow(KernelBuilder &b, const WorkItem &item,
                                            const Expr &tileRow) const {
  if (!isAllowed)
    return {item.head, item.firstRow + tileRow};
  bool isListed = !item.rowBits.isNull();
  Expr bits = isListed ? item.rowBits : b.arg32(rowBits);
  Expr lastRow = isListed ? (1 << bits) - 1 : b.arg32((1 << rowBits) - 1);
  return {item.head + (tileRow >> bits), item.firstRow + (tileRow & lastRow)};
}

Rows HeadPacking::rowsOf(KernelBuilder &b, const Expr &warpgroup, const Site &site,
                         const WorkItem &item, const Expr &first, int64_t count) const {
  Rows rows = Rows::of(b, warpgroup, site, item.firstRow + first, count);
  auto [head, row] = splitRow(b, item, first + b.rows(count));
  rows.head = head;
  rows.position = clampPosition(item.sequence.q.offset + row);
  rows.isReal = (row < item.sequence.q.length) & (head < item.head + item.heads);
  return rows;
}

TileCursor::TileCursor(KernelBuilder &b, const Plan &plan, const WorkItem &item)
    : b(b), plan(plan) {
  if (!plan.isNeeded)
    return;
  row = item.planRow;
  word = item.firstWord + (plan.descends ? 1 : -1);
  bits = b.i32(0);
  if (plan.bits)
    partials = b.i32(0);
}

TileCursor::Tile TileCursor::next(const Expr &step) {
  if (!plan.isNeeded)
    return {step, b.boolean(false)};
  Tile tile{b.i32(0), b.boolean(false)};
  plan.byForm(
      b, {&word, &bits, &tile.index, &tile.isPartial},
      [&](const TileRuns &runs) {
        openRun(runs);
        tile = {bits >> 1, unequal(bits & 1, 0)};
        passInRun(b.i32(1));
      },
      [&] { tile = nextInWords(); });
  countPartial(tile);
  return tile;
}

TileCursor::Tile TileCursor::nextInWords() {
  b.whileLoop(
      {&word, &bits},
      [&] {
        return equal(bits & Plan::kVisitedBits, 0) &
               (plan.descends ? word > 0 : word < b.arg32(plan.rowWords - 1));
      },
      [&] {
        word = word + (plan.descends ? -1 : 1);
        bits = b.load(plan.classWord(b, row, word), true, b.i32(0));
      });
  // A plan that runs out early repeats its last tile.
  Expr visited = bits & Plan::kVisitedBits;
  Expr bit = plan.descends ? 31 - emit<math::CountLeadingZerosOp>(visited | 1)
                           : emit<math::CountTrailingZerosOp>(visited | (1 << 30));
  Tile tile{word * Plan::kTilesPerWord + bit / 2, unequal((bits >> bit) & 2, 0)};
  bits = bits & ~(3 << bit);
  return tile;
}

void TileCursor::countPartial(Tile &tile) {
  if (!plan.bits)
    return;
  tile.bitsEntry = select(tile.isPartial, plan.bits->entryOf(b, row, partials), -1);
  partials = partials + tile.isPartial.i32();
}

void TileCursor::openRun(const TileRuns &runs) {
  b.when(word < TileRuns::kIndexEnd, {&word, &bits}, [&] {
    Expr index = clamp(word + (plan.descends ? -1 : 1), 1, runs.capacity(b));
    TileRuns::Run run = runs.load(b, row, index, true);
    word = index + run.count * TileRuns::kIndexEnd;
    bits = (plan.descends ? run.end() - 1 : run.first) * 2 + run.isPartial.i32();
  });
}

void TileCursor::passInRun(const Expr &count) {
  word = word - count * TileRuns::kIndexEnd;
  bits = bits + count * (plan.descends ? -2 : 2);
}

void TileCursor::skip(const Expr &count) {
  if (!plan.isNeeded)
    return;
  auto skipRuns = [&](const TileRuns &runs) {
    Expr left = b.i32(count);
    SmallVector<Expr *> carried = state();
    carried.push_back(&left);
    b.whileLoop(
        carried, [&] { return left > 0; },
        [&] {
          openRun(runs);
          Expr passed = min(left, word / TileRuns::kIndexEnd);
          if (plan.bits)
            partials = partials + (bits & 1) * passed;
          passInRun(passed);
          left = left - passed;
        });
  };
  plan.byForm(b, state(), skipRuns, [&] {
    b.forRange(0, count, state(), [&](const Expr &) {
      Tile tile = nextInWords();
      countPartial(tile);
    });
  });
}

} // namespace attnc
