#include "lowering/schedule/work/TileLists.h"

#include "lowering/schedule/program/CallerLists.h"

#include <numeric>

namespace attnc {

bool TileLists::serve(const Program &program) {
  // A widened copy of Q is laid out by tiles of queries.
  return program.hasBlockLists() && attn::ProblemOp(program.problem).getListBlockAttr()[0] == 1 &&
         !program.is8Bit(Role::Q);
}

/// The checks of indices must still find a block that the mask has been asked about.
static bool maskIsChecked(const Program *audit) {
  return audit && !matchPattern(resultsOf(audit->faults)[attn::kOfMask], m_Zero());
}

/// Whether one evaluation of the mask decides a listed block, for all heads.
static bool maskDecidesBlocks(const Program &program, int64_t blockKeys) {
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

Host TileLists::queriesIn(const Program &program, int64_t rows, Formulas &host) {
  // Dropout draws a tile's bits for one head.
  return program.hasDropout() ? rows : max((rows & -rows) / (1 << ceilLog2(groupSize(host))), 1);
}

int64_t TileLists::spanOf(const Program &program, const Tiles &dense) {
  return std::lcm(keysPerBlock(program), dense.blockN);
}

TileLists::TileLists(const Program &program, const Program *audit, const Tiles &tiles,
                     int64_t slices, const Host &blocks, Formulas &host, Regions &memory,
                     Regions &workspace, const ListRoute &route)
    : route(route), rows{{attn::Axis::Q, 1, program.storage()}}, program(program),
      blockN(tiles.blockN), slices(slices), blockKeys(keysPerBlock(program)), spanKeys(blockKeys),
      gathersKeys(program.gathersKeys),
      appliesMask(!maskIsChecked(audit) && maskDecidesBlocks(program, blockKeys)),
      mayPromote(!maskIsChecked(audit) && !appliesMask), counter(workspace.reserve(128)) {
  Host kvHeads = host[Quantity::KvHeads], heads = CallerList::distinctHeads(host);
  byHead = kvHeads < heads;
  byGroup = 1 < heads;
  queriesPerTile = queriesIn(program, tiles.blockM, host);
  // Gathered among the keys of other queries, a row's keys would round in other ways.
  if (program.gathersKeys && !program.hasDropout())
    queriesPerTile = select(0 < host[Quantity::SplitSize], 1, queriesPerTile);
  Host keys = host[Quantity::KvLen], bytes = layOut(tiles.blockM, tiles.blockN, keys, memory, host);
  if (route.dense) {
    Host fewer = std::exchange(queriesPerTile, queriesIn(program, route.dense->blockM, host));
    spanBits = llvm::Log2_64(spanOf(program, *route.dense) / blockKeys);
    bytes = max(bytes, layOut(route.dense->blockM, route.dense->blockN,
                              min(keys, route.mostDenseKeys), memory, host));
    queriesPerTile = select(route.isDense, queriesPerTile, fewer);
    spanBits = spanBits * route.isDense;
    layOut(select(route.isDense, route.dense->blockM, tiles.blockM),
           select(route.isDense, route.dense->blockN, tiles.blockN), keys, memory, host);
  }
  memory.bytes = bytes;
  rowBits = program.hasDropout() ? HeadPacking::kAllRows : ceilLog2(queriesPerTile);

  items = rowTiles * kvHeads * tilesPerGroup * slices;
  if (!program.decodes())
    return;
  constexpr int64_t kMostSplits = 32, kFewestTiles = 2;
  Host most = max(min(capacity * blockKeys / (kFewestTiles * blockN), kMostSplits), 1);
  // The slots of a packed batch that have no sequence take no time.
  Host busy =
      program.isPacked() ? min(host[Role::Q].size(2), rowTiles - 1) * (items / rowTiles) : items;
  Host room = min(rows.count(host) * kMostSplits, 4 * blocks * tiles.blockM);
  Host isWhole = max(isBatchInvariant(host), route.survey ? route.survey->isTaken : 0);
  splits = select(max(isWhole, route.isDense), 1,
                  max(min(min(blocks / busy, room / rows.count(host)), most), 1));
  items = items * splits;
  partials = {workspace.reserve(room * Partials::kHeaderBytes),
              workspace.reserve(room * (4 * program.vHeadDim())), program.vHeadDim()};
}

Host TileLists::layOut(const Host &height, const Host &width, const Host &keys, Regions memory,
                       Formulas &host) {
  Host group = groupSize(host);
  headsPerTile = height / queriesPerTile;
  tilesPerGroup = ceilDiv(group, headsPerTile);
  rowTiles = queryTiles().count(host);
  columns = select(byGroup, host[Quantity::KvHeads], 1) * select(byHead, tilesPerGroup, 1);
  count = rowTiles * columns;
  joined = min(queriesPerTile, host[Quantity::QLen]) * select(byHead, min(headsPerTile, group), 1);
  capacity = min(joined * CallerList::totalLength(host), ceilDiv(keys, blockKeys << spanBits));
  hasClasses = max(1 < joined + spanBits, appliesMask ? 0 : host[Role::PartialCounts].given());
  // A tile reads all its words, even if it has no slots.
  Host perTile = ceilDiv(width, classUnit() * blockKeys) * (classUnit() / kClassesPerWord);
  classWords =
      hasClasses * ceilDiv(max(capacity << spanBits, 1), kClassesPerWord * perTile) * perTile;
  slots = memory.reserve(count * 4);
  entries = memory.reserve(count * capacity * 4);
  classes = memory.reserve(count * joined * classWords * 4);
  return memory.bytes;
}

TileLists TileLists::onDenseRoute(const Tiles &dense) const {
  TileLists lists = *this;
  lists.blockN = dense.blockN;
  lists.spanKeys = spanOf(program, dense);
  lists.gathersKeys = false;
  return lists;
}

void TileLists::describe(Variant &variant, Formulas &host) const {
  variant.requirements.push_back(
      {items.in(host), int64_t{1} << 30, "tiles of queries; the limit is 2^30"});
  variant.requirements.push_back({(joined * CallerList::totalLength(host)).in(host),
                                  int64_t{1} << 30,
                                  "listed blocks for one tile; the limit is 2^30"});
  variant.plan.headTables = Host(0).in(host);
  for (const Host &key : {host[Quantity::Batch], host[Quantity::Heads], host[Quantity::KvHeads],
                          queriesPerTile, columns, joined, capacity, hasClasses, spanBits})
    variant.plan.shapeKeys.push_back(key.in(host));
}

//===-- Places --------------------------------------------------------------------------------===//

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
               b.arg32(min((capacity << spanBits) * blockKeys, b.host[Quantity::KvLen])));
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
  Expr place = placeOfClass(entry);
  Expr word = b.loadInput(classWordAt(b, list, member, place / kClassesPerWord), isReal, b.i32(0));
  Expr bits = word >> (place % kClassesPerWord * 2);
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
  Expr bits = b.arg32(spanBits), span = block >> bits;
  Expr end = ((ceilDiv(loadSlots(b, list, isReal), blockKeys) - 1) >> bits) + 1;
  Expr entry = end * 0 + block * 0;
  auto spanAt = [&](const Expr &tried) {
    return b.load(entryAt(b, list, tried), tried < end, b.i32(INT32_MAX));
  };
  Expr steps = b.arg32(ceilLog2(capacity));
  b.forRange(0, steps, {&entry}, [&](const Expr &step) {
    Expr tried = entry + (1 << (steps - 1 - step));
    entry = select(spanAt(tried) <= span, tried, entry);
  });
  return {block - ((span - entry) << bits), equal(spanAt(entry), span)};
}

