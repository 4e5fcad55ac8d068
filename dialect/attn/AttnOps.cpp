#include "dialect/attn/AttnOps.h"

#include "dialect/attn/Arithmetic.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Builders.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace attnc::attn;

#include "dialect/attn/AttnDialect.cpp.inc"
#include "dialect/attn/AttnEnums.cpp.inc"

#define GET_OP_CLASSES
#include "dialect/attn/AttnOps.cpp.inc"

void AttnDialect::initialize() {
  addOperations<
#define GET_OP_LIST
#include "dialect/attn/AttnOps.cpp.inc"
      >();
}

Operation *AttnDialect::materializeConstant(OpBuilder &builder, Attribute value, Type type,
                                            Location loc) {
  return arith::ConstantOp::materialize(builder, value, type, loc);
}

//===-- Declarations --------------------------------------------------------------------------===//

LogicalResult TensorOp::verify() {
  if (getSizes().empty() || getSizes().size() > 4)
    return emitOpError("must have rank 1 to 4");
  for (Attribute size : getSizes()) {
    auto constant = dyn_cast<IntegerAttr>(size);
    if (constant ? constant.getInt() < 0 : !isa<StringAttr>(size))
      return emitOpError("sizes must be names or non-negative integers");
  }
  return success();
}

Type TensorOp::getLoadedType() {
  if (getType().isF16() || getType().isBF16())
    return Float32Type::get(getContext());
  return getType().isInteger(8) ? IntegerType::get(getContext(), 32) : getType();
}

std::optional<int64_t> TensorOp::getConstantSize(unsigned dimension) {
  if (auto size = dyn_cast<IntegerAttr>(getSizes()[dimension]))
    return size.getInt();
  return std::nullopt;
}

//===-- Functions -----------------------------------------------------------------------------===//

namespace {

/// `positions` i32 arguments come first, then `extra`.
LogicalResult verifySignature(Operation *op, unsigned positions, ArrayRef<Type> extra,
                              ArrayRef<Type> results) {
  Block &body = op->getRegion(0).front();
  SmallVector<Type> arguments(positions, IntegerType::get(op->getContext(), 32));
  llvm::append_range(arguments, extra);
  if (!llvm::equal(body.getArgumentTypes(), arguments))
    return op->emitOpError("must take (") << ArrayRef(arguments) << ")";
  auto yield = dyn_cast<YieldOp>(body.back());
  if (!yield || !llvm::equal(yield.getOperandTypes(), results))
    return op->emitOpError("must yield (") << results << ")";
  return success();
}

/// The logit, and any slopes.
SmallVector<Type> logitResults(Block *body) {
  return SmallVector<Type>(std::max(body->back().getNumOperands(), 1U),
                           Float32Type::get(body->back().getContext()));
}

ConstantIntRanges positionRange(bool mayBeNegative) {
  return ConstantIntRanges::fromSigned(APInt(32, mayBeNegative ? 1 - kPositionLimit : 0, true),
                                       APInt(32, kPositionLimit - 1));
}

/// Queries aligned to the end of fewer keys have negative positions; nothing else does.
void setArgumentRanges(Region &code, SetIntRangeFn setRange) {
  for (BlockArgument argument : code.getArguments()) {
    unsigned index = argument.getArgNumber();
    if (argument.getType().isInteger(32))
      setRange(argument, positionRange(index == kQuery || index == kLastQuery));
    else if (argument.getType().isInteger(64))
      setRange(argument, ConstantIntRanges::maxRange(64));
  }
}

} // namespace

LogicalResult MaskOp::verifyRegions() {
  return verifySignature(*this, 4, {}, Builder(getContext()).getI1Type());
}

