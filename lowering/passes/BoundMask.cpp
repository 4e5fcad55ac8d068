#include "dialect/attn/Dependence.h"
#include "lowering/passes/Intervals.h"
#include "lowering/passes/Passes.h"

namespace attnc {

#define GEN_PASS_DEF_BOUNDMASK
#include "lowering/passes/Passes.h.inc"

namespace {

using attn::Dependence;

/// Each takes 16 bytes of the plan for every tile along its axis. Further ones go undecided.
constexpr size_t kMaxSummaries = 8;

/// Turns a float's bits into an integer with the same order, and back.
Expr flipNegative(const Expr &bits) {
  unsigned width = bits.type().getIntOrFloatBitWidth();
  return bits ^ ((bits >> (width - 1)) & llvm::maxIntN(width));
}

Type bitsOf(Type type) { return IntegerType::get(type.getContext(), type.getIntOrFloatBitWidth()); }

Expr toOrderedInteger(const Expr &x) {
  return (x.isFloat() ? flipNegative(x.bitcast(bitsOf(x.type()))) : x).i64();
}

Interval fromOrderedIntegers(const Expr &low, const Expr &high, Type type) {
  if (type.isInteger(1))
    return {low > 0, high > 0};
  if (type.isInteger())
    return {low, high};
  // NaNs sort beyond the infinities, so any in the tile is at one end.
  Expr first = flipNegative(low.to(bitsOf(type))).bitcast(type);
  Expr last = flipNegative(high.to(bitsOf(type))).bitcast(type);
  return {select(isNan(last), last, first), select(isNan(first), first, last)};
}

/// The last values that follow `axis` alone, among those with a load along it behind them.
SmallVector<Value> findSummaries(Block &mask, const Dependence &dependence, unsigned axis) {
  unsigned other = axis ^ (Dependence::OnQuery | Dependence::OnKey);
  DenseSet<Value> loaded;
  SmallVector<Value> found;
  for (Operation &op : mask.without_terminator()) {
    bool followsLoad = attn::readsTensor(&op) || llvm::any_of(attn::inputsOf(&op), [&](Value v) {
                         return loaded.contains(v);
                       });
    for (Value value : op.getResults()) {
      if (!followsLoad || !dependence.any(value, axis) || dependence.any(value, other))
        continue;
      loaded.insert(value);
      if (dependence.meets(value, other) && found.size() < kMaxSummaries)
        found.push_back(value);
    }
  }
  return found;
}

void addSummary(ModuleOp module, Block &mask, attn::Axis axis, ArrayRef<Value> values) {
  ImplicitLocOpBuilder b(mask.getParentOp()->getLoc(), module.getContext());
  auto summary = addFunction<attn::SummaryOp>(b, module, 4);
  summary.setAxis(axis);
  IRMapping mapping;
  mapping.map(mask.getArguments(), summary.getBody()->getArguments());
  for (Operation *op : attn::sliceOf(mask, values))
    b.clone(*op, mapping);
  attn::YieldOp::create(b, llvm::map_to_vector(values, [&](Value value) -> Value {
                          return toOrderedInteger(Expr(b, mapping.lookup(value)));
                        }));
}

struct BoundMask : impl::BoundMaskBase<BoundMask> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto mask = findOp<attn::MaskOp>(module);
    if (!mask)
      return;
    Block &body = *mask.getBody();
    Dependence dependence(body);
    SmallVector<Value> summarised;
    for (attn::Axis axis : {attn::Axis::Q, attn::Axis::Kv}) {
      SmallVector<Value> values = findSummaries(
          body, dependence, axis == attn::Axis::Q ? Dependence::OnQuery : Dependence::OnKey);
      if (!values.empty())
        addSummary(module, body, axis, values);
      summarised.append(values);
    }

    ImplicitLocOpBuilder b(mask.getLoc(), &getContext());
    Block &bounds = *addFunction<attn::MaskBoundsOp>(b, module, attn::kFirstSummary).getBody();
    IntervalEmitter intervals(b, body);
    for (Value value : summarised) {
      Expr low(b, bounds.addArgument(b.getI64Type(), b.getLoc()));
      Expr high(b, bounds.addArgument(b.getI64Type(), b.getLoc()));
      intervals.assume(value, fromOrderedIntegers(low, high, value.getType()));
    }
    Interval visible = intervals.of(body.getTerminator()->getOperand(0));
    attn::YieldOp::create(b, unwrap({visible.low, visible.high}));
  }
};

} // namespace
} // namespace attnc
