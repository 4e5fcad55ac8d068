#include "lowering/schedule/backward/Backward.h"

#include "lowering/schedule/backward/LearnedPairs.h"
#include "lowering/schedule/backward/LearnedPasses.h"
#include "lowering/schedule/backward/RowSums.h"
#include "lowering/schedule/backward/SlowBackward.h"
#include "lowering/schedule/backward/Splitting.h"
#include "lowering/schedule/backward/StoredBackward.h"
#include "lowering/schedule/guards/Repair.h"
#include "runtime/Error.h"

#include <numeric>

namespace attnc {
namespace {

constexpr int64_t kCacheLine = 128;

/// The first pass reports four magnitudes for each row that it holds, head and part. A sink, and a
/// read by queries, reports one for each query.
Host measurementsOf(const Program &program, const LearnedRoute &route, const Plan &first,
                    const Host &splits, Formulas &host) {
  HostOperand q = host[Role::Q];
  // An order's padding reports only zeros.
  return q.size(0) * q.size(1) *
         (host[AxisRoles::of(first.outer.axis).matrix].size(2) * splits * 4 +
          q.size(2) * (std::ssize(learnedReadsOf(program.sink)) + std::ssize(route.byQueries)));
}

/// By keys and by queries: first those of stored tiles, then those of passes.
struct Plans {
  Plans(const Program &program, const BackwardConfig &config, Formulas &host)
      : memory{host[Quantity::PlanAddress]}, firstOfPasses(config.stored ? 2 : 0) {
    auto add = [&](attn::Axis axis, const Tiles &tiles, bool takesBits) {
      all.emplace_back(program, axis, tiles, takesBits, host, memory);
    };
    if (config.stored) {
      add(attn::Axis::Kv, config.tiles(), false);
      add(attn::Axis::Q, config.tiles(), true);
    }
    if (config.passes.empty())
      return;
    bool takesBits = config.passes.front().schedule->takesBits;
    add(attn::Axis::Kv, config.passes.front().tiles, takesBits);
    if (!config.passes.front().addsDq)
      add(attn::Axis::Q, config.passes.back().tiles, takesBits);
  }

  Regions memory;
  SmallVector<Plan, 4> all;
  size_t firstOfPasses;

  const Plan &of(const BackwardPass &pass) const {
    return pass.holdsKeys() ? all[firstOfPasses] : all.back();
  }

  /// What divides the tiles of every plan.
  int64_t commonTile(attn::Axis axis) const {
    int64_t rows = 0;
    for (const Plan &plan : all)
      rows = std::gcd(rows, plan.along(axis).block);
    return rows;
  }

