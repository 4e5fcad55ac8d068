#include "lowering/schedule/backward/Rounds.h"

namespace attnc {

Rounds::Share::Share(const Host &all, const Host &most, Host &round)
    : rounds(max(ceilDiv(all, max(most, 1)), 1)), each(ceilDiv(all, rounds)) {
  Host index = round - round / rounds * rounds;
  round = round / rounds;
  first = index * each;
  count = max(min(each, all - first), 0);
  isFirst = index < 1;
  isLast = rounds - 2 < index;
}

static Host roomOf(const Host &unfinishedBytes, Formulas &host) {
  Host cap = host[Quantity::StoredTileCap] + unfinishedBytes;
  return select(host[Quantity::StoredTileCapIsGiven], cap, min(cap, budgetForSums(host)));
}

static Host fittingRows(const Host &room, const Host &unfinishedBytes, const Host &rowBytes,
                        const Host &groupRows, Formulas &host) {
  Host inGroups = min(room, host[Quantity::StoredTileCap]) / rowBytes;
  return max(select(inGroups < groupRows, max(room - unfinishedBytes, 0) / rowBytes, inGroups), 1);
}

Rounds::Rounds(const Plan &byQueries, const Host &unfinishedBytes, bool mayDecline,
               Regions &workspace, Formulas &host)
    : keyTiles(max(ceilDiv(host[Quantity::KvLen], kTile), 1)), allSlots(byQueries.rows),
      allGroups((byQueries.outer.storage.packed ? 1 : host[Quantity::Batch]) *
                host[Quantity::KvHeads]),
      rowBytes(keyTiles * (kMatrices * kMatrixBytes)), room(roomOf(unfinishedBytes, host)),
      fitting(fittingRows(room, unfinishedBytes, rowBytes, allSlots * groupSize(host), host)),
      round(host[Quantity::Round]), slots(allSlots, fitting, round),
      heads(groupSize(host), fitting / allSlots, round),
      groups(allGroups, fitting / (allSlots * groupSize(host)), round) {
  Host least = rowBytes + unfinishedBytes;
  Host bytes = min(mayDecline ? room : max(room, least),
                   allGroups * groupSize(host) * allSlots * rowBytes + unfinishedBytes);
  address = workspace.reserve(bytes, 128);
  unfinished = address + fitting * rowBytes;
  if (!mayDecline) {
    arePreferred = 1;
    return;
  }
  // Part of a head may hold too little work, as under a narrow window. And each row gives about
  // three long MMAs, of which a round needs two waves.
  Host isFull = 2 * host[Quantity::Multiprocessors] < 3 * groups.each * heads.each * allSlots + 1;
  arePreferred = (slots.rounds < 2) * (least < room + 1) *
                 max(max(isFull, count() < 2), host[Quantity::StoredTileCapIsGiven]);
}

Rounds::Head Rounds::headAt(KernelBuilder &b, const Expr &group, const Expr &head) const {
  Expr column = b.arg32(groups.first) + group, kvHeads = b.arg32(b.host[Quantity::KvHeads]);
  return {column / kvHeads, column % kvHeads,
          column % kvHeads * b.arg32(groupSize(b.host)) + b.arg32(heads.first) + head,
          (group * b.arg32(heads.count) + head) * b.arg32(slots.count * keyTiles)};
}

Expr Rounds::firstTileOf(KernelBuilder &b, const Head &head, const Expr &slot) const {
  return head.firstTile + (slot - b.arg32(slots.first)) * b.arg32(keyTiles);
}

Rounds::Row Rounds::rowAt(KernelBuilder &b, const WorkOrder &order, const Head &head,
                          const Expr &rank) const {
  Expr slot = b.arg32(slots.first + slots.count - 1) - rank;
  Row row{order.itemInSlot(b, head.sequence, head.head, slot), firstTileOf(b, head, slot)};
  row.item.kvHead = head.kvHead;
  return row;
}

void RoundKernel::handOver(const WorkQueue &queue, const WorkItem &item, const Expr &note) {
  queue.push(number, item, [&] { queue.writeNote(number, note); });
}

Kernel RoundKernel::finish(const WorkQueue &queue, size_t which, const Host &tickets,
                           const Roles &roles) {
  RegisterBudget registers{
      .registers = program.target.registers, .warpgroups = kWarpgroups, .loadsIndirectly = true};
  // Even without work it runs, for the other's counter.
  Host blocks = max(min(tickets, b.host[Quantity::Multiprocessors]), 1);
  auto compute = [&](const Expr &warpgroup) {
    number = use = b.i32(0);
    if (roles.start)
      roles.start(warpgroup);
    b.whileLoop(
        {&number, &use}, [&] { return queue.awaitItem(number); },
        [&] {
          roles.compute(warpgroup, [&] { return queue[number]; }, queue.noteOf(number));
          queue.release(number);
          number = number + 1;
        });
  };
  b.role("compute", kWarpgroups, tile::kWarpgroupWarps, registers.computing(), compute);
  b.role("load", 1, 1, registers.loading(), [&](const Expr &) {
    b.joinChain();
    b.store(b.i32(0), b.arg64(work.counters[1 - which]), equal(b.blockId(), 0));
    use = b.i32(0);
    queue.schedule({blocks, work.counters[which]}, b.arg32(tickets), number, {&use}, roles.take);
  });
  return b.finish(Kernel::Stage::Round, blocks, true);
}

void RoundKernel::forEachTile(const Plan &plan, const WorkItem &item,
                              function_ref<void(Expr, Expr, TileCursor::Tile)> visit) {
  TileCursor cursor(b, plan, item);
  Expr skipped = item.skipped.isNull() ? b.i32(0) : item.skipped;
  cursor.skip(skipped);
  SmallVector<Expr *> carried = cursor.state();
  carried.push_back(&use);
  b.forRange(0, item.tiles, carried, [&](const Expr &index) {
    TileCursor::Tile next = cursor.next(skipped + index);
    Expr firstColumn = plan.firstColumnOf(item.sequence, next.index);
    if (&plan != &work.byKeys || !plan.runs || !program.mask)
      return visit(index, firstColumn, next);
    // Joined runs take in empty tiles, which are stored only if the other plan has them too.
    const Plan &stored = work.byQueries;
    Expr isStored = b.boolean(true);
    b.when(plan.runs->used(b) & next.isPartial, {&isStored}, [&] {
      Expr row = stored.firstRowOf(b, item.sequence, item.head) + firstColumn / Rounds::kTile;
      isStored = unequal(stored.classOf(b, row, item.firstRow / Rounds::kTile, true), 0);
    });
    b.when(isStored, {&use}, [&] { visit(index, firstColumn, next); });
  });
}

} // namespace attnc
