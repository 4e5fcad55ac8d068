// A backward pass on wgmma, assembled from its parts.
#include "lowering/schedule/backward/MainLoop.h"
#include "lowering/schedule/backward/Producers.h"

namespace attnc {

namespace {

SharedUse measure(const Program &program, const BackwardPass &pass) {
  return measureShared(program.dtype().getContext(),
                       [&](KernelBuilder &b) { BackwardPipeline shared(b, program, pass); });
}

Kernel build(ModuleOp module, const BackwardWork &work, Formulas &host) {
  const Program &program = work.program;
  const BackwardPass &pass = work.pass;
  KernelBuilder b(module, pass.name(), host);
  b.kernel.setResidents(pass.residents);
  Host blocks = min(work.order.items, host[Quantity::Multiprocessors] * pass.residents);

  BackwardPipeline shared(b, program, pass);
  ScoreGradients gradients(b, program, pass.axis, shared.ofProgram, work.learned, pass.givesFirst);
  if (!pass.holdsKeys() && work.totals)
    gradients.passSums = work.totals->sumsOfPass(b, gradients.logits);
  else if (pass.givesFirst && !work.learned.route.byKeys.empty())
    gradients.passSums = sumsByKeys(b, program, gradients.logits, work.learned,
                                    shared.skewed ? &*shared.skewed : nullptr);
  BackwardRole role(b, work, shared, gradients);
  BackwardProducers producers(role);
  auto *mainLoop = !pass.addsDq  ? runPlainBackwardLoop
                   : pass.isWide ? runWideBackwardLoop
                                 : runFusedBackwardLoop;

  RegisterBudget registers = pass.registers(program);
  std::optional many = registers.request(registers.computing()),
                few = registers.request(registers.loading());
  b.role("compute", pass.warpgroups(), tile::kWarpgroupWarps, many,
         [&](const Expr &warpgroup) { mainLoop(role, warpgroup); });
  b.role("hand out work", 1, 1, few, [&](const Expr &) { producers.schedule(blocks); });
  b.role("load first stream", 1, 1, few, [&](const Expr &) { producers.load(shared.streams[0]); });
  b.role("load second stream", 1, 1, few, [&](const Expr &) { producers.load(shared.streams[1]); });
  b.role("describe tiles", 1, 1, few, [&](const Expr &) { producers.describeTiles(); });
  return b.finish(Kernel::Stage::Attention, blocks, true);
}

} // namespace

const BackwardSchedule kWgmmaBackward{.needs = kWarpSpecialised,
                                      .isPersistent = true,
                                      .splitsWarpgroups = true,
                                      .takesBits = true,
                                      .measure = measure,
                                      .build = build};

} // namespace attnc
