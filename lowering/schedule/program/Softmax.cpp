#include "lowering/schedule/program/Softmax.h"

#include "runtime/Dtype.h"

#include <numbers>

namespace attnc {

using std::numbers::log2e;
using tile::Combiner;

static Expr exp2(const Expr &x) { return approximate<math::Exp2Op>(x); }

/// What to subtract from a row, which must not be -inf even if all of its logits are.
static Expr baseOf(const Expr &top) { return select(equal(top, -HUGE_VAL), 0, top); }

/// A tile this many bits below the peak adds nothing, and as the top it could overflow the sums.
constexpr double kNegligibleBits = 32;

Softmax Softmax::ofNothing(KernelBuilder &b, int64_t rows, bool inE4m3) {
  Expr lowest = b.splat(b.f32(-HUGE_VAL), rows, 1);
  return {lowest, b.splat(b.f32(0), rows, 4), inE4m3 ? lowest : Expr()};
}

Softmax::Step Softmax::advance(KernelBuilder &b, Expr logits, const Expr &factor, bool inE4m3,
                               const std::optional<Turns> &turns) {
  Expr previous = top, largestBefore = inE4m3 ? peak : top, toExponent = factor * log2e;
  Expr largestHere = b.reduceRows(Combiner::Max, logits);
  Expr largest = top = previous.isNull() ? largestHere : max(largestHere, largestBefore);
  if (inE4m3) {
    peak = largest;
    if (!previous.isNull())
      top = select((peak - largestHere) * toExponent > kNegligibleBits, previous, largestHere);
  }
  Expr base = baseOf(top), shift = base * toExponent;

  // One fma scales a logit and subtracts the shift. The shift's own rounding error ends up in the
  // exponent, though, so rows with huge logits subtract first.
  Expr huge = abs(shift) > kLargestShift;
  bool takesTurn = turns && turns->teams > 1;
  if (takesTurn)
    turns->take(previous.isNull() ? 0 : b.any(largest < largestBefore).i32());
  b.when(b.any(huge), {&logits}, [&] { logits = logits - select(huge, base, 0); });
  Expr added = -select(huge, 0, shift);
  if (inE4m3)
    added = added + kE4m3WeightBits;
  Expr weights = map({logits, added, toExponent}, [&](ArrayRef<Expr> v) {
                   return Exprs{exp2(fma(v[0], v[2], v[1]))};
                 }).front();

  Expr ofTile = b.reduceRows(Combiner::Add, weights, 4);
  Expr correction = previous.isNull() ? Expr() : exp2((previous - base) * toExponent);
  sum = previous.isNull() ? ofTile : fma(sum, correction, ofTile);
  if (takesTurn)
    turns->pass(b.any(sum < 0).i32());
  return {weights, correction};
}

Softmax::Result Softmax::finish(KernelBuilder &b, const Expr &factor, const Expr &leftOut,
                                const Expr &sink) const {
  Expr total = b.reduceRows(Combiner::Add, sum);
  return ofTotals(b, total, leftOut.isNull() ? top * factor : fma(top, factor, leftOut), sink);
}

Softmax::Result Softmax::ofTotals(KernelBuilder &b, Expr total, Expr largest, const Expr &sink) {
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
