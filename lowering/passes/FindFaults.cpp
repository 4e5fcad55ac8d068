#include "lowering/passes/FindFaults.h"

#include "dialect/attn/Dependence.h"
#include "lowering/passes/Passes.h"

namespace attnc {

#define GEN_PASS_DEF_FINDFAULTS
#define GEN_PASS_DEF_ISOLATEFAULTS
#include "lowering/passes/Passes.h.inc"

namespace {

/// Copies functions, and gives each value a cause: an i32 that is 0 where the value is defined.
/// Here a null cause is one that is always 0.
class CauseEmitter {
public:
  explicit CauseEmitter(ImplicitLocOpBuilder &b) : b(b) {}

  SmallVector<FaultSite> sites;
  llvm::SetVector<Attribute> messages;

  /// The function's first result for these arguments, and the cause of any of its results.
  std::pair<Expr, Expr> copy(Block &function, ValueRange arguments) {
    values.map(function.getArguments(), arguments.take_front(function.getNumArguments()));
    SmallVector<Value, 2> results = attn::primalResultsOf(function);
    for (Operation *op : attn::sliceOf(function, results))
      copy(op);
    return {valueOf(results.front()),
            either(causes.lookup(results.front()), causes.lookup(results.back()))};
  }

  Expr orZero(const Expr &cause) { return cause.isNull() ? zero() : cause; }

private:
  ImplicitLocOpBuilder &b;
  IRMapping values;
  DenseMap<Value, Expr> causes;

  Expr zero() { return Expr(0).materialized(b, b.getI32Type()); }
  Expr valueOf(Value value) { return {b, values.lookup(value)}; }
  static bool areSame(const Expr &x, const Expr &y) { return Value(x) == Value(y); }
  static Expr either(const Expr &x, const Expr &y) {
    return x.isNull() || areSame(x, y) ? y : y.isNull() ? x : max(x, y);
  }

  Expr check(Operation *op, const Expr &index, const Expr &size, const Expr &isChecked,
             const Twine &what) {
    std::string where;
    if (auto at = op->getLoc()->findInstanceOf<FileLineColLoc>())
      where = (at.getFilename().strref() + ":" + Twine(at.getLine()) + ":" + Twine(at.getColumn()) +
               ": ")
                  .str();
    Attribute message = b.getStringAttr(where + "an index is outside " + what);
    messages.insert(message);
    auto cause = static_cast<int32_t>(llvm::find(messages, message) - messages.begin() + 1);
    Expr isOutside = isChecked & ((index < -size) | (index >= size));
    sites.push_back({index, size, isOutside, cause});
    return select(isOutside, cause, zero());
  }

  /// The runtime holds these sizes to the call's.
  static bool isSafe(attn::LoadOp load, unsigned dimension) {
    auto name = dyn_cast<StringAttr>(declarationOf(load).getSizes()[dimension]);
    auto widened = load.getIndices()[dimension].getDefiningOp<arith::ExtSIOp>();
    auto argument = widened ? dyn_cast<BlockArgument>(widened.getIn()) : nullptr;
    if (!name || !argument || isa<scf::ForOp>(argument.getOwner()->getParentOp()))
      return false;
    return (name == "batch" && argument.getArgNumber() == attn::kBatch) ||
           (name == "heads" && argument.getArgNumber() == attn::kHead);
  }

  Expr checkLoad(attn::LoadOp load) {
    attn::TensorOp tensor = declarationOf(load);
    Expr cause;
    for (auto [dimension, original] : llvm::enumerate(load.getIndices())) {
      Expr index = valueOf(original);
      std::optional<int64_t> known = tensor.getConstantSize(dimension), at = index.asConstantInt();
      if (tensor.getInternal() || isSafe(load, dimension) || known == 1 ||
          (known && at && -*known <= *at && *at < *known))
        continue;
      Expr size = known ? index.like(*known)
                        : Expr(b, attn::SizeOp::create(b, load.getTensor(), dimension));
      cause =
          either(cause, check(load, index, size, unequal(size, 1),
                              "dimension " + Twine(dimension) + " of '" + load.getTensor() + "'"));
    }
    return cause;
  }

  /// An untaken branch does not count.
  Expr causeOfSelect(arith::SelectOp op) {
    Expr ofCondition = causes.lookup(op.getCondition());
    auto ofBranch = [&](Value branch) {
      Expr cause = causes.lookup(branch);
      return areSame(cause, ofCondition) ? Expr() : cause;
    };
    Expr x = ofBranch(op.getTrueValue()), y = ofBranch(op.getFalseValue());
    if (areSame(x, y))
      return either(ofCondition, x);
    return either(ofCondition, select(valueOf(op.getCondition()), orZero(x), orZero(y)));
  }

  /// Nor does an operand of `and` beside one that is false, or of `or` beside one that is true.
  Expr causeOfLogic(Operation *op) {
    auto counted = [&](Value own, Value other) -> Expr {
      Expr cause = causes.lookup(own), ofOther = causes.lookup(other);
      if (cause.isNull())
        return {};
      Expr decides = isa<arith::OrIOp>(op) ? valueOf(other) : ~valueOf(other);
      return select(ofOther.isNull() ? decides : decides & equal(ofOther, 0), 0, cause);
    };
    Value x = op->getOperand(0), y = op->getOperand(1);
    return either(counted(x, y), counted(y, x));
  }

