#include "lowering/schedule/backward/ListedBackward.h"

#include "lowering/schedule/backward/GatheredPass.h"
#include "lowering/schedule/backward/ListedPass.h"
#include "lowering/schedule/backward/RowSums.h"
#include "lowering/schedule/backward/SlowBackward.h"
#include "lowering/schedule/operands/Latent.h"
#include "lowering/schedule/program/CallerLists.h"

#include <numeric>

namespace attnc {
namespace {

using tile::kMmaRows;
using tile::kSumsBlock;
using Serves = GatheredWgmma::Serves;

/// Any rows may have shared a tile, and the repair reads four of each of its own tiles.
constexpr int64_t kGatheredTile = 4;

bool isDeterministic(const Program &program) {
  return attn::ProblemOp(program.problem).getDeterministic();
}

/// What both listed passes have before and after their own kernels.
struct Surroundings {
  /// The variant gets their plan.
  Surroundings(ModuleOp module, const Program &program, const Tiles &tiles, Regions &workspace,
               Formulas &host, Variant &variant)
      : module(module), program(program), tiles(tiles), host(host), variant(variant),
        plan{host[Quantity::PlanAddress]},
        lists(program, nullptr, tiles, 1, /*blocks=*/0, host, plan, workspace),
        deltas(program, host, workspace), learned(program, measurements(), host, workspace) {
    variant.plan = describePlans(program, Plan(program, attn::Axis::Kv, tiles, host), plan, host);
    lists.describe(variant, host);
    workspace.bytes = roundUp(workspace.bytes, 128);
  }

  ModuleOp module;
  const Program &program;
  Tiles tiles;
  Formulas &host;
  Variant &variant;
  Regions plan;
  TileLists lists;
  Deltas deltas;
  LearnedSums learned;

  /// An item reports four magnitudes for each row, and a sink one for each query.
  Host measurements() const {
    HostOperand q = host[Role::Q];
    return (learnedReadsOf(program.score).empty() ? 0 : lists.items * (kMmaRows * 4)) +
           q.size(0) * q.size(1) * q.size(2) * std::ssize(learnedReadsOf(program.sink));
  }

  /// They clear `ofKeys`, and `dq` unless that is null.
  void addFirstKernels(const Regions &ofKeys, const ScatteredSums *dq) const {
    std::vector<Kernel> &kernels = variant.kernels;
    kernels.push_back(lists.buildKernel(module, "plan_dk_lists", host));
    kernels.push_back(deltas.buildKernel(module, program, {}, dq ? &dq->memory : nullptr, host));
    if (deltas.matter)
      kernels.push_back(
          buildListedRowSumsKernel(module, program, deltas, lists, tiles.blockN, host));
    kernels.push_back(buildClearingKernel(module, ofKeys, host));
    learned.addClearingKernel(module, kernels);
    learned.addSinkKernel(module, deltas, /*measures=*/true, kernels);
  }

