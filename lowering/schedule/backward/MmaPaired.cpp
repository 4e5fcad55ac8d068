// A backward pass on mma.sync whose warps come in pairs. One of each computes the scores, P and dV,
// and the other dP, dS and dK. With only one gradient in its registers, a warp has room for 32 keys
// in place of 16, which halves what it reads of Q and dO. Those reads of shared memory bound the
// general kernel. The first role also runs ahead, so that its exponentials meet the other's MMAs.
#include "lowering/schedule/backward/Epilogue.h"
#include "lowering/schedule/backward/MmaBlock.h"
#include "lowering/schedule/backward/ScoreGradients.h"

namespace attnc {
namespace {

using tile::kSumsBlock;

constexpr int64_t kWarps = tile::kWarpgroupWarps, kKeys = 2 * kWarps * tile::kWarpRows;

/// Named barriers: the first role has stored P, and the second has stored dS.
enum Barrier : uint8_t { kWeights = 1, kGradients };

/// Each role has its own entry in each list: first those of K and Q, then those of V and dO.
struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, const BackwardPass &pass)
      : ofProgram(b, program, pass.axis, {1, kWarps, kKeys, pass.columns()}, 1) {
    for (size_t which : {0, 1}) {
      held.emplace_back(b, program, pass.held()[which], kKeys, true);
      // The MMA for dK still reads a tile of Q when the one after the next is asked for.
      streams.emplace_back(b, program, pass.streamed()[which], which == 0 ? pass.tiles.stages : 2,
                           pass.columns(), held.back().depth.all);
    }
    dScores =
        b.allocate("dS", b.getType<tile::BufferType>(1, kKeys, pass.columns(), program.dtype()));
    weights = b.words("P", kKeys * pass.columns());
    stats = b.words("stats", 2 * ColumnStats::wordsFor(pass.columns()));
    for (Value &own : staging)
      own = b.words("output", kWarps * pass.stagingBytes / 4);
  }

  ProgramMemory ofProgram;
  SmallVector<MmaHeld, 2> held;
  SmallVector<MmaStream, 2> streams;
  Value dScores, weights, stats;
  std::array<Value, 2> staging;
};

class PairedRole : public MmaBlock {
public:
  PairedRole(KernelBuilder &b, const BackwardWork &work, const SharedMemory &shared, size_t which)
      : MmaBlock(b, work), shared(shared), which(which), sums(which == 0 ? second : first),
        logits(b, program, Direction::Backward, pass.axis, shared.ofProgram.tables,
               shared.ofProgram.diagonals) {}

private:
  const SharedMemory &shared;
  size_t which;
  /// The gradient of the other role's matrix.
  Expr &sums;
  Logits logits;
  Exprs rowTerms;

  void meet(Barrier barrier, bool passing = false) { b.sync(int{barrier}, 2 * kWarps, passing); }

  void copy(const Expr &use, const TileQueue::Tile &tile) {
    shared.streams[which].copy(use, item.sequence, item.head, tile.firstColumn, tile.columns);
  }

  Expr multiplyHeld(const Expr &step) {
    return shared.held[which].multiply(item.sequence, item.kvHead, item.firstRow + b.rows(kKeys),
                                       rows().isReal, shared.streams[which], step);
  }

  /// Of P in shared memory, where each register of a warp has a run of its own.
  Expr places() {
    auto iota = [&](tile::Index index) { return b.iota(index, pass.columns(), b.mmaLayout()); };
    Expr row = b.rows(kKeys), step = iota(tile::Index::ColumnStep);
    Expr lane = row % 8 * 4 + iota(tile::Index::ThreadColumn) / 2;
    return (row & ~7) * pass.columns() + lane + (step / 4 + step % 2) * tile::kWarpThreads;
  }

  void takeScores(const Expr &step, const TileQueue &queue, Expr &isHuge) {
    Fetched next = fetchStats(queue[1]);
    Logits::Tile tile = pairsOf(queue[0], logits, rowTerms);
    auto stat = [&](Expr RowStats::*plane) { return statsAt(shared.stats, step).read(plane); };
    Expr weights =
        ScoreGradients::probabilitiesOf(logits, tile, multiplyHeld(step), {{}, isHuge, stat});
    b.write(weights.bitcast(b.getI32Type()), shared.weights, places());
    meet(kWeights, /*passing=*/true);
    sums = shared.streams[1].addWeighted(sums, weights, step);
    isHuge = writeStats(next, shared.stats, step + 1);
    endStep(step, queue);
  }

