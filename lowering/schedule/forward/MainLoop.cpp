#include "lowering/schedule/forward/MainLoop.h"

#include "lowering/schedule/forward/Epilogue.h"
#include "lowering/schedule/guards/Repair.h"

namespace attnc {

SmallVector<Expr *> ForwardLoop::State::ofTile() {
  SmallVector<Expr *> fields{&step};
  fields.append(softmax.state());
  fields.append({&weights, &output});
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

void ForwardLoop::fenceGathered(const State *previous) const {
  if (!program.gathers())
    return;
  if (previous)
    valueRing.awaitFull(previous->step - 1);
  tile::FenceProxyOp::create(b);
}

ForwardLoop::KeyTile ForwardLoop::awaitKeys(const State &state, const State *previous,
                                            const Expr &isLastOfItem) const {
  keyRing.awaitFull(state.step);
  fenceGathered(previous);
  KeyTile tile{isLastOfItem};
  if (loadsMask())
    tile.pairs = pairsOf(state.number, warpgroup, state.step, state.rowTerms);
  return tile;
}

Value ForwardLoop::multiplyKeys(const State &state) const {
  KernelBuilder::Stage keys = keyRing.at(state.step);
  if (config.queriesInRegisters)
    return b.matmul({state.queries}, keys, true);
  if (holdsQueryStage())
    return b.matmul({queryRing.buffer, state.queries}, keys, true);
  return b.matmul(queryRing.at(queryUse(state.number, warpgroup)), keys, true);
}

Value ForwardLoop::multiplyValues(const Expr &weights, const Expr &step, Value accumulator,
                                  int64_t part) const {
  if (!program.gathers() && part == 0)
    valueRing.awaitFull(step);
  // 8-bit MMAs sum only along rows, so such a V is stored transposed.
  bool isTransposed = valueRing.type().getElementBytes() == 1;
  return b.matmul({weights}, valueRing.at(step, part), isTransposed, accumulator);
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

Scales::Products ForwardLoop::awaitProducts(const State &state, KeyTile &tile, Value scores) const {
  // All that needs no scores comes before the wait for them.
  if (!loadsMask())
    tile.pairs = pairsOf(state.number, warpgroup, state.step, state.rowTerms);
  logits.prepare(tile.pairs);
  tile.dropout = {program, tile.pairs, state.stream};
  Expr keyScales = keyScalesOf(state), qk = b.wait(scores);

  keyRing.release(state.step);
  if (config.queriesInRegisters) {
    if (state.isAtFirstTile())
      queryRing.release(queryUse(state.number, warpgroup));
  } else if (!releasesQueriesLate()) {
    queryRing.release(queryUse(state.number, warpgroup), tile.isLastOfItem);
  }
  auto item = [this, number = state.number] { return queue[number]; };
  return {logits, tile.pairs, qk, state.rowScales, keyScales, item};
}

Expr ForwardLoop::operandOf(const KeyTile &tile, const Expr &weights) const {
  Type element = program.elementOf(Role::V);
  Expr operand = tile.dropout.apply(weights).to(element);
  if (!tile.dropout.isWrong.isNull())
    b.when(tile.dropout.isWrong, {&operand},
           [&] { operand = tile.dropout.applyAnywhere(weights).to(element); });
  return operand;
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
  if (holdsQueryStage() || config.queriesInRegisters)
    state.queries = queryRing.stage(queryUse(number, warpgroup));
  if (config.queriesInRegisters) {
    tile::BufferType stage = queryRing.type();
    Type type = b.getType<tile::RegType>(stage.getRows(), stage.getColumns(), stage.getElement(),
                                         b.mmaLayout());
    state.queries = {b, tile::LoadOperandOp::create(b, type, queryRing.buffer, state.queries)};
  }
  return state;
}

Expr ForwardLoop::noOutput() const {
  return b.splat(b.f32(0), config.warpgroupRows(), config.valueColumns(program));
}

void ForwardLoop::closeQueries(const State &state) const {
  if (releasesQueriesLate())
    queryRing.release(queryUse(state.number, warpgroup));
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
  Expr row = rowOf(item, warpgroup);
  Summed summed{Split::of(b, state.softmax, output), factorOf(state), config.slices(program),
                flagSpoilt};
  if (!state.softmax.heaviest.isNull())
    summed.heaviest = b.reduceRows(tile::Combiner::Max, state.softmax.heaviest);
  storeResults(b, work, item, rows, row, summed, shared.staging,
               mayBeMistaken ? equal(queue.noteOf(state.number), 0) : true);
  if (shared.stored) {
    b.syncGroup();
    shared.stored->publish(state.number);
  }
  queue.release(state.number);
}

} // namespace attnc
