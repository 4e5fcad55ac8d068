#include "runtime/Module.h"

#include "runtime/Arrangement.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "runtime/Proofs.h"

#include <charconv>

namespace attnc {
namespace {

constexpr int64_t kAlignment = 16;

constexpr size_t kBackwardFingerprint = 3;

/// Formulas saturate, but the sums of sizes and addresses here do not.
void checkSize(const char *name, int64_t bytes) {
  if (bytes < 0 || bytes >= int64_t{1} << 56)
    fail(ATTNC_UNSUPPORTED, "the call's ", name, " would have ", withCommas(bytes),
         " bytes, which no device can hold");
}

void checkMemory(const char *name, int64_t address, int64_t available, int64_t needed) {
  if (needed == 0)
    return;
  if (address == 0 || available < needed)
    fail(ATTNC_INVALID_ARGUMENT, "the ", name, " has ", withCommas(address ? available : 0),
         " bytes, but this call needs ", withCommas(needed));
  require(address % kAlignment == 0, "the ", name, "'s address must be a multiple of 16 bytes");
}

void checkPlanMemory(const attnc_plan &plan, int64_t needed) {
  auto available = static_cast<int64_t>(std::min<size_t>(plan.bytes, INT64_MAX));
  checkMemory("plan", addressOf(plan.memory), available, needed);
}

uint64_t hashOf(const Module::Prepared &prepared, const std::vector<FormulaId> &keys,
                uint64_t hash = hashBytes({})) {
  for (FormulaId key : keys) {
    // A word at a time, since each launch with a plan does this.
    hash = (hash ^ static_cast<uint64_t>(prepared.values[key])) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 32;
  }
  return hash;
}

/// The fingerprint and the hashes of the keys. A plan keeps a backward fingerprint after these.
std::array<uint64_t, 3> planIdentity(const Module::Prepared &prepared) {
  const PlanShape &plan = prepared.variant.plan;
  return {plan.fingerprint,
          prepared.forwardShapes ? *prepared.forwardShapes : hashOf(prepared, plan.shapeKeys),
          hashOf(prepared, plan.valueKeys)};
}

/// Never 0. It covers the shapes too, since a plan without tables is not checked.
uint64_t listIdentity(const Module::Prepared &prepared) {
  const PlanShape &plan = prepared.variant.plan;
  return hashOf(prepared, plan.listKeys, hashOf(prepared, plan.shapeKeys, plan.fingerprint)) | 1;
}

std::vector<FormulaId> dependentsOfPlaces(const std::vector<Formula> &formulas) {
  std::vector<bool> depends;
  std::vector<FormulaId> found;
  for (auto [kind, a, b] : formulas) {
    depends.push_back(kind >= Formula::Kind::Add
                          ? depends[a] || depends[b]
                          : kind == Formula::Kind::Quantity &&
                                (a == static_cast<int64_t>(Quantity::PlanAddress) ||
                                 a == static_cast<int64_t>(Quantity::ListAddress)));
    if (depends.back())
      found.push_back(static_cast<FormulaId>(depends.size() - 1));
  }
  return found;
}

/// A portable variant may still use instructions that the first architectures lack.
int32_t firstArchOf(const Bundle &bundle, const Variant &variant) {
  constexpr std::string_view kTarget = ".target sm_";
  int32_t arch = 0;
  if (size_t place = variant.ptx.find(kTarget); place != std::string::npos)
    std::from_chars(&variant.ptx[place + kTarget.size()], std::to_address(variant.ptx.end()), arch);
  return std::max(arch, bundle.problem.firstArch());
}

/// The device's own; else the latest portable one before it, or the earliest after it.
int32_t chooseArch(const Bundle &bundle, const Device &device) {
  std::vector<int32_t> archs = bundle.archs();
  auto serves = [&](int32_t arch, bool mustFit) {
    return arch == device.arch || std::ranges::all_of(bundle.variants, [&](const Variant &variant) {
             return variant.arch != arch ||
                    (variant.isPortable && device.arch >= firstArchOf(bundle, variant) &&
                     (!mustFit || variant.sharedBytes() <= device.sharedLimit));
           });
  };
  int32_t best = std::ranges::min(archs, {}, [&](int32_t arch) {
    return std::tuple(!serves(arch, true), !serves(arch, false), arch > device.arch,
                      std::abs(arch - device.arch));
  });
  if (serves(best, false))
    return best;
  std::string names;
  for (int32_t arch : archs)
    names += concat(names.empty() ? "sm_" : ", sm_", arch);
  fail(ATTNC_UNSUPPORTED, "the bundle was compiled for ", names, ", but ", device.name, " is sm_",
       device.arch);
}

} // namespace

Module::Module(std::shared_ptr<Device> onDevice, std::shared_ptr<const Bundle> ofBundle)
    : device(std::move(onDevice)), bundle(std::move(ofBundle)), arch(chooseArch(*bundle, *device)) {
  for (const Variant &variant : bundle->variants)
    if (variant.arch == arch)
      checkSharedMemory(variant);
  executable = device->load(bundle, arch);
  for (const Variant &variant : executable->variants())
    planAddresses.push_back(dependentsOfPlaces(variant.formulas));
}

void Module::checkSharedMemory(const Variant &variant) const {
  for (const Kernel &kernel : variant.kernels)
    if (kernel.sharedBytes > device->sharedLimit)
      fail(ATTNC_UNSUPPORTED, "kernel ", kernel.name, " needs ", withCommas(kernel.sharedBytes),
           " bytes of shared memory; ", device->name, " allows ", withCommas(device->sharedLimit));
}

int64_t Module::Prepared::workspaceBytes() const {
  return combine(Formula::Kind::Add, values[variant.workspaceBytes], call.plan ? 0 : planBytes());
}

Module::Prepared Module::prepare(const attnc_call *raw, Call::Purpose purpose, Direction direction,
                                 bool needsPlan) const {
  Call call(*bundle, raw, purpose, direction);
  call[Quantity::PlanIsGiven] = call.plan ? 1 : 0;
  int64_t planOffset = 0;
  std::optional<uint64_t> forwardShapes;
  if (call.plan) {
    if (direction == Direction::Backward) {
      Prepared forward = prepare(raw, Call::Purpose::Sizes, Direction::Forward, true);
      planOffset = forward.planBytes();
      forwardShapes = hashOf(forward, forward.variant.plan.shapeKeys);
    }
    call[Quantity::PlanAddress] = addressOf(call.plan->memory) + planOffset;
  }
  needsPlan |= purpose == Call::Purpose::PlanSize || purpose == Call::Purpose::Plan;
  Prepared prepared = chooseVariant(std::move(call), direction, planOffset, needsPlan);
  prepared.forwardShapes = forwardShapes;
  return prepared;
}

Module::Prepared Module::chooseVariant(Call &&call, Direction direction, int64_t planOffset,
                                       bool needsPlan) const {
  call[Quantity::Multiprocessors] = device->multiprocessors;
  std::string refusal;
  const std::vector<Variant> &variants = executable->variants();
  for (size_t index = 0; index < variants.size(); ++index) {
    const Variant &variant = variants[index];
    if (variant.arch != arch || variant.direction != direction || (needsPlan && variant.tinyLen))
      continue;
    if (call.purpose >= Call::Purpose::Plan)
      prove(call, variant);
    if (variant.order.exists() && !arrange(call, variant.order, bundle->problem.decode))
      continue;
    std::vector<int64_t> values = call.evaluate(variant.formulas);
    auto unmet = std::ranges::find_if(variant.requirements, [&](const Requirement &requirement) {
      return values[requirement.value] > requirement.limit;
    });
    if (unmet == variant.requirements.end()) {
      checkSize("plan", values[variant.plan.bytes]);
      checkSize("workspace", values[variant.workspaceBytes]);
      return {std::move(call), index, variant, std::move(values), planOffset};
    }
    refusal = concat("the call needs ", withCommas(values[unmet->value]), " ", unmet->what);
    disarrange(call);
  }
  fail(ATTNC_UNSUPPORTED,
       refusal.empty() ? concat("the bundle has no such pass for sm_", arch) : refusal);
}

int64_t Module::mostBytes(const attnc_call *raw, Call::Purpose purpose, Direction direction,
                          int64_t (*bytesOf)(const Prepared &)) const {
  Prepared chosen = prepare(raw, purpose, direction);
  int64_t bytes = bytesOf(chosen);
  for (const Variant &variant : executable->variants()) {
    // A call that is smaller than a tiny one is tiny too.
    if (variant.arch != arch || variant.direction != direction || chosen.variant.tinyLen ||
        (&variant == &chosen.variant && !variant.order.exists()))
      continue;
    Call call = chosen.call;
    disarrange(call);
    if (variant.order.exists() && !arrangeForSizes(call, variant.order))
      continue;
    std::vector<int64_t> values = call.evaluate(variant.formulas);
    bytes = std::max(bytes, bytesOf({std::move(call), 0, variant, std::move(values)}));
  }
  checkSize("memory", bytes);
  return bytes;
}

int64_t Module::workspaceBytes(const attnc_call *raw, Direction direction) const {
  return mostBytes(raw, Call::Purpose::Sizes, direction,
                   [](const Prepared &prepared) { return prepared.workspaceBytes(); });
}

void Module::checkPlan(const Prepared &prepared) {
  if (!prepared.call.plan || prepared.planBytes() == 0)
    return;
  const attnc_plan &plan = *prepared.call.plan;
  std::array<uint64_t, 3> wanted = planIdentity(prepared);
  require(plan.identity[0] != 0, "the plan has not been filled");
  bool isBackward = prepared.variant.direction == Direction::Backward;
  require(!isBackward || plan.identity[kBackwardFingerprint] != 0,
          "the plan was filled by a module without a backward pass");
  require(plan.identity[isBackward ? kBackwardFingerprint : 0] == wanted[0],
          "the plan was filled for another mask, or for tiles other "
          "than ",
          prepared.variant.tiles.blockM, " x ", prepared.variant.tiles.blockN);
  require(plan.identity[1] == wanted[1], "the plan was filled for other lengths, offsets or sizes");
  require(plan.identity[2] == wanted[2],
          "the plan was filled for other values of the mask's parameters");
  checkPlanMemory(plan, prepared.planOffset + prepared.planBytes());
}

void Module::findList(Prepared &prepared) {
  Call &call = prepared.call;
  if (!call.plan || prepared.listBytes() == 0 || call.plan->list_identity != listIdentity(prepared))
    return;
  auto offset = static_cast<int64_t>(std::min<uint64_t>(call.plan->list_offset, INT64_MAX / 2));
  checkPlanMemory(*call.plan, offset + prepared.listBytes());
  call[Quantity::ListAddress] = addressOf(call.plan->memory) + offset;
  call.listBytes = prepared.listBytes();
}

void Module::launch(Prepared &prepared, bool plans, bool attends) const {
  checkSharedMemory(prepared.variant);
  bool hasPrevious = false, hasOnlyPlanned = true;
  const std::vector<Kernel> &kernels = prepared.variant.kernels;
  auto isInRound = [&](size_t index) {
    return index < kernels.size() && kernels[index].stage == Kernel::Stage::Round;
  };
  int64_t &round = prepared.call[Quantity::Round];
  for (size_t index = 0; index < kernels.size();) {
    const Kernel &kernel = kernels[index];
    int64_t blocks = prepared.values[kernel.blocks];
    bool isDue = kernel.stage == Kernel::Stage::Plan   ? plans
                 : kernel.stage == Kernel::Stage::List ? !attends || prepared.call.listBytes == 0
                                                       : attends;
    if (isDue && blocks > 0) {
      if (blocks > INT32_MAX)
        fail(ATTNC_UNSUPPORTED, "kernel ", kernel.name, " would need ", withCommas(blocks),
             " blocks");
      if (blocks % kernel.clusterSize != 0)
        fail(ATTNC_INVALID_BUNDLE, "kernel ", kernel.name, " has ", withCommas(blocks),
             " blocks, which do not form clusters of ", kernel.clusterSize);
      executable->launch({prepared.call, prepared.index, index, kernel, prepared.values,
                          hasPrevious ? kernel.overlapsPrevious : kernel.overlapsCaller,
                          hasOnlyPlanned});
      hasPrevious = true;
      hasOnlyPlanned &= kernel.plans();
    }
    bool endsRound = isInRound(index) && !isInRound(index + 1);
    ++index;
    if (attends && endsRound && ++round < prepared.values[prepared.variant.rounds]) {
      prepared.values = prepared.call.evaluate(prepared.variant.formulas);
      while (isInRound(index - 1))
        --index;
    }
  }
}

void Module::run(const attnc_call *raw, Direction direction) const {
  Prepared prepared = prepare(raw, Call::Purpose::Launch, direction);
  Call &call = prepared.call;
  if (direction != Direction::Backward && call[Role::Q].isEmpty())
    return;
  checkPlan(prepared);
  checkMemory("workspace", call[Quantity::WorkspaceAddress], call.workspaceBytes,
              prepared.workspaceBytes());
  call.workspaceBytes = prepared.values[prepared.variant.workspaceBytes];
  call.planBytes = prepared.planBytes();
  bool makesPlan = !call.plan && call.planBytes > 0;
  if (makesPlan)
    call[Quantity::PlanAddress] = call[Quantity::WorkspaceAddress] + call.workspaceBytes;
  findList(prepared);
  if (makesPlan || call.listBytes > 0)
    call.update(prepared.variant.formulas, planAddresses[prepared.index], prepared.values);
  launch(prepared, !call.plan, true);
}

void Module::merge(const attnc_merge_call *raw) const {
  // Every round's parts are checked before the first launch.
  std::vector<Prepared> rounds;
  do
    rounds.push_back(chooseVariant({*bundle, raw, Call::Purpose::Launch, std::ssize(rounds)},
                                   Direction::Merge, 0));
  while (std::ssize(rounds) * kPartsInRound < rounds[0].call[Quantity::Parts]);
  for (Prepared &round : rounds) {
    checkMemory("workspace", round.call[Quantity::WorkspaceAddress], round.call.workspaceBytes,
                round.workspaceBytes());
    round.call.workspaceBytes = round.workspaceBytes();
    launch(round, false, true);
  }
}

int64_t Module::mergeWorkspaceBytes(const attnc_merge_call *raw) const {
  return chooseVariant({*bundle, raw, Call::Purpose::Sizes, 0}, Direction::Merge, 0)
      .workspaceBytes();
}

void Module::write(const attnc_write_call *raw) const {
  Prepared prepared = chooseVariant({*bundle, raw}, Direction::Write, 0);
  launch(prepared, false, true);
}

attnc_fault Module::takeFault(void *stream) const {
  attnc_fault fault{};
  // From the last, so that a fault of the forward pass is told before what follows from it.
  for (size_t index = executable->variants().size(); index-- > 0;) {
    const Variant &variant = executable->variants()[index];
    if (variant.arch != arch || variant.causes.empty())
      continue;
    uint64_t word = executable->takeFault(index, stream), cause = (word >> 32) - 1;
    if (cause < variant.causes.size())
      fault = {0, variant.causes[cause].c_str(), static_cast<int32_t>(word)};
  }
  return fault;
}

std::vector<Direction> Module::directions() const {
  if (bundle->problem.backward)
    return {Direction::Forward, Direction::Backward};
  return {Direction::Forward};
}

int64_t Module::planBytes(const attnc_call *raw) const {
  int64_t bytes = 0;
  for (Direction direction : directions())
    bytes += mostBytes(raw, Call::Purpose::PlanSize, direction, [](const Prepared &prepared) {
      return prepared.planBytes() + prepared.listBytes();
    });
  return bytes;
}

void Module::fillPlan(const attnc_call *raw, attnc_plan *plan) const {
  attnc_plan filled = readStruct(plan, "plan");
  attnc_call withoutPlan = readStruct(raw, "call");
  withoutPlan.struct_size = sizeof withoutPlan;
  withoutPlan.plan = nullptr;
  int64_t bytes = planBytes(&withoutPlan);
  checkPlanMemory(filled, bytes);

  int64_t address = addressOf(filled.memory);
  filled.identity[kBackwardFingerprint] = filled.list_identity = 0;
  for (Direction direction : directions()) {
    Prepared prepared = prepare(&withoutPlan, Call::Purpose::Plan, direction);
    Call &call = prepared.call;
    call[Quantity::WorkspaceAddress] = call.workspaceBytes = 0;
    call[Quantity::PlanAddress] = address;
    address += call.planBytes = prepared.planBytes();
    call.listBytes = prepared.listBytes();
    if (call.listBytes > 0) {
      filled.list_identity = listIdentity(prepared);
      filled.list_offset = bytes - call.listBytes;
      call[Quantity::ListAddress] = addressOf(filled.memory) + bytes - call.listBytes;
    }
    prepared.values = call.evaluate(prepared.variant.formulas);
    if (call.planBytes + call.listBytes > 0)
      launch(prepared, true, false);
    if (direction == Direction::Forward)
      std::ranges::copy(planIdentity(prepared), filled.identity);
    else
      filled.identity[kBackwardFingerprint] = prepared.variant.plan.fingerprint;
  }
  writeStruct(plan, filled, "plan");
}

} // namespace attnc
