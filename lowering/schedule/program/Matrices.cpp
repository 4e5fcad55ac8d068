#include "lowering/schedule/program/Matrices.h"

namespace attnc {

attn::Axis axisOf(Role matrix) {
  return llvm::is_contained({Role::K, Role::V, Role::DK, Role::DV, Role::KScale, Role::VScale},
                            matrix)
             ? attn::Axis::Kv
             : attn::Axis::Q;
}

int64_t columnsOf(const Program &program, Role matrix) {
  if (program.isQuantised() && (matrix == Role::Q || matrix == Role::K))
    return depthOf(program);
  return llvm::is_contained({Role::Q, Role::K, Role::DQ, Role::DK}, matrix) ? program.headDim()
                                                                            : program.vHeadDim();
}

StringRef titleOf(Role matrix) {
  if (matrix >= Role::DQ)
    return matrix == Role::DQ ? "dQ" : matrix == Role::DK ? "dK" : "dV";
  return matrix == Role::Q ? "Q" : matrix == Role::K ? "K" : matrix == Role::V ? "V" : "dO";
}

Expr bytesAlong(KernelBuilder &b, const HostOperand &tensor, int64_t dimension, const Expr &index) {
  return emit<arith::MulIOp>(index.i64() & UINT32_MAX, b.arg64(tensor.stride(dimension)));
}

Expr tokenAddress(KernelBuilder &b, Role matrix, const Sequence &sequence, const Expr &head,
                  const Token &token) {
  HostOperand tensor = b.host[matrix];
  return select(token.isReal,
                b.arg64(tensor.address()) + bytesAlong(b, tensor, 0, sequence.index) +
                    bytesAlong(b, tensor, 1, head) +
                    bytesAlong(b, tensor, 2, sequence.along(axisOf(matrix)).start + token.index),
                0);
}

Expr rowAddress(KernelBuilder &b, Role matrix, const Sequence &sequence, const Expr &head,
                const Expr &row) {
  HostOperand tensor = b.host[matrix];
  const Extent &extent = sequence.along(axisOf(matrix));
  if (extent.isOrdered())
    return tokenAddress(b, matrix, sequence, head, tokenAt(b, extent, row));
  return b.arg64(tensor.address()) + bytesAlong(b, tensor, 0, sequence.index) +
         bytesAlong(b, tensor, 1, head) + bytesAlong(b, tensor, 2, extent.start + row);
}

void Slices::store(KernelBuilder &b, Type element, const Expr &slice, const Expr &sums,
                   const Expr &addresses, const Expr &valid, Value staging) const {
  Expr rounded = sums.to(element);
  Expr first = count == 1
                   ? addresses
                   : addresses + (slice * (width * element.getIntOrFloatBitWidth() / 8)).i64();
  Expr isStored = b.host.order ? valid & unequal(addresses, 0) : valid;
  auto storeColumns = [&](int64_t stored) {
    tile::StoreRowsOp::create(b, rounded, first, isStored, staging, stored);
  };
  int64_t last = columns - (count - 1) * width;
  if (count == 1 || last == width)
    storeColumns(last);
  else
    b.when(slice < count - 1, {}, [&] { storeColumns(width); }, [&] { storeColumns(last); });
}

Value allocateTiles(KernelBuilder &b, const Program &program, Role matrix, int64_t stages,
                    int64_t rows, int64_t columns) {
  if (matrix == Role::V && program.isFp8())
    std::swap(rows, columns);
  return b.allocate(titleOf(matrix),
                    b.getType<tile::BufferType>(stages, rows, columns, program.elementOf(matrix)));
}

Host isAlignedForTma(Formulas &host, Role matrix, Value buffer) {
  auto type = cast<tile::BufferType>(buffer.getType());
  if (type.getElementBytes() > 1 || type.getElement().isInteger())
    return 1;
  HostOperand tensor = host[matrix];
  Host left = 0;
  for (const Host &bytes : {tensor.address(), tensor.stride(0), tensor.stride(1), tensor.stride(2)})
    left = left + (bytes - bytes / 16 * 16);
  return left < 1;
}

TensorMapOf<Host> describeMatrix(Formulas &host, Role matrix, Value buffer) {
  auto type = cast<tile::BufferType>(buffer.getType());
  HostOperand tensor = host[matrix], q = host[Role::Q];
  // An empty tensor is never read, but its map must be valid.
  Host hasRows = (0 < min(tensor.size(0), tensor.size(2))) * isAlignedForTma(host, matrix, buffer);
  Host anyAddress = select(0 < q.size(2), q.address(), host[Quantity::WorkspaceAddress]);
  return {select(hasRows, tensor.address(), anyAddress),
          {tensor.size(3), max(tensor.size(2), 1), tensor.size(1), max(tensor.size(0), 1)},
          {type.getPanelColumns(), type.getRows(), 1, 1, 1},
          {hasRows * tensor.stride(2), hasRows * tensor.stride(1), hasRows * tensor.stride(0)},
          static_cast<int32_t>(type.getElementBytes())};
}

// TMA zeroes only what lies past the end of a dimension. A packed sequence is therefore given the
// last rows of a window of 2^30, and the fourth dimension slides that window to where the sequence
// ends. The window's length must be taken off again, but not from the map's address: the GPU faults
// if that is unmapped. So 2^30 steps along a fifth dimension add 2^64 less that length.
constexpr int64_t kWindow = attn::kPositionLimit, kWrappingStride = int64_t{1} << 34;

static TensorMapOf<Host> windowed(TensorMapOf<Host> layout) {
  Host rowBytes = layout.strides[0];
  layout.sizes[3] = layout.sizes[1] + 1;
  layout.strides[2] = rowBytes;
  layout.sizes[1] = kWindow;
  layout.sizes[4] = kWindow + 1;
  layout.strides[3] = roundUp(rowBytes, kWrappingStride) - rowBytes;
  return layout;
}

/// The first of `length` rows from `start` on, in that window.
static Box inWindow(KernelBuilder &b, const Expr &start, const Expr &length, const Expr &head) {
  return {kWindow - length, head, start + length, b.getI32IntegerAttr(kWindow)};
}

MatrixMap::MatrixMap(KernelBuilder &b, const Program &program, Role matrix, Value buffer)
    : b(b), matrix(matrix), isPacked(program.isPacked()), buffer(buffer) {
  if (b.host.order)
    return;
  TensorMapOf<Host> layout = describeMatrix(b.host, matrix, buffer);
  // The quantised copy of a paged cache has equal room for each sequence.
  if (program.isPaged() && matrix == Role::K) {
    isPacked = false;
    layout.sizes[1] = max(b.host[Quantity::KvLen], 1);
    layout.sizes[3] = max(b.host[Quantity::Batch], 1);
  }
  map = b.tensorMap(isPacked ? windowed(layout) : layout);
}

Box MatrixMap::originOf(const Sequence &sequence, const Expr &head) const {
  const Extent &rows = sequence.along(axisOf(matrix));
  if (!map)
    return {.row = b.i32(0),
            .head = head,
            .batch = isPacked ? b.i32(0) : sequence.index,
            .ordered = &rows};
  return isPacked ? inWindow(b, rows.start, rows.length, head)
                  : Box{b.i32(0), head, sequence.index};
}

void MatrixMap::locate(const Box &box, OnBox body) const {
  if (map)
    return body(map, box);
  TensorMapOf<Host> plain = describeMatrix(b.host, matrix, buffer);
  auto outsideGrid = [&](const Expr &token, const Expr &isBefore) {
    const Extent &rows = *box.ordered;
    Box at = isPacked
                 ? inWindow(b, rows.start, select(isBefore, rows.before, rows.tokens()), box.head)
                 : Box{b.i32(0), box.head, box.batch};
    at.once = box.once;
    at = at.below(token).from(box.column);
    auto toEnd = [&] { body(b.tensorMap(isPacked ? windowed(plain) : plain), at); };
    if (isPacked || b.host.order->start.factor == 0)
      return toEnd();
    TensorMapOf<Host> before = plain;
    before.sizes[1] = max(placementAlong(b.host, axisOf(matrix), Placement::Before), 1);
    b.when(isBefore, {}, [&] { body(b.tensorMap(before), at); }, toEnd);
  };
  locateTile(b, axisOf(matrix), plain, cast<tile::BufferType>(buffer.getType()).getRows(), box,
             body, outsideGrid);
}

void MatrixMap::copy(const Ring &ring, const Expr &use, const Box &box,
                     const Expr &producer) const {
  locate(box, [&](Value own, const Box &at) { ring.copy(use, own, at, buffer, producer); });
}

void MatrixMap::prefetch(const Box &box) const {
  locate(box, [&](Value own, const Box &at) { at.prefetch(own, buffer); });
}

} // namespace attnc
