// The copies of Q, K and V that a call makes in its workspace for 8-bit attention.
#ifndef ATTNC_LOWERING_SCHEDULE_OPERANDS_QUANTISED_H
#define ATTNC_LOWERING_SCHEDULE_OPERANDS_QUANTISED_H

#include "lowering/schedule/program/Matrices.h"
#include "lowering/schedule/work/Plan.h"

namespace attnc {

/// Where they lie. A query is `scale` x its INT8 row, and a key its sequence's mean + `scale` x
/// its row, both rotated. Rows that stay in E4M3 have neither a mean nor a rotation. Without
/// quantising, only a Q in E4M3 is copied, to the dtype.
struct Quantised {
  /// Takes its place in the workspace.
  Quantised(const Program &program, const Plan &plan, Formulas &host, Regions &workspace);

  /// Rows of Q or K, or a record for each, in the order of the caller's indices.
  struct Copy {
    Host address;
    int64_t rowBytes = 0;
    /// Of the sequence, head and row.
    std::array<Host, 3> strides;

    Expr rowAt(KernelBuilder &b, const Sequence &sequence, attn::Axis axis, const Expr &head,
               const Expr &row) const;
  };
  /// An f32 for each key. Their indices have 32 bits, as the loading warps have few registers.
  struct KeyNumbers {
    Host address, rows;
    bool isPacked = false;

    Expr at(KernelBuilder &b, const Sequence &sequence, const Expr &kvHead, const Expr &key) const;
    /// Gives 1 past the end of the sequence. A constant `step` costs no instruction.
    Expr load(KernelBuilder &b, const Sequence &sequence, const Expr &kvHead, const Expr &key,
              const Expr &step = 0) const;
  };
  /// A number for each column of each key head of each sequence.
  struct Columns {
    Host address;
    int64_t width = 0;

    Expr at(KernelBuilder &b, const Expr &sequence, const Expr &kvHead) const;
  };

  const Program &program;
  const Plan &plan;
  /// Of each of K's copies: its sequences, of which a packed K has one, and the rows of each head.
  Host keySequences, keyRows;
  Copy queries, keys;
  /// For each query, its f32 scale, and its dot product with the keys' mean.
  Copy queryTerms;
  /// For each key, an i64 that is 0 if no query sees it. Absent without a mask or a score.
  Copy seen;
  /// For each key, its scale. A block of keys is *uneven* if one of them has a scale of its own, or
  /// values whose size is not 1. No scale in such a block is positive.
  KeyNumbers keyScales;
  /// Of K.
  Columns means;
  /// For E4M3: a value is its channel's unit x its key's size x what is stored.
  Columns units;
  KeyNumbers valueSizes;
  /// For each of the plan's tiles of keys: V transposed, in `tile::permutedColumn` order.
  Host keyTiles, values;

  /// Whether heads may see different keys.
  bool seesByHead() const;
  Expr isSeen(KernelBuilder &b, const Sequence &sequence, const Expr &kvHead, const Expr &key,
              const Expr &isReal) const;
  /// Counts through all heads and sequences.
  Expr tileOf(KernelBuilder &b, const Sequence &sequence, const Expr &kvHead,
              const Expr &firstKey) const;
  Expr valuesAt(KernelBuilder &b, const Expr &tile, const Expr &channel) const {
    return b.arg64(values) + (tile.i64() * program.vHeadDim() + channel.i64()) * plan.inner.block;
  }
  /// For copies of a tile's channels. The tile's number is the box's head.
  Value valueMap(KernelBuilder &b, Value buffer) const;

  /// Makes kernels that are built from now on find the copies as Q and K.
  void replaceInputs(Formulas &host);
  /// Undoes that.
  void restoreInputs(Formulas &host) const;

private:
  SmallVector<std::tuple<Role, Field, int64_t, Host>, 0> replaced;
};

/// Appends the kernels that make the copies.
void addQuantisers(ModuleOp module, const Quantised &quantised, Formulas &host, Regions &workspace,
                   Variant &variant);

inline Role scaleRole(Role matrix) {
  return matrix == Role::Q ? Role::QScale : matrix == Role::K ? Role::KScale : Role::VScale;
}
/// The low byte of an i32, which is an 8-bit float, as f32.
Expr fromFloat8(const Expr &bits, Type format);

/// The caller's scale of a matrix, or a literal 1 unless it has one for each head.
Expr givenScale(KernelBuilder &b, const Program &program, Role matrix, const Expr &sequence,
                const Expr &head, const Expr &isReal);

} // namespace attnc

#endif
