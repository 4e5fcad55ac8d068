#include "lowering/schedule/program/Sequence.h"

namespace attnc {
namespace {

constexpr int64_t kLastPosition = attn::kPositionLimit - 1;

struct AxisNames {
  Role matrix, starts, offset, whole;
};

AxisNames namesOf(attn::Axis axis) {
  if (axis == attn::Axis::Q)
    return {Role::Q, Role::QStarts, Role::QOffset, Role::QWhole};
  return {Role::K, Role::KvStarts, Role::KvOffset, Role::KvWhole};
}

/// Entry `index` of cu_seqlens, within the tensor. The entry after the last is the tensor's end.
Expr startOf(KernelBuilder &b, const AxisNames &names, const Expr &index) {
  HostOperand starts = b.host[names.starts];
  Expr total = b.arg32(b.host[names.matrix].size(2));
  Expr address = b.arg64(starts.address()) + index.i64() * b.arg64(starts.stride(0));
  return clamp(b.loadInput(address, index <= b.arg32(b.host[Quantity::Batch]), total), 0, total);
}

Extent loadExtent(KernelBuilder &b, attn::Axis axis, const Expr &index, Storage storage,
                  bool takesSpare) {
  AxisNames names = namesOf(axis);
  Expr isReal = index < b.arg32(b.host[Quantity::Batch]);
  Extent extent{b.i32(0), b.arg32(b.host[lengthAlong(axis)])};
  if (axis == attn::Axis::Kv && storage.paged) {
    HostOperand lengths = b.host[Role::KvLens];
    Expr address = b.arg64(lengths.address()) + index.i64() * b.arg64(lengths.stride(0));
    extent.length = clamp(b.loadInput(address, isReal, b.i32(0)), 0, extent.length);
  } else if (storage.packed) {
    extent.start = startOf(b, names, index);
    Expr rows = max(startOf(b, names, index + 1) - extent.start, 0);
    extent.length = select(isReal, min(rows, extent.length), takesSpare ? rows : 0);
  }
  auto position = [&](Role role) {
    HostOperand operand = b.host[role];
    Expr base = b.arg64(operand.address());
    return b.loadInput(base + index.i64() * b.arg64(operand.stride(0)), unequal(base, 0) & isReal,
                       b.arg32(operand.number()));
  };
  extent.offset = clamp(position(names.offset), 0, kLastPosition - extent.length);
  extent.whole =
      select(b.arg32(b.host[names.whole].given()) > 0,
             clamp(position(names.whole), 0, kLastPosition), extent.offset + extent.length);
  return extent;
}

} // namespace

Sequence Sequence::load(KernelBuilder &b, const Expr &index, Storage storage, attn::Axis spare) {
  auto along = [&](attn::Axis axis) { return loadExtent(b, axis, index, storage, axis == spare); };
  Sequence sequence{index, along(attn::Axis::Q), along(attn::Axis::Kv)};
  Expr atEnd = b.arg32(b.host[Quantity::AlignEnd]) > 0;
  sequence.q.offset = select(atEnd, sequence.kv.whole - sequence.q.length, sequence.q.offset);
  sequence.q.whole = select(atEnd, sequence.kv.whole, sequence.q.whole);
  return sequence;
}

Host Tiling::slots(Formulas &host) const {
  if (storage.packs(axis))
    return host[namesOf(axis).matrix].size(2) / block + host[Quantity::Batch] + 1;
  return storage.packed ? ofLongest(host) * host[Quantity::Batch] : ofLongest(host);
}

Expr Tiling::firstSlot(KernelBuilder &b, const Sequence &sequence) const {
  if (storage.packs(axis))
    return sequence.along(axis).start / block + sequence.index;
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
      return startOf(b, namesOf(axis), tried) / block + tried <= slot;
    });
  else if (storage.packed)
    index = slot / b.arg32(ofLongest(b.host));
  Sequence found = Sequence::load(b, index, storage, axis);
  Expr length = found.along(axis).length, number = slot - firstSlot(b, found);
  Expr firstRow = select(within(number, ceilDiv(length, block)), number * block, length);
  return {found, firstRow, min(length - firstRow, block)};
}

} // namespace attnc
