// The same four warps load and compute. A second block on the multiprocessor covers their waits.
#include "lowering/schedule/backward/GatheredPass.h"
#include "lowering/schedule/backward/ScoreGradients.h"

namespace attnc {
namespace {

using tile::kMmaRows;
using tile::kSumsBlock;
using tile::kWarpgroupWarps;

/// Such chunks of all four matrices fit the shared memory of every architecture.
int64_t chunkColumns(const Program &program) { return 256 / program.elementBytes(); }

/// Q and K, or dO and V.
struct Operands {
  Operands(KernelBuilder &b, const Program &program, Role ofRows, Role ofKeys)
      : ofRows(ofRows), ofKeys(ofKeys), columns(columnsOf(program, ofKeys)),
        width(std::min(llvm::divideCeilSigned(columns, kSumsBlock) * kSumsBlock,
                       chunkColumns(program))),
        rows(allocateTiles(b, program, ofRows, 1, kMmaRows, width)),
        keys(allocateTiles(b, program, ofKeys, 1, kMmaRows, width)) {}

  Role ofRows, ofKeys;
  int64_t columns, width;
  Value rows, keys;
};

/// One that `measures` only finds the units of exact sums and of learned gradients.
class Pass {
public:
  Pass(ModuleOp module, const GatheredWork &work, bool measures, Formulas &host)
      : b(module, measures ? "measure" : "backward", host), work(work), program(work.program),
        measures(measures), table(work.lists.table()), chunk(chunkColumns(program)),
        chunks(llvm::divideCeilSigned(std::max(program.headDim(), program.vHeadDim()), chunk)),
        scoring(b, program, Role::Q, Role::K), weighing(b, program, Role::DOut, Role::V),
        ofProgram(b, program, attn::Axis::Q, {1, kWarpgroupWarps, kMmaRows, kMmaRows}, 1),
        gradients(b, program, attn::Axis::Q, ofProgram, work.learned, true),
        pairs(b.allocate("P and dS",
                         b.getType<tile::BufferType>(2, kMmaRows, kMmaRows, program.dtype()))),
        staging(b.words("output", kWarpgroupWarps * 64)),
        itemWords(b.words("work item", WorkItem::wordsOf(false))) {
    if (measures)
      ofProgram.bins.reset();
  }

  Kernel build(Regions &workspace) {
    Host items = work.lists.items, blocks = items;
    if (spillsDq()) {
      blocks = min(items, kResidents * b.host[Quantity::Multiprocessors]);
      spilled = workspace.reserve(blocks * spilledBytes());
    }
    b.kernel.setResidents(kResidents);
    b.role("compute", 1, kWarpgroupWarps, std::nullopt, [&](const Expr &) {
      Expr ticket = b.blockId();
      b.whileLoop(
          {&ticket}, [&] { return ticket < b.arg32(items); },
          [&] {
            work.lists.itemOf(b, ticket).write(b, itemWords, b.i32(0), false);
            b.syncGroup();
            b.when(own().item.rows > 0, {}, [&] { takeItem(); });
            b.syncGroup();
            ticket = ticket + b.arg32(blocks);
          });
    });
    return b.finish(Kernel::Stage::Attention, blocks, false);
  }

private:
  static constexpr int64_t kResidents = 2;
  enum PairStage : uint8_t { kWeights, kDScores };

  KernelBuilder b;
  const GatheredWork &work;
  const Program &program;
  bool measures;
  BlockTable table;
  int64_t chunk, chunks;
  Operands scoring, weighing;
  ProgramMemory ofProgram;
  ScoreGradients gradients;
  Value pairs, staging, itemWords;
  RowStats stats;
  /// With several chunks, dQ is not in registers. Each block then has a place in the workspace.
  Expr dQ;
  Host spilled;

  bool spillsDq() const { return chunks > 1 && !measures; }
  int64_t spilledBytes() const {
    return llvm::divideCeilSigned(scoring.columns, kSumsBlock) * tile::kSumsBlockBytes;
  }
  Expr spilledAt(const Expr &column) {
    return b.arg64(spilled) + b.blockId().i64() * spilledBytes() +
           (column * (tile::kSumsBlockBytes / kSumsBlock)).i64();
  }
  void spill(const Expr &sums, const Expr &column) {
    tile::StoreSumsOp::create(b, sums, spilledAt(column), tile::kSumsBlockBytes, false);
  }
  Expr loadSpilled(const Expr &column) {
    return {b, tile::LoadSumsOp::create(b, zeros().type(), spilledAt(column))};
  }

  /// Reading it again where it is needed saves registers.
  ListedItem own() { return {b, work.lists, table, WorkItem::read(b, itemWords, b.i32(0), false)}; }
  Expr zeros(int64_t columns = kMmaRows) { return b.splat(b.f32(0), kMmaRows, columns); }

  void copyRows(const Expr &column) {
    for (const Operands *of : {&scoring, &weighing})
      own().copy(program, of->ofRows, {of->rows, b.i32(0)}, column);
  }

  void load(const Expr &first, const Expr &column) {
    Expr keys = own().keysToGather(scoring.keys, first);
    b.syncGroup();
    if (chunks > 1)
      copyRows(column);
    for (const Operands *of : {&scoring, &weighing})
      own().gather(program, of->ofKeys, {of->keys, b.i32(0)}, keys, column);
    b.awaitCopies();
    b.syncGroup();
  }

