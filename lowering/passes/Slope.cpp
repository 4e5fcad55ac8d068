#include "lowering/passes/Slope.h"

#include <numbers>

namespace attnc {
namespace {

using arith::FastMathFlags;

class ChainRule {
public:
  ChainRule(ImplicitLocOpBuilder &b, Operation *op)
      : b(b), op(op), v(wrap(b, op->getOperands())), y(b, op->getResult(0)) {
    if (auto flagged = dyn_cast<arith::ArithFastMathInterface>(op))
      isRelaxed = flagged.getFastMathFlagsAttr() &&
                  flagged.getFastMathFlagsAttr().getValue() != FastMathFlags::none;
  }

  std::optional<Slope> apply(const Slope &outer, unsigned index) const {
    using namespace std::numbers;
    const Expr &x = v[0];
    bool isFirst = index == 0;
    return llvm::TypeSwitch<Operation *, std::optional<Slope>>(op)
        .Case<arith::AddFOp, arith::ExtFOp, arith::TruncFOp>([&](auto) { return outer; })
        .Case([&](arith::SubFOp) { return outer.times(isFirst ? 1 : -1); })
        .Case([&](arith::NegFOp) { return outer.times(-1); })
        .Case([&](arith::MulFOp product) { return ofProduct(product, outer, index); })
        .Case([&](arith::DivFOp) {
          return isFirst ? over(outer, v[1]) : over(outer.times(y), v[1]).times(-1);
        })
        .Case([&](arith::SelectOp) { return outer.onlyIf(index == 1 ? x : ~x); })
        .Case([&](arith::MaximumFOp) {
          if (outer.vanishesWith == Value(y) && isZero(v[1 - index]))
            return outer;
          return outer.onlyIf(isFirst ? ~(x < v[1]) : x < v[1]);
        })
        .Case([&](arith::MinimumFOp) { return outer.onlyIf(isFirst ? ~(x > v[1]) : x > v[1]); })
        .Case([&](math::AbsFOp) {
          return outer.times(emit<math::CopySignOp>(1, x)).onlyIf(unequal(x, 0));
        })
        .Case([&](math::SqrtOp) { return over(outer, y).times(0.5); })
        .Case([&](math::ExpOp) { return outer.times(y); })
        .Case([&](math::Exp2Op) { return outer.times(y).times(ln2); })
        .Case([&](math::ExpM1Op) { return outer.times(function<math::ExpOp>(x)); })
        .Case([&](math::Log1pOp) { return over(outer, 1 + x); })
        .Case([&](math::LogOp) { return over(outer, x); })
        .Case([&](math::Log2Op) { return over(outer, x).times(log2e); })
        .Case([&](math::TanhOp) { return outer.times(fma(-y, y, 1)); })
        .Case([&](attn::SigmoidOp) { return outer.times(fma(-y, y, y)); })
        .Case<math::ErfOp, math::ErfcOp>([&](auto) {
          return outer.times(function<math::ExpOp>(-x * x))
              .times((isa<math::ErfOp>(op) ? 2 : -2) * inv_sqrtpi);
        })
        .Case([&](math::SinOp) { return outer.times(function<math::CosOp>(x)); })
        .Case([&](math::CosOp) { return outer.times(function<math::SinOp>(x)).times(-1); })
        .Case<math::AsinOp, math::AcosOp>([&](auto) {
          return over(outer, function<math::SqrtOp>((1 - x) * (1 + x)))
              .times(isa<math::AsinOp>(op) ? 1 : -1);
        })
        .Case([&](math::AtanOp) { return over(outer, fma(x, x, 1)); })
        .Case([&](math::Atan2Op) {
          Expr square = fma(x, x, v[1] * v[1]);
          return over(outer.times(v[1 - index]), square)
              .times(isFirst ? 1 : -1)
              .onlyIf(unequal(square, 0));
        })
        .Case([&](math::PowFOp) {
          if (isFirst)
            return outer.times(v[1])
                .times(function<math::PowFOp>(x, v[1] - 1))
                .onlyIf(unequal(v[1], 0));
          return outer.times(y).times(function<math::LogOp>(x)).onlyIf(unequal(x, 0));
        })
        .Case([&](attn::ModOp) {
          return isFirst ? outer : outer.times(emit<attn::FloorDivOp>(x, v[1])).times(-1);
        })
        .Case<attn::FloorDivOp, math::FloorOp, math::RoundEvenOp, attn::StopGradientOp>(
            [](auto) { return std::nullopt; })
        .DefaultUnreachable("every op from floats to a float has a rule");
  }

private:
  ImplicitLocOpBuilder &b;
  Operation *op;
  Exprs v;
  Expr y;
  bool isRelaxed = false;

  template <typename Op>
  Expr function(const auto &...operands) const {
    return {b, Op::create(b, operands..., isRelaxed ? FastMathFlags::afn : FastMathFlags::none)};
  }

  static bool isZero(Value value) {
    auto stopped = value.getDefiningOp<attn::StopGradientOp>();
    return matchPattern(stopped ? stopped->getOperand(0) : value, m_AnyZeroFloat());
  }

  /// A square that may be reassociated has one term for both of its operands.
  std::optional<Slope> ofProduct(arith::MulFOp product, const Slope &outer, unsigned index) const {
    Slope slope = outer.times(v[1 - index]);
    if (product.getLhs() != product.getRhs() ||
        !bitEnumContainsAll(product.getFastmath(), FastMathFlags::reassoc))
      return slope;
    slope = slope.times(2);
    slope.vanishesWith = product.getLhs();
    return index == 0 ? std::optional(slope) : std::nullopt;
  }

  Slope over(const Slope &slope, const Expr &x) const {
    if (std::optional<double> constant = x.asConstantFloat())
      return slope.times(1 / *constant);
    return {slope.factor,
            function<arith::DivFOp>(slope.value.isNull() ? x.like(1) : slope.value, x),
            slope.taken};
  }
};

} // namespace

Slope Slope::times(const Expr &x) const {
  if (std::optional<double> constant = x.asConstantFloat())
    return times(*constant);
  return {factor, value.isNull() ? x : value * x, taken};
}

Slope Slope::times(const Slope &other) const {
  Slope product =
      other.value.isNull() ? times(other.factor) : times(other.value).times(other.factor);
  return other.taken.isNull() ? product : product.onlyIf(other.taken);
}

Slope Slope::onlyIf(const Expr &condition) const {
  return {factor, value, taken.isNull() ? condition : taken & condition};
}

Slope Slope::plus(ImplicitLocOpBuilder &b, Type type, const Slope &other) const {
  return {1, number(b, type) + other.number(b, type),
          taken.isNull() || other.taken.isNull() ? Expr() : taken | other.taken};
}

Slope Slope::to(Type type) const {
  if (value.isNull() || value.type().isF64() == type.isF64())
    return *this;
  // In f64, the value alone may lie outside the range of an f32.
  return {1, type.isF64() ? value.f64() * factor : (value * factor).f32(), taken};
}

Expr Slope::number(ImplicitLocOpBuilder &b, Type type) const {
  Expr product = Expr(factor).materialized(b, type.isF64() ? type : b.getF32Type());
  product = value.isNull() ? product : value * product;
  return taken.isNull() ? product : select(taken, product, 0);
}

std::optional<Slope> applyChainRule(ImplicitLocOpBuilder &b, Operation *op, unsigned operand,
                                    const Slope &outer) {
  return ChainRule(b, op).apply(outer, operand);
}

} // namespace attnc
