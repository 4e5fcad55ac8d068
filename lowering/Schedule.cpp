#include "lowering/Schedule.h"

#include "lowering/passes/Passes.h"
#include "lowering/planner/Planner.h"

#include "lowering/schedule/Logits.h"
#include "runtime/Error.h"

namespace attnc {

#define GEN_PASS_DEF_SCHEDULE
#include "lowering/passes/Passes.h.inc"

/// Gives the bytes of workspace.
static Host addForwardKernels(ModuleOp module, const Program &program, const Program *audit,
                              const ForwardConfig &config, Formulas &host, Variant &variant) {
  Regions planMemory{host[Quantity::PlanAddress]};
  Plan plan(program, attn::Axis::Q, config.tiles, host, planMemory);
  variant.plan = describePlans(program, plan, planMemory, host);
  HeadPacking packing(plan, host, Logits::allowsSharedTiles(program), config.slices(program).count);
  WorkOrder order(plan, host, packing.columnsPerSequence);
  order.require(variant, host);
  if (plan.isNeeded) {
    addPlanKernels(module, "plan", program, audit, plan, host, variant.kernels);
    if (!config.isPortable)
      variant.kernels.push_back(buildResetKernel(module, host));
  }
  ForwardWork work{program, audit, config, plan, packing, order};
  variant.kernels.push_back(
      (config.isPortable ? buildMmaForward : buildHopperForward)(module, work, host));
  // Only the ticket counter, in a cache line of its own.
  return plan.isNeeded ? 128 : 0;
}

Scheduled schedule(ModuleOp module, ModuleOp auditModule, const Variant &wanted) {
  Program program(module);
  Scheduled result{ModuleOp::create(module.getLoc()), {wanted.arch, wanted.direction}};
  Variant &variant = result.variant;
  Formulas host;
  Host workspaceBytes;
  variant.rounds = Host(1).in(host);
  auto choose = [&](const Tiles &tiles, bool isPortable) {
    variant.tiles = tiles;
    variant.isPortable = isPortable;
    if (isPortable)
      result.kernels.get()->setAttr(kPortableModule, UnitAttr::get(module.getContext()));
  };
  if (wanted.direction == Direction::Forward) {
    std::unique_ptr<Program> audit = auditModule ? std::make_unique<Program>(auditModule) : nullptr;
    ForwardConfig config = planForward(program, wanted.arch, wanted.tiles);
    choose(config.tiles, config.isPortable);
    workspaceBytes =
        addForwardKernels(*result.kernels, program, audit.get(), config, host, variant);
  } else {
    BackwardConfig config = planBackward(program, wanted.arch, wanted.tiles);
    choose(config.tiles(), config.isPortable());
    workspaceBytes = addBackwardKernels(*result.kernels, program, config, host, variant);
  }
  variant.workspaceBytes = workspaceBytes.in(host);
  variant.requirements.insert(
      variant.requirements.begin(),
      {variant.plan.bytes, int64_t{1} << 30, "bytes for its plan; the limit is 1 GiB"});
  variant.formulas = host.all();
  return result;
}

namespace {

struct Schedule : impl::ScheduleBase<Schedule> {
  using ScheduleBase::ScheduleBase;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    try {
      require(findOp<attn::ProblemOp>(module), "the module has no attn.problem");
      require(!findOp<attn::MaskOp>(module) || findOp<attn::MaskBoundsOp>(module),
              "the mask has no bounds; run attn-prepare first");
      require(!backward || llvm::all_of(module.getOps<attn::ScoreOp>(),
                                        [](attn::ScoreOp score) {
                                          return resultsOf(score.getBody()).size() > attn::kSlope;
                                        }),
              "the score has no slope; run attn-prepare on a problem with `backward`");
      Direction direction = backward ? Direction::Backward : Direction::Forward;
      module.getBodyRegion().takeBody(
          schedule(module, nullptr, {arch, direction, {blockM, blockN, stages, warps}})
              .kernels->getBodyRegion());
    } catch (const Error &error) {
      emitError(module.getLoc(), error.what());
      signalPassFailure();
    }
  }
};

} // namespace
} // namespace attnc
