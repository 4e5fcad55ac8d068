#include "lowering/schedule/forward/Scales.h"

#include "lowering/schedule/program/RowPeaks.h"
#include "runtime/Dtype.h"
#include "runtime/Quantising.h"

#include <numbers>
#include <numeric>

namespace attnc {

Expr Scales::queryTerm(int64_t index, const WorkItem &item, const Rows &rows,
                       const Expr &row) const {
  Expr terms = quantised.queryTerms.rowAt(b, item.sequence, attn::Axis::Q, rows.head, row);
  // The rows after a packed batch's last sequence are not quantised.
  Expr isSequence = item.sequence.index < b.arg32(b.host[Quantity::Batch]);
  return b.load(terms + 4 * index, rows.isReal & isSequence, b.f32(1));
}

Exprs Scales::ofRows(const WorkItem &item, const Rows &rows, const Expr &row) const {
  if (RowPeaks::exist(program))
    return {select(equal(leftOut(item, rows, row), 0), Logits::factorOf(b, program), 0x1p-125)};
  if (program.isQuantised() && program.score)
    return {queryTerm(0, item, rows, row), queryTerm(1, item, rows, row)};
  if (program.isQuantised())
    return {queryTerm(0, item, rows, row) * Logits::factorOf(b, program)};
  if (!program.hasHeadScale(Role::Q) && !program.hasHeadScale(Role::K))
    return {};
  return {givenScale(b, program, Role::Q, item.sequence.index, rows.head, rows.isReal) *
          givenScale(b, program, Role::K, item.sequence.index, item.kvHead, true)};
}

Expr Scales::logitsOf(const Products &products) const {
  const auto &[logits, tile, qk, rowScales, keyScales, item] = products;
  if (!program.isQuantised())
    return logits.apply(tile,
                        rowScales.empty() || RowPeaks::exist(program) ? qk : qk * rowScales[0]);
  Expr floats = qk.f32();
  b.when(tile.flags >= int{Logits::kEdge}, {&floats}, [&] {
    b.when(isUneven(products.keyScales), {&floats}, [&] {
      floats = timesColumns(floats, quantised.keyScales, products.item(), products.tile);
    });
  });
  return logits.apply(tile, program.score ? fma(floats, rowScales[0] * abs(keyScales), rowScales[1])
                                          : floats * abs(keyScales));
}

Softmax::Step Scales::advance(Softmax &softmax, const Products &products) const {
  const auto &[logits, tile, qk, rowScales, keyScales, item] = products;
  if (!program.isSoftmax())
    return softmax.advance(logits, tile, rowScales.empty() ? qk : qk * rowScales[0]);
  Expr all = logitsOf(products);
  return softmax.advance(b, all, factor(rowScales));
}

int64_t Scales::keysPerScale(const Program &program, int64_t tileKeys) {
  return std::gcd(tileKeys, quantising::keysOfBlock(program.isFp8()));
}

Expr Scales::loadShared(const WorkItem &item, const Pairs &tile) const {
  int64_t keys = keysPerScale(program, tile.columns);
  Exprs runs;
  for (int64_t first = 0; first < tile.columns; first += keys)
    runs.push_back(
        tile.spread(quantised.keyScales.load(b, item.sequence, item.kvHead,
                                             tile.firstColumn + Pairs::threadColumns(b), first),
                    keys));
  return b.join(runs);
}

void Scales::markUneven(Expr &ofKeys, Expr &isEdge) const {
  Expr uneven = isUneven(ofKeys);
  ofKeys = select(uneven, -1, ofKeys);
  isEdge = isEdge | uneven;
}

// A few columns at a time, since a whole tile's numbers would not fit the registers.
Expr Scales::timesColumns(const Expr &values, const Quantised::KeyNumbers &numbers,
                          const WorkItem &item, const Pairs &tile) const {
  constexpr int64_t kColumns = 16;
  auto iota = [&](tile::Index index) { return b.iota(index, kColumns, b.mmaLayout()); };
  Exprs parts;
  for (int64_t first = 0; first < tile.columns; first += kColumns) {
    Expr ofKeys = numbers.load(b, item.sequence, item.kvHead,
                               tile.firstColumn + iota(tile::Index::ThreadColumn),
                               iota(tile::Index::ColumnStep) + first);
    tile::PinOp::create(b, parts.emplace_back(b.slice(values, first, kColumns) * abs(ofKeys)));
  }
  return b.join(parts);
}

Expr Scales::factor(ArrayRef<Expr> ofRows) const {
  bool isByRow = (program.isQuantised() && !program.score) || RowPeaks::exist(program);
  return isByRow ? ofRows[0] : Logits::factorOf(b, program);
}

Expr Scales::leftOut(const WorkItem &item, const Rows &rows, const Expr &row) const {
  if (RowPeaks::exist(program))
    return RowPeaks::load(b, program, item.sequence, row);
  if (!program.isQuantised())
    return {};
  Expr lowered = b.f32((program.isFp8() ? -kE4m3WeightBits : 0) * std::numbers::ln2);
  return program.score ? lowered : fma(queryTerm(1, item, rows, row), scaleOf(b), lowered);
}

Expr Scales::restoreOutput(const Expr &sums, const WorkItem &item, const Slices &slices) const {
  const Expr &sequence = item.sequence.index;
  Expr output = sums;
  if (program.isFp8()) {
    Expr column = b.columns(sums.tileType().getColumns());
    if (slices.count > 1)
      column = column + item.part * slices.width;
    Expr isReal = (column < program.vHeadDim()) & (sequence < b.arg32(b.host[Quantity::Batch]));
    output = output * b.load(quantised.units.at(b, sequence, item.kvHead) + (column * 4).i64(),
                             isReal, b.f32(0));
  }
  if (!program.hasHeadScale(Role::V))
    return output;
  return output * givenScale(b, program, Role::V, sequence, item.kvHead, true);
}

} // namespace attnc
