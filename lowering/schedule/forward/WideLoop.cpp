#include "lowering/schedule/forward/WideLoop.h"

#include "lowering/schedule/forward/Scales.h"
#include "lowering/schedule/program/Dropout.h"

namespace attnc {

using tile::kMmaRows;

void WideLoop::addRoles() const {
  auto add = [&](StringRef title, int64_t registers, auto takeItem) {
    b.role(title, 1, tile::kWarpgroupWarps, registers, [&](const Expr &) {
      queue.forEachItem([&](const Expr &number, const WorkItem &item, const Expr &earlier) {
        (this->*takeItem)(number, earlier, earlier + item.tiles);
      });
    });
  };
  add("follow", kFollowingRegisters, &WideLoop::follow);
  add("compute", kScoringRegisters, &WideLoop::score);
}

Expr WideLoop::zerosOf(size_t half) const {
  return b.splat(b.f32(0), kMmaRows, valuesOf(half).type().getColumns());
}

static const Ring &checked(const std::optional<Ring> &handedOver) {
  if (!handedOver)
    llvm::report_fatal_error("a wide kernel's pipeline has no ring for its weights");
  return *handedOver;
}

void WideLoop::awaitValues(size_t half, const Expr &step) const {
  valuesOf(half).awaitFull(step);
  if (program.gathers() && config.byteStages == 0)
    tile::FenceProxyOp::create(b);
}

void WideLoop::widen(size_t piece, const Expr &step) const {
  if (piece < shared.keyBytes.size())
    shared.keys[piece].widenFrom(shared.keyBytes[piece], step);
}

void WideLoop::finish(size_t half, const Expr &number, const Split &split) const {
  WorkItem item = queue[number];
  Rows rows = rowsOf(number, b.i32(0));
  rows.warpgroup = b.i32(half);
  int64_t skipped = valuesOf(half).firstColumn, width = config.slices(program).width;
  Slices columns(std::min(program.vHeadDim() - skipped, width), width);
  Expr isKept = true;
  if (work.list && work.list->prefixes) {
    queue.await(number + 1);
    isKept = equal(queue.noteOf(number), 0);
  }
  storeResults(b, work, item, rows, rowOf(item, b.i32(0)),
               {split, logits.factor(), columns, nullptr, skipped},
               half == 0 ? shared.staging : shared.secondStaging, isKept);
}

//===-- The warpgroup that scores -------------------------------------------------------------===//

Value WideLoop::multiplyKeys(const Expr &number, const Expr &step) const {
  Value scores;
  auto multiply = [&](ArrayRef<size_t> pieces) {
    for (size_t piece : pieces)
      shared.keys[piece].awaitFull(step);
    if (program.gathers() && llvm::max_element(pieces)[0] >= shared.keyBytes.size())
      tile::FenceProxyOp::create(b);
    for (size_t piece : pieces)
      scores =
          b.matmul(shared.queries[piece].at(number), shared.keys[piece].at(step), true, scores);
  };
  // The follower's piece of a latent tile is the last to be freed, and so to arrive.
  SmallVector<size_t> pieces = {0};
  for (size_t piece = shared.keys.size() - 1; piece > 0; --piece)
    pieces.push_back(piece);
  for (size_t piece : pieces)
    if (piece != 1)
      widen(piece, step);
  // A gathered piece would need a second fence.
  if (config.isLatent && (!program.gathersKeys || config.byteStages > 0)) {
    multiply(ArrayRef(pieces).drop_back());
    pieces = {1};
  }
  multiply(pieces);
  return scores;
}

void WideLoop::stage(const Expr &use, const Expr &ofRows) const {
  checked(shared.handedOver).awaitFree(use);
  b.write(ofRows.bitcast(b.getI32Type()), shared.rowValues, b.rows(kMmaRows));
}

void WideLoop::score(const Expr &number, const Expr &first, const Expr &end) const {
  const Ring &handedOver = checked(shared.handedOver);
  Scales scales(b, work);
  Exprs rowTerms = logits.rowTerms(rowsOf(number, b.i32(0)));
  Exprs rowScales =
      scales.ofRows(queue[number], rowsOf(number, b.i32(0)), rowOf(queue[number], b.i32(0)));
  for (const TileRing &queries : shared.queries)
    queries.awaitFull(number);
  // A list's queries are gathered.
  if (work.list && !program.gathers())
    tile::FenceProxyOp::create(b);

  Softmax softmax = Softmax::ofNothing(b, kMmaRows, false);
  Expr output = zerosOf(0);
  SmallVector<Expr *> carried = softmax.state();
  carried.push_back(&output);
  // Handed over a tile late, the follower's MMA runs under the softmax. That holds a stage for
  // longer, which pays only where the next tile is in L2 and comes by TMA.
  Expr isLate = b.boolean(false);
  if (config.tiles.stages > 1 && !program.gathersKeys)
    isLate =
        program.decodes() ? queue[number].sequence.q.length > kMostDecodeQueries : b.boolean(true);
  auto announce = [&](const Expr &step, const Expr &condition) {
    b.when(condition, {}, [&] { handedOver.publish(handoverOf(number, step)); });
  };
  b.forRange(first, end, carried, [&](const Expr &step) {
    Value scores = multiplyKeys(number, step);
    Logits::Tile tile = pairsOf(number, b.i32(0), step, rowTerms);
    logits.prepare(tile);
    Dropout dropout(program, tile);
    announce(step - 1, isLate & (step > first));
    Expr qk = b.wait(scores);
    for (const TileRing &keys : llvm::drop_begin(shared.keys, config.isLatent ? 2 : 0))
      keys.release(step);
    for (const TileRing &queries : shared.queries)
      queries.release(number, equal(step + 1, end));

    Expr correction = b.splat(b.f32(1), kMmaRows, 1);
    Expr weights = softmax.advanceLazily(
        b, scales.logitsOf({logits, tile, qk, rowScales}), logits.factor(), {&output, &correction},
        [&](const Expr &exact) { return dropout.apply(exact).to(program.dtype()); });
    // A latent tile has been awaited as K.
    if (!config.isLatent)
      awaitValues(0, step);
    Value sums = b.matmul({weights}, valuesOf(0).at(step), false, output);
    stage(handoverOf(number, step), correction);
    tile::StoreOperandOp::create(b, weights, shared.weights, b.i32(0));
    tile::FenceProxyOp::create(b);
    announce(step, ~isLate);
    output = b.wait(sums);
    valuesOf(0).release(step);
  });
  announce(end - 1, isLate);

  Split split = Split::of(b, softmax, output);
  for (auto [index, value] : llvm::enumerate(std::array{split.runningMax, split.total})) {
    stage(handoverOf(number, end) + index, value);
    b.syncGroup(); // one lane announces it for all
    handedOver.publish(handoverOf(number, end) + index);
  }
  finish(0, number, split);
}

//===-- The warpgroup that follows ------------------------------------------------------------===//

Expr WideLoop::takeOver(const Expr &use) const {
  checked(shared.handedOver).awaitFull(use);
  return b.read(shared.rowValues, b.rows(kMmaRows)).bitcast(b.getF32Type());
}

void WideLoop::follow(const Expr &number, const Expr &first, const Expr &end) const {
  Split split{{}, {}, zerosOf(1)};
  b.forRange(first, end, {&split.sums}, [&](const Expr &step) {
    widen(1, step);
    awaitValues(1, step);
    Expr correction = takeOver(handoverOf(number, step));
    b.when(b.any(unequal(correction, 1)), {&split.sums},
           [&] { split.sums = split.sums * correction; });
    split.sums =
        b.wait(b.matmul({shared.weights, b.i32(0)}, valuesOf(1).at(step), false, split.sums));
    valuesOf(1).release(step);
    checked(shared.handedOver).release(handoverOf(number, step));
  });

  for (auto [index, value] : llvm::enumerate(std::array{&split.runningMax, &split.total})) {
    Expr use = handoverOf(number, end) + index;
    *value = takeOver(use);
    b.syncGroup(1); // every lane has read it
    checked(shared.handedOver).release(use);
  }
  finish(1, number, split);
}

} // namespace attnc
