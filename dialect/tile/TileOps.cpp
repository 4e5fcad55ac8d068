#include "dialect/tile/TileOps.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace attnc::tile;

#define GET_OP_CLASSES
#include "dialect/tile/TileOps.cpp.inc"

/// Zero outside a role.
static int64_t groupWarps(Operation *op) {
  auto role = op->getParentOfType<RoleOp>();
  return role ? static_cast<int64_t>(role.getWarps()) : 0;
}

//===-- Structure -----------------------------------------------------------------------------===//

static int64_t bytesOf(AllocOp alloc) {
  if (auto buffer = dyn_cast<BufferType>(alloc.getType()))
    return buffer.getStages() * buffer.getStageBytes();
  auto words = dyn_cast<WordsType>(alloc.getType());
  int64_t size = words ? 4 * words.getCount() : 8 * cast<BarriersType>(alloc.getType()).getCount();
  return llvm::divideCeilSigned(size, 16) * 16;
}

SharedLayout::SharedLayout(KernelOp kernel) {
  // Buffers go first: they need 1,024-byte alignment, and their sizes keep it. The rest goes by
  // size and title, so that its addresses do not depend on which part of a schedule asks first.
  SmallVector<AllocOp> allocs(kernel.getOps<AllocOp>());
  auto rank = [](AllocOp x) {
    return isa<BufferType>(x.getType()) ? std::pair(INT64_MIN, StringRef())
                                        : std::pair(-bytesOf(x), x.getTitle());
  };
  llvm::sort(allocs, [&](AllocOp x, AllocOp y) {
    return rank(x) != rank(y) ? rank(x) < rank(y) : x->isBeforeInBlock(y);
  });
  for (AllocOp alloc : allocs) {
    spans[alloc] = {bytes, bytesOf(alloc)};
    bytes += bytesOf(alloc);
  }
}

Instructions attnc::tile::neededInstructions(Operation *op) {
  auto onlyIf = [](bool condition, Instructions set) {
    return condition ? set : Instructions::None;
  };
  return llvm::TypeSwitch<Operation *, Instructions>(op)
      .Case([&](KernelOp op) { return onlyIf(op.getClusterSize() > 1, Instructions::Clusters); })
      .Case([&](RoleOp op) {
        return onlyIf(op.getRegisters().has_value(), Instructions::Setmaxnreg);
      })
      .Case<ArriveOp, AwaitOp, CopyOp, CopyRunsOp, PrefetchOp, FenceProxyOp, StageSumsOp,
            SendSumsOp>([](auto) { return Instructions::Tma; })
      .Case([&](GatherRowsOp op) { return onlyIf(op.getBarriers() != nullptr, Instructions::Tma); })
      .Case<MatmulOp, WaitOp, AwaitMmaOp>([](auto) { return Instructions::Wgmma; })
      .Case([&](MmaOp op) {
        return onlyIf(isa<Float8E4M3FNType>(op.getRhs().getType().getElement()),
                      Instructions::E4m3);
      })
      .Default(Instructions::None);
}

int64_t KernelOp::getThreads() {
  int64_t warps = 0;
  for (RoleOp role : getOps<RoleOp>())
    warps += static_cast<int64_t>(role.getGroups() * role.getWarps());
  bool movesRegisters = llvm::any_of(getOps<RoleOp>(), [](RoleOp r) { return r.getRegisters(); });
  if (movesRegisters)
    warps = llvm::divideCeilSigned(warps, kWarpgroupWarps) * kWarpgroupWarps;
  return warps * kWarpThreads;
}

