#include "dialect/parser/Floats.h"

namespace attnc::syntax {
namespace {

FloatAttr wideValueOf(Value value) {
  auto constant = value.getDefiningOp<arith::ConstantOp>();
  return constant ? constant->getAttrOfType<FloatAttr>(kWideValue) : FloatAttr();
}

Expr floatConstant(ImplicitLocOpBuilder &b, double narrow, double wide) {
  Expr constant = Expr(narrow).materialized(b, b.getF32Type());
  Value(constant).getDefiningOp()->setAttr(kWideValue, b.getF64FloatAttr(wide));
  return constant;
}

/// The f32 ops behind `root`, each after its operands. Empty if `root` has a width of its own.
SmallVector<Operation *> opsWithoutWidth(Value root) {
  SetVector<Operation *> ordered;
  SmallVector<Value> pending = {root};
  while (!pending.empty()) {
    Operation *op = pending.back().getDefiningOp();
    if (!op || isa<attn::LoadOp, attn::ReadOp, arith::ExtFOp, arith::TruncFOp, scf::ForOp>(op))
      return {};
    size_t before = pending.size();
    for (Value operand : op->getOperands())
      if (operand.getType().isF32() && !ordered.contains(operand.getDefiningOp()))
        pending.push_back(operand);
    if (pending.size() == before)
      ordered.insert(pending.pop_back_val().getDefiningOp());
  }
  return {ordered.begin(), ordered.end()};
}

} // namespace

Expr floatConstant(ImplicitLocOpBuilder &b, double value) { return floatConstant(b, value, value); }

Expr keepingConstantsWide(ArrayRef<Expr> operands, function_ref<Expr(ArrayRef<Expr>)> operation) {
  Expr result = operation(operands);
  auto hasNoWidth = [](const Expr &x) { return x.asConstantInt() || wideValueOf(x); };
  std::optional<double> narrow = result.asConstantFloat();
  if (!narrow || !result.type().isF32() || !llvm::all_of(operands, hasNoWidth))
    return result;
  Expr wide = operation(llvm::map_to_vector<4>(operands, widened));
  return floatConstant(result.builder(), *narrow, wide.asConstantFloat().value_or(*narrow));
}

Expr widened(const Expr &x) {
  SmallVector<Operation *> ops;
  if (x.type().isF32())
    ops = opsWithoutWidth(x);
  if (ops.empty())
    return x.f64();
  ImplicitLocOpBuilder &b = x.builder();
  IRMapping mapping;
  for (Operation *op : ops) {
    Value value = op->getResult(0);
    if (FloatAttr wide = wideValueOf(value))
      mapping.map(value, arith::ConstantOp::create(b, wide));
    else if (isa<arith::ConstantOp>(op))
      mapping.map(value, Value(Expr(b, value).f64()));
    else
      b.clone(*op, mapping)->getResult(0).setType(b.getF64Type());
  }
  return {b, mapping.lookup(Value(x))};
}

Expr narrowed(const Expr &x, FloatType type) {
  ImplicitLocOpBuilder &b = x.builder();
  if (std::optional<double> constant = asFloat(x).asConstantFloat())
    return Expr(*constant).materialized(b, type).f32();
  // Left unfolded, the op marks where the function asked for the rounding.
  Expr wider = type.isF32() ? asFloat(x).f64() : x.f32();
  return Expr(b, arith::TruncFOp::create(b, type, wider)).f32();
}

} // namespace attnc::syntax