//===-- Reading -------------------------------------------------------------------------------===//

WorkItem TileLists::itemOf(KernelBuilder &b, const Expr &ticket) const {
  // Items that read the same keys run together, and late queries, which tend to have more, first.
  Host kvHeads = b.host[Quantity::KvHeads];
  auto [kvHead, rank] = Sweep(kvHeads, items / kvHeads, true, b.host).cellOf(b, ticket);
  Expr left = rank;
  auto digit = [&](const Host &base) {
    Expr size = b.arg32(base), all = std::exchange(left, left / size);
    return all - left * size;
  };
  WorkItem item;
  item.part = digit(slices);
  Expr firstInGroup = digit(tilesPerGroup) * b.arg32(headsPerTile), split = digit(splits);
  Expr rowTile = b.arg32(rowTiles - 1) - left, group = b.arg32(groupSize(b.host));
  item.kvHead = kvHead;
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
    return gathersKeys ? first + step : first;
  };
  auto keyAt = [this, &b, item, entryOf](const Expr &first, const Expr &step) {
    Expr slot = entryOf(first, step), last = max(item.sequence.kv.length - 1, 0);
    Expr span =
        b.loadInput(entryAt(b, item.planRow, slot / spanKeys), slot < slotsOf(item), b.i32(0));
    Expr key = emit<arith::MinUIOp>(span * spanKeys + slot % spanKeys, last);
    return gathersKeys ? key : key + step;
  };
  auto classAt = [this, &b, item](const Expr &head, const Expr &query, const Expr &first,
                                  const Expr &step) {
    Expr slot = gathersKeys || blockKeys % blockN != 0 ? first + step : first;
    return loadClass(b, item.planRow, memberOf(b, head - item.head, query - item.firstRow),
                     slot / blockKeys, slot < slotsOf(item));
  };
  return {slotsOf(item), keyAt, classAt};
}

bool TileLists::hasTileClasses() const {
  if (blockKeys == 1)
    return blockN % TileClasses::kInterleaved == 0;
  return blockKeys % blockN == 0 || (llvm::isPowerOf2_64(blockKeys) && llvm::isPowerOf2_64(blockN));
}

Expr TileLists::classesOf(KernelBuilder &b, const WorkItem &item, const Rows &own) const {
  Expr query = own.position - (item.sequence.q.offset + item.firstRow);
  return classWordAt(b, item.planRow, memberOf(b, own.head - item.head, query), b.i32(0));
}

// What lies past the list's last slot is never written, but the tile's edge hides it.
void TileLists::loadClasses(KernelBuilder &b, const Expr &ofRows, Logits::Tile &tile) const {
  TileClasses own{{}, blockKeys, !appliesMask};
  Expr first = tile.firstColumn / blockKeys;
  int64_t count = llvm::divideCeilSigned(blockN, blockKeys);
  for (int64_t step = 0; step < count; step += classUnit()) {
    Expr address = ofRows + (first / kClassesPerWord * 4).i64() + step / kClassesPerWord * 4;
    if (blockKeys == 1)
      address = address + (b.iota(tile::Index::ThreadColumn, 8, b.mmaLayout()) * 2).i64();
    Expr word = b.loadInput(address, isPartial(b), b.i32(0));
    if (blockKeys == 1)
      word = b.reduceRows(tile::Combiner::Or, word, 4);
    if (count < kClassesPerWord)
      word = (word >> (first % kClassesPerWord * 2)) & ((1 << 2 * count) - 1);
    own.words.push_back(word);
  }
  own.applyTo(program, tile);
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
