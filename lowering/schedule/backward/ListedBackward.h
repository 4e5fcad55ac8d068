// The backward pass where each query lists its own blocks of keys. A block of threads holds a tile
// of K and V, and gathers the rows of Q and dO that chose it, so that it computes no other pairs.
// All three gradients are added to fp32 sums.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_LISTEDBACKWARD_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_LISTEDBACKWARD_H

#include "lowering/schedule/backward/LearnedSums.h"
#include "lowering/schedule/work/TileLists.h"

namespace attnc {

/// Its tiles, if it serves the program.
std::optional<Tiles> planListedBackward(const Program &program, const Tiles &wanted);

/// Gives the bytes of workspace.
Host addListedBackwardKernels(ModuleOp module, const Program &program, const Tiles &tiles,
                              Formulas &host, Variant &variant);

} // namespace attnc

#endif
