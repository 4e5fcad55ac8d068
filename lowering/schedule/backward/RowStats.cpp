#include "lowering/schedule/backward/RowStats.h"

#include "lowering/schedule/program/RowProducts.h"
#include "lowering/schedule/program/Softmax.h"

#include <numbers>

namespace attnc {

using std::numbers::log2e;
using tile::kMmaRows;

Expr RowStats::areHuge(const Expr &lse) {
  return (abs(lse * -log2e) > Softmax::kLargestShift) & unequal(lse, -HUGE_VAL);
}

Expr RowStats::isWhole(const Expr &mass, const Expr &lse) {
  return (mass > 0) & (abs(approximate<math::Log2Op>(mass)) <= fma(abs(lse), 0x1p-20, 0x1p-12));
}

Expr RowStats::rebase(const Expr &logits, const Expr &factor, const Expr &base) {
  return emit<arith::MinimumFOp>(logits * factor - base, 0) * approximateReciprocal(factor);
}

Expr RowStats::probabilities(const Expr &logits, const Expr &factor, const Expr &shift) {
  return approximate<math::Exp2Op>(fma(logits, factor * log2e, shift));
}

Expr RowStats::reciprocalOf(const Expr &base) { return approximate<math::Exp2Op>(base * -log2e); }

/// Puts four of a thread's columns side by side.
static Expr placeOf(const Expr &column) {
  return (column & ~14) + (column & 6) * 2 + (column & 8) / 4;
}

ColumnStats::Shares ColumnStats::sharesOf(KernelBuilder &b, int64_t columns) {
  int64_t count = planeWords(columns) / tile::kWarpThreads * b.threads();
  return {b.iota(tile::Index::ThreadColumn, count, b.lanesLayout()) % tile::kWarpThreads,
          b.iota(tile::Index::ColumnStep, count, b.lanesLayout()) / b.threads() *
              tile::kWarpThreads};
}

void ColumnStats::writePlane(int64_t plane, const Expr &values) const {
  auto [lane, steps] = sharesOf(b, columns);
  b.write(values.bitcast(b.getI32Type()), words,
          first + placeOf(lane) + steps + plane * planeWords(columns));
}

Expr ColumnStats::readPlane(int64_t plane) const {
  auto place = [&](tile::Index part) { return placeOf(b.iota(part, columns, b.mmaLayout())); };
  Expr start = first + plane * planeWords(columns);
  return b.read(words, start + place(tile::Index::ThreadColumn) + place(tile::Index::ColumnStep))
      .bitcast(b.getF32Type());
}

void ColumnStats::write(const RowStats &stats) const {
  for (auto [plane, which] : llvm::enumerate(kStatPlanes))
    writePlane(static_cast<int64_t>(plane), stats.*which);
}

Expr ColumnStats::read(Expr RowStats::*which) const {
  return readPlane(llvm::find(kStatPlanes, which) - kStatPlanes.begin());
}

/// Of one head, in the workspace.
static Host rowsOf(Formulas &host) {
  if (!host.order)
    return host[Role::Q].size(2);
  return select(host[Role::QStarts].given(), packedRows(host, attn::Axis::Q), host[Quantity::QLen]);
}

Deltas::Deltas(const Program &program, const LearnedRoute &route, Formulas &host,
               Regions &workspace)
    : tiles{{attn::Axis::Q, kMmaRows, program.storage().unbounded()}},
      sumsAllRows(!route.inGeneral.empty() || !program.isSoftmax()),
      matter(!program.isUnnormalized()) {
  HostOperand q = host[Role::Q];
  planeBytes = q.size(0) * q.size(1) * rowsOf(host) * 4;
  address = workspace.reserve((host.order ? 3 : 2) * planeBytes);
  marks = workspace.reserve(sumsAllRows ? 0 : tiles.count(host) * 4);
  // With a single row or column, a pair bias is a gate. A bias in a wider type than the inputs gets
  // rows of dS that sum to 0 from unfused attention, and a caller's slope * kv depends on that.
  for (attn::FetchOp read : route.pairs) {
    HostOperand tensor = host.parameter(program.parameterIndex(read.getTensor()));
    int64_t rank = std::ssize(read.getIndices());
    Host isGate = min(tensor.size(rank - 2), tensor.size(rank - 1)) < 2;
    marksAll =
        max(marksAll.value_or(0), declarationOf(read).getType() == program.dtype() ? isGate : 1);
  }
}

Expr Deltas::isMarked(KernelBuilder &b, const Expr &tile, const Expr &isReal) const {
  return unequal(b.load(b.arg64(marks) + tile.i64() * 4, isReal, b.i32(0)), 0);
}

void Deltas::mark(KernelBuilder &b, const Program &program, const SampleMemory &memory,
                  const Sequence &sequence, const Expr &head, const Expr &firstRow) const {
  Expr lse = loadLse(b, columnsOf(b, sequence, head, firstRow, kMmaRows));
  Expr isRough;
  auto estimate = [&] {
    isRough = program.elementBytes() == 2 ? wouldDeltaErrorShow(b, program, memory, sequence, head,
                                                                firstRow, marksAll.has_value())
                                          : b.boolean(false);
  };
  if (b.host.order) {
    // A tile that starts with padding has nothing else.
    isRough = b.boolean(false);
    b.when(tokenAt(b, sequence.q, firstRow).isReal, {&isRough}, estimate);
  } else {
    estimate();
  }
  if (marksAll)
    isRough = isRough | (b.arg32(*marksAll) > 0);
  Expr tile = tiles.firstOf(b, sequence, head) + firstRow / kMmaRows;
  b.store((isRough | b.any(RowStats::areHuge(lse))).i32(), b.arg64(marks) + tile.i64() * 4, true);
}

// Addresses are split so that a thread's rows differ only by what is added last.
Expr Deltas::addressesOf(KernelBuilder &b, const Queries &queries) const {
  const auto &[sequence, head, first, steps] = queries;
  HostOperand q = b.host[Role::Q];
  // A packed batch counts as one.
  Expr column = min(sequence.index, b.arg32(q.size(0) - 1)) * b.arg32(q.size(1)) + head;
  Expr start = b.host.hasRaggedOrder
                   ? firstPackedRow(b, attn::Axis::Q, sequence.q.start, sequence.index)
                   : sequence.q.start;
  return b.arg64(address) + (column.i64() * b.arg64(rowsOf(b.host)) + (start + first).i64()) * 4 +
         steps.i64() * 4;
}

static Expr loadRowValues(KernelBuilder &b, Role role, const Deltas::Queries &queries,
                          const Expr &condition, double otherwise) {
  const auto &[sequence, head, first, steps] = queries;
  if (b.host.order) {
    Token token = tokenAt(b, sequence.q, first + steps);
    return b.loadInput(tokenAddress(b, role, sequence, head, {token.index, b.boolean(true)}),
                       condition & token.isReal, b.f32(otherwise));
  }
  Expr address =
      rowAddress(b, role, sequence, head, first) + steps.i64() * b.arg64(b.host[role].stride(2));
  return b.loadInput(address, condition, b.f32(otherwise));
}

Expr Deltas::loadLse(KernelBuilder &b, const Queries &queries) {
  return loadRowValues(b, Role::Lse, queries, queries.areReal(), -HUGE_VAL);
}

Expr Deltas::loadDLse(KernelBuilder &b, const Queries &queries) {
  return loadRowValues(b, Role::DLse, queries,
                       queries.areReal() & (b.arg32(b.host[Role::DLse].given()) > 0), 0);
}

Expr Deltas::loadDelta(KernelBuilder &b, const Queries &queries) const {
  return b.load(addressesOf(b, queries), queries.areReal(), b.f32(0));
}

Expr Deltas::loadCorrection(KernelBuilder &b, const Queries &queries, const Expr &lse) const {
  return b.load(addressesOf(b, queries) + b.arg64(planeBytes), RowStats::areHuge(lse), b.f32(0));
}

Expr Deltas::weightOf(KernelBuilder &b, const Queries &queries, const Expr &lse,
                      const Expr &logit) const {
  return approximate<math::Exp2Op>(
      fma(RowStats::rebase(logit, b.f32(1), lse), log2e, loadCorrection(b, queries, lse)));
}

void Deltas::storeDelta(KernelBuilder &b, const Queries &queries, const Expr &delta,
                        const Expr &condition) const {
  b.store(delta, addressesOf(b, queries), queries.areReal() & condition);
}

void Deltas::storeCorrection(KernelBuilder &b, const Queries &queries,
                             const Expr &correction) const {
  b.store(correction, addressesOf(b, queries) + b.arg64(planeBytes), queries.areReal());
}

/// A third plane has LSE in an order's rows, as a loading warp has no registers to find tokens.
static Expr loadOrderedLse(KernelBuilder &b, const Expr &ofDeltas, const Host &planeBytes,
                           const Deltas::Queries &queries) {
  return b.load(ofDeltas + b.arg64(2 * planeBytes), queries.areReal(), b.f32(-HUGE_VAL));
}

Expr Deltas::loadLseOfPass(KernelBuilder &b, const Queries &queries) const {
  return b.host.order ? loadOrderedLse(b, addressesOf(b, queries), planeBytes, queries)
                      : loadLse(b, queries);
}

RowStats Deltas::uncorrected(KernelBuilder &b, const Expr &lse, const Expr &delta) const {
  Expr isEmpty = equal(lse, -HUGE_VAL);
  return {select(isEmpty, -HUGE_VAL, lse * -log2e), select(isEmpty, HUGE_VAL, lse),
          select(isEmpty, 0, delta), b.any(matter ? RowStats::areHuge(lse) : ~(abs(lse) < 1))};
}

RowStats Deltas::loadUncorrected(KernelBuilder &b, const Queries &queries) const {
  Expr lse = loadLseOfPass(b, queries);
  return uncorrected(b, lse, loadDelta(b, queries));
}

RowStats Deltas::statsOf(KernelBuilder &b, const Queries &queries, const Expr &lse,
                         const Expr &delta) const {
  RowStats stats = uncorrected(b, lse, delta);
  b.when(stats.isHuge, {&stats.shift},
         [&] { stats.shift = loadCorrection(b, queries, loadLse(b, queries)); });
  return stats;
}

RowStats Deltas::loadStats(KernelBuilder &b, const Queries &queries) const {
  Expr lse = loadLseOfPass(b, queries);
  return statsOf(b, queries, lse, loadDelta(b, queries));
}

void Deltas::correct(const ColumnStats &stats, const Sequence &sequence, const Expr &head,
                     const Expr &first) const {
  KernelBuilder &b = stats.b;
  auto correctSome = [&](const Expr &done) {
    Queries some{sequence, head, first + done, b.lanes()};
    auto lse = [&] {
      return b.host.order ? loadOrderedLse(b, addressesOf(b, some), planeBytes, some)
                          : loadLse(b, some);
    };
    b.write(loadCorrection(b, some, lse()).bitcast(b.getI32Type()), stats.words,
            stats.first + placeOf(some.steps) + done);
  };
  b.forRange(0, min(sequence.q.length - first, stats.columns), {}, correctSome, tile::kWarpThreads);
}

Deltas::Queries Deltas::columnsOf(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                                  const Expr &first, int64_t columns) {
  auto [lane, steps] = ColumnStats::sharesOf(b, columns);
  return {sequence, head, first + lane, steps};
}

/// O's dot product with dO, and with itself if there is dropout.
static std::pair<Expr, Expr> dotWithGradient(KernelBuilder &b, const Program &program,
                                             const Sequence &sequence, const Expr &head,
                                             const Expr &row) {
  SmallVector<size_t> others = {1};
  if (program.hasDropout())
    others.push_back(0);
  Exprs dots = dotRows(b, program, program.vHeadDim(),
                       {rowAddress(b, Role::Out, sequence, head, row),
                        rowAddress(b, Role::DOut, sequence, head, row)},
                       unlessPadding(b, sequence.q, row, row < sequence.q.length), others);
  return {dots[0], program.hasDropout() ? dots[1] : Expr()};
}

Kernel Deltas::buildKernel(ModuleOp module, const Program &program, ArrayRef<Host> counters,
                           const GradientSums *dq, Formulas &host) const {
  KernelBuilder b(module, "backward_deltas", host);
  // The slow path needs the deltas of a sequence that is longer than its bound.
  HeadTiles ofBlocks{{attn::Axis::Q, dq ? dq->tiles.tiling.block : kMmaRows, tiles.tiling.storage}};
  Host count = ofBlocks.count(host), blocks = max(count, 1);
  int64_t bands = ofBlocks.tiling.block / kMmaRows;
  if (bands == 1 && program.vHeadDim() <= 128)
    b.kernel.setResidents(kStreamingResidents);
  Value sample = sumsAllRows ? nullptr : SampleMemory::allocate(b, program, bands);
  b.role("band of rows", bands, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &band) {
    // Only the plan's kernels come before, and these rows need nothing of them. The last block
    // waits, so that the next kernel finds both complete.
    tile::StartNextKernelOp::create(b);
    b.when(equal(b.blockId(), b.arg32(blocks - 1)), {}, [&] {
      tile::AwaitPreviousKernelOp::create(b);
      for (const Host &counter : counters)
        b.store(b.i32(0), b.arg64(counter), equal(band, 0));
    });
    auto takeBand = [&](const HeadTiles::Tile &tile) {
      const Sequence &sequence = tile.sequence;
      Expr firstRow = tile.firstRow + band * kMmaRows;
      if (dq)
        dq->clear(b, dq->addressOf(b, sequence, tile.head, firstRow));
      Queries queries{sequence, tile.head, firstRow, b.rows(kMmaRows)};
      auto [dot, squares] =
          matter ? dotWithGradient(b, program, sequence, tile.head, firstRow + queries.steps)
                 : std::pair(b.f32(0), Expr());
      storeDelta(b, queries, dot - loadDLse(b, queries), b.boolean(true));
      if (b.host.order)
        b.store(loadLse(b, queries), addressesOf(b, queries) + b.arg64(2 * planeBytes),
                queries.areReal());
      if (!sumsAllRows)
        b.when(firstRow < sequence.q.length, {},
               [&] { mark(b, program, {sample, band, squares}, sequence, tile.head, firstRow); });
    };
    b.when(b.blockId() < b.arg32(count), {}, [&] {
      // Backwards, so that what the first tiles need is still in L2.
      HeadTiles::Tile tile = ofBlocks.locate(b, b.arg32(count - 1) - b.blockId());
      b.when(tile.rows > 0, {}, [&] { takeBand(tile); });
    });
  });
  return b.finish(Kernel::Stage::Attention, blocks, true);
}

} // namespace attnc