  void addKernels(ModuleOp module, const Program &program, const Host &storesTiles, Formulas &host,
                  std::vector<Kernel> &kernels) const {
    // A plan that the caller keeps must serve either way.
    Host isKept = firstOfPasses > 0 ? Plan::isKept(host) : 1;
    for (size_t index = 0; index < all.size() && all[index].isNeeded; ++index) {
      bool isOfStored = index < firstOfPasses;
      std::string prefix = concat(isOfStored ? "plan_stored" : "plan",
                                  all[index].outer.axis == attn::Axis::Q ? "_dq" : "_dk");
      addIf(max(isKept, isOfStored ? storesTiles : 1 - storesTiles), kernels, host,
            [&] { addPlanKernels(module, prefix, program, all[index], host, kernels); });
    }
  }
};

} // namespace

void addIf(const Host &condition, std::vector<Kernel> &kernels, Formulas &host,
           function_ref<void()> add) {
  size_t first = kernels.size();
  add();
  for (Kernel &kernel : llvm::drop_begin(kernels, first))
    kernel.blocks = (Host(host, kernel.blocks) * condition).in(host);
}

Regions startWorkspace(Formulas &host) { return {host[Quantity::WorkspaceAddress], kCacheLine}; }

Host addBackwardKernels(ModuleOp module, const Program &program, const BackwardConfig &config,
                        Regions workspace, Formulas &host, Variant &variant) {
  std::vector<Kernel> &kernels = variant.kernels;
  SmallVector<BackwardPass> passes = config.passes;
  LearnedRoute route = learnedRouteOf(program, passes.empty() ? nullptr : passes.front().schedule);
  if (route.startsWithQueries())
    std::ranges::rotate(passes, passes.end() - 1);
  bool addsDq = !passes.empty() && passes.front().addsDq;
  Plans plans(program, config, host);
  variant.plan = describePlans(program, plans.all, plans.memory, host);

  // The plan's kernels zero the first counter, even where no pass takes tickets.
  SmallVector<Host> counters = {workspace.address};
  while (counters.size() < std::max<size_t>(passes.size(), config.stored ? 2 : 1))
    counters.push_back(workspace.reserve(kCacheLine));

  Deltas deltas(program, route, host, workspace);
  const Plan &first = route.startsWithQueries() ? plans.all.back() : plans.all[0];
  Host mostSplits =
      passes.empty() ? 1 : Splitting(program, passes.front(), first, 0, host).splits.count;
  LearnedSums learned(program, route, measurementsOf(program, route, first, mostSplits, host), host,
                      workspace);
  std::optional<RowTotals> totals;
  if (route.startsWithQueries()) {
    Splitting splitting(program, passes.front(), first, 0, host);
    totals.emplace(program, learned, deltas, first.outer, splitting.splits.count,
                   splitting.reservedTiles, host, workspace);
  }

  // A call has either stored tiles or the sums of passes in the rest of the workspace.
  workspace.bytes = roundUp(workspace.bytes, kCacheLine);
  std::optional<Rounds> rounds;
  Regions ofStored = workspace;
  Host storesTiles = 0;
  if (config.stored) {
    rounds.emplace(plans.all[1], measureUnfinishedSums(program, plans.all[0]), !passes.empty(),
                   ofStored, host);
    storesTiles = passes.empty() ? 1 : rounds->arePreferred * (host[Quantity::Splits] < 1);
    variant.rounds = select(storesTiles, rounds->count(), 1).in(host);
  }
  plans.addKernels(module, program, storesTiles, host, kernels);

  std::optional<GradientSums> dq;
  Host dqBytes = 0;
  if (addsDq) {
    Tiling tiling = plans.of(passes.front()).inner;
    if (passes.front().schedule == &kWgmmaBackward)
      tiling.block = tile::kSumsBlock;
    dq.emplace(Role::DQ, tiling, passes.front().slices(program, 0));
    dq->isUsed = 1 - storesTiles;
    dqBytes = dq->tiles.count(host) * dq->tileBytes();
    dq->address = workspace.reserve(dqBytes);
    variant.requirements.push_back(
        {dq->tiles.count(host).in(host), int64_t{1} << 30, "tiles of queries; the limit is 2^30"});
  }
  kernels.push_back(deltas.buildKernel(module, program, counters, dq ? &*dq : nullptr, host));
  const Plan &ofPasses = plans.all[passes.empty() ? 0 : plans.firstOfPasses];
  // A call fills the table of block lists of only one of the two.
  BlockTable blockTable = ofPasses.blockTable;
  blockTable.address = select(storesTiles, plans.all[0].blockTable.address, blockTable.address);
  if (deltas.matter)
    kernels.push_back(buildRowSumsKernel(
        module, {program, deltas, {plans.all.data(), &ofPasses}, storesTiles, blockTable}, host));
  learned.addClearingKernel(module, kernels);
  if (!totals)
    learned.addSinkKernel(module, deltas, /*measures=*/true, kernels);

  if (config.stored && rounds) {
    StoredWork work{program, plans.all[0], plans.all[1], *rounds, deltas, learned, counters};
    addIf(storesTiles, kernels, host, [&] {
      kernels.push_back(buildStoredTiles(module, work, *config.stored, host));
      kernels.push_back(buildStoredGemm(module, work, host));
    });
  }

  // Each pass has rounded its parts before the next needs the memory.
  Host beforeParts = roundUp(workspace.bytes, kCacheLine);
  Host partsAddress = workspace.address + beforeParts, partsBytes = 0;
  for (auto [pass, counter] : llvm::zip(passes, counters)) {
    const Plan &plan = plans.of(pass);
    Splitting splitting(program, pass, plan, dqBytes, host);
    partsBytes = max(partsBytes, splitting.place(partsAddress));

    // A tile of keys that meets several heads streams the queries of them all.
    std::optional<Host> takesBands;
    if (pass.holdsKeys())
      takesBands = 1 < splitting.splits.headsOfPart;
    WorkOrder order(plan, host,
                    HeadTiles{plan.outer}.heads(host) * splitting.splits.count *
                        pass.sliceCount(program),
                    takesBands);
    order.require(variant, host);
    BackwardWork work{program,
                      pass,
                      plan,
                      order,
                      splitting.splits,
                      counter,
                      deltas,
                      learned,
                      splitting.parts,
                      dq ? &*dq : nullptr,
                      totals ? &*totals : nullptr};
    addIf(1 - storesTiles, kernels, host, [&] {
      kernels.push_back(pass.schedule->build(module, work, host));
      if (dq && pass.addsDq)
        splitting.parts.push_back(*dq);
      Host hasManyParts = kPartsAtOnce < splitting.splits.count;
      for (bool isForMany : {false, true})
        addIf(isForMany ? hasManyParts : 1 - hasManyParts, kernels, host, [&] {
          kernels.push_back(buildRoundingKernel(module, program, splitting.parts, host, isForMany));
        });
    });
    if (totals && !pass.holdsKeys()) {
      kernels.push_back(totals->buildCorrectingKernel(module));
      learned.addSinkKernel(module, deltas, /*measures=*/true, kernels);
    }
  }

  for (attn::FetchOp read : route.pairs) {
    Regions memory{partsAddress};
    PairTiles tiles(program, read, memory, host);
    partsBytes = max(partsBytes, memory.bytes);
    kernels.push_back(buildPairKernel(module, program, tiles, plans.all[0], deltas, host));
    kernels.push_back(tiles.buildJoiningKernel(module));
  }
  if (totals)
    totals->addAddingKernel(module, kernels);
  learned.addSinkKernel(module, deltas, /*measures=*/false, kernels);
  Faults faults(program, nullptr, variant);
  if (needsRepair(program))
    kernels.push_back(
        buildBackwardRepair(module,
                            {program, faults, deltas, learned, blockTable,
                             plans.commonTile(attn::Axis::Q), plans.commonTile(attn::Axis::Kv)},
                            host));
  learned.addStoringKernels(module, kernels);
  return max(beforeParts + partsBytes, ofStored.bytes);
}

} // namespace attnc
