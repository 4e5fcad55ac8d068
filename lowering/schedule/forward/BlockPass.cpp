// The first kernel of ByBlocks.h. One warp finds tiles of rows, two ahead of the four that compute.
#include "lowering/passes/Passes.h"
#include "lowering/schedule/builder/Budget.h"
#include "lowering/schedule/forward/ByBlocks.h"
#include "lowering/schedule/operands/MmaOperands.h"
#include "lowering/schedule/program/ListedMask.h"
#include "lowering/schedule/program/Softmax.h"
#include "lowering/schedule/work/BlockWalk.h"

namespace attnc {

using tile::Combiner;
using tile::kWarpgroupWarps;

namespace {

constexpr int64_t kRows = BlockWalk::kTileRows;
/// The current tile, the one whose rows are being loaded, and the one that is being found.
constexpr int64_t kSlots = 3;
/// The words that describe a row.
enum RowWord : uint8_t { kQuery, kHeadAndIsFull, kPartial, kRowWords };
/// What a tile needs. With none, it marks the end.
enum Needs : uint8_t { kWork = 1, kKeys = 2, kMask = 4 };

struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, int64_t keys)
      : q(b, program, Role::Q, 2, kRows, depthOf(program)),
        k(b, program, Role::K, 1, keys, depthOf(program)),
        v(b, program, Role::V, 1, keys, depthOf(program.vHeadDim())), tables(b, program, 1),
        diagonals(b, program, {1, kWarpgroupWarps, kRows, keys}),
        items(b.words("keys of tiles", kSlots * WorkItem::wordsOf(false))),
        rows(b.words("rows", kSlots * kRowWords * kRows)),
        staging(b.words("output", kWarpgroupWarps * 128)) {}

  MmaStream q, k, v;
  ScoreTables tables;
  Diagonals diagonals;
  /// An item's `part` has its tile's Needs.
  Value items, rows, staging;
};

int64_t sharedBytesOf(const Program &program, int64_t keys) {
  constexpr int64_t kOfWalk = 512;
  return kOfWalk + totalOf(measureShared(program.dtype().getContext(), [&](KernelBuilder &b) {
           SharedMemory memory(b, program, keys);
         }));
}

} // namespace

class BlockPass {
public:
  BlockPass(ModuleOp module, const ByBlocks &work, Formulas &host)
      : b(module, "forward_by_blocks", host), work(work), program(work.program),
        keys(work.lists.pieceKeys), shared(b, program, keys), walk(b, program, work.lists),
        logits(b, program, Direction::Forward, attn::Axis::Q, shared.tables, shared.diagonals),
        usesWgmma(b.kernel.mayUse(Instructions::Wgmma)) {}

  Kernel build() {
    // Other blocks on the multiprocessor cover all waits. Three leave a thread 128 registers.
    int32_t residents = keys > 64 || program.vHeadDim() > 128 ? 2 : 3;
    while (residents > 1 && sharedBytesOf(program, keys) > program.target.sharedLimitFor(residents))
      --residents;
    b.kernel.setResidents(residents);
    Host workers = b.host[Quantity::Multiprocessors] * residents * work.lists.survey.isTaken;
    b.role("compute", 1, kWarpgroupWarps, std::nullopt, [&](const Expr &) { compute(); });
    b.role("find rows", 1, 1, std::nullopt, [&](const Expr &) { find(workers); });
    return b.finish(Kernel::Stage::Round, workers, true);
  }

private:
  KernelBuilder b;
  const ByBlocks &work;
  const Program &program;
  int64_t keys;
  SharedMemory shared;
  BlockWalk walk;
  Logits logits;
  bool usesWgmma;
  BlockTable table{.rows = attn::kPositionLimit, .columns = attn::kPositionLimit};

