#include "lowering/passes/MathLibrary.h"

#include "lowering/passes/DoubleMath.h"

#include <numbers>

namespace attnc {

namespace numbers = std::numbers;

Expr MathLibrary::powerOfTwo(const Expr &x) const {
  if (!precise)
    return approximate<math::Exp2Op>(x);
  Expr bounded = clamp(x, -1000, 1000), whole = nearestInteger(bounded);
  Expr fraction = series(bounded - whole, 14, [](double n) { return numbers::ln2 / n; });
  Expr scale = ((whole.i32().i64() + 1023) << 52).bitcast(x.type());
  return select(isNan(x), x, fraction * scale);
}

Expr MathLibrary::binaryLog(const Expr &x) const {
  if (!precise)
    return approximate<math::Log2Op>(x);
  // x = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
  Expr bits = x.bitcast(x.builder().getI64Type());
  Expr exponent = (bits - std::bit_cast<int64_t>(numbers::sqrt2 / 2)) >> 52;
  Expr mantissa = (bits - (exponent << 52)).bitcast(x.type());
  Expr z = (mantissa - 1) / (mantissa + 1);
  Expr atanh = z * series(z * z, 11, [](double n) { return (2 * n - 1) / (2 * n + 1); });
  Expr regular = fma(atanh, 2 * numbers::log2e, exponent.i32().f64());
  Expr irregular = select(equal(x, 0), -HUGE_VAL, select(x < 0, std::nan(""), x));
  return select((x > 0) & (x < HUGE_VAL), regular, irregular);
}

Expr MathLibrary::exp(const Expr &x) const { return powerOfTwo(wide(x) * numbers::log2e).f32(); }
Expr MathLibrary::log(const Expr &x) const { return (binaryLog(wide(x)) * numbers::ln2).f32(); }

Expr MathLibrary::expm1(const Expr &x) const {
  if (precise)
    return DoubleMath::expm1(x.f64()).f32();
  return select(abs(x) < 0.5, x * series(x, 8, [](double n) { return 1 / (n + 1); }), exp(x) - 1);
}

Expr MathLibrary::log1p(const Expr &x) const {
  if (precise)
    return DoubleMath::log1p(x.f64()).f32();
  Expr z = x * reciprocal(2 + x);
  Expr atanh = z * series(z * z, 5, [](double n) { return (2 * n - 1) / (2 * n + 1); });
  return select(abs(x) < 0.3, 2 * atanh, log(1 + x));
}

Expr MathLibrary::pow(const Expr &x, const Expr &y) const {
  return signedPower(x, y, powerOfTwo(binaryLog(wide(abs(x))) * wide(y)).f32());
}

Expr MathLibrary::sigmoid(const Expr &x) const {
  return sigmoidOfExponent(wide(x) * -numbers::log2e);
}

Expr MathLibrary::sigmoidOfExponent(const Expr &exponent) const {
  return reciprocal(1 + powerOfTwo(exponent)).f32();
}

Expr MathLibrary::tanh(const Expr &x) const {
  Expr z = wide(x), square = z * z;
  Expr far = fma(reciprocal(1 + powerOfTwo(z * (2 * numbers::log2e))), -2, 1);
  // That form cancels near 0, where the series needs few terms.
  Expr near = fma(fma(fma(square, -17.0 / 315, 2.0 / 15), square, -1.0 / 3), square * z, z);
  return select(abs(z) < (precise ? 0.015 : 0.15), near, far).f32();
}

Expr MathLibrary::erf(const Expr &x) const {
  Expr z = min(wide(abs(x)), 4), square = z * z; // erf(4) rounds to 1
  Expr gaussian = powerOfTwo(square * -numbers::log2e);
  auto bySeries = [&](int terms) {
    return z * (2 * numbers::inv_sqrtpi) * gaussian *
           series(square, terms, [](double n) { return 2 / (2 * n + 1); });
  };
  if (precise)
    return select(isNan(x), x, withSignOf(bySeries(64).f32(), x));
  // Formula 7.1.26 of Abramowitz and Stegun, whose error is absolute; hence the series near 0.
  Expr t = reciprocal(fma(z, 0.3275911, 1)), tail = t.like(1.061405429);
  for (double coefficient : {-1.453152027, 1.421413741, -0.284496736, 0.254829592})
    tail = fma(tail, t, coefficient);
  return select(isNan(x), x, withSignOf(select(z < 0.25, bySeries(4), 1 - tail * t * gaussian), x));
}

Expr MathLibrary::erfc(const Expr &x) const {
  if (precise)
    return DoubleMath::erfc(x.f64()).f32();
  // A least-squares fit of erfc(z) exp(z^2) / t, with a relative error of 2e-7.
  Expr z = min(abs(x), 10.5), t = reciprocal(fma(z, 0.5, 1)), fit = t.like(-0.0623340149);
  for (double coefficient : {0.299228222, -0.51491037, 0.306794897, -0.0444090991, 0.209389524,
                             0.241607659, 0.282555537, 0.282077464})
    fit = fma(fit, t, coefficient);
  Expr tail = fit * t * exp(-z * z);
  return select(isNan(x), x, select(x < 0, 2 - tail, tail));
}

Expr MathLibrary::asin(const Expr &x) const {
  return precise ? DoubleMath::asin(x.f64()).f32()
                 : atan2(x, approximate<math::SqrtOp>((1 - x) * (1 + x)));
}

Expr MathLibrary::acos(const Expr &x) const {
  return precise ? DoubleMath::acos(x.f64()).f32()
                 : atan2(approximate<math::SqrtOp>((1 - x) * (1 + x)), x);
}

Expr MathLibrary::atan2(const Expr &y, const Expr &x) const {
  if (precise)
    return DoubleMath::atan2(y.f64(), x.f64()).f32();
  return angleOf(y, x, 8, [&](const Expr &above, const Expr &below) {
    // The hardware's reciprocal has no subnormal numbers on either side.
    Expr scale = select(below < 1, below.like(0x1p32), 0x1p-32);
    return above * scale * reciprocal(below * scale);
  });
}

Expr MathLibrary::sine(const Expr &x, int quarters) const {
  // A float times 28 bits of 1 / pi is exact in fp64, and eight such pieces reach past the largest
  // float. Two pieces are enough for an argument that is itself approximate.
  constexpr std::array kInversePi = {0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A,
                                     0x6EE06DB, 0x14ACC9E, 0x21C820F, 0xF28B1D5};
  Expr z = x.f64();
  HalfTurns turns(z.like(0.5 * quarters));
  double unit = 1;
  for (int piece : ArrayRef(kInversePi).take_front(precise ? kInversePi.size() : 2)) {
    unit *= 0x1p-28;
    turns.add(z * (piece * unit));
  }
  return turns.withSign(precise ? turns.sineOfRest().f32()
                                : approximate<math::SinOp>(turns.angle().f32()));
}

} // namespace attnc
