// Turns products of 8-bit operands back into those of the numbers that they stand for.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_SCALES_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_SCALES_H

#include "lowering/schedule/forward/Forward.h"

namespace attnc {

/// Without 8-bit operands it applies only RowPeaks. Without a score function, a query's scale joins
/// the softmax's factor, and its product with the keys' mean is left out until LSE and the sink
/// need it.
class Scales {
public:
  Scales(KernelBuilder &b, const ForwardWork &work)
      : b(b), program(work.program), quantised(work.quantised) {}

  /// What a warpgroup holds through an item. `row` counts within the sequence, for each of `rows`.
  Exprs ofRows(const WorkItem &item, const Rows &rows, const Expr &row) const;
  /// What Logits takes. Products of integers must have been multiplied by the scales of their keys,
  /// unless a program with a score gives those here.
  Expr restore(const Expr &qk, ArrayRef<Expr> ofRows, const Expr &ofKeys = {}) const;
  /// For the columns of a tile, from global memory.
  Expr ofKeys(const WorkItem &item, const Pairs &tile) const {
    return ofColumns(quantised.keyScales, item, tile);
  }
  Expr valueSizes(const WorkItem &item, const Pairs &tile) const {
    return ofColumns(quantised.valueSizes, item, tile);
  }
  /// From a scale out of each block of keys in a tile.
  Expr isUneven(const Expr &ofKeys) const { return b.any(~(ofKeys > 0)); }
  /// In place of Logits::factor.
  Expr factor(ArrayRef<Expr> ofRows) const;
  /// What the true logits have beyond those that the weights were made of; null for 0.
  Expr leftOut(const WorkItem &item, const Rows &rows, const Expr &row) const;
  Expr restoreOutput(const Expr &sums, const WorkItem &item, const Slices &slices) const;

private:
  KernelBuilder &b;
  const Program &program;
  const Quantised &quantised;

  Expr queryTerm(int64_t index, const WorkItem &item, const Rows &rows, const Expr &row) const;
  Expr ofColumns(const Quantised::KeyNumbers &numbers, const WorkItem &item,
                 const Pairs &tile) const;
};

} // namespace attnc

#endif
