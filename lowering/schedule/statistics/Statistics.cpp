#include "lowering/schedule/statistics/Statistics.h"

#include "lowering/schedule/guards/IndexChecks.h"
#include "lowering/schedule/statistics/TileWeights.h"

namespace attnc {

Host addStatisticsKernels(ModuleOp module, const Program &program, const Program *audit,
                          const SoloConfig &config, Formulas &host, Variant &variant) {
  std::vector<Kernel> &kernels = variant.kernels;
  Regions planMemory{host[Quantity::PlanAddress]}, workspace{host[Quantity::WorkspaceAddress]};
  Plan plan = program.mask ? Plan(program, attn::Axis::Q, config.tiles(), false, host, planMemory)
                           : Plan(program, attn::Axis::Q, config.tiles(), host);
  plan.isNeeded = program.mask;
  variant.plan = describePlans(program, plan, planMemory, host);
  if (plan.isNeeded)
    addPlanKernels(module, "plan", program, plan, host, kernels, PlanUse::Classes);

  Quantised widened(program, plan, host, workspace);
  addQuantisers(module, widened, host, workspace, variant);
  widened.replaceInputs(host);
  RowBase::reserve(host, workspace);
  Pooling pooling(config, host, workspace);
  variant.rounds = pooling.rounds.in(host);
  variant.requirements.push_back({pooling.bands.in(host), int64_t{1} << 30,
                                  "bands of queries for its statistics; the limit is 2^30"});
  variant.requirements.push_back({pooling.tiles().in(host), int64_t{1} << 30,
                                  "tiles in one block of its statistics; the limit is 2^30"});

  Faults faults(program, audit, variant);
  faults.checkedResults = {Role::RowBases};
  StatisticsWork work{program, config, plan, faults, pooling};
  kernels.push_back(buildRowKernel(module, work, host));
  if (audit)
    addIndexChecks(module, faults, plan.blockTable, host, workspace, kernels);
  kernels.push_back(buildPoolKernel(module, work, host));
  addTopKernels(module, work, host, kernels);
  kernels.push_back(buildFaultKernel(module, work, host));
  return workspace.bytes;
}

} // namespace attnc
