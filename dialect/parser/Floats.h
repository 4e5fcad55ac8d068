// The widths of the language's floats.
//
// A float made only of constants and integers has no width of its own. It is emitted as an f32, and
// computed again as an f64 where it meets one, so that `t[q] * 0.1` does not see a rounded 0.1.
#ifndef ATTNC_DIALECT_PARSER_FLOATS_H
#define ATTNC_DIALECT_PARSER_FLOATS_H

#include "dialect/Expr.h"

namespace attnc::syntax {

/// The attribute in which a constant with no width of its own keeps its value as an f64.
constexpr StringLiteral kWideValue = "wide";

Expr floatConstant(ImplicitLocOpBuilder &b, double value);
/// Applies an operation. If it folds constants with no width to a float, that has none either.
Expr keepingConstantsWide(ArrayRef<Expr> operands, function_ref<Expr(ArrayRef<Expr>)> operation);

/// An integer or a bool becomes an f32.
inline Expr asFloat(const Expr &x) { return x.isFloat() ? x : x.f32(); }
Expr widened(const Expr &x);
/// An f32 that is rounded to `type`, and stays so when it is widened.
Expr narrowed(const Expr &x, FloatType type);

} // namespace attnc::syntax

#endif
