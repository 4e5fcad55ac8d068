// The part of a call that asks for sums of weights over blocks, or for the largest of those.
#ifndef ATTNC_RUNTIME_POOLING_H
#define ATTNC_RUNTIME_POOLING_H

#include "runtime/Call.h"

namespace attnc {

/// After the matrices and lengths have been read. Each result gets the dimensions [batch, heads,
/// query blocks, any], and a number that is 1 if its rows are those of a packed batch.
void readPooling(Call &call, const attnc_call &raw, bool isPacked);

} // namespace attnc

#endif
