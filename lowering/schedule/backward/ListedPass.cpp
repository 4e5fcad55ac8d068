#include "lowering/schedule/backward/ListedPass.h"

#include "lowering/schedule/backward/ScoreGradients.h"
#include "lowering/schedule/builder/Budget.h"
#include "lowering/schedule/operands/MmaOperands.h"
#include "lowering/schedule/work/ChoosingRows.h"

namespace attnc {
namespace {

constexpr int64_t kColumns = tile::kMmaRows;
/// The rows of the current tile, of the one that is being loaded, and of the one after it.
constexpr int64_t kDescribedTiles = 3;

struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, const Tiles &tiles)
      : ofProgram(b, program, attn::Axis::Kv, {1, tiles.warps, tiles.blockN, kColumns}, 1),
        held{
            {{b, program, Role::K, tiles.blockN, true}, {b, program, Role::V, tiles.blockN, true}}},
        streams{{{b, program, Role::Q, tiles.stages, kColumns, held[0].depth.all},
                 {b, program, Role::DOut, tiles.stages, kColumns, held[1].depth.all}}},
        dScores(b.allocate(
            "dS", b.getType<tile::BufferType>(1, tiles.blockN, kColumns, program.dtype()))),
        stats(b.words("stats", 2 * ColumnStats::wordsFor(kColumns))),
        described(b.words("rows", kDescribedTiles * kColumns * 2)),
        item(b.words("work item", WorkItem::wordsOf(false))),
        staging(b.words("output", int64_t{tiles.warps} * 64)) {}

  ProgramMemory ofProgram;
  std::array<MmaHeld, 2> held;
  std::array<MmaStream, 2> streams;
  /// A described row is its query, and then its head above its BlockClass.
  Value dScores, stats, described, item, staging;
};

class ListedPass {
public:
  ListedPass(ModuleOp module, const ListedWork &work, Formulas &host)
      : b(module, "backward", host), work(work), program(work.program), tiles(work.tiles),
        table(work.lists.table()), shared(b, program, tiles), found(b, work.lists, tiles.warps),
        gradients(b, program, attn::Axis::Kv, shared.ofProgram, work.learned, true) {}

  Kernel build() {
    // An item should have a few dozen tiles. Items with the same queries run together, which keeps
    // those in L2, and no block of keys that all queries choose is left to one item.
    Host rounds = ChoosingRows::roundsOf(work.lists, tiles.warps, b.host);
    Host share = max(ChoosingRows::rarity(work.lists, b.host) / (int64_t{2} * tiles.warps), 1);
    Host parts = ceilDiv(rounds, share);
    HeadTiles keyTiles{{attn::Axis::Kv, tiles.blockN, program.storage()}};
    b.kernel.setResidents(2);
    b.role("compute", 1, tiles.warps, std::nullopt, [&](const Expr &) {
      Expr slots = b.arg32(keyTiles.tiling.slots(b.host)), column = b.blockId() / slots;
      HeadTiles::Tile tile =
          keyTiles.locate(b, column / b.arg32(parts) * slots + b.blockId() % slots);
      Expr first = column % b.arg32(parts) * b.arg32(share);
      WorkItem item{tile.sequence, tile.firstRow, tile.rows};
      item.kvHead = tile.head;
      item.tiles = min(first + b.arg32(share), b.arg32(rounds));
      item.write(b, shared.item, b.i32(0), false);
      b.when((tile.rows > 0) & (tile.sequence.q.length > 0), {}, [&] { takeRounds(first); });
    });
    return b.finish(Kernel::Stage::Attention, keyTiles.count(b.host) * parts, false);
  }

private:
  KernelBuilder b;
  const ListedWork &work;
  const Program &program;
  const Tiles &tiles;
  bool onWgmma = listedPassTakesWgmma(program, tiles);
  BlockTable table;
  SharedMemory shared;
  ChoosingRows found;
  ScoreGradients gradients;
  /// The rows that the round has found.
  Expr count;
  Expr dK, dV;

  /// Reading it again where it is needed saves registers.
  WorkItem keys() { return WorkItem::read(b, shared.item, b.i32(0), false); }

  //===-- The gathered rows -------------------------------------------------------------------===//

