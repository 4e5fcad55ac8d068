// The kernel that finds the keys which some query sees.
#include "lowering/schedule/operands/Quantisers.h"
#include "lowering/schedule/program/Logits.h"
#include "lowering/schedule/work/Work.h"

namespace attnc {
namespace {

using tile::kWarpThreads;

/// One warp's search for queries of one head that see its lanes' keys.
struct Search {
  KernelBuilder &b;
  const Program &program;
  const Plan &plan;
  Site site;
  /// Positions, and the plan's tile that has them.
  Expr keys, tile;

  /// A bit for each key that one of the queries sees. They count within the sequence.
  Expr seenBy(const Expr &queries) const {
    const Extent &extent = site.sequence.q;
    Expr positions = clampPosition(extent.offset + clamp(queries, 0, extent.length - 1));
    Exprs sees = map({positions, keys}, [&](ArrayRef<Expr> v) {
      Exprs pair = site.pair(site.head, v[0], v[1]);
      Expr isVisible =
          program.mask ? Inliner(b, program, program.mask, site, pair).result() : b.boolean(true);
      if (!program.score)
        return Exprs{isVisible};
      pair.push_back(b.f32(0));
      Expr logit =
          Inliner(b, program, program.score, site, pair).result() * Logits::factorOf(b, program);
      return Exprs{isVisible & ~(logit <= quantising::kHiddenLogit)};
    });
    return b.ballot(sees[0]);
  }

  void addRow(Expr &bits, const Expr &row) const {
    constexpr int64_t kQueriesPerStep = 4;
    Expr first = row * plan.outer.block,
         end = min(first + plan.outer.block, site.sequence.q.length);
    b.whileLoop(
        {&bits, &first}, [&] { return (first < end) & unequal(bits, -1); },
        [&] {
          bits = bits | seenBy(first + b.iota(tile::Index::Row, kQueriesPerStep, b.lanesLayout()));
          first = first + kQueriesPerStep;
        });
  }

  /// The warps of a block take the rows of tiles in turn.
  void addAll(Expr &bits, const Expr &warp) const {
    // Under most masks a key's own position sees it.
    bits = bits | seenBy(keys - site.sequence.q.offset);
    Expr rows = ceilDiv(site.sequence.q.length, plan.outer.block), first = warp;
    auto addVisited = [&] {
      Expr row = first + b.lanes() * kWarpsPerBlock, isVisited = row < rows;
      if (plan.isNeeded) {
        Expr firstRow = plan.firstRowOf(b, site.sequence, site.head);
        isVisited = unequal(plan.classOf(b, firstRow + row, tile, isVisited), 0);
      }
      forLanes(b, isVisited, {&bits},
               [&](const Lane &lane) { addRow(bits, first + lane.index * kWarpsPerBlock); });
      first = first + kWarpThreads * kWarpsPerBlock;
    };
    b.whileLoop({&bits, &first}, [&] { return (first < rows) & unequal(bits, -1); }, addVisited);
  }
};

} // namespace

// A key that no query sees takes a search through all that might, so each of a block's warps has a
// share of those, and a byte of the key's record.
void Quantisers::addSeenKeys() {
  const Plan &plan = quantised.plan;
  int64_t words = plan.seenWordsPerTile();
  Host slots = plan.inner.slots(host),
       tables = quantised.seesByHead() ? host[Quantity::KvHeads] : 1;
  Host group = quantised.seesByHead() ? groupSize(host) : 1;
  Host warps = host[Role::Q].size(0) * slots * tables * (words * kWarpsPerBlock);
  addKernel("seen_keys", warps, [&](KernelBuilder &b, Expr unit) {
    Expr warp = take(unit, kWarpsPerBlock), first = take(unit, words) * kWarpThreads;
    Expr kvHead = take(unit, b.arg32(tables)), slot = take(unit, b.arg32(slots));
    Tiling::Tile tile = plan.inner.locate(b, unit, slot);
    const Sequence &sequence = tile.sequence;
    b.when((first < tile.rows) & (sequence.index < b.arg32(host[Quantity::Batch])), {}, [&] {
      // Spare lanes repeat the last key, so that the word can fill up and end the search.
      Expr inTile = first + b.lanes(), key = tile.firstRow + min(inTile, tile.rows - 1);
      Expr bits = b.i32(0), firstHead = kvHead * b.arg32(group);
      Expr heads = select(sequence.q.length > 0, b.arg32(group), 0);
      b.forRange(firstHead, firstHead + heads, {&bits}, [&](const Expr &head) {
        Search{b,
               program,
               plan,
               plan.siteOf(sequence, head),
               clampPosition(sequence.kv.offset + key),
               tile.firstRow / plan.inner.block}
            .addAll(bits, warp);
      });
      b.store((bits >> b.lanes() & 1).to(b.getI8Type()),
              quantised.seen.rowAt(b, sequence, attn::Axis::Kv, kvHead, key) + warp.i64(),
              inTile < tile.rows);
    });
  });
}

} // namespace attnc
