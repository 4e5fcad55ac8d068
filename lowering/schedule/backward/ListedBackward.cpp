#include "lowering/schedule/backward/ListedBackward.h"

#include "lowering/schedule/backward/ListedPass.h"
#include "lowering/schedule/backward/RowSums.h"
#include "lowering/schedule/backward/SlowBackward.h"

#include <numeric>

namespace attnc {

using tile::kMmaRows;
using tile::kSumsBlock;

std::optional<Tiles> planListedBackward(const Program &program, const Tiles &wanted) {
  // dK and dV must fit the registers together.
  constexpr int64_t kWidestHead = 128;
  attn::ProblemOp problem = program.problem;
  if (!TileLists::serve(program) || wanted != Tiles() || problem.getDeterministic() ||
      program.hasDropout() || program.dtype().isF32() || !learnedReadsOf(program.score).empty() ||
      std::max(program.headDim(), program.vHeadDim()) > kWidestHead)
    return std::nullopt;
  auto keys = static_cast<int32_t>(std::gcd(problem.getListBlockAttr()[1], kMmaRows));
  if (keys < tile::kWarpRows)
    return std::nullopt;
  // A second block on the multiprocessor is worth more than a second stage.
  Tiles tiles{kMmaRows, keys, 2, keys / int32_t{tile::kWarpRows}};
  if (sharedBytesOfListedPass(program, tiles) > program.target.sharedLimitFor(2))
    tiles.stages = 1;
  return tiles;
}

static Kernel buildClearingKernel(ModuleOp module, const ListedWork &work, Formulas &host) {
  KernelBuilder b(module, "clear_dk_dv", host);
  b.role("band of rows", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
    b.joinChain();
    for (const GradientSums *sums : {&work.dk, &work.dv})
      sums->store(b, b.splat(b.f32(0), kSumsBlock, sums->slices.width),
                  b.arg64(sums->address) + b.blockId().i64() * sums->tileBytes());
  });
  return b.finish(Kernel::Stage::Attention, work.dk.tiles.count(host), true);
}

static Kernel buildDqRoundingKernel(ModuleOp module, const ListedWork &work, Formulas &host) {
  KernelBuilder b(module, "round_dq", host);
  Value staging = b.words("output", tile::kWarpgroupWarps * 128);
  const GradientSums &sums = work.dq;
  b.role("band of rows", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
    HeadTiles::Tile tile = sums.tiles.locate(b, b.blockId());
    b.when(tile.rows > 0, {}, [&] {
      Expr row = b.rows(kSumsBlock);
      Type type =
          b.getType<tile::RegType>(kSumsBlock, sums.slices.width, b.getF32Type(), b.mmaLayout());
      Value total = tile::LoadRowsOp::create(
          b, type, work.dqRowAt(b, tile.sequence, tile.head, tile.firstRow + row), row < tile.rows,
          nullptr);
      storeGradient(b, work.program, Role::DQ, tile.sequence, tile.head, tile.firstRow, sums.slices,
                    b.i32(0), {b, total}, staging);
    });
  });
  // It reads the sums as inputs, so it must not start early.
  return b.finish(Kernel::Stage::Attention, sums.tiles.count(host), false);
}

Host addListedBackwardKernels(ModuleOp module, const Program &program, const Tiles &tiles,
                              Formulas &host, Variant &variant) {
  std::vector<Kernel> &kernels = variant.kernels;
  Regions memory{host[Quantity::PlanAddress]}, workspace{host[Quantity::WorkspaceAddress]};
  TileLists lists(program, nullptr, tiles, 1, /*blocks=*/0, host, memory, workspace);
  variant.plan = describePlans(program, Plan(program, attn::Axis::Kv, tiles, host), memory, host);
  lists.describe(variant, host);
  kernels.push_back(lists.buildKernel(module, "plan_dk_lists", host));

  auto sumsOf = [&](Role gradient) {
    int64_t columns = columnsOf(program, gradient);
    GradientSums sums(gradient, {axisOf(gradient), kSumsBlock, program.storage()},
                      {columns, columns});
    sums.address = workspace.reserve(sums.tiles.count(host) * sums.tileBytes());
    return sums;
  };
  GradientSums dq = sumsOf(Role::DQ), dk = sumsOf(Role::DK), dv = sumsOf(Role::DV);
  Deltas deltas(program, host, workspace);
  HostOperand q = host[Role::Q];
  LearnedSums learned(program,
                      q.size(0) * q.size(1) * q.size(2) * std::ssize(learnedReadsOf(program.sink)),
                      host, workspace);
  BlockTable table = lists.table();
  ListedWork work{program, tiles, lists, deltas, learned, dq, dk, dv};

  kernels.push_back(deltas.buildKernel(module, program, {}, &dq, host));
  kernels.push_back(buildListedRowSumsKernel(module, program, deltas, lists, tiles.blockN, host));
  kernels.push_back(buildClearingKernel(module, work, host));
  learned.addClearingKernel(module, kernels);
  learned.addSinkKernel(module, deltas, /*measures=*/true, kernels);
  kernels.push_back(buildListedPass(module, work, host));
  kernels.push_back(buildDqRoundingKernel(module, work, host));
  for (const GradientSums *sums : {&dk, &dv})
    kernels.push_back(buildRoundingKernel(module, program, *sums, 1, host));
  learned.addSinkKernel(module, deltas, /*measures=*/false, kernels);
  // Any rows of dQ may have shared a tile, and the repair reads four of each of its own tiles.
  Faults faults(program, nullptr, variant);
  kernels.push_back(buildBackwardRepair(
      module, {program, faults, deltas, learned, table, 4, tiles.blockN}, host));
  learned.addStoringKernels(module, kernels);
  return workspace.bytes;
}

} // namespace attnc
