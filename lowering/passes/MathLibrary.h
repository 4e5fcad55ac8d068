// The language's math functions of f32, in ops that the hardware has. There is no libdevice here.
#ifndef ATTNC_LOWERING_PASSES_MATHLIBRARY_H
#define ATTNC_LOWERING_PASSES_MATHLIBRARY_H

#include "dialect/Expr.h"

namespace attnc {

class MathLibrary {
public:
  /// A precise function works in fp64 and rounds once, so it gives the nearest float (but for about
  /// one argument in a million), the same in the simulator as on a GPU. An approximate one uses the
  /// special function unit, with an error near 2^-21.
  enum Precision : uint8_t { Precise, Approximate };

  explicit MathLibrary(Precision precision) : precise(precision == Precise) {}

  Expr exp2(const Expr &x) const { return powerOfTwo(wide(x)).f32(); }
  Expr exp(const Expr &x) const;
  Expr expm1(const Expr &x) const;
  Expr log1p(const Expr &x) const;
  Expr log2(const Expr &x) const { return binaryLog(wide(x)).f32(); }
  Expr log(const Expr &x) const;
  Expr pow(const Expr &x, const Expr &y) const;
  Expr sigmoid(const Expr &x) const;
  /// The same from x times -log2(e).
  Expr sigmoidOfExponent(const Expr &exponent) const;
  Expr tanh(const Expr &x) const;
  Expr erf(const Expr &x) const;
  Expr erfc(const Expr &x) const;
  Expr sin(const Expr &x) const { return sine(x, 0); }
  Expr cos(const Expr &x) const { return sine(x, 1); }
  Expr asin(const Expr &x) const;
  Expr acos(const Expr &x) const;
  Expr atan2(const Expr &y, const Expr &x) const;

private:
  bool precise;

  Expr wide(const Expr &x) const { return precise ? x.f64() : x; }
  Expr reciprocal(const Expr &x) const { return precise ? 1 / x : approximateReciprocal(x); }
  Expr powerOfTwo(const Expr &x) const;
  Expr binaryLog(const Expr &x) const;
  /// sin(x + quarters * pi / 2)
  Expr sine(const Expr &x, int quarters) const;
};

} // namespace attnc

#endif
