// An item is one slice of a tile of rows of any of the three gradients. Sharing a kernel evens out
// the end of a round, and lets dQ and dK find a tile of dS in L2.
#include "lowering/schedule/backward/StoredBackward.h"

namespace attnc {
namespace {

using tile::kMmaRows;

constexpr int64_t kTile = Rounds::kTile;

/// The width of all slices that takes the fewest bytes of operands.
int64_t widthFor(const Program &program) {
  auto cost = [&](int64_t width) {
    return (2 * llvm::divideCeilSigned(program.headDim(), width) +
            llvm::divideCeilSigned(program.vHeadDim(), width)) *
           (width + kMmaRows);
  };
  return std::ranges::min({256, 192, 128}, {}, cost);
}

GradientSums sumsOf(const Program &program, const Plan &byKeys, Role gradient) {
  Slices slices(columnsOf(program, gradient), widthFor(program));
  slices.width = widthFor(program);
  return {gradient, byKeys.outer, slices};
}

class GemmKernel : RoundKernel {
public:
  GemmKernel(ModuleOp module, const StoredWork &work, Formulas &host)
      : RoundKernel(module, "backward_gemm", work, host),
        dk(sumsOf(program, work.byKeys, Role::DK)), dv(sumsOf(program, work.byKeys, Role::DV)),
        width(dk.slices.width), keySlices(dk.slices.count + dv.slices.count),
        byKeys(work.byKeys, host, 1), byQueries(work.byQueries, host, 1),
        keyUnits(work.byKeys.rows * keySlices),
        units(keyUnits + rounds.heads.count * rounds.slots.count * dk.slices.count),
        sweep(rounds.groups.count, units, true, host), queue(allocateQueue(b)),
        ring(b, "operands", kStages, kWarps, kProducers),
        lhs(b.allocate("left", b.getType<tile::BufferType>(kStages * kWarpgroups, kMmaRows,
                                                           kMmaRows, program.dtype()))),
        rhs(b.allocate("right",
                       b.getType<tile::BufferType>(kStages, kMmaRows, width, program.dtype()))),
        staging(b.words("output", kWarps * 128)), isFilled(b.words("stages", kStages)) {
    tiles = b.tensorMap(
        {rounds.address,
         {kTile, kTile, int{Rounds::kMatrices}, max(rounds.rows() * rounds.keyTiles, 1)},
         {kMmaRows, kMmaRows, 1, 1, 1},
         {Rounds::kRowBytes, Rounds::kMatrixBytes, Rounds::kMatrices * Rounds::kMatrixBytes}});
    dk.address = rounds.unfinished;
    dv.address = dk.address + work.byKeys.rows * dk.tileBytes();
  }

  Kernel build() {
    return finish(queue, 1, sweep.cells(),
                  {[&](const Expr &ticket) { take(ticket); }, nullptr,
                   [&](const Expr &warpgroup, function_ref<WorkItem()> item, const Expr &slice) {
                     compute(warpgroup, item, slice);
                   }});
  }

private:
  static constexpr int64_t kStages = 4, kProducers = kWarpgroups + 1;
  /// Unfinished between rounds.
  GradientSums dk, dv;
  /// An item's note counts the slices of dK, then those of dV, then those of dQ.
  int64_t width, keySlices;
  WorkOrder byKeys, byQueries;
  /// The items of one group.
  Host keyUnits, units;
  Sweep sweep;
  WorkQueue queue;
  Ring ring;
  Value lhs, rhs, staging;
  /// For each stage. An empty one ends an item.
  Value isFilled;
  /// The tensor map of the round's tiles.
  Value tiles;

  void forKeyGradient(const Expr &slice, KernelBuilder::Carried carried,
                      function_ref<void(const GradientSums &, Expr slice)> body) {
    b.when(
        slice < dk.slices.count, carried, [&] { body(dk, slice); },
        [&] { body(dv, slice - dk.slices.count); });
  }

  //===-- Loading -----------------------------------------------------------------------------===//

  /// Tiles of keys and of queries alternate in proportion, each from the longest on.
  void take(const Expr &ticket) {
    auto [group, unit] = sweep.cellOf(b, ticket);
    auto keysBefore = [&](const Expr &end) {
      return ((end.i64() * b.arg64(keyUnits) + b.arg64(units - 1)) / b.arg64(units)).i32();
    };
    Expr before = keysBefore(unit);
    b.when(
        keysBefore(unit + 1) > before, {&number, &use}, [&] { takeKeys(group, before); },
        [&] { takeQueries(group, unit - before); });
  }

  void takeKeys(const Expr &group, const Expr &unit) {
    Rounds::Head first = rounds.headAt(b, group, b.i32(0));
    WorkOrder::Place place{first.sequence, {}, unit / keySlices};
    WorkItem rows = byKeys.item(b, place, first.head);
    rows.kvHead = first.kvHead;
    loadItem(rows, unit % keySlices, [&] {
      b.forRange(0, b.arg32(rounds.heads.count), {&use}, [&](const Expr &index) {
        Rounds::Head head = rounds.headAt(b, group, index);
        WorkItem item = byKeys.forHead(b, place, rows, head.head);
        forEachTile(work.byKeys, item, [&](const Expr &, const Expr &firstQuery, auto) {
          Expr slot = work.byKeys.inner.firstSlot(b, item.sequence) + firstQuery / kTile;
          b.when(
              within(slot - b.arg32(rounds.slots.first), b.arg32(rounds.slots.count)), {&use}, [&] {
                forKeyGradient(unit % keySlices, {&use}, [&](auto &sums, const Expr &slice) {
                  loadTile(sums.gradient, item, slice,
                           rounds.firstTileOf(b, head, slot) + item.firstRow / kTile, firstQuery);
                });
              });
        });
      });
    });
  }