LogicalResult ScoreOp::verifyRegions() {
  Type f32 = Float32Type::get(getContext());
  float factor = getOutputFactor().convertToFloat();
  if (!std::isfinite(factor) || factor <= 0)
    return emitOpError("output_factor must be positive and finite");
  if (getWeighing() != Weighing::Softmax && factor != 1)
    return emitOpError("only a plain softmax has an output_factor");
  if (hasTwoResults(getWeighing()) && getBody()->back().getNumOperands() < 2)
    return emitOpError("must yield two results");
  bool hasCotangents =
      getWeighing() != Weighing::Softmax && getBody()->getNumArguments() > kOfFirstResult;
  return verifySignature(*this, 4, SmallVector<Type>(hasCotangents ? 3 : 1, f32),
                         logitResults(getBody()));
}

LogicalResult SinkOp::verifyRegions() {
  return verifySignature(*this, getBody()->getNumArguments() > kQuery ? 3 : 2, {},
                         logitResults(getBody()));
}

SmallVector<Value, 2> attnc::attn::primalResultsOf(Block &function) {
  ValueRange results = function.back().getOperands();
  auto score = dyn_cast<ScoreOp>(function.getParentOp());
  if (score && hasTwoResults(score.getWeighing()))
    return {results.front(), results.back()};
  return {results.front()};
}

LogicalResult FaultsOp::verifyRegions() {
  Builder builder(getContext());
  return verifySignature(*this, 4, builder.getF32Type(),
                         SmallVector<Type>(3, builder.getI32Type()));
}

LogicalResult SummaryOp::verifyRegions() {
  SmallVector<Type> results(getBody()->back().getNumOperands(), IntegerType::get(getContext(), 64));
  return verifySignature(*this, 4, {}, results);
}

LogicalResult MaskBoundsOp::verifyRegions() {
  Builder builder(getContext());
  SmallVector<Type> summaries;
  for (SummaryOp summary : (*this)->getBlock()->getOps<SummaryOp>())
    summaries.append(size_t{2} * summary.getBody()->back().getNumOperands(), builder.getI64Type());
  return verifySignature(*this, kFirstSummary, summaries,
                         {builder.getI1Type(), builder.getI1Type()});
}

LogicalResult ScoreBoundsOp::verifyRegions() {
  return verifySignature(*this, kFirstSummary, {}, Builder(getContext()).getI1Type());
}

#define ATTNC_ARGUMENT_RANGES(Op)                                                                  \
  void Op::inferResultRanges(ArrayRef<ConstantIntRanges>, SetIntRangeFn setRange) {                \
    setArgumentRanges(getCode(), setRange);                                                        \
  }
ATTNC_ARGUMENT_RANGES(MaskOp)
ATTNC_ARGUMENT_RANGES(ScoreOp)
ATTNC_ARGUMENT_RANGES(SinkOp)
ATTNC_ARGUMENT_RANGES(FaultsOp)
ATTNC_ARGUMENT_RANGES(SummaryOp)
ATTNC_ARGUMENT_RANGES(MaskBoundsOp)
ATTNC_ARGUMENT_RANGES(ScoreBoundsOp)

//===-- Reading parameters --------------------------------------------------------------------===//

std::optional<uint64_t> attnc::attn::slopeOf(Operation *op) {
  return llvm::TypeSwitch<Operation *, std::optional<uint64_t>>(op)
      .Case<LoadOp, FetchOp, ReadOp>([](auto read) { return read.getSlope(); })
      .Default(std::nullopt);
}

FlatSymbolRefAttr attnc::attn::parameterOf(Operation *op) {
  return llvm::TypeSwitch<Operation *, FlatSymbolRefAttr>(op)
      .Case<LoadOp, FetchOp>([](auto load) { return load.getTensorAttr(); })
      .Case([](ReadOp read) { return read.getScalarAttr(); })
      .Default(nullptr);
}

void BuiltinOp::inferResultRanges(ArrayRef<ConstantIntRanges>, SetIntRangeFn setRange) {
  setRange(getResult(), positionRange(getWhich() == Builtin::QOffset));
}

