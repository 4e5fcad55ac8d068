#include "dialect/attn/Dependence.h"
#include "lowering/passes/Passes.h"

namespace attnc {

#define GEN_PASS_DEF_RELAXFLOATS
#include "lowering/passes/Passes.h.inc"

namespace {

using arith::FastMathFlags;
using attn::Dependence;

constexpr unsigned kAcrossRow = Dependence::OnKey | Dependence::OnScore;

/// The i32 position that `value` is the extension of, or null.
Value positionIn(Value value) {
  auto extension = value.getDefiningOp<arith::ExtSIOp>();
  return extension && isa<BlockArgument>(extension.getIn()) ? extension.getIn() : Value();
}

/// float(kv - q), float(q - kv) and float(abs(either)).
Expr asDistance(Value integer, Block &score, ImplicitLocOpBuilder &b) {
  auto magnitude = integer.getDefiningOp<math::AbsIOp>();
  auto difference = (magnitude ? magnitude.getOperand() : integer).getDefiningOp<arith::SubIOp>();
  if (!difference)
    return {};
  Value q = score.getArgument(attn::kQuery), kv = score.getArgument(attn::kKey);
  std::pair operands(positionIn(difference.getLhs()), positionIn(difference.getRhs()));
  if (operands != std::pair(kv, q) && operands != std::pair(q, kv))
    return {};
  Expr distance(b, attn::DistanceOp::create(b, kv, q));
  return magnitude ? abs(distance) : operands.first == kv ? distance : -distance;
}

/// The other operand and the constant, if `op` is a relaxed product with one of moderate size.
std::optional<std::pair<Value, float>> splitFactor(Operation *op) {
  auto product = dyn_cast_if_present<arith::MulFOp>(op);
  if (!product || product.getFastmath() == FastMathFlags::none)
    return std::nullopt;
  APFloat factor(0.0F);
  if (!matchPattern(product.getRhs(), m_ConstantFloat(&factor)))
    return std::nullopt;
  float value = factor.convertToFloat();
  return value > 0x1p-20F && value < 0x1p20F
             ? std::optional(std::pair(Value(product.getLhs()), value))
             : std::nullopt;
}

void foldFactors(attn::ScoreOp score) {
  Block &body = *score.getBody();
  Value s = body.getArgument(attn::kScore);
  if (s.hasOneUse()) {
    Operation *user = *s.user_begin();
    if (auto split = splitFactor(user)) {
      score.setInputFactor(APFloat(score.getInputFactor().convertToFloat() * split->second));
      user->getResult(0).replaceAllUsesWith(s);
      user->erase();
    }
  }
  if (score.getWeighing() != attn::Weighing::Softmax)
    return;
  Operation *yield = body.getTerminator();
  if (auto split = splitFactor(yield->getOperand(0).getDefiningOp())) {
    score.setOutputFactor(APFloat(score.getOutputFactor().convertToFloat() * split->second));
    yield->setOperand(0, split->first);
  }
}

/// That shortens their slopes.
void reassociateSquares(Block &body) {
  for (arith::MulFOp product : body.getOps<arith::MulFOp>())
    if (product.getLhs() == product.getRhs() && product.getFastmath() != FastMathFlags::none)
      product.setFastmath(FastMathFlags::contract | FastMathFlags::reassoc);
}

struct RelaxFloats : impl::RelaxFloatsBase<RelaxFloats> {
  void runOnOperation() override {
    auto score = findOp<attn::ScoreOp>(getOperation());
    if (!score)
      return;
    Block &body = *score.getBody();
    Dependence dependence(body);
    DenseSet<Value> exact = attn::findExactValues(body);
    // Decided beforehand, since the analyses know nothing of replacements.
    DenseSet<Operation *> relaxed, sharedDivisor;
    body.walk([&](Operation *op) {
      if (op->getNumResults() != 1 || !op->getResult(0).getType().isF32() ||
          exact.contains(op->getResult(0)) || !dependence.any(op->getResult(0), kAcrossRow))
        return;
      relaxed.insert(op);
      if (isa<arith::DivFOp>(op) && !dependence.any(op->getOperand(1), kAcrossRow))
        sharedDivisor.insert(op);
    });

    rewriteEach(body, [&](Operation *op, ArrayRef<Expr> v, ImplicitLocOpBuilder &b) -> Expr {
      if (!relaxed.erase(op))
        return {};
      if (sharedDivisor.erase(op))
        return fusableProduct(v[0], 1 / v[1]);
      if (isa<arith::SIToFPOp>(op))
        return asDistance(v[0], body, b);
      if (auto sigmoid = dyn_cast<attn::SigmoidOp>(op))
        sigmoid.setApproximate(true);
      auto flagged = dyn_cast<arith::ArithFastMathInterface>(op);
      bool fuses = isa<arith::AddFOp, arith::SubFOp, arith::MulFOp>(op);
      if (flagged && (fuses || isa<arith::DivFOp>(op) || isa<math::MathDialect>(op->getDialect())))
        op->setAttr(flagged.getFastMathAttrName(),
                    arith::FastMathFlagsAttr::get(b.getContext(), fuses ? FastMathFlags::contract
                                                                        : FastMathFlags::afn));
      return {};
    });
    foldFactors(score);
    if (score.getWeighing() != attn::Weighing::Softmax)
      reassociateSquares(body);
  }
};

} // namespace
} // namespace attnc
