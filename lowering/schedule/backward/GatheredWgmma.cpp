// One warpgroup gathers and scores a tile, and another follows it. Each holds half of dQ's first
// v_head_dim columns, and the second also holds the *tail* that K has beyond V.
//
// dQ comes first and frees the keys, so the next tile is gathered and scored while the second
// warpgroup adds to dK and dV. Three warpgroups would not have enough registers.
#include "lowering/schedule/backward/GatheredPass.h"
#include "lowering/schedule/backward/ScoreGradients.h"
#include "lowering/schedule/builder/Schedule.h"

namespace attnc {
namespace {

using tile::kMmaRows;
using tile::kSumsBlock;
using tile::kWarpgroupWarps;

constexpr int64_t kHalves = 2, kWarps = 2 * kWarpgroupWarps;

struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, bool isLatent)
      : half(program.vHeadDim() / kHalves), tail(program.headDim() - program.vHeadDim()),
        ofProgram(b, program, attn::Axis::Q, {1, kWarpgroupWarps, kMmaRows, kMmaRows}, 1),
        q(allocateTiles(b, program, Role::Q, kHalves, kMmaRows, half)),
        dOut(allocateTiles(b, program, Role::DOut, kHalves, kMmaRows, half)),
        k(allocateTiles(b, program, Role::K, kHalves, kMmaRows, half)),
        v(isLatent ? k : allocateTiles(b, program, Role::V, kHalves, kMmaRows, half)),
        pairs(b.allocate("P and dS",
                         b.getType<tile::BufferType>(2, kMmaRows, kMmaRows, program.dtype()))),
        staging{b.words("output", kWarpgroupWarps * 64), b.words("output", kWarpgroupWarps * 64)},
        item(b.words("work item", WorkItem::wordsOf(false))) {
    if (tail > 0) {
      qTail = allocateTiles(b, program, Role::Q, 1, kMmaRows, kSumsBlock);
      kTail = allocateTiles(b, program, Role::K, 1, kMmaRows, kSumsBlock);
    }
  }

  int64_t half, tail;
  ProgramMemory ofProgram;
  Value q, dOut, k, v, pairs, qTail, kTail;
  std::array<Value, kHalves> staging;
  Value item;
};

bool fits(const Program &program, bool isLatent) {
  return totalOf(measureShared(program.dtype().getContext(), [&](KernelBuilder &b) {
           SharedMemory memory(b, program, isLatent);
         })) <= program.target.sharedLimit;
}

class Pass {
public:
  Pass(ModuleOp module, const GatheredWork &work, Regions &workspace, Formulas &host)
      : b(module, "backward_wgmma", host), work(work), program(work.program),
        table(work.lists.table()), shared(b, program, !fits(program, false)),
        gradients(b, program, attn::Axis::Q, shared.ofProgram, work.learned, true),
        progress(workspace.reserve(128)) {}

  Kernel build(const Host &isChosen) {
    b.role("compute", 1, kWarpgroupWarps, std::nullopt, [&](const Expr &) {
      WorkItem item = work.lists.itemOf(b, b.blockId());
      item.skipped = joinOthers(item);
      item.write(b, shared.item, b.i32(0), false);
      await(kHasItem);
      b.when(own().item.rows > 0, {}, [&] { score(); });
    });
    b.role("follow", 1, kWarpgroupWarps, std::nullopt, [&](const Expr &) {
      await(kHasItem);
      b.when(own().item.rows > 0, {}, [&] { follow(); });
    });
    return b.finish(Kernel::Stage::Attention, work.lists.items * isChosen, false);
  }

private:
  enum Event : uint8_t { kHasItem, kPairsAreFree, kHasPairs, kKeysAreFree };
  enum PairStage : uint8_t { kWeights, kDScores };
  using Stage = KernelBuilder::Stage;

  KernelBuilder b;
  const GatheredWork &work;
  const Program &program;
  BlockTable table;
  SharedMemory shared;
  ScoreGradients gradients;
  /// The address of how far some block has come in its list, as a fraction of kProgressBits.
  Host progress;
  static constexpr int64_t kProgressBits = 12;

