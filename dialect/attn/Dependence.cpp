#include "dialect/attn/Dependence.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace attnc::attn {

SmallVector<Value> inputsOf(Operation *op) {
  SmallVector<Value> inputs(op->getOperands());
  SetVector<Value> captured;
  // Upstream's getUsedValuesDefinedAbove misses those of a block that is in no region yet.
  for (Region &region : op->getRegions())
    region.walk([&](Operation *user) {
      for (Value value : user->getOperands())
        if (Region *home = value.getParentRegion(); !home || !region.isAncestor(home))
          captured.insert(value);
    });
  llvm::append_range(inputs, captured);
  return inputs;
}

bool readsTensor(Operation *op) {
  return op
      ->walk([](Operation *inner) {
        return isa<LoadOp, FetchOp>(inner) ? WalkResult::interrupt() : WalkResult::advance();
      })
      .wasInterrupted();
}

Dependence::Dependence(Block &function) {
  for (BlockArgument argument : function.getArguments().take_front(kScore + 1))
    bits[argument] = 1U << argument.getArgNumber();
  // Like the score, a cotangent differs from pair to pair.
  for (BlockArgument argument : function.getArguments())
    if (argument.getArgNumber() > kScore && argument.getType().isF32())
      bits[argument] = OnScore;
  visit(function);
}

void Dependence::visit(Block &block) {
  for (Operation &op : block) {
    unsigned sources = 0;
    op.walk([&](Operation *inner) {
      if (isa<LoadOp, FetchOp>(inner))
        sources |= OnTensor;
      else if (isa<ReadOp>(inner))
        sources |= OnScalar;
      else if (isa<StepOp>(inner))
        sources |= OnStep;
    });
    for (Value input : inputsOf(&op))
      sources |= bits.lookup(input);
    for (Value result : op.getResults())
      bits[result] = sources;
    if (auto loop = dyn_cast<scf::ForOp>(op)) {
      for (Value carried : loop.getRegionIterArgs())
        bits[carried] = sources;
      visit(*loop.getBody());
    }
  }
}

bool Dependence::meets(Value value, unsigned sources) const {
  return llvm::any_of(value.getUsers(), [&](Operation *user) {
    Operation *op = value.getParentBlock()->findAncestorOpInBlock(*user);
    return isa<YieldOp>(op) || (op->getNumResults() > 0 && any(op->getResult(0), sources));
  });
}

static void markExact(Block &block, DenseSet<Value> &exact) {
  for (Operation &op : llvm::reverse(block)) {
    if (auto loop = dyn_cast<scf::ForOp>(op)) {
      // What one step needs exactly, the step before it must give exactly.
      size_t known = 0;
      do {
        known = exact.size();
        for (auto [first, carried, next, last] :
             llvm::zip(loop.getInitArgs(), loop.getRegionIterArgs(), loop.getYieldedValues(),
                       loop.getResults()))
          if (exact.contains(carried) || exact.contains(last))
            exact.insert_range(std::array{first, next});
        markExact(*loop.getBody(), exact);
      } while (exact.size() > known);
      continue;
    }
    bool feedsExact = op.getNumResults() == 1 && exact.contains(op.getResult(0));
    if (isa<arith::CmpFOp, ToIntOp>(op) || feedsExact)
      exact.insert_range(op.getOperands());
  }
}

DenseSet<Value> findExactValues(Block &function) {
  DenseSet<Value> exact;
  markExact(function, exact);
  return exact;
}

SmallVector<Operation *> sliceOf(Block &function, ValueRange roots,
                                 function_ref<bool(Value)> known) {
  DenseSet<Value> needed(roots.begin(), roots.end());
  SmallVector<Operation *> slice;
  for (Operation &op : llvm::reverse(function)) {
    if (llvm::none_of(op.getResults(), [&](Value v) { return needed.contains(v) && !known(v); }))
      continue;
    slice.push_back(&op);
    needed.insert_range(inputsOf(&op));
  }
  std::ranges::reverse(slice);
  return slice;
}

SmallVector<Operation *> sliceOfTerm(Operation *read) {
  Block &function = *read->getBlock();
  SmallVector<Value> roots(read->getOperands());
  roots.push_back(function.getTerminator()->getOperand(slopeOf(read).value_or(0)));
  return sliceOf(function, roots);
}

} // namespace attnc::attn
