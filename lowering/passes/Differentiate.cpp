// Differentiation: in reverse mode, but through a loop in forward mode, which needs no tape.
#include "dialect/attn/Dependence.h"
#include "lowering/passes/Passes.h"
#include "lowering/passes/Slope.h"

namespace attnc {

#define GEN_PASS_DEF_DIFFERENTIATE
#include "lowering/passes/Passes.h.inc"

namespace {

using Slopes = DenseMap<Value, Slope>;

bool isFloat(Value value) { return isa<FloatType>(value.getType()); }

void add(ImplicitLocOpBuilder &b, Slopes &slopes, Value value, const Slope &term) {
  Slope slope = term.to(value.getType());
  if (auto [entry, isNew] = slopes.try_emplace(value, slope); !isNew)
    entry->second = entry->second.plus(b, value.getType(), slope);
}

/// Whether each step only adds to this result, and adds nothing that a carried float went into.
bool isSum(scf::ForOp loop, OpResult result) {
  DenseSet<Value> carried, sums = {loop.getRegionIterArgs()[result.getResultNumber()]};
  carried.insert_range(llvm::make_filter_range(loop.getRegionIterArgs(), isFloat));
  for (Operation &op : loop.getBody()->without_terminator()) {
    auto count = llvm::count_if(attn::inputsOf(&op), [&](Value v) { return carried.contains(v); });
    auto isTotal = [&](unsigned operand) { return sums.contains(op.getOperand(operand)); };
    for (OpResult value : op.getResults()) {
      if (count == 0 || !isFloat(value))
        continue;
      carried.insert(value);
      bool adds = llvm::TypeSwitch<Operation *, bool>(&op)
                      .Case([&](arith::AddFOp) { return count == 1 && (isTotal(0) || isTotal(1)); })
                      .Case([&](arith::SubFOp) { return count == 1 && isTotal(0); })
                      .Case([&](arith::SelectOp) { return isTotal(1) && isTotal(2); })
                      .Case([&](scf::ForOp inner) {
                        return count == 1 &&
                               sums.contains(inner.getInitArgs()[value.getResultNumber()]) &&
                               isSum(inner, value);
                      })
                      .Default(false);
      if (adds)
        sums.insert(value);
    }
  }
  return sums.contains(loop.getYieldedValues()[result.getResultNumber()]);
}

/// Copies ops, and finds the slopes of their results by one value.
class ForwardMode {
public:
  ForwardMode(ImplicitLocOpBuilder &b, Value source) : b(b), slopes{{source, Slope()}} {}

  const Slope &slopeOf(Value value) const { return slopes.at(value); }

  void copy(Operation *op) {
    auto moves = [&](Value value) { return slopes.contains(value); };
    if (isa<scf::ForOp>(op) && llvm::any_of(attn::inputsOf(op), moves)) {
      copyLoop(cast<scf::ForOp>(op));
      return;
    }
    Operation *twin = b.clone(*op, mapping);
    for (OpOperand &operand : op->getOpOperands())
      if (moves(operand.get()) && isFloat(op->getResult(0)))
        if (std::optional<Slope> slope =
                applyChainRule(b, twin, operand.getOperandNumber(), slopeOf(operand.get())))
          add(b, slopes, op->getResult(0), *slope);
  }

private:
  ImplicitLocOpBuilder &b;
  IRMapping mapping;
  Slopes slopes;

  /// The values' copies, and then each float's slope as a number and a condition.
  SmallVector<Value> withSlopes(ValueRange values) {
    SmallVector<Value> all =
        llvm::map_to_vector(values, [&](Value v) { return mapping.lookupOrDefault(v); });
    for (Value value : llvm::make_filter_range(values, isFloat)) {
      Slope slope = slopes.lookup_or(value, Slope{0});
      Expr taken = slope.taken.isNull() ? Expr(slopes.contains(value)) : slope.taken;
      all.append({slope.number(b, value.getType()), taken.materialized(b, b.getI1Type())});
    }
    return all;
  }

