// Arithmetic and memory accesses on single values.
#include "lowering/ptx/ThreadEmitter.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace attnc {
namespace {

using arith::FastMathFlags;

/// The special function unit's instruction for `op`, or empty.
StringRef approximation(Operation *op) {
  auto flagged = dyn_cast<arith::ArithFastMathInterface>(op);
  if (!flagged || !flagged.getFastMathFlagsAttr())
    return {};
  FastMathFlags flags = flagged.getFastMathFlagsAttr().getValue();
  if (flags != FastMathFlags::afn)
    return isa<arith::DivFOp>(op) && flags == FastMathFlags::arcp ? "rcp.approx.ftz.f32 " : "";
  return llvm::TypeSwitch<Operation *, StringRef>(op)
      .Case([](math::Exp2Op) { return "ex2.approx.ftz.f32 "; })
      .Case([](math::Log2Op) { return "lg2.approx.f32 "; })
      .Case([](math::TanhOp) { return "tanh.approx.f32 "; })
      .Case([](math::SinOp) { return "sin.approx.f32 "; })
      .Case([](math::SqrtOp) { return "sqrt.approx.f32 "; })
      .Case([](arith::DivFOp) { return "div.full.f32 "; })
      .Default(StringRef());
}

/// PTX has no 8-bit registers, and inline assembly no 16-bit floats.
Expr toRegister(const Expr &value) {
  if (value.type().getIntOrFloatBitWidth() > 16)
    return value;
  Type i16 = value.builder().getI16Type();
  return value.isFloat() ? value.bitcast(i16) : value.to(i16);
}

int64_t bitsOf(const Expr &value) { return value.type().getIntOrFloatBitWidth(); }

/// An index as the sum of a value and a small constant.
std::pair<Expr, int32_t> splitConstant(const Expr &index) {
  constexpr int64_t kMostWords = 1 << 16;
  auto sum = Value(index).getDefiningOp<arith::AddIOp>();
  int64_t step = sum ? Expr(index.builder(), sum.getRhs()).asConstantInt().value_or(0) : 0;
  if (step <= 0 || step >= kMostWords)
    return {index, 0};
  return {{index.builder(), sum.getLhs()}, static_cast<int32_t>(step)};
}

/// Up to its number of bits.
std::string atomicInstruction(tile::Combiner combiner) {
  StringRef kind = combiner == tile::Combiner::Add  ? ".u"
                   : combiner == tile::Combiner::Or ? ".b"
                                                    : ".s";
  return ("red.global." + stringifyCombiner(combiner) + kind).str();
}

} // namespace

Value ThreadEmitter::sharedPointer(const Expr &address) {
  return LLVM::IntToPtrOp::create(b, b.getType<LLVM::LLVMPointerType>(3), Value(address));
}

Expr ThreadEmitter::emitLoad(tile::LoadOp load, ArrayRef<Expr> operands) {
  const Expr &address = operands[0], &condition = operands[1], &otherwise = operands[2];
  Expr fallback = toRegister(otherwise);
  // ptxas moves `.nc` loads above the wait for the kernel that may still be writing the inputs.
  bool isConstant = load.getConstant() && !kernel.getAwaitsCaller();
  Ptx ptx(b);
  StringRef instruction = load->getParentOfType<tile::RoleOp>().getGuesses()
                              ? "ld.relaxed.gpu.global.b"
                          : isConstant ? "ld.global.nc.b"
                                       : "ld.global.b";
  ptx.onlyIf(condition) << instruction << bitsOf(otherwise) << " " << Ptx::InOut{fallback, false}
                        << ", [" << address << "];";
  Expr loaded = (isConstant           ? ptx.pure()
                 : load.getConstant() ? ptx.pinned()
                                      : ptx.ordered())
                    .front();
  return otherwise.isFloat() ? loaded.bitcast(otherwise.type()) : loaded.to(otherwise.type());
}

void ThreadEmitter::emitStore(StringRef instruction, const Expr &value, const Expr &address,
                              const Expr &condition) {
  (Ptx(b).onlyIf(condition) << instruction << bitsOf(value) << " [" << address << "], "
                            << toRegister(value) << ";")
      .pinned();
}

