#include "dialect/attn/Dependence.h"
#include "lowering/passes/DoubleMath.h"
#include "lowering/passes/MathLibrary.h"
#include "lowering/passes/Passes.h"

#include <numbers>

namespace attnc {

#define GEN_PASS_DEF_EXPAND
#include "lowering/passes/Passes.h.inc"

namespace {

struct Division {
  Expr quotient, rest;
};

Division divideIntegers(const Expr &x, const Expr &y) {
  if (int64_t known = y.asConstantInt().value_or(0); known > 0 && llvm::isPowerOf2_64(known))
    return {x >> llvm::Log2_64(known), x & (known - 1)};
  // The hardware's division is undefined for 0, and for -1 under the most negative number.
  Expr trivial = equal(y, 0) | equal(y, -1), divisor = select(trivial, 1, y);
  Expr quotient = emit<arith::DivSIOp>(x, divisor), rest = emit<arith::RemSIOp>(x, divisor);
  Expr roundedUp = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0));
  return {select(trivial, select(equal(y, 0), 0, -x), quotient - roundedUp.i64()),
          rest + select(roundedUp, y, 0)};
}

/// The remainder is exact while the quotient is below 2^104, and NaN beyond.
Division divideFloats(const Expr &dividend, const Expr &divisor) {
  Expr x = dividend.f64(), y = divisor.f64(), estimate = emit<math::FloorOp>(x / y);
  Expr rest = select(equal(estimate, 0), x, fma(-estimate, y, x));
  // An estimate with more digits than a double has leaves many divisors in the rest.
  Expr again = select(abs(estimate) < 0x1p104, fma(-emit<math::FloorOp>(rest / y), y, rest), NAN);
  rest = select(abs(estimate) < 0x1p53, rest, again);
  Expr roundedUp = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0));
  return {select(roundedUp, estimate - 1, estimate).to(dividend.type()),
          select(roundedUp, rest + y, rest).to(dividend.type())};
}

Division divide(const Expr &x, const Expr &y) {
  return x.isFloat() ? divideFloats(x, y) : divideIntegers(x, y);
}

Expr shiftCount(const Expr &count) { return emit<arith::MinUIOp>(count, 63); }

Expr toInteger(const Expr &x) {
  double largestBelow = 0x1p63 - (x.type().isF32() ? 0x1p39 : 0x1p10);
  Expr converted = clamp(x, -0x1p63, largestBelow).i64();
  return select(isNan(x), 0, select(x > largestBelow, INT64_MAX, converted));
}

struct CheckedIndex {
  SmallVector<Value> indices;
  Expr inside;
};

/// A dimension of size 1 has a stride of 0, so there any index will do.
CheckedIndex checkIndex(attn::LoadOp op, ImplicitLocOpBuilder &b) {
  attn::TensorOp tensor = declarationOf(op);
  CheckedIndex result{{}, Expr(true).materialized(b, b.getI1Type())};
  for (auto [dimension, index] : llvm::enumerate(wrap(b, op.getIndices()))) {
    std::optional<int64_t> known = tensor.getConstantSize(dimension);
    Expr size =
        known ? index.like(*known) : Expr(b, attn::SizeOp::create(b, op.getTensor(), dimension));
    Expr wrapped = known == 1 ? index.like(0) : select(index < 0, index + size, index);
    Expr inside = within(wrapped, size);
    result.indices.push_back(wrapped);
    result.inside =
        result.inside & (known || tensor.getInternal() ? inside : inside | equal(size, 1));
  }
  return result;
}

/// For a weight's sigmoid of `s`, perhaps with a bias. `s` gets a constant factor of its own, which
/// a schedule joins to the scale. Null for any other.
Expr expandSigmoidOfScore(attn::SigmoidOp sigmoid, ImplicitLocOpBuilder &b) {
  using arith::FastMathFlags;
  auto score = dyn_cast<attn::ScoreOp>(sigmoid->getParentOp());
  if (!score || score.getWeighing() == attn::Weighing::Softmax || !sigmoid.getApproximate())
    return {};
  Value s = score.getBody()->getArgument(attn::kScore), x = sigmoid->getOperand(0);
  auto scaled = [&](Value term, double sign) -> Value {
    return arith::MulFOp::create(b, term, Expr(b, term).like(sign * -std::numbers::log2e),
                                 term == s ? FastMathFlags::reassoc : FastMathFlags::none);
  };
  Operation *sum = x.getDefiningOp();
  if (x == s)
    x = scaled(s, 1);
  else if (isa_and_present<arith::AddFOp, arith::SubFOp>(sum) &&
           llvm::is_contained(sum->getOperands(), s))
    x = fusableSum({b, scaled(sum->getOperand(0), 1)},
                   {b, scaled(sum->getOperand(1), isa<arith::SubFOp>(sum) ? -1 : 1)});
  else
    return {};
  return MathLibrary(MathLibrary::Approximate).sigmoidOfExponent({b, x});
}

