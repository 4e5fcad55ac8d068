#include "lowering/Schedule.h"

#include "lowering/passes/Passes.h"
#include "lowering/planner/Planner.h"
#include "lowering/planner/Solo.h"
#include "lowering/planner/Tiny.h"
#include "lowering/schedule/backward/ListedBackward.h"
#include "lowering/schedule/backward/ListedPass.h"
#include "lowering/schedule/cache/Writer.h"
#include "lowering/schedule/forward/Merge.h"
#include "lowering/schedule/operands/QueryTail.h"
#include "runtime/Error.h"

namespace attnc {

#define GEN_PASS_DEF_SCHEDULE
#include "lowering/passes/Passes.h.inc"

Scheduled schedule(ModuleOp module, ModuleOp auditModule, const Variant &wanted) {
  Target target(wanted.arch);
  Program program(module, target);
  Scheduled result{ModuleOp::create(module.getLoc()),
                   {wanted.arch, wanted.direction},
                   {target, Instructions::None}};
  Variant &variant = result.variant;
  Formulas host;
  variant.order = wanted.order;
  host.order = wanted.order.exists() ? &wanted.order : nullptr;
  host.hasRaggedOrder = program.hasRaggedOrder();
  Host workspaceBytes;
  variant.rounds = Host(1).in(host);
  // All of a variant's kernels are one PTX module, so the small ones may use what attention's can.
  auto choose = [&](const Tiles &tiles, Instructions needs) {
    result.ptxTarget = {target, needs | program.needs()};
    variant.tiles = tiles;
    variant.isPortable = result.ptxTarget.isPortable;
    allowInstructions(*result.kernels, result.ptxTarget.instructions);
  };
  // Where the forward pass is portable, other kernels are too. Elsewhere they take all of the GPU.
  Instructions ofHopper =
      target.has(Instructions::Wgmma) ? Instructions::Wgmma : Instructions::None;
  std::unique_ptr<Program> audit =
      auditModule ? std::make_unique<Program>(auditModule, target) : nullptr;
  if (wanted.tinyLen) {
    TinyConfig config = planTiny(program, wanted.direction, variant.tinyLen = wanted.tinyLen);
    choose(config.tiles(), ofHopper);
    workspaceBytes =
        wanted.direction == Direction::Forward
            ? addTinyForward(*result.kernels, program, audit.get(), config, host, variant)
            : addTinyBackward(*result.kernels, program, config, host, variant);
  } else if (wanted.direction == Direction::Forward) {
    program.listsKeys = TileLists::serve(program);
    ForwardConfigs configs = planForward(program, wanted.tiles);
    if (program.listsKeys && keysPerBlock(program) % configs.general.tiles.blockN != 0) {
      program.gathersKeys = true;
      configs = planForward(program, wanted.tiles);
    }
    program.readsQueryTail = takesQueryTail(program) && configs.general.isWide() &&
                             2 * configs.general.slices(program).width == program.vHeadDim();
    choose(configs.general.tiles, configs.general.schedule->needs);
    workspaceBytes =
        addForwardKernels(*result.kernels, program, audit.get(), configs, host, variant);
  } else if (wanted.direction >= Direction::Statistics) {
    bool isTangents = wanted.direction == Direction::Tangents;
    SoloConfig config = isTangents ? planTangents(program) : planStatistics(program);
    choose(config.tiles(), config.needs());
    workspaceBytes = (isTangents ? addTangentKernels : addStatisticsKernels)(
        *result.kernels, program, audit.get(), config, host, variant);
  } else if (wanted.direction == Direction::Merge) {
    choose({}, Instructions::None);
    variant.plan = {Host(0).in(host)};
    workspaceBytes = addMergeKernels(*result.kernels, program.dtype(), host, variant);
  } else if (wanted.direction == Direction::Write) {
    choose({}, ofHopper);
    variant.plan = {Host(0).in(host)};
    addWriteKernels(*result.kernels, program, host, variant);
  } else if (std::optional<Tiles> tiles = planListedBackward(program, wanted.tiles)) {
    program.listsKeys = true;
    choose(*tiles, listedPassTakesWgmma(program, *tiles) || ofHopper == Instructions::None
                       ? ofHopper
                       : Instructions::VectorAtomics);
    workspaceBytes = addListedBackwardKernels(*result.kernels, program, *tiles, host, variant);
  } else {
    BackwardConfig config = planBackward(program, wanted.tiles);
    choose(config.tiles(), config.needs());
    program.listsKeys = TileLists::serve(program);
    workspaceBytes = program.listsKeys
                         ? addBackwardByEitherRoute(*result.kernels, program, config, host, variant)
                         : addBackwardKernels(*result.kernels, program, config,
                                              startWorkspace(host), host, variant);
  }
  variant.workspaceBytes = workspaceBytes.in(host);
  if (!program.listsKeys)
    variant.requirements.insert(
        variant.requirements.begin(),
        {variant.plan.bytes, int64_t{1} << 30, "bytes for its plan; the limit is 1 GiB"});
  // Sequences of different lengths can have equally many rows.
  if (host.order)
    for (attn::Axis axis : {attn::Axis::Q, attn::Axis::Kv})
      variant.plan.shapeKeys.push_back(tokensAlong(host, axis).in(host));
  variant.formulas = host.all();
  result.ptxTarget.admit(*result.kernels);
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
      require(!backward || !findOp<attn::ProblemOp>(module).getPaged(),
              "a paged cache has no gradients");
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
