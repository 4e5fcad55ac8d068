#include "lowering/schedule/backward/StoredBackward.h"

#include "lowering/schedule/backward/ScoreGradients.h"

namespace attnc {
namespace {

using attn::Axis;
using tile::kMmaRows;
using tile::kWarpgroupWarps;

constexpr int64_t kTile = BackwardConfig::kStoredTiles.blockM, kTeams = kTile / kMmaRows;
constexpr int64_t kRowBytes = 2 * kTile, kMatrixBytes = kTile * kRowBytes;
/// The matrices of a stored tile.
enum Stored : uint8_t { kWeights, kDScores, kMatrices };

/// The part of a count that a round takes.
struct Share {
  /// Takes its own digit off `round`.
  Share(const Host &all, const Host &most, Host &round)
      : rounds(max(ceilDiv(all, max(most, 1)), 1)), each(ceilDiv(all, rounds)) {
    Host index = round - round / rounds * rounds;
    round = round / rounds;
    first = index * each;
    count = max(min(each, all - first), 0);
    isFirst = index < 1;
    isLast = rounds - 2 < index;
  }

  Host rounds, each, first, count, isFirst, isLast;
};

/// A round takes as many rows of tiles as the cap allows: whole groups, which are the query heads
/// of one sequence's key head; or some heads of one group; or some rows of one head. So at most one
/// key head's gradients are unfinished between rounds.
struct Rounds {
  Rounds(const StoredWork &work, Regions &workspace, Formulas &host)
      : keyTiles(max(ceilDiv(host[Quantity::KvLen], kTile), 1)), allSlots(work.byQueries.rows),
        allGroups((work.program.isPacked() ? 1 : host[Quantity::Batch]) * host[Quantity::KvHeads]),
        rowBytes(keyTiles * (kMatrices * kMatrixBytes)),
        fitting(max(host[Quantity::StoredTileCap] / rowBytes, 1)), round(host[Quantity::Round]),
        slots(allSlots, fitting, round), heads(groupSize(host), fitting / allSlots, round),
        groups(allGroups, fitting / (allSlots * groupSize(host)), round),
        address(workspace.reserve(min(max(host[Quantity::StoredTileCap], rowBytes),
                                      allGroups * groupSize(host) * allSlots * rowBytes))) {}

  Host keyTiles, allSlots, allGroups, rowBytes, fitting, round;
  Share slots, heads, groups;
  Host address;

  Host rows() const { return groups.count * heads.count * slots.count; }

  /// A head of the round. Both indices count from the round's first.
  struct Head {
    Expr sequence, kvHead, head, firstTile;
  };
  Head headAt(KernelBuilder &b, const Expr &group, const Expr &head) const {
    Expr column = b.arg32(groups.first) + group, kvHeads = b.arg32(b.host[Quantity::KvHeads]);
    return {column / kvHeads, column % kvHeads,
            column % kvHeads * b.arg32(groupSize(b.host)) + b.arg32(heads.first) + head,
            (group * b.arg32(heads.count) + head) * b.arg32(slots.count * keyTiles)};
  }
  /// `slot` is the queries' in their tiling.
  Expr tileOf(KernelBuilder &b, const Head &head, const Expr &slot, const Expr &firstKey) const {
    return head.firstTile + (slot - b.arg32(slots.first)) * b.arg32(keyTiles) + firstKey / kTile;
  }

  struct Row {
    Head head;
    Expr slot;
    WorkItem item;
  };
  /// The last rows go first, as they are the longest under most masks.
  Row rowAt(KernelBuilder &b, const WorkOrder &order, const Expr &number) const {
    Expr columns = b.arg32(groups.count * heads.count), column = number % columns,
         count = b.arg32(heads.count);
    Row row{headAt(b, column / count, column % count),
            b.arg32(slots.first + slots.count - 1) - number / columns};
    row.item = order.itemInSlot(b, row.head.sequence, row.head.head, row.slot);
    row.item.kvHead = row.head.kvHead;
    return row;
  }
};

/// A block of two teams and a loading warp that multiplies pairs of operands as they arrive.
class ProductKernel {
protected:
  ProductKernel(ModuleOp module, StringRef name, const StoredWork &work, const Rounds &rounds,
                Formulas &host, int64_t stages, int64_t depth, std::pair<int64_t, int64_t> rhsShape)
      : b(module, name, host), program(work.program), work(work), rounds(rounds),
        ring(b, "operands", stages, kTeams * kWarpgroupWarps, kTeams + 1),
        lhs(b.allocate("left", b.getType<tile::BufferType>(stages * kTeams, kMmaRows, depth,
                                                           program.dtype()))),
        rhs(b.allocate("right", b.getType<tile::BufferType>(stages, rhsShape.first, rhsShape.second,
                                                            program.dtype()))),
        staging(b.words("output", kTeams * kWarpgroupWarps * 128)) {}

