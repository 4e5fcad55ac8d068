#include "dialect/parser/Operators.h"

#include "dialect/attn/Arithmetic.h"
#include "dialect/parser/Floats.h"

#include <map>

namespace attnc::syntax {
namespace {

bool isBool(const Expr &x) { return x.type().isInteger(1); }
Expr asNumber(const Expr &x) { return isBool(x) ? x.i64() : x; }

Expr promotedToFloat(const Expr &x) {
  return x.isFloat() ? x : keepingConstantsWide(x, [](ArrayRef<Expr> v) { return asFloat(v[0]); });
}

std::pair<Expr, Expr> promoted(const Expr &x, const Expr &y) {
  if (x.type() == y.type())
    return {x, y};
  if (x.type().isF64() || y.type().isF64())
    return {widened(x), widened(y)};
  return x.isFloat() || y.isFloat() ? std::pair(promotedToFloat(x), promotedToFloat(y))
                                    : std::pair(x.i64(), y.i64());
}

Expr repeatedProduct(Expr base, uint64_t exponent) {
  Expr result = base.like(1);
  for (; exponent != 0; exponent >>= 1) {
    if (exponent & 1)
      result = result * base;
    if (exponent > 1)
      base = base * base;
  }
  return result;
}

Expr power(const Token &op, const Expr &x, const Expr &y) {
  if (!x.isFloat()) {
    std::optional<int64_t> exponent = y.asConstantInt();
    if (!exponent)
      throw SourceError(op.at, "'**' of integers needs a constant exponent; write the base as a "
                               "float (2.0 ** n), or use 1 << n");
    if (*exponent >= 0)
      return repeatedProduct(x, *exponent);
  }
  Expr base = promotedToFloat(x), exponent = promotedToFloat(y);
  std::optional<double> knownBase = base.asConstantFloat();
  std::optional<double> knownExponent = exponent.asConstantFloat();
  if (knownBase && knownExponent)
    return base.like(std::pow(*knownBase, *knownExponent));
  if (knownExponent == 2)
    return base * base;
  return knownBase == 2 ? emit<math::Exp2Op>(exponent) : emit<math::PowFOp>(base, exponent);
}

/// As in PyTorch, a NaN on either side is the result.
Expr extreme(bool largest, const Expr &first, const Expr &second) {
  auto [x, y] = promoted(first, second);
  if (isBool(x))
    return largest ? x | y : x & y;
  if (x.isFloat())
    return largest ? emit<arith::MaximumFOp>(x, y) : emit<arith::MinimumFOp>(x, y);
  return largest ? max(x, y) : min(x, y);
}

struct Function {
  size_t fewest, most;
  std::function<Expr(ArrayRef<Expr>)> emit;
  bool setsWidth = false;
};

template <typename Target>
Function narrowing() {
  return {1, 1,
          [](ArrayRef<Expr> v) { return narrowed(v[0], Target::get(v[0].type().getContext())); },
          true};
}

/// Constants are folded in fp64 and rounded once, which is what a kernel computes too.
template <typename Op>
Function mathFunction(double (*fold)(double)) {
  return {1, 1, [fold](ArrayRef<Expr> v) {
            Expr x = asFloat(v[0]);
            std::optional<double> constant = x.asConstantFloat();
            return constant ? x.like(fold(*constant)) : emit<Op>(x);
          }};
}

Function extremeFunction(bool largest) {
  return {1, SIZE_MAX, [largest](ArrayRef<Expr> v) {
            Expr result = v[0];
            for (const Expr &x : v.drop_front())
              result = extreme(largest, result, x);
            return result;
          }};
}

/// Gives an integer. `whole` rounds a float.
Function rounding(Expr (*whole)(const Expr &)) {
  return {1, 1, [whole](ArrayRef<Expr> v) {
            return v[0].isFloat() ? emit<attn::ToIntOp>(whole(v[0])) : v[0].i64();
          }};
}

Expr stopGradient(const Expr &x) {
  return x.isFloat() && !x.asConstantFloat() ? emit<attn::StopGradientOp>(x) : x;
}

Expr angleOf(const Expr &first, const Expr &second) {
  auto [y, x] = promoted(promotedToFloat(first), promotedToFloat(second));
  std::optional<double> knownY = y.asConstantFloat(), knownX = x.asConstantFloat();
  return knownY && knownX ? y.like(std::atan2(*knownY, *knownX)) : emit<math::Atan2Op>(y, x);
}

// The activations make no comparison, which would keep the hardware's functions from their operand.

/// At a tie, a maximum's slope is its first operand's. A bare constant would not stay the first.
Expr relu(const Expr &x) {
  if (!x.isFloat() || x.asConstantFloat())
    return extreme(true, asNumber(x), asNumber(x).like(0));
  return extreme(true, emit<attn::StopGradientOp>(x.like(0)), x);
}

Expr softplus(const Expr &x) {
  if (std::optional<double> known = x.asConstantFloat())
    return x.like(std::max(*known, 0.0) + std::log1p(std::exp(-std::abs(*known))));
  // These two differ only in their slopes at 0, whose mean is the right one.
  Expr ramp = 0.5 * relu(x) + 0.5 * extreme(true, x, x.like(0));
  return ramp + emit<math::Log1pOp>(emit<math::ExpOp>(-abs(x)));
}

Expr silu(const Expr &x) { return x * mathFunction<attn::SigmoidOp>(attn::sigmoid).emit(x); }

const std::map<std::string_view, Function> &functions() {
  using Args = ArrayRef<Expr>;
  static const std::map<std::string_view, Function> table = {
      {"abs",
       {1, 1, [](Args v) { return v[0].isFloat() ? abs(v[0]) : emit<math::AbsIOp>(v[0].i64()); }}},
      {"min", extremeFunction(false)},
      {"max", extremeFunction(true)},
      {"clamp", {3, 3, [](Args v) { return extreme(false, extreme(true, v[0], v[1]), v[2]); }}},
      {"bool", {1, 1, [](Args v) { return truthOf(v[0]); }}},
      {"float", {1, 1, [](Args v) { return asFloat(v[0]); }}},
      {"f16", narrowing<Float16Type>()},
      {"bf16", narrowing<BFloat16Type>()},
      {"f32", narrowing<Float32Type>()},
      {"f64", {1, 1, [](Args v) { return widened(v[0]); }}},
      {"int",
       {1, 1, [](Args v) { return v[0].isFloat() ? emit<attn::ToIntOp>(v[0]) : v[0].i64(); }}},
      {"floor", rounding([](const Expr &x) { return emit<math::FloorOp>(x); })},
      {"ceil", rounding([](const Expr &x) { return -emit<math::FloorOp>(-x); })},
      {"round", rounding([](const Expr &x) { return emit<math::RoundEvenOp>(x); })},
      {"rsqrt", {1, 1, [](Args v) { return 1 / mathFunction<math::SqrtOp>(::sqrt).emit(v); }}},
      {"sqrt", mathFunction<math::SqrtOp>(::sqrt)},
      {"exp", mathFunction<math::ExpOp>(::exp)},
      {"exp2", mathFunction<math::Exp2Op>(::exp2)},
      {"expm1", mathFunction<math::ExpM1Op>(::expm1)},
      {"log1p", mathFunction<math::Log1pOp>(::log1p)},
      {"log", mathFunction<math::LogOp>(::log)},
      {"log2", mathFunction<math::Log2Op>(::log2)},
      {"tanh", mathFunction<math::TanhOp>(::tanh)},
      {"sigmoid", mathFunction<attn::SigmoidOp>(attn::sigmoid)},
      {"erf", mathFunction<math::ErfOp>(::erf)},
      {"erfc", mathFunction<math::ErfcOp>(::erfc)},
      {"sin", mathFunction<math::SinOp>(::sin)},
      {"cos", mathFunction<math::CosOp>(::cos)},
      {"asin", mathFunction<math::AsinOp>(::asin)},
      {"acos", mathFunction<math::AcosOp>(::acos)},
      {"atan", mathFunction<math::AtanOp>(::atan)},
      {"atan2", {2, 2, [](Args v) { return angleOf(v[0], v[1]); }}},
      {"relu", {1, 1, [](Args v) { return relu(v[0]); }}},
      {"silu", {1, 1, [](Args v) { return silu(asFloat(v[0])); }}},
      {"softplus", {1, 1, [](Args v) { return softplus(asFloat(v[0])); }}},
      {"logsigmoid", {1, 1, [](Args v) { return -softplus(-asFloat(v[0])); }}},
      {"stop_gradient", {1, 1, [](Args v) { return stopGradient(v[0]); }}},
  };
  return table;
}

Expr binary(const Token &op, const Expr &lhs, const Expr &rhs) {
  using Rule = Expr (*)(const Expr &, const Expr &);
  static const std::map<std::string_view, Rule> onBits = {
      {"&", operator& }, {"|", operator| }, {"^", operator^ } };
  static const std::map<std::string_view, Rule> onNumbers = {
      {"+", operator+ },
       {"-", operator- },
        {"*", operator* },
         {"/",
          [](const Expr &x, const Expr &y) { return promotedToFloat(x) / promotedToFloat(y); }},
         {"//", emit<attn::FloorDivOp>}, {"%", emit<attn::ModOp>}, {"<<", emit<attn::ShlOp>},
         {">>", emit<attn::ShrOp>},
         {"<", operator<},
          {"<=", operator<= },
           {">", operator> }, {">=", operator>= }, {"==", equal}, {"!=", unequal}};

  auto [x, y] = promoted(lhs, rhs);
  bool bitwise = onBits.contains(op.text);
  if (x.isFloat() && (bitwise || op.text == "<<" || op.text == ">>"))
    throw SourceError(op.at, quoted(op.text) + " needs integers or bools, not floats");
  if (bitwise)
    return onBits.at(op.text)(x, y);
  x = asNumber(x);
  y = asNumber(y);
  return op.text == "**" ? power(op, x, y) : onNumbers.at(op.text)(x, y);
}

} // namespace

Expr truthOf(const Expr &x) { return isBool(x) ? x : unequal(x, 0); }

Expr choose(const Expr &condition, const Expr &x, const Expr &y) {
  if (std::optional<int64_t> known = condition.asConstantInt())
    return *known ? x : y;
  auto [taken, otherwise] = promoted(x, y);
  return select(condition, taken, otherwise);
}

Expr applyUnary(const Token &op, const Expr &x) {
  if (op.text == "not")
    return ~truthOf(x);
  if (op.text == "-")
    return keepingConstantsWide(x, [](ArrayRef<Expr> v) { return -asNumber(v[0]); });
  if (op.text == "+")
    return asNumber(x);
  if (x.isFloat())
    throw SourceError(op.at, "'~' needs an integer or a bool, not a float");
  return ~x;
}

Expr applyBinary(const Token &op, const Expr &lhs, const Expr &rhs) {
  return keepingConstantsWide({lhs, rhs}, [&](ArrayRef<Expr> v) { return binary(op, v[0], v[1]); });
}

bool isNumericFunction(std::string_view name) { return functions().contains(name); }

SmallVector<std::string_view> numericFunctions() {
  return llvm::to_vector(llvm::make_first_range(functions()));
}

Expr applyFunction(const Token &name, ArrayRef<Expr> arguments) {
  const Function &function = functions().at(name.text);
  if (arguments.size() < function.fewest || arguments.size() > function.most)
    throw SourceError(name.at, quoted(name.text) + " takes " +
                                   (function.most > function.fewest ? "at least " : "") +
                                   std::to_string(function.fewest) + " argument(s), but got " +
                                   std::to_string(arguments.size()));
  return function.setsWidth ? function.emit(arguments)
                            : keepingConstantsWide(arguments, function.emit);
}

} // namespace attnc::syntax
