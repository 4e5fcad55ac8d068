// The backward pass at wide heads on Hopper. Holding two such matrices leaves no room to stream the
// others, so one kernel stores P and dS, and two more multiply them as ordinary matrices.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_STOREDBACKWARD_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_STOREDBACKWARD_H

#include "lowering/schedule/backward/Backward.h"

namespace attnc {

struct StoredWork {
  const Program &program;
  const Plan &byKeys, &byQueries;
  const Deltas &deltas;
  const LearnedSums &learned;
};

/// Appends kernels that run once for each of the variant's rounds.
void addStoredKernels(ModuleOp module, const StoredWork &work, Regions &workspace, Formulas &host,
                      Variant &variant);

} // namespace attnc

#endif
