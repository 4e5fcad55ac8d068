// Tangents on wgmma. A loading warp streams K, V and their tangents past the block's warpgroups,
// which ping-pong at the tensor cores. A turn has one tile's three MMAs with the values, and the
// next one's three with the keys.
#include "lowering/schedule/builder/Budget.h"
#include "lowering/schedule/operands/TileSource.h"
#include "lowering/schedule/tangents/TangentSums.h"

namespace attnc {
namespace {

using tile::kMmaRows;

/// A matrix and its tangent.
using RingPair = std::array<TileRing, 2>;

RingPair ringsOf(KernelBuilder &b, const Program &program, std::array<Role, 2> matrices,
                 const TileRing::Shape &shape, int64_t warps) {
  return {{{b, program, matrices[0], shape, warps}, {b, program, matrices[1], shape, warps}}};
}

struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, const SoloConfig &config)
      : q(ringsOf(b, program, {Role::Q, Role::DQ},
                  {config.warpgroups, 1, kMmaRows, depthOf(program)}, tile::kWarpgroupWarps)),
        k(ringsOf(b, program, {Role::K, Role::DK},
                  {config.stages, 1, config.keys, depthOf(program)}, config.tiles().warps)),
        v(ringsOf(b, program, {Role::V, Role::DV},
                  {config.stages, 1, config.keys, tangentSlicesOf(program).width},
                  config.tiles().warps)),
        ofSums(b, program, config), headers(b.words("headers", config.stages)) {}

  RingPair q, k, v;
  TangentSums::Memory ofSums;
  /// For each slot of K: its first key, plus 1 if the tile is partial.
  Value headers;
};

void load(KernelBuilder &b, const TangentWork &work, const SharedMemory &shared,
          const WorkItem &item) {
  auto copy = [&](const TileRing &ring, const Expr &use, const Expr &firstRow) {
    MatrixMap map(b, work.program, ring.matrix, ring.buffer);
    bool isValues = ring.matrix == Role::V || ring.matrix == Role::DV;
    map.copy(ring, use,
             map.originOf(item.sequence, headOf(item, axisOf(ring.matrix)))
                 .below(firstRow)
                 .from(isValues ? item.part * ring.type().getColumns() : Expr()));
  };
  for (int64_t warpgroup = 0; warpgroup < work.config.warpgroups; ++warpgroup)
    for (const TileRing &ring : shared.q)
      copy(ring, b.i32(warpgroup), item.firstRow + warpgroup * kMmaRows);
  TileCursor cursor(b, work.plan, item);
  b.forRange(0, item.tiles, cursor.state(), [&](const Expr &step) {
    TileCursor::Tile tile = cursor.next(step);
    Expr firstKey = work.plan.firstColumnOf(item.sequence, tile.index);
    for (const RingPair *pair : {&shared.k, &shared.v}) {
      for (const TileRing &ring : *pair) {
        ring.awaitFree(step);
        if (ring.matrix == Role::K)
          b.write(firstKey + tile.isPartial.i32(), shared.headers, ring.slot(step));
        copy(ring, step, firstKey);
      }
    }
  });
}

class TangentLoop {
public:
  TangentLoop(KernelBuilder &b, const TangentWork &work, const SharedMemory &shared,
              const WorkItem &item, const Expr &warpgroup)
      : b(b), shared(shared), tiles(item.tiles), warpgroup(warpgroup),
        turns{b, warpgroup, work.config.warpgroups}, sums(b, work, shared.ofSums, item, warpgroup) {
  }

  void run() {
    await(shared.q, warpgroup);
    b.when(tiles > 0, sums.state(), [&] {
      turns.start();
      Expr first = b.i32(0);
      await(shared.k, first);
      takeKeys(first, byKeys(0, 0, first), false);
      SmallVector<Expr *> carried = sums.state();
      carried.append({&operands.weights, &operands.dWeights});
      b.forRange(1, tiles, carried, [&](const Expr &step) {
        await(shared.v, step - 1);
        await(shared.k, step);
        turns.acquire();
        Value scores;
        takeValues(step - 1, [&] { scores = byKeys(0, 0, step); });
        takeKeys(step, scores, true);
      });
      await(shared.v, tiles - 1);
      takeValues(tiles - 1, [] {});
    });
    sums.store();
  }

private:
  KernelBuilder &b;
  const SharedMemory &shared;
  Expr tiles, warpgroup;
  PingPong turns;
  TangentSums sums;
  TangentSums::Operands operands;

  static void await(const RingPair &rings, const Expr &use) {
    for (const TileRing &ring : rings)
      ring.awaitFull(use);
  }
  static void release(const RingPair &rings, const Expr &use) {
    for (const TileRing &ring : rings)
      ring.release(use);
  }
  Value byKeys(size_t query, size_t key, const Expr &step, Value sum = {}) {
    return b.matmul(shared.q[query].at(warpgroup), shared.k[key].at(step), true, sum);
  }

  /// The tangent of the `scores` takes the registers of the previous tile's operands.
  void takeKeys(const Expr &step, Value scores, bool hasTurn) {
    Value dScores = byKeys(0, 1, step, byKeys(1, 0, step));
    if (hasTurn)
      turns.release();
    Expr header = b.read(shared.headers, shared.k[0].slot(step));
    TangentSums::Tile tile = sums.prepare(header & ~1, unequal(header & 1, 0));
    Expr products = b.wait(scores), dProducts = b.wait(dScores);
    release(shared.k, step);
    operands = sums.weigh(tile, products, dProducts);
  }

  void takeValues(const Expr &step, function_ref<void()> meanwhile) {
    auto byValues = [&](const Expr &weights, size_t value, Value sum) {
      return b.matmul({weights}, shared.v[value].at(step), false, sum);
    };
    Value output = byValues(operands.weights, 0, sums.output);
    Value dOutput = byValues(operands.weights, 1, byValues(operands.dWeights, 0, sums.dOutput));
    meanwhile();
    sums.output = b.wait(output);
    sums.dOutput = b.wait(dOutput);
    release(shared.v, step);
  }
};

} // namespace

Kernel buildHopperTangents(ModuleOp module, const TangentWork &work, Formulas &host) {
  KernelBuilder b(module, "forward", host);
  SharedMemory shared(b, work.program, work.config);
  RegisterBudget registers{work.program.target.registers, work.config.warpgroups};
  auto onItem = [&](function_ref<void(const WorkItem &)> body) {
    WorkItem item = TangentSums::itemOf(b, work);
    b.when(item.rows > 0, {}, [&] { body(item); });
  };
  b.role("compute", work.config.warpgroups, tile::kWarpgroupWarps,
         registers.request(registers.computing()), [&](const Expr &warpgroup) {
           onItem(
               [&](const WorkItem &item) { TangentLoop(b, work, shared, item, warpgroup).run(); });
         });
  b.role("load", 1, 1, registers.request(registers.loading()),
         [&](const Expr &) { onItem([&](const WorkItem &item) { load(b, work, shared, item); }); });
  return b.finish(Kernel::Stage::Attention, work.order.items, false);
}

int64_t sharedBytesOfHopperTangents(const Program &program, const SoloConfig &config) {
  return totalOf(measureShared(program.dtype().getContext(),
                               [&](KernelBuilder &b) { SharedMemory memory(b, program, config); }));
}

} // namespace attnc
