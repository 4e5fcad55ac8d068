#include "lowering/schedule/Backward.h"

namespace attnc {
namespace {

/// How the work on each tile of rows is divided among blocks.
struct Splitting {
  Splitting(const Plan &plan, Formulas &host) {
    // Below two waves of work, aim at four; but a part must be long enough to pay for its sums.
    constexpr int64_t kFewestTiles = 16;
    Host multiprocessors = host[Quantity::Multiprocessors], given = host[Quantity::Splits];
    Host items = HeadTiles{plan.outer}.count(host), most = 4 * multiprocessors;
    Host tiles = (plan.outer.axis == attn::Axis::Q ? 1 : groupSize(host)) *
                 ceilDiv(host[lengthAlong(plan.inner.axis)], plan.inner.block);
    Host chosen = select(items < 2 * multiprocessors, min(most / items, tiles / kFewestTiles), 1);
    splits = max(select(0 < given, given, chosen), 1);
    reservedTiles =
        select(0 < given, (1 < given) * given * items, min(most, items * tiles / kFewestTiles));
  }

  Host splits;
  /// Tiles of partial sums: enough for every smaller call too, which may be split further.
  Host reservedTiles;
};

SmallVector<GradientSums, 2> partsOf(const Program &program, const BackwardPass &pass,
                                     const Plan &plan) {
  SmallVector<GradientSums, 2> parts;
  if (pass.givesFirst)
    parts.emplace_back(program, pass.axis == attn::Axis::Q ? Role::DQ : Role::DK, plan.outer);
  if (pass.givesSecond)
    parts.emplace_back(program, Role::DV, plan.outer);
  return parts;
}

/// A pass over keys reports four magnitudes for each key, head and part; a sink one for each query.
Host measurementsOf(const Program &program, const Host &splits, Formulas &host) {
  HostOperand q = host[Role::Q];
  return q.size(0) * q.size(1) *
         (host[Role::K].size(2) * splits * 4 +
          q.size(2) * std::ssize(learnedReadsOf(program.sink)));
}

} // namespace

Host addBackwardKernels(ModuleOp module, const Program &program, ArrayRef<BackwardPass> passes,
                        Formulas &host, Variant &variant) {
  std::vector<Kernel> &kernels = variant.kernels;
  Regions planMemory{host[Quantity::PlanAddress]};
  SmallVector<Plan, 2> plans;
  for (const BackwardPass &pass : passes) {
    if (!plans.empty() && plans.back().outer.axis == pass.axis)
      continue;
    const Plan &plan = plans.emplace_back(program, pass.axis, pass.tiles, host, planMemory);
    if (plan.isNeeded)
      addPlanKernels(module, pass.axis == attn::Axis::Q ? "plan_dq" : "plan_dk", program, nullptr,
                     plan, host, kernels);
  }
  variant.plan = describePlans(program, plans, planMemory, host);

  constexpr int64_t kCacheLine = 128;
  Regions workspace{host[Quantity::WorkspaceAddress]};
  SmallVector<Host> counters =
      llvm::map_to_vector(passes, [&](auto &) { return workspace.reserve(kCacheLine); });
  std::optional<GradientSums> dq;
  if (passes.front().addsDq) {
    dq.emplace(program, Role::DQ, plans.front().inner);
    dq->address = workspace.reserve(dq->tiles.count(host) * dq->tileBytes());
    variant.requirements.push_back(
        {dq->tiles.count(host).in(host), int64_t{1} << 30, "tiles of queries; the limit is 2^30"});
  }
  Deltas deltas(host, workspace);
  LearnedSums learned(program, measurementsOf(program, Splitting(plans.front(), host).splits, host),
                      host, workspace);
  kernels.push_back(deltas.buildKernel(module, program, counters, dq ? &*dq : nullptr, host));
  learned.addClearingKernel(module, kernels);
  learned.addSinkKernel(module, deltas, /*measures=*/true, kernels);

  // Each pass has rounded its parts before the next needs the memory.
  Host partsAddress = workspace.address + roundUp(workspace.bytes, kCacheLine), partsBytes = 0;
  for (auto [pass, counter] : llvm::zip(passes, counters)) {
    const Plan &plan = pass.axis == attn::Axis::Q ? plans.back() : plans.front();
    Splitting splitting(plan, host);
    SmallVector<GradientSums, 2> parts = partsOf(program, pass, plan);
    Regions memory{partsAddress};
    for (GradientSums &sums : parts) {
      sums.parts = splitting.splits;
      sums.address = memory.reserve(splitting.reservedTiles * sums.tileBytes());
    }
    partsBytes = max(partsBytes, memory.bytes);

    WorkOrder order(plan, host, HeadTiles{plan.outer}.heads(host) * splitting.splits);
    order.require(variant, host);
    kernels.push_back(buildHopperBackward(
        module, program, pass,
        {plan, order, splitting.splits, counter, deltas, learned, parts, dq ? &*dq : nullptr},
        host));
    for (const GradientSums &sums : parts)
      kernels.push_back(buildRoundingKernel(module, program, sums, 1 < splitting.splits, host));
  }

  if (dq)
    kernels.push_back(buildRoundingKernel(module, program, *dq, 1, host));
  learned.addSinkKernel(module, deltas, /*measures=*/false, kernels);
  learned.addStoringKernels(module, kernels);
  return roundUp(workspace.bytes, kCacheLine) + partsBytes;
}

} // namespace attnc
