#include "lowering/schedule/work/InvertedLists.h"

#include "lowering/schedule/program/CallerLists.h"
#include "lowering/schedule/program/ListedMask.h"

namespace attnc {

using tile::kWarpThreads;

InvertedLists::InvertedLists(const Program &program, int64_t pieceKeys, int64_t partialBytes,
                             Formulas &host)
    : pieceKeys(pieceKeys), pieces(keysPerBlock(program) / pieceKeys), program(program) {
  // Of partial results, for each multiprocessor. Shorter rounds lose more at their ends.
  constexpr int64_t kRoomBytes = 2'000'000;
  Host group = groupSize(host), batch = host[Quantity::Batch], kvHeads = host[Quantity::KvHeads];
  Host qLen = host[Quantity::QLen], total = host[Role::Q].size(2);
  Host allBlocks = ceilDiv(host[Quantity::KvLen], keysPerBlock(program));
  length = max(min(CallerList::totalLength(host), kLongestList), 1);
  blocks = min(allBlocks, kMostBlocks);
  listsPerQuery = select(kvHeads < CallerList::distinctHeads(host), group, 1);
  share = group / listsPerQuery;

  Host perQuery = group * length * pieces;
  Host perChunk = host[Quantity::Multiprocessors] * (kRoomBytes / (partialBytes * kWarpThreads));
  Host fitting = max(perChunk / perQuery, 1);
  queriesPerChunk = min(fitting, program.isPacked() ? total / (batch + 1) + 1 : max(qLen, 1));
  queries = {queriesPerChunk, program.storage()};
  rowsPerChunk = queriesPerChunk * group;
  lists = queriesPerChunk * listsPerQuery;
  entries = lists * length;
  chunks = kvHeads * queries.count(host);

  mostChunks = program.isPacked() ? kvHeads * (total / fitting + 2 * (batch + 1)) : chunks;
  mostQueries = kvHeads * (program.isPacked() ? 2 * total + batch + 1
                                              : batch * (qLen + (fitting < qLen) * fitting));
  mostPartials = min(perChunk * kWarpThreads, mostQueries * perQuery);
  // Rows, and places along a BlockWalk, are counted in 32 bits.
  isPossible = (CallerList::totalLength(host) < kLongestList + 1) * (allBlocks < kMostBlocks + 1) *
               (perQuery < perChunk) * (mostQueries * group < INT32_MAX) *
               (blocks * pieces < 1 << 18);
}

void InvertedLists::reserve(const ListSurvey &deciding, Regions &memory) {
  survey = deciding;
  chunks = chunks * survey.isTaken;
  rounds = max(ceilDiv(chunks, kWarpThreads), 1);
  chunksPerRound = ceilDiv(chunks, rounds);
  for (Host *bound : {&mostChunks, &mostQueries, &mostPartials})
    *bound = *bound * survey.mayBeTaken;
  Host allLists = mostQueries * listsPerQuery;
  headers = memory.reserve(mostChunks * (int64_t{4} * kHeaderWords));
  starts = memory.reserve(mostChunks * (blocks + 1) * 4);
  sorted = memory.reserve(allLists * length * 4);
  counts = memory.reserve(allLists * 4);
  ranks = memory.reserve(allLists * length);
}

void InvertedLists::describe(Variant &variant, Formulas &host) const {
  for (const Host &key :
       {survey.isTaken * pieceKeys, survey.isTaken * queriesPerChunk, survey.isTaken * entries})
    variant.plan.shapeKeys.push_back(key.in(host));
}

// Everything read from the lists is clamped, since the caller's plan may be stale.
InvertedLists::Chunk InvertedLists::loadChunk(KernelBuilder &b, const Expr &chunk,
                                              const Expr &isReal) const {
  auto field = [&](Header which, const Host &most) {
    Expr address = placeIn(b, headers, int64_t{kHeaderWords}, 4, chunk, b.i32(int{which}));
    return clamp(b.load(address, isReal, b.i32(0)), 0, b.arg32(most));
  };
  return {field(kSequence, b.host[Quantity::Batch] - (program.isPacked() ? 0 : 1)),
          chunk / b.arg32(queries.count(b.host)), field(kFirstQuery, attn::kPositionLimit),
          field(kKeyTiles, blocks * pieces)};
}

Expr InvertedLists::rowsBefore(KernelBuilder &b, const Expr &chunk, const Expr &block,
                               const Expr &isReal) const {
  Expr address = placeIn(b, starts, blocks + 1, 4, chunk, min(block, b.arg32(blocks)));
  return clamp(b.load(address, isReal, b.i32(0)), 0, b.arg32(entries)) * b.arg32(share);
}

InvertedLists::Entry InvertedLists::loadEntry(KernelBuilder &b, const Expr &chunk,
                                              const Expr &position, const Expr &isReal) const {
  Expr index = position / b.arg32(share);
  Expr word = b.load(placeIn(b, sorted, entries, 4, chunk, index),
                     isReal & within(index, b.arg32(entries)), b.i32(0));
  Expr list = clamp(word >> 9, 0, b.arg32(lists - 1)), query = list / b.arg32(listsPerQuery);
  return {{query, list - query * b.arg32(listsPerQuery) + position - index * b.arg32(share)},
          min((word >> 1) & kLongestList, b.arg32(length - 1)),
          word & 1};
}

Expr InvertedLists::loadCount(KernelBuilder &b, const Expr &chunk, const Row &row,
                              const Expr &isReal) const {
  Expr list = row.query * b.arg32(listsPerQuery) + min(row.head, b.arg32(listsPerQuery - 1));
  return clamp(b.load(placeIn(b, counts, lists, 4, chunk, list), isReal, b.i32(0)), 0,
               b.arg32(length * pieces));
}

Expr InvertedLists::partialOf(KernelBuilder &b, const Expr &chunk, const Row &row,
                              const Expr &tile) const {
  Expr query = (chunk - firstChunkOfRound(b)) * b.arg32(queriesPerChunk) + row.query;
  return (query * b.arg32(length * pieces) + tile) * b.arg32(groupSize(b.host)) + row.head;
}

Expr InvertedLists::rowNumber(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                              const Expr &query) const {
  Expr group = b.arg32(groupSize(b.host)), kvHead = head / group;
  Expr first = kvHead * b.arg32(queries.count(b.host)) + queries.firstOf(b, sequence);
  return first * b.arg32(rowsPerChunk) + query * group + (head - kvHead * group);
}

BlockTable InvertedLists::tableBeside(BlockTable other) const {
  other.search = [this, otherwise = other.search](KernelBuilder &b, const Site &site,
                                                  const Expr &query, const Expr &block,
                                                  const Expr &isReal) {
    Expr kind = otherwise(b, site, query, block, isReal & equal(b.arg32(survey.isTaken), 0));
    Expr isRead = isReal & (query < site.sequence.q.length) &
                  (site.sequence.index < b.arg32(b.host[Quantity::Batch]));
    for (const CallerList &list : kCallerLists) {
      b.forRange(0, b.arg32(list.length(b.host) * survey.isTaken), {&kind}, [&](const Expr &place) {
        Expr entry = list.loadEntry(b, site.sequence, site.head, query, place, isRead);
        kind = select(equal(entry, block), int{list.kind}, kind);
      });
    }
    return kind;
  };
  return other;
}

} // namespace attnc
