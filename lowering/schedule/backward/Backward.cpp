#include "lowering/schedule/backward/Backward.h"

#include "lowering/schedule/backward/StoredBackward.h"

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
    parts.emplace_back(pass.holdsKeys() ? Role::DK : Role::DQ, plan.outer, pass.slices(program, 0));
  if (pass.givesSecond)
    parts.emplace_back(Role::DV, plan.outer, pass.slices(program, 1));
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

void BackwardWork::store(KernelBuilder &b, const WorkItem &item, const Expr &firstRow,
                         const Expr &slice, const Expr &first, const Expr &second,
                         Value staging) const {
  Expr head = headOf(item, pass.axis);
  auto sumsOf = [&](const GradientSums &of) { return of.gradient == Role::DV ? second : first; };
  auto storeParts = [&] {
    for (const GradientSums &of : parts)
      of.store(b, sumsOf(of),
               of.addressOf(b, item.sequence, head, firstRow, item.part) +
                   (slice * (of.slices.width / tile::kSumsBlock * tile::kSumsBlockBytes)).i64());
  };
  b.when(b.arg32(splits) > 1, {}, storeParts, [&] {
    for (const GradientSums &of : parts)
      storeGradient(b, program, of.gradient, item.sequence, head, firstRow, of.slices, slice,
                    sumsOf(of), staging);
  });
}

Host addBackwardKernels(ModuleOp module, const Program &program, const BackwardConfig &config,
                        Formulas &host, Variant &variant) {
  std::vector<Kernel> &kernels = variant.kernels;
  ArrayRef<BackwardPass> passes = config.passes;
  bool addsDq = !passes.empty() && passes.front().addsDq;
  Regions planMemory{host[Quantity::PlanAddress]};
  SmallVector<Plan, 2> plans = {Plan(program, attn::Axis::Kv, config.tiles(), host, planMemory)};
  if (!addsDq)
    plans.emplace_back(program, attn::Axis::Q,
                       passes.empty() ? config.tiles() : passes.back().tiles, host, planMemory);
  for (const Plan &plan : plans)
    if (plan.isNeeded)
      addPlanKernels(module, plan.outer.axis == attn::Axis::Q ? "plan_dq" : "plan_dk", program,
                     nullptr, plan, host, kernels);
  variant.plan = describePlans(program, plans, planMemory, host);

  constexpr int64_t kCacheLine = 128;
  Regions workspace{host[Quantity::WorkspaceAddress]};
  // The plan's kernels zero the first counter, even where no pass takes tickets.
  SmallVector<Host> counters = {workspace.reserve(kCacheLine)};
  while (counters.size() < passes.size())
    counters.push_back(workspace.reserve(kCacheLine));
  std::optional<GradientSums> dq;
  if (addsDq) {
    dq.emplace(Role::DQ, plans.front().inner, passes.front().slices(program, 0));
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

  if (passes.empty())
    addStoredKernels(module, {program, plans.front(), plans.back(), deltas, learned}, workspace,
                     host, variant);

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

    WorkOrder order(plan, host,
                    HeadTiles{plan.outer}.heads(host) * splitting.splits *
                        pass.sliceCount(program));
    order.require(variant, host);
    BackwardWork work{program, pass,   plan,    order, splitting.splits,
                      counter, deltas, learned, parts, dq ? &*dq : nullptr};
    kernels.push_back(
        (pass.isPortable ? buildMmaBackward : buildHopperBackward)(module, work, host));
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