  /// Once for each tile that has been found.
  void meet() { b.sync(0, kWarpgroupWarps + 1); }
  static Expr nextSlot(const Expr &slot) { return select(slot < kSlots - 1, slot + 1, 0); }
  static Expr placeOf(const Expr &slot, RowWord word, const Expr &row) {
    return (slot * int{kRowWords} + int{word}) * kRows + row;
  }
  Expr read(const Expr &slot, RowWord word, const Expr &row) {
    return b.read(shared.rows, placeOf(slot, word, row));
  }
  WorkItem itemAt(const Expr &slot) { return WorkItem::read(b, shared.items, slot, false); }
  Expr needs(const Expr &slot, Needs what) { return unequal(itemAt(slot).part & int{what}, 0); }

  void find(const Host &workers) {
    tile::AwaitPreviousKernelOp::create(b);
    tile::StartNextKernelOp::create(b);
    Expr slot = b.i32(0);
    auto describe = [&](const BlockWalk::Tile &tile) {
      for (auto [word, value] : {std::pair(kQuery, tile.query),
                                 {kHeadAndIsFull, tile.head * 2 + tile.isFull},
                                 {kPartial, tile.partial}})
        b.write(value, shared.rows, placeOf(slot, word, b.lanes(kRows)));
      WorkItem item = tile.keys;
      item.part = int{kWork} + tile.hasNewKeys.i32() * int{kKeys} +
                  b.any(equal(tile.isFull, 0)).i32() * int{kMask};
      item.write(b, shared.items, slot, false);
      meet();
      slot = nextSlot(slot);
    };
    b.when(work.lists.survey.goesByBlocks(b), {&slot},
           [&] { walk.forTiles(b.blockId(), workers, {&slot}, describe); });
    WorkItem end;
    end.part = b.i32(0);
    end.write(b, shared.items, slot, false);
    meet();
  }

  void gatherQueries(const Expr &slot, const Expr &step) {
    b.when(needs(slot, kWork), {}, [&] {
      Expr row = min(b.gatheredRows(shared.q.buffer), kRows - 1);
      Expr address = rowAddress(b, Role::Q, itemAt(slot).sequence,
                                read(slot, kHeadAndIsFull, row) / 2, read(slot, kQuery, row));
      tile::GatherRowsOp::create(b, select(read(slot, kPartial, row) >= 0, address, 0),
                                 b.i32(program.headDim()), shared.q.buffer, shared.q.stage(step),
                                 nullptr, nullptr, TypeAttr(), nullptr);
    });
  }

  void loadKeys(const WorkItem &item) {
    Plan plan(program, attn::Axis::Q, {kRows, static_cast<int32_t>(keys)}, b.host);
    PagedTile tile{program, plan, item, item.firstRow, item.rows, b.boolean(false)};
    shared.k.gather(0, tile, 0);
    shared.v.gather(0, tile, 0);
  }

  void awaitOperands() {
    b.awaitCopies();
    if (usesWgmma)
      tile::FenceProxyOp::create(b);
  }

  Rows rowsAt(const Expr &slot) {
    WorkItem item = itemAt(slot);
    Expr row = b.rows(kRows);
    Site site{item.sequence, item.kvHead * b.arg32(groupSize(b.host)), &table};
    Rows rows = Rows::of(b, b.i32(0), site, b.i32(0), kRows);
    rows.head = read(slot, kHeadAndIsFull, row) / 2;
    rows.position = clampPosition(item.sequence.q.offset + read(slot, kQuery, row));
    rows.isReal = read(slot, kPartial, row) >= 0;
    return rows;
  }

