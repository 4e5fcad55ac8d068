// The emitter's calls, of helpers and of built-in functions.
#include "dialect/parser/Emitter.h"
#include "dialect/parser/Floats.h"
#include "dialect/parser/Operators.h"
#include "llvm/ADT/StringExtras.h"

namespace attnc::syntax {

Object Emitter::callExpression(const Expression &expression) {
  Object callee = evaluate(expression.operands[0]);
  ArrayRef<Expression> arguments = ArrayRef(expression.operands).drop_front();
  if (const auto *builtin = callee.as<BuiltinFunction>())
    return callBuiltin({Token::Name, expression.token.at, builtin->name}, arguments);
  if (!callee.as<Helper>())
    throw SourceError(expression.token.at, "cannot call " + callee.kind());
  std::vector<Object> values;
  for (const Expression &argument : arguments)
    values.push_back(evaluate(argument));
  return call(*callee.as<Helper>()->definition, values, expression.token);
}

Object Emitter::callBuiltin(Token name, ArrayRef<Expression> arguments) {
  if (name.text == "range")
    return range(name, arguments);
  if (name.text == "zip")
    return zip(name, arguments);
  if (name.text == "searchsorted")
    return searchSorted(name, arguments);
  if (!isNumericFunction(name.text)) {
    size_t count = name.text == "where" ? 3 : name.text == "pow" ? 2 : 1;
    if (arguments.size() != count)
      throw SourceError(name.at, quoted(name.text) + " takes " + std::to_string(count) +
                                     " argument(s), but got " + std::to_string(arguments.size()));
    if (name.text == "pow") {
      Expr base = number(arguments[0]);
      return applyBinary({Token::Symbol, name.at, "**"}, base, number(arguments[1]));
    }
    return count == 3 ? conditional(arguments[0], arguments[1], arguments[2])
                      : aggregate(name, arguments[0]);
  }
  if (name.text == "float" && arguments.size() == 1 && arguments[0].kind == Expression::Atom &&
      arguments[0].token.kind == Token::String) {
    double value = 0;
    if (!llvm::to_float(StringRef(arguments[0].token.text), value))
      throw SourceError(arguments[0].token.at, "this string is not a float");
    return floatConstant(b, value);
  }

  Exprs values;
  if (arguments.size() == 1 && (name.text == "min" || name.text == "max")) {
    if (arguments[0].kind == Expression::Generator)
      return aggregate(name, arguments[0]);
    Object items = evaluate(arguments[0]);
    if (!items.as<Tuple>())
      throw SourceError(name.at, quoted(name.text) + " takes at least 2 numbers, or a tuple");
    for (const Object &item : *items.as<Tuple>()->items)
      values.push_back(asNumber(item, name));
  } else {
    for (const Expression &argument : arguments)
      values.push_back(number(argument));
  }
  return applyFunction(name, values);
}

/// A binary search that finds the result's bits from the top, so all pairs take the same steps.
Expr Emitter::searchSorted(const Token &name, ArrayRef<Expression> arguments) {
  constexpr int64_t kMostUnrolledSteps = 6;
  if (arguments.size() < 2 || arguments.size() > 3)
    throw SourceError(name.at, "'searchsorted' takes a tensor, a value and optionally 'right'");
  Object sequence = evaluate(arguments[0]);
  const auto *row = sequence.as<Tensor>();
  attn::TensorOp tensor = row ? row->declaration : nullptr;
  if (!row || row->indices.size() + 1 != tensor.getSizes().size())
    throw SourceError(arguments[0].token.at,
                      "'searchsorted' needs a tensor with one dimension left to index");
  Expr value = number(arguments[1]);
  std::optional<int64_t> isRight =
      arguments.size() == 3 ? truthOf(number(arguments[2])).asConstantInt() : 0;
  if (!isRight)
    throw SourceError(arguments[2].token.at, "the side of 'searchsorted' must be a constant");

  locate(name);
  std::optional<int64_t> known = tensor.getConstantSize(row->indices.size());
  Expr size = known ? Expr(*known).materialized(b, b.getI64Type())
                    : Expr(b, attn::SizeOp::create(b, tensor.getSymName(), row->indices.size()));
  auto advance = [&](const Expr &found, const Expr &stride) {
    Expr next = found + stride;
    // The lower bound only lets the host prove that the index is inside.
    Expr entry = asNumber(subscript(sequence, max(min(next, size) - 1, 0), name), name);
    Expr isBefore = applyBinary({Token::Symbol, name.at, *isRight ? "<=" : "<"}, entry, value);
    return select((next <= size) & (value.isFloat() ? isBefore | isNan(value) : isBefore), next,
                  found);
  };

  Expr found = size.like(0);
  if (known && *known < 1 << kMostUnrolledSteps) {
    for (uint64_t stride = std::bit_floor(static_cast<uint64_t>(*known)); stride > 0; stride /= 2)
      found = advance(found, size.like(stride));
    return found;
  }
  Expr bits = (64 - emit<math::CountLeadingZerosOp>(size)).i32();
  Value first = bits.like(0), stride = bits.like(1);
  auto loop = scf::ForOp::create(b, first, bits, stride, Value(found),
                                 [](OpBuilder &, Location, Value, ValueRange) {});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToEnd(loop.getBody());
  Expr bit = (bits - 1 - Expr(b, loop.getInductionVar())).i64();
  scf::YieldOp::create(
      b, Value(advance({b, loop.getRegionIterArg(0)}, emit<attn::ShlOp>(size.like(1), bit))));
  return {b, loop.getResult(0)};
}

} // namespace attnc::syntax
