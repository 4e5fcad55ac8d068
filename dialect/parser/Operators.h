// The language's operators and numeric functions, on bools (i1), ints (i64) and floats (f32, f64).
#ifndef ATTNC_DIALECT_PARSER_OPERATORS_H
#define ATTNC_DIALECT_PARSER_OPERATORS_H

#include "dialect/Expr.h"
#include "dialect/parser/Syntax.h"

namespace attnc::syntax {

Expr truthOf(const Expr &x);
/// A select whose alternatives are promoted to the wider of their types.
Expr choose(const Expr &condition, const Expr &x, const Expr &y);

// These throw SourceError at the token.
Expr applyUnary(const Token &op, const Expr &x);
Expr applyBinary(const Token &op, const Expr &x, const Expr &y);

bool isNumericFunction(std::string_view name);
SmallVector<std::string_view> numericFunctions();
Expr applyFunction(const Token &name, ArrayRef<Expr> arguments);

} // namespace attnc::syntax

#endif