  KernelBuilder b;
  const Program &program;
  const StoredWork &work;
  const Rounds &rounds;
  Ring ring;
  Value lhs, rhs, staging;
  /// The pairs so far.
  Expr use;

  Expr lhsStage(const Expr &team) const { return ring.slot(use) * kTeams + team; }

  Kernel finish(const Host &blocks, function_ref<void(Expr team)> compute,
                function_ref<void()> load) {
    RegisterBudget registers{kTeams};
    auto start = [&] {
      b.joinChain();
      use = b.i32(0);
    };
    b.role("compute", kTeams, kWarpgroupWarps, registers.computing(), [&](const Expr &team) {
      start();
      compute(team);
    });
    b.role("load", 1, 1, registers.loading(), [&](const Expr &) {
      start();
      load();
    });
    return b.finish(Kernel::Stage::Round, blocks, true);
  }

  void loadPair(Value lhsMap, function_ref<Box(int64_t team)> ofTeam, Value rhsMap,
                const Box &box) {
    ring.awaitFree(use);
    for (int64_t team = 0; team < kTeams; ++team)
      ring.copyTo(use, lhsMap, ofTeam(team), {lhs, lhsStage(b.i32(team))});
    ring.copyTo(use, rhsMap, box, {rhs, ring.slot(use)});
    use = use + 1;
  }

  void multiplyPair(Expr &sums, const Expr &team, bool transposeLhs, bool transposeRhs) {
    ring.awaitFull(use);
    sums = b.wait(b.matmul({lhs, lhsStage(team), transposeLhs ? b.i32(0) : Expr()},
                           {rhs, ring.slot(use)}, transposeRhs, sums));
    ring.release(use);
    use = use + 1;
  }

  void forEachTile(const Plan &plan, const WorkItem &item, KernelBuilder::Carried more,
                   function_ref<void(Expr firstColumn, Expr isPartial)> visit) {
    TileCursor cursor(b, plan, item);
    Expr skipped = item.skipped.isNull() ? b.i32(0) : item.skipped;
    cursor.skip(skipped);
    SmallVector<Expr *> carried = cursor.state();
    carried.push_back(&use);
    carried.append(more.begin(), more.end());
    b.forRange(skipped, skipped + item.tiles, carried, [&](const Expr &step) {
      auto [index, isPartial] = cursor.next(step);
      visit(plan.firstColumnOf(item.sequence, index), isPartial);
    });
  }
};

/// Stores P and dS. Nothing is held, so a row's tiles are simply divided among blocks.
class TileKernel : ProductKernel {
public:
  TileKernel(ModuleOp module, const StoredWork &work, const Rounds &rounds, Formulas &host)
      : ProductKernel(module, "backward_tiles", work, rounds, host,
                      BackwardConfig::kStoredTiles.stages, kDepth, {kTile, kDepth}),
        plan(work.byQueries), order(plan, host, 1),
        memory(b, program, Axis::Q, {kTeams, kWarpgroupWarps, kMmaRows, kTile}, kTeams),
        gradients(b, program, Axis::Q, memory, work.learned, true) {}

  Kernel build() {
    return finish(
        rounds.rows() * kParts, [&](const Expr &team) { compute(team); }, [&] { load(); });
  }

private:
  static constexpr int64_t kDepth = 128, kParts = 4;
  const Plan &plan;
  WorkOrder order;
  ProgramMemory memory;
  ScoreGradients gradients;

  Rounds::Row locate() {
    Rounds::Row row = rounds.rowAt(b, order, b.blockId() / kParts);
    row.item.part = b.blockId() % kParts;
    row.item.split(b.i32(kParts));
    return row;
  }

  void load() {
    std::array held = {MatrixSource(b, program, Role::Q, lhs),
                       MatrixSource(b, program, Role::DOut, lhs)};
    std::array streamed = {MatrixSource(b, program, Role::K, rhs),
                           MatrixSource(b, program, Role::V, rhs)};
    WorkItem item = locate().item;
    forEachTile(plan, item, {}, [&](const Expr &firstKey, const Expr &) {
      for (auto [left, right, columns] :
           llvm::zip(held, streamed, std::array{program.headDim(), program.vHeadDim()})) {
        auto loadStep = [&](const Expr &column) {
          auto ofTeam = [&](int64_t team) {
            return left.originOf(item.sequence, item.head)
                .below(item.firstRow + team * kMmaRows)
                .from(column);
          };
          loadPair(left.map, ofTeam, right.map,
                   right.originOf(item.sequence, item.kvHead).below(firstKey).from(column));
        };
        b.forRange(0, columns, {&use}, loadStep, kDepth);
      }
    });
  }

