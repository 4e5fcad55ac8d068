#include "lowering/schedule/statistics/TileWeights.h"

#include "lowering/schedule/program/Softmax.h"

#include <numbers>

namespace attnc {

using std::numbers::log2e;
using tile::Combiner;
using tile::kMmaRows;

void RowBase::reserve(Formulas &host, Regions &workspace) {
  HostOperand q = host[Role::Q];
  Host headBytes = q.size(2) * 8, sequenceBytes = q.size(1) * headBytes;
  host.replace(Role::RowBases, Field::Given, 0, 1);
  host.replace(Role::RowBases, Field::Address, 0, workspace.reserve(q.size(0) * sequenceBytes));
  host.replace(Role::RowBases, Field::Stride, 0, (1 < q.size(0)) * sequenceBytes);
  host.replace(Role::RowBases, Field::Stride, 1, headBytes);
  host.replace(Role::RowBases, Field::Stride, 2, 8);
}

static Expr addressOf(KernelBuilder &b, const Rows &rows) {
  const Sequence &sequence = rows.site.sequence;
  return rowAddress(b, Role::RowBases, sequence, rows.head, rows.position - sequence.q.offset);
}

RowBase RowBase::load(KernelBuilder &b, const Rows &rows) {
  Expr both = b.load(addressOf(b, rows), rows.isReal, b.i64(0));
  return {both.i32().bitcast(b.getF32Type()), (both >> 32).i32().bitcast(b.getF32Type())};
}

void RowBase::store(KernelBuilder &b, const Rows &rows) const {
  b.store(base, addressOf(b, rows), rows.isReal);
  b.store(shift, addressOf(b, rows) + 4, rows.isReal);
}

Expr RowBase::exponentOf(const Expr &logit) const { return fma(logit - base, log2e, shift); }

Expr RowBase::isHuge() const { return abs(base) * log2e > Softmax::kLargestShift; }

WeightMemory::WeightMemory(KernelBuilder &b, const Program &program, const SoloConfig &config)
    : q(b, program, Role::Q, kMmaRows, config.stagesQueries),
      k(b, program, Role::K, 1, config.keys, q.depth.all), tables(b, program, 1),
      diagonals(b, program, config.shape()) {}

TileWeights::TileWeights(KernelBuilder &b, const StatisticsWork &work)
    : b(b), work(work), program(work.program), shared(b, program, work.config),
      logits(b, program, Direction::Statistics, attn::Axis::Q, shared.tables, shared.diagonals) {}

Rows TileWeights::rowsOf(const Place &place) const {
  // The site ends where the spans do, so that what lies past them counts as padding.
  Site site = work.plan.siteOf(place.sequence, place.head);
  site.sequence.q.length = place.queries.first + place.queries.count;
  site.sequence.kv.length = place.keys.first + place.keys.count;
  return Rows::of(b, b.i32(0), site, place.queries.first, kMmaRows);
}

Exprs TileWeights::classesOf(const Place &place, const Expr &isReal) const {
  if (!program.mask)
    return {isReal, isReal & ~isReal};
  const Plan &plan = work.plan;
  auto ends = [](const Span &span, int64_t block) {
    return std::array{span.first / block, (span.first + span.count - 1) / block};
  };
  Expr firstRow = plan.firstRowOf(b, place.sequence, place.head);
  Expr isVisited = isReal & ~isReal, isPartial = isVisited;
  for (const Expr &row : ends(place.queries, plan.outer.block)) {
    for (const Expr &column : ends(place.keys, plan.inner.block)) {
      Expr kind = plan.classOf(b, firstRow + row + isReal.i32() * 0, column, isReal);
      isVisited = isVisited | unequal(kind, 0);
      isPartial = isPartial | unequal(kind, int{ATTNC_TILE_FULL});
    }
  }
  return {isVisited, isPartial};
}

void TileWeights::load(Role matrix, const Place &place) const {
  if (matrix == Role::Q) {
    if (shared.q.staged)
      shared.q.staged->copy(0, place.sequence, place.head, place.queries.first,
                            place.queries.count);
  } else if (program.gathers(Role::K)) {
    WorkItem item{.sequence = place.sequence, .head = place.head, .kvHead = place.kvHead};
    // A hidden key may be NaN here, so the plan need not say which ones are seen.
    Plan tiling = work.plan;
    tiling.seenKeys.reset();
    shared.k.gather(0, {program, tiling, item, place.keys.first, place.keys.count}, 0);
  } else {
    shared.k.copy(0, place.sequence, place.kvHead, place.keys.first, place.keys.count);
  }
}

TileWeights::Visited TileWeights::multiply(const Place &place, const Expr &isPartial,
                                           bool loadsBases, function_ref<void()> meanwhile) {
  const SoloConfig &config = work.config;
  Rows rows = rowsOf(place);
  if (!program.scoreLoads(attn::Access::Table).empty()) {
    shared.tables.fill(b.i32(0), rows.site);
    b.syncGroup();
  }
  Exprs rowTerms = logits.rowTerms(rows);
  RowBase bases = loadsBases ? RowBase::load(b, rows) : RowBase();
  Value pending;
  if (config.onWgmma && shared.q.staged)
    pending = b.matmul({shared.q.buffer(), b.i32(0)}, {shared.k.buffer, b.i32(0)}, true);
  Expr isCut = (place.queries.count < kMmaRows) | (place.keys.count < config.keys);
  Logits::Tile tile{{&b, rows, place.keys.first, config.keys},
                    rowTerms,
                    b.i32(0),
                    logits.flagsOf(isPartial, isCut),
                    [rows] { return rows; }};
  meanwhile();
  logits.prepare(tile);
  Expr qk = config.onWgmma ? b.wait(pending)
                           : shared.q.multiply(place.sequence, place.head,
                                               place.queries.first + b.rows(kMmaRows), rows.isReal,
                                               shared.k, 0);
  for (auto [matrix, head] : {std::pair(Role::Q, place.head), {Role::K, place.kvHead}})
    if (program.hasHeadScale(matrix))
      qk = qk * givenScale(b, program, matrix, place.sequence.index, head, true);
  return {tile, qk, bases};
}

/// A key in a bad page is NaN, so only then is the page table read again.
void TileWeights::recordBadPages(const Place &place, const Visited &visited) const {
  b.when(b.any(isNan(visited.qk)), {}, [&] {
    Expr isSeen = isNan(logits.hide(visited.tile, visited.qk, 0));
    Expr page =
        locateKey(b, place.sequence, place.keys.first + b.columns(work.config.keys), isSeen).first;
    Faults::record(b, select(isSeen & ~isInCache(b, page), b.i32(work.faults.ofPages()), 0),
                   place.sequence.index);
  });
}

TileWeights::Walk::Walk(TileWeights &weights, const Expr &count, PlaceOf placeOf, bool loadsBases)
    : weights(weights), b(weights.b), count(count), placeOf(std::move(placeOf)),
      loadsBases(loadsBases), first(b.i32(0)) {
  loadBatch();
  findNext();
  b.when(number < count, {}, [&] {
    b.syncGroup();
    for (Role matrix : {Role::Q, Role::K})
      weights.load(matrix, place);
  });
}

SmallVector<Expr *> TileWeights::Walk::ofBatch() {
  SmallVector<Expr *> all = batch.fields();
  all.append({&first, &left, &partial});
  return all;
}

SmallVector<Expr *> TileWeights::Walk::state() {
  SmallVector<Expr *> all = ofBatch();
  all.append(place.fields());
  all.append({&number, &isPartial});
  return all;
}

// Every warp looks at the same places, so all agree.
void TileWeights::Walk::loadBatch() {
  Expr numbers = first + b.warpLanes();
  batch = placeOf(select(numbers < count, numbers, 0));
  Expr hasPairs = (numbers < count) & (min(batch.queries.count, batch.keys.count) > 0);
  Exprs classes = weights.classesOf(batch, hasPairs);
  left = b.ballot(classes[0]);
  partial = b.ballot(classes[1]);
}

void TileWeights::Walk::findNext() {
  b.whileLoop(
      ofBatch(), [&] { return equal(left, 0) & (first + tile::kWarpThreads < count); },
      [&] {
        first = first + tile::kWarpThreads;
        loadBatch();
      });
  Expr bit = emit<math::CountTrailingZerosOp>(left | INT32_MIN);
  number = select(equal(left, 0), count, first + bit);
  isPartial = unequal((partial >> bit) & 1, 0);
  left = left & (left - 1);
  place = batch;
  for (Expr *field : place.fields())
    if (field->tileType())
      *field = b.reduce(Combiner::Or, select(equal(b.warpLanes(), bit), *field, 0));
}

void TileWeights::Walk::takeUntil(const Expr &end, KernelBuilder::Carried carried,
                                  function_ref<void(const Visited &)> visit) {
  auto takeTile = [&] {
    weights.work.config.awaitTile(b);
    Place current = place;
    Visited visited = weights.multiply(current, Expr(isPartial), loadsBases, [&] { findNext(); });
    b.syncGroup();
    auto loadIf = [&](Role matrix, const Expr &differs) {
      b.when(differs & (number < count), {}, [&] { weights.load(matrix, place); });
    };
    loadIf(Role::Q,
           unequal(place.head, current.head) | unequal(place.queries.first, current.queries.first));
    loadIf(Role::K,
           unequal(place.kvHead, current.kvHead) | unequal(place.keys.first, current.keys.first));
    if (weights.program.isPaged())
      weights.recordBadPages(current, visited);
    visit(visited);
  };
  SmallVector<Expr *> all = state();
  llvm::append_range(all, carried);
  b.whileLoop(all, [&] { return number < end; }, takeTile);
}

TileWeights::Weights TileWeights::weightsOf(const Visited &visited, const RowBase &row,
                                            bool mayBeHuge) const {
  Exprs results = logits.results(visited.tile, visited.qk);
  Weights found{results[0], results[1], results[0]};
  if (program.weighing() == attn::Weighing::Normalized) {
    Expr reciprocal = approximate<math::Exp2Op>(row.exponentOf(b.f32(0)));
    found = {results[0] * reciprocal, results[1] * reciprocal};
    found.exponent = approximate<math::Log2Op>(found.share);
  } else if (!program.isUnnormalized()) {
    Expr logit = results[0], factor = logits.factor();
    if (!mayBeHuge && resultsOf(program.score)[0] == program.score->getArgument(attn::kScore)) {
      logit = visited.qk;
      factor = factor * inputScaleOf(b, program);
    }
    Expr exponent = mayBeHuge ? row.exponentOf(logit * factor)
                              : fma(logit, factor * log2e, row.exponentOf(b.f32(0)));
    Expr p = approximate<math::Exp2Op>(exponent);
    found = {p, program.isSoftmax() ? p : select(equal(p, 0), 0, p * results[1]), exponent};
  }
  // A function could turn a bad page's NaN into a number.
  if (program.isPaged())
    for (Expr *value : {&found.share, &found.weight})
      *value = select(isNan(visited.qk), visited.qk, *value);
  return found;
}

} // namespace attnc