  static Expr placeOf(const Expr &first, const Expr &step) {
    return (first % (kDescribedTiles * kColumns) + step) * 2;
  }
  Expr queryAt(const Expr &first, const Expr &step) {
    return b.read(shared.described, placeOf(first, step));
  }
  Expr headAndClassAt(const Expr &first, const Expr &step) {
    return b.read(shared.described, placeOf(first, step) + 1);
  }
  Expr headAt(const Expr &first, const Expr &step) { return headAndClassAt(first, step) / 4; }

  void describe(const Expr &first) {
    Expr step = b.lanesFor(kColumns) % kColumns;
    auto [head, query, kind] = found.rowAt(keys(), first + step);
    b.write(query, shared.described, placeOf(first, step));
    b.write(head * 4 + kind, shared.described, placeOf(first, step) + 1);
  }

  Rows rows() {
    Site site{keys().sequence, keys().kvHead * b.arg32(groupSize(b.host)), &table, attn::Axis::Kv};
    site.listed = {count,
                   [this](const Expr &first, const Expr &step) { return queryAt(first, step); },
                   [this](const Expr &, const Expr &, const Expr &first, const Expr &step) {
                     return headAndClassAt(first, step) % 4;
                   },
                   [this](const Expr &first, const Expr &step) { return headAt(first, step); }};
    return Rows::of(b, b.i32(0), site, keys().firstRow, tiles.blockN);
  }

  Value gather(const Expr &first) {
    Expr step = min(b.gatheredRows(shared.streams[0].buffer), kColumns - 1);
    Expr query = queryAt(first, step), head = headAt(first, step);
    Value token;
    for (auto [matrix, stream] : llvm::zip(std::array{Role::Q, Role::DOut}, shared.streams))
      token = tile::GatherRowsOp::create(
          b, select(first + step < count, rowAddress(b, matrix, keys().sequence, head, query), 0),
          b.i32(columnsOf(program, matrix)), stream.buffer, stream.stage(first / kColumns), nullptr,
          nullptr, TypeAttr(), nullptr);
    return token;
  }

  ColumnStats statsAt(const Expr &first) {
    return {b, shared.stats, first / kColumns % 2 * ColumnStats::wordsFor(kColumns), kColumns};
  }
  RowStats loadStats(const Expr &first) {
    auto [lane, steps] = ColumnStats::sharesOf(b, kColumns);
    return work.deltas.loadStats(
        b, {keys().sequence, headAt(first, lane + steps), b.i32(0), queryAt(first, lane + steps)});
  }

  //===-- One tile ----------------------------------------------------------------------------===//

  /// dQ = dS x K, a panel of columns at a time.
  void addDq(const Expr &first) {
    using tile::kSumsBlock;
    int64_t rowsAtOnce = tiles.warps * tile::kWarpRows;
    auto addRows = [&](const Expr &done) {
      Expr step = done + b.rows(rowsAtOnce);
      Expr row = work.dq.rowOf(b, keys().sequence, headAt(first, step), queryAt(first, step));
      auto addPanel = [&](const Expr &column) {
        Expr zero = b.i32(0);
        Value keys = shared.held[0].buffer();
        Expr sums = onWgmma
                        ? b.wait(b.matmul({shared.dScores, zero, zero},
                                          {keys, zero, column / kSumsBlock}, false))
                        : Expr(b, tile::MmaOp::create(b, b.splat(b.f32(0), rowsAtOnce, kSumsBlock),
                                                      shared.dScores, zero, step, keys, zero,
                                                      step * 0 + column, false, tiles.blockN));
        work.dq.add(b, sums, {row, first + step < count, column}, shared.staging);
      };
      b.forRange(0, program.headDim(), {}, addPanel, kSumsBlock);
    };
    b.forRange(0, kColumns, {}, addRows, rowsAtOnce);
  }

