#include "lowering/order/Bricks.h"

namespace attnc {

constexpr int64_t kBrickRows = TokenOrder::kBrickRows;

Bricks::Bricks(const TokenOrder &order, const Expr &start, ArrayRef<Expr> sizes,
               const Origin &origin)
    : strides(sizes.size(), start.like(1)), order(order), start(start), sizes(sizes),
      origin(origin) {
  if (origin.token.isNull())
    this->origin = {start.like(0), start.like(0), false};
  for (size_t axis = sizes.size() - 1; axis > 0; --axis)
    strides[axis - 1] = strides[axis] * sizes[axis];
}

Bricks::Corner Bricks::cornerOf(const Expr &brick) const {
  Expr bricksBefore = ceilDiv(start, kBrickRows), inGrid = brick - bricksBefore;
  Corner corner{{}, {}, Exprs(sizes.size()), start};
  Expr left = inGrid, gridBricks = start.like(1);
  std::vector<size_t> numbering = order.numbering();
  for (size_t axis : numbering) {
    int64_t thickness = order.axes[axis].brick;
    Expr count = ceilDiv(sizes[axis], thickness), number = left;
    if (axis != numbering.back()) {
      // A sequence may have no frames.
      Expr divisor = axis == 0 ? max(count, 1) : count;
      left = left / divisor;
      number = number - left * divisor;
    }
    corner.coordinates[axis] = number * thickness;
    corner.token = corner.token + corner.coordinates[axis] * strides[axis];
    gridBricks = gridBricks * count;
  }
  if (order.hasRest) {
    corner.isInGrid = within(inGrid, gridBricks);
    corner.isBefore = within(brick, bricksBefore);
    Expr after = start + sizes[0] * strides[0] + (inGrid - gridBricks) * kBrickRows;
    corner.token =
        select(corner.isInGrid, corner.token, select(corner.isBefore, brick * kBrickRows, after));
  }
  corner.token = corner.token + origin.token;
  corner.coordinates[0] = corner.coordinates[0] + origin.frame;
  return corner;
}

Bricks::Place Bricks::placeOf(const Corner &corner,
                              function_ref<Expr(int first, int count)> bits) const {
  Expr inBrick = bits(0, TokenOrder::kBrickBits);
  Type type = inBrick.type();
  // No real token reaches these limits.
  auto widened = [&](const Expr &x, int64_t limit = TokenOrder::kMostRows) {
    return type.isInteger(32) ? x : emit<arith::MinUIOp>(x, limit).i64();
  };
  ImplicitLocOpBuilder &b = inBrick.builder();
  Place place{Exprs(sizes.size()), inBrick.like(0), Expr(true).materialized(b, b.getI1Type())};
  int first = 0;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    Expr &coordinate = place.coordinates[axis] = widened(corner.coordinates[axis]);
    int64_t thickness = order.axes[axis].brick;
    if (thickness == 1)
      continue;
    auto count = static_cast<int>(llvm::Log2_64(thickness));
    Expr step = bits(std::exchange(first, first + count), count);
    coordinate = coordinate + step;
    place.token = place.token + step * widened(strides[axis], TokenOrder::kMostFrameTokens);
    if (sizes[axis].asConstantInt().value_or(1) % thickness == 0)
      continue;
    Expr end = axis == 0 ? sizes[0] + origin.frame : sizes[axis];
    place.isReal = place.isReal & (coordinate < end.to(type));
    // Masks often take the frame modulo their count. Padding would wrap, and defeat intervals.
    if (axis == 0 && type.isInteger(64))
      coordinate = min(coordinate, widened(end - 1));
  }
  if (order.hasRest)
    place.token = select(corner.isInGrid, place.token, inBrick);
  constexpr int64_t kMostRows = TokenOrder::kMostRows;
  place.token = (origin.isSigned ? clamp(corner.token, -kMostRows, kMostRows).to(type)
                                 : widened(corner.token)) +
                place.token;
  if (order.hasRest)
    place.isReal = (place.isReal | ~corner.isInGrid) &
                   (~corner.isBefore | (place.token < (origin.token + start).to(type)));
  return place;
}

} // namespace attnc
