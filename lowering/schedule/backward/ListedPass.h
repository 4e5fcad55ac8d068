// A pass over keys, for lists of whole blocks. A block of threads holds a tile of K and
// V, and gathers the rows of Q and dO that chose it, so that it computes no other pairs.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_LISTEDPASS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_LISTEDPASS_H

#include "lowering/schedule/backward/LearnedSums.h"
#include "lowering/schedule/backward/ScatteredSums.h"
#include "lowering/schedule/work/TileLists.h"

namespace attnc {

struct ListedWork {
  const Program &program;
  const Tiles &tiles;
  const TileLists &lists;
  const Deltas &deltas;
  const LearnedSums &learned;
  const ScatteredSums &dq;
  const GradientSums &dk, &dv;
};

/// Otherwise it runs on mma.sync.
bool listedPassTakesWgmma(const Program &program, const Tiles &tiles);
int64_t sharedBytesOfListedPass(const Program &program, const Tiles &tiles);
Kernel buildListedPass(ModuleOp module, const ListedWork &work, Formulas &host);

} // namespace attnc

#endif