  /// Lists are sorted, so blocks that go round theirs in step share keys and sums in L2. This gives
  /// the tile at which the others are. Any word will do, so nothing orders or clears it.
  Expr joinOthers(const WorkItem &item) {
    Expr fraction = b.load(b.arg64(progress), true, b.i32(0)) & ((1 << kProgressBits) - 1);
    return ((fraction.i64() * item.tiles.i64()) >> kProgressBits).i32();
  }
  void tellOthers(const Expr &first) {
    Expr fraction = (first / kMmaRows).f32() * approximateReciprocal(own().item.tiles.f32());
    b.store((fraction * double{1 << kProgressBits}).i32() + 1, b.arg64(progress), true);
  }
  /// The first slot of an item's tile, which counts from where the item starts.
  Expr slotAt(const Expr &step) {
    WorkItem item = own().item;
    Expr tile = item.skipped + step;
    return select(tile < item.tiles, tile, tile - item.tiles) * kMmaRows;
  }
  void forTiles(KernelBuilder::Carried carried, function_ref<void(Expr step)> body) {
    b.forRange(0, ceilDiv(own().slots(), kMmaRows), carried, body);
  }

  void await(Event event) { b.sync(int{event}, kWarps); }
  void announce(Event event) { b.sync(int{event}, kWarps, /*passing=*/true); }
  /// Reading it again where it is needed saves registers.
  ListedItem own() {
    return {b, work.lists, table, WorkItem::read(b, shared.item, b.i32(0), false)};
  }
  Stage stageOf(Value buffer, int64_t index) { return {buffer, b.i32(index)}; }
  Stage transposed(PairStage stage) { return {shared.pairs, b.i32(int{stage}), b.i32(0)}; }

  Expr zeros(int64_t columns) { return b.splat(b.f32(0), kMmaRows, columns); }
  Value addDq(const Expr &sums, const Stage &keys) {
    return b.matmul(stageOf(shared.pairs, kDScores), keys, false, sums);
  }
  Expr termsOfDk(const Stage &queries) {
    return work.termsOfDk(b, b.wait(b.matmul(transposed(kDScores), queries, false)));
  }

  /// The panels of dK and dV that the first warpgroup takes while it waits for its keys.
  int64_t firstPanels() const { return shared.half / kSumsBlock / 2; }

  void addPanels(ScatteredSums::Place place, int64_t first, int64_t end, Value staging) {
    int64_t perHalf = shared.half / kSumsBlock;
    b.forRange(first, end, {}, [&](const Expr &index) {
      Expr half = index / perHalf, panel = index % perHalf;
      auto addValues = [&](Value terms) {
        return b.wait(b.matmul(transposed(kWeights), {shared.dOut, half, panel}, false, terms));
      };
      place.column = index * kSumsBlock;
      Expr terms = termsOfDk({shared.q, half, panel});
      b.when(
          work.isFolded(b), {}, [&] { work.dk.add(b, addValues(terms), place, staging); },
          [&] {
            work.dk.add(b, terms, place, staging);
            work.dv.add(b, addValues({}), place, staging);
          });
    });
  }

  //===-- The warpgroup that scores -----------------------------------------------------------===//

  void gather(const Expr &keys) {
    ListedItem item = own();
    for (int64_t half = 0; half < kHalves; ++half) {
      item.gather(program, Role::K, stageOf(shared.k, half), keys, half * shared.half);
      if (shared.v != shared.k)
        item.gather(program, Role::V, stageOf(shared.v, half), keys, half * shared.half);
    }
    if (shared.tail > 0)
      item.gather(program, Role::K, stageOf(shared.kTail, 0), keys, program.vHeadDim());
  }

  void copyRows() {
    for (int64_t half = 0; half < kHalves; ++half)
      for (auto [matrix, buffer] : {std::pair(Role::Q, shared.q), {Role::DOut, shared.dOut}})
        own().copy(program, matrix, stageOf(buffer, half), half * shared.half);
    if (shared.tail > 0)
      own().copy(program, Role::Q, stageOf(shared.qTail, 0), program.vHeadDim());
  }

  Value multiplyHalves(Value rows, Value keys) {
    Value sums;
    for (int64_t half = 0; half < kHalves; ++half)
      sums = b.matmul(stageOf(rows, half), stageOf(keys, half), true, sums);
    return sums;
  }

