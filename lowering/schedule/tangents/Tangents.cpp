#include "lowering/schedule/tangents/Tangents.h"

#include "lowering/schedule/guards/IndexChecks.h"

namespace attnc {

Host addTangentKernels(ModuleOp module, const Program &program, const Program *audit,
                       const SoloConfig &config, Formulas &host, Variant &variant) {
  std::vector<Kernel> &kernels = variant.kernels;
  // The plan's kernels zero a ticket counter at the start of the workspace.
  Regions planMemory{host[Quantity::PlanAddress]}, workspace{host[Quantity::WorkspaceAddress], 128};
  Plan plan(program, attn::Axis::Q, config.tiles(), false, host, planMemory);
  variant.plan = describePlans(program, plan, planMemory, host);
  if (plan.isNeeded)
    addPlanKernels(module, "plan", program, plan, host, kernels);
  WorkOrder order(plan, host, host[Quantity::Heads] * tangentSlicesOf(program).count);
  order.require(variant, host);

  Faults faults(program, audit, variant);
  faults.checkedResults = {Role::Out, Role::DOut, Role::Lse, Role::DLse};
  TangentWork work{program, config, plan, order, faults};
  kernels.push_back((config.onWgmma ? buildHopperTangents : buildMmaTangents)(module, work, host));
  RepairedResults results{{faults.checkedResults.begin(), faults.checkedResults.end()},
                          tile::kMmaRows,
                          faults.dependOnScores(),
                          std::bind_front(recomputeTangents, work)};
  kernels.push_back(
      buildRepairKernel(module, "repair", program, faults, results, 1, nullptr, host));
  if (audit)
    addIndexChecks(module, faults, plan.blockTable, host, workspace, kernels);
  return workspace.bytes;
}

} // namespace attnc
