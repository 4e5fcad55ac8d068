#include "lowering/schedule/forward/Forward.h"

#include "lowering/schedule/forward/ByBlocks.h"
#include "lowering/schedule/forward/ListRoutes.h"
#include "lowering/schedule/forward/SlowForward.h"
#include "lowering/schedule/forward/SplitMerge.h"
#include "lowering/schedule/guards/IndexChecks.h"
#include "lowering/schedule/guards/Repair.h"
#include "lowering/schedule/operands/Latent.h"
#include "lowering/schedule/operands/QueryTail.h"
#include "lowering/schedule/program/Logits.h"
#include "lowering/schedule/work/HeadTiles.h"

namespace attnc {

Tickets ForwardWork::tickets(const Host &blocks, Formulas &host) const {
  if (list)
    return list->tickets(blocks);
  if (tileLists)
    return tileLists->tickets(blocks);
  return order.tickets(blocks, host[Quantity::WorkspaceAddress]);
}

Expr ForwardWork::items(KernelBuilder &b) const {
  if (list)
    return list->items(b);
  Expr count = b.arg32(unlistedItems());
  return tileLists ? select(tileLists->route.goesByBlocks(b), 0, count) : count;
}

Exprs ForwardWork::rowTermsOf(KernelBuilder &b, const Logits &logits, const WorkItem &item,
                              const Rows &rows) const {
  Exprs terms = logits.rowTerms(rows);
  if (loadsClasses())
    terms.insert(terms.begin(), tileLists->classesOf(b, item, rows));
  return terms;
}

Site ForwardWork::siteOf(KernelBuilder &b, const WorkItem &item) const {
  Site site = plan.siteOf(item.sequence, item.head);
  if (tileLists)
    site.listed = tileLists->keysOf(b, item);
  return site;
}

TileSource::Tile ForwardWork::listedTile(KernelBuilder &b, const WorkItem &item, const Expr &first,
                                         const Expr &slots) const {
  ListedKeys listed = tileLists->keysOf(b, item);
  if (program.gathersKeys)
    return {first, slots, tileLists->isPartial(b), listed};
  // A tile without keys must lie past the end of the sequence.
  const Expr &keys = item.sequence.kv.length;
  Expr key = listed.keyAt(first, 0) / config.tiles.blockN * config.tiles.blockN;
  return {select(slots > 0, key, max(keys, 1)), min(slots, keys - key), tileLists->isPartial(b)};
}

/// Each of a call's two possible takers, combined by `choose`.
static WorkList::Taker takerOf(const Program &program, const ForwardConfig &x,
                               const ForwardConfig &y,
                               function_ref<Host(const Host &, const Host &)> choose) {
  return {choose(x.tiles.blockM, y.tiles.blockM),
          choose(x.itemsPerTile(program), y.itemsPerTile(program)),
          choose(x.residents, y.residents), x.isWide() ? 2 : 1};
}

Host addForwardKernels(ModuleOp module, const Program &program, const Program *audit,
                       const ForwardConfigs &configs, Formulas &host, Variant &variant) {
  const ForwardConfig &config = configs.general, &forShort = configs.forShort.value_or(config);
  Regions planMemory{host[Quantity::PlanAddress]}, workspace{host[Quantity::WorkspaceAddress]};
  Plan plan = program.listsKeys
                  ? Plan(program, attn::Axis::Q, config.tiles, host)
                  : Plan(program, attn::Axis::Q, config.tiles,
                         config.schedule->takesBits && !program.decodes(), host, planMemory);
  std::unique_ptr<TileLists> tileLists;
  std::unique_ptr<ByBlocks> byBlocks;
  ListRoute route;
  // The other routes take keys in their own order.
  Program ungathered = program;
  ungathered.gathersKeys = false;
  if (program.listsKeys) {
    if (configs.pieceKeys)
      byBlocks = std::make_unique<ByBlocks>(ungathered, *configs.pieceKeys, host);
    route = chooseRoute(program, configs, byBlocks ? &byBlocks->lists : nullptr, planMemory, host);
    tileLists = std::make_unique<TileLists>(
        program, audit, config.tiles, config.itemsPerTile(program),
        host[Quantity::Multiprocessors] * config.residents, host, planMemory, workspace, route);
    plan.isNeeded = false;
    plan.blockTable = tileLists->table();
  }
  if (route.survey) {
    // A call has one form of the lists or the other.
    Regions instead{planMemory.address};
    instead.reserve(ListSurvey::kBytes);
    byBlocks->reserve(*route.survey, instead, workspace, host);
    planMemory.bytes = max(planMemory.bytes, instead.bytes);
    plan.blockTable = byBlocks->lists.tableBeside(plan.blockTable);
  }
  variant.plan = describePlans(program, plan, planMemory, host);
  HeadPacking packing(plan, host, tileLists || Logits::allowsSharedTiles(program),
                      config.itemsPerTile(program), config.schedule->isPersistent);
  WorkOrder order(plan, host, packing.columnsPerSequence);
  order.require(variant, host);
  if (tileLists) {
    packing.rowBits = tileLists->rowBits;
    tileLists->describe(variant, host);
    if (byBlocks)
      variant.kernels.push_back(tileLists->buildSurvey(module, host));
    variant.kernels.push_back(tileLists->buildKernel(module, "plan_lists", host));
    if (byBlocks) {
      byBlocks->lists.describe(variant, host);
      variant.kernels.push_back(byBlocks->lists.buildKernel(module, "plan_blocks", host));
    }
  } else if (plan.isNeeded) {
    addPlanKernels(module, "plan", program, plan, host, variant.kernels,
                   program.decodes() ? PlanUse::Lengths : PlanUse::Order);
  }

  Host allShort = configs.forShort ? host[Quantity::QLen] < kMostDecodeQueries + 1 : 0;
  // Either way, the workspace starts with the ticket counter in a cache line of its own.
  std::unique_ptr<WorkList> list;
  bool takesTickets = config.schedule->isPersistent && !program.decodes() && !tileLists;
  if (program.decodes())
    variant.decodeTiles = forShort.tiles;
  if (program.decodes() && !tileLists) {
    list = std::make_unique<WorkList>(
        program, plan,
        takerOf(program, forShort, config,
                [&](const Host &x, const Host &y) { return select(allShort, x, y); }),
        takerOf(program, forShort, config, [](const Host &x, const Host &y) { return max(x, y); }),
        config.schedule->isPersistent, host, workspace);
    list->describe(variant, host);
    if (!list->isEven)
      variant.kernels.push_back(list->buildKernel(module, host));
  } else if (plan.isNeeded) {
    workspace.reserve(128);
  } else if (takesTickets) {
    // Small calls need no workspace at all. This count is never lower in a larger call.
    Host mostItems = HeadTiles{plan.outer}.count(host) * config.itemsPerTile(program);
    workspace.reserve((host[Quantity::Multiprocessors] < mostItems) * 128);
  }

  Quantised quantised(program, plan, host, workspace);
  addQuantisers(module, quantised, host, workspace, variant);
  quantised.replaceInputs(host);
  if (takesQueryTail(program) && !program.readsQueryTail)
    variant.kernels.push_back(buildQueryJoin(module, program, host, workspace));

  Faults faults(program, audit, variant);
  auto addAttention = [&](StringRef name, const ForwardConfig &with, const Host &isChosen,
                          bool isForShort) {
    ForwardWork work{name,       program,         with,      plan,
                     packing,    order,           quantised, faults,
                     list.get(), tileLists.get(), isChosen,  isForShort};
    variant.kernels.push_back(with.schedule->build(module, work, host));
    variant.kernels.back().hasDecodeTiles = isForShort;
  };
  // The plan's kernels zero the counter too, if they run.
  if (takesTickets)
    variant.kernels.push_back(buildResetKernel(
        module, order.takesWaves * (plan.isNeeded ? host[Quantity::PlanIsGiven] : 1), host));
  Host isLatent = configs.forLatent ? valuesAreKeys(program, host) : 0;
  addAttention("forward", config, 1 - allShort - isLatent - route.isDense, false);
  if (configs.forShort)
    addAttention("decode", forShort, allShort, true);
  if (configs.forLatent)
    addAttention("latent", *configs.forLatent, isLatent, false);
  if (configs.forDense) {
    const ForwardConfig &dense = *configs.forDense;
    Plan tiling(ungathered, attn::Axis::Q, dense.tiles, host);
    tiling.isNeeded = false;
    tiling.blockTable = plan.blockTable;
    TileLists lists = tileLists->onDenseRoute(dense.tiles);
    variant.kernels.push_back(
        dense.schedule->build(module,
                              {"forward_dense", ungathered, dense, tiling, packing, order,
                               quantised, faults, nullptr, &lists, route.isDense, false},
                              host));
  }
  if (byBlocks) {
    variant.rounds = byBlocks->lists.rounds.in(host);
    variant.kernels.push_back(byBlocks->buildPass(module, host));
    variant.kernels.push_back(byBlocks->buildMerge(module, host));
  }
  Host isUnfinished = forShort.finishes ? 1 - allShort : 1;
  if (list)
    variant.kernels.push_back(buildSplitMerge(module, program, *list, isUnfinished, host));
  if (tileLists && program.decodes())
    variant.kernels.push_back(buildSplitMerge(module, program, *tileLists, host));
  if (needsRepair(program)) {
    // The slow path does not quantise.
    if (program.isQuantised())
      quantised.restoreInputs(host);
    RepairedResults results = forwardResults(program, plan, faults);
    if (tileLists)
      results.sharedTile = {tileLists->queriesPerTile, tileLists->headsPerTile};
    if (configs.forDense)
      results.tileRows = configs.forDense->tiles.blockM;
    if (byBlocks)
      results.isFlagged = std::bind_front(&ByBlocks::isSpoilt, byBlocks.get());
    variant.kernels.push_back(
        buildRepairKernel(module, "repair", program, faults, results, isUnfinished, nullptr, host));
  }
  if (audit)
    addIndexChecks(module, faults, plan.blockTable, host, workspace, variant.kernels);
  return workspace.bytes;
}

} // namespace attnc