  /// The reverse of `withSlopes`.
  void assume(ValueRange values, ValueRange all) {
    mapping.map(values, all);
    size_t next = values.size();
    for (Value value : llvm::make_filter_range(values, isFloat)) {
      slopes[value] = {1, {b, all[next]}, {b, all[next + 1]}};
      next += 2;
    }
  }

  void copyLoop(scf::ForOp loop) {
    auto twin = scf::ForOp::create(
        b, mapping.lookupOrDefault(loop.getLowerBound()),
        mapping.lookupOrDefault(loop.getUpperBound()), mapping.lookupOrDefault(loop.getStep()),
        withSlopes(loop.getInitArgs()), [](OpBuilder &, Location, Value, ValueRange) {});
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToEnd(twin.getBody());
    mapping.map(loop.getInductionVar(), twin.getInductionVar());
    assume(loop.getRegionIterArgs(), twin.getRegionIterArgs());
    for (Operation *op : attn::sliceOf(*loop.getBody(), loop.getYieldedValues()))
      copy(op);
    scf::YieldOp::create(b, withSlopes(loop.getYieldedValues()));
    assume(loop.getResults(), twin.getResults());
  }
};

class ReverseMode {
public:
  ReverseMode(Block &function, const DenseSet<Attribute> &learned)
      : function(function), yield(function.getTerminator()), b(yield->getLoc(), yield),
        learned(learned) {}

  void run() {
    SmallVector<Operation *> ops(llvm::make_pointer_range(function.without_terminator()));
    DenseSet<Value> moves;
    bool isScore = function.getNumArguments() > attn::kScore;
    if (isScore)
      moves.insert(function.getArgument(attn::kScore));
    Slopes slopes = seeds();
    pullBack(ops, moves, slopes, {});
    if (isScore)
      append(slopes.lookup_or(function.getArgument(attn::kScore), Slope{0}));
    for (const Term &term : terms) {
      term.read->setAttr("slope", b.getI64IntegerAttr(nextResult));
      append(term.slope, term.read->getResult(0), term.steps);
    }
  }

private:
  /// A learned read's part of the gradient.
  struct Term {
    Operation *read;
    Slope slope;
    SmallVector<Value> steps;
  };

  Block &function;
  Operation *yield;
  ImplicitLocOpBuilder b;
  const DenseSet<Attribute> &learned;
  std::vector<Term> terms;
  int64_t stepCount = 0;
  unsigned nextResult = attn::kSlope;

  /// The slopes by the function's own results.
  Slopes seeds() {
    SmallVector<Value, 2> results = attn::primalResultsOf(function);
    auto score = dyn_cast<attn::ScoreOp>(function.getParentOp());
    if (!score || score.getWeighing() == attn::Weighing::Softmax)
      return {{results.front(), Slope()}};
    Slopes slopes;
    Value ofFirst = function.addArgument(b.getF32Type(), b.getLoc()),
          ofLast = function.addArgument(b.getF32Type(), b.getLoc());
    if (results.size() > 1)
      add(b, slopes, results.front(), {1, {b, ofFirst}});
    add(b, slopes, results.back(), {1, {b, ofLast}});
    return slopes;
  }

  void append(const Slope &slope, Value read = {}, ValueRange steps = {}) {
    Value number = slope.to(b.getF32Type()).number(b, b.getF32Type());
    for (Value step : steps)
      number = attn::AtStepOp::create(b, number, read, step);
    yield->insertOperands(nextResult++, number);
  }

  bool readsLearned(Operation *op) const {
    return op
        ->walk([&](Operation *inner) {
          return learned.contains(attn::parameterOf(inner)) ? WalkResult::interrupt()
                                                            : WalkResult::advance();
        })
        .wasInterrupted();
  }

