// The general backward kernel on mma.sync, in which every warp does all the work for its own rows.
#include "lowering/schedule/backward/Epilogue.h"
#include "lowering/schedule/backward/MmaBlock.h"
#include "lowering/schedule/backward/ScoreGradients.h"

namespace attnc {
namespace {

struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, const BackwardPass &pass)
      : ofProgram(b, program, pass.axis, pass.shape(), 1) {
    for (size_t which = 0; which < (pass.givesFirst ? 2U : 1U); ++which)
      held.emplace_back(b, program, pass.held()[which], pass.rows(), pass.heldStages > 0);
    for (auto [which, isWeighted] :
         llvm::enumerate(std::array{pass.givesFirst, pass.givesSecond})) {
      Slices slices = pass.slices(program, which);
      int64_t columns = std::max(which < held.size() ? held[which].depth.all : 0,
                                 isWeighted ? slices.count * slices.width : 0);
      streams.emplace_back(b, program, pass.streamed()[which], pass.tiles.stages, pass.columns(),
                           columns);
    }
    if (pass.addsDq)
      dScores = b.allocate(
          "dS", b.getType<tile::BufferType>(1, pass.rows(), pass.columns(), program.dtype()));
    if (pass.holdsKeys())
      stats = b.words("stats", 2 * ColumnStats::wordsFor(pass.columns()));
    staging = b.words("output", pass.tiles.warps * pass.stagingBytes / 4);
  }

  ProgramMemory ofProgram;
  SmallVector<MmaHeld, 2> held;
  SmallVector<MmaStream, 2> streams;
  Value dScores, stats, staging;
};

class MmaBackward : public MmaBlock {
public:
  MmaBackward(KernelBuilder &b, const BackwardWork &work)
      : MmaBlock(b, work), shared(b, program, pass),
        gradients(b, program, pass.axis, shared.ofProgram, work.learned, pass.givesFirst) {}

private:
  SharedMemory shared;
  ScoreGradients gradients;
  Dropout::Stream dropoutStream;

  /// Copies land in order, so the last one's token stands for both streams.
  Value copy(const Expr &use, const TileQueue::Tile &tile) {
    Value token;
    for (const MmaStream &stream : shared.streams)
      token = stream.copy(use, item.sequence, headOf(item, plan.inner.axis), tile.firstColumn,
                          tile.columns);
    return token;
  }

  /// Starts the next copy once its stage is free, and waits for the current tile.
  void awaitTile(const Expr &step, const TileQueue &queue, CopiesInFlight &copies) {
    int64_t ahead = pass.tiles.stages - 1;
    if (ahead > 0)
      copies.awaitOldest();
    b.syncGroup();
    copies.add(copy(step + ahead, queue[ahead]));
    if (ahead == 0) {
      copies.awaitOldest();
      b.syncGroup();
    }
  }

  /// `stats` are those of the rows; of columns, it has only whether the current ones are huge.
  void advance(const Expr &step, const TileQueue &queue, RowStats &stats) {
    std::optional<Fetched> next;
    if (pass.holdsKeys())
      next.emplace(fetchStats(queue[1]));
    Logits::Tile tile = pairsOf(queue[0], gradients.logits, gradients.rowTerms);
    Dropout dropout(program, tile, dropoutStream);

    auto multiplyHeld = [&](size_t which) {
      return shared.held[which].multiply(item.sequence, headOf(item, pass.axis),
                                         item.firstRow + b.rows(pass.rows()), tile.rows.isReal,
                                         shared.streams[which], step);
    };
    auto stat = [&](Expr RowStats::*which) {
      return pass.holdsKeys() ? statsAt(shared.stats, step).read(which) : stats.*which;
    };
    auto [weights, dScores] = gradients.apply(
        tile, dropout,
        {multiplyHeld(0), stats.isHuge, stat, [&](const Expr &) { return multiplyHeld(1); }});

    if (pass.givesFirst)
      dScores = dScores.to(program.dtype());
    if (pass.addsDq)
      tile::StoreOperandOp::create(b, dScores, shared.dScores, b.i32(0));
    if (pass.givesSecond)
      second = shared.streams[1].addWeighted(second, weights, step,
                                             slice * pass.slices(program, 1).width);
    if (pass.givesFirst)
      first = shared.streams[0].addWeighted(first, dScores, step,
                                            slice * pass.slices(program, 0).width);
    if (next)
      stats.isHuge = writeStats(*next, shared.stats, step + 1);
    if (pass.addsDq) {
      b.syncGroup();
      auto addBlocks = [&](const Expr &firstRow) {
        addDq(shared.dScores, shared.held[0].buffer(), tile.firstColumn, firstRow);
      };
      b.forRange(0, dqRows(), {}, addBlocks, pass.tiles.warps * tile::kWarpRows);
    }
  }

  void takeItem() override {
    TileQueue queue(b, plan, item, std::max(pass.tiles.stages, 2));
    CopiesInFlight copies(b, pass.tiles.stages);
    b.syncGroup(); // the previous head is done with shared memory
    for (int64_t ahead = 0; ahead + 1 < pass.tiles.stages; ++ahead)
      copies.add(copy(ahead, queue[ahead]));
    shared.ofProgram.tables.fill(b.i32(0), rows().site);
    gradients.open(rows(), slice);
    dropoutStream = Dropout::streamOf(b, program, plan.siteOf(item.sequence, item.head));
    RowStats stats;
    if (pass.holdsKeys())
      stats.isHuge = writeStats(fetchStats(queue[0]), shared.stats, 0);
    else
      stats =
          work.deltas.loadStats(b, {item.sequence, item.head, item.firstRow, b.rows(pass.rows())});

    SmallVector<Expr *> carried = queue.state();
    carried.append(gradients.state());
    carried.append({&first, &second, &stats.isHuge});
    carried.append(copies.state());
    b.forRange(0, item.tiles, carried, [&](const Expr &step) {
      awaitTile(step, queue, copies);
      advance(step, queue, stats);
      queue.advance(step);
    });
    b.awaitCopies();
    gradients.close();
  }

  void start(const WorkItem &held) override {
    for (const MmaHeld &matrix : shared.held)
      if (matrix.staged)
        matrix.staged->copy(0, held.sequence, headOf(held, pass.axis), held.firstRow, held.rows);
    gradients.start(b.i32(0));
    if (pass.givesFirst)
      first = b.splat(b.f32(0), pass.rows(), pass.slices(program, 0).width);
    if (pass.givesSecond)
      second = b.splat(b.f32(0), pass.rows(), pass.slices(program, 1).width);
  }

  void finish(const WorkItem &held) override {
    storeGradients(b, work, held, held.firstRow, slice, {first, second}, shared.staging);
  }
};

SharedUse measure(const Program &program, const BackwardPass &pass) {
  return measureShared(program.dtype().getContext(),
                       [&](KernelBuilder &b) { SharedMemory memory(b, program, pass); });
}

Kernel build(ModuleOp module, const BackwardWork &work, Formulas &host) {
  KernelBuilder b(module, work.pass.name(), host);
  MmaBackward block(b, work);
  b.kernel.setResidents(work.pass.residents);
  b.role("compute", 1, work.pass.tiles.warps, std::nullopt, [&](const Expr &) { block.run(); });
  return b.finish(Kernel::Stage::Attention, work.order.items, false);
}

} // namespace

const BackwardSchedule kMmaSyncBackward{.needs = Instructions::None,
                                        .isPersistent = false,
                                        .splitsWarpgroups = false,
                                        .takesBits = false,
                                        .measure = measure,
                                        .build = build};

} // namespace attnc