  void compute(const Expr &team) {
    Rounds::Row row = locate();
    const WorkItem &item = row.item;
    Expr firstRow = item.firstRow + team * kMmaRows;
    auto rows = [&] {
      return Rows::of(b, team, plan.siteOf(item.sequence, item.head), firstRow, kMmaRows);
    };
    b.when(item.tiles > 0, {}, [&] {
      memory.tables.fill(team, rows().site);
      b.meetTeam(team);
      gradients.open(rows(), b.i32(0));
      Totals totals =
          work.deltas.loadTotals(b, {item.sequence, item.head, firstRow, b.rows(kMmaRows)});
      auto multiply = [&](int64_t columns) {
        Expr sums = b.splat(b.f32(0), kMmaRows, kTile);
        b.forRange(
            0, columns, {&use, &sums}, [&](const Expr &) { multiplyPair(sums, team, false, true); },
            kDepth);
        return sums;
      };
      forEachTile(plan, item, {}, [&](const Expr &firstKey, const Expr &isPartial) {
        Expr isCut = (firstKey + kTile > item.sequence.kv.length) | (item.rows < kTile);
        Logits::Tile tile{{&b, rows(), firstKey, kTile},
                          gradients.rowTerms,
                          team,
                          gradients.logits.flagsOf(isPartial, isCut),
                          rows};
        Expr products = multiply(program.headDim());
        gradients.logits.prepare(tile);
        auto [weights, dScores] = gradients.apply(
            tile, Dropout(program, tile),
            {products, totals.isHuge, [&](Expr Totals::*which) { return totals.*which; },
             [&] { return multiply(program.vHeadDim()); }});

        Expr first =
            b.arg64(rounds.address) +
            rounds.tileOf(b, row.head, row.slot, firstKey).i64() * (kMatrices * kMatrixBytes);
        Expr addresses = first + ((team * kMmaRows + b.rows(kMmaRows)) * kRowBytes).i64();
        for (auto [which, values] : {std::pair(kWeights, weights), {kDScores, dScores}})
          tile::StoreRowsOp::create(b, values.to(program.dtype()), addresses + which * kMatrixBytes,
                                    b.splat(b.boolean(true), kMmaRows, 1), staging, kTile);
      });
    });
  }
};

/// dQ = dS x K, dK = dS' x Q or dV = P' x dO. A block takes one slice of a tile of rows.
class GradientKernel : ProductKernel {
public:
  GradientKernel(ModuleOp module, const StoredWork &work, const Rounds &rounds,
                 const GradientSums &sums, Formulas &host)
      : ProductKernel(module,
                      sums.gradient == Role::DQ   ? "backward_dq"
                      : sums.gradient == Role::DK ? "backward_dk"
                                                  : "backward_dv",
                      work, rounds, host, 4, kMmaRows, {kMmaRows, sums.slices.width}),
        sums(sums), byKeys(sums.gradient != Role::DQ), plan(byKeys ? work.byKeys : work.byQueries),
        order(plan, host, 1) {}

  Kernel build() {
    Host rows = byKeys ? rounds.groups.count * plan.rows : rounds.rows();
    return finish(
        rows * sums.slices.count, [&](const Expr &team) { compute(team); }, [&] { load(); });
  }

private:
  const GradientSums &sums;
  bool byKeys;
  const Plan &plan;
  WorkOrder order;

  Expr slice() { return b.blockId() % sums.slices.count; }
  Expr group() { return b.blockId() / sums.slices.count % b.arg32(rounds.groups.count); }
  WorkOrder::Place place() {
    return {rounds.headAt(b, group(), b.i32(0)).sequence,
            {},
            b.blockId() / sums.slices.count / b.arg32(rounds.groups.count)};
  }

  /// The rows, with the round's first head if they are keys.
  Rounds::Row locate() {
    if (!byKeys)
      return rounds.rowAt(b, order, b.blockId() / sums.slices.count);
    Rounds::Row row{rounds.headAt(b, group(), b.i32(0))};
    row.item = order.item(b, place(), row.head.head);
    row.item.kvHead = row.head.kvHead;
    return row;
  }

