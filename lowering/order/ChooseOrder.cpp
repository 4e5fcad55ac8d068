// Samples of the mask choose the axes and the brick, and then say whether those beat the caller's
// order. A poor choice costs only time.
#include "lowering/order/FindGrid.h"
#include "lowering/order/Order.h"
#include "lowering/order/Sample.h"

namespace attnc {
namespace {

constexpr int64_t kBrickRows = TokenOrder::kBrickRows;
/// By how much an order must reduce the tiles on the sample, and in a call that pads more.
constexpr double kLeastGain = 1.2, kLeastGainOfCall = 1.1;
/// Sampled costs that differ by less are taken to be equal.
constexpr double kNoise = 1.1;
/// Below this, a call's time is mostly that of its launches.
constexpr int32_t kFewestTokens = 1024;
/// These bound the time that sampling takes.
constexpr size_t kMostOps = 1000;
constexpr int64_t kTypicalLength = 1 << 15, kMostLength = 1 << 20, kFewestFrames = 8;

/// Doubles the brick along the axis where that helps most. Ties make it a cube.
TokenOrder withBrick(TokenOrder order, function_ref<double(const TokenOrder &)> costOf) {
  for (TokenOrder::Axis &axis : order.axes)
    axis.brick = 1;
  for (int bit = 0; bit < TokenOrder::kBrickBits; ++bit) {
    bool isFull = llvm::count_if(order.axes, [](auto &axis) { return axis.brick > 1; }) ==
                  TokenOrder::kMostThickAxes;
    std::pair best(HUGE_VAL, 0);
    TokenOrder::Axis *chosen = nullptr;
    for (TokenOrder::Axis &axis : llvm::reverse(order.axes)) {
      if (isFull && axis.brick == 1)
        continue;
      axis.brick *= 2;
      if (std::pair<double, int> rank(costOf(order), axis.brick); rank < best)
        std::tie(best, chosen) = std::pair(rank, &axis);
      axis.brick /= 2;
    }
    chosen->brick *= 2;
  }
  return order;
}

/// The brick with the least product of line costs. In a tie the order keeps its own.
TokenOrder withBrickOfBox(TokenOrder order, const Sample &sample, int64_t mostFrames = kBrickRows) {
  SmallVector<Sample::LineCosts> lines;
  for (size_t axis = 0; axis < order.axes.size(); ++axis)
    lines.push_back(sample.lineCosts(order, axis));
  std::ranges::fill(llvm::drop_begin(lines[0], llvm::Log2_64(mostFrames) + 1), HUGE_VAL);
  TokenOrder best = order;
  double least = 1;
  for (auto [axis, line] : llvm::zip(order.axes, lines))
    least *= line[llvm::Log2_32(axis.brick)];
  auto search = [&](auto &self, size_t axis, int bits, int thickAxes, double cost) -> void {
    if (axis == lines.size()) {
      if (bits == 0 && thickAxes <= TokenOrder::kMostThickAxes && cost < least)
        std::tie(best, least) = std::pair(order, cost);
      return;
    }
    for (int own = 0; own <= bits; ++own) {
      order.axes[axis].brick = 1 << own;
      self(self, axis + 1, bits - own, thickAxes + (own > 0 ? 1 : 0), cost * lines[axis][own]);
    }
  };
  search(search, 0, TokenOrder::kBrickBits, 0, 1);
  return best;
}

/// The better of the order's brick and that for a box, and its cost.
std::pair<TokenOrder, double> refined(const TokenOrder &order, const Sample &sample) {
  TokenOrder ofBox = withBrickOfBox(order, sample);
  double cost = sample.cost(ofBox);
  if (sample.layoutOf(ofBox).brick == sample.layoutOf(order).brick)
    return {ofBox, cost};
  double other = sample.cost(order);
  return other * kNoise < cost ? std::pair(order, other) : std::pair(ofBox, cost);
}

/// Joins an axis to the one before it.
TokenOrder joined(TokenOrder order, size_t axis) {
  Count &outer = order.axes[axis - 1].size;
  if (axis > 1 || outer.factor != kNoLimit)
    outer = outer * order.axes[axis].size;
  order.axes.erase(order.axes.begin() + static_cast<ptrdiff_t>(axis));
  return order;
}

/// Drops the axes that are in the way, but keeps `fewest`. The others spare the mask its divisions.
TokenOrder simplest(const TokenOrder &grid, const Sample &sample, size_t fewest) {
  auto costOf = [&](const TokenOrder &order) { return sample.roughCost(order); };
  TokenOrder best = withBrick(grid, costOf);
  for (size_t axis = 1; axis < best.axes.size() && best.axes.size() > fewest;) {
    TokenOrder simpler = withBrick(joined(best, axis), costOf);
    bool isSingleFrame = axis == 1 && sample.layoutOf(best).sizes[0] == 1;
    if (isSingleFrame || costOf(simpler) * kNoise < costOf(best))
      best = simpler;
    else
      ++axis;
  }
  return best;
}

/// A guess at how many a grid has, in whole frames. 0 if that is too many to sample.
int64_t typicalTokens(Block &mask, const MaskSampler &sampler, TokenOrder grid) {
  int64_t start = sampler.valueOf(grid.start), frame = sampler.valueOf(strideOf(grid, 0));
  int64_t frames = std::max(kTypicalLength / frame, kFewestFrames);
  findRest(mask, grid);
  if (grid.axes[0].size.factor < kUnreachedLimit) {
    frames = grid.axes[0].size.factor;
  } else if (frame >= kFewestTokens && start + 2 * frame <= kMostLength) {
    // A mask that takes `% T` of its frames repeats itself, so this frame is its whole grid.
    int64_t middle = start + frame / 2;
    auto keys =
        sampler.seenBy({{0, middle}, {0, middle + frame}}, {start, 2 * frame}, start + 2 * frame);
    frames = keys[0] == keys[1] ? 1 : frames;
  }
  if (start + frames * frame > kMostLength)
    return 0;
  // Past the end of a grid, windows that are clamped to it no longer hold their own queries.
  int64_t seen = sampler.lastOnDiagonal(start + frames * frame) + 1 - start;
  return (seen >= kFewestTokens ? llvm::divideCeilSigned(seen, frame) : frames) * frame;
}

TokenOrder deriveOrder(attn::MaskOp mask, bool isPaged) {
  Block &body = *mask.getBody();
  TokenOrder plain = findStart(body), grid = plain;
  splitAxes(body, grid);
  if (grid.axes.size() == 1)
    return {};
  MaskSampler sampler(mask, grid);
  int64_t tokens = typicalTokens(body, sampler, grid);
  if (tokens == 0)
    return {};
  Sample sample(sampler, grid, tokens);
  grid = simplest(grid, sample, 1);
  if (grid.axes.size() == 1)
    return {};
  auto [order, cost] = refined(grid, sample);
  // A video comes to a cache a few frames at a time, which thick bricks would pad.
  if (isPaged && sample.layoutOf(order).frame >= kFewestTokens) {
    TokenOrder thin = withBrickOfBox(order, sample, 2);
    if (double ofThin = sample.cost(thin); ofThin < cost * kLeastGain)
      std::tie(order, cost) = std::pair(thin, ofThin);
  }
  plain.axes[0].brick = kBrickRows;
  double gain = sample.cost(plain) / cost;
  if (gain < kLeastGain)
    return {};

  // Padding lengthens both sides of the matrix, but over pages mainly the queries' side. Workspaces
  // must allow for the most.
  double most =
      paddingOf(sample.layoutOf(order)) * std::pow(gain / kLeastGainOfCall, isPaged ? 1 : 0.5);
  order.mostRowsPercent =
      static_cast<int32_t>(100 * std::min(most, order.readsScalars() ? 2.0 : 4));
  order.fewestTokens = kFewestTokens;
  // A dilation says nothing about the length.
  if (order.axes.size() == 2 && order.axes[1].brick == 1)
    order.hasRest = true;
  else
    findRest(body, order);
  return order;
}

TokenOrder declaredOrder(ModuleOp program, attn::MaskOp mask, ArrayRef<int64_t> sizes) {
  auto start = program->getAttrOfType<IntegerAttr>(attn::kGridStartAttr);
  TokenOrder order{.start = {start ? start.getInt() : 0},
                   .hasRest = true,
                   .fewestTokens = kBrickRows,
                   .mostRowsPercent = 400};
  for (int64_t size : sizes)
    order.axes.push_back({{size}});
  if (auto brick = program->getAttrOfType<DenseI64ArrayAttr>(attn::kBrickAttr)) {
    for (auto [axis, thickness] : llvm::zip(order.axes, brick.asArrayRef()))
      axis.brick = static_cast<int32_t>(thickness);
    return order;
  }
  int64_t tokens = sizes[0] * strideOf(order, 0).factor;
  if (mask.getBody()->getOperations().size() > kMostOps ||
      order.start.factor + tokens > kMostLength)
    return withBrick(order, [&](const TokenOrder &tried) {
      return paddingOf(
          {tried, order.start.factor + tokens, [](const Count &count) { return count.factor; }});
    });
  MaskSampler sampler(mask, order);
  Sample sample(sampler, order, tokens);
  // Splitting the declared axes serves a dilation along them.
  TokenOrder finer = order;
  splitAxes(*mask.getBody(), finer);
  order = simplest(order, sample, sizes.size());
  finer = simplest(finer, sample, sizes.size());
  if (sample.roughCost(finer) * kNoise < sample.roughCost(order))
    order = finer;
  // Where the sample cannot see the mask, nothing speaks against the cube.
  auto [other, cost] = refined(order, sample);
  return cost < sample.cost(order) ? other : order;
}

} // namespace

TokenOrder chooseOrder(ModuleOp program) {
  auto mask = findOp<attn::MaskOp>(program);
  if (!mask)
    return {};
  TokenOrder order;
  if (auto sizes = program->getAttrOfType<DenseI64ArrayAttr>(attn::kGridAttr))
    order = sizes.empty() ? TokenOrder() : declaredOrder(program, mask, sizes);
  else if (mask.getBody()->getOperations().size() <= kMostOps)
    order = deriveOrder(mask, findOp<attn::ProblemOp>(program).getPaged());
  order.hasRest |= order.exists() && isRagged(program);
  return order;
}

} // namespace attnc
