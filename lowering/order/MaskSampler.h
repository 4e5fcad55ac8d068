// Evaluates a mask at compile time, well enough for a guess at its shape.
#ifndef ATTNC_LOWERING_ORDER_MASKSAMPLER_H
#define ATTNC_LOWERING_ORDER_MASKSAMPLER_H

#include "dialect/attn/Dependence.h"
#include "lowering/order/Digits.h"

namespace attnc {

/// Scalars have their defaults, or typical values. A condition that cannot be known, such as one on
/// a tensor, is left out of the `and` or `or` that it is in.
class MaskSampler {
public:
  /// The scalars in the grid's sizes are taken to be large enough to matter.
  MaskSampler(attn::MaskOp mask, const TokenOrder &grid);

  int64_t valueOf(const Count &count) const;

  struct Query {
    int64_t head, position;
  };
  /// `count` keys, from `first` on and `step` apart.
  struct Keys {
    int64_t first, count, step = 1;
  };
  /// For each query, which of those keys it sees in a sequence of that length. They count from 0.
  std::vector<std::vector<int32_t>> seenBy(ArrayRef<Query> queries, const Keys &keys,
                                           int64_t length) const;
  /// The last position that sees itself, or -1.
  int64_t lastOnDiagonal(int64_t length) const;

private:
  /// One number for all keys of a run, one for each, or none if they are unknown.
  using Numbers = std::vector<double>;
  using Values = DenseMap<Value, Numbers>;

  Block &mask;
  attn::Dependence dependence;
  SmallVector<Operation *> parameters;
  SmallVector<double> scalars;

  /// For one run of them.
  Values valuesFor(const Keys &keys, int64_t skipped) const;
  void evaluate(Values &values, int64_t length, function_ref<bool(Value)> isDue) const;
  Numbers leaf(Operation *op, int64_t length) const;
  const Numbers &resultOf(const Values &values) const;
};

} // namespace attnc

#endif