Expr ThreadEmitter::emitTicket(const Expr &address) {
  Expr unused = i32(0);
  Exprs ticket =
      (Ptx(b).onlyIf(equal(lane, 0)) << "atom.relaxed.gpu.global.add.u32 "
                                     << Ptx::InOut{unused, false} << ", [" << address << "], 1;")
          .ordered();
  return shuffle("idx", ticket[0], 0);
}

Expr ThreadEmitter::emitScalar(Operation *op, ArrayRef<Expr> v, bool inMap) {
  b.setLoc(op->getLoc());
  if (auto load = dyn_cast<tile::LoadOp>(op))
    return emitLoad(load, v);
  if (isa<tile::ReadOp>(op)) {
    // Kept apart, a constant step becomes the instruction's offset, and ptxas can join loads.
    auto [index, step] = splitConstant(v[1]);
    Value first = sharedPointer(v[0] + index * 4);
    return {b, LLVM::LoadOp::create(b, b.getI32Type(),
                                    LLVM::GEPOp::create(b, first.getType(), b.getI32Type(), first,
                                                        ArrayRef<LLVM::GEPArg>{step}))};
  }
  if (isa<tile::BlockIdOp>(op))
    return emitOp(op).front();
  if (isa<tile::AddToWordOp>(op))
    return {b, LLVM::AtomicRMWOp::create(b, LLVM::AtomicBinOp::add, sharedPointer(v[1] + v[2] * 4),
                                         v[0], LLVM::AtomicOrdering::monotonic)};
  if (isa<tile::SetBitsOp>(op)) {
    LLVM::AtomicRMWOp::create(b, LLVM::AtomicBinOp::_or, sharedPointer(v[1] + v[2] * 4), v[0],
                              LLVM::AtomicOrdering::monotonic);
    return {};
  }
  if (isa<tile::CompareAndSwapOp>(op))
    return (Ptx(b).onlyIf(v[3]) << "atom.relaxed.gpu.global.cas.b64 " << Ptx::InOut{v[1], false}
                                << ", [" << v[0] << "], " << v[1] << ", " << v[2] << ";")
        .ordered()
        .front();
  if (isa<tile::IncrementOp>(op)) {
    Expr none = v[0].like(0);
    return (Ptx(b).onlyIf(v[1]) << "atom.acq_rel.gpu.global.add.u64 " << Ptx::InOut{none, false}
                                << ", [" << v[0] << "], 1;")
        .ordered()
        .front();
  }
  if (isa<tile::StoreOp, tile::AtomicOp>(op)) {
    auto atomic = dyn_cast<tile::AtomicOp>(op);
    emitStore(atomic ? atomicInstruction(atomic.getCombiner()) : "st.global.b", v[0], v[1],
              inMap ? v[2] : v[2] & equal(lane | warpInGroup(), 0));
  }
  if (isa<tile::WriteOp>(op))
    LLVM::StoreOp::create(b, v[0], sharedPointer(v[1] + v[2] * 4));
  if (isa<tile::TileDialect>(op->getDialect()))
    return {};

  if (isa<Float8E4M3FNType, Float8E5M2Type>(op->getResult(0).getType()))
    return v[0];
  if (isa<arith::BitcastOp>(op) &&
      isa<Float8E4M3FNType, Float8E5M2Type>(op->getOperand(0).getType()))
    return roundToFloat8(v[0], op->getOperand(0).getType()).to(b.getI8Type());
  if (StringRef instruction = approximation(op); !instruction.empty()) {
    Ptx ptx(b);
    ptx << instruction << Ptx::Out{b.getF32Type()};
    for (const Expr &operand : instruction.starts_with("rcp") ? v.drop_front() : v)
      ptx << ", " << operand;
    return (ptx << ";").pure().front();
  }
  Operation *copy = b.insert(op->clone());
  copy->setOperands(unwrap(v));
  SmallVector<Value> folded;
  if (failed(b.tryFold(copy, folded)) || folded.empty())
    return {b, copy->getResult(0)};
  copy->erase();
  return {b, folded[0]};
}

} // namespace attnc
