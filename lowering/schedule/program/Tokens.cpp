#include "lowering/schedule/program/Tokens.h"

#include "lowering/order/Bricks.h"
#include "lowering/schedule/program/Frames.h"

namespace attnc {
namespace {

/// One side's grid, as the host knows it. The runtime has checked that it is sound.
struct Grid {
  Grid(Formulas &host, attn::Axis axis) : order(*host.order) {
    start = valueOf(host, order.start);
    for (const TokenOrder::Axis &along : order.axes)
      sizes.push_back(valueOf(host, along.size));
    strides.assign(sizes.size(), 1);
    for (size_t index = sizes.size() - 1; index > 0; --index)
      strides[index - 1] = strides[index] * sizes[index];
    sizes[0] = framesAlong(host, axis);
  }

  const TokenOrder &order;
  Host start;
  SmallVector<Host> sizes, strides;

  /// Constants stay constants, so that dividing by them is cheap.
  Bricks in(KernelBuilder &b) const {
    auto valueOf = [&](const TokenOrder::Count &count, const Host &known) {
      return count.scalars.empty() ? b.i32(count.factor) : b.arg32(known);
    };
    Exprs values = {b.arg32(sizes[0])};
    for (size_t axis = 1; axis < sizes.size(); ++axis)
      values.push_back(valueOf(order.axes[axis].size, sizes[axis]));
    return {order, valueOf(order.start, start), values};
  }
};

Expr bitsOf(const Expr &x, int first, int count) { return (x >> first) & ((1 << count) - 1); }

/// The map's middle dimensions are the axes along which bricks are thick, so TMA fills what lies
/// past the grid's edges with zeros. That leaves one for the sequence, the head and the other axes.
/// It has the smallest stride there is, and its coordinate is the sum of their offsets.
void locateInGrid(KernelBuilder &b, const Grid &grid, const TensorMapOf<Host> &plain,
                  int64_t tileRows, const Box &rows, ArrayRef<Expr> coordinates,
                  function_ref<void(Value map, const Box &)> body) {
  constexpr int64_t kUnit = TokenOrder::kOffsetBytes;
  const Host &rowBytes = plain.strides[0];
  TensorMapOf<Host> layout{plain.address + grid.start * rowBytes,
                           {plain.sizes[0], 1, 1, 1, 1},
                           {plain.box[0], 1, 1, 1, 1},
                           {0, 0, 0, kUnit},
                           plain.elementBytes};
  Box box{b.i32(0), b.i32(0), b.i32(0), {}, rows.column, rows.once, b.i32(0)};
  auto addToOffset = [&](const Expr &index, const Host &size, const Host &stride) {
    box.offset = box.offset + index * b.arg32(stride / kUnit);
    layout.sizes[4] = layout.sizes[4] + (size - 1) * (stride / kUnit);
  };
  addToOffset(rows.head, plain.sizes[2], plain.strides[1]);
  addToOffset(rows.batch, plain.sizes[3], plain.strides[2]);

  std::array own = {&box.row, &box.head, &box.batch};
  size_t used = 0;
  for (size_t axis = coordinates.size(); axis-- > 0;) {
    int64_t thickness = grid.order.axes[axis].brick;
    Host stride = grid.strides[axis] * rowBytes;
    if (thickness == 1) {
      addToOffset(coordinates[axis], grid.sizes[axis], stride);
      continue;
    }
    *own[used] = coordinates[axis];
    layout.strides[used++] = stride;
    layout.sizes[used] = grid.sizes[axis];
    layout.box[used] = std::min(thickness, tileRows);
    tileRows /= std::min(thickness, tileRows);
  }
  body(b.tensorMap(layout), box);
}

} // namespace

Token tokenAt(KernelBuilder &b, attn::Axis axis, const Expr &row, const Expr &step) {
  Bricks bricks = Grid(b.host, axis).in(b);
  Exprs found = map({row, step.isNull() ? b.i32(0) : step}, [&](ArrayRef<Expr> v) {
    Bricks::Place place =
        bricks.placeOf(bricks.cornerOf(v[0] >> TokenOrder::kBrickBits), [&](int first, int count) {
          return bitsOf(v[0], first, count) + bitsOf(v[1], first, count);
        });
    return Exprs{place.token, place.isReal};
  });
  return {found[0], found[1]};
}

Expr unlessPadding(KernelBuilder &b, attn::Axis axis, const Expr &row, const Expr &condition) {
  return b.host.order ? condition & tokenAt(b, axis, row).isReal : condition;
}

void locateTile(KernelBuilder &b, attn::Axis axis, const TensorMapOf<Host> &plain, int64_t tileRows,
                const Box &rows, function_ref<void(Value map, const Box &)> body) {
  Grid grid(b.host, axis);
  Bricks bricks = grid.in(b);
  Bricks::Corner corner = bricks.cornerOf(rows.row >> TokenOrder::kBrickBits);
  Expr inBrick = rows.row & (TokenOrder::kBrickRows - tileRows);
  auto inGrid = [&] {
    Bricks::Place place = bricks.placeOf(corner, [&](int first, int count) {
      return int64_t{1} << (first + count) <= tileRows ? b.i32(0) : bitsOf(inBrick, first, count);
    });
    locateInGrid(b, grid, plain, tileRows, rows, place.coordinates, body);
  };
  if (!grid.order.hasRest)
    return inGrid();

  b.when(corner.isInGrid, {}, inGrid, [&] {
    Box box = rows;
    box.row = corner.token + inBrick;
    auto after = [&] { body(b.tensorMap(plain), box); };
    if (grid.order.start.factor == 0)
      return after();
    TensorMapOf<Host> before = plain;
    before.sizes[1] = max(grid.start, 1);
    b.when(corner.isBefore, {}, [&] { body(b.tensorMap(before), box); }, after);
  });
}

} // namespace attnc
