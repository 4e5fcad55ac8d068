#include "dialect/attn/Dependence.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace attnc::attn {

Dependence::Dependence(Block &function) {
  for (BlockArgument argument : function.getArguments().take_front(kScore + 1))
    bits[argument] = 1U << argument.getArgNumber();
  for (Operation &op : function) {
    unsigned sources = 0;
    if (isa<LoadOp, FetchOp>(op))
      sources = OnTensor;
    else if (isa<ReadOp>(op))
      sources = OnScalar;
    for (Value operand : op.getOperands())
      sources |= bits.lookup(operand);
    for (Value result : op.getResults())
      bits[result] = sources;
  }
}

DenseSet<Value> findExactValues(Block &function) {
  DenseSet<Value> exact;
  for (Operation &op : llvm::reverse(function)) {
    auto comparison = dyn_cast<arith::CmpFOp>(op);
    // Asking whether a value is NaN, as min and max do, is no reason to compute it exactly.
    bool decides =
        comparison ? comparison.getPredicate() != arith::CmpFPredicate::UNO : isa<ToIntOp>(op);
    bool feedsExact = op.getNumResults() == 1 && exact.contains(op.getResult(0));
    if (decides || feedsExact)
      exact.insert_range(op.getOperands());
  }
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
    needed.insert_range(op.getOperands());
  }
  std::ranges::reverse(slice);
  return slice;
}

} // namespace attnc::attn
