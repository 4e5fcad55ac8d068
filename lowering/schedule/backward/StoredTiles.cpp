// An item is a run of one row's tiles. Each MMA is taken in chunks of the head size.
#include "lowering/schedule/backward/ScoreGradients.h"
#include "lowering/schedule/backward/StoredBackward.h"

namespace attnc {
namespace {

using tile::kMmaRows;

constexpr int64_t kTile = Rounds::kTile, kWarpgroups = RoundKernel::kWarpgroups;
/// The columns of a stage.
constexpr int64_t kDepth = 64;

struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, const StoredConfig &config)
      : chunks{llvm::divideCeilSigned(program.headDim(), kDepth),
               llvm::divideCeilSigned(program.vHeadDim(), kDepth)},
        leftSlots(config.holds ? chunks[0] + chunks[1] : config.stages),
        queue(RoundKernel::allocateQueue(b)),
        left(b, "Q and dO", leftSlots, RoundKernel::kWarps, kWarpgroups),
        right(b, "K and V", config.stages, RoundKernel::kWarps),
        ofProgram(b, program, attn::Axis::Q, {kWarpgroups, tile::kWarpgroupWarps, kMmaRows, kTile},
                  kWarpgroups),
        lhs(b.allocate("Q and dO", b.getType<tile::BufferType>(leftSlots * kWarpgroups, kMmaRows,
                                                               kDepth, program.dtype()))),
        rhs(b.allocate("K and V",
                       b.getType<tile::BufferType>(config.stages, kTile, kDepth, program.dtype()))),
        staging(b.words("output", RoundKernel::kWarps * 128)),
        headers(b.words("tiles", 2 * config.stages)) {}

  /// Of the scores' MMA, and of dP's.
  std::array<int64_t, 2> chunks;
  int64_t leftSlots;
  WorkQueue queue;
  Ring left, right;
  ProgramMemory ofProgram;
  Value lhs, rhs, staging;
  /// For each stage of `right`: its first key plus its Logits::Flags, and its entry in the
  /// PartialBits.
  Value headers;
};

class TileKernel : RoundKernel {
public:
  TileKernel(ModuleOp module, const StoredWork &work, const StoredConfig &config, Formulas &host)
      : RoundKernel(module, "backward_tiles", work, host), config(config), plan(work.byQueries),
        order(plan, host, 1), shared(b, program, config),
        gradients(b, program, attn::Axis::Q, shared.ofProgram, work.learned, true),
        parts(max(
            min(ceilDiv(host[Quantity::Multiprocessors] * kWaves, rounds.rows()), rounds.keyTiles),
            1)),
        sweep(rounds.groups.count * rounds.heads.count, rounds.slots.count * parts, plan.isNeeded,
              host) {}

  Kernel build() {
    return finish(shared.queue, 0, sweep.cells(),
                  {[&](const Expr &ticket) { take(ticket); },
                   [&](const Expr &warpgroup) { pingPong(warpgroup).start(); },
                   [&](const Expr &warpgroup, function_ref<WorkItem()> item,
                       const Expr &firstTile) { compute(warpgroup, item, firstTile); }});
  }

private:
  /// Rows are divided until there are this many waves of items.
  static constexpr int64_t kWaves = 3;
  const StoredConfig &config;
  const Plan &plan;
  WorkOrder order;
  SharedMemory shared;
  ScoreGradients gradients;
  Host parts;
  Sweep sweep;

  /// A held chunk is used once for each item, and a streamed one once for each tile.
  Expr leftUse(size_t which, const Expr &chunk, const Expr &rightUse) const {
    return config.holds ? number * shared.leftSlots + chunk + (which ? shared.chunks[0] : 0)
                        : rightUse;
  }

  void take(const Expr &ticket) {
    auto [column, unit] = sweep.cellOf(b, ticket);
    Expr heads = b.arg32(rounds.heads.count);
    Rounds::Row row = rounds.rowAt(b, order, rounds.headAt(b, column / heads, column % heads),
                                   unit / b.arg32(parts));
    row.item.takeRun(unit % b.arg32(parts), b.arg32(parts));
    b.when(row.item.tiles > 0, {&number, &use}, [&] {
      handOver(shared.queue, row.item, row.firstTile);
      load(row.item);
      number = number + 1;
    });
  }

  void load(const WorkItem &item) {
    std::array lefts = {MatrixMap(b, program, Role::Q, shared.lhs),
                        MatrixMap(b, program, Role::DOut, shared.lhs)};
    std::array rights = {MatrixMap(b, program, Role::K, shared.rhs),
                         MatrixMap(b, program, Role::V, shared.rhs)};
    forEachTile(plan, item, [&](const Expr &index, const Expr &firstKey, TileCursor::Tile next) {
      Expr isCut = (firstKey + kTile > item.sequence.kv.length) | (item.rows < kTile);
      Expr header = firstKey + gradients.logits.flagsOf(next.isPartial, isCut);
      for (size_t which : {0, 1}) {
        b.forRange(0, shared.chunks[which], {&use}, [&](const Expr &chunk) {
          Expr column = chunk * kDepth;
          b.when(config.holds ? equal(index, 0) : b.boolean(true), {}, [&] {
            Box first = lefts[which].originOf(item.sequence, item.head).from(column);
            shared.left.awaitFree(leftUse(which, chunk, use));
            for (int64_t warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup)
              lefts[which].copy(shared.left, leftUse(which, chunk, use),
                                first.below(item.firstRow + warpgroup * kMmaRows), warpgroup);
          });
          shared.right.awaitFree(use);
          b.write(header, shared.headers, shared.right.slot(use) * 2);
          if (plan.bits)
            b.write(next.bitsEntry, shared.headers, shared.right.slot(use) * 2 + 1);
          rights[which].copy(
              shared.right, use,
              rights[which].originOf(item.sequence, item.kvHead).below(firstKey).from(column));
          use = use + 1;
        });
      }
    });
  }

