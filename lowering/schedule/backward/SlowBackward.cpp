#include "lowering/schedule/backward/SlowBackward.h"

#include "lowering/schedule/backward/ScoreGradients.h"
#include "lowering/schedule/guards/Repair.h"
#include "lowering/schedule/work/Work.h"

namespace attnc {
namespace {

/// The gradients of one query, or of one key under all the query heads of its key head.
class RowGradients {
public:
  RowGradients(KernelBuilder &b, const SlowBackward &work, attn::Axis axis, const RepairedRow &own)
      : b(b), work(work), axis(axis), own(own), holdsKey(axis == attn::Axis::Kv) {}

  void recompute(ArrayRef<Role> results) {
    SmallVector<RowVector, 2> sums;
    SmallVector<Expr *> carried;
    for (Role result : results)
      sums.emplace_back(b, work.program, result);
    for (RowVector &sum : sums)
      carried.append(sum.state());

    // Under loss scaling an overflow is routine, so it is found without any MMAs.
    Expr isHopeless = b.boolean(false), cause = b.i32(0);
    b.when(~own.isIncomplete, {&isHopeless, &cause}, [&] {
      forRuns({}, isHopeless, cause, [&](RowWalk &, const RowWalk::Run &run, const Expr &head) {
        Deltas::Queries queries = queriesOf(run, head);
        isHopeless = b.any(run.isVisible & isNotFinite(work.deltas.loadDelta(b, queries)) &
                           unequal(Deltas::loadLse(b, queries), -HUGE_VAL));
      });
    });
    forRuns(carried, isHopeless, cause,
            [&](RowWalk &walk, const RowWalk::Run &run, const Expr &head) {
              addRun(walk, run, head, sums, carried);
            });

    Faults::record(b, cause, own.sequence.index);
    b.when(
        unequal(cause, 0), {},
        [&] { work.faults.poison(b, results, own.sequence, own.head, own.row); },
        [&] {
          b.when(~isHopeless, {}, [&] {
            for (auto [result, sum] : llvm::zip(results, sums))
              sum.store(rowAddress(b, result, own.sequence, own.head, own.row));
          });
        });
  }

private:
  KernelBuilder &b;
  const SlowBackward &work;
  attn::Axis axis;
  const RepairedRow &own;
  bool holdsKey;

  Deltas::Queries queriesOf(const RowWalk::Run &run, const Expr &head) const {
    return {own.sequence, head, b.i32(0), run.query};
  }

  void forRuns(KernelBuilder::Carried carried, Expr &stops, Expr &cause,
               function_ref<void(RowWalk &, const RowWalk::Run &, const Expr &head)> visit) {
    Expr heads = holdsKey ? b.arg32(groupSize(b.host)) : b.i32(1);
    SmallVector<Expr *> state(carried);
    state.append({&stops, &cause});
    b.forRange(own.head * heads, (own.head + 1) * heads, state, [&](const Expr &head) {
      RowWalk walk(b, work.program, work.faults, {own.sequence, head, &work.blockTable, axis},
                   own.row);
      walk.cause = cause;
      walk.forRuns(carried, stops, [&](const RowWalk::Run &run) { visit(walk, run, head); });
      cause = walk.cause;
    });
  }

  /// Of each pair: what multiplies the row of Q or K, and that of dO. Hidden pairs do not count.
  struct Factors {
    Exprs values;
    Expr counts;
  };

  Factors ofSoftmax(RowWalk &walk, const RowWalk::Run &run, const Deltas::Queries &queries,
                    const Expr &lse, const Expr &kept) {
    Exprs logits = walk.logits(run, true);
    Expr p = work.deltas.weightOf(b, queries, lse, logits[0]);
    Expr centred = walk.dot(run, Role::DOut, Role::V) * kept - work.deltas.loadDelta(b, queries);
    return {{select(equal(p, 0), 0, p * centred * logits[1]), p * kept},
            unequal(logits[0], -HUGE_VAL)};
  }

  Factors ofOtherWeighing(RowWalk &walk, const RowWalk::Run &run, const Deltas::Queries &queries,
                          const Expr &lse, const Expr &kept) {
    const Program &program = work.program;
    Exprs results = walk.onScores(run, {}, [](Inliner &score, ArrayRef<Expr>) {
      return Exprs{score.result(), score.lastResult()};
    });
    Expr part = program.weighing() == attn::Weighing::Gated
                    ? work.deltas.weightOf(b, queries, lse, results[0])
                    : RowStats::reciprocalOf(lse);
    Exprs cotangents = ScoreGradients::cotangentsOf(program, part, results[1],
                                                    walk.dot(run, Role::DOut, Role::V) * kept,
                                                    work.deltas.loadDelta(b, queries));
    Exprs slopes = walk.onScores(run, cotangents, [](Inliner &score, ArrayRef<Expr> v) {
      score.assumeCotangents(v);
      return Exprs{score.result(attn::kSlope)};
    });
    return {{slopes[0] * inputScaleOf(b, program), part * results[1] * kept},
            run.isVisible & unequal(part, 0)};
  }

  void addRun(RowWalk &walk, const RowWalk::Run &run, const Expr &head,
              MutableArrayRef<RowVector> sums, KernelBuilder::Carried carried) {
    Deltas::Queries queries = queriesOf(run, head);
    Expr lse = Deltas::loadLse(b, queries), kept = walk.dropout(run);
    auto [factors, counts] = work.program.isSoftmax()
                                 ? ofSoftmax(walk, run, queries, lse, kept)
                                 : ofOtherWeighing(walk, run, queries, lse, kept);
    std::array matrices = {holdsKey ? Role::Q : Role::K, Role::DOut};
    walk.forColumns(run, counts & unequal(lse, -HUGE_VAL),
                    ArrayRef(factors).take_front(sums.size()), carried,
                    [&](const Expr &column, ArrayRef<Expr> ofColumn) {
                      for (auto [sum, matrix, factor] : llvm::zip(sums, matrices, ofColumn))
                        sum.addScaled(walk.load(matrix, column), factor);
                    });
  }
};

} // namespace

std::array<RepairedResults, 2> backwardResults(const SlowBackward &work) {
  std::array<RepairedResults, 2> sides = {
      {{{Role::DQ}, work.tileQueries, true}, {{Role::DK, Role::DV}, work.tileKeys, true}}};
  if (work.headsPerTile)
    sides[0].sharedTile = {1, *work.headsPerTile};
  for (RepairedResults &side : sides)
    side.recompute = [&](KernelBuilder &b, const RepairedRow &row) {
      RowGradients(b, work, axisOf(side.results.front()), row).recompute(side.results);
    };
  return sides;
}

void spoilLearned(const SlowBackward &work, KernelBuilder &b, const Sequence &sequence) {
  for (Operation *parameter : work.program.parameters) {
    if (!parameter->hasAttr("learned"))
      continue;
    work.learned.measure(b, FlatSymbolRefAttr::get(parameter), b.f32(std::nan("")));
    Faults::record(b, b.i32(work.faults.ofBounds()), sequence.index);
  }
}

Kernel buildBackwardRepair(ModuleOp module, const SlowBackward &work, Formulas &host) {
  return buildRepairKernel(module, "backward_repair", work.program, work.faults,
                           backwardResults(work), 1, std::bind_front(spoilLearned, work), host);
}

} // namespace attnc