LogicalResult KernelOp::verifyRegions() {
  for (Type type : getBody()->getArgumentTypes())
    if (!type.isInteger(32) && !type.isInteger(64) && !isa<TensorMapType>(type))
      return emitOpError("arguments must be i32, i64 or tensor maps");
  for (Operation &op : *getBody())
    if (!isa<AllocOp, RoleOp>(op) && !op.hasTrait<OpTrait::ConstantLike>())
      return op.emitOpError("must be inside a role");
  auto checkInstructions = [&](Operation *op) -> WalkResult {
    if (Instructions needed = neededInstructions(op); !mayUse(needed))
      return op->emitOpError("needs instructions that the kernel does not list: ")
             << stringifyInstructions(bitEnumClear(needed, getInstructions()));
    return WalkResult::advance();
  };
  if (walk(checkInstructions).wasInterrupted())
    return failure();
  // Larger clusters are not portable among GPUs.
  if (getClusterSize() < 1 || getClusterSize() > 8)
    return emitOpError("must have clusters of 1 to 8 blocks");
  if (getThreads() == 0 || getThreads() > 1024)
    return emitOpError("must have 1 to 32 warps");

  uint64_t first = 0;
  std::optional<uint64_t> registers;
  for (RoleOp role : getOps<RoleOp>()) {
    if (first % kWarpgroupWarps != 0 && (role.getRegisters() != registers || role.getWarps() > 1))
      return role.emitOpError("shares a warpgroup, so it needs groups of one warp and the same "
                              "registers as the role before it");
    first += role.getGroups() * role.getWarps();
    registers = role.getRegisters();
  }
  return success();
}

