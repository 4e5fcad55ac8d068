#include "lowering/schedule/statistics/TileWeights.h"

#include <numbers>

namespace attnc {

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

Expr RowBase::shareOf(const Expr &logit) const {
  return approximate<math::Exp2Op>(fma(logit - base, std::numbers::log2e, shift));
}

WeightMemory::WeightMemory(KernelBuilder &b, const Program &program, const SoloConfig &config,
                           Role streamed)
    : q(b, program, Role::Q, kMmaRows, config.stagesQueries, streamed == Role::Q ? 2 : 1),
      k(b, program, Role::K, streamed == Role::K ? 2 : 1, config.keys, q.depth.all),
      tables(b, program, 1), diagonals(b, program, config.shape()) {}

TileWeights::TileWeights(KernelBuilder &b, const StatisticsWork &work, Role streamed)
    : b(b), work(work), program(work.program), streamed(streamed),
      shared(b, program, work.config, streamed),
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

void TileWeights::load(Role matrix, const Place &place, const Expr &use) const {
  if (matrix == Role::Q) {
    if (shared.q.staged)
      shared.q.staged->copy(use, place.sequence, place.head, place.queries.first,
                            place.queries.count);
  } else if (program.gathers(Role::K)) {
    WorkItem item{.sequence = place.sequence, .head = place.head, .kvHead = kvHeadOf(place)};
    // A hidden key may be NaN here, so the plan need not say which ones are seen.
    Plan tiling = work.plan;
    tiling.seenKeys.reset();
    shared.k.gather(use, {program, tiling, item, place.keys.first, place.keys.count}, 0);
  } else {
    shared.k.copy(use, place.sequence, kvHeadOf(place), place.keys.first, place.keys.count);
  }
}

TileWeights::Visited TileWeights::multiply(const Place &place, const Expr &isPartial,
                                           const Expr &use,
                                           function_ref<void(const Rows &)> before) {
  const SoloConfig &config = work.config;
  Rows rows = rowsOf(place);
  if (!program.scoreLoads(attn::Access::Table).empty()) {
    shared.tables.fill(b.i32(0), rows.site);
    b.syncGroup();
  }
  Value pending;
  if (config.onWgmma && shared.q.staged)
    pending = b.matmul({shared.q.buffer(), shared.q.staged->stage(use)},
                       {shared.k.buffer, shared.k.stage(use)}, true);
  Expr isCut = (place.queries.count < kMmaRows) | (place.keys.count < config.keys);
  Logits::Tile tile{{&b, rows, place.keys.first, config.keys},
                    logits.rowTerms(rows),
                    b.i32(0),
                    logits.flagsOf(isPartial, isCut),
                    [rows] { return rows; }};
  if (before)
    before(rows);
  logits.prepare(tile);
  Expr qk = config.onWgmma ? b.wait(pending)
                           : shared.q.multiply(place.sequence, place.head,
                                               place.queries.first + b.rows(kMmaRows), rows.isReal,
                                               shared.k, use, use);
  for (auto [matrix, head] : {std::pair(Role::Q, place.head), {Role::K, kvHeadOf(place)}})
    if (program.hasHeadScale(matrix))
      qk = qk * givenScale(b, program, matrix, place.sequence.index, head, true);
  return {tile, qk};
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

void TileWeights::forEach(const Expr &count, function_ref<Place(const Expr &)> placeOf,
                          KernelBuilder::Carried carried, function_ref<void(const Rows &)> before,
                          function_ref<void(const Visited &)> visit) {
  // Every warp looks at the same places, so all agree.
  auto bitsOf = [&](const Expr &lanes) {
    return b.reduce(Combiner::Or, select(lanes, 1 << b.warpLanes(), 0));
  };
  auto takeBatch = [&](const Expr &first) {
    Expr number = first + b.warpLanes();
    Exprs classes = classesOf(placeOf(min(number, count - 1)), number < count);
    Expr left = bitsOf(classes[0]), partial = bitsOf(classes[1]), use = b.i32(0);
    auto lowest = [&] { return emit<math::CountTrailingZerosOp>(left); };
    b.when(unequal(left, 0), {}, [&] {
      b.syncGroup();
      for (Role matrix : {Role::Q, Role::K})
        load(matrix, placeOf(first + lowest()), use);
    });
    SmallVector<Expr *> state(carried);
    state.append({&left, &use});
    auto takeTile = [&] {
      Expr bit = lowest();
      left = left & (left - 1);
      work.config.awaitTile(b);
      b.when(unequal(left, 0), {}, [&] { load(streamed, placeOf(first + lowest()), use + 1); });
      Place place = placeOf(first + bit);
      Visited visited = multiply(place, unequal((partial >> bit) & 1, 0), use, before);
      if (program.isPaged())
        recordBadPages(place, visited);
      visit(visited);
      use = use + 1;
    };
    b.whileLoop(state, [&] { return unequal(left, 0); }, takeTile);
  };
  b.forRange(0, count, carried, takeBatch, tile::kWarpThreads);
}

TileWeights::Weights TileWeights::weightsOf(const Visited &visited, const RowBase &row) const {
  Exprs results = logits.results(visited.tile, visited.qk);
  Weights found{results[0], results[1]};
  if (program.weighing() == attn::Weighing::Normalized) {
    Expr reciprocal = row.shareOf(b.f32(0));
    found = {results[0] * reciprocal, results[1] * reciprocal};
  } else if (!program.isUnnormalized()) {
    Expr p = row.shareOf(results[0] * logits.factor());
    found = {p, program.isSoftmax() ? p : select(equal(p, 0), 0, p * results[1])};
  }
  // A function could turn a bad page's NaN into a number.
  if (program.isPaged())
    for (Expr *value : {&found.share, &found.weight})
      *value = select(isNan(visited.qk), visited.qk, *value);
  return found;
}

} // namespace attnc
