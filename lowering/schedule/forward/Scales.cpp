#include "lowering/schedule/forward/Scales.h"

#include "lowering/schedule/program/Logits.h"
#include "lowering/schedule/program/RowPeaks.h"
#include "runtime/Dtype.h"

#include <numbers>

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
  if (program.isInt8() && program.score)
    return {queryTerm(0, item, rows, row), queryTerm(1, item, rows, row)};
  if (program.isInt8())
    return {queryTerm(0, item, rows, row) * Logits::factorOf(b, program)};
  if (!program.hasHeadScale(Role::Q) && !program.hasHeadScale(Role::K))
    return {};
  return {givenScale(b, program, Role::Q, item.sequence.index, rows.head, rows.isReal) *
          givenScale(b, program, Role::K, item.sequence.index, item.kvHead, true)};
}

Expr Scales::restore(const Expr &qk, ArrayRef<Expr> ofRows, const Expr &ofKeys) const {
  if (!program.isInt8())
    return ofRows.empty() || RowPeaks::exist(program) ? qk : qk * ofRows[0];
  if (!program.score)
    return qk;
  return fma(qk, ofKeys.isNull() ? ofRows[0] : ofRows[0] * ofKeys, ofRows[1]);
}

Expr Scales::ofColumns(const Quantised::KeyNumbers &numbers, const WorkItem &item,
                       const Pairs &tile) const {
  auto iota = [&](tile::Index index) { return b.iota(index, tile.columns, b.mmaLayout()); };
  return numbers.load(b, item.sequence, item.kvHead,
                      tile.firstColumn + iota(tile::Index::ThreadColumn),
                      iota(tile::Index::ColumnStep));
}

Expr Scales::factor(ArrayRef<Expr> ofRows) const {
  bool isByRow = (program.isInt8() && !program.score) || RowPeaks::exist(program);
  return isByRow ? ofRows[0] : Logits::factorOf(b, program);
}

Expr Scales::leftOut(const WorkItem &item, const Rows &rows, const Expr &row) const {
  if (RowPeaks::exist(program))
    return RowPeaks::load(b, program, item.sequence, row);
  if (!program.isInt8())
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
