#include "lowering/routes/SideRoute.h"

#include "lowering/schedule/program/Sequence.h"

namespace attnc {

bool SideRoute::canJoin(const Scheduled &main, const Scheduled &side) {
  auto hasRounds = [](const Scheduled &x) {
    return llvm::any_of(x.variant.kernels,
                        [](const Kernel &kernel) { return kernel.stage == Kernel::Stage::Round; });
  };
  return main.ptxTarget.name() == side.ptxTarget.name() && !hasRounds(main) && !hasRounds(side);
}

SideRoute::SideRoute(Scheduled &main, Scheduled side, function_ref<Host(Formulas &)> isLarge)
    : main(main), side(std::move(side)) {
  // Each is listed once, so they keep their ids.
  for (const Formula &formula : main.variant.formulas)
    host.add(formula);
  this->isLarge = isLarge(host);
  Known known;
  Host shared = max(Host(host, main.variant.workspaceBytes),
                    import(this->side.variant.workspaceBytes, known));
  workspace = {host[Quantity::WorkspaceAddress], roundUp(shared, 128)};
}

Host SideRoute::import(FormulaId id, Known &known) {
  const Formula &formula = side.variant.formulas[id];
  if (auto found = known.find(formula); found != known.end())
    return found->second;
  if (formula.kind < Formula::Kind::Add)
    return {host, host.add(formula)};
  // In this order, so that every compiler lists them alike.
  Host x = import(static_cast<FormulaId>(formula.a), known);
  Host y = import(static_cast<FormulaId>(formula.b), known);
  return known[formula] = Host::combined(formula.kind, x, y);
}

Host SideRoute::join(StringRef prefix, Host isWanted, int64_t mostPlanBytes, Known known) {
  auto quantity = [](Quantity which) {
    return Formula{Formula::Kind::Quantity, static_cast<int64_t>(which)};
  };
  known[quantity(Quantity::PlanIsGiven)] = 0;
  Host planBytes = import(side.variant.plan.bytes, known);
  known[quantity(Quantity::PlanAddress)] = workspace.reserve(min(planBytes, mostPlanBytes));
  isWanted = isWanted * (planBytes < mostPlanBytes + 1);
  // Nothing of it belongs in a plan that the caller keeps, which is filled without a workspace.
  isWanted = isWanted * isLarge * (0 < host[Quantity::WorkspaceAddress]);
  for (const Requirement &requirement : side.variant.requirements)
    isWanted = isWanted * (import(requirement.value, known) < requirement.limit + 1);
  // Positions in device memory may be faults, which only the main route can report.
  isWanted = isWanted * (1 - hasPositionsOnDevice(host));

  auto translate = [&](FormulaId &id) { id = import(id, known).in(host); };
  for (auto [op, kernel] :
       llvm::zip_equal(side.kernels->getOps<tile::KernelOp>(), side.variant.kernels)) {
    op.setSymName(kernel.name = prefix.str() + kernel.name);
    // Like a list of work, the plan is then made by the call itself.
    if (kernel.plans())
      kernel.stage = Kernel::Stage::List;
    kernel.blocks = (import(kernel.blocks, known) * isWanted).in(host);
    for (Argument &argument : kernel.arguments)
      if (argument.kind != Argument::Kind::TensorMap)
        translate(argument.source);
    for (TensorMapOf<FormulaId> &map : kernel.tensorMaps) {
      translate(map.address);
      llvm::for_each(map.sizes, translate);
      llvm::for_each(map.box, translate);
      llvm::for_each(map.strides, translate);
    }
  }
  Block &body = *main.kernels->getBody();
  body.getOperations().splice(body.begin(), side.kernels->getBody()->getOperations());
  std::vector<Kernel> &kernels = main.variant.kernels;
  kernels.insert(kernels.begin(), side.variant.kernels.begin(), side.variant.kernels.end());
  return isWanted;
}

void SideRoute::forEachKernel(function_ref<void(tile::KernelOp, Kernel &, bool)> visit) {
  size_t index = 0;
  for (auto [op, kernel] :
       llvm::zip(main.kernels->getOps<tile::KernelOp>(), main.variant.kernels)) {
    bool isOfSide = index++ < side.variant.kernels.size();
    if (isOfSide || (!kernel.plans() && !kernel.name.starts_with("check_")))
      visit(op, kernel, isOfSide);
  }
}

void SideRoute::finish(ArrayRef<Kernel> first) {
  Block &body = *main.kernels->getBody();
  for (size_t moved = 0; moved < first.size(); ++moved)
    body.back().moveBefore(&body.front());
  Variant &variant = main.variant;
  variant.kernels.insert(variant.kernels.begin(), first.begin(), first.end());
  variant.workspaceBytes =
      select(isLarge, workspace.bytes, Host(host, variant.workspaceBytes)).in(host);
  variant.formulas = host.all();
  main.ptxTarget.admit(*main.kernels);
}

} // namespace attnc