void SizeOp::inferResultRanges(ArrayRef<ConstantIntRanges>, SetIntRangeFn setRange) {
  setRange(getResult(), ConstantIntRanges::fromSigned(APInt(64, 0), APInt::getSignedMaxValue(64)));
}

void StepOp::inferResultRanges(ArrayRef<ConstantIntRanges>, SetIntRangeFn setRange) {
  setRange(getResult(), ConstantIntRanges::fromSigned(APInt(32, 0), APInt(32, getCount() - 1)));
}

void BitsOp::inferResultRanges(ArrayRef<ConstantIntRanges>, SetIntRangeFn setRange) {
  setRange(getResult(),
           ConstantIntRanges::fromSigned(APInt(32, 0), APInt::getLowBitsSet(32, getCount())));
}

LogicalResult ReadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto scalar = symbols.lookupNearestSymbolFrom<ScalarOp>(*this, getScalarAttr());
  if (!scalar)
    return emitOpError("names no scalar");
  if (scalar.getType() != getType())
    return emitOpError("must have the scalar's type, ") << scalar.getType();
  return success();
}

LogicalResult SizeOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto tensor = symbols.lookupNearestSymbolFrom<TensorOp>(*this, getTensorAttr());
  if (!tensor)
    return emitOpError("names no tensor");
  if (getDimension() >= tensor.getSizes().size())
    return emitOpError("names a dimension that the tensor lacks");
  return success();
}

template <typename Op>
static LogicalResult verifyIndexing(Op op, SymbolTableCollection &symbols) {
  auto tensor = symbols.lookupNearestSymbolFrom<TensorOp>(op, op.getTensorAttr());
  if (!tensor)
    return op.emitOpError("names no tensor");
  if (op.getIndices().size() != tensor.getSizes().size())
    return op.emitOpError("needs ") << tensor.getSizes().size() << " indices";
  if (op.getType() != tensor.getLoadedType())
    return op.emitOpError("must give ") << tensor.getLoadedType();
  return success();
}

LogicalResult LoadOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyIndexing(*this, symbols);
}

LogicalResult FetchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyIndexing(*this, symbols);
}

//===-- Arithmetic ----------------------------------------------------------------------------===//

static OpFoldResult foldBinary(ArrayRef<Attribute> operands, int64_t (*onInts)(int64_t, int64_t),
                               double (*onFloats)(double, double) = nullptr) {
  if (llvm::all_of(operands, llvm::IsaAndPresentPred<IntegerAttr>)) {
    auto lhs = cast<IntegerAttr>(operands[0]);
    return IntegerAttr::get(lhs.getType(),
                            onInts(lhs.getInt(), cast<IntegerAttr>(operands[1]).getInt()));
  }
  if (onFloats && llvm::all_of(operands, llvm::IsaAndPresentPred<FloatAttr>)) {
    auto lhs = cast<FloatAttr>(operands[0]);
    return FloatAttr::get(lhs.getType(), onFloats(lhs.getValueAsDouble(),
                                                  cast<FloatAttr>(operands[1]).getValueAsDouble()));
  }
  return {};
}

OpFoldResult FloorDivOp::fold(FoldAdaptor adaptor) {
  return foldBinary(adaptor.getOperands(), floorDiv, floorDiv);
}

OpFoldResult ModOp::fold(FoldAdaptor adaptor) {
  return foldBinary(adaptor.getOperands(), floorMod, floorMod);
}

OpFoldResult ShlOp::fold(FoldAdaptor adaptor) {
  return foldBinary(adaptor.getOperands(), shiftLeft);
}

OpFoldResult ShrOp::fold(FoldAdaptor adaptor) {
  return foldBinary(adaptor.getOperands(), shiftRight);
}

OpFoldResult ToIntOp::fold(FoldAdaptor adaptor) {
  if (auto value = dyn_cast_if_present<FloatAttr>(adaptor.getOperand()))
    return IntegerAttr::get(getType(), toInt(value.getValueAsDouble()));
  return {};
}
