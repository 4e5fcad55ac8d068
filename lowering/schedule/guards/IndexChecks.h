// The kernels that look for indices outside their tensors, where the host cannot rule those out.
//
// They follow attention, which reads such an element as 0, and overwrite the rows that it reached.
// Faults are found as a mask's pairs are: on intervals, and pair by pair only in undecided tiles.
#ifndef ATTNC_LOWERING_SCHEDULE_GUARDS_INDEXCHECKS_H
#define ATTNC_LOWERING_SCHEDULE_GUARDS_INDEXCHECKS_H

#include "lowering/schedule/guards/Faults.h"
#include "lowering/schedule/work/Plan.h"

namespace attnc {

/// For `faults` that have an audit. `blockTable` is that of the call's plan.
void addIndexChecks(ModuleOp module, const Faults &faults, const BlockTable &blockTable,
                    Formulas &host, Regions &workspace, std::vector<Kernel> &kernels);

} // namespace attnc

#endif
