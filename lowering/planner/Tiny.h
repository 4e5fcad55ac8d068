// The warps and tiles of the kernels for tiny sequences.
#ifndef ATTNC_LOWERING_PLANNER_TINY_H
#define ATTNC_LOWERING_PLANNER_TINY_H

#include "lowering/schedule/tiny/Tiny.h"

namespace attnc {

/// For sequences of at most `length` tokens, a multiple of 16. Throws an Error with
/// ATTNC_UNSUPPORTED where the general kernels are to take the pass.
TinyConfig planTiny(const Program &program, Direction direction, int64_t length);

} // namespace attnc

#endif
