// The slow path of tangents: the online softmax and its derivative, a key at a time, in f32.
#include "lowering/schedule/tangents/Duals.h"
#include "lowering/schedule/tangents/Tangents.h"

#include <numbers>

namespace attnc {

/// For each pair: a logit, and what its exponential multiplies to give the pair's share of the
/// row's sum, that share's tangent, the weight and the weight's tangent.
static Exprs factorsOf(KernelBuilder &b, const Program &program, const Duals &duals) {
  Expr zero = b.f32(0), one = b.f32(1);
  if (program.isUnnormalized())
    return {zero, zero, zero, duals.last, duals.dLast};
  if (program.weighing() == attn::Weighing::Normalized)
    return {zero, duals.first, duals.dFirst, duals.last, duals.dLast};
  Expr factor = Logits::factorOf(b, program), dLogit = duals.dFirst * factor;
  if (program.isSoftmax())
    return {duals.first * factor, one, dLogit, one, dLogit};
  return {duals.first, one, dLogit, duals.last, fma(duals.last, dLogit, duals.dLast)};
}

void recomputeTangents(const TangentWork &work, KernelBuilder &b, const RepairedRow &query) {
  const auto &[sequence, head, row, isIncomplete] = query;
  const Program &program = work.program;
  Site site = work.plan.siteOf(sequence, head);
  RowWalk walk(b, program, work.faults, site, row);
  RowVector output(b, program, Role::Out), dOutput(b, program, Role::DOut);
  Expr largest = b.f32(-HUGE_VAL), total = b.f32(0), moment = total, isHopeless = b.boolean(false);
  SmallVector<Expr *> carried = output.state();
  carried.append(dOutput.state());
  carried.append({&largest, &total, &moment});

  auto addKey = [&](const Expr &key, ArrayRef<Expr> v) {
    Expr previous = std::exchange(largest, max(largest, v[0]));
    auto relative = [&](const Expr &x) {
      return approximate<math::Exp2Op>((x - largest) * std::numbers::log2e);
    };
    Expr own = relative(v[0]), correction = relative(previous);
    total = fma(total, correction, own * v[1]);
    moment = fma(moment, correction, own * v[2]);
    RowVector value = walk.load(Role::V, key);
    output.scale(correction);
    output.addScaled(value, own * v[3]);
    dOutput.scale(correction);
    dOutput.addScaled(value, own * v[4]);
    dOutput.addScaled(walk.load(Role::DV, key), own * v[3]);
  };
  walk.forRuns(carried, isHopeless, [&](const RowWalk::Run &run) {
    Expr dProducts = walk.dot(run, Role::DQ, Role::K) + walk.dot(run, Role::Q, Role::DK);
    Exprs factors =
        walk.onScores(run, {dProducts, walk.dropout(run)}, [&](Inliner &score, ArrayRef<Expr> v) {
          Exprs found = factorsOf(b, program, Duals::from(Duals::ofScore(b, program, score, v[0])));
          for (Expr &weight : llvm::drop_begin(found, 3))
            weight = weight * v[1];
          return found;
        });
    walk.forColumns(run, run.isVisible & unequal(factors[0], -HUGE_VAL), factors, carried, addKey);
    isHopeless = ~isIncomplete & ~output.isFinite();
  });

  auto store = [&] {
    TangentRows sums(b, program, site, row, total, moment, largest);
    RowVector mean = output, dMean = dOutput;
    mean.scale(sums.normaliser);
    dMean.scale(sums.normaliser);
    dMean.addScaled(mean, -sums.dLse);
    mean.store(rowAddress(b, Role::Out, sequence, head, row));
    dMean.store(rowAddress(b, Role::DOut, sequence, head, row));
    sums.storeLse(b, site, row, b.boolean(true));
  };
  Faults::record(b, walk.cause, sequence.index);
  b.when(
      unequal(walk.cause, 0), {},
      [&] { work.faults.poison(b, work.faults.checkedResults, sequence, head, row); },
      [&] { b.when(~isHopeless, {}, store); });
}

} // namespace attnc
