#include "lowering/schedule/forward/ListRoutes.h"

#include "lowering/schedule/program/CallerLists.h"
#include "lowering/schedule/program/ListedMask.h"
#include "lowering/schedule/work/BlockWalk.h"

namespace attnc {
namespace {

// Times, in tenths of what dense attention takes for a pair. Measured on an H200 at head size 128.
/// For a pair in a tile of joined lists.
constexpr int64_t kJoinedPair = 15, kGatheredPair = 21, kDensePair = 12;
/// By blocks: for a pair, for a partial result, and for each multiprocessor in a round.
constexpr int64_t kBlockPair = 21, kPartial = 2400, kRound = 2'300'000;

/// Beyond these, a route never wins: the keys for each that a tile's rows list, and a group's
/// heads.
constexpr int64_t kSparsestDense = 4, kLargestGroup = 32;

/// All times are for one row of Q.
class Estimates {
public:
  Estimates(const Program &program, Formulas &host)
      : program(program), host(host), group(groupSize(host)),
        queries(host[Role::Q].size(0) * host[Role::Q].size(2)),
        length(CallerList::totalLength(host)),
        reach(
            max(host[Quantity::KvLen] - min(host[Quantity::QLen], host[Quantity::KvLen]) / 2, 1)) {}

  /// Of tiles with so many rows, whose lists name spans of so many keys. `heads` of a group differ.
  Host joined(int64_t rows, int64_t spanKeys, int64_t perPair, const Host &heads = 1) const {
    Host each = TileLists::queriesIn(program, rows, host);
    Host tiles = QueryTiles{each, program.storage()}.count(host) * host[Quantity::KvHeads] *
                 ceilDiv(group, rows / each);
    Host computed = max(tiles, host[Quantity::Multiprocessors]) * rows;
    return distinct(min(each, host[Quantity::QLen]) * heads * length * spanKeys) * perPair *
           computed / allRows();
  }

  /// The blocks that a row lists.
  Host entries() const { return min(length, ceilDiv(reach, keysPerBlock(program))); }

  Host byBlocks(const InvertedLists &lists) const {
    Host rounds = ceilDiv(lists.chunks, tile::kWarpThreads);
    // Each round goes through the keys of its sequences.
    Host keys = program.storage().packs(attn::Axis::Kv) ? host[Role::K].size(2)
                                                        : host[Quantity::Batch] * reach;
    Host pieces = max(rounds * reach, host[Quantity::KvHeads] * keys) / lists.pieceKeys;
    int64_t perPartial = kPartial + lists.pieceKeys * kBlockPair;
    // A narrow head saves more in partial results than in the softmax.
    if (program.vHeadDim() <= 64)
      perPartial = perPartial * 7 / 10;
    Host fixed = pieces * (BlockWalk::kRowsPerPiece * perPartial / 2) +
                 rounds * host[Quantity::Multiprocessors] * kRound;
    return entries() * lists.pieces * perPartial + fixed / allRows();
  }

private:
  const Program &program;
  Formulas &host;
  Host group, queries, length;
  /// The keys that a query chooses among, if attention is causal.
  Host reach;

  Host allRows() const { return queries * host[Quantity::Heads]; }
  /// About how many are left of so many keys chosen at random.
  Host distinct(const Host &chosen) const {
    Host fewer = min(chosen, reach), more = max(chosen, reach);
    return fewer * (more * 32 / (more + fewer / 2)) / 32;
  }
};

} // namespace

ListRoute chooseRoute(const Program &program, const ForwardConfigs &configs,
                      const InvertedLists *inverted, Regions &memory, Formulas &host) {
  ListRoute route;
  Estimates estimates(program, host);
  // Routes round in different ways.
  Host isFree = 1 - TileLists::isBatchInvariant(host);
  const Tiles &usual = configs.general.tiles;
  int64_t perPair = program.gathersKeys ? kGatheredPair : kJoinedPair;
  Host best = estimates.joined(usual.blockM, keysPerBlock(program), perPair);
  // Lists for each head are often copies, but need not be.
  Host heads =
      select(host[Quantity::KvHeads] < CallerList::distinctHeads(host), groupSize(host), 1);
  Host worst = estimates.joined(usual.blockM, keysPerBlock(program), perPair, heads);
  Host perSlot = usual.blockM * perPair, byBlocks, mayGoByBlocks = 0, canGoByBlocks = 0;
  if (inverted) {
    byBlocks = estimates.byBlocks(*inverted);
    mayGoByBlocks = isFree * (groupSize(host) < kLargestGroup + 1);
    canGoByBlocks = mayGoByBlocks * inverted->isPossible;
  }

  if (configs.forDense) {
    const Tiles &tiles = route.dense.emplace(configs.forDense->tiles);
    int64_t span = TileLists::spanOf(program, tiles);
    route.mostDenseKeys = isFree * TileLists::queriesIn(program, tiles.blockM, host) *
                          CallerList::totalLength(host) * (kSparsestDense * keysPerBlock(program));
    // Where going by blocks is faster still, the lists overlap if it is not taken.
    route.isDense = (host[Quantity::KvLen] < route.mostDenseKeys) *
                    (estimates.joined(tiles.blockM, span, kDensePair) <
                     select(canGoByBlocks * (byBlocks < best), byBlocks, best));
    worst = select(route.isDense, estimates.joined(tiles.blockM, span, kDensePair, heads), worst);
    perSlot = select(route.isDense, tiles.blockM * kDensePair, perSlot);
  }
  if (inverted)
    route.survey = {canGoByBlocks * (byBlocks < worst), mayGoByBlocks, perSlot,
                    byBlocks / estimates.entries(), memory.reserve(ListSurvey::kBytes)};
  return route;
}

} // namespace attnc
