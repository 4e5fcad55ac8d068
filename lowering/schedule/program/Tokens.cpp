#include "lowering/schedule/program/Tokens.h"

#include "lowering/order/Bricks.h"
#include "lowering/schedule/program/Frames.h"

namespace attnc {
namespace {

constexpr int64_t kBrickRows = TokenOrder::kBrickRows;

/// The runtime has checked that the grid is sound.
Bricks bricksOf(KernelBuilder &b, const Extent &extent) {
  Exprs sizes = {extent.frames};
  for (const TokenOrder::Axis &inner : llvm::drop_begin(b.host.order->axes))
    sizes.push_back(valueOf(b, inner.size));
  return {*b.host.order, extent.before, sizes};
}

Expr bitsOf(const Expr &x, int first, int count) { return (x >> first) & ((1 << count) - 1); }

/// The map's middle dimensions are the axes along which bricks are thick, so TMA fills what lies
/// past the grid's edges with zeros. That leaves one for the sequence, the head and the other axes.
/// It has the smallest stride there is, and its coordinate is the sum of their offsets.
///
/// Packed sequences differ in their frames. Their map has a brick's worth, and the offset slides
/// those along, but never past the sequence's last.
void locateInGrid(KernelBuilder &b, attn::Axis side, const TensorMapOf<Host> &plain,
                  int64_t tileRows, const Box &rows, ArrayRef<Expr> coordinates, OnBox body) {
  constexpr int64_t kUnit = TokenOrder::kOffsetBytes;
  const TokenOrder &order = *b.host.order;
  const Extent &extent = *rows.ordered;
  Host stride = plain.strides[0];
  TensorMapOf<Host> layout{plain.address,
                           {plain.sizes[0], 1, 1, 1, 1},
                           {plain.box[0], 1, 1, 1, 1},
                           {0, 0, 0, kUnit},
                           plain.elementBytes};
  Box box{b.i32(0), b.i32(0), b.i32(0), {}, rows.column, rows.once, b.i32(0)};
  auto addToOffset = [&](const Expr &index, const Host &bytes) {
    box.offset = box.offset + index * b.arg32(bytes / kUnit);
  };
  for (size_t dimension = 1; dimension < 4; ++dimension)
    layout.sizes[4] =
        layout.sizes[4] + (plain.sizes[dimension] - 1) * (plain.strides[dimension - 1] / kUnit);
  if (b.host.hasRaggedOrder)
    addToOffset(extent.start + extent.before, stride);
  else
    layout.address = layout.address + placementAlong(b.host, side, Placement::Before) * stride;
  addToOffset(rows.head, plain.strides[1]);
  addToOffset(rows.batch, plain.strides[2]);

  std::array own = {&box.row, &box.head, &box.batch};
  size_t used = 0;
  for (size_t axis = coordinates.size(); axis-- > 0;) {
    int64_t thickness = order.axes[axis].brick;
    Expr coordinate = coordinates[axis];
    Host size = axis > 0 ? valueOf(b.host, order.axes[axis].size)
                         : placementAlong(b.host, side, Placement::Frames);
    if (thickness == 1) {
      addToOffset(coordinate, stride);
    } else {
      if (axis == 0 && b.host.hasRaggedOrder) {
        Expr slid = min(coordinate, extent.frames - thickness);
        addToOffset(slid, stride);
        coordinate = coordinate - slid;
        size = thickness;
      }
      *own[used] = coordinate;
      layout.strides[used++] = stride;
      layout.sizes[used] = size;
      layout.box[used] = std::min(thickness, tileRows);
      tileRows /= std::min(thickness, tileRows);
    }
    stride = stride * size;
  }
  body(b.tensorMap(layout), box);
}

} // namespace

Token tokenAt(KernelBuilder &b, const Extent &extent, const Expr &row, const Expr &step) {
  Bricks bricks = bricksOf(b, extent);
  Exprs found = map({row, step.isNull() ? b.i32(0) : step}, [&](ArrayRef<Expr> v) {
    Bricks::Place place =
        bricks.placeOf(bricks.cornerOf(v[0] >> TokenOrder::kBrickBits), [&](int first, int count) {
          return bitsOf(v[0], first, count) + bitsOf(v[1], first, count);
        });
    return Exprs{place.token, place.isReal};
  });
  return {found[0], found[1]};
}

Expr unlessPadding(KernelBuilder &b, const Extent &extent, const Expr &row, const Expr &condition) {
  return extent.isOrdered() ? condition & tokenAt(b, extent, row).isReal : condition;
}

Expr isInGrid(KernelBuilder &b, const Extent &extent, const Expr &row) {
  return bricksOf(b, extent).cornerOf(row >> TokenOrder::kBrickBits).isInGrid;
}

std::array<Expr, 2> positionsAround(KernelBuilder &b, const Extent &extent, const Expr &first,
                                    const Expr &last) {
  const TokenOrder &order = *b.host.order;
  Bricks bricks = bricksOf(b, extent);
  Bricks::Corner from = bricks.cornerOf(first >> TokenOrder::kBrickBits),
                 to = bricks.cornerOf(last >> TokenOrder::kBrickBits);
  // Frames rise with the rows, but start again at each step along a thin axis.
  Expr rises = b.boolean(true);
  for (size_t axis = 1; axis < order.axes.size(); ++axis)
    if (order.axes[axis].brick == 1) {
      rises = rises & equal(from.coordinates[axis], to.coordinates[axis]);
      if (order.hasRest)
        rises = rises & from.isInGrid & to.isInGrid;
    }
  Expr endFrame = select(rises, to.coordinates[0] + order.axes[0].brick, extent.frames);
  Expr low = extent.before + select(rises, from.coordinates[0], 0) * bricks.strides[0],
       end = extent.before + endFrame * bricks.strides[0];
  if (order.hasRest) {
    low = select(from.isInGrid, low, from.token);
    end = select(to.isInGrid, end, to.token + kBrickRows);
  }
  return {extent.firstToken + low, extent.firstToken + min(end, extent.tokens()) - 1};
}

void locateTile(KernelBuilder &b, attn::Axis side, const TensorMapOf<Host> &plain, int64_t tileRows,
                const Box &rows, OnBox body,
                function_ref<void(const Expr &token, const Expr &isBefore)> outside) {
  Bricks bricks = bricksOf(b, *rows.ordered);
  Bricks::Corner corner = bricks.cornerOf(rows.row >> TokenOrder::kBrickBits);
  Expr inBrick = rows.row & (kBrickRows - tileRows);
  auto inGrid = [&] {
    Bricks::Place place = bricks.placeOf(corner, [&](int first, int count) {
      return int64_t{1} << (first + count) <= tileRows ? b.i32(0) : bitsOf(inBrick, first, count);
    });
    locateInGrid(b, side, plain, tileRows, rows, place.coordinates, body);
  };
  if (!b.host.order->hasRest)
    return inGrid();
  b.when(corner.isInGrid, {}, inGrid, [&] { outside(corner.token + inBrick, corner.isBefore); });
}

} // namespace attnc