  /// From the slopes by later values, finds those by `moves` and by the learned reads of `ops`.
  void pullBack(ArrayRef<Operation *> ops, DenseSet<Value> moves, Slopes &slopes,
                ValueRange steps) {
    for (Operation *op : ops)
      if (readsLearned(op) ||
          llvm::any_of(attn::inputsOf(op), [&](Value x) { return moves.contains(x); }))
        moves.insert_range(llvm::make_filter_range(op->getResults(), isFloat));

    for (Operation *op : llvm::reverse(ops)) {
      if (llvm::none_of(op->getResults(), [&](Value x) { return slopes.contains(x); }))
        continue;
      if (auto loop = dyn_cast<scf::ForOp>(op)) {
        pullBackLoop(loop, moves, slopes);
        if (readsLearned(loop))
          pullBackStep(loop, slopes, steps);
        continue;
      }
      for (OpOperand &operand : op->getOpOperands())
        if (moves.contains(operand.get()))
          if (std::optional<Slope> slope =
                  applyChainRule(b, op, operand.getOperandNumber(), slopes.at(op->getResult(0))))
            add(b, slopes, operand.get(), *slope);
    }
    for (Operation *op : ops)
      if (learned.contains(attn::parameterOf(op)) && slopes.contains(op->getResult(0)))
        terms.push_back({op, slopes.at(op->getResult(0)), steps});
  }

  /// To what the loop takes from outside.
  void pullBackLoop(scf::ForOp loop, const DenseSet<Value> &moves, Slopes &slopes) {
    SmallVector<Value> inputs = attn::inputsOf(loop);
    ArrayRef<Value> captured = ArrayRef(inputs).drop_front(loop->getNumOperands());
    for (Value input : SetVector<Value>(inputs.begin(), inputs.end())) {
      if (!moves.contains(input))
        continue;
      std::optional<ForwardMode> forward;
      for (auto [result, first] : llvm::zip(loop->getResults(), loop.getInitArgs())) {
        if (!slopes.contains(result))
          continue;
        Slope outer = slopes.at(result);
        if (!llvm::is_contained(captured, input) && isSum(loop, result)) {
          if (first == input)
            add(b, slopes, input, outer);
          continue;
        }
        if (!forward)
          forward.emplace(b, input).copy(loop);
        add(b, slopes, input, outer.times(forward->slopeOf(result)));
      }
    }
  }

  /// To the learned reads inside. The loop is the steps before any one, that step, and those after.
  void pullBackStep(scf::ForOp loop, const Slopes &slopes, ValueRange outerSteps) {
    int64_t count = Expr(b, loop.getUpperBound()).asConstantInt().value_or(0);
    Expr step(b, attn::StepOp::create(b, stepCount++, count));
    auto before = cast<scf::ForOp>(b.clone(*loop));
    before.setUpperBound(step);

    IRMapping mapping;
    mapping.map(loop.getInductionVar(), Value(step));
    mapping.map(loop.getRegionIterArgs(), before.getResults());
    SmallVector<Operation *> ops;
    for (Operation *op : attn::sliceOf(*loop.getBody(), loop.getYieldedValues()))
      ops.push_back(b.clone(*op, mapping));
    SmallVector<Value> nexts = llvm::map_to_vector(
        loop.getYieldedValues(), [&](Value v) { return mapping.lookupOrDefault(v); });

    Value following = step + 1;
    auto after = cast<scf::ForOp>(b.clone(*loop));
    after.setLowerBound(following);
    after.getInitArgsMutable().assign(nexts);
    Slopes inner;
    for (auto [result, last] : llvm::zip(loop.getResults(), after.getResults()))
      if (slopes.contains(result))
        inner[last] = slopes.at(result);
    DenseSet<Value> moves;
    for (Value next : nexts)
      if (isFloat(next) && llvm::is_contained(ops, next.getDefiningOp()))
        moves.insert(next);
    pullBackLoop(after, moves, inner);

    SmallVector<Value> steps(outerSteps);
    steps.push_back(step);
    pullBack(ops, {}, inner, steps);
  }
};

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
        ReverseMode(*function, learned).run();
  }
};

} // namespace
} // namespace attnc
