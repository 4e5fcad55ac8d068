#include "lowering/schedule/backward/ScoreGradients.h"

namespace attnc {

ScoreGradients::ScoreGradients(KernelBuilder &b, const Program &program, attn::Axis axis,
                               const ProgramMemory &memory, const LearnedSums &sums, bool needsDs)
    : logits(b, program, Direction::Backward, axis, memory.tables, memory.diagonals), b(b),
      program(program), memory(memory), learned(b, program, logits, memory.tables, sums),
      needsDs(needsDs) {}

void ScoreGradients::start(const Expr &warpgroup) const {
  if (memory.bins)
    memory.bins->clear(warpgroup);
  if (passSums)
    passSums->start(warpgroup);
}

void ScoreGradients::open(const Rows &rows, const Expr &slice) {
  rowTerms = logits.rowTerms(rows);
  if (memory.bins)
    units = llvm::map_to_vector<4>(learned.loadUnits(),
                                   [&](const Expr &x) { return select(equal(slice, 0), x, 0); });
  else if (needsDs)
    magnitudes = learned.noMagnitudes(rows.count());
  if (passSums)
    passSums->open(rows);
}

SmallVector<Expr *> ScoreGradients::state() {
  SmallVector<Expr *> all(llvm::make_pointer_range(magnitudes));
  if (passSums)
    all.append(passSums->state());
  return all;
}

Expr ScoreGradients::centred(KernelBuilder &b, const Program &program, const Dropout &dropout,
                             const Expr &dP, const Expr &delta) {
  return program.hasDropout() ? fma(dropout.apply(dP), Dropout::factor(b, program), -delta)
                              : dP - delta;
}

Expr ScoreGradients::probabilitiesOf(const Logits &logits, const Logits::Tile &tile, Expr scores,
                                     const Inputs &inputs) {
  KernelBuilder &b = *tile.builder;
  b.when(unequal(tile.flags, 0) | inputs.isHuge, {&scores}, [&] {
    scores = logits.hide(tile, scores);
    b.when(inputs.isHuge, {&scores}, [&] {
      scores = RowStats::rebase(scores, logits.factor(), inputs.stat(&RowStats::base));
    });
  });
  return RowStats::probabilities(scores, logits.factor(), inputs.stat(&RowStats::shift));
}

ScoreGradients::Result ScoreGradients::apply(const Logits::Tile &tile, const Dropout &dropout,
                                             const Inputs &inputs) {
  const Expr &qk = inputs.qk;
  auto centredDp = [&](const Expr &weights) {
    Expr dP = inputs.dP(weights);
    return centred(b, program, dropout, dP, inputs.stat(&RowStats::delta));
  };
  bool learns = learned.any() || passSums, slopeVaries = slopeVariesInHead(program);
  auto timesSlope = [](Inliner &score, const Expr &x) { return x * score.result(attn::kSlope); };
  if (needsDs && slopeVaries && !learns) {
    // The slope goes into dP at once, so that it needs no registers of its own.
    Exprs both = logits.onScores(tile, qk, centredDp({}), [&](Inliner &score, ArrayRef<Expr> v) {
      return Exprs{score.result(), timesSlope(score, v[0])};
    });
    Expr probabilities = probabilitiesOf(logits, tile, both[0], inputs);
    return {dropout.apply(probabilities),
            select(equal(probabilities, 0), 0, probabilities * both[1])};
  }

  Expr scores = logits.score(tile, qk);
  if (inputs.afterScore)
    inputs.afterScore();
  Expr probabilities = probabilitiesOf(logits, tile, scores, inputs);
  Expr weights = dropout.apply(probabilities);
  if (!needsDs)
    return {weights};
  Expr gradients = probabilities * centredDp(weights);
  // The slow path can mend dQ and dK after a NaN in a hidden value, but not these sums.
  if (learned.any())
    gradients = select(equal(probabilities, 0), 0, gradients);
  if (passSums)
    passSums->take(tile, qk, probabilities, gradients);
  if (memory.bins)
    learned.add(tile, qk, gradients, units, *memory.bins);
  else
    learned.measure(tile, qk, gradients, magnitudes);
  auto withSlope = [&](Inliner &score, ArrayRef<Expr> v) {
    Expr product = timesSlope(score, v[0]);
    return Exprs{slopeVaries ? select(equal(v[1], 0), 0, product) : product};
  };
  if (!program.constantSlope())
    gradients = logits.onScores(tile, qk, {gradients, probabilities}, withSlope).front();
  return {weights, gradients};
}

} // namespace attnc
