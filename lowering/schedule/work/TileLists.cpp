#include "lowering/schedule/work/TileLists.h"

#include "lowering/schedule/program/CallerLists.h"

namespace attnc {

bool TileLists::serve(const Program &program) {
  // Quantised copies are laid out by tiles of queries and keys.
  return program.hasBlockLists() && attn::ProblemOp(program.problem).getListBlockAttr()[0] == 1 &&
         !program.isInt8() && !program.is8Bit(Role::Q);
}

/// Whether one evaluation of the mask decides a listed block, for all heads.
static bool maskDecidesBlocks(const Program &program, const Program *audit, int64_t blockKeys) {
  // The checks of indices must still find a block that the mask has been asked about.
  if (audit && !matchPattern(resultsOf(audit->faults)[attn::kOfMask], m_Zero()))
    return false;
  auto isListed = [](Value x) {
    auto fetch = x.getDefiningOp<attn::FetchOp>();
    return fetch && declarationOf(fetch).getInternal();
  };
  auto readsOnly = [&](Operation *op) {
    return llvm::none_of(attn::inputsOf(op), [&](Value x) {
      return x == program.mask->getArgument(attn::kHead) ||
             (blockKeys > 1 && x == program.mask->getArgument(attn::kKey));
    });
  };
  return llvm::all_of(attn::sliceOf(*program.mask, resultsOf(program.mask), isListed), readsOnly);
}

TileLists::TileLists(const Program &program, const Program *audit, const Tiles &tiles,
                     int64_t slices, const Host &blocks, Formulas &host, Regions &memory,
                     Regions &workspace)
    : rows{{attn::Axis::Q, 1, program.storage()}}, program(program), blockM(tiles.blockM),
      blockN(tiles.blockN), slices(slices),
      blockKeys(attn::ProblemOp(program.problem).getListBlockAttr()[1]),
      appliesMask(maskDecidesBlocks(program, audit, blockKeys)), counter(workspace.reserve(128)) {
  Host batch = host[Quantity::Batch], kvHeads = host[Quantity::KvHeads], group = groupSize(host);
  Host isFixed = 0 < host[Quantity::SplitSize] + host[Quantity::Splits];
  // Dropout draws a tile's bits for one head.
  queriesPerTile =
      program.hasDropout() ? blockM : max((blockM & -blockM) / (1 << ceilLog2(group)), 1);
  // Gathered among the keys of other queries, a row's keys would round in other ways.
  if (program.gathersKeys && !program.hasDropout())
    queriesPerTile = select(0 < host[Quantity::SplitSize], 1, queriesPerTile);
  rowBits = program.hasDropout() ? HeadPacking::kAllRows : ceilLog2(queriesPerTile);
  headsPerTile = blockM / queriesPerTile;
  tilesPerGroup = ceilDiv(group, headsPerTile);
  rowTiles = program.isPacked() ? host[Role::Q].size(2) / queriesPerTile + batch + 1
                                : batch * ceilDiv(host[Quantity::QLen], queriesPerTile);

  Host heads = 1, length = 0;
  for (const CallerList &list : kCallerLists) {
    for (Role role : {list.counts, list.indices}) {
      Host stride = host[role].stride(1);
      heads = max(heads, ((stride < 0) + (0 < stride)) * host[role].size(1));
    }
    length = length + list.length(host);
  }
  byHead = kvHeads < heads;
  byGroup = 1 < heads;
  columns = select(byGroup, kvHeads, 1) * select(byHead, tilesPerGroup, 1);
  count = rowTiles * columns;
  joined = min(queriesPerTile, host[Quantity::QLen]) * select(byHead, min(headsPerTile, group), 1);
  capacity = min(joined * length, ceilDiv(host[Quantity::KvLen], blockKeys));
  hasClasses = max(1 < joined, appliesMask ? 0 : host[Role::PartialCounts].given());
  classWords = hasClasses * ceilDiv(capacity, kClassesPerWord);
  slots = memory.reserve(count * 4);
  entries = memory.reserve(count * capacity * 4);
  classes = memory.reserve(count * joined * classWords * 4);

  items = rowTiles * kvHeads * tilesPerGroup * slices;
  if (!program.decodes())
    return;
  constexpr int64_t kMostSplits = 32, kFewestTiles = 2;
  Host most = max(min(capacity * blockKeys / (kFewestTiles * blockN), kMostSplits), 1);
  // The slots of a packed batch that have no sequence take no time.
  Host busy =
      program.isPacked() ? min(host[Role::Q].size(2), rowTiles - 1) * (items / rowTiles) : items;
  Host room = min(rows.count(host) * kMostSplits, 4 * blocks * blockM);
  splits = select(isFixed, 1, max(min(min(blocks / busy, room / rows.count(host)), most), 1));
  items = items * splits;
  partials = {workspace.reserve(room * Partials::kHeaderBytes),
              workspace.reserve(room * (4 * program.vHeadDim())), program.vHeadDim()};
}

void TileLists::describe(Variant &variant, Formulas &host) const {
  variant.requirements.push_back(
      {items.in(host), int64_t{1} << 30, "tiles of queries; the limit is 2^30"});
  variant.requirements.push_back(
      {(joined * (kCallerLists[0].length(host) + kCallerLists[1].length(host))).in(host),
       int64_t{1} << 30, "listed blocks for one tile; the limit is 2^30"});
  variant.plan.headTables = Host(0).in(host);
  for (const Host &key : {host[Quantity::Batch], host[Quantity::Heads], host[Quantity::KvHeads],
                          queriesPerTile, columns, joined, capacity, hasClasses})
    variant.plan.shapeKeys.push_back(key.in(host));
}

//===-- Places --------------------------------------------------------------------------------===//

/// As in a Tiling, whose block cannot be a formula.
Expr TileLists::firstRowTile(KernelBuilder &b, const Sequence &sequence) const {
  return program.isPacked() ? sequence.q.start / b.arg32(queriesPerTile) + sequence.index
                            : sequence.index * b.arg32(rowTiles / b.host[Quantity::Batch]);
}

Tiling::Tile TileLists::locate(KernelBuilder &b, const Expr &rowTile) const {
  Host batch = b.host[Quantity::Batch];
  Expr size = b.arg32(queriesPerTile);
  auto startsBefore = [&](const Expr &tried) {
    Expr start = loadEntry(b, Role::QStarts, tried, true, b.i32(0));
    return clamp(start, 0, b.arg32(b.host[Role::Q].size(2))) / size + tried <= rowTile;
  };
  Expr index = program.isPacked() ? findLast(b, b.arg32(batch + 1), startsBefore)
                                  : rowTile / b.arg32(rowTiles / batch);
  Sequence sequence = Sequence::load(b, index, program.storage());
  Expr length = sequence.q.length, number = rowTile - firstRowTile(b, sequence);
  Expr firstRow = select(within(number, (length + size - 1) / size), number * size, length);
  return {sequence, firstRow, min(length - firstRow, size)};
}

Expr TileLists::listOf(KernelBuilder &b, const Expr &rowTile, const Expr &head) const {
  Expr group = b.arg32(groupSize(b.host)), kvHead = head / group;
  Expr column = select(b.arg32(byHead) > 0,
                       kvHead * b.arg32(tilesPerGroup) + head % group / b.arg32(headsPerTile),
                       kvHead * b.arg32(byGroup));
  return rowTile * b.arg32(columns) + column;
}

// Everything read from the lists is clamped, since the caller's plan may be stale.
Expr TileLists::loadSlots(KernelBuilder &b, const Expr &list, const Expr &isReal) const {
  return clamp(b.load(b.arg64(slots) + list.i64() * 4, isReal, b.i32(0)), 0,
               b.arg32(min(capacity * blockKeys, b.host[Quantity::KvLen])));
}

Expr TileLists::entryAt(KernelBuilder &b, const Expr &list, const Expr &entry) const {
  return b.arg64(entries) + list.i64() * b.arg64(capacity * 4) + entry.i64() * 4;
}

Expr TileLists::memberOf(KernelBuilder &b, const Expr &head, const Expr &query) const {
  Expr queries = b.arg32(min(queriesPerTile, b.host[Quantity::QLen]));
  return clamp(head * b.arg32(byHead) * queries + query, 0, b.arg32(joined - 1));
}

Expr TileLists::classWordAt(KernelBuilder &b, const Expr &list, const Expr &member,
                            const Expr &word) const {
  return b.arg64(classes) + list.i64() * b.arg64(joined * classWords * 4) +
         member.i64() * b.arg64(classWords * 4) + word.i64() * 4;
}

/// A block may be listed as both kinds.
Expr TileLists::loadClass(KernelBuilder &b, const Expr &list, const Expr &member, const Expr &entry,
                          const Expr &isReal) const {
  Expr word = b.loadInput(classWordAt(b, list, member, entry / kClassesPerWord), isReal, b.i32(0));
  Expr bits = word >> (entry % kClassesPerWord * 2);
  return select(unequal(bits & int{kFullBlock}, 0), int{kFullBlock},
                appliesMask ? b.i32(int{kUnlistedBlock}) : bits & int{kPartialBlock});
}

Expr TileLists::classOf(KernelBuilder &b, const Expr &list, const Expr &member, const Expr &entry,
                        const Expr &isFound) const {
  return select(isFound & ~isPartial(b), int{kFullBlock},
                loadClass(b, list, member, entry, isFound & isPartial(b)));
}

std::pair<Expr, Expr> TileLists::find(KernelBuilder &b, const Expr &list, const Expr &block,
                                      const Expr &isReal) const {
  Expr end = ceilDiv(loadSlots(b, list, isReal), blockKeys), entry = end * 0 + block * 0;
  auto blockAt = [&](const Expr &tried) {
    return b.load(entryAt(b, list, tried), tried < end, b.i32(INT32_MAX));
  };
  Expr steps = b.arg32(ceilLog2(capacity));
  b.forRange(0, steps, {&entry}, [&](const Expr &step) {
    Expr tried = entry + (1 << (steps - 1 - step));
    entry = select(blockAt(tried) <= block, tried, entry);
  });
  return {entry, equal(blockAt(entry), block)};
}

//===-- Reading -------------------------------------------------------------------------------===//

WorkItem TileLists::itemOf(KernelBuilder &b, const Expr &ticket) const {
  // Items that read the same keys run together, and late queries, which tend to have more, first.
  Expr left = ticket;
  auto digit = [&](const Host &base) {
    Expr size = b.arg32(base), all = std::exchange(left, left / size);
    return all - left * size;
  };
  WorkItem item;
  item.part = digit(slices);
  Expr firstInGroup = digit(tilesPerGroup) * b.arg32(headsPerTile), split = digit(splits);
  Expr rowTile = b.arg32(rowTiles - 1) - digit(rowTiles), group = b.arg32(groupSize(b.host));
  item.kvHead = left;
  item.head = item.kvHead * group + firstInGroup;
  item.heads = min(b.arg32(headsPerTile), group - firstInGroup);
  item.rowBits = b.arg32(rowBits);
  item.split = split;

  Tiling::Tile tile = locate(b, rowTile);
  item.sequence = tile.sequence;
  item.firstRow = tile.firstRow;
  item.rows = tile.rows;
  item.planRow = listOf(b, rowTile, item.head);
  Expr all = min(loadSlots(b, item.planRow, tile.rows > 0), tile.sequence.kv.length);
  item.tiles = ceilDiv(all, blockN);
  item.takeRun(split, b.arg32(splits));
  item.firstWord = select(item.tiles > 0, all, 0);
  item.skipped = select(item.tiles > 0, item.skipped, 0);
  item.tiles = max(item.tiles, 1);
  return item;
}

// Kernels read the lists only after a wait that their addresses depend on, so as inputs.
ListedKeys TileLists::keysOf(KernelBuilder &b, const WorkItem &item) const {
  auto entryOf = [this](const Expr &first, const Expr &step) {
    return program.gathersKeys ? first + step : first;
  };
  auto keyAt = [this, &b, item, entryOf](const Expr &first, const Expr &step) {
    Expr slot = entryOf(first, step), last = max(item.sequence.kv.length - 1, 0);
    Expr block =
        b.loadInput(entryAt(b, item.planRow, slot / blockKeys), slot < slotsOf(item), b.i32(0));
    Expr key = emit<arith::MinUIOp>(block * blockKeys + slot % blockKeys, last);
    return program.gathersKeys ? key : key + step;
  };
  auto classAt = [this, &b, item, entryOf](const Expr &head, const Expr &query, const Expr &first,
                                           const Expr &step) {
    Expr slot = entryOf(first, step);
    return loadClass(b, item.planRow, memberOf(b, head - item.head, query - item.firstRow),
                     slot / blockKeys, slot < slotsOf(item));
  };
  return {slotsOf(item), keyAt, classAt};
}

BlockTable TileLists::table() const {
  BlockTable table;
  table.rows = attn::kPositionLimit;
  table.columns = attn::kPositionLimit;
  table.search = [this](KernelBuilder &b, const Site &site, const Expr &query, const Expr &block,
                        const Expr &isReal) {
    Expr size = b.arg32(queriesPerTile), rowTile = firstRowTile(b, site.sequence) + query / size;
    Expr list = listOf(b, rowTile, site.head);
    auto [entry, isFound] = find(
        b, list, block, isReal & (query < site.sequence.q.length) & (rowTile < b.arg32(rowTiles)));
    Expr head = site.head % b.arg32(groupSize(b.host)) % b.arg32(headsPerTile);
    return classOf(b, list, memberOf(b, head, query % size), entry, isFound);
  };
  return table;
}

} // namespace attnc
