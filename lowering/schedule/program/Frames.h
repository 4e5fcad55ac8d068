// How many frames of an order's grid a sequence has, and where they lie.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_FRAMES_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_FRAMES_H

#include "lowering/schedule/program/Sequence.h"

namespace attnc {

Host valueOf(Formulas &host, const TokenOrder::Count &count);
/// A constant stays one, so that dividing by it is cheap.
Expr valueOf(KernelBuilder &b, const TokenOrder::Count &count);

/// tokens x stretch / 128, without overflow.
Expr stretched(const Expr &tokens, const Expr &stretch);

/// Where all sequences are alike. All of it comes from the host, and so takes no register.
Extent evenExtent(KernelBuilder &b, attn::Axis axis);

/// For a ragged call: gives the sequence its grids, by the rule of runtime/Arrangement.cpp. If it
/// is short, or a bound has cut it, it has no frames, and its rows are its tokens.
void putInOrder(KernelBuilder &b, Sequence &sequence, bool isPaged, const Expr &isCut);
/// Works out the rest of such an extent from its length, `firstToken`, `before` and `frames`.
void completeOrder(KernelBuilder &b, Extent &extent);

} // namespace attnc

#endif