  /// Visits the round's stored tiles that bear on the rows, each in two halves.
  void forEachHalf(
      const Rounds::Row &row, KernelBuilder::Carried more,
      function_ref<void(const WorkItem &, Expr stored, Expr firstColumn, Expr half)> visit) {
    SmallVector<Expr *> carried(more);
    carried.push_back(&use);
    auto inHalves = [&](const WorkItem &item, const Expr &stored, const Expr &firstColumn) {
      b.forRange(
          0, kTile, carried, [&](const Expr &half) { visit(item, stored, firstColumn, half); },
          kMmaRows);
    };
    if (!byKeys) {
      forEachTile(plan, row.item, more, [&](const Expr &firstKey, const Expr &) {
        inHalves(row.item, rounds.tileOf(b, row.head, row.slot, firstKey), firstKey);
      });
      return;
    }
    b.forRange(0, b.arg32(rounds.heads.count), carried, [&](const Expr &index) {
      Rounds::Head head = rounds.headAt(b, group(), index);
      WorkItem item = order.forHead(b, place(), row.item, head.head);
      forEachTile(plan, item, more, [&](const Expr &firstQuery, const Expr &) {
        Expr slot = plan.inner.firstSlot(b, item.sequence) + firstQuery / kTile;
        b.when(within(slot - b.arg32(rounds.slots.first), b.arg32(rounds.slots.count)), carried,
               [&] { inHalves(item, rounds.tileOf(b, head, slot, item.firstRow), firstQuery); });
      });
    });
  }

  void load() {
    Value tiles =
        b.tensorMap({rounds.address,
                     {kTile, kTile, int{kMatrices}, max(rounds.rows() * rounds.keyTiles, 1)},
                     {kMmaRows, kMmaRows, 1, 1, 1},
                     {kRowBytes, kMatrixBytes, kMatrices * kMatrixBytes}});
    MatrixSource source(b, program,
                        !byKeys                     ? Role::K
                        : sums.gradient == Role::DK ? Role::Q
                                                    : Role::DOut,
                        rhs);
    forEachHalf(
        locate(), {},
        [&](const WorkItem &item, const Expr &stored, const Expr &firstColumn, const Expr &half) {
          auto ofTeam = [&](int64_t team) {
            Expr own = b.i32(team * kMmaRows);
            return Box{byKeys ? half : own,
                       b.i32(int{sums.gradient == Role::DV ? kWeights : kDScores}), stored}
                .from(byKeys ? own : half);
          };
          Box box = source.originOf(item.sequence, headOf(item, plan.inner.axis))
                        .below(firstColumn + half);
          loadPair(tiles, ofTeam, source.map, box.from(slice() * sums.slices.width));
        });
  }

  void compute(const Expr &team) {
    Rounds::Row row = locate();
    const WorkItem &item = row.item;
    b.when(item.rows > 0, {}, [&] {
      Expr firstRow = item.firstRow + team * kMmaRows,
           total = b.splat(b.f32(0), kMmaRows, sums.slices.width);
      auto unfinished = [&] {
        Expr band = (plan.outer.firstSlot(b, item.sequence) * kTile + firstRow) / kMmaRows;
        return b.arg64(sums.address) + band.i64() * sums.bandBytes() +
               (slice() * (sums.slices.width / kMmaRows * tile::kSumsBlockBytes)).i64();
      };
      if (byKeys)
        b.when(b.arg32(rounds.heads.isFirst * rounds.slots.isFirst) < 1, {&total},
               [&] { total = {b, tile::LoadSumsOp::create(b, total.type(), unfinished())}; });
      forEachHalf(row, {&total},
                  [&](const auto &...) { multiplyPair(total, team, byKeys, false); });
      auto finishRows = [&] {
        storeGradient(b, program, sums.gradient, item.sequence, headOf(item, plan.outer.axis),
                      firstRow, sums.slices, slice(), total, staging);
      };
      if (byKeys)
        b.when(b.arg32(rounds.heads.isLast * rounds.slots.isLast) > 0, {}, finishRows,
               [&] { sums.store(b, total, unfinished()); });
      else
        finishRows();
    });
  }
};

} // namespace

void addStoredKernels(ModuleOp module, const StoredWork &work, Regions &workspace, Formulas &host,
                      Variant &variant) {
  Rounds rounds(work, workspace, host);
  variant.rounds = (rounds.groups.rounds * rounds.heads.rounds * rounds.slots.rounds).in(host);
  variant.kernels.push_back(TileKernel(module, work, rounds, host).build());
  for (Role gradient : {Role::DK, Role::DV, Role::DQ}) {
    GradientSums sums(gradient, work.byKeys.outer, {columnsOf(work.program, gradient), 256});
    if (gradient != Role::DQ)
      sums.address = workspace.reserve(work.byKeys.rows * sums.tileBytes());
    variant.kernels.push_back(GradientKernel(module, work, rounds, sums, host).build());
  }
}

} // namespace attnc