  void takeQueries(const Expr &group, const Expr &unit) {
    Expr slice = unit % dk.slices.count, index = unit / dk.slices.count,
         heads = b.arg32(rounds.heads.count);
    Rounds::Row row =
        rounds.rowAt(b, byQueries, rounds.headAt(b, group, index % heads), index / heads);
    loadItem(row.item, keySlices + slice, [&] {
      forEachTile(work.byQueries, row.item, [&](const Expr &, const Expr &firstKey, auto) {
        loadTile(Role::DQ, row.item, slice, row.firstTile + firstKey / kTile, firstKey);
      });
    });
  }

  void loadItem(const WorkItem &item, const Expr &note, function_ref<void()> loadTiles) {
    b.when(item.rows > 0, {&number, &use}, [&] {
      handOver(queue, item, note);
      loadTiles();
      ring.awaitFree(use);
      b.write(0, isFilled, ring.slot(use));
      for (int64_t producer = 0; producer < kProducers; ++producer)
        ring.publish(use);
      use = use + 1;
      number = number + 1;
    });
  }

  /// In two halves, each a stage.
  void loadTile(Role gradient, const WorkItem &item, const Expr &slice, const Expr &stored,
                const Expr &firstColumn) {
    bool ofKeys = gradient != Role::DQ;
    MatrixMap source(b, program,
                     !ofKeys                ? Role::K
                     : gradient == Role::DK ? Role::Q
                                            : Role::DOut,
                     rhs);
    Box origin = source.originOf(item.sequence, ofKeys ? item.head : item.kvHead);
    auto loadHalf = [&](const Expr &half) {
      ring.awaitFree(use);
      b.write(1, isFilled, ring.slot(use));
      for (int64_t warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) {
        Expr own = b.i32(warpgroup * kMmaRows);
        Box box{ofKeys ? half : own,
                b.i32(int{gradient == Role::DV ? Rounds::kWeights : Rounds::kDScores}), stored};
        ring.copyTo(use, tiles, box.from(ofKeys ? own : half),
                    {lhs, ring.slot(use) * kWarpgroups + warpgroup});
      }
      source.locate(
          origin.below(firstColumn + half).from(slice * width),
          [&](Value map, const Box &box) { ring.copyTo(use, map, box, {rhs, ring.slot(use)}); });
      use = use + 1;
    };
    b.forRange(0, kTile, {&use}, loadHalf, kMmaRows);
  }

  //===-- Computing ---------------------------------------------------------------------------===//

  void accumulate(Expr &total, const Expr &warpgroup, bool transposes) {
    auto hasOperands = [&] {
      ring.awaitFull(use);
      return b.read(isFilled, ring.slot(use)) > 0;
    };
    auto release = [&] {
      ring.release(use);
      use = use + 1;
    };
    b.whileLoop({&use, &total}, hasOperands, [&] {
      total = b.wait(
          b.matmul({lhs, ring.slot(use) * kWarpgroups + warpgroup, transposes ? b.i32(0) : Expr()},
                   {rhs, ring.slot(use)}, false, total));
      release();
    });
    b.syncGroup(warpgroup); // no MMA has brought its lanes together
    release();
  }

  void compute(const Expr &warpgroup, function_ref<WorkItem()> item, const Expr &note) {
    auto firstRow = [&] { return item().firstRow + warpgroup * kMmaRows; };
    auto store = [&](Role gradient, const Slices &slices, const Expr &slice, const Expr &total) {
      storeGradient(b, program, gradient, item().sequence, headOf(item(), axisOf(gradient)),
                    firstRow(), slices, slice, total, staging);
    };
    auto unfinished = [&] {
      Expr band = (work.byKeys.outer.firstSlot(b, item().sequence) * kTile + firstRow()) / kMmaRows;
      auto placeIn = [&](const GradientSums &sums, const Expr &slice) {
        return b.arg64(sums.address) + band.i64() * sums.bandBytes() +
               (slice * (width / kMmaRows * tile::kSumsBlockBytes)).i64();
      };
      return select(note < dk.slices.count, placeIn(dk, note), placeIn(dv, note - dk.slices.count));
    };
    auto ofKeys = [&] {
      Expr total = b.splat(b.f32(0), kMmaRows, width);
      b.when(b.arg32(rounds.heads.isFirst * rounds.slots.isFirst) < 1, {&total},
             [&] { total = {b, tile::LoadSumsOp::create(b, total.type(), unfinished())}; });
      accumulate(total, warpgroup, true);
      auto finishRows = [&] {
        forKeyGradient(note, {}, [&](const GradientSums &sums, const Expr &slice) {
          store(sums.gradient, sums.slices, slice, total);
        });
      };
      // A warpgroup has one band, so either gradient's distance between bands will do.
      b.when(b.arg32(rounds.heads.isLast * rounds.slots.isLast) > 0, {}, finishRows,
             [&] { dk.store(b, total, unfinished()); });
    };
    b.when(note < keySlices, {&use}, ofKeys, [&] {
      Expr total = b.splat(b.f32(0), kMmaRows, width);
      accumulate(total, warpgroup, false);
      store(Role::DQ, dk.slices, note - keySlices, total);
    });
  }
};

} // namespace

Host measureUnfinishedSums(const Program &program, const Plan &byKeys) {
  return byKeys.rows * (sumsOf(program, byKeys, Role::DK).tileBytes() +
                        sumsOf(program, byKeys, Role::DV).tileBytes());
}

Kernel buildStoredGemm(ModuleOp module, const StoredWork &work, Formulas &host) {
  return GemmKernel(module, work, host).build();
}

} // namespace attnc
