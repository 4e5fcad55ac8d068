// Estimates of what an order of tokens costs, from some of the mask's queries.
#ifndef ATTNC_LOWERING_ORDER_SAMPLE_H
#define ATTNC_LOWERING_ORDER_SAMPLE_H

#include "lowering/order/MaskSampler.h"

namespace attnc {

/// A grid's rows for each of its tokens.
double paddingOf(const TokenLayout &layout);

/// Of a typical sequence, which ends with its grid. Tokens outside a grid cost alike in either
/// order, so they are left out. Only costs of one kind can be compared.
class Sample {
public:
  Sample(const MaskSampler &sampler, const TokenOrder &grid, int64_t tokens);

  TokenLayout layoutOf(const TokenOrder &order) const;

  /// By the bricks that single queries touch. It is quick, and suits any shape of mask.
  double roughCost(const TokenOrder &order) const;
  /// By the tiles that are visited. A brick's corners stand for all its queries.
  double cost(const TokenOrder &order) const;

  /// By the base-2 logarithm of a brick's size along the axis: the pairs of bricks that meet on one
  /// line. For a window that is a box, their product over the axes is the number of tiles.
  using LineCosts = std::array<double, TokenOrder::kBrickBits + 1>;
  LineCosts lineCosts(const TokenOrder &order, size_t axis) const;

private:
  /// For each of some queries, the keys that it sees. They count from the grid's first token.
  using Seen = std::vector<std::vector<int32_t>>;

  const MaskSampler &sampler;
  int64_t start, tokens;
  SmallVector<MaskSampler::Query> anchors;
  Seen ofAnchors;

  Seen seenBy(ArrayRef<MaskSampler::Query> queries) const {
    return sampler.seenBy(queries, {start, tokens}, start + tokens);
  }
};

} // namespace attnc

#endif
