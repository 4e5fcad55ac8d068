#include "lowering/schedule/backward/RowSumsKernel.h"

#include <numbers>

namespace attnc {

using std::numbers::log2e;
using tile::Combiner;
using tile::kMmaRows;

RowSumsKernel::Layout::Layout(const Program &program, int64_t mostColumns)
    : columns(std::min(kMmaRows, mostColumns)) {
  // That leaves room for the rest of shared memory on every architecture.
  constexpr int64_t kMostTileBytes = 80 << 10;
  int64_t rowBytes = 0;
  for (int64_t size : {program.headDim(), program.vHeadDim()})
    rowBytes += llvm::divideCeilSigned(size, 64) * 64 * program.elementBytes();
  holdsInShared = (kMmaRows + columns) * rowBytes <= kMostTileBytes;
  while (columns * rowBytes > kMostTileBytes)
    columns /= 2;
}

RowSumsKernel::RowSumsKernel(ModuleOp module, const Program &program, const Deltas &deltas,
                             int64_t mostColumns, Formulas &host)
    : b(module, "backward_row_sums", host), program(program), deltas(deltas),
      layout(program, mostColumns),
      held{{{b, program, Role::Q, kMmaRows, layout.holdsInShared},
            {b, program, Role::DOut, kMmaRows, layout.holdsInShared}}},
      streams{{{b, program, Role::K, 1, layout.columns, held[0].depth.all},
               {b, program, Role::V, 1, layout.columns, held[1].depth.all}}},
      tables(b, program, 1),
      diagonals(b, program, {1, tile::kWarpgroupWarps, kMmaRows, layout.columns}),
      logits(b, program, Direction::Backward, attn::Axis::Q, tables, diagonals) {
  b.kernel.setResidents(kResidents);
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
    b.syncGroup();
    auto multiply = [&](size_t which) {
      return held[which].multiply(sequence, own.head, own.first + own.steps, tile.rows.isReal,
                                  streams[which], 0);
    };
    auto stat = [&](Expr RowStats::*which) { return stats.*which; };
    auto [p, weights] = ScoreGradients::sharesOf(logits, tile, {multiply(0), stats.isHuge, stat});
    mass = mass + b.reduceRows(Combiner::Add, p, 4);
    weighted =
        weighted + b.reduceRows(Combiner::Add,
                                select(equal(p, 0), 0, weights * dropout.apply(multiply(1))), 4);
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
