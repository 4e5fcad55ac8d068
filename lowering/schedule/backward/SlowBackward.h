// The backward pass's slow path.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_SLOWBACKWARD_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_SLOWBACKWARD_H

#include "lowering/schedule/backward/LearnedSums.h"
#include "lowering/schedule/guards/Repair.h"

namespace attnc {

struct SlowBackward {
  const Program &program;
  const Faults &faults;
  const Deltas &deltas;
  const LearnedSums &learned;
  const BlockTable &blockTable;
  /// Each divides those of every kernel that gives dQ, or dK and dV.
  int64_t tileQueries, tileKeys;
  /// Of dQ, where heads share a tile.
  std::optional<Host> headsPerTile;
};

/// dQ, and dK with dV. `work` must outlive them.
std::array<RepairedResults, 2> backwardResults(const SlowBackward &work);
/// For a sequence that is longer than its bounds, whose terms the sums have no room for.
void spoilLearned(const SlowBackward &work, KernelBuilder &b, const Sequence &sequence);

/// The kernel of Repair.h, for dQ, dK and dV. It comes before learned gradients are stored.
Kernel buildBackwardRepair(ModuleOp module, const SlowBackward &work, Formulas &host);

} // namespace attnc

#endif
