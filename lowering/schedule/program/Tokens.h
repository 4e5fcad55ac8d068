// The caller's tokens behind the rows of a kernel that has an order of its own.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_TOKENS_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_TOKENS_H

#include "lowering/schedule/builder/Ring.h"
#include "lowering/schedule/program/Sequence.h"

namespace attnc {

struct Token {
  /// The caller's row within the sequence, which is arbitrary unless it is real.
  Expr index, isReal;
};
/// For an extent with an order. Where a `step` shares no bit with the row, and stays in its brick,
/// it is cheaper to give the two apart than their sum. Either may be a tile.
Token tokenAt(KernelBuilder &b, const Extent &extent, const Expr &row, const Expr &step = {});

/// `condition`, but false where an order's row is padding.
Expr unlessPadding(KernelBuilder &b, const Extent &extent, const Expr &row, const Expr &condition);

/// For a ragged order.
Expr isInGrid(KernelBuilder &b, const Extent &extent, const Expr &row);

/// Two positions between which lie all tokens of the rows from `first` to `last`.
std::array<Expr, 2> positionsAround(KernelBuilder &b, const Extent &extent, const Expr &first,
                                    const Expr &last);

using OnBox = function_ref<void(Value map, const Box &)>;
/// Gives `body` the tensor map and the box that hold a tile of an order's rows, with zeros for its
/// padding. `plain` is the matrix's map in the caller's order. A tile outside the grid goes to
/// `outside` instead, with its first token, and whether it comes before the grid.
void locateTile(KernelBuilder &b, attn::Axis side, const TensorMapOf<Host> &plain, int64_t tileRows,
                const Box &rows, OnBox body,
                function_ref<void(const Expr &token, const Expr &isBefore)> outside);

} // namespace attnc

#endif
