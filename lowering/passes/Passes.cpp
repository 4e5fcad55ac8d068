#include "lowering/passes/Passes.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

namespace attnc {

#define GEN_PASS_DEF_DROPCHECKS
#include "lowering/passes/Passes.h.inc"

namespace {

struct DropChecks : impl::DropChecksBase<DropChecks> {
  void runOnOperation() override {
    getOperation().walk([](attn::TupleItemOp item) {
      item.replaceAllUsesWith(item.getItem());
      item.erase();
    });
  }
};

void addCleanUp(OpPassManager &passes) {
  passes.addPass(createCanonicalizerPass());
  passes.addPass(createCSEPass());
}

} // namespace

void addSimplificationPasses(OpPassManager &passes) {
  passes.addPass(createApplyBlockLists());
  addCleanUp(passes);
}

void addExpansionPasses(OpPassManager &passes) {
  passes.addPass(createDropChecks());
  addCleanUp(passes);
  passes.addPass(createLoopInvariantCodeMotionPass());
  passes.addPass(createCSEPass());
  passes.addPass(createBoundMask());
  passes.addPass(createClassifyLoads());
  passes.addPass(createRelaxFloats());
  passes.addPass(createDifferentiate());
  passes.addPass(createExpand());
  passes.addPass(createNarrowInts());
  addCleanUp(passes);
}

void rewriteEach(Block &block,
                 function_ref<Expr(Operation *, ArrayRef<Expr>, ImplicitLocOpBuilder &)> rewrite) {
  for (Operation &op : llvm::make_early_inc_range(block)) {
    ImplicitLocOpBuilder b(op.getLoc(), &op);
    Expr replacement = rewrite(&op, wrap(b, op.getOperands()), b);
    if (auto loop = dyn_cast<scf::ForOp>(op))
      rewriteEach(*loop.getBody(), rewrite);
    if (replacement.isNull())
      continue;
    op.getResult(0).replaceAllUsesWith(replacement);
    op.erase();
  }
}

SmallVector<Block *> functionsOf(ModuleOp module) {
  SmallVector<Block *> bodies;
  for (Operation &op : module.getOps())
    if (op.getNumRegions() == 1)
      bodies.push_back(&op.getRegion(0).front());
  return bodies;
}

} // namespace attnc
