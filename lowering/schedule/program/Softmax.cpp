#include "lowering/schedule/program/Softmax.h"

#include "runtime/Dtype.h"
#include "runtime/Quantising.h"

#include <numbers>

namespace attnc {

using std::numbers::log2e;
using tile::Combiner;

static Expr exp2(const Expr &x) { return approximate<math::Exp2Op>(x); }

/// What to subtract from a row, which must not be -inf even if all of its logits are.
static Expr baseOf(const Expr &runningMax) {
  return select(equal(runningMax, -HUGE_VAL), 0, runningMax);
}

/// A tile this many bits below the peak adds nothing, and as the running maximum it could overflow
/// the sums.
constexpr double kNegligibleBits = 48;
/// By how much the weights of small values can be raised, again short of an overflow.
constexpr double kLargestLift = 0x1p32;

Softmax Softmax::ofNothing(KernelBuilder &b, int64_t rows, bool inE4m3) {
  Expr lowest = b.splat(b.f32(-HUGE_VAL), rows, 1);
  Expr sum = b.splat(b.f32(0), rows, 4);
  return inE4m3 ? Softmax{lowest, sum, lowest, b.splat(b.f32(1), rows, 1)} : Softmax{lowest, sum};
}

static Expr weightsOf(const Expr &logits, const Expr &toExponent, const Expr &added) {
  return map({logits, toExponent, added},
             [&](ArrayRef<Expr> v) { return Exprs{exp2(fma(v[0], v[1], v[2]))}; })
      .front();
}

/// One fma scales a logit and subtracts the shift. The shift's own rounding error ends up in the
/// exponent, though, so rows with huge logits subtract first.
static Expr weightsBelow(KernelBuilder &b, const Expr &base, Expr logits, const Expr &toExponent,
                         int moreBits = 0) {
  Expr shift = base * toExponent, huge = abs(shift) > Softmax::kLargestShift;
  b.when(b.any(huge), {&logits}, [&] { logits = logits - select(huge, base, 0); });
  Expr added = -select(huge, 0, shift);
  return weightsOf(logits, toExponent, moreBits ? added + moreBits : added);
}

Softmax::Step Softmax::add(KernelBuilder &b, const Expr &weights, const Expr &previous,
                           const Expr &base, const Expr &toExponent) {
  Expr ofTile = b.reduceRows(Combiner::Add, weights, 4);
  Expr correction = previous.isNull() ? Expr() : exp2((previous - base) * toExponent);
  sum = previous.isNull() ? ofTile : fma(sum, correction, ofTile);
  return {weights, correction};
}

Softmax::Step Softmax::advance(KernelBuilder &b, const Expr &logits, const Expr &factor,
                               double slackBits) {
  Expr previous = runningMax, toExponent = factor * log2e;
  Expr largestHere = b.reduceRows(Combiner::Max, logits);
  if (slackBits > 0)
    runningMax = select((largestHere - previous) * toExponent > slackBits, largestHere, previous);
  else
    runningMax = previous.isNull() ? largestHere : max(largestHere, previous);
  Expr base = baseOf(runningMax);
  return add(b, weightsBelow(b, base, logits, toExponent), previous, base, toExponent);
}

// The running maximum is a logarithm here too, so that splits and sinks join as they always do.
Softmax::Step Softmax::advanceByMagnitudes(KernelBuilder &b, const Expr &magnitudes) {
  Expr previous = runningMax;
  Expr largestHere =
      approximate<math::Log2Op>(b.reduceRows(Combiner::Max, magnitudes)) * std::numbers::ln2;
  runningMax = previous.isNull() ? largestHere : max(largestHere, previous);
  Expr scale = select(equal(runningMax, -HUGE_VAL), 0, exp2(runningMax * -log2e));
  return {scale, add(b, magnitudes * scale, previous, baseOf(runningMax), b.f32(log2e)).correction};
}

Softmax::Step Softmax::advance(const Logits &logits, const Logits::Tile &tile, const Expr &qk) {
  using attn::Weighing;
  KernelBuilder &b = *tile.builder;
  if (logits.weighing() == Weighing::Softmax)
    return advance(b, logits.apply(tile, qk), logits.factor());
  Exprs results = logits.results(tile, qk);
  if (logits.weighing() == Weighing::Gated) {
    auto [weights, correction] = advance(b, logits.hide(tile, results[0]), logits.factor());
    // A hidden pair's gate may be anything.
    return {select(equal(weights, 0), 0, weights * results[1]), correction};
  }
  Expr weights = logits.hide(tile, results[1], 0);
  if (logits.weighing() == Weighing::Normalized) {
    auto [scale, correction] = advanceByMagnitudes(b, logits.hide(tile, results[0], 0));
    return {weights * scale, correction};
  }
  runningMax = b.splat(b.f32(0), tile.rows.count(), 1);
  sum = b.splat(b.f32(0), tile.rows.count(), 4);
  return {weights};
}

Expr Softmax::followTile(const Expr &largestHere, const Expr &factor) {
  peak = max(largestHere, peak);
  Expr isNegligible = (peak - largestHere) * (factor * log2e) > kNegligibleBits;
  return std::exchange(runningMax, select(isNegligible, runningMax, largestHere));
}

Expr Softmax::isHuge(const Expr &factor) const {
  return abs(runningMax * (factor * log2e)) > kLargestShift;
}

Softmax::Step Softmax::weighInE4m3(KernelBuilder &b, const Expr &logits, const Expr &factor,
                                   const Expr &previous, const Expr &keyScales) {
  Expr toExponent = factor * log2e, base = keyScales.isNull() ? baseOf(runningMax) : runningMax;
  Expr weights = keyScales.isNull() ? weightsBelow(b, base, logits, toExponent, kE4m3WeightBits)
                                    : weightsOf(logits, toExponent * keyScales,
                                                kE4m3WeightBits - base * toExponent);
  Step step = add(b, weights, previous, base, toExponent);
  step.correction = step.correction * outputUnit;
  outputUnit = b.splat(b.f32(1), weights.tileType().getRows(), 1);
  return step;
}

// The sum keeps the true weights. A key that leads its tile but has tiny values, as an attention
// sink does, then no longer pushes the others out of E4M3's range.
void Softmax::applySizes(KernelBuilder &b, Step &step, const Expr &sized) {
  outputUnit = clamp(b.reduceRows(Combiner::Max, sized) * std::exp2(-kE4m3WeightBits),
                     1 / kLargestLift, quantising::kLargestSize);
  Expr lift = approximateReciprocal(outputUnit);
  step.weights = sized * lift;
  step.correction = step.correction * lift;
}

// Only a row's own weights move its running maximum, and both ways compute the same for a row whose
// running maximum stays. So no result depends on the rows beside it, but for last bits after a
// Guess.
Expr Softmax::advanceLazily(KernelBuilder &b, const Expr &logits, const Expr &factor,
                            KernelBuilder::Carried outputs, Round round, const Again &again,
                            const Guess &guess) {
  // Of a thread's weights in one row. That suits fp16, and leaves a key that dominates its row a
  // weight of exactly 1.
  constexpr double kLargestSum = 256;

  Expr toExponent = factor * log2e, shift = runningMax * toExponent, weights, ofTile;
  Expr heaviestOfTile;
  auto take = [&](const Expr &exact) {
    ofTile = b.reduceRows(Combiner::Add, exact, 4);
    if (!heaviest.isNull())
      heaviestOfTile = b.reduceRows(Combiner::Max, exact, 4);
    weights = round(exact);
  };
  // Under a running maximum that is huge or -inf, every finite logit gets a weight of at least
  // 2^12.
  Expr isAwkward = abs(shift) > kLargestShift;
  Expr ofLogits = guess.trueLogits
                      ? fma(select(isAwkward, 0, toExponent), guess.keyScales, 0x1p-126)
                      : select(isAwkward, 0x1p-126, toExponent);
  take(weightsOf(logits, ofLogits, select(isAwkward, 16, -shift)));
  // No weight exceeds the sum. But what the branch needs, ptxas puts between the exponentials.
  Expr isTooLarge = (heaviest.isNull() ? ofTile : max(ofTile, heaviestOfTile)) > kLargestSum;
  SmallVector<Expr *> carried = {&weights, &ofTile, &runningMax, &sum, &heaviest, &heaviestOfTile};
  llvm::append_range(carried, outputs);
  Expr isAgain = b.any(isTooLarge);
  for (const Expr &condition : {again.condition, guess.fails})
    isAgain = condition.isNull() ? isAgain : isAgain | condition;
  round = again.round ? again.round : round;
  b.when(isAgain, carried, [&] {
    Expr mustMove = guess.trueLogits ? isTooLarge | guess.fails : isTooLarge;
    Expr moves = b.reduceRows(Combiner::Max, select(mustMove, b.f32(1), 0)) > 0,
         previous = runningMax;
    Expr scaled = guess.trueLogits ? guess.trueLogits() : logits;
    runningMax = select(moves, max(b.reduceRows(Combiner::Max, scaled), runningMax), runningMax);
    Expr base = baseOf(runningMax), correction = exp2((previous - base) * toExponent);
    take(weightsBelow(b, base, scaled, toExponent));
    sum = sum * correction;
    if (!heaviest.isNull())
      heaviest = heaviest * correction;
    for (Expr *output : outputs)
      *output = *output * correction;
  });
  sum = sum + ofTile;
  if (!heaviest.isNull())
    heaviest = max(heaviest, heaviestOfTile);
  return weights;
}

Softmax::Result Softmax::ofRowSums(KernelBuilder &b, Expr total, Expr largest, const Expr &sink) {
  Expr share = b.f32(1);
  if (!sink.isNull()) {
    Expr base = baseOf(max(largest, sink));
    share = exp2((largest - base) * log2e);
    total = fma(total, share, exp2((sink - base) * log2e));
    largest = base;
  }
  return {select(equal(total, 0), 0, share * approximateReciprocal(total)),
          fma(approximate<math::Log2Op>(total), std::numbers::ln2, largest)};
}

} // namespace attnc