  /// Leaves P and dS in shared memory, and the last chunk.
  void scoreTile(const Expr &first) {
    Expr qk = zeros(), dP = zeros(), zero = b.i32(0);
    b.forRange(0, chunks, {&qk, &dP}, [&](const Expr &index) {
      load(first, index * chunk);
      for (auto [of, sums] : {std::pair(&scoring, &qk), {&weighing, &dP}})
        *sums = {b, tile::MmaOp::create(b, *sums, of->rows, zero, zero, of->keys, zero, zero, true,
                                        std::min(depthOf(of->columns), of->width))};
    });
    Logits::Tile tile{{&b, own().rows(), first, kMmaRows},
                      gradients.rowTerms,
                      zero,
                      own().flagsAt(gradients.logits, first),
                      [&] { return own().rows(); }};
    gradients.logits.prepare(tile);
    auto [weights, dScores] =
        gradients.apply(tile, Dropout(program, tile),
                        {qk, stats.isHuge, [&](Expr RowStats::*which) { return stats.*which; },
                         [&](const Expr &) { return dP; }});
    tile::StoreOperandOp::create(b, weights.to(program.dtype()), pairs, b.i32(int{kWeights}));
    tile::StoreOperandOp::create(b, dScores.to(program.dtype()), pairs, b.i32(int{kDScores}));
    b.syncGroup();
  }

  /// sums + dS x K, for K's columns from `column` on.
  Expr addDq(const Expr &sums, const Expr &column) {
    return {b, tile::MmaOp::create(b, sums, pairs, b.i32(int{kDScores}), b.i32(0), scoring.keys,
                                   b.i32(0), column, false, kMmaRows)};
  }

  /// sums + the transpose of P or dS x dO or Q.
  Expr addForKeys(const Expr &sums, PairStage stage, const Operands &of, const Expr &column) {
    Expr key = b.rows(kMmaRows);
    return {b, tile::MmaOp::create(b, sums, pairs, b.i32(int{stage}), key, of.rows, b.i32(0),
                                   key * 0 + column, false, kMmaRows)};
  }

  /// `column` counts within the chunk, and the place's within the head.
  void addPanel(const ScatteredSums::Place &place, const Expr &column) {
    auto add = [&](const ScatteredSums &sums, const Expr &terms) {
      measures ? sums.measure(b, terms, place) : sums.add(b, terms, place, staging);
    };
    Expr hasValues = place.column < weighing.columns;
    b.when(place.column < scoring.columns, {}, [&] {
      Expr terms = work.termsOfDk(b, addForKeys(zeros(), kDScores, scoring, column));
      b.when(work.isFolded(b) & hasValues, {&terms},
             [&] { terms = addForKeys(terms, kWeights, weighing, column); });
      add(work.dk, terms);
      if (spillsDq())
        spill(addDq(loadSpilled(place.column), column), place.column);
    });
    b.when(~work.isFolded(b) & hasValues, {},
           [&] { add(work.dv, addForKeys(zeros(), kWeights, weighing, column)); });
  }

  void addGradients(const Expr &first) {
    if (!dQ.isNull())
      dQ = addDq(dQ, b.i32(0));
    ScatteredSums::Place place = work.placeOf(own(), first);
    b.forRange(0, chunks, {}, [&](const Expr &done) {
      Expr start = (chunks - 1 - done) * chunk;
      if (chunks > 1)
        b.when(done > 0, {}, [&] { load(first, start); });
      b.forRange(
          0, std::max(scoring.width, weighing.width), {},
          [&](const Expr &column) {
            addPanel({place.rows, place.areReal, start + column}, column);
          },
          kSumsBlock);
    });
  }

  void takeItem() {
    if (chunks == 1)
      copyRows(0);
    if (spillsDq())
      b.forRange(
          0, scoring.columns, {}, [&](const Expr &column) { spill(zeros(), column); }, kSumsBlock);
    else if (!measures)
      dQ = zeros(depthOf(program.headDim()));
    gradients.open(own().rows(), b.i32(0));
    ListedItem item = own();
    stats = work.deltas.loadStats(b, item.queriesOf(item.item.sequence));

    SmallVector<Expr *> carried = gradients.state();
    carried.push_back(&dQ);
    auto takeTile = [&](const Expr &first) {
      scoreTile(first);
      if (!measures || attn::ProblemOp(program.problem).getDeterministic())
        addGradients(first);
    };
    b.forRange(0, item.slots(), carried, takeTile, kMmaRows);
    b.awaitCopies();
    gradients.close();
    if (spillsDq())
      storeSpilled();
    else if (!measures)
      own().storeDq(program, dQ, 0, scoring.columns, staging);
  }

  void storeSpilled() {
    auto store = [&](const Expr &column, int64_t columns) {
      own().storeDq(program, loadSpilled(column), column, columns, staging);
    };
    int64_t rest = scoring.columns % kSumsBlock, whole = scoring.columns - rest;
    b.forRange(0, whole, {}, [&](const Expr &column) { store(column, kSumsBlock); }, kSumsBlock);
    if (rest > 0)
      store(b.i32(whole), rest);
  }
};

} // namespace

void GatheredMma::addKernels(ModuleOp module, const GatheredWork &work, Regions &workspace,
                             Formulas &host, std::vector<Kernel> &kernels) {
  const Program &program = work.program;
  if (attn::ProblemOp(program.problem).getDeterministic() || !learnedReadsOf(program.score).empty())
    kernels.push_back(Pass(module, work, /*measures=*/true, host).build(workspace));
  kernels.push_back(Pass(module, work, /*measures=*/false, host).build(workspace));
}

} // namespace attnc
