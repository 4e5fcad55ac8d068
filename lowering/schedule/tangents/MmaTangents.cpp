// Tangents on mma.sync. A block takes one tile of queries through its keys. While it works on K and
// dK, V and dV are on their way, and the other way round.
#include "lowering/schedule/builder/Budget.h"
#include "lowering/schedule/operands/MmaOperands.h"
#include "lowering/schedule/tangents/TangentSums.h"

namespace attnc {
namespace {

using tile::kMmaRows;

/// Each pair is a matrix and its tangent.
struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, const SoloConfig &config)
      : q{{{b, program, Role::Q, kMmaRows, config.stagesQueries},
           {b, program, Role::DQ, kMmaRows, config.stagesQueries}}},
        k{{{b, program, Role::K, 1, config.keys, q[0].depth.all},
           {b, program, Role::DK, 1, config.keys, q[0].depth.all}}},
        v{{{b, program, Role::V, 1, config.keys, tangentSlicesOf(program).width},
           {b, program, Role::DV, 1, config.keys, tangentSlicesOf(program).width}}},
        ofSums(b, program, config) {}

  std::array<MmaHeld, 2> q;
  std::array<MmaStream, 2> k, v;
  TangentSums::Memory ofSums;
};

void attend(KernelBuilder &b, const TangentWork &work, const SharedMemory &shared,
            const WorkItem &item) {
  auto copy = [&](const std::array<MmaStream, 2> &streams, const TileQueue::Tile &tile,
                  const Expr &firstColumn) {
    for (const MmaStream &stream : streams)
      stream.copy(0, item.sequence, item.kvHead, tile.firstColumn, tile.columns, firstColumn);
  };
  for (const MmaHeld &held : shared.q)
    if (held.staged)
      held.staged->copy(0, item.sequence, item.head, item.firstRow, item.rows);
  TileQueue queue(b, work.plan, item, 2);
  copy(shared.k, queue[0], 0);
  TangentSums sums(b, work, shared.ofSums, item, b.i32(0));
  auto multiply = [&](size_t query, size_t key) {
    return shared.q[query].multiply(item.sequence, item.head, sums.row(), sums.rows().isReal,
                                    shared.k[key], 0);
  };

  SmallVector<Expr *> carried = queue.state();
  carried.append(sums.state());
  b.forRange(0, item.tiles, carried, [&](const Expr &step) {
    work.config.awaitTile(b);
    copy(shared.v, queue[0], item.part * tangentSlicesOf(work.program).width);
    TangentSums::Tile tile = sums.prepare(queue[0].firstColumn, queue[0].isPartial);
    Expr products = multiply(0, 0), dProducts = multiply(1, 0) + multiply(0, 1);
    work.config.awaitTile(b);
    copy(shared.k, queue[1], 0);

    auto [weights, dWeights] = sums.weigh(tile, products, dProducts);
    sums.output = shared.v[0].addWeighted(sums.output, weights, 0);
    sums.dOutput =
        shared.v[1].addWeighted(shared.v[0].addWeighted(sums.dOutput, dWeights, 0), weights, 0);
    queue.advance(step);
  });
  b.awaitCopies();
  sums.store();
}

} // namespace

Kernel buildMmaTangents(ModuleOp module, const TangentWork &work, Formulas &host) {
  KernelBuilder b(module, "forward", host);
  b.kernel.setResidents(work.config.residents);
  SharedMemory shared(b, work.program, work.config);
  b.role("compute", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
    WorkItem item = TangentSums::itemOf(b, work);
    b.when(item.rows > 0, {}, [&] { attend(b, work, shared, item); });
  });
  return b.finish(Kernel::Stage::Attention, work.order.items, false);
}

int64_t sharedBytesOfMmaTangents(const Program &program, const SoloConfig &config) {
  return totalOf(measureShared(program.dtype().getContext(),
                               [&](KernelBuilder &b) { SharedMemory memory(b, program, config); }));
}

} // namespace attnc