Expr expandArithmetic(Operation *op, ArrayRef<Expr> v, ImplicitLocOpBuilder &b) {
  return llvm::TypeSwitch<Operation *, Expr>(op)
      .Case([&](attn::FloorDivOp) { return divide(v[0], v[1]).quotient; })
      .Case([&](attn::ModOp) { return divide(v[0], v[1]).rest; })
      .Case([&](attn::ShlOp) { return select(within(v[1], 64), v[0] << shiftCount(v[1]), 0); })
      .Case([&](attn::ShrOp) { return v[0] >> shiftCount(v[1]); })
      .Case([&](attn::ToIntOp) { return toInteger(v[0]); })
      .Case([&](attn::StopGradientOp) { return v[0]; })
      .Case([&](attn::SigmoidOp sigmoid) { return expandSigmoidOfScore(sigmoid, b); })
      .Case([&](math::AbsIOp) { return abs(v[0]); })
      .Case([&](attn::LoadOp load) {
        auto [indices, inside] = checkIndex(load, b);
        return Expr(b, attn::FetchOp::create(b, load.getType(), load.getTensor(), inside, indices,
                                             load.getAccessAttr(), load.getSaturates(),
                                             load.getDiagonal(), load.getSlopeAttr()));
      })
      .Default(Expr());
}

template <typename Library>
Expr expandWith(const Library &library, Operation *op, ArrayRef<Expr> v) {
  return llvm::TypeSwitch<Operation *, Expr>(op)
      .Case([&](math::ExpOp) { return library.exp(v[0]); })
      .Case([&](math::Exp2Op) { return library.exp2(v[0]); })
      .Case([&](math::LogOp) { return library.log(v[0]); })
      .Case([&](math::Log2Op) { return library.log2(v[0]); })
      .Case([&](math::PowFOp) { return library.pow(v[0], v[1]); })
      .Case([&](attn::SigmoidOp) { return library.sigmoid(v[0]); })
      .Case([&](math::TanhOp) { return library.tanh(v[0]); })
      .Case([&](math::ErfOp) { return library.erf(v[0]); })
      .Case([&](math::ErfcOp) { return library.erfc(v[0]); })
      .Case([&](math::ExpM1Op) { return library.expm1(v[0]); })
      .Case([&](math::Log1pOp) { return library.log1p(v[0]); })
      .Case([&](math::SinOp) { return library.sin(v[0]); })
      .Case([&](math::CosOp) { return library.cos(v[0]); })
      .Case([&](math::AsinOp) { return library.asin(v[0]); })
      .Case([&](math::AcosOp) { return library.acos(v[0]); })
      .Case([&](math::AtanOp) { return library.atan2(v[0], v[0].like(1)); })
      .Case([&](math::Atan2Op) { return library.atan2(v[0], v[1]); })
      .Default(Expr());
}

Expr expandMath(Operation *op, ArrayRef<Expr> v) {
  if (!v.empty() && v[0].type().isF64())
    return expandWith(DoubleMath(), op, v);
  auto flagged = dyn_cast<arith::ArithFastMathInterface>(op);
  auto sigmoid = dyn_cast<attn::SigmoidOp>(op);
  bool approximate =
      sigmoid ? sigmoid.getApproximate()
              : flagged && flagged.getFastMathFlagsAttr() &&
                    flagged.getFastMathFlagsAttr().getValue() == arith::FastMathFlags::afn;
  return expandWith(MathLibrary(approximate ? MathLibrary::Approximate : MathLibrary::Precise), op,
                    v);
}

/// The hardware's tanh is good to 2^-11, which is lost in the rounding of scores to bf16 only.
DenseSet<Operation *> findHardwareTanh(ModuleOp module) {
  DenseSet<Operation *> found;
  auto problem = findOp<attn::ProblemOp>(module);
  auto score = findOp<attn::ScoreOp>(module);
  if (!problem || !score || !problem.getDtype().isBF16())
    return found;
  attn::Dependence dependence(*score.getBody());
  score.walk([&](math::TanhOp tanh) {
    if (tanh.getFastmath() == arith::FastMathFlags::afn &&
        dependence.any(tanh, attn::Dependence::OnScore))
      found.insert(tanh);
  });
  return found;
}

struct Expand : impl::ExpandBase<Expand> {
  void runOnOperation() override {
    DenseSet<Operation *> kept = findHardwareTanh(getOperation());
    for (Block *function : functionsOf(getOperation())) {
      rewriteEach(*function, [&](Operation *op, ArrayRef<Expr> v, ImplicitLocOpBuilder &b) -> Expr {
        Expr expanded = expandArithmetic(op, v, b);
        return !expanded.isNull() || kept.contains(op) ? expanded : expandMath(op, v);
      });
    }
  }
};

} // namespace
} // namespace attnc
