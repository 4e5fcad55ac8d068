// The plan's kernel that finds the keys of partial tiles which some query sees.
#include "lowering/schedule/work/Plan.h"

namespace attnc {
namespace {

using tile::Combiner;
using tile::kWarpThreads;

/// One tile of keys, under all of a sequence's queries.
struct KeyTile {
  KernelBuilder &b;
  const Program &program;
  const Plan &plan;
  Site site;
  Expr tile;

  Expr classOf(const Expr &row, const Expr &isReal = true) const {
    return plan.classOf(b, plan.firstRowOf(b, site.sequence, site.head) + row, tile, isReal);
  }

  /// Which of 32 keys the queries of a row of tiles see, beside those in `bits`.
  void addSeen(Expr &bits, const Expr &row, const Expr &keys) const {
    constexpr int64_t kRowsPerStep = 4;
    const Extent &queries = site.sequence.q;
    Expr first = row * plan.outer.block, count = min(queries.length - first, plan.outer.block);
    int64_t steps = plan.outer.block / kRowsPerStep;
    Expr step = b.i32(0);
    b.whileLoop(
        {&bits, &step}, [&] { return (step < min(count, steps)) & unequal(bits, -1); },
        [&] {
          Expr spread = b.iota(tile::Index::Row, kRowsPerStep, b.lanesLayout()) * steps + step;
          Expr positions = queries.offset + first + max(count - 1 - spread, 0);
          Exprs seen = map({positions, keys}, [&](ArrayRef<Expr> v) {
            return Inliner(b, program, program.mask, site, site.pair(site.head, v[0], v[1]))
                .results();
          });
          bits = bits | b.ballot(seen[0]);
          step = step + 1;
        });
  }

  void write() const {
    Expr rows = ceilDiv(site.sequence.q.length, plan.outer.block);
    Expr isFull = b.boolean(false), lastPartial = b.i32(-1), firstPartial = rows;
    Expr first = b.i32(0);
    auto hasRows = [&] {
      first = plan.nextRowNear(b, site.sequence, site.head, first, tile, tile);
      return first < rows;
    };
    auto survey = [&] {
      Expr row = first + b.lanes(), kind = classOf(row, row < rows);
      Expr isPartial = equal(kind, int{ATTNC_TILE_PARTIAL});
      isFull = isFull | b.any(equal(kind, int{ATTNC_TILE_FULL}));
      lastPartial = b.reduce(Combiner::Max, select(isPartial, row, lastPartial));
      firstPartial = b.reduce(Combiner::Min, select(isPartial, row, firstPartial));
      first = first + kWarpThreads;
    };
    b.whileLoop({&first, &isFull, &lastPartial, &firstPartial}, hasRows, survey);

    const Extent &keys = site.sequence.kv;
    Expr firstKey = tile * plan.inner.block, end = min(firstKey + plan.inner.block, keys.length);
    b.forRange(
        0, select(lastPartial < 0, 0, b.i32(plan.seenWordsPerTile())), {}, [&](const Expr &word) {
          // Spare lanes repeat the last key, so that a word can fill up and end the search.
          Expr positions = keys.offset + min(firstKey + word * kWarpThreads + b.lanes(), end - 1);
          Expr bits = -isFull.i32(), row = lastPartial;
          b.whileLoop(
              {&bits, &row}, [&] { return (row >= firstPartial) & unequal(bits, -1); },
              [&] {
                b.when(unequal(classOf(row), 0), {&bits}, [&] { addSeen(bits, row, positions); });
                row = row - 1;
              });
          b.store(bits, plan.seenWord(b, site.sequence.index, site.head, tile, word), true);
        });
  }
};

} // namespace

void findSeenKeys(KernelBuilder &b, const Program &program, const Plan &plan, const Site &site,
                  const Expr &tile) {
  KeyTile{b, program, plan, site, tile}.write();
}

Kernel buildSeenKeysKernel(ModuleOp module, const Program &program, const Plan &plan,
                           const Host &isNeeded, Formulas &host) {
  KernelBuilder b(module, "plan_seen_keys", host);
  b.kernel.setResidents(host.order ? 2 : kRoomyResidents);
  Host batch = host[Quantity::Batch], lists = plan.headTables * batch, tiles = plan.keyTiles(host);
  // Few tiles need any work, so a warp takes several once the GPU is full.
  Host warpsPerList = min(tiles, ceilDiv(residentWarps(host), lists));
  addWarpRole(b, "tiles of keys", lists * warpsPerList, [&](const Expr &unit, const Expr &) {
    Expr warps = b.arg32(warpsPerList), list = unit / warps, tile = unit % warps;
    Sequence sequence = Sequence::load(b, list % b.arg32(batch), program.storage());
    Site site = plan.siteOf(sequence, list / b.arg32(batch));
    b.whileLoop(
        {&tile}, [&] { return tile < ceilDiv(sequence.kv.length, plan.inner.block); },
        [&] {
          findSeenKeys(b, program, plan, site, tile);
          tile = tile + warps;
        });
  });
  return b.finish(Kernel::Stage::Plan, ceilDiv(lists * warpsPerList * isNeeded, kWarpsPerBlock),
                  true);
}

} // namespace attnc