  void scoreTile(const Expr &first, const RowStats &stats) {
    Logits::Tile tile{{&b, own().rows(), first, kMmaRows},
                      gradients.rowTerms,
                      b.i32(0),
                      own().flagsAt(gradients.logits, first),
                      [&] { return own().rows(); }};
    gradients.logits.prepare(tile);
    Dropout dropout(program, tile);
    b.awaitCopies();
    tile::FenceProxyOp::create(b);
    b.syncGroup();

    Value scores = multiplyHalves(shared.q, shared.k);
    if (shared.tail > 0)
      scores = b.matmul(stageOf(shared.qTail, 0), stageOf(shared.kTail, 0), true, scores);
    Value products = multiplyHalves(shared.dOut, shared.v);
    Expr qk = b.wait(scores);
    auto [weights, dScores] =
        gradients.apply(tile, dropout,
                        {qk, stats.isHuge, [&](Expr RowStats::*which) { return stats.*which; },
                         [&](const Expr &) { return b.wait(products); }});
    weights = weights.to(program.dtype());
    dScores = dScores.to(program.dtype());

    await(kPairsAreFree);
    tile::StoreOperandOp::create(b, weights, shared.pairs, b.i32(int{kWeights}));
    tile::StoreOperandOp::create(b, dScores, shared.pairs, b.i32(int{kDScores}));
    tile::FenceProxyOp::create(b);
    await(kHasPairs);
  }

  void score() {
    copyRows();
    gather(own().keysToGather(shared.k, slotAt(b.i32(0))));
    gradients.open(own().rows(), b.i32(0));
    ListedItem item = own();
    RowStats stats = work.deltas.loadStats(b, item.queriesOf(item.item.sequence));
    Expr dQ = zeros(shared.half);
    auto takeTile = [&](const Expr &step) {
      scoreTile(slotAt(step), stats);
      Value pending = addDq(dQ, stageOf(shared.k, 0));
      ScatteredSums::Place place = work.placeOf(own(), slotAt(step));
      Expr next = own().keysToGather(shared.k, slotAt(step + 1));
      dQ = b.wait(pending);
      await(kKeysAreFree);
      b.when(step + 1 < own().item.tiles, {}, [&] { gather(next); });
      tellOthers(slotAt(step + 1));
      addPanels(place, 0, firstPanels(), shared.staging[0]);
    };
    forTiles({&dQ}, takeTile);
    b.awaitCopies();
    own().storeDq(program, dQ, 0, shared.half, shared.staging[0]);
  }

  //===-- The warpgroup that follows ----------------------------------------------------------===//

  void follow() {
    Value staging = shared.staging[1];
    Expr dQ = zeros(shared.half), ofTail = shared.tail > 0 ? zeros(kSumsBlock) : Expr();
    auto takeTile = [&](const Expr &step) {
      announce(kPairsAreFree);
      ScatteredSums::Place place = work.placeOf(own(), slotAt(step));
      await(kHasPairs);
      Value pending = addDq(dQ, stageOf(shared.k, 1));
      if (shared.tail > 0)
        ofTail = b.wait(addDq(ofTail, stageOf(shared.kTail, 0)));
      dQ = b.wait(pending);
      announce(kKeysAreFree);
      addPanels(place, firstPanels(), program.vHeadDim() / kSumsBlock, staging);
      place.column = program.vHeadDim();
      if (shared.tail > 0)
        work.dk.add(b, termsOfDk(stageOf(shared.qTail, 0)), place, staging);
    };
    forTiles({&dQ, &ofTail}, takeTile);
    own().storeDq(program, dQ, shared.half, shared.half, staging);
    if (shared.tail > 0)
      own().storeDq(program, ofTail, program.vHeadDim(), shared.tail, staging);
  }
};

} // namespace

GatheredWgmma::Serves GatheredWgmma::serves(const Program &program) {
  int64_t values = program.vHeadDim(), tail = program.headDim() - values;
  if (!program.target.has(kWarpSpecialised) || program.dtype().isF32() ||
      attn::ProblemOp(program.problem).getDeterministic() ||
      !learnedReadsOf(program.score).empty() || values % (kHalves * kSumsBlock) != 0 || tail < 0 ||
      tail > kSumsBlock)
    return Serves::NoCall;
  return fits(program, false)  ? Serves::AllCalls
         : fits(program, true) ? Serves::LatentCalls
                               : Serves::NoCall;
}

Kernel GatheredWgmma::build(ModuleOp module, const GatheredWork &work, const Host &isChosen,
                            Regions &workspace, Formulas &host) {
  return Pass(module, work, workspace, host).build(isChosen);
}

} // namespace attnc
