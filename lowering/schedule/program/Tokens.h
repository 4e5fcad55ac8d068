// The caller's tokens behind the rows of a kernel that has an order of its own.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_TOKENS_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_TOKENS_H

#include "lowering/schedule/builder/Ring.h"

namespace attnc {

struct Token {
  /// The caller's row, which is arbitrary unless it is real.
  Expr index, isReal;
};
/// For a kernel with an order. Where a `step` shares no bit with the row, and stays in its brick,
/// it is cheaper to give the two apart than their sum. Either may be a tile.
Token tokenAt(KernelBuilder &b, attn::Axis axis, const Expr &row, const Expr &step = {});

/// `condition`, but false where an order's row is padding.
Expr unlessPadding(KernelBuilder &b, attn::Axis axis, const Expr &row, const Expr &condition);

/// Gives `body` the tensor map and the box that hold a tile of an order's rows, with zeros for its
/// padding. `plain` is the matrix's map in the caller's order.
void locateTile(KernelBuilder &b, attn::Axis axis, const TensorMapOf<Host> &plain, int64_t tileRows,
                const Box &rows, function_ref<void(Value map, const Box &)> body);

} // namespace attnc

#endif
