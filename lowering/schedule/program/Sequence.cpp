#include "lowering/schedule/program/Sequence.h"

#include "lowering/schedule/program/Frames.h"

namespace attnc {

static constexpr int64_t kLastPosition = attn::kPositionLimit - 1;

AxisRoles AxisRoles::of(attn::Axis axis) {
  if (axis == attn::Axis::Q)
    return {Role::Q, Role::QStarts, Role::QOffset, Role::QWhole};
  return {Role::K, Role::KvStarts, Role::KvOffset, Role::KvWhole};
}

Expr loadEntry(KernelBuilder &b, Role vector, const Expr &index, const Expr &isReal,
               const Expr &otherwise) {
  HostOperand operand = b.host[vector];
  return b.loadInput(b.arg64(operand.address()) + index.i64() * b.arg64(operand.stride(0)), isReal,
                     otherwise);
}

Expr loadPosition(KernelBuilder &b, Role role, const Expr &sequence) {
  HostOperand operand = b.host[role];
  Expr isOnDevice = unequal(b.arg64(operand.address()), 0);
  return loadEntry(b, role, sequence, isOnDevice & (sequence < b.arg32(b.host[Quantity::Batch])),
                   b.arg32(operand.number()));
}

Host hasPositionsOnDevice(Formulas &host) {
  Host address = 0;
  for (Role role : kPositions)
    address = max(address, host[role].address());
  return 0 < address;
}

Host pagedRoom(Formulas &host) {
  return min(host[Role::PageTable].size(1) * host[Role::K].size(2), kLastPosition);
}

namespace {

/// Entry `index` of cu_seqlens, within the tensor. The entry after the last is the tensor's end.
Expr startOf(KernelBuilder &b, const AxisRoles &names, const Expr &index) {
  Expr total = b.arg32(b.host[names.matrix].size(2));
  return clamp(loadEntry(b, names.starts, index, index <= b.arg32(b.host[Quantity::Batch]), total),
               0, total);
}

/// Sets `isCut` if the caller has more rows than its bound, whether or not that applies.
Extent loadExtent(KernelBuilder &b, attn::Axis axis, const Expr &index, Storage storage,
                  bool takesSpare, Expr &isCut) {
  AxisRoles names = AxisRoles::of(axis);
  Expr isReal = index < b.arg32(b.host[Quantity::Batch]);
  Extent extent{b.i32(0), b.arg32(tokensAlong(b.host, axis))};
  if (axis == attn::Axis::Kv && storage.paged) {
    Expr keys = loadEntry(b, Role::KvLens, index, isReal, b.i32(0));
    isCut = isCut | (keys > extent.length);
    extent.length = clamp(keys, 0, storage.isBounded ? extent.length : b.arg32(pagedRoom(b.host)));
  } else if (storage.packed) {
    extent.start = startOf(b, names, index);
    Expr rows = max(startOf(b, names, index + 1) - extent.start, 0);
    isCut = isCut | (rows > extent.length);
    extent.length =
        select(isReal, storage.isBounded ? min(rows, extent.length) : rows, takesSpare ? rows : 0);
  }
  // A call with positions on the device has no order.
  auto position = [&](Role role) {
    return b.host.order ? b.arg32(b.host[role].number()) : loadPosition(b, role, index);
  };
  extent.offset = clamp(position(names.offset), 0, kLastPosition - extent.length);
  extent.whole =
      select(b.arg32(b.host[names.whole].given()) > 0,
             clamp(position(names.whole), 0, kLastPosition), extent.offset + extent.length);
  return extent;
}

} // namespace

Sequence Sequence::load(KernelBuilder &b, const Expr &index, Storage storage, attn::Axis spare) {
  if (b.host.order && !b.host.hasRaggedOrder)
    return {index, evenExtent(b, attn::Axis::Q), evenExtent(b, attn::Axis::Kv)};
  Expr isCut = b.boolean(false);
  auto along = [&](attn::Axis axis) {
    return loadExtent(b, axis, index, storage, axis == spare, isCut);
  };
  Sequence sequence{index, along(attn::Axis::Q), along(attn::Axis::Kv)};
  Expr atEnd = b.arg32(b.host[Quantity::AlignEnd]) > 0;
  sequence.q.offset = select(atEnd, sequence.kv.whole - sequence.q.length, sequence.q.offset);
  sequence.q.whole = select(atEnd, sequence.kv.whole, sequence.q.whole);
  if (b.host.order)
    putInOrder(b, sequence, storage.paged, isCut);
  return sequence;
}

Expr Sequence::exceedsBounds(KernelBuilder &b) const {
  return (index < b.arg32(b.host[Quantity::Batch])) &
         ((q.tokens() > b.arg32(tokensAlong(b.host, attn::Axis::Q))) |
          (kv.tokens() > b.arg32(tokensAlong(b.host, attn::Axis::Kv))));
}

Host packedRows(Formulas &host, attn::Axis axis) {
  Host tokens = host[AxisRoles::of(axis).matrix].size(2);
  if (!host.order)
    return tokens;
  return tokens * placementAlong(host, axis, Placement::Stretch) / TokenOrder::kBrickRows +
         host[Quantity::Batch] * placementAlong(host, axis, Placement::Slack);
}

Expr firstPackedRow(KernelBuilder &b, attn::Axis axis, const Expr &start, const Expr &index) {
  if (!b.host.order)
    return start;
  return stretched(start, b.arg32(placementAlong(b.host, axis, Placement::Stretch))) +
         index * b.arg32(placementAlong(b.host, axis, Placement::Slack));
}

Host Tiling::slots(Formulas &host) const {
  if (storage.packs(axis))
    return packedRows(host, axis) / block + host[Quantity::Batch] + 1;
  return storage.packed ? ofLongest(host) * host[Quantity::Batch] : ofLongest(host);
}

Expr Tiling::firstSlot(KernelBuilder &b, const Sequence &sequence) const {
  if (storage.packs(axis))
    return firstPackedRow(b, axis, sequence.along(axis).start, sequence.index) / block +
           sequence.index;
  return storage.packed ? sequence.index * b.arg32(ofLongest(b.host)) : sequence.index.like(0);
}

/// Each round tries 32 at once.
Expr findLast(KernelBuilder &b, Expr end, function_ref<Expr(const Expr &)> passes) {
  Expr index = b.i32(0);
  b.whileLoop(
      {&index, &end}, [&] { return end - index > 1; },
      [&] {
        Expr stride = ceilDiv(end - index, tile::kWarpThreads);
        Expr tried = min(index + b.warpLanes() * stride, end - 1);
        index = b.reduce(tile::Combiner::Max, select(passes(tried), tried, index));
        end = min(end, index + stride);
      });
  return index;
}

Tiling::Tile Tiling::locate(KernelBuilder &b, const Expr &sequence, const Expr &slot) const {
  Expr index = sequence;
  if (storage.packs(axis))
    index = findLast(b, b.arg32(b.host[Quantity::Batch]) + 1, [&](const Expr &tried) {
      return firstPackedRow(b, axis, startOf(b, AxisRoles::of(axis), tried), tried) / block +
                 tried <=
             slot;
    });
  else if (storage.packed)
    index = slot / b.arg32(ofLongest(b.host));
  Sequence found = Sequence::load(b, index, storage, axis);
  Expr length = found.along(axis).length, number = slot - firstSlot(b, found);
  Expr firstRow = select(within(number, ceilDiv(length, block)), number * block, length);
  return {found, firstRow, min(length - firstRow, block)};
}

} // namespace attnc