  void advance(const Expr &first, Expr &isHuge) {
    RowStats next = loadStats(first + kColumns);
    Expr isCut = (count - first < kColumns) | (keys().rows < tiles.blockN), step = first / kColumns;
    Logits::Tile tile{{&b, rows(), first, kColumns},
                      gradients.rowTerms,
                      b.i32(0),
                      gradients.logits.flagsOf(found.needsMask(), isCut),
                      [&] { return rows(); }};
    gradients.logits.prepare(tile);
    auto streamed = [&](size_t which) {
      return KernelBuilder::Stage{shared.streams[which].buffer, shared.streams[which].stage(step)};
    };
    std::array<Value, 2> pending;
    for (size_t which = 0; which < pending.size() && onWgmma; ++which)
      pending[which] = b.matmul({shared.held[which].buffer(), b.i32(0)}, streamed(which), true);
    auto multiplyHeld = [&](size_t which) {
      if (onWgmma)
        return b.wait(pending[which]);
      return shared.held[which].multiply(keys().sequence, keys().kvHead, b.rows(tiles.blockN),
                                         tile.rows.isReal, shared.streams[which], step);
    };
    auto stat = [&](Expr RowStats::*which) { return statsAt(first).read(which); };
    Expr qk = multiplyHeld(0);
    statsAt(first + kColumns).write(next);
    auto [weights, dScores] = gradients.apply(
        tile, Dropout(), {qk, isHuge, stat, [&](const Expr &) { return multiplyHeld(1); }});
    isHuge = next.isHuge;

    dScores = dScores.to(program.dtype());
    tile::StoreOperandOp::create(b, dScores, shared.dScores, b.i32(0));
    if (onWgmma) {
      tile::FenceProxyOp::create(b);
      pending[1] = b.matmul({weights.to(program.dtype())}, streamed(1), false, dV);
      pending[0] = b.matmul({dScores}, streamed(0), false, dK);
      b.syncGroup();
      dV = b.wait(pending[1]);
      dK = b.wait(pending[0]);
    } else {
      dV = shared.streams[1].addWeighted(dV, weights, step);
      dK = shared.streams[0].addWeighted(dK, dScores, step);
      b.syncGroup();
    }
    addDq(first);
  }

  //===-- Items -------------------------------------------------------------------------------===//

  void awaitRows() {
    b.awaitCopies();
    if (onWgmma)
      tile::FenceProxyOp::create(b);
    b.syncGroup();
  }

  void takeRows() {
    int64_t ahead = tiles.stages - 1;
    describe(b.i32(0));
    describe(b.i32(kColumns));
    b.syncGroup();
    if (ahead > 0)
      gather(b.i32(0));
    RowStats stats = loadStats(b.i32(0));
    statsAt(b.i32(0)).write(stats);
    auto takeTile = [&](const Expr &first) {
      awaitRows();
      gather(first + ahead * kColumns);
      describe(first + 2 * kColumns);
      if (ahead == 0)
        awaitRows();
      advance(first, stats.isHuge);
    };
    b.forRange(0, count, {&dK, &dV, &stats.isHuge}, takeTile, kColumns);
    b.awaitCopies();
  }

  /// Up to the item's `tiles`.
  void takeRounds(Expr round) {
    gradients.open(rows(), b.i32(0));
    dK = b.splat(b.f32(0), tiles.blockN, work.dk.slices.width);
    dV = b.splat(b.f32(0), tiles.blockN, work.dv.slices.width);
    Expr hasRows = b.boolean(false);
    auto hasRounds = [&] {
      b.syncGroup();
      return round < keys().tiles;
    };
    b.whileLoop({&round, &dK, &dV, &hasRows}, hasRounds, [&] {
      count = found.search(keys(), round);
      b.when((count > 0) & ~hasRows, {}, [&] {
        for (const MmaHeld &matrix : shared.held)
          if (matrix.staged)
            matrix.staged->copy(0, keys().sequence, keys().kvHead, keys().firstRow, keys().rows);
      });
      b.when(count > 0, {&dK, &dV}, [&] { takeRows(); });
      hasRows = hasRows | (count > 0);
      round = round + 1;
    });
    b.when(hasRows, {}, [&] {
      for (auto [sums, tile] : {std::pair(&work.dk, dK), {&work.dv, dV}})
        sums->store(b, tile, sums->addressOf(b, keys().sequence, keys().kvHead, keys().firstRow),
                    true);
    });
  }
};

} // namespace

bool listedPassTakesWgmma(const Program &program, const Tiles &tiles) {
  return program.target.has(Instructions::Wgmma) && tiles.blockN == tile::kMmaRows;
}

int64_t sharedBytesOfListedPass(const Program &program, const Tiles &tiles) {
  return totalOf(measureShared(program.dtype().getContext(), [&](KernelBuilder &b) {
    SharedMemory memory(b, program, tiles);
    ChoosingRows::allocate(b, tiles.warps);
  }));
}

Kernel buildListedPass(ModuleOp module, const ListedWork &work, Formulas &host) {
  return ListedPass(module, work, host).build();
}

} // namespace attnc
