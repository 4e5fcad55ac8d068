#include "lowering/schedule/builder/KernelBuilder.h"

namespace attnc {
namespace {

constexpr StringLiteral kAllowed = "tile.instructions";

SmallVector<Value> valuesOf(KernelBuilder::Carried carried) {
  SmallVector<Value> values;
  for (Expr *variable : carried)
    if (!variable->isNull())
      values.push_back(*variable);
  return values;
}

void assign(ImplicitLocOpBuilder &b, KernelBuilder::Carried carried, ValueRange values) {
  auto next = values.begin();
  for (Expr *variable : carried)
    if (!variable->isNull())
      *variable = {b, *next++};
}

} // namespace

void allowInstructions(ModuleOp module, Instructions instructions) {
  if (instructions != Instructions::None)
    module->setAttr(kAllowed, tile::InstructionsAttr::get(module.getContext(), instructions));
}

KernelBuilder::KernelBuilder(ModuleOp module, StringRef name, Formulas &host)
    : ImplicitLocOpBuilder(atBlockEnd(UnknownLoc::get(module.getContext()), module.getBody())),
      host(host), kernel(tile::KernelOp::create(*this, name)) {
  setInsertionPointToEnd(&kernel.getCode().emplaceBlock());
  record.name = name;
  kernel.setInstructionsAttr(module->getAttrOfType<tile::InstructionsAttr>(kAllowed));
}

Kernel KernelBuilder::finish(Kernel::Stage stage, const Host &blocks, bool overlapsPrevious) {
  record.stage = stage;
  record.blocks = blocks.in(host);
  record.threads = static_cast<int32_t>(kernel.getThreads());
  record.sharedBytes = static_cast<int32_t>(tile::SharedLayout(kernel).bytes);
  record.overlapsPrevious = overlapsPrevious && kernel.mayUse(Instructions::DependentLaunch);
  record.overlapsCaller = record.overlapsPrevious && kernel.getAwaitsCaller();
  record.clusterSize = static_cast<int32_t>(kernel.getClusterSize());
  return record;
}

Expr KernelBuilder::argument(Argument::Kind kind, int32_t source) {
  for (auto [index, known] : llvm::enumerate(record.arguments))
    if (known.kind == kind && known.source == source)
      return {*this, kernel.getBody()->getArgument(index)};
  record.arguments.push_back({kind, source});
  Type type = kind == Argument::Kind::TensorMap
                  ? Type(getType<tile::TensorMapType>())
                  : getIntegerType(kind == Argument::Kind::I32 ? 32 : 64);
  return {*this, kernel.getBody()->addArgument(type, getUnknownLoc())};
}

Value KernelBuilder::tensorMap(const TensorMapOf<Host> &map) {
  auto idOf = [&](const Host &value) { return value.in(host); };
  TensorMapOf<FormulaId> ids;
  ids.address = idOf(map.address);
  ids.elementBytes = map.elementBytes;
  llvm::transform(map.sizes, ids.sizes.begin(), idOf);
  llvm::transform(map.box, ids.box.begin(), idOf);
  llvm::transform(map.strides, ids.strides.begin(), idOf);
  auto &maps = record.tensorMaps;
  size_t index = llvm::find(maps, ids) - maps.begin();
  if (index == maps.size())
    maps.push_back(ids);
  return argument(Argument::Kind::TensorMap, static_cast<int32_t>(index));
}

Value KernelBuilder::allocate(StringRef title, Type type) {
  return tile::AllocOp::create(*this, type, title);
}

Value KernelBuilder::words(StringRef title, int64_t count) {
  return allocate(title, getType<tile::WordsType>(count));
}

tile::RoleOp KernelBuilder::role(StringRef title, int64_t groups, int64_t warps,
                                 std::optional<int64_t> registers, function_ref<void(Expr)> body) {
  auto op = tile::RoleOp::create(*this, title, groups, warps,
                                 registers ? getI64IntegerAttr(*registers) : IntegerAttr());
  groupThreads = warps * tile::kWarpThreads;
  InsertionGuard guard(*this);
  body({*this, createBlock(&op.getCode(), {}, getI32Type(), getLoc())->getArgument(0)});
  return op;
}

//===-- Control flow --------------------------------------------------------------------------===//

void KernelBuilder::when(const Expr &condition, Carried carried, function_ref<void()> body,
                         function_ref<void()> otherwise) {
  SmallVector<Value> before = valuesOf(carried);
  auto op = scf::IfOp::create(*this, ValueRange(before).getTypes(), condition, false, false);
  for (auto [region, branch] :
       {std::pair(&op.getThenRegion(), body), {&op.getElseRegion(), otherwise}}) {
    InsertionGuard guard(*this);
    createBlock(region);
    assign(*this, carried, before);
    if (branch)
      branch();
    scf::YieldOp::create(*this, valuesOf(carried));
  }
  assign(*this, carried, op.getResults());
}

Exprs KernelBuilder::choose(const Expr &condition, function_ref<Exprs()> body,
                            function_ref<Exprs()> otherwise) {
  std::array<Region, 2> regions;
  for (auto [region, branch] : llvm::zip(regions, std::array{body, otherwise})) {
    InsertionGuard guard(*this);
    createBlock(&region);
    scf::YieldOp::create(*this, unwrap(branch()));
  }
  auto op = scf::IfOp::create(*this, regions[0].front().back().getOperandTypes(), condition, false,
                              false);
  op.getThenRegion().takeBody(regions[0]);
  op.getElseRegion().takeBody(regions[1]);
  return wrap(*this, op.getResults());
}

void KernelBuilder::forRange(const Expr &first, const Expr &end, Carried carried,
                             function_ref<void(Expr)> body, int64_t step) {
  auto op = scf::ForOp::create(*this, i32(first), i32(end), i32(step), valuesOf(carried),
                               [](OpBuilder &, Location, Value, ValueRange) {});
  {
    InsertionGuard guard(*this);
    setInsertionPointToEnd(op.getBody());
    assign(*this, carried, op.getRegionIterArgs());
    body({*this, op.getInductionVar()});
    scf::YieldOp::create(*this, valuesOf(carried));
  }
  assign(*this, carried, op.getResults());
}

void KernelBuilder::whileLoop(Carried carried, function_ref<Expr()> test,
                              function_ref<void()> body) {
  SmallVector<Value> before = valuesOf(carried);
  TypeRange types = ValueRange(before).getTypes();
  SmallVector<Location> locations(before.size(), getLoc());
  auto op = scf::WhileOp::create(*this, types, before);
  {
    InsertionGuard guard(*this);
    assign(*this, carried, createBlock(&op.getBefore(), {}, types, locations)->getArguments());
    Expr goesOn = test();
    scf::ConditionOp::create(*this, goesOn, valuesOf(carried));
    assign(*this, carried, createBlock(&op.getAfter(), {}, types, locations)->getArguments());
    body();
    scf::YieldOp::create(*this, valuesOf(carried));
  }
  assign(*this, carried, op.getResults());
}

//===-- Values --------------------------------------------------------------------------------===//

Expr KernelBuilder::splat(const Expr &scalar, int64_t rows, int64_t columns) {
  Type type = getType<tile::RegType>(rows, columns, scalar.type(), mmaLayout());
  auto op = tile::MapOp::create(*this, type, ValueRange());
  InsertionGuard guard(*this);
  createBlock(&op.getCode());
  tile::YieldOp::create(*this, Value(scalar));
  return {*this, op.getResult(0)};
}

Expr KernelBuilder::iota(tile::Index index, int64_t size, tile::Layout layout) {
  bool ofRows = index == tile::Index::Row;
  Type type = getType<tile::RegType>(ofRows ? size : 1, ofRows ? 1 : size, getI32Type(), layout);
  return {*this, tile::IotaOp::create(*this, type, index)};
}

Expr KernelBuilder::lanes(int64_t count) {
  return iota(tile::Index::ThreadColumn, count, lanesLayout()) +
         iota(tile::Index::ColumnStep, count, lanesLayout());
}

Expr KernelBuilder::reduce(tile::Combiner combiner, const Expr &tile) {
  return {*this, tile::ReduceOp::create(*this, combiner, tile)};
}

Expr KernelBuilder::ballot(const Expr &condition) {
  Expr lane = groupThreads == tile::kWarpThreads ? lanes() : warpLanes();
  return reduce(tile::Combiner::Or, select(condition, 1 << lane, 0));
}

Expr KernelBuilder::reduceRows(tile::Combiner combiner, const Expr &tile, int64_t columns) {
  Type type = tile.tileType().with(tile.tileType().getRows(), columns);
  return {*this, tile::ReduceRowsOp::create(*this, type, combiner, tile)};
}

Expr KernelBuilder::gatheredRows(Value buffer) {
  using tile::kWarpThreads;
  int64_t count = cast<tile::BufferType>(buffer.getType()).getRows();
  tile::GatherLayout layout(count, groupThreads / kWarpThreads);
  Expr thread = iota(tile::Index::ThreadColumn, layout.entries, lanesLayout()),
       step = iota(tile::Index::ColumnStep, layout.entries, lanesLayout());
  Expr inRun = thread % kWarpThreads + step / groupThreads * kWarpThreads;
  return select(inRun < layout.run, min(thread / kWarpThreads * layout.run + inRun, count), count);
}

//===-- Memory --------------------------------------------------------------------------------===//

Expr KernelBuilder::loadWith(bool constant, const Expr &address, const Expr &condition,
                             const Expr &otherwise) {
  return elementwise({address, boolean(condition), otherwise}, [&](auto &, ValueRange v) -> Value {
    return tile::LoadOp::create(*this, v[0], v[1], v[2], constant);
  });
}

Expr KernelBuilder::loadInput(const Expr &address, const Expr &condition, const Expr &otherwise) {
  return loadWith(true, address, condition, otherwise);
}

Expr KernelBuilder::load(const Expr &address, const Expr &condition, const Expr &otherwise) {
  return loadWith(false, address, condition, otherwise);
}

void KernelBuilder::store(const Expr &value, const Expr &address, const Expr &condition) {
  map({value, address, boolean(condition)}, [&](ArrayRef<Expr> v) {
    tile::StoreOp::create(*this, v[0], v[1], v[2]);
    return Exprs();
  });
}

void KernelBuilder::atomic(tile::Combiner combiner, const Expr &value, const Expr &address,
                           const Expr &condition) {
  map({value, address, boolean(condition)}, [&](ArrayRef<Expr> v) {
    tile::AtomicOp::create(*this, combiner, v[0], v[1], v[2]);
    return Exprs();
  });
}

Expr KernelBuilder::read(Value words, const Expr &index) {
  return elementwise({i32(index)}, [&](auto &, ValueRange v) -> Value {
    return tile::ReadOp::create(*this, words, v[0]);
  });
}

void KernelBuilder::write(const Expr &value, Value words, const Expr &index) {
  map({i32(value), i32(index)}, [&](ArrayRef<Expr> v) {
    tile::WriteOp::create(*this, v[0], words, v[1]);
    return Exprs();
  });
}

void KernelBuilder::sync(const Expr &id, int64_t warps, bool passing) {
  tile::SyncOp::create(*this, i32(id), warps, passing);
}

Expr KernelBuilder::slice(const Expr &tile, int64_t firstColumn, int64_t columns) {
  tile::RegType type = tile.tileType();
  if (columns == type.getColumns())
    return tile;
  return {*this,
          tile::SliceOp::create(*this, type.with(type.getRows(), columns), tile, firstColumn)};
}

Expr KernelBuilder::join(ArrayRef<Expr> tiles) {
  if (tiles.size() == 1)
    return tiles.front();
  int64_t columns = 0;
  for (const Expr &tile : tiles)
    columns += tile.tileType().getColumns();
  tile::RegType type = tiles.front().tileType();
  return {*this, tile::JoinOp::create(*this, type.with(type.getRows(), columns), unwrap(tiles))};
}

void KernelBuilder::joinChain() {
  tile::StartNextKernelOp::create(*this);
  tile::AwaitPreviousKernelOp::create(*this);
}

void forBits(KernelBuilder &b, Expr bits, KernelBuilder::Carried carried,
             function_ref<void(const Expr &)> visit) {
  SmallVector<Expr *> state(carried);
  state.push_back(&bits);
  b.whileLoop(
      state, [&] { return unequal(bits, 0); },
      [&] {
        visit(emit<math::CountTrailingZerosOp>(bits));
        bits = bits & (bits - 1);
      });
}

void forLanes(KernelBuilder &b, const Expr &chosen, KernelBuilder::Carried carried,
              function_ref<void(const Lane &)> visit) {
  forBits(b, b.ballot(chosen), carried, [&](const Expr &lane) { visit({b, lane}); });
}

void addWarpRole(KernelBuilder &b, StringRef title, const Host &units,
                 function_ref<void(Expr, Expr)> body) {
  b.role(title, kWarpsPerBlock, 1, std::nullopt, [&](const Expr &warp) {
    b.joinChain();
    Expr unit = b.blockId() * kWarpsPerBlock + warp;
    b.when(unit < b.arg32(units), {}, [&] { body(unit, warp); });
  });
}

//===-- MMAs ----------------------------------------------------------------------------------===//

Value KernelBuilder::matmul(const Stage &lhs, const Stage &rhs, bool transposeRhs,
                            Value accumulator) {
  auto right = cast<tile::BufferType>(rhs.buffer.getType());
  int64_t rows = lhs.index.isNull()   ? cast<tile::RegType>(lhs.buffer.getType()).getRows()
                 : lhs.panel.isNull() ? cast<tile::BufferType>(lhs.buffer.getType()).getRows()
                                      : right.getPanelColumns();
  int64_t columns = transposeRhs         ? right.getRows()
                    : rhs.panel.isNull() ? right.getColumns()
                                         : right.getPanelColumns();
  Type sum = right.getElement().isInteger() ? Type(getI32Type()) : getF32Type();
  auto result = getType<tile::RegType>(rows, columns, sum, mmaLayout());
  return tile::MatmulOp::create(*this, getType<tile::PendingType>(result), lhs.buffer, lhs.index,
                                lhs.panel, rhs.buffer, rhs.index, rhs.panel, transposeRhs,
                                accumulator);
}

} // namespace attnc
