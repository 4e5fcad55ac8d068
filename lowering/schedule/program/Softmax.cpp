#include "lowering/schedule/program/Softmax.h"

#include "runtime/Dtype.h"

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
constexpr double kNegligibleBits = 32;

Softmax Softmax::ofNothing(KernelBuilder &b, int64_t rows, bool inE4m3) {
  Expr lowest = b.splat(b.f32(-HUGE_VAL), rows, 1);
  return {lowest, b.splat(b.f32(0), rows, 4), inE4m3 ? lowest : Expr()};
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

Softmax::Step Softmax::advance(KernelBuilder &b, const Expr &logits, const Expr &factor,
                               bool inE4m3, const std::optional<PingPong> &pingPong) {
  Expr previous = runningMax, largestBefore = inE4m3 ? peak : runningMax,
       toExponent = factor * log2e;
  Expr largestHere = b.reduceRows(Combiner::Max, logits);
  Expr largest = runningMax = previous.isNull() ? largestHere : max(largestHere, largestBefore);
  if (inE4m3) {
    peak = largest;
    if (!previous.isNull())
      runningMax =
          select((peak - largestHere) * toExponent > kNegligibleBits, previous, largestHere);
  }
  Expr base = baseOf(runningMax);
  bool takesTurn = pingPong && pingPong->warpgroups > 1;
  if (takesTurn)
    pingPong->acquire(previous.isNull() ? 0 : b.any(largest < largestBefore).i32());
  Expr weights = weightsBelow(b, base, logits, toExponent, inE4m3 ? kE4m3WeightBits : 0);

  Expr ofTile = b.reduceRows(Combiner::Add, weights, 4);
  Expr correction = previous.isNull() ? Expr() : exp2((previous - base) * toExponent);
  sum = previous.isNull() ? ofTile : fma(sum, correction, ofTile);
  if (takesTurn)
    pingPong->release(b.any(sum < 0).i32());
  return {weights, correction};
}

// Only a row's own weights move its running maximum, and both ways compute the same for a row whose
// running maximum stays. So no result depends on the rows beside it.
Expr Softmax::advanceLazily(KernelBuilder &b, const Expr &logits, const Expr &factor,
                            KernelBuilder::Carried outputs, Round round, const Again &again) {
  // Of a thread's weights in one row. That suits fp16, and leaves a key that dominates its row a
  // weight of exactly 1.
  constexpr double kLargestSum = 256;

  Expr toExponent = factor * log2e, shift = runningMax * toExponent, weights, ofTile;
  auto take = [&](const Expr &exact) {
    ofTile = b.reduceRows(Combiner::Add, exact, 4);
    weights = round(exact);
  };
  // Under a running maximum that is huge or -inf, every finite logit gets a weight of at least
  // 2^12.
  Expr isAwkward = abs(shift) > kLargestShift;
  take(weightsOf(logits, select(isAwkward, 0x1p-126, toExponent), select(isAwkward, 16, -shift)));
  Expr isTooLarge = ofTile > kLargestSum;
  SmallVector<Expr *> carried = {&weights, &ofTile, &runningMax, &sum};
  llvm::append_range(carried, outputs);
  Expr isAgain = b.any(isTooLarge);
  round = again.round ? again.round : round;
  b.when(again.condition.isNull() ? isAgain : isAgain | again.condition, carried, [&] {
    Expr moves = b.reduceRows(Combiner::Max, select(isTooLarge, b.f32(1), 0)) > 0,
         previous = runningMax;
    runningMax = select(moves, max(b.reduceRows(Combiner::Max, logits), runningMax), runningMax);
    Expr base = baseOf(runningMax), correction = exp2((previous - base) * toExponent);
    take(weightsBelow(b, base, logits, toExponent));
    sum = sum * correction;
    for (Expr *output : outputs)
      *output = *output * correction;
  });
  sum = sum + ofTile;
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
