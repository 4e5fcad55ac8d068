// An additive mask as a boolean one. The host cannot see its values, so it launches the kernels of
// both routes, and those that the survey has not chosen end at once.
#include "lowering/passes/Passes.h"
#include "lowering/routes/MaskSurvey.h"
#include "lowering/routes/Routes.h"
#include "lowering/routes/SideRoute.h"
#include "lowering/schedule/program/RowPeaks.h"
#include "lowering/schedule/work/Plan.h"

namespace attnc {
namespace {

using attn::Dependence;

/// The load that is added to `s`, if it could be a mask. One that differs by head, or that is
/// indexed by a distance, is a bias as a rule.
attn::LoadOp addedMask(Block &score) {
  auto sum = resultsOf(&score).front().getDefiningOp<arith::AddFOp>();
  Value s = score.getArgument(attn::kScore);
  if (!sum || !s.hasOneUse() || !llvm::is_contained(sum->getOperands(), s))
    return nullptr;
  auto load = (sum.getLhs() == s ? sum.getRhs() : sum.getLhs()).getDefiningOp<attn::LoadOp>();
  Dependence dependence(score);
  if (!load || !dependence.any(load, Dependence::OnKey) || dependence.any(load, Dependence::OnHead))
    return nullptr;
  bool isByDistance = llvm::any_of(load.getIndices(), [&](Value index) {
    return dependence.all(index, Dependence::OnQuery | Dependence::OnKey);
  });
  return isByDistance ? nullptr : load;
}

bool admitsRoute(const Program &program) {
  bool learns = false;
  program.score->walk([&](Operation *op) {
    if (FlatSymbolRefAttr name = attn::parameterOf(op))
      learns |= SymbolTable::lookupSymbolIn(program.module, name)->hasAttr("learned");
  });
  return !learns && !program.maskReads(attn::kHead) && !program.isPacked() && !program.isPaged() &&
         !program.decodes() && !program.hasBlockLists() && !program.isQuantised() &&
         !program.is8Bit(Role::Q) && !program.is8Bit(Role::K) &&
         std::max(program.headDim(), program.vHeadDim()) <= 256;
}

Host rowsOf(Formulas &host, Role matrix) {
  return host[matrix].size(0) * host[matrix].size(1) * host[matrix].size(2);
}

Host repaysSurvey(Formulas &host) {
  constexpr int64_t kFewestPairs = 1 << 19, kFewestQueries = 64;
  Host pairs = rowsOf(host, Role::Q) * host[Quantity::KvLen];
  return (host[Quantity::Multiprocessors] * kFewestPairs < pairs) *
         (kFewestQueries < host[Quantity::QLen]);
}

/// Makes each role end at once, unless the verdict is the one that its kernel is for.
void gate(tile::KernelOp kernel, Kernel &record, bool isForMask, FormulaId findings,
          FormulaId scaleBits) {
  ImplicitLocOpBuilder b(kernel.getLoc(), kernel.getContext());
  record.arguments.push_back({Argument::Kind::I64, findings});
  record.arguments.push_back({Argument::Kind::I32, scaleBits});
  Expr address(b, kernel.getBody()->addArgument(b.getI64Type(), b.getLoc()));
  Expr scale(b, kernel.getBody()->addArgument(b.getI32Type(), b.getLoc()));
  for (tile::RoleOp role : kernel.getOps<tile::RoleOp>()) {
    Block work;
    work.getOperations().splice(work.end(), role.getBody()->getOperations());
    b.setInsertionPointToEnd(role.getBody());
    Expr isMask = MaskSurvey::findsMask(address, scale);
    auto branch = scf::IfOp::create(b, isForMask ? isMask : ~isMask, /*withElseRegion=*/true);
    branch.thenBlock()->getOperations().splice(branch.thenBlock()->begin(), work.getOperations());
    auto joinChainIf = [&](const Expr &condition) {
      b.setInsertionPointToStart(scf::IfOp::create(b, condition, false).thenBlock());
      tile::StartNextKernelOp::create(b);
      tile::AwaitPreviousKernelOp::create(b);
    };
    // A kernel may count on following only those of a plan.
    b.setInsertionPointToStart(branch.thenBlock());
    if (!isForMask)
      joinChainIf(unequal(address, 0));
    // One block waits, so that the next kernel finds all earlier ones complete.
    b.setInsertionPointToStart(branch.elseBlock());
    joinChainIf(equal(Expr(b, tile::BlockIdOp::create(b)), 0));
  }
}

} // namespace

OwningOpRef<ModuleOp> withBooleanMask(ModuleOp original) {
  // Any target will do for these questions.
  if (Program program(original, Target(80));
      !program.score || !program.isSoftmax() || !addedMask(*program.score) || !admitsRoute(program))
    return nullptr;
  OwningOpRef<ModuleOp> module = original.clone();
  if (auto faults = findOp<attn::FaultsOp>(*module))
    faults.erase();
  auto score = findOp<attn::ScoreOp>(*module);
  auto b = ImplicitLocOpBuilder::atBlockEnd(score.getLoc(), module->getBody());
  attn::TensorOp::create(b, RowPeaks::kName, b.getF32Type(),
                         b.getStrArrayAttr({"peak tables", "peak rows"}));
  auto mask = findOp<attn::MaskOp>(*module);
  if (!mask) {
    mask = addFunction<attn::MaskOp>(b, *module, 4);
    attn::YieldOp::create(b, Value(Expr(true).materialized(b, b.getI1Type())));
  }

  Block &body = *mask.getBody();
  Operation *yield = body.getTerminator();
  b.setInsertionPoint(yield);
  IRMapping mapping;
  mapping.map(score.getBody()->getArguments().drop_back(), body.getArguments());
  Value added = addedMask(*score.getBody());
  for (Operation *op : attn::sliceOf(*score.getBody(), added))
    b.clone(*op, mapping);
  // An index that the mask does not need yet would give the plan more tables, or more summaries.
  auto indexAlong = [&](attn::Argument argument) -> Value {
    Expr position(b, body.getArgument(argument));
    if (body.getArgument(argument).use_empty())
      return Expr(0).materialized(b, b.getI64Type());
    if (argument == attn::kBatch)
      return position.i64();
    Expr offset(b, attn::BuiltinOp::create(b, attn::Builtin::QOffset));
    return position.i64() - offset.i64();
  };
  SmallVector<Value> indices = {indexAlong(attn::kBatch), indexAlong(attn::kQuery)};
  Expr peak(b, attn::LoadOp::create(b, b.getF32Type(), RowPeaks::kName, indices, attn::AccessAttr(),
                                    false, false, nullptr));
  Expr isAtPeak = equal(Expr(b, mapping.lookup(added)), peak);
  yield->setOperand(0, Expr(b, yield->getOperand(0)) & isAtPeak);
  score.erase();
  return module;
}

void addBooleanRoute(Scheduled &main, ModuleOp module, ModuleOp boolean) {
  Scheduled side = schedule(boolean, nullptr, {main.variant.arch, main.variant.direction});
  if (!SideRoute::canJoin(main, side))
    return;
  SideRoute route(main, std::move(side), repaysSurvey);
  Formulas &host = route.host;
  Program program(module, Target(main.variant.arch));
  MaskSurvey survey(program, main.variant.direction, host, route.workspace);

  auto ofPeaks = [&](Field field, int64_t dimension = 0) {
    return Formula{Formula::Kind::Parameter, std::ssize(program.parameters),
                   static_cast<int64_t>(field) + dimension};
  };
  // The survey counts rows in 32 bits.
  Host fits = max(rowsOf(host, Role::Q), rowsOf(host, Role::K)) < int64_t{1} << 30;
  Host isTaken =
      route.join("masked_", fits, /*mostPlanBytes=*/int64_t{1} << 30,
                 {{ofPeaks(Field::Address), survey.peaks},
                  {ofPeaks(Field::Size, 0), survey.sequences},
                  {ofPeaks(Field::Size, 1), survey.queries},
                  {ofPeaks(Field::Stride, 0), (1 < survey.sequences) * survey.queries * 4},
                  {ofPeaks(Field::Stride, 1), (1 < survey.queries) * 4}});
  FormulaId findings = (survey.findings * isTaken).in(host);
  route.forEachKernel([&](tile::KernelOp kernel, Kernel &record, bool isOfSide) {
    // The survey's first kernel does this one's work, which spares a launch that overlaps nothing.
    if (record.name == kResetKernel)
      record.blocks = (Host(host, record.blocks) * (1 - isTaken)).in(host);
    else
      gate(kernel, record, isOfSide, findings, host[Quantity::ScaleBits].in(host));
  });
  route.finish(survey.addKernels(*main.kernels, isTaken, host));
}

} // namespace attnc
