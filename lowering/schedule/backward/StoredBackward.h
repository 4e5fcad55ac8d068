// The backward pass at wide heads on Hopper, where dK and dV do not fit the registers together.
// Rather than computing the scores three times, one kernel stores P and dS, and another multiplies
// them as ordinary matrices.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_STOREDBACKWARD_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_STOREDBACKWARD_H

#include "lowering/schedule/backward/Rounds.h"

namespace attnc {

SharedUse measureStoredTiles(const Program &program, const StoredConfig &config);
/// Stores P and dS.
Kernel buildStoredTiles(ModuleOp module, const StoredWork &work, const StoredConfig &config,
                        Formulas &host);
/// The bytes of one key head's sums of dK and dV.
Host measureUnfinishedSums(const Program &program, const Plan &byKeys);
/// Gives dQ = dS x K, dK = dS' x Q and dV = P' x dO.
Kernel buildStoredGemm(ModuleOp module, const StoredWork &work, Formulas &host);

} // namespace attnc

#endif
