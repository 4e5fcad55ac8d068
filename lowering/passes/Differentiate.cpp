// Reverse-mode differentiation of straight-line code.
#include "lowering/passes/Passes.h"

#include <numbers>

namespace attnc {

#define GEN_PASS_DEF_DIFFERENTIATE
#include "lowering/passes/Passes.h.inc"

namespace {

using arith::FastMathFlags;

/// factor * value where `taken` holds, else 0. Null stands for 1 and for true.
///
/// A branch is left out by the condition, not multiplied by 0, since its own slope may be NaN.
/// Constants are kept apart so that they cancel, as in `30 * tanh(s / 30)`.
struct Slope {
  double factor = 1;
  Expr value, taken;

  Slope times(double constant) const { return {factor * constant, value, taken}; }
  Slope times(const Expr &x) const {
    if (std::optional<double> constant = x.asConstantFloat())
      return times(*constant);
    return {factor, value.isNull() ? x : value * x, taken};
  }
  Slope onlyIf(const Expr &condition) const {
    return {factor, value, taken.isNull() ? condition : taken & condition};
  }

  Expr number(ImplicitLocOpBuilder &b) const {
    Expr product = Expr(factor).materialized(b, b.getF32Type());
    product = value.isNull() ? product : value * product;
    return taken.isNull() ? product : select(taken, product, 0);
  }
  Slope plus(ImplicitLocOpBuilder &b, const Slope &other) const {
    return {1, number(b) + other.number(b),
            taken.isNull() || other.taken.isNull() ? Expr() : taken | other.taken};
  }
};

/// The rules of one op. What they add is approximate only if the op is.
class ChainRule {
public:
  ChainRule(ImplicitLocOpBuilder &b, Operation *op)
      : b(b), op(op), v(wrap(b, op->getOperands())), y(b, op->getResult(0)) {
    if (auto flagged = dyn_cast<arith::ArithFastMathInterface>(op))
      isRelaxed = flagged.getFastMathFlagsAttr() &&
                  flagged.getFastMathFlagsAttr().getValue() != FastMathFlags::none;
  }

  /// The slope by operand `index`, given that by the result. None for a step function.
  std::optional<Slope> apply(const Slope &outer, unsigned index) const {
    using namespace std::numbers;
    const Expr &x = v[0];
    bool isFirst = index == 0;
    return llvm::TypeSwitch<Operation *, std::optional<Slope>>(op)
        .Case([&](arith::AddFOp) { return outer; })
        .Case([&](arith::SubFOp) { return outer.times(isFirst ? 1 : -1); })
        .Case([&](arith::NegFOp) { return outer.times(-1); })
        .Case([&](arith::MulFOp) { return outer.times(v[1 - index]); })
        .Case([&](arith::DivFOp) {
          return isFirst ? over(outer, v[1]) : over(outer.times(y), v[1]).times(-1);
        })
        .Case([&](arith::SelectOp) { return outer.onlyIf(index == 1 ? x : ~x); })
        .Case<arith::MaximumFOp, arith::MaxNumFOp>(
            [&](auto) { return outer.onlyIf(isFirst ? ~(x < v[1]) : x < v[1]); })
        .Case<arith::MinimumFOp, arith::MinNumFOp>(
            [&](auto) { return outer.onlyIf(isFirst ? ~(x > v[1]) : x > v[1]); })
        .Case([&](math::AbsFOp) {
          return outer.times(emit<math::CopySignOp>(1, x)).onlyIf(unequal(x, 0));
        })
        .Case([&](math::SqrtOp) { return over(outer, y).times(0.5); })
        .Case([&](math::ExpOp) { return outer.times(y); })
        .Case([&](math::Exp2Op) { return outer.times(y).times(ln2); })
        .Case([&](math::LogOp) { return over(outer, x); })
        .Case([&](math::Log2Op) { return over(outer, x).times(log2e); })
        .Case([&](math::TanhOp) { return outer.times(fma(-y, y, 1)); })
        .Case([&](attn::SigmoidOp) { return outer.times(fma(-y, y, y)); })
        .Case([&](math::ErfOp) {
          return outer.times(function<math::ExpOp>(-x * x)).times(2 * inv_sqrtpi);
        })
        .Case([&](math::SinOp) { return outer.times(function<math::CosOp>(x)); })
        .Case([&](math::CosOp) { return outer.times(function<math::SinOp>(x)).times(-1); })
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
        .Case<attn::FloorDivOp, math::FloorOp>([](auto) { return std::nullopt; })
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

  Slope over(const Slope &slope, const Expr &x) const {
    if (std::optional<double> constant = x.asConstantFloat())
      return slope.times(1 / *constant);
    return {slope.factor,
            function<arith::DivFOp>(slope.value.isNull() ? x.like(1) : slope.value, x),
            slope.taken};
  }
};

void differentiate(Block &function, const DenseSet<Attribute> &learned) {
  Operation *yield = function.getTerminator();
  SmallVector<Value> sources;
  if (function.getNumArguments() > attn::kScore)
    sources.push_back(function.getArgument(attn::kScore));
  SmallVector<Operation *> ops(llvm::make_pointer_range(function.without_terminator()));
  DenseSet<Value> moves(sources.begin(), sources.end());
  for (Operation *op : ops) {
    if (op->getNumResults() != 1 || !op->getResult(0).getType().isF32())
      continue;
    if (learned.contains(attn::parameterOf(op)))
      moves.insert(sources.emplace_back(op->getResult(0)));
    else if (llvm::any_of(op->getOperands(), [&](Value x) { return moves.contains(x); }))
      moves.insert(op->getResult(0));
  }

  ImplicitLocOpBuilder b(yield->getLoc(), yield);
  DenseMap<Value, Slope> slopes = {{yield->getOperand(attn::kLogit), Slope()}};
  for (Operation *op : llvm::reverse(ops)) {
    if (op->getNumResults() != 1 || !slopes.contains(op->getResult(0)))
      continue;
    for (OpOperand &operand : op->getOpOperands()) {
      if (!moves.contains(operand.get()))
        continue;
      std::optional<Slope> slope =
          ChainRule(b, op).apply(slopes.at(op->getResult(0)), operand.getOperandNumber());
      if (!slope)
        continue;
      if (auto [entry, isNew] = slopes.try_emplace(operand.get(), *slope); !isNew)
        entry->second = entry->second.plus(b, *slope);
    }
  }

  for (Value source : sources) {
    Operation *read = source.getDefiningOp();
    if (read && !slopes.contains(source))
      continue;
    if (read)
      read->setAttr("slope", b.getI64IntegerAttr(yield->getNumOperands()));
    yield->insertOperands(yield->getNumOperands(),
                          Value(slopes.lookup_or(source, Slope{0}).number(b)));
  }
}

struct Differentiate : impl::DifferentiateBase<Differentiate> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto problem = findOp<attn::ProblemOp>(module);
    if (!problem || !problem.getBackward())
      return;
    DenseSet<Attribute> learned;
    for (Operation &op : module.getOps())
      if (op.hasAttr("learned"))
        learned.insert(FlatSymbolRefAttr::get(&op));
    for (Block *function : functionsOf(module))
      if (isa<attn::ScoreOp, attn::SinkOp>(function->getParentOp()))
        differentiate(*function, learned);
  }
};

} // namespace
} // namespace attnc