  void takeGradients(const Expr &step, const TileQueue &queue) {
    Expr centred = multiplyHeld(step) - statsAt(shared.stats, step).read(&RowStats::delta);
    meet(kWeights);
    Expr weights = b.read(shared.weights, places()).bitcast(b.getF32Type());
    Expr dScores = (weights * centred).to(program.dtype());
    tile::StoreOperandOp::create(b, dScores, shared.dScores, b.i32(0));
    // Without a third stage, Q must be free before the next copy.
    if (pass.tiles.stages == 2)
      sums = shared.streams[0].addWeighted(sums, dScores, step);
    endStep(step, queue);
    if (pass.tiles.stages > 2)
      sums = shared.streams[0].addWeighted(sums, dScores, step);
  }

  /// After it, the next tile has landed, dS is stored, and both roles are done with P and dO.
  void endStep(const Expr &step, const TileQueue &queue) {
    b.awaitCopies();
    meet(kGradients);
    copy(step + 2, queue[2]);
  }

  /// A single block goes to the role that has no exponentials.
  void takeDq(const TileQueue::Tile &tile) {
    // The branch keeps ptxas from mixing these MMAs with the last, which starves them of registers.
    b.when(tile.columns > 0, {}, [&] {
      for (int64_t row = which == 1 ? 0 : kSumsBlock; row < dqRows(); row += 2 * kSumsBlock)
        addDq(shared.dScores, shared.held[0].buffer(), tile.firstColumn, b.i32(row));
    });
  }

  void takeItem() override {
    TileQueue queue(b, plan, item, 3);
    meet(kGradients); // the previous head is done with shared memory
    copy(0, queue[0]);
    Expr isHuge;
    if (which == 0) {
      rowTerms = logits.rowTerms(rows());
      isHuge = writeStats(fetchStats(queue[0]), shared.stats, 0);
    }
    b.awaitCopies();
    copy(1, queue[1]);
    meet(kGradients);

    SmallVector<Expr *> carried = queue.state();
    carried.append({&sums, &isHuge});
    b.forRange(0, item.tiles, carried, [&](const Expr &step) {
      if (which == 0)
        takeScores(step, queue, isHuge);
      else
        takeGradients(step, queue);
      takeDq(queue[0]);
      queue.advance(step);
    });
    b.awaitCopies();
  }

  void start(const WorkItem &held) override {
    if (const std::optional<MmaStream> &staged = shared.held[which].staged)
      staged->copy(0, held.sequence, held.kvHead, held.firstRow, held.rows);
    sums = b.splat(b.f32(0), kKeys, pass.slices(program, 1 - which).width);
  }

  void finish(const WorkItem &held) override {
    BackwardWork own = work;
    own.parts = work.parts.slice(1 - which, 1);
    storeGradients(b, own, held, held.firstRow, slice, {first, second}, shared.staging[which]);
  }
};

SharedUse measure(const Program &program, const BackwardPass &pass) {
  return measureShared(program.dtype().getContext(),
                       [&](KernelBuilder &b) { SharedMemory memory(b, program, pass); });
}

Kernel build(ModuleOp module, const BackwardWork &work, Formulas &host) {
  KernelBuilder b(module, work.pass.name(), host);
  SharedMemory shared(b, work.program, work.pass);
  for (size_t which : {0, 1})
    b.role(which == 0 ? "P and dV" : "dS and dK", 1, kWarps, std::nullopt,
           [&](const Expr &) { PairedRole(b, work, shared, which).run(); });
  return b.finish(Kernel::Stage::Attention, work.order.items, false);
}

} // namespace

const BackwardSchedule kMmaPairedBackward{.needs = Instructions::None,
                                          .isPersistent = false,
                                          .splitsWarpgroups = false,
                                          .takesBits = false,
                                          .measure = measure,
                                          .build = build};

bool suitsMmaPaired(const Program &program, const BackwardPass &pass) {
  // A thread's share of one gradient and of one tile of pairs.
  constexpr int64_t kMostRegisters = 192;
  int64_t registers = depthOf(std::max(program.headDim(), program.vHeadDim())) + pass.columns();
  // The second role sees neither the scores, which a slope needs, nor dropout's bits.
  return !program.score && !program.hasDropout() && pass.rows() == kKeys &&
         pass.columns() % kSumsBlock == 0 && pass.tiles.warps == 2 * kWarps &&
         pass.tiles.stages >= 2 && registers <= kMostRegisters &&
         totalOf(measure(program, pass)) <= program.target.sharedLimit;
}

} // namespace attnc
