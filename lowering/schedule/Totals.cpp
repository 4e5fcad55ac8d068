#include "lowering/schedule/Totals.h"

#include "lowering/schedule/Softmax.h"

#include <numbers>

namespace attnc {

using std::numbers::log2e;
using tile::kMmaRows;

Expr Totals::rebase(const Expr &logits, const Expr &factor, const Expr &base) {
  return emit<arith::MinimumFOp>(logits * factor - base, 0) * approximateReciprocal(factor);
}

Expr Totals::probabilities(const Expr &logits, const Expr &factor, const Expr &shift) {
  return approximate<math::Exp2Op>(fma(logits, factor * log2e, shift));
}

Deltas::Deltas(Formulas &host, Regions &workspace) {
  HostOperand q = host[Role::Q];
  address = workspace.reserve(q.size(0) * q.size(1) * q.size(2) * 4);
}

Expr Deltas::addressOf(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                       const Expr &row) const {
  HostOperand q = b.host[Role::Q];
  // A packed batch counts as one.
  Expr column = min(sequence.index, b.arg32(q.size(0) - 1)) * b.arg32(q.size(1)) + head;
  return b.arg64(address) +
         (column.i64() * b.arg64(q.size(2)) + (sequence.q.start + row).i64()) * 4;
}

// Addresses are split so that a thread's rows differ only by what is added last.
Expr Deltas::loadLse(KernelBuilder &b, const Queries &queries) {
  const auto &[sequence, head, first, steps] = queries;
  Expr address = rowAddress(b, Role::Lse, sequence, head, first) +
                 steps.i64() * b.arg64(b.host[Role::Lse].stride(2));
  return b.loadInput(address, queries.areReal(), b.f32(-HUGE_VAL));
}

Expr Deltas::loadDelta(KernelBuilder &b, const Queries &queries) const {
  const auto &[sequence, head, first, steps] = queries;
  return b.load(addressOf(b, sequence, head, first) + steps.i64() * 4, queries.areReal(), b.f32(0));
}

Totals Deltas::loadTotals(KernelBuilder &b, const Queries &queries) const {
  Expr lse = loadLse(b, queries), delta = loadDelta(b, queries);
  Expr isEmpty = equal(lse, -HUGE_VAL), shift = lse * -log2e;
  Expr isHuge = b.any((abs(shift) > Softmax::kLargestShift) & ~isEmpty);
  return {select(isHuge, 0, select(isEmpty, -HUGE_VAL, shift)), select(isEmpty, HUGE_VAL, lse),
          select(isEmpty, 0, delta), isHuge};
}

/// Any order of columns will do, so each thread loads 8 bytes and a quad a whole sector.
static Expr dotWithGradient(KernelBuilder &b, const Program &program, const Sequence &sequence,
                            const Expr &head, const Expr &row) {
  constexpr int64_t kPerWord = 4;
  int64_t words = program.vHeadDim() / kPerWord, columns = llvm::divideCeilSigned(words, 8) * 8;
  Exprs inputs = {rowAddress(b, Role::Out, sequence, head, row),
                  rowAddress(b, Role::DOut, sequence, head, row), row < sequence.q.length,
                  b.iota(tile::Index::ThreadColumn, columns, tile::Layout::Mma),
                  b.iota(tile::Index::ColumnStep, columns, tile::Layout::Mma)};
  Exprs products = map(inputs, [&](ArrayRef<Expr> v) {
    Expr ofThread = v[3] / 2, step = v[4] + v[4] % 2 * 3;
    Expr isReal = words == columns ? v[2] : v[2] & (ofThread + step < words);
    auto load = [&](const Expr &start) {
      return b.loadInput(start + (ofThread * 8).i64() + (step * 8).i64(), isReal, b.i64(0));
    };
    Expr x = load(v[0]), y = load(v[1]), sum = b.f32(0);
    for (int64_t index = 0; index < kPerWord; ++index) {
      auto element = [&](const Expr &word) {
        return (word >> (16 * index)).to(b.getI16Type()).bitcast(program.dtype()).f32();
      };
      sum = fma(element(x), element(y), sum);
    }
    return Exprs{sum};
  });
  return b.reduceRows(tile::Combiner::Add, products[0]);
}

Kernel Deltas::buildKernel(ModuleOp module, const Program &program, ArrayRef<Host> counters,
                           const GradientSums *dq, Formulas &host) const {
  KernelBuilder b(module, "backward_deltas", host);
  HeadTiles tiles = dq ? dq->tiles : HeadTiles{{attn::Axis::Q, kMmaRows, program.isPacked()}};
  b.role("band of rows", tiles.tiling.block / kMmaRows, tile::kWarpgroupWarps, std::nullopt,
         [&](const Expr &team) {
           b.joinChain();
           for (const Host &counter : counters)
             b.store(b.i32(0), b.arg64(counter), equal(b.blockId() + team, 0));
           b.when(b.blockId() < b.arg32(tiles.count(host)), {}, [&] {
             // Backwards, so that what the first tiles need is still in L2.
             HeadTiles::Tile tile = tiles.locate(b, b.arg32(tiles.count(host) - 1) - b.blockId());
             const Sequence &sequence = tile.sequence;
             b.when(tile.rows > 0, {}, [&] {
               Expr firstRow = tile.firstRow + team * kMmaRows;
               if (dq)
                 tile::StoreSumsOp::create(
                     b, b.splat(b.f32(0), kMmaRows, llvm::alignTo(dq->columns, tile::kSumsBlock)),
                     dq->addressOf(b, sequence, tile.head, firstRow), nullptr);
               Expr row = firstRow + b.iota(tile::Index::Row, kMmaRows, tile::Layout::Mma),
                    isReal = row < sequence.q.length;
               Expr dLse = b.loadInput(rowAddress(b, Role::DLse, sequence, tile.head, row),
                                       isReal & (b.arg32(host[Role::DLse].given()) > 0), b.f32(0));
               b.store(dotWithGradient(b, program, sequence, tile.head, row) - dLse,
                       addressOf(b, sequence, tile.head, row), isReal);
             });
           });
         });
  return b.finish(Kernel::Stage::Attention, max(tiles.count(host), 1), true);
}

} // namespace attnc
