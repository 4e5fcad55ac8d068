#include "lowering/schedule/forward/WideLoop.h"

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

Expr WideLoop::addValues(size_t half, const KernelBuilder::Stage &weights, const Expr &step,
                         const Expr &output) const {
  const TileRing &values = valuesOf(half);
  // The first warpgroup has waited for a latent tile as K.
  if (half > 0 || !config.isLatent) {
    values.awaitFull(step);
    if (program.gathers())
      tile::FenceProxyOp::create(b);
  }
  Expr sums = b.wait(b.matmul(weights, values.at(step), false, output));
  values.release(step);
  return sums;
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
  for (const TileRing &keys : shared.keys)
    keys.awaitFull(step);
  if (program.gathers())
    tile::FenceProxyOp::create(b);
  Value scores;
  for (auto [queries, keys] : llvm::zip(shared.queries, shared.keys))
    scores = b.matmul(queries.at(number), keys.at(step), true, scores);
  return scores;
}

void WideLoop::handOver(const Expr &use, const Expr &ofRows, const Expr &weights) const {
  checked(shared.handedOver).awaitFree(use);
  b.write(ofRows.bitcast(b.getI32Type()), shared.rowValues, b.rows(kMmaRows));
  if (weights.isNull()) {
    b.syncGroup(); // one lane announces it for all
  } else {
    tile::StoreOperandOp::create(b, weights, shared.weights, b.i32(0));
    tile::FenceProxyOp::create(b);
  }
  checked(shared.handedOver).publish(use);
}

void WideLoop::score(const Expr &number, const Expr &first, const Expr &end) const {
  Exprs rowTerms = logits.rowTerms(rowsOf(number, b.i32(0)));
  for (const TileRing &queries : shared.queries)
    queries.awaitFull(number);
  // A list's queries are gathered.
  if (work.list && !program.gathers())
    tile::FenceProxyOp::create(b);

  Softmax softmax = Softmax::ofNothing(b, kMmaRows, false);
  Expr output = zerosOf(0);
  SmallVector<Expr *> carried = softmax.state();
  carried.push_back(&output);
  b.forRange(first, end, carried, [&](const Expr &step) {
    Value scores = multiplyKeys(number, step);
    Logits::Tile tile = pairsOf(number, b.i32(0), step, rowTerms);
    logits.prepare(tile);
    Dropout dropout(program, tile);
    Expr qk = b.wait(scores);
    for (const TileRing &keys : llvm::drop_begin(shared.keys, config.isLatent ? 2 : 0))
      keys.release(step);
    for (const TileRing &queries : shared.queries)
      queries.release(number, equal(step + 1, end));

    Expr correction = b.splat(b.f32(1), kMmaRows, 1);
    Expr weights = softmax.advanceLazily(
        b, logits.apply(tile, qk), logits.factor(), {&output, &correction},
        [&](const Expr &exact) { return dropout.apply(exact).to(program.dtype()); });
    handOver(handoverOf(number, step), correction, weights);
    output = addValues(0, {weights}, step, output);
  });

  Split split = Split::of(b, softmax, output);
  handOver(handoverOf(number, end), split.runningMax);
  handOver(handoverOf(number, end) + 1, split.total);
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
    Expr correction = takeOver(handoverOf(number, step));
    b.when(b.any(unequal(correction, 1)), {&split.sums},
           [&] { split.sums = split.sums * correction; });
    split.sums = addValues(1, {shared.weights, b.i32(0)}, step, split.sums);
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
