// A block adds up the tiles of its cells element by element, over heads too, and only then sums
// within that one tile. A tile of keys stays while the queries of all heads and bands stream past.
#include "lowering/schedule/builder/Budget.h"
#include "lowering/schedule/statistics/CellSums.h"
#include "lowering/schedule/statistics/TileWeights.h"

namespace attnc {
namespace {

using tile::kMmaRows;

/// The bands of one run of heads that a block takes, so that it has enough tiles to be worth its
/// start. Those that straddle two rounds are taken in both, in part.
struct Strips {
  Strips(const Pooling &pooling, Formulas &host) {
    constexpr int64_t kTiles = 64, kWaves = 8;
    Host spans = max(pooling.queries.allSpans, 1);
    Host busy = pooling.bands * pooling.keys.allSpans / (host[Quantity::Multiprocessors] * kWaves);
    bands = max(min(kTiles / max(pooling.tiles(), 1), busy), 1);
    inRun = ceilDiv(spans, bands);
    auto stripOf = [&](const Host &band) {
      return band / spans * inRun + (band - band / spans * spans) / bands;
    };
    first = stripOf(pooling.firstOfRound);
    inRound = stripOf(pooling.firstOfRound + max(pooling.inRound - 1, 0)) + 1 - first;
  }

  Host bands, inRun, first, inRound;
};

class PoolKernel {
public:
  PoolKernel(ModuleOp module, const StatisticsWork &work, Formulas &host)
      : b(module, "pool", host), program(work.program), config(work.config), pooling(work.pooling),
        strips(pooling, host), weights(b, work), memory(CellSums::allocate(b)) {}

  Kernel build() {
    b.kernel.setResidents(config.residents);
    b.role("compute", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
      b.joinChain();
      locate();
      takeBands();
    });
    return b.finish(Kernel::Stage::Round,
                    min(pooling.inRound, strips.inRound) * pooling.keys.allSpans, true);
  }

private:
  KernelBuilder b;
  const Program &program;
  const SoloConfig &config;
  const Pooling &pooling;
  Strips strips;
  TileWeights weights;
  Value memory;
  /// The block's span of keys, and its bands, which count within the round.
  Expr span, firstBand, bands;

  /// Early keys tend to have the most work, so they start first. That is within a few strips at a
  /// time, whose queries stay in L2.
  void locate() {
    constexpr int64_t kTogether = 16;
    Expr blocks = b.arg32(pooling.keys.allSpans) * kTogether, rest = b.blockId() % blocks;
    Expr earlier = b.blockId() / blocks * kTogether;
    Expr together = min(b.arg32(strips.inRound) - earlier, kTogether);
    span = rest / together;
    Expr strip = b.arg32(strips.first) + earlier + rest % together;
    Expr inRun = b.arg32(strips.inRun), spans = b.arg32(pooling.queries.allSpans);
    Expr ofRun = strip / inRun * spans - b.arg32(pooling.firstOfRound);
    Expr first = strip % inRun * b.arg32(strips.bands);
    firstBand = max(ofRun + first, 0);
    bands = min(ofRun + min(first + b.arg32(strips.bands), spans), b.arg32(pooling.inRound)) -
            firstBand;
  }

  /// Tiles count by rows first, then by heads, keys and bands.
  TileWeights::Place placeOf(const Pooling::Band &first, const Expr &tile) {
    Expr rest = tile;
    auto digit = [&](const Host &radix) {
      Expr all = std::exchange(rest, rest / b.arg32(radix));
      return all - rest * b.arg32(radix);
    };
    Expr row = digit(pooling.queries.spanTiles) * kMmaRows;
    Expr head = first.run * b.arg32(pooling.heads) + digit(max(pooling.heads, 1));
    Expr key = digit(pooling.keys.spanTiles) * config.keys;
    auto spanOf = [&](const Pooling::Side &side, const Expr &start, const Expr &skipped,
                      const Extent &extent, int64_t most) {
      Expr count = min(extent.length - start, b.arg32(side.span)) - skipped;
      return Span{start + skipped, min(count, most)};
    };
    Expr firstQuery =
        first.firstCell * b.arg32(b.host[Quantity::PoolQ]) + rest * b.arg32(pooling.queries.span);
    return {first.sequence, head, head / b.arg32(groupSize(b.host)),
            spanOf(pooling.queries, firstQuery, row, first.sequence.q, kMmaRows),
            spanOf(pooling.keys, span * b.arg32(pooling.keys.span), key, first.sequence.kv,
                   config.keys)};
  }

  /// Sums start as -0, which a hidden pair leaves as it is. A visible one must not, even if its
  /// weight is -0, so it adds +0: in a full tile only at the end.
  void addTiles(TileWeights::Walk &walk, const Expr &end, const CellSums &cells, const Expr &slot) {
    Expr sums = b.splat(b.f32(-0.0), kMmaRows, config.keys), ofFullTiles = b.f32(-0.0);
    auto add = [&](const TileWeights::Visited &visited) {
      Expr isPlain = equal(visited.tile.flags, 0);
      if (!program.isUnnormalized())
        isPlain = isPlain & ~b.any(visited.bases.isHuge());
      auto addPlain = [&] {
        Expr found = weights.weightsOf(visited, visited.bases, false).weight;
        sums = fusableSum(sums, found);
        // Sunk past the branch, that sum could not join a product of the score.
        tile::PinOp::create(b, sums);
        ofFullTiles = b.f32(0);
      };
      b.when(isPlain, {&sums, &ofFullTiles}, addPlain, [&] {
        Expr found = weights.weightsOf(visited, visited.bases, true).weight;
        sums = sums + weights.logits.hide(visited.tile, found + 0.0, -0.0);
      });
    };
    walk.takeUntil(end, {&sums, &ofFullTiles}, add);
    cells.put(slot, sums, ofFullTiles);
  }

  void takeBands() {
    Pooling::Band first = pooling.locate(b, program, firstBand);
    Expr tiles = b.arg32(pooling.tiles());
    TileWeights::Walk walk(
        weights, bands * tiles, [&](const Expr &tile) { return placeOf(first, tile); },
        !program.isUnnormalized());
    Expr done = b.i32(0);
    auto takeSlots = [&] {
      Expr count = min(bands - done, b.arg32(CellSums::slotsOf(pooling, config)));
      CellSums cells{b, config, pooling, memory, first, firstBand + done, count, span};
      cells.band.firstCell = first.firstCell + done * b.arg32(pooling.queries.cells);
      auto fill = [&] {
        b.forRange(0, count, walk.state(), [&](const Expr &slot) {
          Expr end = (done + slot + 1) * tiles;
          b.when(
              walk.number < end, walk.state(), [&] { addTiles(walk, end, cells, slot); },
              [&] { cells.putNothing(slot); });
        });
        cells.store();
      };
      b.when(walk.number < (done + count) * tiles, walk.state(), fill,
             [&] { cells.storeNothing(); });
      done = done + count;
    };
    SmallVector<Expr *> carried = walk.state();
    carried.push_back(&done);
    b.whileLoop(carried, [&] { return done < bands; }, takeSlots);
  }
};

} // namespace

Kernel buildPoolKernel(ModuleOp module, const StatisticsWork &work, Formulas &host) {
  return PoolKernel(module, work, host).build();
}

int64_t sharedBytesOfPoolKernel(const Program &program, const SoloConfig &config) {
  return totalOf(measureShared(program.dtype().getContext(), [&](KernelBuilder &b) {
    WeightMemory memory(b, program, config);
    CellSums::allocate(b);
  }));
}

} // namespace attnc