  /// One warpgroup's MMAs then run under the other's exponentials and stores.
  PingPong pingPong(const Expr &warpgroup) { return {b, warpgroup, kWarpgroups}; }

  /// Keeps a chunk in flight while it waits for the next.
  Expr multiply(const Expr &warpgroup, size_t which, const Expr &isLastTile) {
    auto release = [&](int64_t chunk) {
      shared.left.release(leftUse(which, b.i32(chunk), use + chunk),
                          config.holds ? isLastTile : true);
      shared.right.release(use + chunk);
    };
    // The stages would not last for a longer lead over the other warpgroup.
    int64_t chunks = shared.chunks[which], lead = std::min(chunks, StoredConfig::kFewestStages - 1);
    Value sums;
    pingPong(warpgroup).acquire();
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      Expr left = leftUse(which, b.i32(chunk), use + chunk);
      shared.left.awaitFull(left);
      shared.right.awaitFull(use + chunk);
      Value previous = sums;
      sums = b.matmul({shared.lhs, shared.left.stage(left, warpgroup)},
                      {shared.rhs, shared.right.slot(use + chunk)}, true, sums);
      if (chunk + 1 == lead)
        pingPong(warpgroup).release();
      if (previous) {
        tile::AwaitMmaOp::create(b, previous);
        release(chunk - 1);
      }
    }
    Expr result = b.wait(sums);
    release(chunks - 1);
    use = use + chunks;
    return result;
  }

  void compute(const Expr &warpgroup, function_ref<WorkItem()> item, const Expr &firstTile) {
    auto firstRow = [&] { return item().firstRow + warpgroup * kMmaRows; };
    auto rows = [&] {
      return Rows::of(b, warpgroup, plan.siteOf(item().sequence, item().head), firstRow(),
                      kMmaRows);
    };
    if (!program.scoreLoads(attn::Access::Table).empty()) {
      b.syncGroup(warpgroup); // the last item's have been read
      shared.ofProgram.tables.fill(warpgroup, rows().site);
      b.syncGroup(warpgroup);
    }
    gradients.open(rows(), b.i32(0));
    RowStats stats =
        work.deltas.loadStats(b, {item().sequence, item().head, firstRow(), b.rows(kMmaRows)});
    b.forRange(0, item().tiles, {&use}, [&](const Expr &index) {
      Expr isLastTile = equal(index + 1, item().tiles), headerAt = shared.right.slot(use) * 2;
      shared.right.awaitFull(use);
      Expr header = b.read(shared.headers, headerAt), firstKey = header & -kTile;
      Logits::Tile tile{{&b, rows(), firstKey, kTile},
                        gradients.rowTerms,
                        warpgroup,
                        header % int{Logits::kFlagsEnd},
                        rows};
      if (plan.bits)
        plan.bits->load(b, tile, b.read(shared.headers, headerAt + 1), warpgroup * kMmaRows);
      Expr qk = multiply(warpgroup, 0, isLastTile);
      gradients.logits.prepare(tile);
      auto store = [&](Rounds::Stored which, const Expr &values) {
        Expr matrix = b.arg64(rounds.address) +
                      ((firstTile + firstKey / kTile).i64() * int{Rounds::kMatrices} + int{which}) *
                          Rounds::kMatrixBytes;
        tile::StoreRowsOp::create(
            b, values.to(program.dtype()),
            matrix + ((warpgroup * kMmaRows + b.rows(kMmaRows)) * Rounds::kRowBytes).i64(),
            b.splat(b.boolean(true), kMmaRows, 1), shared.staging, kTile);
      };
      // Two short pauses in a warpgroup's MMAs are easier for the other to fill than a long one.
      bool hasStoredWeights = false;
      auto multiplyDp = [&](const Expr &weights) {
        hasStoredWeights = !weights.isNull();
        if (hasStoredWeights)
          store(Rounds::kWeights, weights);
        return multiply(warpgroup, 1, isLastTile);
      };
      auto [weights, dScores] = gradients.apply(
          tile, Dropout(program, tile),
          {qk, stats.isHuge, [&](Expr RowStats::*which) { return stats.*which; }, multiplyDp});
      if (!hasStoredWeights)
        store(Rounds::kWeights, weights);
      store(Rounds::kDScores, dScores);
    });
  }
};

} // namespace

SharedUse measureStoredTiles(const Program &program, const StoredConfig &config) {
  return measureShared(program.dtype().getContext(),
                       [&](KernelBuilder &b) { SharedMemory memory(b, program, config); });
}

Kernel buildStoredTiles(ModuleOp module, const StoredWork &work, const StoredConfig &config,
                        Formulas &host) {
  return TileKernel(module, work, config, host).build();
}

} // namespace attnc
