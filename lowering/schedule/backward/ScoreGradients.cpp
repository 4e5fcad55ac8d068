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

ScoreGradients::Shares ScoreGradients::sharesOf(const Logits &logits, const Logits::Tile &tile,
                                                const Inputs &inputs) {
  if (logits.weighing() == attn::Weighing::Softmax) {
    Expr p = probabilitiesOf(logits, tile, logits.score(tile, inputs.qk), inputs);
    return {p, p};
  }
  Exprs results = logits.results(tile, inputs.qk);
  if (logits.weighing() == attn::Weighing::Gated) {
    Expr p = probabilitiesOf(logits, tile, results[0], inputs);
    return {p, p * results[1]};
  }
  Expr reciprocal = RowStats::reciprocalOf(inputs.stat(&RowStats::base));
  return {logits.hide(tile, results[0] * reciprocal, 0), results[1] * reciprocal};
}

Exprs ScoreGradients::cotangentsOf(const Program &program, const Expr &part, const Expr &last,
                                   const Expr &dP, const Expr &delta) {
  if (program.weighing() == attn::Weighing::Gated)
    return {part * fma(last, dP, -delta), part * dP};
  return {part * -delta, part * dP};
}

void ScoreGradients::takeLearned(const Logits::Tile &tile, const Expr &qk, const Expr &gradients) {
  if (memory.bins)
    learned.add(tile, qk, gradients, units, *memory.bins);
  else
    learned.measure(tile, qk, gradients, magnitudes);
}

// With cotangents, the slopes are whole gradients already, so learned terms get factors of 1 or 0.
ScoreGradients::Result ScoreGradients::applyGated(const Logits::Tile &tile, const Expr &dP,
                                                  const Inputs &inputs) {
  Exprs results = logits.results(tile, inputs.qk);
  Expr p = probabilitiesOf(logits, tile, results[0], inputs), isHidden = equal(p, 0);
  Expr weights = select(isHidden, 0, p * results[1]);
  if (!needsDs)
    return {weights};
  Logits::Tile seeded = tile;
  seeded.cotangents = cotangentsOf(program, p, results[1], dP, inputs.stat(&RowStats::delta));
  takeLearned(seeded, inputs.qk, select(isHidden, 0, b.f32(1)));
  Exprs slopes = logits.onScores(seeded, inputs.qk, {}, [](Inliner &score, ArrayRef<Expr>) {
    return Exprs{score.result(attn::kSlope)};
  });
  return {weights, select(isHidden, 0, slopes[0])};
}

// A weight of 0 may have a slope, so hiding a pair takes more than making its weight 0.
ScoreGradients::Result ScoreGradients::applyGiven(const Logits::Tile &tile, const Dropout &dropout,
                                                  const Expr &dP, const Inputs &inputs) {
  bool isDivided = !program.isUnnormalized();
  Expr reciprocal = isDivided ? RowStats::reciprocalOf(inputs.stat(&RowStats::base)) : b.f32(1);
  Logits::Tile seeded = tile;
  if (needsDs)
    seeded.cotangents = cotangentsOf(program, reciprocal, {}, dP,
                                     isDivided ? inputs.stat(&RowStats::delta) : b.f32(0));
  Exprs values =
      logits.onScores(seeded, inputs.qk, reciprocal, [&](Inliner &score, ArrayRef<Expr> v) {
        Exprs found = {score.lastResult() * v[0]};
        if (needsDs)
          found.push_back(score.result(attn::kSlope));
        return found;
      });
  values[0] = dropout.apply(values[0]);
  // Before the branch, this too is done while dP is computed.
  if (needsDs)
    values[0] = values[0].to(program.dtype());
  if (needsDs && learned.any())
    values.push_back(b.splat(b.f32(1), tile.rows.count(), tile.columns));

  SmallVector<Expr *> carried(llvm::make_pointer_range(values));
  Expr hasOddRow = isDivided ? b.boolean(false) : inputs.isHuge;
  b.when(unequal(tile.flags, 0) | hasOddRow, carried, [&] {
    if (!isDivided)
      b.when(hasOddRow, carried, [&] {
        Expr base = inputs.stat(&RowStats::base);
        for (Expr &value : values)
          value = select(abs(base) < 1, value, RowStats::reciprocalOf(base).to(value.element()));
      });
    for (Expr &value : values)
      value = logits.hide(tile, value, 0);
  });
  if (values.size() > 2)
    takeLearned(seeded, inputs.qk, values[2]);
  return {values[0], needsDs ? values[1] : Expr()};
}

ScoreGradients::Result ScoreGradients::apply(const Logits::Tile &tile, const Dropout &dropout,
                                             const Inputs &inputs) {
  if (program.isUnnormalized() && needsDs && !learned.any()) {
    // dS is dP times a slope that does not need it, so all else is done while it is computed.
    auto [weights, slopes] = applyGiven(tile, dropout, b.f32(1), inputs);
    return {weights, slopes * centred(b, program, dropout, inputs.dP(weights), b.f32(0))};
  }
  if (!program.isSoftmax()) {
    Expr dP = needsDs ? centred(b, program, dropout, inputs.dP({}), b.f32(0)) : Expr();
    if (program.weighing() != attn::Weighing::Gated)
      return applyGiven(tile, dropout, dP, inputs);
    auto [weights, dScores] = applyGated(tile, dP, inputs);
    return {dropout.apply(weights), dScores};
  }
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
  takeLearned(tile, qk, gradients);
  auto withSlope = [&](Inliner &score, ArrayRef<Expr> v) {
    Expr product = timesSlope(score, v[0]);
    return Exprs{slopeVaries ? select(equal(v[1], 0), 0, product) : product};
  };
  if (!program.constantSlope())
    gradients = logits.onScores(tile, qk, {gradients, probabilities}, withSlope).front();
  return {weights, gradients};
}

} // namespace attnc
