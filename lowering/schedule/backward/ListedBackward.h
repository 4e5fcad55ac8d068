// The backward pass where each query lists its own keys, in time and memory that follow the lists.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_LISTEDBACKWARD_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_LISTEDBACKWARD_H

#include "lowering/schedule/backward/Backward.h"
#include "lowering/schedule/work/TileLists.h"

namespace attnc {

/// The tiles of ListedPass.h, if it serves the program.
std::optional<Tiles> planListedBackward(const Program &program, const Tiles &wanted);

// These give the bytes of workspace.
Host addListedBackwardKernels(ModuleOp module, const Program &program, const Tiles &tiles,
                              Formulas &host, Variant &variant);
/// For all other programs with such lists. A call takes GatheredPass.h, unless its lists name so
/// many of the keys that the `dense` passes are faster.
Host addBackwardByEitherRoute(ModuleOp module, const Program &program, const BackwardConfig &dense,
                              Formulas &host, Variant &variant);

} // namespace attnc

#endif
