#include "lowering/Schedule.h"

#include "lowering/Planner.h"
#include "lowering/passes/Passes.h"
#include "lowering/schedule/Logits.h"
#include "runtime/Error.h"

namespace attnc {

#define GEN_PASS_DEF_SCHEDULE
#include "lowering/passes/Passes.h.inc"

Scheduled schedule(ModuleOp module, ModuleOp auditModule, int32_t arch, const Tiles &wanted) {
  Program program(module);
  std::unique_ptr<Program> audit = auditModule ? std::make_unique<Program>(auditModule) : nullptr;
  ForwardConfig config = planForward(program, arch, wanted);

  Scheduled result{ModuleOp::create(module.getLoc()), {arch, config.tiles}};
  Variant &variant = result.variant;
  Formulas host;
  Plan plan(program, config.tiles, host);
  WorkOrder order(plan, host, Logits::allowsSharedTiles(program));
  if (plan.isNeeded) {
    addPlanKernels(*result.kernels, program, audit.get(), plan, host, variant.kernels);
    variant.kernels.push_back(buildResetKernel(*result.kernels, host));
  }
  variant.kernels.push_back(
      buildHopperForward(*result.kernels, program, audit.get(), config, plan, order, host));

  // The workspace holds only the ticket counter, in a cache line of its own.
  variant.workspaceBytes = Host(plan.isNeeded ? 128 : 0).in(host);
  variant.plan = plan.describe(program, host);
  variant.requirements = {
      {plan.bytes.in(host), int64_t{1} << 30, "bytes for its plan; the limit is 1 GiB"},
      {order.items.in(host), int64_t{1} << 30, "tiles of queries; the limit is 2^30"}};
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
      module.getBodyRegion().takeBody(
          schedule(module, nullptr, arch, {blockM, blockN, stages, warps})
              .kernels->getBodyRegion());
    } catch (const Error &error) {
      emitError(module.getLoc(), error.what());
      signalPassFailure();
    }
  }
};

} // namespace
} // namespace attnc
