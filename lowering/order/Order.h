// Orders of tokens: finding one for a program, and rewriting the program for it.
#ifndef ATTNC_LOWERING_ORDER_ORDER_H
#define ATTNC_LOWERING_ORDER_ORDER_H

#include "dialect/Dialects.h"
#include "runtime/TokenOrder.h"

namespace attnc {

/// For a simplified program. It is empty unless the program names a grid, or samples of its mask
/// promise fewer tiles.
TokenOrder chooseOrder(ModuleOp program);

/// Makes the functions of a simplified program take the order's rows for `q` and `kv`. Its mask
/// then hides the padding, and padding has no faults.
void reorder(ModuleOp program, const TokenOrder &order);

/// Whether the lengths of its sequences are on the device.
inline bool isRagged(ModuleOp program) {
  auto problem = findOp<attn::ProblemOp>(program);
  return problem.getPacked() || problem.getPaged();
}

inline bool isOrdered(ModuleOp program) { return program->hasAttr(attn::kOrderedAttr); }

} // namespace attnc

#endif