LogicalResult RoleOp::verifyRegions() {
  if (getBody()->getNumArguments() != 1 || !getBody()->getArgument(0).getType().isInteger(32))
    return emitOpError("must take the group's index as an i32");
  uint64_t registers = getRegisters().value_or(24);
  if (registers < 24 || registers > 256 || registers % 8 != 0)
    return emitOpError("registers must be a multiple of 8 from 24 to 256");

  auto warps = static_cast<int64_t>(getWarps());
  WalkResult result = getCode().walk([&](Operation *op) -> WalkResult {
    if (getGuesses() && op->getNumRegions() == 0 && !isa<PrefetchOp>(op) &&
        hasEffect<MemoryEffects::Write>(op))
      return op->emitOpError("has an effect, so it cannot be in a role that guesses");
    for (Type type : op->getResultTypes()) {
      auto tile = dyn_cast<RegType>(type);
      if (tile && tile.getLayout().getWarps() != warps)
        return op->emitOpError("gives a tile that is laid out for ")
               << tile.getLayout().getWarps() << " warps, in a group of " << warps;
    }
    return WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

//===-- Tiles in memory -----------------------------------------------------------------------===//

LogicalResult CopyOp::verify() {
  return groupWarps(*this) == 1 ? success() : emitOpError("must be issued by a group of one warp");
}

LogicalResult TakeTicketOp::verify() {
  return groupWarps(*this) == 1 ? success() : emitOpError("must be issued by a group of one warp");
}

static bool isRowOfLanes(RegType tile, int64_t columns, unsigned bits) {
  return isa<LanesLayoutAttr>(tile.getLayout()) && tile.getRows() == 1 &&
         tile.getColumns() == columns && tile.getElement().isInteger(bits);
}

LogicalResult CopyRunsOp::verify() {
  if (groupWarps(*this) != 1 || !isRowOfLanes(getRows().getType(), kWarpThreads, 32) ||
      getBatches().getType() != getRows().getType())
    return emitOpError("must be issued by a group of one warp, from i32 coordinates in each lane");
  return success();
}

LogicalResult GatherRowsOp::verify() {
  GatherLayout layout(getBuffer().getType().getRows(), std::max<int64_t>(groupWarps(*this), 1));
  if (!isRowOfLanes(getAddresses().getType(), layout.entries, 64))
    return emitOpError("needs one row of ") << layout.entries << " i64 addresses across lanes";
  if (getFormat() && getBuffer().getType().getElementBytes() != 2)
    return emitOpError("can widen only to 16 bits");
  if (getScales() && (!getFormat() || getScales().getType() != getAddresses().getType().with(
                                                                   Float32Type::get(getContext()))))
    return emitOpError("can scale only what it widens, by an f32 for each address");
  if (getScaledColumns() && (!getFormat() || getScales()))
    return emitOpError("must widen rows that hold their scales, and by no others");
  return success();
}

LogicalResult WidenOp::verify() {
  BufferType from = getBytes().getType(), to = getBuffer().getType();
  if (!isa<FloatType>(from.getElement()) || from.getElementBytes() != 1 ||
      to.getElementBytes() != 2 || from.getRows() != to.getRows() ||
      from.getColumns() != to.getColumns())
    return emitOpError("must widen 8-bit floats to a stage of the same shape and 16 bits");
  return success();
}

/// Whether an operand with so many rows can take several stages of a buffer.
static bool spansStages(BufferType buffer, int64_t rows) {
  return buffer.getElementBytes() == 2 && buffer.getRows() % kWarpRows == 0 &&
         rows % buffer.getRows() == 0 && rows <= buffer.getStages() * buffer.getRows();
}

static LogicalResult verifyOperand(Operation *op, RegType tile, BufferType buffer) {
  bool storesFloats = isa<StoreOperandOp>(op) && buffer.getElement().isF32();
  bool hasStageForEachWarp = isa<LoadOperandOp>(op) && buffer.getRows() == kWarpRows &&
                             tile.getRows() == tile.getLayout().getWarps() * kWarpRows;
  if (!tile.isMma() || (tile.getRows() != buffer.getRows() && !hasStageForEachWarp) ||
      tile.getColumns() != buffer.getColumns() || tile.getElement() != buffer.getElement() ||
      tile.getColumns() % 16 != 0 || (buffer.getElementBytes() != 2 && !storesFloats))
    return op->emitOpError(
        "must move a whole stage of 16-bit floats as an mma tile with a multiple of 16 columns");
  return success();
}

LogicalResult LoadOperandOp::verify() {
  BufferType buffer = getBuffer().getType();
  if (!getTransposed())
    return verifyOperand(*this, getType(), buffer);
  RegType tile = getType();
  if (!tile.isMma() || tile.getRows() != groupWarps(*this) * kWarpRows ||
      tile.getRows() != buffer.getColumns() || tile.getColumns() != buffer.getRows() ||
      tile.getElement() != buffer.getElement() || tile.getColumns() % 16 != 0 ||
      buffer.getElementBytes() == 1)
    return emitOpError("must transpose a whole stage of floats that has 16 columns for each warp");
  return success();
}

LogicalResult StoreOperandOp::verify() {
  return verifyOperand(*this, getTile().getType(), getBuffer().getType());
}

static LogicalResult verifyRows(Operation *op, RegType tile, RegType addresses, RegType valid) {
  Builder builder(op);
  RegType column = tile.with(tile.getRows(), 1);
  if (!tile.isMma() || tile.getColumns() % 8 != 0 ||
      addresses != column.with(builder.getI64Type()) || valid != column.with(builder.getI1Type()))
    return op->emitOpError("needs an mma tile, and an i64 address and an i1 for each row");
  return success();
}

LogicalResult LoadRowsOp::verify() {
  Type element = getType().getElement();
  if (!isa<Float16Type, BFloat16Type, Float32Type>(element))
    return emitOpError("must give floats of 16 or 32 bits");
  return verifyRows(*this, getType(), getAddresses().getType(), getValid().getType());
}

int64_t StoreRowsOp::getStagingBytesPerWarp() {
  auto role = (*this)->getParentOfType<RoleOp>();
  auto warps = static_cast<int64_t>(role ? role.getGroups() * role.getWarps() : 1);
  return 4 * getStaging().getType().getCount() / warps;
}

LogicalResult StoreRowsOp::verify() {
  if (!isa<Float16Type, BFloat16Type, Float32Type>(getTile().getType().getElement()))
    return emitOpError("must store floats of 16 or 32 bits");
  if (getAdds() && !getTile().getType().getElement().isF32())
    return emitOpError("can only add f32");
  if (getStagingBytesPerWarp() != 256 && getStagingBytesPerWarp() != 512)
    return emitOpError("needs 256 or 512 bytes of staging for each warp of the role");
  if (getColumns() % 8 != 0 || std::cmp_greater(getColumns(), getTile().getType().getColumns()))
    return emitOpError("must store a multiple of 8 of the tile's columns");
  return verifyRows(*this, getTile().getType(), getAddresses().getType(), getValid().getType());
}

static LogicalResult verifySums(Operation *op, RegType tile) {
  if (!tile.isMma() || !tile.getElement().isF32() || tile.getRows() == 1 ||
      tile.getColumns() % 8 != 0)
    return op->emitOpError("needs a whole mma tile of f32");
  return success();
}

LogicalResult StoreSumsOp::verify() { return verifySums(*this, getTile().getType()); }

LogicalResult StageSumsOp::verify() {
  RegType tile = getTile().getType();
  if (auto role = (*this)->getParentOfType<RoleOp>())
    if (tile.getRows() != kSumsBlock || tile.getColumns() > kSumsBlock ||
        std::cmp_not_equal(getStaging().getType().getCount(),
                           role.getGroups() * kSumsBlock * tile.getColumns()))
      return emitOpError("takes one block of 64 rows, and needs that much staging for each group");
  return verifySums(*this, tile);
}

int64_t SendSumsOp::getBlockBytes() {
  return 4 * static_cast<int64_t>(getStaging().getType().getCount() /
                                  (*this)->getParentOfType<RoleOp>().getGroups());
}

LogicalResult LoadSumsOp::verify() { return verifySums(*this, getType()); }

void LoadOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  if (!getConstant())
    effects.emplace_back(MemoryEffects::Read::get());
}

//===-- MMAs ----------------------------------------------------------------------------------===//

int64_t MatmulOp::getDepth() {
  BufferType rhs = getRhs().getType();
  if (getTransposeRhs())
    return rhs.getColumns();
  // Stages of one panel follow each other as the rows of one stage do.
  auto lhs = dyn_cast<RegType>(getLhs().getType());
  bool spans = lhs && rhs.getPanels() == 1 && spansStages(rhs, lhs.getColumns());
  return spans ? lhs.getColumns() : rhs.getRows();
}

static LogicalResult verifyAccumulator(Operation *op, Type lhs, BufferType rhs, RegType result,
                                       bool isRowByRow) {
  bool ofIntegers = rhs.getElement().isInteger();
  if (rhs.getElementBytes() == 1 && (!isRowByRow || (ofIntegers && isa<RegType>(lhs))))
    return op->emitOpError("must sum along the rows of 8-bit operands, and take i8 from stages");
  if (!result.isMma() ||
      !(ofIntegers ? result.getElement().isInteger(32) : result.getElement().isF32()))
    return op->emitOpError("accumulates in an mma tile of f32, or of i32 for i8");
  return success();
}

LogicalResult MatmulOp::verify() {
  BufferType rhs = getRhs().getType();
  RegType result = getType().getTile();
  if (isa<BufferType>(getLhs().getType()) != static_cast<bool>(getLhsStage()))
    return emitOpError("needs a stage for a left operand in shared memory, and only then");
  if ((getLhsPanel() && !getLhsStage()) || (getRhsPanel() && getTransposeRhs()))
    return emitOpError("can take a panel only of a stage whose rows are summed over");
  auto matches = [&](auto lhs) {
    if (!lhs)
      return false;
    std::pair shape = getLhsPanel() ? std::pair(rhs.getPanelColumns(), lhs.getRows())
                                    : std::pair(lhs.getRows(), lhs.getColumns());
    return shape == std::pair(result.getRows(), getDepth()) && lhs.getElement() == rhs.getElement();
  };
  int64_t columns = getTransposeRhs() ? rhs.getRows()
                    : getRhsPanel()   ? rhs.getPanelColumns()
                                      : rhs.getColumns();
  if (getTransposeRhs() && rhs.getPanels() == 1 && spansStages(rhs, result.getColumns()))
    columns = result.getColumns();
  if (!(matches(dyn_cast<BufferType>(getLhs().getType())) ||
        matches(dyn_cast<RegType>(getLhs().getType()))) ||
      columns != result.getColumns())
    return emitOpError("has operands whose shapes or elements do not match");
  if (groupWarps(*this) != kWarpgroupWarps || rhs.getElement().isF32())
    return emitOpError("needs a group of four warps, and elements of 16 or 8 bits");
  if (getDepth() % rhs.getDepthUnit() != 0 || columns > 256)
    return emitOpError("needs a depth that is a multiple of ")
           << rhs.getDepthUnit() << ", and at most 256 columns";
  if (getAccumulator() && getAccumulator().getType() != result &&
      getAccumulator().getType() != getType())
    return emitOpError("accumulates in an mma tile of its result's type");
  return verifyAccumulator(*this, getLhs().getType(), rhs, result,
                           getTransposeRhs() && !getLhsPanel());
}

LogicalResult MmaOp::verify() {
  BufferType rhs = getRhs().getType();
  RegType result = getType();
  auto staged = dyn_cast<BufferType>(getLhs().getType());
  if (static_cast<bool>(staged) != static_cast<bool>(getLhsStage()) ||
      static_cast<bool>(staged) != static_cast<bool>(getLhsColumn()) ||
      (staged ? getLhsColumn().getType() != getRhsColumn().getType() : transposesLhs()))
    return emitOpError(
        "needs a stage, and a column like the right one, for a left operand in shared memory only");
  auto depth = static_cast<int64_t>(getDepth());
  auto [rhsRows, rhsColumns] = getTransposeRhs() ? std::pair(result.getColumns(), depth)
                                                 : std::pair(depth, result.getColumns());
  bool matches = (rhs.getRows() == rhsRows || spansStages(rhs, rhsRows)) &&
                 rhs.getPanels() * rhs.getPanelColumns() >= rhsColumns;
  if (!staged)
    matches &= getLhs().getType() == result.with(result.getRows(), depth).with(rhs.getElement());
  else
    matches &=
        staged.getElement() == rhs.getElement() &&
        (transposesLhs() ? staged.getRows() == depth
                         : staged.getRows() == result.getRows() && staged.getColumns() >= depth);
  if (!matches || depth % rhs.getDepthUnit() != 0 || result.getColumns() % 16 != 0)
    return emitOpError(
               "has operands whose shapes or elements do not match, or are no multiples of ")
           << rhs.getDepthUnit();
  return verifyAccumulator(*this, getLhs().getType(), rhs, result,
                           getTransposeRhs() && !transposesLhs());
}

//===-- Register tiles ------------------------------------------------------------------------===//

LogicalResult IotaOp::verify() {
  int64_t across = getIndex() == Index::Row ? getType().getColumns() : getType().getRows();
  if (across != 1 || !getType().getElement().isInteger(32))
    return emitOpError("must give a single row or column of i32");
  return success();
}

RegType MapOp::getDomain() {
  RegType domain;
  for (Type type : llvm::concat<Type>(getInputs().getTypes(), getOutputs().getTypes())) {
    auto tile = cast<RegType>(type);
    domain = !domain ? tile
                     : domain.with(std::max(domain.getRows(), tile.getRows()),
                                   std::max(domain.getColumns(), tile.getColumns()));
  }
  return domain;
}

LogicalResult MapOp::verifyRegions() {
  RegType domain = getDomain();
  if (!domain)
    return emitOpError("needs an input or an output");
  SmallVector<Type> arguments, results;
  for (Type type : getInputs().getTypes()) {
    auto tile = cast<RegType>(type);
    if (tile.getLayout() != domain.getLayout() ||
        (tile.getRows() != 1 && tile.getRows() != domain.getRows()) ||
        (tile.getColumns() != 1 && tile.getColumns() != domain.getColumns()))
      return emitOpError("has inputs that do not broadcast to one shape and layout");
    arguments.push_back(tile.getElement());
  }
  for (Type type : getOutputs().getTypes()) {
    results.push_back(cast<RegType>(type).getElement());
    if (type != domain.with(results.back()))
      return emitOpError("must give outputs of the whole shape");
  }
  auto yield = dyn_cast<YieldOp>(getBody()->back());
  if (!llvm::equal(getBody()->getArgumentTypes(), arguments) || !yield ||
      !llvm::equal(yield.getOperandTypes(), results))
    return emitOpError("must take and yield the tiles' elements");
  for (Operation &op : getBody()->without_terminator()) {
    bool scalar = isa<TileDialect>(op.getDialect())
                      ? isa<LoadOp, StoreOp, AtomicOp, ReadOp, WriteOp, AddToWordOp, SetBitsOp,
                            BlockIdOp, CompareAndSwapOp, IncrementOp>(op)
                      : op.getNumRegions() == 0;
    if (!scalar)
      return op.emitOpError("is not straight-line scalar code, so it cannot be in a map");
  }
  return success();
}

LogicalResult ReduceRowsOp::verify() {
  RegType tile = getTile().getType();
  int64_t columns = getType().getColumns();
  bool takesElement = tile.getElement().isF32()
                          ? getCombiner() != Combiner::Or
                          : tile.getElement().isInteger(32) &&
                                llvm::is_contained({Combiner::Or, Combiner::Max}, getCombiner());
  if (!tile.isMma() || tile.getColumns() == 1 || !takesElement || (columns != 1 && columns != 4) ||
      getType() != tile.with(tile.getRows(), columns))
    return emitOpError(
        "must reduce an mma tile of f32, or of i32 with or or max, to 1 or 4 columns");
  return success();
}

LogicalResult PrefixSumOp::verify() {
  return isRowOfLanes(getType(), groupWarps(*this) * kWarpThreads, 32)
             ? success()
             : emitOpError("needs one i32 for each thread");
}

LogicalResult ReduceOp::verify() {
  if (getType().isF32() && getCombiner() != Combiner::Add)
    return emitOpError("can only add f32");
  return success();
}

/// Whether each thread has the same registers of `part` wherever in `whole` that is.
static bool isColumnsOf(RegType part, RegType whole) {
  return whole.isMma() && whole.getElement().getIntOrFloatBitWidth() == 32 &&
         part.getColumns() % 8 == 0 && part == whole.with(whole.getRows(), part.getColumns());
}

LogicalResult SliceOp::verify() {
  RegType whole = getTile().getType();
  if (!isColumnsOf(getType(), whole) || getFirst() % 8 != 0 ||
      std::cmp_greater(getFirst(), whole.getColumns() - getType().getColumns()))
    return emitOpError("must take whole groups of 8 columns from an mma tile of 32-bit elements");
  return success();
}

LogicalResult JoinOp::verify() {
  int64_t columns = 0;
  for (Type type : getTiles().getTypes()) {
    if (!isColumnsOf(cast<RegType>(type), getType()))
      return emitOpError("must take whole groups of 8 columns of its mma tile of 32-bit elements");
    columns += cast<RegType>(type).getColumns();
  }
  if (columns != getType().getColumns())
    return emitOpError("must have as many columns as its operands");
  return success();
}

LogicalResult SpreadOp::verify() {
  RegType result = getType();
  if (!result.isMma() || result.getColumns() % 8 != 0 ||
      result.getElement().getIntOrFloatBitWidth() != 32 ||
      getTile().getType() != result.with(result.getRows(), 4))
    return emitOpError("must widen an mma tile of 4 columns with 32-bit elements");
  return success();
}