  Expr logitsOf(const Expr &slot, const Expr &step) {
    WorkItem item = itemAt(slot);
    Logits::Tile tile{{&b, rowsAt(slot), item.firstRow, keys},
                      logits.rowTerms(rowsAt(slot)),
                      b.i32(0),
                      logits.flagsOf(needs(slot, kMask), item.rows < keys),
                      [&] { return rowsAt(slot); }};
    Expr kind = int{kPartialBlock} + (read(slot, kHeadAndIsFull, b.rows(kRows)) & 1);
    TileClasses{{kind}, keys, true}.applyTo(program, tile);
    logits.prepare(tile);
    Expr qk = usesWgmma
                  ? b.wait(b.matmul({shared.q.buffer, shared.q.stage(step)},
                                    {shared.k.buffer, b.i32(0)}, true))
                  : Expr(b, tile::MmaOp::create(b, b.splat(b.f32(0), kRows, keys), shared.q.buffer,
                                                shared.q.stage(step), b.i32(0), shared.k.buffer,
                                                b.i32(0), b.i32(0), true, depthOf(program)));
    if (program.hasHeadScale(Role::K))
      qk = qk * givenScale(b, program, Role::K, item.sequence.index, item.kvHead, true);
    return logits.apply(tile, qk);
  }

  void attend(const Expr &slot, const Expr &step) {
    Softmax softmax;
    Expr weights =
        softmax.advance(b, logitsOf(slot, step), logits.factor()).weights.to(program.dtype());
    Slices slices(program.vHeadDim(), program.vHeadDim());
    Expr sums = usesWgmma
                    ? b.wait(b.matmul({weights}, {shared.v.buffer, b.i32(0)}, false))
                    : shared.v.addWeighted(b.splat(b.f32(0), kRows, slices.width), weights, 0);

    // A row's largest sum becomes at least 2^14, unless it is infinite.
    constexpr int64_t kFractionBits = 23, kBias = 127, kTarget = 14;
    auto bitsOf = [&](const Expr &x) { return x.bitcast(b.getI32Type()); };
    auto power = [&](const Expr &biased) {
      return (biased << kFractionBits).bitcast(b.getF32Type());
    };
    Expr largest = bitsOf(b.reduceRows(Combiner::Max, abs(sums))) >> kFractionBits;
    Expr undoing = select(within(largest, 2 * kBias + 1), max(largest - kTarget, 1), kBias);

    Expr partial = read(slot, kPartial, b.rows(kRows)), header = work.headerAt(b, partial);
    Expr total = b.reduceRows(Combiner::Add, softmax.sum);
    b.store(bitsOf(total).i64() << 32 | (bitsOf(softmax.runningMax).i64() & UINT32_MAX), header,
            partial >= 0);
    b.store(bitsOf(power(undoing)).i64(), header + 8, partial >= 0);
    slices.store(b, b.getF16Type(), b.i32(0), sums * power(2 * kBias - undoing),
                 work.sumsAt(b, partial), partial >= 0, shared.staging);
  }

  void compute() {
    tile::AwaitPreviousKernelOp::create(b);
    Expr slot = b.i32(0), step = b.i32(0);
    meet();
    gatherQueries(slot, step);
    auto takeTile = [&] {
      awaitOperands();
      meet();
      b.when(needs(slot, kKeys), {}, [&] {
        loadKeys(itemAt(slot));
        awaitOperands();
        b.syncGroup();
      });
      gatherQueries(nextSlot(slot), step + 1);
      attend(slot, step);
      slot = nextSlot(slot);
      step = step + 1;
    };
    b.whileLoop({&slot, &step}, [&] { return needs(slot, kWork); }, takeTile);
  }
};

Kernel ByBlocks::buildPass(ModuleOp module, Formulas &host) const {
  return BlockPass(module, *this, host).build();
}

std::optional<int64_t> ByBlocks::planPiece(const Program &program) {
  constexpr int64_t kWidestHead = 256, kMostKeys = 128, kUnit = 16;
  if (program.hasDropout() || !program.isSoftmax() || program.dtype().isF32() ||
      std::max(program.headDim(), program.vHeadDim()) > kWidestHead)
    return std::nullopt;
  for (int64_t keys = kMostKeys; keys > 0; keys -= kUnit)
    if (keysPerBlock(program) % keys == 0 &&
        sharedBytesOf(program, keys) <= program.target.sharedLimitFor(keys > 64 ? 2 : 1))
      return keys;
  return std::nullopt;
}

} // namespace attnc
