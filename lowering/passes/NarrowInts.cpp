#include "lowering/passes/Passes.h"

namespace attnc {

#define GEN_PASS_DEF_NARROWINTS
#include "lowering/passes/Passes.h.inc"

namespace {

/// One walk from the top finds every range. What a loop carries may be anything.
class Narrower {
public:
  void run(Block &function) {
    if (auto source = dyn_cast<InferIntRangeInterface>(function.getParentOp()))
      infer(source, {});
    rewriteEach(function, [&](Operation *op, ArrayRef<Expr> v, ImplicitLocOpBuilder &b) -> Expr {
      if (auto loop = dyn_cast<scf::ForOp>(op)) {
        APInt first = rangeOf(loop.getLowerBound()).smin(),
              end = rangeOf(loop.getUpperBound()).smax();
        if (first.slt(end))
          ranges.insert_or_assign(loop.getInductionVar(),
                                  ConstantIntRanges::fromSigned(first, end - 1));
        return {};
      }
      if (op->getNumResults() != 1)
        return {};
      Value result = op->getResult(0);
      if (!result.getType().isInteger())
        return isa<arith::SIToFPOp>(op) && fits(v[0]) ? v[0].i32().to(result.getType()) : Expr();
      inferResult(op);
      ConstantIntRanges range = rangeOf(result);
      Expr replacement = isa<arith::ConstantOp>(op) ? Expr() : simplified(op, v, b);
      if (!replacement.isNull()) {
        ranges.erase(result);
        ranges.try_emplace(replacement, range);
      }
      return replacement;
    });
  }

private:
  DenseMap<Value, ConstantIntRanges> ranges;

  ConstantIntRanges rangeOf(Value value) const {
    auto known = ranges.find(value);
    return known != ranges.end() ? known->second
                                 : ConstantIntRanges::maxRange(
                                       ConstantIntRanges::getStorageBitwidth(value.getType()));
  }

  bool fits(Value value) const {
    ConstantIntRanges range = rangeOf(value);
    return range.smin().isSignedIntN(32) && range.smax().isSignedIntN(32);
  }

  void infer(InferIntRangeInterface op, ArrayRef<ConstantIntRanges> operands) {
    op.inferResultRanges(operands, [&](Value value, const ConstantIntRanges &range) {
      ranges.insert_or_assign(value, range);
    });
  }

  void inferResult(Operation *op) {
    auto source = dyn_cast<InferIntRangeInterface>(op);
    if (!source || !llvm::all_of(op->getOperandTypes(), [](Type t) { return t.isInteger(); }))
      return;
    // Upstream gives up on a divisor that may be negative. Neither result outgrows the dividend.
    if (isa<arith::DivSIOp, arith::RemSIOp>(op) && fits(op->getOperand(0)) &&
        rangeOf(op->getOperand(1)).smin().isNonPositive()) {
      ConstantIntRanges dividend = rangeOf(op->getOperand(0));
      APInt size = llvm::APIntOps::smax(dividend.smax(), -dividend.smin());
      ranges.insert_or_assign(op->getResult(0), ConstantIntRanges::fromSigned(-size, size));
      return;
    }
    infer(source, llvm::map_to_vector(op->getOperands(), [&](Value v) { return rangeOf(v); }));
  }

  Expr simplified(Operation *op, ArrayRef<Expr> v, ImplicitLocOpBuilder &b) const {
    Value result = op->getResult(0);
    if (std::optional<APInt> constant = rangeOf(result).getConstantValue())
      return Expr(constant->getSExtValue()).materialized(b, result.getType());

    // These give the same on operands that were sign-extended as on the narrow ones.
    bool commutes = isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::AndIOp, arith::OrIOp,
                        arith::XOrIOp, arith::MinSIOp, arith::MaxSIOp, arith::DivSIOp,
                        arith::RemSIOp, arith::CmpIOp, arith::SelectOp>(op) ||
                    (isa<arith::ShLIOp, arith::ShRSIOp>(op) && rangeOf(v[1]).umax().ult(32));
    if (!commutes || !v.back().type().isInteger(64) || !fits(result) ||
        !llvm::all_of(v, [&](Value operand) { return fits(operand); }))
      return {};
    IRMapping narrow;
    for (const Expr &operand : v)
      if (operand.type().isInteger(64))
        narrow.map(Value(operand), Value(operand.i32()));
    Value narrowed = b.clone(*op, narrow)->getResult(0);
    if (result.getType().isInteger(64))
      narrowed.setType(b.getI32Type());
    return Expr(b, narrowed).to(result.getType());
  }
};

struct NarrowInts : impl::NarrowIntsBase<NarrowInts> {
  void runOnOperation() override {
    for (Block *function : functionsOf(getOperation()))
      Narrower().run(*function);
  }
};

} // namespace
} // namespace attnc
