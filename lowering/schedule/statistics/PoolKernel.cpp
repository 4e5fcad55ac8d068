// A block adds up the tiles of its cells element by element, over heads too, and only at the end
// sums within that one tile. A tile of keys stays while the queries of all heads stream past.
#include "lowering/schedule/builder/Budget.h"
#include "lowering/schedule/statistics/TileWeights.h"

namespace attnc {
namespace {

using tile::kMmaRows;

/// A tile in shared memory has one more column, which spreads its rows over the banks and takes
/// the writes of threads that have no column.
int64_t pitchOf(const SoloConfig &config) { return config.keys + 1; }
Value allocateSums(KernelBuilder &b, const SoloConfig &config) {
  return b.words("sums", kMmaRows * pitchOf(config));
}

class PoolKernel {
public:
  PoolKernel(ModuleOp module, const StatisticsWork &work, Formulas &host)
      : b(module, "pool", host), program(work.program), config(work.config), pooling(work.pooling),
        weights(b, work, Role::Q), memory(allocateSums(b, config)) {}

  Kernel build() {
    b.kernel.setResidents(config.residents);
    b.role("compute", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
      Expr spans = b.arg32(pooling.keys.allSpans);
      number = b.blockId() / spans;
      band = pooling.locate(b, program, number);
      firstColumn = b.blockId() % spans * b.arg32(pooling.keys.cells);
      Expr sums = addTiles();
      b.when(
          b.arg32(pooling.queries.inTile * pooling.keys.inTile) > 1, {}, [&] { sumCells(sums); },
          [&] { store(b.rows(kMmaRows), b.columns(config.keys), b.boolean(true), sums); });
    });
    return b.finish(Kernel::Stage::Round, pooling.inRound * pooling.keys.allSpans, false);
  }

private:
  KernelBuilder b;
  const Program &program;
  const SoloConfig &config;
  const Pooling &pooling;
  TileWeights weights;
  Value memory;
  /// The band's number in the round, and the block's first cell along the keys.
  Expr number, firstColumn;
  Pooling::Band band;

  Span spanOf(const Expr &firstCell, Quantity block, const Pooling::Side &side,
              const Extent &extent) {
    Expr first = firstCell * b.arg32(b.host[block]);
    return {first, clamp(extent.length - first, 0, b.arg32(side.span))};
  }

  /// Sums start as -0, which a hidden pair leaves as it is. A visible one must not, even if its
  /// weight is -0, so it adds +0: in a full tile only at the end.
  Expr addTiles() {
    const Sequence &sequence = band.sequence;
    Span queries = spanOf(band.firstCell, Quantity::PoolQ, pooling.queries, sequence.q);
    Span keys = spanOf(firstColumn, Quantity::PoolKv, pooling.keys, sequence.kv);
    Expr heads = b.arg32(pooling.heads), rowTiles = ceilDiv(queries.count, kMmaRows);
    Expr sums = b.splat(b.f32(-0.0), kMmaRows, config.keys), ofFullTiles = b.f32(-0.0);
    RowBase ofRows;
    auto loadBases = [&](const Rows &rows) {
      if (!program.isUnnormalized())
        ofRows = RowBase::load(b, rows);
    };
    auto add = [&](const TileWeights::Visited &visited) {
      Expr found = weights.weightsOf(visited, ofRows).weight;
      b.when(unequal(visited.tile.flags, 0), {&found},
             [&] { found = weights.logits.hide(visited.tile, found + 0.0, -0.0); });
      ofFullTiles = select(equal(visited.tile.flags, 0), 0, ofFullTiles);
      sums = sums + found;
    };
    // The heads that share a tile of keys.
    Expr group = b.arg32(groupSize(b.host)), end = (band.run + 1) * heads;
    auto takeKeys = [&](const Expr &done) {
      Expr head = band.run * heads;
      auto takeGroup = [&] {
        Expr next = min((head / group + 1) * group, end);
        auto placeOf = [&](const Expr &step) {
          Expr first = step % rowTiles * kMmaRows;
          return TileWeights::Place{sequence,
                                    head + step / rowTiles,
                                    {queries.first + first, min(queries.count - first, kMmaRows)},
                                    {keys.first + done, min(keys.count - done, config.keys)}};
        };
        weights.forEach((next - head) * rowTiles, placeOf, {&sums, &ofFullTiles}, loadBases, add);
        head = next;
      };
      b.whileLoop({&sums, &ofFullTiles, &head}, [&] { return head < end; }, takeGroup);
    };
    b.forRange(0, keys.count, {&sums, &ofFullTiles}, takeKeys, config.keys);
    return sums + ofFullTiles;
  }

  /// Cells count within the block.
  void store(const Expr &row, const Expr &cell, const Expr &isReal, const Expr &sums) {
    Expr column = firstColumn + cell, isInside = isReal & (column < b.arg32(pooling.keys.allCells));
    b.when(b.arg32(b.host[Role::Pooled].given()) > 0, {}, [&] {
      auto [address, hasRow] =
          Pooling::resultRow(b, Role::Pooled, band.sequence, band.run, band.firstCell + row);
      b.store(sums + 0.0, address + bytesAlong(b, b.host[Role::Pooled], 3, column),
              isInside & hasRow);
    });
    b.when(b.arg32(b.host[Role::TopIndices].given()) > 0, {},
           [&] { b.store(sums, pooling.scratchRow(b, number, row) + column.i64() * 4, isInside); });
  }

  Expr sumOf(const Expr &first, const Expr &count, int64_t stride) {
    auto read = [&](const Expr &index) { return b.read(memory, index).bitcast(b.getF32Type()); };
    Expr sum = read(first);
    b.forRange(1, count, {&sum},
               [&](const Expr &step) { sum = sum + read(first + step * stride); });
    return sum;
  }

  /// Down the columns in place, and then along the rows.
  void sumCells(const Expr &sums) {
    const int64_t pitch = pitchOf(config);
    Expr rows = b.arg32(pooling.queries.cells), height = b.arg32(pooling.queries.inTile);
    Expr columns = b.arg32(pooling.keys.cells), width = b.arg32(pooling.keys.inTile);
    b.write(sums.bitcast(b.getI32Type()), memory,
            b.rows(kMmaRows) * pitch + b.columns(config.keys));
    b.write(0, memory, b.rows(kMmaRows) * pitch + config.keys);
    b.syncGroup();
    b.when(height > 1, {}, [&] {
      Expr column = min(b.lanesFor(config.keys), config.keys);
      b.forRange(0, rows, {}, [&](const Expr &row) {
        b.write(sumOf(row * height * pitch + column, height, pitch).bitcast(b.getI32Type()), memory,
                row * pitch + column);
      });
      b.syncGroup();
    });
    auto takeCells = [&](const Expr &first) {
      Expr index = first + b.lanes(b.threads()), cell = min(index, rows * columns - 1);
      Expr row = cell / columns, column = cell - row * columns;
      store(row, column, equal(index, cell), sumOf(row * pitch + column * width, width, 1));
    };
    b.forRange(0, rows * columns, {}, takeCells, b.threads());
  }
};

} // namespace

Kernel buildPoolKernel(ModuleOp module, const StatisticsWork &work, Formulas &host) {
  return PoolKernel(module, work, host).build();
}

int64_t sharedBytesOfPoolKernel(const Program &program, const SoloConfig &config) {
  return totalOf(measureShared(program.dtype().getContext(), [&](KernelBuilder &b) {
    WeightMemory memory(b, program, config, Role::Q);
    allocateSums(b, config);
  }));
}

} // namespace attnc
