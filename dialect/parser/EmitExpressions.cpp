// The emitter's expressions.
#include "dialect/parser/Emitter.h"
#include "dialect/parser/Floats.h"
#include "dialect/parser/Operators.h"

namespace attnc::syntax {

std::optional<attn::Builtin> builtinNamed(std::string_view name) {
  std::optional<attn::Builtin> builtin = attn::symbolizeBuiltin(name);
  return builtin < attn::Builtin::QOffset ? builtin : std::nullopt;
}

Expr Emitter::asNumber(const Object &object, const Token &at) {
  if (const auto *number = object.as<Expr>())
    return *number;
  throw SourceError(at.at, "expected a number or a bool, found " + object.kind());
}

Tuple Emitter::makeTuple(std::vector<Object> items, const Token &at) {
  int depth = 1;
  for (const Object &item : items)
    if (const auto *inner = item.as<Tuple>())
      depth = std::max(depth, inner->depth + 1);
  if (depth > kMaxNesting)
    throw SourceError(at.at, "nesting is deeper than the limit of 200");
  return {std::make_shared<std::vector<Object>>(std::move(items)), depth};
}

Object Emitter::evaluate(const Expression &expression) {
  auto nested = enter(expression.token);
  ArrayRef<Expression> parts = expression.operands;
  switch (expression.kind) {
  case Expression::Atom:
    return atom(expression.token);
  case Expression::Unary:
    return applyUnary(expression.token, number(parts[0]));
  case Expression::Binary: {
    Expr result = number(parts[0]);
    for (auto [op, operand] : llvm::zip(expression.operators, parts.drop_front()))
      result = applyBinary(op, result, number(operand));
    return result;
  }
  case Expression::Comparison:
    return comparison(expression);
  case Expression::Logical:
    return logical(expression);
  case Expression::Conditional:
    return conditional(parts[1], parts[0], parts[2]);
  case Expression::Call:
    return callExpression(expression);
  case Expression::Subscript: {
    Object result = evaluate(parts[0]);
    for (const Expression &index : parts.drop_front()) {
      bool several = index.kind == Expression::Tuple && result.as<Tensor>();
      for (const Expression &each : several ? ArrayRef(index.operands) : ArrayRef(index)) {
        if (result.as<Expr>() && (several || &index != &parts[1]))
          throw SourceError(each.token.at, "too many indices");
        result = subscript(result, evaluate(each), expression.token);
      }
    }
    return result;
  }
  case Expression::Tuple:
  case Expression::Generator: {
    std::vector<Object> items;
    if (expression.kind == Expression::Tuple) {
      for (const Expression &part : parts)
        items.push_back(evaluate(part));
    } else {
      auto append = [&](const Object &item, const Expr &included) {
        if (!included.asConstantInt())
          throw SourceError(expression.token.at, "only any, all and sum can filter at run time");
        items.push_back(item);
        return true;
      };
      iterate(expression, boolean(true), {append});
    }
    return makeTuple(std::move(items), expression.token);
  }
  case Expression::Loop:
  case Expression::Filter:
    break;
  }
  llvm_unreachable("clauses stand only inside generators");
}

Object Emitter::atom(const Token &token) {
  switch (token.kind) {
  case Token::Int:
    return Expr(token.integer).materialized(b, b.getI64Type());
  case Token::Float:
    return floatConstant(b, token.real);
  case Token::Keyword:
    return boolean(token.text == "True");
  case Token::Name:
    return lookUp(token);
  default:
    throw SourceError(token.at, "strings are allowed only as docstrings");
  }
}

Object Emitter::lookUp(const Token &name) {
  for (Scope *names : {&scope(), &globals}) {
    auto found = names->find(name.text);
    if (found == names->end())
      continue;
    if (const auto *unusable = found->second.as<Unusable>())
      throw SourceError(name.at, quoted(name.text) + " " + unusable->reason);
    return found->second;
  }
  if (std::optional<attn::Builtin> builtin = builtinNamed(name.text))
    return Expr(b, attn::BuiltinOp::create(b, *builtin)).i64();
  if (name.text == "inf")
    return floatConstant(b, HUGE_VAL);
  if (isNumericFunction(name.text) || llvm::is_contained(kSpecialFunctions, name.text))
    return BuiltinFunction{name.text};
  std::string_view nearest = nearestName(name.text);
  throw SourceError(name.at,
                    "name " + quoted(name.text) + " is not defined" +
                        (nearest.empty() ? "" : "; did you mean " + quoted(nearest) + "?"));
}

std::string_view Emitter::nearestName(StringRef unknown) {
  constexpr size_t kLongest = 40;
  if (unknown.size() > kLongest)
    return {};
  SmallVector<std::string_view> known;
  for (const Scope *names : {&scope(), &globals})
    llvm::append_range(known, llvm::make_first_range(*names));
  for (unsigned builtin = 0; builtin < static_cast<unsigned>(attn::Builtin::QOffset); ++builtin)
    known.push_back(attn::stringifyBuiltin(static_cast<attn::Builtin>(builtin)));
  llvm::append_range(known, numericFunctions());
  llvm::append_range(known, kSpecialFunctions);

  std::string_view nearest;
  unsigned least = kLongest;
  for (StringRef name : known) {
    unsigned distance = unknown.edit_distance_insensitive(name, true, least);
    // Such as `k` for `kv`, and `q_idx` or `maximum`.
    bool sharesStart = name.starts_with(unknown) || unknown.starts_with(name.str() + "_") ||
                       (name.size() > 2 && unknown.starts_with(name));
    if (distance < least && (sharesStart || 3 * size_t{distance} <= unknown.size() + 1))
      std::tie(nearest, least) = std::pair(name, distance);
  }
  return nearest;
}

Object Emitter::conditional(const Expression &condition, const Expression &x, const Expression &y) {
  Expr holds = truthOf(number(condition));
  if (std::optional<int64_t> known = holds.asConstantInt())
    return evaluate(*known ? x : y);
  Object first = evaluate(x);
  Object second = evaluate(y);
  Object result = merge(holds, first, second, condition.token);
  if (result.as<Unusable>())
    throw SourceError(condition.token.at, "cannot choose at run time between " + first.kind() +
                                              " and " + second.kind());
  return result;
}

Expr Emitter::comparison(const Expression &chain) {
  Expr left = number(chain.operands[0]), result = boolean(true);
  for (auto [op, operand] : llvm::zip(chain.operators, llvm::drop_begin(chain.operands))) {
    Expr right = asNumber(evaluate(operand), operand.token);
    result = result & applyBinary(op, left, right);
    left = right;
  }
  return result;
}

/// As in Python, the result is the operand that decides.
Expr Emitter::logical(const Expression &chain) {
  bool isAnd = chain.token.text == "and";
  Expr result = number(chain.operands[0]);
  for (const Expression &operand : llvm::drop_begin(chain.operands)) {
    Expr goesOn = isAnd ? truthOf(result) : ~truthOf(result);
    if (goesOn.asConstantInt() == 0)
      break;
    Expr next = asNumber(evaluate(operand), operand.token);
    if (result.type().isInteger(1) && next.type().isInteger(1))
      result = isAnd ? result & next : result | next;
    else
      result = choose(goesOn, next, result);
  }
  return result;
}

Object Emitter::subscript(const Object &base, const Object &index, const Token &at) {
  if (!base.as<Tensor>() && !base.as<Tuple>())
    throw SourceError(at.at, "cannot index " + base.kind());
  if (!index.as<Expr>() || index.as<Expr>()->isFloat())
    throw SourceError(at.at, "an index must be an integer, not " + index.kind());
  locate(at);
  Expr position = index.as<Expr>()->i64();
  if (const auto *tuple = base.as<Tuple>())
    return tupleItem(*tuple, position, at);

  Tensor tensor = *base.as<Tensor>();
  tensor.indices.push_back(position);
  if (tensor.indices.size() < tensor.declaration.getSizes().size())
    return tensor;
  StringRef name = tensor.declaration.getSymName();
  Expr element(b, attn::LoadOp::create(b, tensor.declaration.getLoadedType(), name,
                                       unwrap(tensor.indices), attn::AccessAttr(), false, false,
                                       nullptr));
  return element.type().isInteger(32) ? element.i64() : element;
}

Object Emitter::tupleItem(const Tuple &tuple, const Expr &index, const Token &at) {
  auto size = static_cast<int64_t>(tuple.items->size());
  Expr wrapped = select(index < 0, index + size, index);
  if (std::optional<int64_t> known = wrapped.asConstantInt()) {
    if (*known < 0 || *known >= size)
      throw SourceError(at.at, "the index is outside this tuple of " + std::to_string(size));
    return (*tuple.items)[*known];
  }
  Expr result = boolean(false);
  for (auto [position, item] : llvm::enumerate(*tuple.items)) {
    locate(at);
    result = choose(equal(wrapped, position), asNumber(item, at), result);
  }
  return Expr(b, attn::TupleItemOp::create(b, result, index, size));
}

} // namespace attnc::syntax
