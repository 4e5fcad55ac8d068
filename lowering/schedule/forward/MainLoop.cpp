#include "lowering/schedule/forward/MainLoop.h"

#include "lowering/schedule/forward/Epilogue.h"
#include "lowering/schedule/guards/Repair.h"

namespace attnc {

SmallVector<Expr *> ForwardLoop::State::ofTile() {
  SmallVector<Expr *> fields{&step};
  fields.append(softmax.state());
  fields.append({&weights, &output, &correction});
  return fields;
}

SmallVector<Expr *> ForwardLoop::State::all() {
  SmallVector<Expr *> fields = ofTile();
  fields.append({&number, &queries, &stream.key, &stream.salt});
  llvm::append_range(fields, llvm::make_pointer_range(rowTerms));
  llvm::append_range(fields, llvm::make_pointer_range(rowScales));
  return fields;
}

//===-- One tile ------------------------------------------------------------------------------===//

/// One fence serves Q, K and V, while no MMA is in flight.
void ForwardLoop::fenceGathered(const State *previous) const {
  if (!program.gathers())
    return;
  if (previous)
    valueRing.awaitFull(previous->step - 1);
  tile::FenceProxyOp::create(b);
}

Value ForwardLoop::multiplyKeys(const State &state) const {
  KernelBuilder::Stage keys = keyRing.at(state.step);
  if (config.queriesInRegisters)
    return b.matmul({state.queries}, keys, true);
  return b.matmul(queryRing.at(queryUse(state.number, warpgroup)), keys, true);
}

Value ForwardLoop::multiplyValues(const State &state, Value accumulator) const {
  if (!program.gathers())
    valueRing.awaitFull(state.step - 1);
  // 8-bit MMAs sum only along rows, so such a V is stored transposed.
  bool isTransposed = valueRing.type().getElementBytes() == 1;
  return b.matmul({state.weights}, valueRing.at(state.step - 1), isTransposed, accumulator);
}

void ForwardLoop::prepare(const State &state, KeyTile &tile) const {
  if (!loadsMask())
    tile.pairs = pairsOf(state.number, warpgroup, state.step, state.rowTerms);
  logits.prepare(tile.pairs);
  tile.dropout = {program, tile.pairs, state.stream};
}

Expr ForwardLoop::keyScalesOf(const State &state) const {
  if (!shared.keyScales)
    return {};
  auto iota = [&](tile::Index index) { return b.iota(index, config.tiles.blockN, b.mmaLayout()); };
  int64_t runs = config.tiles.blockN / shared.keysPerScale;
  Expr first =
      keyRing.slot(state.step) * shared.scalesPerSlot + iota(tile::Index::ThreadColumn) / 2 * runs;
  return b.read(shared.keyScales, first + iota(tile::Index::ColumnStep) / shared.keysPerScale)
      .bitcast(b.getF32Type());
}

void ForwardLoop::releaseKeys(const State &state, const KeyTile &tile) const {
  keyRing.release(state.step);
  if (!config.queriesInRegisters)
    queryRing.release(queryUse(state.number, warpgroup), tile.isLastOfItem);
  else if (state.isAtFirstTile())
    queryRing.release(queryUse(state.number, warpgroup));
}

ForwardLoop::ScaledLogits ForwardLoop::logitsOf(const State &state, const KeyTile &tile,
                                                const Expr &qk, const Expr &keyScales) const {
  if (keyScales.isNull())
    return {logits.apply(tile.pairs, scales.restore(qk, state.rowScales))};
  Expr products = qk.f32(), isUneven = scales.isUneven(keyScales);
  b.when(isUneven, {&products},
         [&] { products = products * abs(scales.ofKeys(queue[state.number], tile.pairs)); });
  Expr left = select(isUneven, 1, keyScales);
  if (program.score)
    return {logits.apply(tile.pairs, scales.restore(products, state.rowScales, left))};
  return {logits.apply(tile.pairs, products), left};
}

Expr ForwardLoop::operandOf(const KeyTile &tile, const Expr &weights) const {
  Type element = program.elementOf(Role::V);
  Expr operand = tile.dropout.apply(weights).to(element);
  if (!tile.dropout.isWrong.isNull())
    b.when(tile.dropout.isWrong, {&operand},
           [&] { operand = tile.dropout.applyAnywhere(weights).to(element); });
  return operand;
}

/// Gives the output of `previous`, which is null only at the block's very first tile.
Expr ForwardLoop::takeTile(State &state, const State *previous, const Expr &isLastOfItem) const {
  keyRing.awaitFull(state.step);
  fenceGathered(previous);
  KeyTile tile{isLastOfItem};
  if (loadsMask())
    tile.pairs = pairsOf(state.number, warpgroup, state.step, state.rowTerms);
  Expr output;
  if (previous)
    output = advance(state, *previous, tile);
  else
    start(state, tile);
  state.step = state.step + 1;
  return output;
}

//===-- Items ---------------------------------------------------------------------------------===//

ForwardLoop::State ForwardLoop::open(const Expr &number, const Expr &step) const {
  State state{number, step};
  state.rowTerms = work.rowTermsOf(b, logits, queue[number], rowsOf(number, warpgroup));
  state.rowScales =
      scales.ofRows(queue[number], rowsOf(number, warpgroup), rowOf(queue[number], warpgroup));
  state.stream = Dropout::streamOf(b, program, rowsOf(number, warpgroup).site);
  queryRing.awaitFull(queryUse(number, warpgroup));
  // A list's queries are gathered.
  if (work.list && !program.gathers())
    tile::FenceProxyOp::create(b);
  if (config.queriesInRegisters) {
    tile::BufferType stage = queryRing.type();
    Type type = b.getType<tile::RegType>(stage.getRows(), stage.getColumns(), stage.getElement(),
                                         b.mmaLayout());
    state.queries = {b, tile::LoadOperandOp::create(b, type, queryRing.buffer,
                                                    queryRing.slot(queryUse(number, warpgroup)))};
  }
  return state;
}

void ForwardLoop::clearOutput(State &state) const {
  state.output = b.splat(b.f32(0), config.warpgroupRows(), config.valueColumns(program));
}

/// Starts an item with its first tile, and meanwhile finishes the previous one.
ForwardLoop::State ForwardLoop::begin(const Expr &number, const State *previous) const {
  State state = open(number, previous ? previous->step : b.i32(0));
  Expr output = takeTile(state, previous, equal(queue[number].tiles, 1));
  if (previous)
    finish(*previous, output);
  clearOutput(state);
  return state;
}

void ForwardLoop::finish(const State &state, const Expr &output) const {
  WorkItem item = queue[state.number];
  Rows rows = rowsOf(state.number, warpgroup);
  auto flagSpoilt = [&](const Expr &mean) {
    if (!config.finishes || !needsRepair(program))
      return;
    Expr isSpoilt = isNan(b.reduceRows(tile::Combiner::Add, mean * 0)) & rows.isReal;
    b.write(isSpoilt.i32(), shared.spoilt,
            queue.slot(state.number) * tile::kMmaRows + b.rows(tile::kMmaRows));
  };
  bool mayBeMistaken = work.list && work.list->prefixes;
  storeResults(
      b, work, item, rows, rowOf(item, warpgroup),
      {Split::of(b, state.softmax, output), factorOf(state), config.slices(program), flagSpoilt},
      shared.staging, mayBeMistaken ? equal(queue.noteOf(state.number), 0) : true);
  if (shared.stored) {
    b.syncGroup();
    shared.stored->publish(state.number);
  }
  queue.release(state.number);
}

void ForwardLoop::run() {
  b.when(queue.awaitItem(b.i32(0)), {}, [&] {
    pingPong().start();
    State state = begin(b.i32(0), nullptr);
    auto finishTiles = [&] {
      Expr end = state.step + queue[state.number].tiles - 1;
      b.whileLoop(
          state.ofTile(), [&] { return state.step < end; },
          [&] {
            State previous = state;
            state.output = takeTile(state, &previous, equal(state.step + 1, end));
          });
      return queue.awaitItem(state.number + 1);
    };
    b.whileLoop(state.all(), finishTiles, [&] {
      State previous = state;
      State next = begin(state.number + 1, &previous);
      for (auto [to, from] : llvm::zip(state.all(), next.all()))
        *to = *from;
    });
    fenceGathered(&state);
    finish(state, drain(state));
  });
}

} // namespace attnc
