#include "lowering/schedule/forward/SplitMerge.h"

#include "lowering/schedule/forward/Epilogue.h"
#include "lowering/schedule/guards/RowWalk.h"
#include "lowering/schedule/program/Dropout.h"
#include "lowering/schedule/program/Logits.h"

#include <numbers>

namespace attnc {

ValueColumns::ValueColumns(KernelBuilder &b, const Program &program, const Expr &first,
                           int64_t count, tile::Layout layout)
    : ofThread(first + b.iota(tile::Index::ThreadColumn, count, layout)),
      step(b.iota(tile::Index::ColumnStep, count, layout)),
      isInside(program.vHeadDim() % count == 0 &&
                       b.i32(first).asConstantInt().value_or(0) % count == 0
                   ? b.boolean(true)
                   : ofThread + step < program.vHeadDim()) {}

/// Gives a Split without sums.
static Split loadSoftmax(KernelBuilder &b, const Partials &partials, const Expr &row,
                         const Expr &isReal) {
  Expr softmax =
      b.load(partials.softmaxAt(b, row), isReal, b.i64(std::bit_cast<uint32_t>(-HUGE_VALF)));
  return {softmax.i32().bitcast(b.getF32Type()), (softmax >> 32).i32().bitcast(b.getF32Type())};
}

static Expr weightedSum(const Expr &first, const Expr &ofFirst, const Expr &next,
                        const Expr &ofNext) {
  return fma(next, ofNext, first * ofFirst);
}

/// `sums` is given the weights of the two.
static Split join(KernelBuilder &b, const Program &program, const Split &first, const Split &next,
                  function_ref<Expr(const Expr &, const Expr &)> sums) {
  Expr largest = max(first.runningMax, next.runningMax),
       base = select(equal(largest, -HUGE_VAL), 0, largest);
  auto weightOf = [&](const Split &split) {
    return approximate<math::Exp2Op>((split.runningMax - base) *
                                     (Logits::factorOf(b, program) * std::numbers::log2e));
  };
  Expr ofFirst = weightOf(first), ofNext = weightOf(next);
  return {largest, weightedSum(first.total, ofFirst, next.total, ofNext), sums(ofFirst, ofNext)};
}

Split Split::load(KernelBuilder &b, const Partials &partials, const Expr &row,
                  const ValueColumns &columns, const Expr &isReal) {
  Split split = loadSoftmax(b, partials, row, isReal);
  split.sums = b.load(columns.in(partials.sumsAt(b, row), 4), isReal & columns.isInside, b.f32(0));
  return split;
}

Split Split::followedBy(KernelBuilder &b, const Program &program, const Split &next) const {
  return join(b, program, *this, next, [&](const Expr &ofFirst, const Expr &ofNext) {
    return weightedSum(sums, ofFirst, next.sums, ofNext);
  });
}

Split Split::afterStored(KernelBuilder &b, const Program &program, const Partials &partials,
                         const Expr &row, const ValueColumns &columns, const Expr &isReal) const {
  auto addStored = [&](const Expr &ofFirst, const Expr &ofNext) {
    Expr address = columns.in(partials.sumsAt(b, row), 4);
    return map({address, isReal & columns.isInside, ofFirst, sums, ofNext}, [&](ArrayRef<Expr> v) {
      return Exprs{weightedSum(b.load(v[0], v[1], b.f32(0)), v[2], v[3], v[4])};
    })[0];
  };
  return join(b, program, loadSoftmax(b, partials, row, isReal), *this, addStored);
}

Split SplitMerge::merge(const Expr &count, const Expr &step, int64_t inFlight) const {
  Split all{(row * 0).f32() - HUGE_VAL, (row * 0).f32(), ((row + columns.step) * 0).f32()};
  auto addSplits = [&](const Expr &first) {
    SmallVector<Split> splits;
    for (int64_t index = 0; index < inFlight; ++index)
      splits.push_back(Split::load(b, partials, row + (first + index) * step, columns,
                                   isReal & (first + index < count)));
    for (const Split &split : splits)
      all = all.followedBy(b, program, split);
  };
  b.forRange(0, count, all.state(), addSplits, inFlight);
  return all;
}

void SplitMerge::storePartial(const Split &merged) const {
  b.store(merged.runningMax, partials.softmaxAt(b, row), isReal);
  b.store(merged.total, partials.softmaxAt(b, row) + 4, isReal);
  b.store(merged.sums, columns.in(partials.sumsAt(b, row), 4), isReal & columns.isInside);
}

Expr SplitMerge::storeFinal(const Split &merged, const Sequence &sequence, const Expr &head,
                            const Expr &query) const {
  Expr sink = Logits::sink(b, program, {sequence, head}, head, query);
  Expr largest = merged.runningMax * Logits::factorOf(b, program);
  auto [normaliser, lse] = Softmax::ofRowSums(b, merged.total, largest, sink);
  Expr mean = merged.sums * (normaliser * Dropout::factor(b, program));
  if (program.hasHeadScale(Role::V))
    mean = mean * givenScale(b, program, Role::V, sequence.index, head / b.arg32(groupSize(b.host)),
                             isReal);
  Expr isStored = isReal & columns.isInside;
  b.store(mean.to(program.dtype()),
          columns.in(rowAddress(b, Role::Out, sequence, head, query), program.elementBytes()),
          isStored);
  Expr isFirst = isReal & equal(columns.ofThread + columns.step, 0);
  storeLse(b, sequence, head, query, isFirst, lse);
  storeMaxScore(b, program, sequence, head, query, isFirst, largest + merged.total * 0);
  return b.any(isStored & isNotFinite(mean));
}

/// A warp that merges takes this many columns of one row.
constexpr int64_t kColumns = 4 * tile::kWarpThreads, kInFlight = 8, kResidents = 3;

static ValueColumns columnsOfUnit(KernelBuilder &b, const Program &program, const Expr &chunk) {
  return {b, program, chunk * kColumns, std::min(lanesOfValues(program), kColumns),
          b.lanesLayout()};
}

Kernel buildSplitMerge(ModuleOp module, const Program &program, const WorkList &list,
                       const Host &isNeeded, Formulas &host) {
  KernelBuilder b(module, "merge_splits", host);
  b.kernel.setResidents(kResidents);
  int64_t chunks = llvm::divideCeilSigned(program.vHeadDim(), kColumns);
  Host warps = roundUp(min(list.mostMergedRows * chunks * isNeeded,
                           host[Quantity::Multiprocessors] * (kResidents * kWarpsPerBlock)),
                       chunks);
  addWarpRole(b, "columns of a row", warps, [&](const Expr &unit, const Expr &) {
    Expr merged = unit / chunks, count = list.mergedRows(b), heads = b.arg32(host[Quantity::Heads]);
    ValueColumns columns = columnsOfUnit(b, program, unit % chunks);
    auto takeRow = [&] {
      Expr index = list.sequenceOfMergedRow(b, merged);
      WorkList::Entry entry = list.entryOf(b, index);
      Expr row = merged - entry.firstMergedRow, rows = heads * entry.queries;
      b.when(within(row, rows) & (entry.firstPartial >= 0), {}, [&] {
        SplitMerge splits{b,      program, list.partials, entry.firstPartial + row, b.boolean(true),
                          columns};
        Sequence sequence = list.sequenceOf(b, index, entry);
        splits.storeFinal(splits.merge(entry.splits, rows, kInFlight), sequence,
                          row / entry.queries, row % entry.queries);
      });
      merged = merged + b.arg32(warps / chunks);
    };
    b.whileLoop({&merged}, [&] { return merged < count; }, takeRow);
  });
  return b.finish(Kernel::Stage::Attention, ceilDiv(warps, kWarpsPerBlock), true);
}

Kernel buildSplitMerge(ModuleOp module, const Program &program, const TileLists &lists,
                       Formulas &host) {
  KernelBuilder b(module, "merge_splits", host);
  b.kernel.setResidents(kResidents);
  int64_t chunks = llvm::divideCeilSigned(program.vHeadDim(), kColumns);
  Host rows = lists.rows.count(host), warps = (1 < lists.splits) * rows * chunks;
  addWarpRole(b, "columns of a row", warps, [&](const Expr &unit, const Expr &) {
    HeadTiles::Tile row = lists.rows.locate(b, unit / chunks);
    b.when((row.rows > 0) & (row.sequence.index < b.arg32(host[Quantity::Batch])), {}, [&] {
      SplitMerge splits{b,
                        program,
                        lists.partials,
                        unit / chunks,
                        b.boolean(true),
                        columnsOfUnit(b, program, unit % chunks)};
      splits.storeFinal(splits.merge(b.arg32(lists.splits), b.arg32(rows), kInFlight), row.sequence,
                        row.head, row.firstRow);
    });
  });
  return b.finish(Kernel::Stage::Attention, ceilDiv(warps, kWarpsPerBlock), true);
}

} // namespace attnc
