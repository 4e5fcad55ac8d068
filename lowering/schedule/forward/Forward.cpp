#include "lowering/schedule/forward/Forward.h"

#include "lowering/schedule/forward/SlowForward.h"
#include "lowering/schedule/forward/SplitMerge.h"
#include "lowering/schedule/guards/IndexChecks.h"
#include "lowering/schedule/guards/Repair.h"
#include "lowering/schedule/operands/Latent.h"
#include "lowering/schedule/operands/QueryTail.h"
#include "lowering/schedule/program/Logits.h"

namespace attnc {

Tickets ForwardWork::tickets(const Host &blocks, Formulas &host) const {
  if (list)
    return list->tickets(blocks);
  if (tileLists)
    return tileLists->tickets(blocks);
  Tickets tickets = order.tickets(blocks, host[Quantity::WorkspaceAddress]);
  // That spares a small call the launch that resets the counter.
  tickets.takesWaves = order.takesWaves;
  return tickets;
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
  if (program.listsKeys) {
    tileLists = std::make_unique<TileLists>(
        program, audit, config.tiles, config.itemsPerTile(program),
        host[Quantity::Multiprocessors] * config.residents, host, planMemory, workspace);
    plan.isNeeded = false;
    plan.blockTable = tileLists->table();
  }
  variant.plan = describePlans(program, plan, planMemory, host);
  HeadPacking packing(plan, host, tileLists || Logits::allowsSharedTiles(program),
                      config.itemsPerTile(program), config.schedule->isPersistent);
  WorkOrder order(plan, host, packing.columnsPerSequence);
  order.require(variant, host);
  if (tileLists) {
    packing.rowBits = tileLists->rowBits;
    tileLists->describe(variant, host);
    variant.kernels.push_back(tileLists->buildKernel(module, "plan_lists", host));
  } else if (plan.isNeeded) {
    addPlanKernels(module, "plan", program, plan, host, variant.kernels, program.decodes());
  }

  Host allShort = configs.forShort ? host[Quantity::QLen] < kMostDecodeQueries + 1 : 0;
  // Either way, the workspace starts with the ticket counter in a cache line of its own.
  std::unique_ptr<WorkList> list;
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
  if (plan.isNeeded && config.schedule->isPersistent && !list)
    variant.kernels.push_back(buildResetKernel(module, order.takesWaves, host));
  Host isLatent = configs.forLatent ? valuesAreKeys(program, host) : 0;
  addAttention("forward", config, 1 - allShort - isLatent, false);
  if (configs.forShort)
    addAttention("decode", forShort, allShort, true);
  if (configs.forLatent)
    addAttention("latent", *configs.forLatent, isLatent, false);
  Host isUnfinished = forShort.finishes ? 1 - allShort : 1;
  if (list)
    variant.kernels.push_back(buildSplitMerge(module, program, *list, isUnfinished, host));
  if (tileLists && program.decodes())
    variant.kernels.push_back(buildSplitMerge(module, program, *tileLists, host));
  if (needsRepair(program)) {
    RepairedResults results = forwardResults(program, plan, faults);
    if (tileLists)
      results.headsPerTile = tileLists->headsPerTile;
    variant.kernels.push_back(
        buildRepairKernel(module, "repair", program, faults, results, isUnfinished, nullptr, host));
  }
  if (audit)
    addIndexChecks(module, faults, plan.blockTable, host, workspace, variant.kernels);
  return workspace.bytes;
}

} // namespace attnc
