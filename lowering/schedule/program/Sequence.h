// What a kernel knows of one sequence of the batch.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_SEQUENCE_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_SEQUENCE_H

#include "lowering/schedule/builder/KernelBuilder.h"

namespace attnc {

inline attn::Axis across(attn::Axis axis) {
  return axis == attn::Axis::Q ? attn::Axis::Kv : attn::Axis::Q;
}
/// The longest sequence's rows, at most.
inline Quantity lengthAlong(attn::Axis axis) {
  return axis == attn::Axis::Q ? Quantity::QLen : Quantity::KvLen;
}

inline Host placementAlong(Formulas &host, attn::Axis axis, Placement which) {
  return host[quantityOf(which, axis == attn::Axis::Kv)];
}
/// Its tokens, which in an order may be fewer.
inline Host tokensAlong(Formulas &host, attn::Axis axis) {
  return host.order ? placementAlong(host, axis, Placement::Tokens) : host[lengthAlong(axis)];
}

/// A sequence's queries or keys.
struct Extent {
  /// Its first row in a packed tensor, else 0, and its rows in this call.
  Expr start, length;
  /// The position that functions see for its first row, and the length that they see.
  Expr offset, whole;

  /// Null but in an order of tokens, where `length` counts the order's rows, and functions take
  /// those, from an `offset` of 0. These are as in TokenLayout.
  Expr firstToken, before, frames, firstFrame, unpadded;

  bool isOrdered() const { return !frames.isNull(); }
  /// The caller's rows.
  const Expr &tokens() const { return isOrdered() ? unpadded : length; }
};

/// Where a batch's rows are. With both, the queries are packed and the keys paged.
struct Storage {
  bool packed, paged;
  /// Whether lengths stop at the caller's max_q_len and max_kv_len, by which plans are sized.
  bool isBounded = true;

  Storage unbounded() const { return {packed, paged, false}; }
  bool packs(attn::Axis axis) const { return packed && (axis == attn::Axis::Q || !paged); }
};

struct Sequence {
  Expr index;
  Extent q, kv;

  /// Reads and clamps what the caller keeps in device memory. In a packed batch the index may be
  /// the batch size: that sequence has the rows along `spare` after the last real one, and no
  /// others.
  static Sequence load(KernelBuilder &b, const Expr &index, Storage storage,
                       attn::Axis spare = attn::Axis::Q);

  const Extent &along(attn::Axis axis) const { return axis == attn::Axis::Q ? q : kv; }
  /// For one that was loaded without the bounds: whether it is longer than they say.
  Expr exceedsBounds(KernelBuilder &b) const;
};

/// The call's operands that describe one axis.
struct AxisRoles {
  Role matrix, starts, offset, whole;

  static AxisRoles of(attn::Axis axis);
};

/// An entry of one of the caller's i32 vectors, as it stands.
Expr loadEntry(KernelBuilder &b, Role vector, const Expr &index, const Expr &isReal,
               const Expr &otherwise);
/// An offset or a whole length, from the host or the device, as the caller gave it.
Expr loadPosition(KernelBuilder &b, Role role, const Expr &sequence);
constexpr std::array kPositions = {Role::QOffset, Role::KvOffset, Role::QWhole, Role::KvWhole};
/// 1 if the call has any of those in device memory, else 0.
Host hasPositionsOnDevice(Formulas &host);
/// The keys that a row of the page table has room for.
Host pagedRoom(Formulas &host);

/// The rows of all sequences of a packed batch, and the first of one. An order of tokens leaves
/// gaps.
Host packedRows(Formulas &host, attn::Axis axis);
Expr firstPackedRow(KernelBuilder &b, attn::Axis axis, const Expr &start, const Expr &index);

/// Numbers the tiles along one axis, for every sequence that has its own.
///
/// In a packed batch, sequence b starts at slot (its first row) / block + b. That wastes at most
/// one slot for each sequence, and needs no prefix sum. Its paged keys have as many slots for each
/// as for the longest.
struct Tiling {
  attn::Axis axis;
  int64_t block;
  Storage storage;

  /// Of one sequence, or of the whole packed batch.
  Host slots(Formulas &host) const;
  Expr firstSlot(KernelBuilder &b, const Sequence &sequence) const;

  struct Tile {
    Sequence sequence;
    /// Counted from the sequence's first row. A spare slot has no rows.
    Expr firstRow, rows;
  };
  /// A packed batch ignores `sequence`, and finds it from the slot.
  Tile locate(KernelBuilder &b, const Expr &sequence, const Expr &slot) const;
  /// The tiles of the longest sequence, at most.
  Host ofLongest(Formulas &host) const { return ceilDiv(host[lengthAlong(axis)], block); }
};

/// The last index below `end` that passes a test which passes from 0 up to some point.
Expr findLast(KernelBuilder &b, Expr end, function_ref<Expr(const Expr &indices)> passes);

} // namespace attnc

#endif
