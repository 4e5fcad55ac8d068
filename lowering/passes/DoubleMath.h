// The language's math functions of f64, and the parts that those of f32 share with them.
#ifndef ATTNC_LOWERING_PASSES_DOUBLEMATH_H
#define ATTNC_LOWERING_PASSES_DOUBLEMATH_H

#include "dialect/Expr.h"

namespace attnc {

/// Each is good to a few units in the last place, and the same in the simulator as on a GPU.
struct DoubleMath {
  static Expr exp(const Expr &x);
  static Expr exp2(const Expr &x);
  static Expr expm1(const Expr &x);
  static Expr log(const Expr &x);
  static Expr log2(const Expr &x);
  static Expr log1p(const Expr &x);
  static Expr pow(const Expr &x, const Expr &y);
  static Expr sigmoid(const Expr &x);
  static Expr tanh(const Expr &x);
  static Expr erf(const Expr &x);
  static Expr erfc(const Expr &x);
  static Expr sin(const Expr &x);
  static Expr cos(const Expr &x);
  static Expr asin(const Expr &x);
  static Expr acos(const Expr &x);
  static Expr atan2(const Expr &y, const Expr &x);
};

/// The sum of `terms` terms c[n] x^n, where c[0] = 1 and c[n] = c[n - 1] * ratio(n).
Expr series(const Expr &x, int terms, function_ref<double(double n)> ratio);
/// x ** y, given abs(x) ** y where that is regular.
Expr signedPower(const Expr &x, const Expr &y, Expr size);
/// atan2(y, x), from `terms` terms of a series in which each is under a sixth of the one before.
Expr angleOf(const Expr &y, const Expr &x, int terms,
             function_ref<Expr(const Expr &, const Expr &)> divide);

inline Expr nearestInteger(const Expr &x) { return emit<math::FloorOp>(x + 0.5); }
inline Expr withSignOf(const Expr &size, const Expr &x) { return emit<math::CopySignOp>(size, x); }

/// An angle over pi, modulo 2: a whole number, and a rest of at most a half. Both are f64.
class HalfTurns {
public:
  explicit HalfTurns(const Expr &start) : rest(start), whole(start.like(0)) {}

  void add(Expr part);
  /// Of the rest.
  Expr angle() const;
  Expr sineOfRest() const;
  /// The whole angle's sine, given that of the rest.
  Expr withSign(const Expr &sine) const;

private:
  Expr rest, whole;
};

} // namespace attnc

#endif