  /// The same loop, carrying a cause beside each value.
  void copyLoop(scf::ForOp loop) {
    auto withCauses = [&](ValueRange originals) {
      SmallVector<Value> both;
      for (Value original : originals)
        both.append({valueOf(original), orZero(causes.lookup(original))});
      return both;
    };
    auto assume = [&](ValueRange originals, ValueRange both) {
      for (auto [index, original] : llvm::enumerate(originals)) {
        values.map(original, both[2 * index]);
        causes[original] = {b, both[2 * index + 1]};
      }
    };
    auto copied = scf::ForOp::create(
        b, valueOf(loop.getLowerBound()), valueOf(loop.getUpperBound()), valueOf(loop.getStep()),
        withCauses(loop.getInitArgs()), [](OpBuilder &, Location, Value, ValueRange) {});
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToEnd(copied.getBody());
    values.map(loop.getInductionVar(), copied.getInductionVar());
    assume(loop.getRegionIterArgs(), copied.getRegionIterArgs());
    for (Operation &op : loop.getBody()->without_terminator())
      copy(&op);
    scf::YieldOp::create(b, withCauses(loop.getYieldedValues()));
    assume(loop.getResults(), copied.getResults());
  }

  void copy(Operation *op) {
    b.setLoc(op->getLoc());
    if (auto loop = dyn_cast<scf::ForOp>(op)) {
      copyLoop(loop);
      return;
    }
    Value result = op->getResult(0);
    b.clone(*op, values);
    Expr cause;
    if (auto choice = dyn_cast<arith::SelectOp>(op)) {
      cause = causeOfSelect(choice);
    } else if (isa<arith::AndIOp, arith::OrIOp>(op) && result.getType().isInteger(1)) {
      cause = causeOfLogic(op);
    } else {
      for (Value operand : op->getOperands())
        cause = either(cause, causes.lookup(operand));
    }
    if (auto load = dyn_cast<attn::LoadOp>(op))
      cause = either(cause, checkLoad(load));
    if (auto item = dyn_cast<attn::TupleItemOp>(op)) {
      Expr index = valueOf(item.getIndex());
      cause = either(cause, check(op, index, index.like(item.getSize()), true, "a tuple"));
    }
    causes[result] = cause;
  }
};

/// Makes the function's own result NaN where it is not defined.
void poison(Block &function) {
  Operation *yield = function.getTerminator();
  ImplicitLocOpBuilder b(yield->getLoc(), yield);
  Expr cause = CauseEmitter(b).copy(function, function.getArguments()).second;
  yield->setOperand(0, select(unequal(cause, 0), std::nan(""), Expr(b, yield->getOperand(0))));
}

struct FindFaults : impl::FindFaultsBase<FindFaults> {
  void runOnOperation() override { findFaults(getOperation()); }
};

struct IsolateFaults : impl::IsolateFaultsBase<IsolateFaults> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    for (Operation &op : llvm::make_early_inc_range(module.getOps()))
      if (isa<attn::MaskOp, attn::ScoreOp, attn::SinkOp>(op))
        op.erase();
    auto faults = findOp<attn::FaultsOp>(module);
    if (!faults)
      return;
    Block &body = *faults.getBody();
    attn::Dependence dependence(body);
    ImplicitLocOpBuilder b(faults.getLoc(), &getContext());
    IRMapping mapping;
    mapping.map(body.getArguments(),
                addFunction<attn::MaskOp>(b, module, 4).getBody()->getArguments());
    SmallVector<Value> causes(body.getTerminator()->getOperands());
    llvm::erase_if(causes, [&](Value x) { return dependence.any(x, attn::Dependence::OnScore); });
    for (Operation *op : attn::sliceOf(body, causes))
      b.clone(*op, mapping);
    Expr fails = Expr(false).materialized(b, b.getI1Type());
    for (Value cause : causes)
      fails = fails | (Expr(b, mapping.lookup(cause)) > 0);
    attn::YieldOp::create(b, Value(fails));
  }
};

} // namespace

SmallVector<FaultSite> findFaults(ModuleOp module) {
  ImplicitLocOpBuilder b(module.getLoc(), module.getContext());
  b.setInsertionPointToEnd(module.getBody());
  auto faults = attn::FaultsOp::create(b, b.getArrayAttr({}));
  Block &body = faults.getCode().emplaceBlock();
  for (unsigned index = 0; index <= attn::kScore; ++index)
    body.addArgument(index == attn::kScore ? Type(b.getF32Type()) : b.getI32Type(), b.getLoc());
  b.setInsertionPointToEnd(&body);

  CauseEmitter emitter(b);
  auto copy = [&](auto function) {
    return function ? emitter.copy(*function.getBody(), body.getArguments())
                    : std::pair<Expr, Expr>();
  };
  auto score = findOp<attn::ScoreOp>(module);
  auto sink = findOp<attn::SinkOp>(module);
  auto [isVisible, ofMask] = copy(findOp<attn::MaskOp>(module));
  Expr ofScore = copy(score).second, ofSink = copy(sink).second;
  if (emitter.sites.empty()) {
    faults.erase();
    return {};
  }
  if (!ofScore.isNull() && !isVisible.isNull())
    ofScore = select(isVisible, ofScore, 0);
  attn::YieldOp::create(
      b, unwrap({emitter.orZero(ofMask), emitter.orZero(ofScore), emitter.orZero(ofSink)}));
  faults.setMessagesAttr(b.getArrayAttr(emitter.messages.getArrayRef()));

  if (!ofScore.isNull() && attn::Dependence(body).any(ofScore, attn::Dependence::OnScore))
    poison(*score.getBody());
  if (!ofSink.isNull())
    poison(*sink.getBody());
  return emitter.sites;
}

} // namespace attnc
