#include "lowering/passes/Passes.h"

namespace attnc {

#define GEN_PASS_DEF_APPLYBLOCKLISTS
#include "lowering/passes/Passes.h.inc"

namespace {

struct ApplyBlockLists : impl::ApplyBlockListsBase<ApplyBlockLists> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto problem = findOp<attn::ProblemOp>(module);
    if (!problem || !problem.getListBlock())
      return;
    ImplicitLocOpBuilder b(problem.getLoc(), problem);
    // The spaces keep these names apart from any that a program can have.
    auto table = attn::TensorOp::create(b, "block table", b.getI8Type(),
                                        b.getStrArrayAttr({"query blocks", "key blocks"}), true);
    auto mask = findOp<attn::MaskOp>(module);
    if (!mask) {
      mask = addFunction<attn::MaskOp>(b, module, 4);
      attn::YieldOp::create(b, Value(Expr(true).materialized(b, b.getI1Type())));
    }

    Block &body = *mask.getBody();
    b.setInsertionPointToStart(&body);
    auto blockIndex = [&](attn::Argument position, attn::Builtin offset, int64_t size) -> Value {
      Expr start(b, attn::BuiltinOp::create(b, offset));
      return emit<attn::FloorDivOp>(Expr(b, body.getArgument(position)).i64() - start.i64(), size);
    };
    ArrayRef<int64_t> size = problem.getListBlockAttr();
    SmallVector<Value> indices = {blockIndex(attn::kQuery, attn::Builtin::QOffset, size[0]),
                                  blockIndex(attn::kKey, attn::Builtin::KvOffset, size[1])};
    Expr listed(b, attn::LoadOp::create(b, b.getI32Type(), table.getSymName(), indices,
                                        attn::AccessAttr(), false, false, nullptr));
    Expr partial = equal(listed, int{kPartialBlock}), full = equal(listed, int{kFullBlock});

    Operation *yield = body.getTerminator();
    b.setInsertionPoint(yield);
    yield->setOperand(0, full | (partial & Expr(b, yield->getOperand(0))));
  }
};

} // namespace
} // namespace attnc
