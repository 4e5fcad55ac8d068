// The forward pass's slow path.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_SLOWFORWARD_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_SLOWFORWARD_H

#include "lowering/schedule/guards/Faults.h"
#include "lowering/schedule/work/Plan.h"

namespace attnc {

/// The kernel of Repair.h, for the output and LSE.
Kernel buildForwardRepair(ModuleOp module, const Program &program, const Plan &plan,
                          const Faults &faults, Formulas &host);

} // namespace attnc

#endif
