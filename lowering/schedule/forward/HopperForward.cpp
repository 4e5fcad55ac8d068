// The forward kernel on wgmma, assembled from its parts. docs/kernel.md walks through it.
#include "lowering/schedule/forward/Finisher.h"
#include "lowering/schedule/forward/MainLoop.h"
#include "lowering/schedule/forward/Producers.h"
#include "lowering/schedule/forward/WideLoop.h"

namespace attnc {

namespace {

SharedUse measure(const Program &program, const ForwardConfig &config) {
  return measureShared(program.dtype().getContext(),
                       [&](KernelBuilder &b) { ForwardPipeline shared(b, program, config); });
}

Kernel build(ModuleOp module, const ForwardWork &work, Formulas &host) {
  const Program &program = work.program;
  const ForwardConfig &config = work.config;
  KernelBuilder b(module, work.name, host);
  b.kernel.setResidents(config.residents);
  b.kernel.setAwaitsCaller(work.list != nullptr);
  Host blocks = min(work.mostItems(), host[Quantity::Multiprocessors] * config.residents);

  ForwardPipeline shared(b, program, config);
  Logits logits(b, program, Direction::Forward, attn::Axis::Q, shared.tables, shared.diagonals);
  ForwardRole role(b, work, shared, logits);
  ForwardProducers producers(role);
  auto *mainLoop = program.isFp8() ? runForwardLoopE4m3 : runForwardLoop16Bit;

  RegisterBudget registers = config.registers(program);
  std::optional many = registers.request(registers.computing()),
                few = registers.request(registers.loading());
  // The roles that a block needs first come last, which puts their code at the front.
  if (config.finishes)
    b.role("finish", tile::kWarpgroupWarps, 1, registers.finishing(),
           [&](const Expr &warp) { runFinisher(role, warp, blocks); });
  if (config.isWide()) {
    few = WideLoop::kLoadingRegisters;
    WideLoop(role).addRoles();
  } else {
    b.role("compute", config.warpgroups(), tile::kWarpgroupWarps, many,
           [&](const Expr &warpgroup) { mainLoop(role, warpgroup); });
  }
  if (config.byteStages > 0 && !config.isWide())
    b.role("widen", 1, tile::kWarpgroupWarps, registers.widening(),
           [&](const Expr &) { producers.widen(); });
  b.role("hand out work", 1, 1, few, [&](const Expr &) { producers.schedule(blocks); });
  for (ArrayRef<const TileRing *> rings : shared.loads())
    b.role(("load " + titleOf(rings.front()->matrix)).str(), 1, 1, few,
           [&](const Expr &) { producers.load(rings); });
  if (config.finishes)
    b.role("prefetch", 1, 1, few, [&](const Expr &) { producers.prefetch(); }).setGuesses(true);
  return b.finish(Kernel::Stage::Attention, blocks, true);
}

} // namespace

const ForwardSchedule kWgmmaForward{.needs = kWarpSpecialised,
                                    .isPersistent = true,
                                    .splitsWarpgroups = true,
                                    .takesBits = true,
                                    .measure = measure,
                                    .build = build};
const ForwardSchedule kWgmmaWideForward{.needs = kWarpSpecialised,
                                        .isPersistent = true,
                                        .splitsWarpgroups = false,
                                        .takesBits = false,
                                        .measure = measure,
                                        .build = build};

} // namespace attnc
