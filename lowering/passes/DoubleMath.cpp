#include "lowering/passes/DoubleMath.h"

#include <numbers>

namespace attnc {
namespace {

namespace numbers = std::numbers;

/// What rounding to a double takes from ln 2 and from its reciprocal.
constexpr double kLn2Rest = 0x1.abc9e3b39803fp-56, kLog2eRest = 0x1.777d0ffda0d24p-56;

/// A number as a double and its rounding error.
struct DoubleDouble {
  Expr high, low;

  /// For an `x` that is 0 or at least as large as `y`.
  static DoubleDouble sum(const Expr &x, const Expr &y) {
    Expr high = x + y;
    return {high, y - (high - x)};
  }
  static DoubleDouble product(const Expr &x, const Expr &y) {
    Expr high = x * y;
    return {high, fma(x, y, -high)};
  }
  DoubleDouble times(const Expr &y) const {
    DoubleDouble result = product(high, y);
    return {result.high, fma(low, y, result.low)};
  }
};

/// For a whole number from -1022 to 1023.
Expr twoToThe(const Expr &whole) {
  return ((whole.i32().i64() + 1023) << 52).bitcast(whole.type());
}

/// (exp(x) - 1 - x) / x^2, for an x of at most ln 2 / 2.
Expr curvatureOfExp(const Expr &x) {
  return 0.5 * series(x, 13, [](double n) { return 1 / (n + 2); });
}

Expr exponential(const DoubleDouble &x) {
  constexpr double kBeyondRange = 750;
  Expr bounded = clamp(x.high, -kBeyondRange, kBeyondRange);
  Expr whole = nearestInteger(bounded * numbers::log2e);
  auto [rest, error] =
      DoubleDouble::sum(fma(whole, -numbers::ln2, bounded),
                        fma(whole, -kLn2Rest, select(equal(bounded, x.high), x.low, 0)));
  DoubleDouble linear = DoubleDouble::sum(rest.like(1), rest);
  Expr fraction =
      linear.high + fma(rest * rest, curvatureOfExp(rest), fma(error, linear.high, linear.low));
  // In two factors, the scale reaches infinity and the subnormal numbers.
  Expr half = emit<math::FloorOp>(whole * 0.5);
  return select(isNan(x.high), x.high, fraction * twoToThe(half) * twoToThe(whole - half));
}

DoubleDouble logarithm(const Expr &x) {
  // x = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
  Expr isTiny = x < 0x1p-1022;
  Expr bits = select(isTiny, x * 0x1p54, x).bitcast(x.builder().getI64Type());
  Expr shift = (bits - std::bit_cast<int64_t>(numbers::sqrt2 / 2)) >> 52;
  Expr mantissa = (bits - (shift << 52)).bitcast(x.type());
  Expr exponent = (shift.i32() - isTiny.i32() * 54).f64();

  // The mantissa's logarithm is 2 atanh(z).
  Expr above = mantissa - 1;
  DoubleDouble below = DoubleDouble::sum(x.like(2), above);
  Expr z = above / below.high, error = fma(-z, below.low, fma(-z, below.high, above)) / below.high;
  Expr tail =
      z * z * z * (2.0 / 3) * series(z * z, 11, [](double n) { return (2 * n + 1) / (2 * n + 3); });
  DoubleDouble ofExponent = DoubleDouble::product(exponent, numbers::ln2);
  DoubleDouble leading = DoubleDouble::sum(ofExponent.high, 2 * z);
  DoubleDouble total = DoubleDouble::sum(
      leading.high, tail + fma(error, 2, leading.low + fma(exponent, kLn2Rest, ofExponent.low)));

  Expr isRegular = (x > 0) & (x < HUGE_VAL);
  Expr irregular = select(equal(x, 0), -HUGE_VAL, select(x < 0, std::nan(""), x));
  return {select(isRegular, total.high, irregular), select(isRegular, total.low, 0)};
}

/// erf and erfc of abs(x). Whichever is small is computed, and the other is 1 less that.
std::pair<Expr, Expr> errorFunctions(const Expr &x) {
  constexpr double kBeyondRange = 28, kSeriesEnd = 1;
  constexpr int kLevels = 104;
  Expr z = min(abs(x), kBeyondRange), square = z * z;
  Expr factor = z * (2 * numbers::inv_sqrtpi) * exponential(DoubleDouble::product(-z, z));
  Expr near = factor * series(square, 20, [](double n) { return 2 / (2 * n + 1); });
  // The even part of Laplace's continued fraction, scaled so that it cannot overflow.
  constexpr double kScale = 0x1p-8;
  Expr numerator = z.like(1), denominator = z.like(0);
  for (int level = kLevels; level >= 0; --level) {
    Expr lower = denominator * (-(2.0 * level + 1) * (2 * level + 2) * kScale * kScale);
    denominator = numerator;
    numerator = fma(fma(square, 2 * kScale, (4.0 * level + 1) * kScale), numerator, lower);
  }
  Expr far = factor * (denominator * kScale / numerator);
  return {select(z < kSeriesEnd, near, 1 - far), select(z < kSeriesEnd, 1 - near, far)};
}

/// sin(x + quarters * pi / 2)
Expr sine(const Expr &x, int quarters) {
  constexpr int kBits = 48, kUsed = 4;
  constexpr std::array<int64_t, 24> kInversePi = {
      0x517CC1B72722, 0x0A94FE13ABE8, 0xFA9A6EE06DB1, 0x4ACC9E21C820, 0xFF28B1D5EF5D,
      0xE2B0DB92371D, 0x2126E9700324, 0x977504E8C90E, 0x7F0EF58E5894, 0xD39F74411AFA,
      0x975DA24274CE, 0x38135A2FBF20, 0x9CC8EB1CC1A9, 0x9CFA4E422FC5, 0xDEFC941D8FFC,
      0x4BFFEF02CC07, 0xF79788C5AD05, 0x368FB69B3F67, 0x93E584DBA7A3, 0x1FB34F2FF516,
      0xBA93DD63F5F2, 0xF8BD9E839CFB, 0xC529497535FD, 0xAFD88FC6AE84};
  // The leading pieces of 1 / pi give a huge x only whole turns, so it skips them.
  Expr exponent = ((x.bitcast(x.builder().getI64Type()) >> 52).i32() & 0x7FF) - 1075;
  Expr skipped = max(exponent - 1, 0) / kBits;
  Expr z = x * twoToThe((skipped * -kBits).f64());
  HalfTurns turns(x.like(0.5 * quarters));
  for (int used = 0; used < kUsed; ++used) {
    auto pieceAfter = [&](int count) {
      return std::ldexp(static_cast<double>(kInversePi[count + used]), -kBits * (used + 1));
    };
    Expr piece = x.like(pieceAfter(0));
    for (int count = 1; count + kUsed <= std::ssize(kInversePi); ++count)
      piece = select(equal(skipped, count), pieceAfter(count), piece);
    auto [high, low] = DoubleDouble::product(z, piece);
    turns.add(high);
    turns.add(low);
  }
  return turns.withSign(turns.sineOfRest());
}

} // namespace

Expr series(const Expr &x, int terms, function_ref<double(double n)> ratio) {
  SmallVector<double> coefficients = {1};
  for (int n = 1; n < terms; ++n)
    coefficients.push_back(coefficients.back() * ratio(n));
  Expr sum = x.like(coefficients.pop_back_val());
  for (double coefficient : llvm::reverse(coefficients))
    sum = fma(sum, x, coefficient);
  return sum;
}

Expr signedPower(const Expr &x, const Expr &y, Expr size) {
  size = select(equal(y, 0) | equal(x, 1) | (equal(x, -1) & ~isNan(y)), 1, size);
  auto isWhole = [](const Expr &z) { return equal(emit<math::FloorOp>(z), z); };
  Expr result = select(isWhole(y) & ~isWhole(y * 0.5), withSignOf(size, x), size);
  return select((x < 0) & (x > -HUGE_VAL) & ~isWhole(y), std::nan(""), result);
}

Expr angleOf(const Expr &y, const Expr &x, int terms,
             function_ref<Expr(const Expr &, const Expr &)> divide) {
  Expr least = min(abs(x), abs(y)), most = max(abs(x), abs(y));
  Expr slope = select(equal(most, 0), 0, select(equal(least, most), 1, divide(least, most)));
  Expr isSteep = slope > numbers::sqrt2 - 1;
  Expr z = select(isSteep, divide(slope - 1, slope + 1), slope);
  Expr angle = fma(z, series(z * z, terms, [](double n) { return (1 - 2 * n) / (2 * n + 1); }),
                   select(isSteep, x.like(numbers::pi / 4), 0));
  angle = select(abs(y) > abs(x), numbers::pi / 2 - angle, angle);
  angle = select(withSignOf(x.like(1), x) < 0, numbers::pi - angle, angle);
  return select(isNan(x) | isNan(y), std::nan(""), withSignOf(angle, y));
}

void HalfTurns::add(Expr part) {
  part = fma(emit<math::FloorOp>(fma(part, 0.5, 0.5)), -2, part);
  Expr carry = nearestInteger(rest + part);
  rest = (rest - carry) + part;
  whole = whole + carry;
}

Expr HalfTurns::angle() const { return rest * numbers::pi; }

Expr HalfTurns::sineOfRest() const {
  Expr x = angle();
  return x * series(x * x, 12, [](double n) { return -1 / (2 * n * (2 * n + 1)); });
}

Expr HalfTurns::withSign(const Expr &sine) const {
  return select(equal(emit<math::FloorOp>(whole * 0.5) * 2, whole), sine, -sine);
}

Expr DoubleMath::exp(const Expr &x) { return exponential({x, x.like(0)}); }

Expr DoubleMath::exp2(const Expr &x) {
  return exponential(DoubleDouble{x.like(numbers::ln2), x.like(kLn2Rest)}.times(x));
}

Expr DoubleMath::expm1(const Expr &x) {
  return select(abs(x) < numbers::ln2 / 2, fma(x * x, curvatureOfExp(x), x), exp(x) - 1);
}

Expr DoubleMath::log(const Expr &x) { return logarithm(x).high; }

Expr DoubleMath::log2(const Expr &x) {
  DoubleDouble natural = logarithm(x), binary = natural.times(numbers::log2e);
  return select(abs(natural.high) < HUGE_VAL,
                binary.high + fma(natural.high, kLog2eRest, binary.low), natural.high);
}

Expr DoubleMath::log1p(const Expr &x) {
  // The quotient makes up for the rounding of 1 + x.
  Expr sum = 1 + x;
  return log(sum) + select((sum > 0) & (sum < HUGE_VAL), (x - (sum - 1)) / sum, 0);
}

Expr DoubleMath::pow(const Expr &x, const Expr &y) {
  return signedPower(x, y, exponential(logarithm(abs(x)).times(y)));
}

Expr DoubleMath::sigmoid(const Expr &x) { return 1 / (1 + exp(-x)); }

Expr DoubleMath::tanh(const Expr &x) {
  Expr less = expm1(-2 * abs(x));
  return withSignOf(less / (less + 2), x);
}

Expr DoubleMath::erf(const Expr &x) {
  return select(isNan(x), x, withSignOf(errorFunctions(x).first, x));
}

Expr DoubleMath::erfc(const Expr &x) {
  Expr tail = errorFunctions(x).second;
  return select(isNan(x), x, select(x < 0, 2 - tail, tail));
}

Expr DoubleMath::sin(const Expr &x) { return sine(x, 0); }
Expr DoubleMath::cos(const Expr &x) { return sine(x, 1); }

Expr DoubleMath::asin(const Expr &x) { return atan2(x, emit<math::SqrtOp>((1 - x) * (1 + x))); }
Expr DoubleMath::acos(const Expr &x) { return atan2(emit<math::SqrtOp>((1 - x) * (1 + x)), x); }

Expr DoubleMath::atan2(const Expr &y, const Expr &x) {
  return angleOf(y, x, 21, [](const Expr &above, const Expr &below) { return above / below; });
}

} // namespace attnc
