#include "lowering/schedule/work/WorkList.h"

#include "lowering/schedule/program/Logits.h"

namespace attnc {

/// With `split_size`, sequences that find no room in this many bytes are not split among blocks.
constexpr int64_t kSizedPartialBytes = int64_t{128} << 20;
/// Splits are counted in floats, whose rounding can add a few.
constexpr int64_t kSpareSplits = 8;

static Host totalQueries(const Program &program, Formulas &host) {
  return host[Role::Q].size(2) * (program.isPacked() ? 1 : host[Quantity::Batch]);
}

/// Of the sequences that have at most `most`.
static Host shortQueries(const Program &program, int64_t most, Formulas &host) {
  return min(host[Quantity::Batch] * min(host[Quantity::QLen], most), totalQueries(program, host));
}

WorkList::WorkList(const Program &program, const Plan &plan, const Taker &taker, const Taker &most,
                   bool isPersistent, Formulas &host, Regions &workspace)
    : isEven(!plan.isNeeded && !program.isPaged()), program(program), plan(plan), taker(taker),
      isPersistent(isPersistent), counter(workspace.reserve(128)),
      blocks(host[Quantity::Multiprocessors] * taker.residents),
      sequences(host[Quantity::Batch] + (program.isPacked() ? 1 : 0)),
      tilesPerSplit(ceilDiv(host[Quantity::SplitSize], plan.inner.block)) {
  isFixed = 0 < tilesPerSplit + host[Quantity::Splits];
  if (isPersistent && Prefixes::canBeShared(program))
    prefixes.emplace(program, plan, taker.blockM, tilesPerSplit, sharesTiles(), host);
  partialRows = sizePartials(most, host);
  sizeItems(most, host);

  // More blocks than fit the GPU at once even out a kernel that takes no tickets.
  int64_t waves = isPersistent ? 1 : 2;
  Host isSized = 0 < tilesPerSplit;
  mostBlocks = isPersistent ? blocks : select(isSized, blocks * waves, mostItems);
  Host carriers = min(host[Quantity::Multiprocessors] * most.residents * waves, mostPlaces);
  Host rows = partialRows + isSized * carriers * most.blockM * most.holders;
  partials = {workspace.reserve(rows * Partials::kHeaderBytes),
              workspace.reserve(rows * (4 * program.vHeadDim())), program.vHeadDim()};
  if (isEven)
    return;

  Host given = host[Quantity::ListAddress];
  Regions memory{select(0 < given, given, workspace.address + workspace.bytes)};
  counts = memory.reserve(8);
  entries = memory.reserve(sequences * (4 * kEntryWords));
  places = memory.reserve(mostPlaces * 8);
  if (prefixes)
    prefixes->reserve(host, memory);
  bytes = memory.bytes;
  workspace.reserve(bytes);
}

Host WorkList::sizePartials(const Taker &most, Formulas &host) const {
  Host heads = host[Quantity::Heads], tiles = plan.keyTiles(host), wanted = host[Quantity::Splits];
  Host rows = totalQueries(program, host) * heads;
  Host splits = host[Quantity::Multiprocessors] * most.residents * kMostSplitsPerBlock;
  Host chosen = (splits + kSpareSplits) * most.blockM;
  if (prefixes)
    chosen = chosen + 2 * shortQueries(program, Prefixes::kMostQueries, host) * heads;
  // A member's own split may be empty.
  int64_t spare = prefixes ? 1 : 0;
  return select(0 < tilesPerSplit,
                min(rows * (ceilDiv(tiles, tilesPerSplit) + spare),
                    kSizedPartialBytes / (Partials::kHeaderBytes + 4 * program.vHeadDim())),
                select(0 < wanted,
                       shortQueries(program, kMostDecodeQueries, host) * heads * min(wanted, tiles),
                       min(rows * (tiles + spare), chosen)));
}

void WorkList::sizeItems(const Taker &most, Formulas &host) {
  Host batch = host[Quantity::Batch], heads = host[Quantity::Heads], queries = host[Quantity::QLen];
  Host tiles = max(plan.keyTiles(host), 1), wanted = host[Quantity::Splits];
  Host isSized = 0 < tilesPerSplit, rows = totalQueries(program, host) * heads;
  auto withSplits = [&](const Host &whole, const Taker &by) {
    Host chosen = host[Quantity::Multiprocessors] * by.residents * kMostSplitsPerBlock +
                  kSpareSplits + (prefixes ? batch * host[Quantity::KvHeads] * by.slices : 0);
    return min(whole * select(isFixed - isSized, min(wanted, tiles), tiles + 1),
               whole + select(isFixed, partialRows * by.slices, chosen));
  };
  mostPlaces = withSplits(
      (totalQueries(program, host) / tile::kWarpRows + sequences) * heads * most.slices, most);

  Host headsPerTile = max(sharesTiles() * taker.blockM / (1 << ceilLog2(queries)), 1);
  Host columns = host[Quantity::KvHeads] * ceilDiv(groupSize(host), headsPerTile) * taker.slices;
  Host width = columns * ceilDiv(queries, taker.blockM), whole = batch * width;
  if (!isEven) {
    if (program.isPacked())
      whole =
          batch * columns + (totalQueries(program, host) / taker.blockM + 1) * heads * taker.slices;
    mostItems = min(withSplits(whole, taker), mostPlaces);
    mostMergedRows = min(rows, partialRows / 2);
    return;
  }

  // As the list's kernel would choose.
  Host chosen = 1, leastTime = ceilDiv(whole, blocks) * (tiles + kItemTime);
  for (int64_t each = 1; each <= kMostSplitsPerBlock; ++each) {
    Host splits = min(max(blocks * each / whole, 1), tiles);
    Host time = ceilDiv(whole * splits, blocks) * (ceilDiv(tiles, splits) + kItemTime) + kMergeTime;
    chosen = select(time < leastTime, splits, chosen);
    leastTime = min(time, leastTime);
  }
  Host sized = ceilDiv(tiles, tilesPerSplit);
  evenSplits = select(
      isSized, select((1 < chosen) * (rows * sized < partialRows + 1), sized, 1),
      select(0 < wanted, select(kMostDecodeQueries < queries, 1, min(wanted, tiles)), chosen));
  evenItems = width * evenSplits;
  mostItems = batch * evenItems;
  mostMergedRows = (1 < evenSplits) * rows;
}

void WorkList::describe(Variant &variant, Formulas &host) const {
  for (const Host &count : {mostItems, partialRows})
    variant.requirements.push_back(
        {count.in(host), int64_t{1} << 30, "splits of queries; the limit is 2^30"});
  if (isEven)
    return;
  variant.plan.listBytes = bytes.in(host);
  for (const Host &key :
       {host[Quantity::Batch], host[Quantity::Heads], host[Quantity::KvHeads], host[Quantity::QLen],
        host[Quantity::KvLen], host[Role::Q].size(2), host[Quantity::Splits], tilesPerSplit,
        taker.blockM, taker.slices, blocks, Host(plan.inner.block), sharesTiles(), partialRows,
        bytes, prefixes ? prefixes->isSought : 0})
    variant.plan.listKeys.push_back(key.in(host));
}

Host WorkList::sharesTiles() const {
  return Logits::allowsSharedTiles(program) ? plan.headTables < 2 : 0;
}

WorkList::Shape WorkList::shapeOf(KernelBuilder &b, const Expr &queries) const {
  Expr blockM = b.arg32(taker.blockM);
  Expr bits = 32 - emit<math::CountLeadingZerosOp>(max(queries - 1, 0));
  Expr shares = (b.arg32(sharesTiles()) > 0) & ((blockM >> bits) > 0);
  Shape shape{select(shares, bits, HeadPacking::kAllRows)};
  shape.headsPerTile = max(blockM >> shape.rowBits, 1);
  shape.tilesPerGroup = (b.arg32(groupSize(b.host) - 1) + shape.headsPerTile) / shape.headsPerTile;
  shape.columns = shape.tilesPerGroup * b.arg32(b.host[Quantity::KvHeads] * taker.slices);
  shape.rowTiles = (queries + blockM - 1) / blockM;
  return shape;
}

SmallVector<Expr *> WorkList::Entry::fields() {
  return {&start,        &queries,        &tiles,      &firstWord,   &splits,
          &firstPartial, &firstMergedRow, &firstSplit, &sharedTiles, &sharedSplits,
          &members,      &firstMember,    &width};
}

WorkList::Entry WorkList::loadEntry(KernelBuilder &b, const Expr &sequence,
                                    const Expr &isReal) const {
  Entry entry;
  Expr first = b.arg64(entries) + sequence.i64() * (4 * kEntryWords);
  for (auto [index, field] : llvm::enumerate(entry.fields()))
    *field = b.load(first + 4 * index, isReal, b.i32(0));
  if (!prefixes)
    entry.sharedTiles = entry.sharedSplits = entry.members = entry.firstMember = b.i32(0);
  return entry;
}

void WorkList::storeEntry(KernelBuilder &b, const Expr &sequence, Entry entry,
                          const Expr &isReal) const {
  Expr first = b.arg64(entries) + sequence.i64() * (4 * kEntryWords);
  for (auto [index, field] : llvm::enumerate(entry.fields()))
    if (!field->isNull())
      b.store(*field, first + 4 * index, isReal);
}

Expr WorkList::planRowOf(KernelBuilder &b, const WorkItem &item, const Expr &rowTile) const {
  if (!plan.isNeeded)
    return {};
  Expr rows = b.arg32(plan.rows);
  return plan.tableOf(b, item.sequence.index, item.head) * rows +
         min(plan.outer.firstSlot(b, item.sequence) + rowTile, rows - 1);
}

// Everything read from the plan is clamped, since the caller's may be stale.
Expr WorkList::lookUp(KernelBuilder &b, WorkItem &item, const Expr &isReal) const {
  item.tiles = select(isReal, ceilDiv(item.sequence.kv.length, plan.inner.block), 0);
  if (!plan.isNeeded)
    return {};
  Expr rows = b.arg32(plan.rows), table = plan.tableOf(b, item.sequence.index, item.head) * rows;
  auto entry = [&](const Expr &row, Plan::OrderField field, const Expr &most) {
    return clamp(b.load(plan.orderField(b, row, field), isReal, b.i32(0)), 0, most);
  };
  Expr ranked = table + entry(item.planRow, Plan::kRank, rows - 1);
  item.tiles = entry(ranked, Plan::kVisitedTiles, item.tiles);
  item.firstWord = entry(ranked, Plan::kFirstWord, b.arg32(plan.rowWords - 1));
  return entry(ranked, Plan::kLastWord, b.arg32(plan.rowWords - 1));
}

} // namespace attnc
