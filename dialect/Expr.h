// Arithmetic written as C++ expressions that emit ops.
#ifndef ATTNC_DIALECT_EXPR_H
#define ATTNC_DIALECT_EXPR_H

#include "dialect/Dialects.h"

#include <concepts>

namespace attnc {

/// A scalar or a register tile, with the builder that operations on it use; or a literal, which
/// takes the type of the operands beside it. Integers are signed. Operations on tiles broadcast,
/// and become a `tile.map`.
class Expr {
public:
  Expr() = default;
  Expr(ImplicitLocOpBuilder &builder, Value value) : owner(&builder), value(value) {}
  template <std::integral T>
  Expr(T literal) : integer(static_cast<int64_t>(literal)), real(static_cast<double>(literal)) {}
  Expr(double literal) : real(literal) {}

  operator Value() const { return value; }
  bool isNull() const { return !value; }
  ImplicitLocOpBuilder &builder() const { return *owner; }
  Type type() const { return value.getType(); }
  /// Null for a scalar.
  tile::RegType tileType() const { return dyn_cast<tile::RegType>(type()); }
  Type element() const { return tileType() ? tileType().getElement() : type(); }
  bool isFloat() const { return isa<FloatType>(element()); }
  std::optional<int64_t> asConstantInt() const;
  std::optional<double> asConstantFloat() const;

  /// Makes a literal a constant of `type`, and leaves anything else as it is.
  Expr materialized(ImplicitLocOpBuilder &builder, Type type) const;
  /// A constant of this one's element type.
  Expr like(const Expr &literal) const { return literal.materialized(*owner, element()); }

  /// Converts the number; a bool counts as 0 or 1. A float must fit the integer that it becomes.
  Expr to(Type target) const;
  Expr i32() const { return to(owner->getI32Type()); }
  Expr i64() const { return to(owner->getI64Type()); }
  Expr f32() const { return to(owner->getF32Type()); }
  Expr f64() const { return to(owner->getF64Type()); }
  Expr bitcast(Type target) const;

private:
  ImplicitLocOpBuilder *owner = nullptr;
  Value value;
  int64_t integer = 0;
  double real = 0;
};

using Exprs = SmallVector<Expr, 4>;

Exprs wrap(ImplicitLocOpBuilder &builder, ValueRange values);
SmallVector<Value> unwrap(ArrayRef<Expr> exprs);

/// Runs `body` on each element of the tiles among `inputs`. Scalars reach it unchanged, and if all
/// are scalars so are the results. An `scf.for` in `body` becomes one loop for the whole tile, so
/// its bounds must not differ between elements.
Exprs map(ArrayRef<Expr> inputs, function_ref<Exprs(ArrayRef<Expr>)> body);

/// A `map` with one result, whose literal inputs take the type of the last other input.
Expr elementwise(ArrayRef<Expr> inputs,
                 function_ref<Value(ImplicitLocOpBuilder &, ValueRange)> body);

/// Emits an op whose result type follows from its operands.
template <typename Op>
Expr emit(const Expr &x) {
  return elementwise({x}, [](auto &b, ValueRange v) { return b.template createOrFold<Op>(v[0]); });
}
template <typename Op>
Expr emit(const Expr &x, const Expr &y) {
  return elementwise({x, y},
                     [](auto &b, ValueRange v) { return b.template createOrFold<Op>(v[0], v[1]); });
}

/// Emits a `math` function that the hardware may approximate.
template <typename Op>
Expr approximate(const Expr &x) {
  return elementwise({x}, [](ImplicitLocOpBuilder &b, ValueRange v) -> Value {
    return Op::create(b, v[0], arith::FastMathFlags::afn);
  });
}
/// For an `x` whose reciprocal is a normal float.
Expr approximateReciprocal(const Expr &x);

Expr operator+(const Expr &x, const Expr &y);
Expr operator-(const Expr &x, const Expr &y);
Expr operator-(const Expr &x);
Expr operator*(const Expr &x, const Expr &y);
/// On integers, division and remainder are for operands that are not negative.
Expr operator/(const Expr &x, const Expr &y);
Expr operator%(const Expr &x, const Expr &y);
Expr operator&(const Expr &x, const Expr &y);
Expr operator|(const Expr &x, const Expr &y);
Expr operator^(const Expr &x, const Expr &y);
Expr operator~(const Expr &x);
Expr operator<<(const Expr &x, const Expr &y);
Expr operator>>(const Expr &x, const Expr &y);

Expr operator<(const Expr &x, const Expr &y);
Expr operator<=(const Expr &x, const Expr &y);
inline Expr operator>(const Expr &x, const Expr &y) { return y < x; }
inline Expr operator>=(const Expr &x, const Expr &y) { return y <= x; }
Expr equal(const Expr &x, const Expr &y);
/// True for NaN.
Expr unequal(const Expr &x, const Expr &y);
/// 0 <= x < limit, for a limit that is not negative.
Expr within(const Expr &x, const Expr &limit);
Expr isNan(const Expr &x);

/// At least one alternative must not be a literal.
Expr select(const Expr &condition, const Expr &x, const Expr &y);
/// These ignore a NaN operand.
Expr min(const Expr &x, const Expr &y);
Expr max(const Expr &x, const Expr &y);
inline Expr clamp(const Expr &x, const Expr &low, const Expr &high) {
  return min(max(x, low), high);
}
Expr abs(const Expr &x);
Expr fma(const Expr &x, const Expr &y, const Expr &z);
/// A product and a sum that may become one `fma`.
Expr fusableProduct(const Expr &x, const Expr &y);
Expr fusableSum(const Expr &x, const Expr &y);
inline Expr ceilDiv(const Expr &x, int64_t y) { return (x + (y - 1)) / y; }

} // namespace attnc

#endif
