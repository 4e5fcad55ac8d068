// The kernels of the backward pass, in order, and the memory that they share.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_H

#include "lowering/schedule/HopperBackward.h"

namespace attnc {

/// Passes that hold keys come first, and have the same tiles. Gives the bytes of workspace.
Host addBackwardKernels(ModuleOp module, const Program &program, ArrayRef<BackwardPass> passes,
                        Formulas &host, Variant &variant);

} // namespace attnc

#endif
