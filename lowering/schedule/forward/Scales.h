// Turns products of 8-bit operands back into those of the numbers that they stand for.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_SCALES_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_SCALES_H

#include "lowering/schedule/forward/Forward.h"
#include "lowering/schedule/program/Softmax.h"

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

  /// A tile of Q x K'.
  struct Products {
    const Logits &logits;
    const Logits::Tile &tile;
    Expr qk;
    ArrayRef<Expr> rowScales;
    /// Null unless the keys are INT8. They have passed through `markUneven`.
    Expr keyScales;
    /// Reads it anew, inside a branch that most tiles skip.
    std::function<WorkItem()> item;
  };
  /// Short of `factor`.
  Expr logitsOf(const Products &products) const;
  /// Takes a tile into the softmax, or into what the program has in its place.
  Softmax::Step advance(Softmax &softmax, const Products &products) const;

  /// The keys of a tile in which a thread's columns share a scale.
  static int64_t keysPerScale(const Program &program, int64_t tileKeys);
  /// Those scales for a tile's columns, from global memory.
  Expr loadShared(const WorkItem &item, const Pairs &tile) const;
  /// From a scale out of each block of keys in a tile.
  Expr isUneven(const Expr &ofKeys) const { return b.any(~(ofKeys > 0)); }
  /// An uneven tile counts as an edge, and gets its scales in that branch. Until then they are -1.
  void markUneven(Expr &ofKeys, Expr &isEdge) const;
  Expr timesValueSizes(const Expr &weights, const WorkItem &item, const Pairs &tile) const {
    return timesColumns(weights, quantised.valueSizes, item, tile);
  }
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
  /// By the magnitude of each key's number.
  Expr timesColumns(const Expr &values, const Quantised::KeyNumbers &numbers, const WorkItem &item,
                    const Pairs &tile) const;
};

} // namespace attnc

#endif
