#include "lowering/schedule/backward/RowSumsKernel.h"

#include "lowering/schedule/guards/RowWalk.h"

#include <numbers>

namespace attnc {

using std::numbers::log2e;
using tile::Combiner;
using tile::kMmaRows;

RowSumsKernel::Layout::Layout(const Program &program, int64_t mostColumns, bool hasWgmma)
    : columns(std::min(kMmaRows, mostColumns)) {
  // These leave room for the rest of shared memory: on every architecture, and for two blocks.
  constexpr int64_t kMostTileBytes = 80 << 10, kMostOnWgmma = 96 << 10, kFewestOnWgmma = 32;
  int64_t rowBytes = 0;
  for (int64_t size : {program.headDim(), program.vHeadDim()})
    rowBytes += llvm::divideCeilSigned(size, 64) * 64 * program.elementBytes();
  onWgmma = hasWgmma && !program.dtype().isF32() &&
            (kMmaRows + kFewestOnWgmma) * rowBytes <= kMostOnWgmma;
  holdsInShared = onWgmma || (kMmaRows + columns) * rowBytes <= kMostTileBytes;
  while (onWgmma ? (kMmaRows + columns) * rowBytes > kMostOnWgmma
                 : columns * rowBytes > kMostTileBytes)
    columns /= 2;
}

RowSumsKernel::RowSumsKernel(ModuleOp module, const Program &program, const Deltas &deltas,
                             int64_t mostColumns, Formulas &host)
    : b(module, "backward_row_sums", host), program(program), deltas(deltas),
      layout(program, mostColumns, b.kernel.mayUse(Instructions::Wgmma)),
      held{{{b, program, Role::Q, kMmaRows, layout.holdsInShared},
            {b, program, Role::DOut, kMmaRows, layout.holdsInShared}}},
      streams{{{b, program, Role::K, 1, layout.columns, held[0].depth.all},
               {b, program, Role::V, 1, layout.columns, held[1].depth.all}}},
      tables(b, program, 1),
      diagonals(b, program, {1, tile::kWarpgroupWarps, kMmaRows, layout.columns}),
      logits(b, program, Direction::Backward, attn::Axis::Q, tables, diagonals) {
  // Four blocks leave a thread too few registers for anything but plain attention.
  if (layout.onWgmma)
    residents = program.score || program.hasDropout() || program.maskReadsTensors() ? 3 : 4;
  while (residents > 2 && tile::SharedLayout(b.kernel).bytes >
                              program.target.sharedLimitFor(static_cast<int32_t>(residents)))
    --residents;
  b.kernel.setResidents(residents);
}

void RowSumsKernel::load(const MmaStream &stream, Role, const KeyTile &tile) {
  stream.copy(0, item.sequence, item.head / b.arg32(groupSize(b.host)), tile.firstKey, tile.keys);
}

void RowSumsKernel::sumRows() {
  const Sequence &sequence = item.sequence;
  MmaStream::Heads heads{1, HeadPacking::kAllRows};
  if (!item.heads.isNull())
    heads = {item.heads, item.rowBits};
  b.syncGroup(); // the previous tile of queries is done with shared memory
  for (const MmaHeld &matrix : held)
    if (matrix.staged)
      matrix.staged->copy(0, sequence, item.head, item.firstRow, item.rows, 0, heads);
  tables.fill(b.i32(0), rows().site);
  Exprs rowTerms = logits.rowTerms(rows());

  // P as the other passes compute it, but without the correction that is to be found.
  Deltas::Queries own = queries();
  Expr lse = Deltas::loadLse(b, own), isEmpty = equal(lse, -HUGE_VAL);
  RowStats stats{{}, select(isEmpty, HUGE_VAL, lse), {}, b.any(RowStats::areHuge(lse))};
  stats.shift = select(stats.isHuge, 0, -stats.base * log2e);

  Expr mass = b.splat(b.f32(0), kMmaRows, 4), weighted = mass;
  forKeyTiles({&mass, &weighted}, [&](const KeyTile &visited) {
    const auto &[firstColumn, firstKey, keys, isPartial] = visited;
    b.syncGroup();
    load(streams[0], Role::K, visited);
    load(streams[1], Role::V, visited);
    Logits::Tile tile{{&b, rows(), firstColumn, layout.columns},
                      rowTerms,
                      b.i32(0),
                      logits.flagsOf(isPartial, (keys < layout.columns) | (item.rows < kMmaRows)),
                      [&] { return rows(); }};
    logits.prepare(tile);
    Dropout dropout(program, tile);
    b.awaitCopies();
    if (layout.onWgmma)
      tile::FenceProxyOp::create(b);
    b.syncGroup();
    std::array<Value, 2> pending;
    for (size_t which = 0; which < 2 && layout.onWgmma; ++which)
      pending[which] =
          b.matmul({held[which].buffer(), b.i32(0)}, {streams[which].buffer, b.i32(0)}, true);
    auto multiply = [&](size_t which) {
      if (layout.onWgmma)
        return b.wait(pending[which]);
      return held[which].multiply(sequence, own.head, own.first + own.steps, tile.rows.isReal,
                                  streams[which], 0);
    };
    auto stat = [&](Expr RowStats::*which) { return stats.*which; };
    auto [p, weights] = ScoreGradients::sharesOf(logits, tile, {multiply(0), stats.isHuge, stat});
    mass = mass + b.reduceRows(Combiner::Add, p, 4);
    Expr terms = weights * dropout.apply(multiply(1));
    auto ofVisible = [&] { return b.reduceRows(Combiner::Add, select(equal(p, 0), 0, terms), 4); };
    // Under the softmax a hidden pair's term is 0 already, unless its value is not finite.
    Expr ofTile = program.isSoftmax() ? b.reduceRows(Combiner::Add, terms, 4) : ofVisible();
    if (program.isSoftmax())
      b.when(b.any(isNotFinite(ofTile)), {&ofTile}, [&] { ofTile = ofVisible(); });
    weighted = weighted + ofTile;
  });
  b.awaitCopies();
  store(lse, b.reduceRows(Combiner::Add, mass),
        b.reduceRows(Combiner::Add, weighted) * Dropout::factor(b, program));
}

void RowSumsKernel::store(const Expr &lse, Expr mass, const Expr &weighted) {
  Deltas::Queries own = queries();
  Expr sink = Logits::sink(b, program, rows().site, own.head, own.first + own.steps);
  if (!sink.isNull())
    mass = mass + approximate<math::Exp2Op>(min(sink - lse, 0) * log2e);
  Expr excess = approximate<math::Log2Op>(mass), isWhole = RowStats::isWhole(mass, lse);
  deltas.storeCorrection(b, own, select(isWhole, -excess, 0));
  deltas.storeDelta(b, own, weighted / mass - Deltas::loadDLse(b, own), isWhole);
}

} // namespace attnc
