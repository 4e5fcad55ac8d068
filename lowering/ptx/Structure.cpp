// Kernels, roles and control flow, and the pass itself.
#include "lowering/passes/Passes.h"
#include "lowering/ptx/ThreadEmitter.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "runtime/Bundle.h"

namespace attnc {

#define GEN_PASS_DEF_TILETOLLVM
#include "lowering/passes/Passes.h.inc"

using tile::kWarpThreads;

constexpr StringLiteral kSharedSymbol = "shared_memory", kNanRow = "attnc_nan_row";
constexpr unsigned kGlobalSpace = 1, kSharedSpace = 3;

Fragment::Fragment(tile::RegType type)
    : rows(type.getLayout().rowsPerThread(type.getRows())),
      columns(type.getLayout().columnsPerThread(type.getColumns())) {
  if (type.isMma() && columns > 1 && isa<FloatType>(type.getElement()))
    perRegister = std::max(32 / type.getElement().getIntOrFloatBitWidth(), 1U);
}

ThreadEmitter::ThreadEmitter(tile::KernelOp kernel)
    : b(kernel.getLoc(), kernel), kernel(kernel), shared(kernel) {}

void ThreadEmitter::lower(tile::KernelOp kernel) { ThreadEmitter(kernel).emitFunction(); }

void ThreadEmitter::emitFunction() {
  SmallVector<Type> types;
  for (Type type : kernel.getBody()->getArgumentTypes())
    types.push_back(isa<tile::TensorMapType>(type) ? b.getType<LLVM::LLVMPointerType>() : type);
  auto function = LLVM::LLVMFuncOp::create(
      b, kernel.getSymName(), LLVM::LLVMFunctionType::get(b.getType<LLVM::LLVMVoidType>(), types));
  function->setAttr("nvvm.kernel", b.getUnitAttr());
  function->setAttr("nvvm.maxntid",
                    b.getDenseI32ArrayAttr({static_cast<int32_t>(kernel.getThreads()), 1, 1}));
  if (auto size = static_cast<int32_t>(kernel.getClusterSize()); size > 1)
    function->setAttr("nvvm.cluster_dim", b.getDenseI32ArrayAttr({size, 1, 1}));
  SmallVector<tile::RoleOp> roles(kernel.getOps<tile::RoleOp>());
  // ptxas honours setmaxnreg only if it knows the registers that a block starts with.
  if (llvm::any_of(roles, [&](tile::RoleOp role) {
        return role.getWarps() > 1 || (role.getGroups() > 1 && kernel.getResidents() > 1);
      }))
    function->setAttr("nvvm.minctasm",
                      b.getI32IntegerAttr(static_cast<int32_t>(kernel.getResidents())));

  entry = function.addEntryBlock(b);
  b.setInsertionPointToEnd(entry);
  for (auto [index, argument] : llvm::enumerate(kernel.getBody()->getArguments())) {
    lowered[argument] = {Expr(b, entry->getArgument(index))};
    if (!isa<tile::TensorMapType>(argument.getType()))
      continue;
    function.setArgAttr(index, "llvm.byval",
                        TypeAttr::get(LLVM::LLVMArrayType::get(b.getI8Type(), 128)));
    function.setArgAttr(index, "llvm.align", b.getI64IntegerAttr(64));
    function.setArgAttr(index, "nvvm.grid_constant", b.getUnitAttr());
  }
  for (Operation &op : kernel.getOps())
    if (op.hasTrait<OpTrait::ConstantLike>())
      lowered[op.getResult(0)] = emitOp(&op);
  emitPrologue();
  emitRoles(roles, 0, false);
  LLVM::ReturnOp::create(b, ValueRange());
}

void ThreadEmitter::emitPrologue() {
  thread = {b, NVVM::ThreadIdXOp::create(b, b.getI32Type())};
  lane = thread % kWarpThreads;
  // The shuffle tells ptxas that branches on this are the same across a warp.
  warp = shuffle("idx", thread / kWarpThreads, 0);
  if (shared.spans.empty())
    return;

  Value pointer =
      LLVM::AddressOfOp::create(b, b.getType<LLVM::LLVMPointerType>(kSharedSpace), kSharedSymbol);
  Expr base(b, LLVM::PtrToIntOp::create(b, b.getI32Type(), pointer));
  sharedUnits = (base & 0x3FFFF) / 16;
  for (auto [alloc, span] : shared.spans)
    lowered[alloc] = {base + span.offset};
  auto hasBarriers = [](auto &entry) {
    return isa<tile::BarriersType>(tile::AllocOp(entry.first).getType());
  };
  if (llvm::none_of(shared.spans, hasBarriers))
    return;

  {
    // Lanes with different addresses would take turns, each with a fence.
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(scf::IfOp::create(b, equal(thread, 0)).thenBlock());
    for (Value argument : kernel.getBody()->getArguments())
      if (isa<tile::TensorMapType>(argument.getType()))
        (Ptx(b) << "prefetch.tensormap [" << scalar(argument) << "];").pinned();
    for (auto [alloc, span] : llvm::make_filter_range(shared.spans, hasBarriers)) {
      auto type = cast<tile::BarriersType>(alloc.getType());
      for (int64_t index = 0; index < type.getCount(); ++index)
        (Ptx(b) << "mbarrier.init.shared::cta.b64 [" << scalar(alloc) + index * 8 << "], "
                << type.getArrivals() << ";")
            .ordered();
    }
  }
  NVVM::FenceMbarrierInitOp::create(b);
  NVVM::Barrier0Op::create(b);
}

void ThreadEmitter::awaitPreviousKernel() {
  if (kernel.mayUse(Instructions::DependentLaunch))
    (Ptx(b) << "griddepcontrol.wait;").ordered();
}

/// A chain of branches on the warp's index. All warps of a warpgroup must reach one and the same
/// setmaxnreg, so roles that share a warpgroup branch apart only after it.
void ThreadEmitter::emitRoles(ArrayRef<tile::RoleOp> roles, int64_t firstWarp, bool hasRegisters) {
  if (roles.empty())
    return;
  tile::RoleOp role = roles.front();
  bool setsRegisters = role.getRegisters() && !hasRegisters;
  size_t count = 0;
  int64_t endWarp = firstWarp;
  do {
    tile::RoleOp member = roles[count++];
    endWarp += static_cast<int64_t>(member.getGroups() * member.getWarps());
  } while (setsRegisters && count < roles.size() && endWarp % tile::kWarpgroupWarps != 0);
  if (setsRegisters)
    endWarp = llvm::divideCeilSigned(endWarp, tile::kWarpgroupWarps) * tile::kWarpgroupWarps;

  OpBuilder::InsertionGuard guard(b);
  if (endWarp * kWarpThreads < kernel.getThreads()) {
    // A launch prefetches only the front of the code. The last roles load, and so start first.
    bool restIsFirst = !hasRegisters;
    auto branch = scf::IfOp::create(b, restIsFirst ? warp >= endWarp : warp < endWarp,
                                    /*withElseRegion=*/true);
    b.setInsertionPointToStart(restIsFirst ? branch.thenBlock() : branch.elseBlock());
    emitRoles(roles.drop_front(count), endWarp, hasRegisters);
    b.setInsertionPointToStart(restIsFirst ? branch.elseBlock() : branch.thenBlock());
  }
  if (setsRegisters) {
    constexpr uint64_t kRegisterFile = 65536;
    uint64_t registers = role.getRegisters().value_or(0);
    bool grows = registers * kernel.getThreads() * kernel.getResidents() > kRegisterFile;
    NVVM::SetMaxRegisterOp::create(b, registers,
                                   grows ? NVVM::SetMaxRegisterAction::increase
                                         : NVVM::SetMaxRegisterAction::decrease);
    emitRoles(roles.take_front(count), firstWarp, true);
    return;
  }
  groupWarps = static_cast<int64_t>(role.getWarps());
  warpInRole = warp - firstWarp;
  lowered[role.getBody()->getArgument(0)] = {role.getGroups() == 1 ? i32(0)
                                                                   : warpInRole / groupWarps};
  if (kernel.getAwaitsCaller() && !role.getGuesses())
    awaitPreviousKernel();
  emitBlock(*role.getBody());
  // Shared memory must outlive the copies that read it.
  if (role.walk([](tile::SendSumsOp) { return WalkResult::interrupt(); }).wasInterrupted())
    (Ptx(b) << "cp.async.bulk.wait_group 0;").ordered();
}

void ThreadEmitter::emitBlock(Block &block) {
  for (Operation &op : block) {
    b.setLoc(op.getLoc());
    if (isa<scf::SCFDialect>(op.getDialect())) {
      emitControlFlow(&op);
    } else if (auto map = dyn_cast<tile::MapOp>(op)) {
      emitMap(map);
    } else {
      Exprs registers = emitOp(&op);
      if (op.getNumResults() == 1)
        lowered[op.getResult(0)] = std::move(registers);
    }
  }
}

SmallVector<Type> ThreadEmitter::registerTypes(Type type) {
  if (isa<tile::CopyTokenType>(type))
    return {};
  if (auto pending = dyn_cast<tile::PendingType>(type))
    type = pending.getTile();
  auto tile = dyn_cast<tile::RegType>(type);
  if (!tile)
    return {type};
  Fragment fragment = fragmentOf(tile);
  return SmallVector<Type>(fragment.registers(),
                           fragment.isPacked() ? b.getI32Type() : tile.getElement());
}

void ThreadEmitter::distribute(ValueRange from, ValueRange registers) {
  for (Value value : from) {
    size_t count = registerTypes(value.getType()).size();
    lowered[value] = wrap(b, registers.take_front(count));
    registers = registers.drop_front(count);
  }
}

/// The same op, with each tile among its operands, results and block arguments spread out.
void ThreadEmitter::emitControlFlow(Operation *op) {
  OperationState state(b.getLoc(), op->getName());
  for (Value operand : op->getOperands())
    state.addOperands(unwrap(lowered.at(operand)));
  for (Type type : op->getResultTypes())
    state.addTypes(registerTypes(type));
  for (Region &region : op->getRegions()) {
    Region *copy = state.addRegion();
    if (region.empty())
      continue;
    OpBuilder::InsertionGuard guard(b);
    Block *block = b.createBlock(copy);
    for (Type type : region.getArgumentTypes())
      for (Type registerType : registerTypes(type))
        block->addArgument(registerType, b.getLoc());
    distribute(region.getArguments(), block->getArguments());
    emitBlock(region.front());
  }
  distribute(op->getResults(), b.OpBuilder::create(state)->getResults());
}

Exprs ThreadEmitter::emitOp(Operation *op) {
  Exprs result;
  auto addressOf = [&](StringRef variable) {
    Value pointer =
        LLVM::AddressOfOp::create(b, b.getType<LLVM::LLVMPointerType>(kGlobalSpace), variable);
    result = {Expr(b, LLVM::PtrToIntOp::create(b, b.getI64Type(), pointer))};
  };
  llvm::TypeSwitch<Operation *>(op)
      .Case([&](tile::FaultWordOp) { addressOf(kFaultWord); })
      .Case([&](tile::NanRowOp) { addressOf(kNanRow); })
      .Case(
          [&](tile::BlockIdOp) { result = {Expr(b, NVVM::BlockIdXOp::create(b, b.getI32Type()))}; })
      .Case([&](tile::ArriveOp op) {
        arrive(barrierAddress(op.getBarriers(), op.getIndex()), scalar(op.getCondition()));
      })
      .Case([&](tile::AwaitOp op) { emitAwait(op); })
      .Case([&](tile::SyncOp op) {
        (Ptx(b) << (op.getPassing() ? "bar.arrive " : "bar.sync ") << scalar(op.getId()) << ", "
                << static_cast<int64_t>(op.getWarps()) * kWarpThreads << ";")
            .ordered();
      })
      .Case([&](tile::AwaitPreviousKernelOp) {
        if (!kernel.getAwaitsCaller())
          awaitPreviousKernel();
      })
      .Case([&](tile::StartNextKernelOp) {
        if (kernel.mayUse(Instructions::DependentLaunch))
          (Ptx(b) << "griddepcontrol.launch_dependents;").pinned();
      })
      .Case([&](tile::CopyRowsOp op) { emitCopyRows(op); })
      .Case([&](tile::GatherRowsOp op) { emitGatherRows(op); })
      .Case([&](tile::WidenOp op) { emitWiden(op); })
      .Case([&](tile::FenceProxyOp) {
        (Ptx(b) << "fence.proxy.async.shared::cta;").ordered();
        syncWarp(); // one lane may go on to speak for all
      })
      .Case([&](tile::PrefixSumOp op) { result = {emitPrefixSum(op)}; })
      .Case([&](tile::AwaitCopiesOp op) {
        (Ptx(b) << "cp.async.wait_group " << static_cast<int64_t>(op.getLater()) << ";").ordered();
      })
      .Case([&](tile::MmaOp op) { result = emitMma(op); })
      .Case([&](tile::CopyOp op) { emitCopy(op); })
      .Case([&](tile::CopyRunsOp op) { emitCopyRuns(op); })
      .Case([&](tile::PrefetchOp op) { emitPrefetch(op); })
      .Case([&](tile::LoadOperandOp op) { result = emitLoadOperand(op); })
      .Case([&](tile::StoreOperandOp op) { emitStoreOperand(op); })
      .Case([&](tile::LoadSumsOp op) { result = emitLoadSums(op); })
      .Case([&](tile::StoreSumsOp op) { emitStoreSums(op); })
      .Case([&](tile::StageSumsOp op) { emitStageSums(op); })
      .Case([&](tile::SendSumsOp op) { emitSendSums(op); })
      .Case([&](tile::LoadRowsOp op) { result = emitLoadRows(op); })
      .Case([&](tile::StoreRowsOp op) { emitStoreRows(op); })
      .Case([&](tile::MatmulOp op) { result = emitMatmul(op); })
      .Case([&](tile::WaitOp op) { result = emitWait(op); })
      .Case([&](tile::AwaitMmaOp op) {
        (Ptx(b) << "wgmma.wait_group.sync.aligned " << static_cast<int64_t>(op.getLater()) << ";")
            .ordered();
      })
      .Case([&](tile::IotaOp op) { result = emitIota(op); })
      .Case([&](tile::ReduceRowsOp op) { result = emitReduceRows(op); })
      .Case([&](tile::SpreadOp op) {
        for (const Expr &row : lowered.at(op.getTile()))
          result.append(fragmentOf(op.getType()).columns, row);
      })
      .Case([&](tile::SliceOp op) {
        Fragment part = fragmentOf(op.getType()), whole = fragmentOf(op.getTile().getType());
        for (int64_t row = 0; row < part.rows; ++row)
          llvm::append_range(result,
                             ArrayRef(lowered.at(op.getTile()))
                                 .slice(row * whole.columns + op.getFirst() / 4, part.columns));
      })
      .Case([&](tile::JoinOp op) {
        for (int64_t row = 0; row < fragmentOf(op.getType()).rows; ++row) {
          for (Value part : op.getTiles()) {
            int64_t columns = fragmentOf(part.getType()).columns;
            llvm::append_range(result, ArrayRef(lowered.at(part)).slice(row * columns, columns));
          }
        }
      })
      .Case([&](tile::PinOp op) { Ptx(b).holding(lowered.at(op.getTile())).pinned(); })
      .Case([&](tile::ReduceOp op) { result = {emitReduce(op)}; })
      .Case([&](tile::TakeTicketOp op) { result = {emitTicket(scalar(op.getAddress()))}; })
      .Default([&](Operation *op) {
        Exprs operands =
            llvm::map_to_vector<4>(op->getOperands(), [&](Value v) { return scalar(v); });
        result = {emitScalar(op, operands, false)};
      });
  return result;
}

namespace {

struct TileToLLVM : impl::TileToLLVMBase<TileToLLVM> {
  void getDependentDialects(DialectRegistry &registry) const override {
    registerDialects(registry);
    registry.insert<LLVM::LLVMDialect, NVVM::NVVMDialect>();
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto b = ImplicitLocOpBuilder::atBlockBegin(module.getLoc(), module.getBody());
    LLVM::GlobalOp::create(b, LLVM::LLVMArrayType::get(b.getI8Type(), 0), false,
                           LLVM::Linkage::External, kSharedSymbol, Attribute(), 1024, kSharedSpace);
    auto addVariable = [&]<typename User>(StringRef name, int64_t words, int64_t value) {
      if (!module.walk([](User) { return WalkResult::interrupt(); }).wasInterrupted())
        return;
      auto contents = DenseElementsAttr::get(RankedTensorType::get(words, b.getI64Type()), value);
      LLVM::GlobalOp::create(b, LLVM::LLVMArrayType::get(b.getI64Type(), words), false,
                             LLVM::Linkage::External, name, contents, 16, kGlobalSpace);
    };
    addVariable.operator()<tile::FaultWordOp>(kFaultWord, 1, 0);
    addVariable.operator()<tile::NanRowOp>(kNanRow, tile::NanRowOp::kBytes / 8, -1);
    for (tile::KernelOp kernel : llvm::make_early_inc_range(module.getOps<tile::KernelOp>())) {
      ThreadEmitter::lower(kernel);
      kernel.erase();
    }
  }
};

} // namespace
} // namespace attnc
