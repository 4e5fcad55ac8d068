#include "lowering/schedule/tangents/TangentSums.h"

#include <numbers>

namespace attnc {

using tile::Combiner;
using tile::kMmaRows;

TangentSums::Memory::Memory(KernelBuilder &b, const Program &program, const SoloConfig &config)
    : tables(b, program, config.warpgroups), diagonals(b, program, config.shape()),
      staging(b.words("output", int64_t{config.tiles().warps} * (config.onWgmma ? 64 : 128))) {}

WorkItem TangentSums::itemOf(KernelBuilder &b, const TangentWork &work) {
  int64_t slices = tangentSlicesOf(work.program).count;
  WorkOrder::Place place = work.order.place(b, b.blockId());
  WorkItem item = work.order.item(b, place, place.column / slices);
  item.part = place.column % slices;
  item.kvHead = item.head / b.arg32(groupSize(b.host));
  return item;
}

TangentSums::TangentSums(KernelBuilder &b, const TangentWork &work, const Memory &memory,
                         const WorkItem &item, const Expr &warpgroup)
    : b(b), work(work), program(work.program), memory(memory), item(item),
      logits(b, program, Direction::Tangents, attn::Axis::Q, memory.tables, memory.diagonals),
      warpgroup(warpgroup), firstRow(item.firstRow + warpgroup * kMmaRows),
      softmax(Softmax::ofNothing(b, kMmaRows, false)), moment(softmax.sum),
      centre(b.splat(b.f32(0), kMmaRows, 1)), count(b.i32(0)) {
  if (!program.scoreLoads(attn::Access::Table).empty()) {
    memory.tables.fill(warpgroup, rows().site);
    b.syncGroup(warpgroup);
  }
  rowTerms = logits.rowTerms(rows());
  stream = Dropout::streamOf(b, program, rows().site);
  // A weight of 0 may have a tangent, so given weights need a scale before any is positive.
  if (program.isUnnormalized() || program.weighing() == attn::Weighing::Normalized)
    softmax.runningMax =
        b.splat(b.f32(program.isUnnormalized() ? 0 : -100 * std::numbers::ln2), kMmaRows, 1);
  output = dOutput = b.splat(b.f32(0), kMmaRows, tangentSlicesOf(program).width);
}

SmallVector<Expr *> TangentSums::state() {
  SmallVector<Expr *> all = softmax.state();
  all.append({&moment, &centre, &count, &output, &dOutput});
  return all;
}

Rows TangentSums::rows() const {
  return Rows::of(b, warpgroup, work.plan.siteOf(item.sequence, item.head), firstRow, kMmaRows);
}

TangentSums::Tile TangentSums::prepare(const Expr &firstKey, const Expr &isPartial) const {
  const int64_t keys = work.config.keys;
  Logits::Tile pairs{{&b, rows(), firstKey, keys},
                     rowTerms,
                     warpgroup,
                     logits.flagsOf(isPartial, item.sequence.kv.length - firstKey < keys),
                     [this] { return rows(); }};
  logits.prepare(pairs);
  return {pairs, {program, pairs, stream}};
}

TangentSums::Step TangentSums::advance(const Logits::Tile &tile, const Duals &duals) {
  // Most tiles then move no running maximum. With more, the centre would lag enough to cost digits.
  constexpr double kSlackBits = 0.5;
  auto visible = [&](const Expr &values) { return logits.hide(tile, values, 0); };
  if (program.isUnnormalized())
    return {{visible(duals.last)}, visible(duals.dLast)};
  if (program.weighing() == attn::Weighing::Normalized) {
    auto [scale, correction] = softmax.advanceByMagnitudes(b, visible(duals.first));
    return {{visible(duals.last) * scale, correction},
            visible(duals.dLast) * scale,
            visible(duals.dFirst) * scale};
  }
  // A hidden pair's gate and tangents may be anything, and so may a slope where a logit is -inf.
  bool isLinear =
      program.isSoftmax() && program.constantSlope() && learnedReadsOf(program.score).empty();
  Expr scores = logits.hide(tile, duals.first);
  Expr dScores = isLinear ? visible(duals.dFirst) : duals.dFirst;
  auto [shares, correction] = softmax.advance(b, scores, logits.factor(), kSlackBits);
  auto weighted = [&](const Expr &x) {
    return isLinear ? shares * x : select(equal(shares, 0), 0, shares * x);
  };
  Expr dShares = weighted(dScores * logits.factor());
  if (program.isSoftmax())
    return {{shares, correction}, dShares, dShares};
  return {{weighted(duals.last), correction},
          weighted(fma(duals.last, duals.dFirst, duals.dLast)),
          dShares};
}

/// Moves the sums to the new running maximum and centre, and gives the tile's centred dW. A row's
/// centre moves with its own maximum, and whenever its tiles have doubled.
Expr TangentSums::recentre(const Step &step) {
  if (program.isUnnormalized())
    return step.dWeights;
  const Expr &correction = step.own.correction;
  moment = fma(moment, correction, b.reduceRows(Combiner::Add, step.dShares, 4));
  Expr moves = unequal(correction, 1) | equal(count & (count + 1), 0);
  count = count + 1;
  b.when(b.any(moves), {&centre, &output, &dOutput}, [&] {
    Expr total = b.reduceRows(Combiner::Add, softmax.sum), previous = centre;
    Expr estimate = b.reduceRows(Combiner::Add, moment) * approximateReciprocal(total);
    centre = select(moves & (total >= 0x1p-100), estimate, centre);
    output = output * correction;
    dOutput = fma(output, previous - centre, dOutput * correction);
  });
  return fma(step.own.weights, -centre, step.dWeights);
}

TangentSums::Operands TangentSums::weigh(const Tile &tile, const Expr &products,
                                         const Expr &dProducts) {
  auto duals = [&](Inliner &score, ArrayRef<Expr> v) {
    return Duals::ofScore(b, program, score, v[0]);
  };
  Step step =
      advance(tile.pairs, Duals::from(logits.onScores(tile.pairs, products, dProducts, duals)));
  Expr dWeights = recentre(step);
  return {tile.dropout.apply(step.own.weights).to(program.dtype()),
          tile.dropout.apply(dWeights).to(program.dtype())};
}

void TangentSums::store() const {
  Rows own = rows();
  TangentRows sums(b, program, own.site, row(), b.reduceRows(Combiner::Add, softmax.sum),
                   b.reduceRows(Combiner::Add, moment), softmax.runningMax * logits.factor());
  Expr factor = sums.normaliser * Dropout::factor(b, program), mean = output * factor;
  for (auto [result, values] :
       {std::pair(Role::Out, mean), {Role::DOut, fma(mean, centre - sums.dLse, dOutput * factor)}})
    tangentSlicesOf(program).store(b, program.dtype(), item.part, values,
                                   rowAddress(b, result, item.sequence, item.head, row()),
                                   own.isReal, memory.staging);
  sums.storeLse(b, own.site, row(), own.isReal);
}

} // namespace attnc