  void addLastKernels(int64_t tileQueries, int64_t tileKeys,
                      const std::optional<Host> &headsPerTile) const {
    learned.addSinkKernel(module, deltas, /*measures=*/false, variant.kernels);
    Faults faults(program, nullptr, variant);
    variant.kernels.push_back(buildBackwardRepair(
        module,
        {program, faults, deltas, learned, lists.table(), tileQueries, tileKeys, headsPerTile},
        host));
    learned.addStoringKernels(module, variant.kernels);
  }
};

/// 1 if the kernel on wgmma serves the call.
Host takesWgmma(const Program &program, Formulas &host) {
  Serves serves = GatheredWgmma::serves(program);
  return serves == Serves::LatentCalls ? valuesAreKeys(program, host)
         : serves == Serves::AllCalls  ? 1
                                       : 0;
}

void addGatheredKernels(const Surroundings &around, const FoldedValues &folded,
                        Regions &workspace) {
  const Program &program = around.program;
  Formulas &host = around.host;
  std::vector<Kernel> &kernels = around.variant.kernels;
  Regions ofKeys{workspace.address + workspace.bytes};
  std::optional<Host> terms;
  if (isDeterministic(program))
    terms = host[Quantity::QLen] * groupSize(host);
  ScatteredSums dk(program, Role::DK, terms, host, ofKeys),
      dv(program, Role::DV, terms, host, ofKeys);
  workspace.reserve(ofKeys.bytes);
  GatheredWork work{program, around.lists, around.deltas, around.learned, folded, dk, dv};
  around.addFirstKernels(ofKeys, nullptr);

  Serves serves = GatheredWgmma::serves(program);
  Host onWgmma = takesWgmma(program, host);
  if (serves != Serves::NoCall)
    kernels.push_back(GatheredWgmma::build(around.module, work, onWgmma, workspace, host));
  if (serves != Serves::AllCalls)
    addIf(1 - onWgmma, kernels, host,
          [&] { GatheredMma::addKernels(around.module, work, workspace, host, kernels); });
  for (const ScatteredSums *sums : {&dk, &dv})
    kernels.push_back(sums->buildRoundingKernel(around.module, Role::DV, host));
  around.addLastKernels(kMmaRows, kGatheredTile, around.lists.headsPerTile);
}

/// The keys of a causal call that the dense passes take in the time of two that are gathered.
Host denseLead(const Program &program, const FoldedValues &folded, Formulas &host) {
  bool isWide = std::max(program.headDim(), program.vHeadDim()) > 128;
  int64_t onWgmma = 6, onMmaSync = int64_t{isWide ? 14 : 6} * (isDeterministic(program) ? 2 : 1);
  // A plan that the caller keeps must suit its calls wherever their tensors lie.
  Host isPlanned = max(Plan::isKept(host), host[Quantity::PlanIsGiven]);
  return select(isPlanned, GatheredWgmma::serves(program) == Serves::NoCall ? onMmaSync : onWgmma,
                select(takesWgmma(program, host), select(folded.isFolded, 3, onWgmma), onMmaSync));
}

/// The most keys that a tile's lists can name, if the heads of a group have the same.
Host mostSlots(const Surroundings &around) {
  Formulas &host = around.host;
  return min(kMmaRows / around.lists.headsPerTile, host[Quantity::QLen]) *
         CallerList::totalLength(host) * keysPerBlock(around.program);
}

/// The dense route's kernels have the same names.
void nameAsListed(ModuleOp module, std::vector<Kernel> &kernels) {
  for (auto [op, kernel] : llvm::zip_equal(module.getOps<tile::KernelOp>(), kernels))
    op.setSymName(kernel.name = "listed_" + kernel.name);
}

} // namespace

std::optional<Tiles> planListedBackward(const Program &program, const Tiles &wanted) {
  // dK and dV must fit the registers together.
  constexpr int64_t kWidestHead = 128;
  if (!TileLists::serve(program) || isDeterministic(program) || program.hasDropout() ||
      program.dtype().isF32() || !learnedReadsOf(program.score).empty() ||
      std::max(program.headDim(), program.vHeadDim()) > kWidestHead)
    return std::nullopt;
  auto keys = static_cast<int32_t>(std::gcd(keysPerBlock(program), kMmaRows));
  if (keys < tile::kWarpRows)
    return std::nullopt;
  // A second block on the multiprocessor is worth more than a second stage.
  Tiles tiles{kMmaRows, keys, 2, keys / int32_t{tile::kWarpRows}};
  if (sharedBytesOfListedPass(program, tiles) > program.target.sharedLimitFor(2))
    tiles.stages = 1;
  // The simulator asks for a bundle's own tiles.
  if (wanted != Tiles() && wanted != tiles)
    return std::nullopt;
  return tiles;
}

Host addListedBackwardKernels(ModuleOp module, const Program &program, const Tiles &tiles,
                              Formulas &host, Variant &variant) {
  Regions workspace{host[Quantity::WorkspaceAddress]};
  Surroundings around(module, program, tiles, workspace, host, variant);
  ScatteredSums dq(program, Role::DQ, std::nullopt, host, workspace);
  Regions ofKeys{workspace.address + workspace.bytes};
  auto sumsOf = [&](Role gradient) {
    int64_t columns = columnsOf(program, gradient);
    GradientSums sums(gradient, {attn::Axis::Kv, kSumsBlock, program.storage()},
                      {columns, columns});
    sums.address = ofKeys.reserve(sums.tiles.count(host) * sums.tileBytes(), tile::kSumsBlockBytes);
    return sums;
  };
  GradientSums dk = sumsOf(Role::DK), dv = sumsOf(Role::DV);

  std::vector<Kernel> &kernels = variant.kernels;
  around.addFirstKernels(ofKeys, &dq);
  kernels.push_back(buildListedPass(
      module, {program, tiles, around.lists, around.deltas, around.learned, dq, dk, dv}, host));
  kernels.push_back(dq.buildRoundingKernel(module, Role::DQ, host));
  kernels.push_back(buildRoundingKernel(module, program, {dk, dv}, host));
  around.addLastKernels(kGatheredTile, tiles.blockN, std::nullopt);
  return workspace.bytes + ofKeys.bytes;
}

Host addBackwardByEitherRoute(ModuleOp module, const Program &program, const BackwardConfig &dense,
                              Formulas &host, Variant &variant) {
  std::vector<Kernel> &kernels = variant.kernels;
  Regions start = startWorkspace(host);
  FoldedValues folded(program, host, start);

  Program gathering = program, tabled = program;
  gathering.gathersKeys = true;
  tabled.listsKeys = false;
  Regions workspace = start;
  Surroundings around(module, gathering, {kMmaRows, kMmaRows}, workspace, host, variant);
  addGatheredKernels(around, folded, workspace);
  nameAsListed(module, kernels);
  size_t listedKernels = kernels.size(), requirements = variant.requirements.size();
  PlanShape plan = variant.plan;

  Host denseBytes = addBackwardKernels(module, tabled, dense, start, host, variant);
  // Memory for a call must serve every smaller one, which may be dense. So a dense plan has only
  // the room that follows from the lists.
  constexpr int64_t kMiB = 1 << 20;
  Host table(host, variant.plan.bytes), room = min(8 * around.plan.bytes + kMiB, 1024 * kMiB);
  Host isDense =
      (2 * host[Quantity::KvLen] < mostSlots(around) * denseLead(program, folded, host) + 1) *
      (table < room + 1);
  auto scale = [&](FormulaId &id, const Host &factor) { id = (Host(host, id) * factor).in(host); };
  for (auto [index, kernel] : llvm::enumerate(kernels))
    scale(kernel.blocks, index < listedKernels ? 1 - isDense : isDense);
  for (Requirement &requirement : llvm::drop_begin(variant.requirements, requirements))
    scale(requirement.value, isDense);
  variant.rounds = select(isDense, {host, variant.rounds}, 1).in(host);
  plan.bytes = max(around.plan.bytes, min(table, room)).in(host);
  plan.fingerprint ^= variant.plan.fingerprint * 2;
  variant.plan = plan;

  folded.addKernel(module, host, kernels);
  return max(workspace.bytes, denseBytes);
}

} // namespace attnc
