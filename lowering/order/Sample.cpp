#include "lowering/order/Sample.h"

#include "llvm/ADT/BitVector.h"

#include <numbers>

namespace attnc {
namespace {

constexpr int64_t kBrickRows = TokenOrder::kBrickRows, kAnchors = 16;
/// Of each anchor's keys. A rough cost takes only the first anchors if they have more.
constexpr size_t kMostRoughKeys = 1 << 16;

double ratio(int64_t x, int64_t y) { return static_cast<double>(x) / static_cast<double>(y); }

/// The bricks that hold any of the tokens.
int64_t bricksOf(const TokenLayout &layout, ArrayRef<std::vector<int32_t>> lists) {
  // A brick that is still being chosen has fewer rows than a whole one.
  int64_t bricks = 1;
  for (auto [size, brick] : llvm::zip(layout.sizes, layout.brick))
    bricks *= llvm::divideCeilSigned(size, brick);
  llvm::BitVector found(bricks);
  for (const std::vector<int32_t> &list : lists) {
    for (uint32_t left : list) {
      uint32_t brick = 0, count = 1;
      for (size_t axis = layout.sizes.size(); axis-- > 0;) {
        auto size = static_cast<uint32_t>(layout.sizes[axis]);
        unsigned bits = llvm::Log2_64(layout.brick[axis]);
        brick += (left % size >> bits) * count;
        count *= ((size - 1) >> bits) + 1;
        left /= size;
      }
      found.set(brick);
    }
  }
  return found.count();
}

/// A run of tokens may cross the mask's axes anywhere, so there it takes some between the ends.
SmallVector<int64_t> cornersAround(const TokenLayout &layout, int64_t token) {
  int64_t steps = layout.sizes.size() == 1 ? 7 : 1, stride = 1;
  SmallVector<int64_t> corners = {layout.start};
  for (size_t axis = layout.sizes.size(); axis-- > 0; stride *= layout.sizes[axis]) {
    int64_t size = layout.sizes[axis], brick = layout.brick[axis];
    int64_t first = (token - layout.start) / stride % size / brick * brick,
            span = std::min(brick, size - first) - 1;
    for (int64_t corner : std::exchange(corners, {}))
      for (int64_t step = 0; step <= (span > 0 ? steps : 0); ++step)
        corners.push_back(corner + (first + span * step / steps) * stride);
  }
  return corners;
}

} // namespace

double paddingOf(const TokenLayout &layout) {
  double padding = 1;
  for (auto [size, brick] : llvm::zip(layout.sizes, layout.brick))
    padding *= ratio(llvm::divideCeilSigned(size, brick) * brick, size);
  return padding;
}

Sample::Sample(const MaskSampler &sampler, const TokenOrder &grid, int64_t tokens)
    : sampler(sampler), start(sampler.valueOf(grid.start)), tokens(tokens) {
  // Spread so that no coordinate repeats a pattern.
  for (int64_t index = 0; index < kAnchors; ++index) {
    double place = std::fmod(static_cast<double>(index + 1) * std::numbers::phi, 1);
    anchors.push_back(
        {index % 8, start + static_cast<int64_t>(place * static_cast<double>(tokens))});
  }
  size_t total = 0;
  for (std::vector<int32_t> &seen : seenBy(anchors))
    if (std::exchange(total, total + seen.size()) < kMostRoughKeys)
      ofAnchors.push_back(std::move(seen));
}

TokenLayout Sample::layoutOf(const TokenOrder &order) const {
  return {order, start + tokens, [&](const Count &count) { return sampler.valueOf(count); }};
}

double Sample::roughCost(const TokenOrder &order) const {
  TokenLayout layout = layoutOf(order);
  int64_t touched = 1;
  for (const std::vector<int32_t> &seen : ofAnchors)
    touched += bricksOf(layout, seen);
  return static_cast<double>(touched) * paddingOf(layout);
}

double Sample::cost(const TokenOrder &order) const {
  TokenLayout layout = layoutOf(order);
  SmallVector<MaskSampler::Query> corners;
  SmallVector<size_t> counts;
  for (const MaskSampler::Query &anchor : anchors) {
    SmallVector<int64_t> positions = cornersAround(layout, anchor.position);
    for (int64_t position : positions)
      corners.push_back({anchor.head, position});
    counts.push_back(positions.size());
  }
  Seen seen = seenBy(corners);
  int64_t visited = 1;
  for (size_t first = 0; size_t count : counts)
    visited += bricksOf(layout, ArrayRef(seen).slice(std::exchange(first, first + count), count));
  return static_cast<double>(visited) * paddingOf(layout);
}

Sample::LineCosts Sample::lineCosts(const TokenOrder &order, size_t axis) const {
  int64_t size = layoutOf(order).sizes[axis], stride = sampler.valueOf(strideOf(order, axis));
  int64_t anchor = anchors.front().position;
  int64_t origin = anchor - (anchor - start) / stride % size * stride;
  // Of a long line, only the queries in the middle.
  int64_t count = std::min(size, 2 * kBrickRows),
          first = (size - count) / 2 / kBrickRows * kBrickRows;
  SmallVector<MaskSampler::Query> queries;
  for (int64_t coordinate = first; coordinate < first + count; ++coordinate)
    queries.push_back({0, origin + coordinate * stride});
  Seen seen = sampler.seenBy(queries, {origin, size, stride}, start + tokens);

  LineCosts costs{};
  for (auto [bits, cost] : llvm::enumerate(costs)) {
    size_t brick = size_t{1} << bits;
    for (size_t query = 0; query < seen.size(); query += brick) {
      llvm::BitVector met(size);
      for (const std::vector<int32_t> &keys : ArrayRef(seen).drop_front(query).take_front(brick))
        for (int32_t key : keys)
          met.set(key >> bits);
      cost += std::max<double>(met.count(), 1);
    }
  }
  return costs;
}

} // namespace attnc
