// One kernel of the backward pass on TMA and wgmma: persistent, with specialised warps.
#ifndef ATTNC_LOWERING_SCHEDULE_HOPPERBACKWARD_H
#define ATTNC_LOWERING_SCHEDULE_HOPPERBACKWARD_H

#include "lowering/schedule/Budget.h"
#include "lowering/schedule/LearnedSums.h"
#include "lowering/schedule/Work.h"

namespace attnc {

/// A block holds a tile of K and V while Q and dO stream past, or the other way round. Of each
/// two, the first makes the scores and the second makes dP.
struct BackwardPass {
  /// Of what it holds.
  attn::Axis axis;
  /// The gradients that it keeps in registers: of K or Q, and of V.
  bool givesFirst, givesSecond;
  /// While holding keys, it adds each tile's share of dQ to sums in global memory.
  bool addsDq = false;

  Tiles tiles;
  int32_t residents = 1;
  /// Of what it holds, and of the second stream.
  int32_t heldStages = 1, secondStages = 0;
  /// For each computing warp, to regroup a gradient.
  int32_t stagingBytes = 512;

  int64_t teams() const { return tiles.warps / tile::kWarpgroupWarps; }
  int64_t columns() const { return axis == attn::Axis::Q ? tiles.blockN : tiles.blockM; }
  RegisterBudget registers() const { return {teams(), residents}; }
  const char *name() const {
    return axis == attn::Axis::Q ? "backward_dq"
           : !givesFirst         ? "backward_dv"
           : addsDq              ? "backward"
           : givesSecond         ? "backward_dk_dv"
                                 : "backward_dk";
  }
};

/// Where a pass finds its work, and leaves what is not finished.
struct BackwardWork {
  const Plan &plan;
  const WorkOrder &order;
  /// The parts of each tile's work, and the address of the ticket counter.
  Host splits, counter;
  const Deltas &deltas;
  const LearnedSums &learned;
  /// For split work, of the gradients that it keeps in registers.
  ArrayRef<GradientSums> parts;
  /// With `addsDq`.
  const GradientSums *dq;
};

SharedUse measureHopperBackward(const Program &program, const BackwardPass &pass);
Kernel buildHopperBackward(ModuleOp module, const Program &program, const BackwardPass &pass,
                           const BackwardWork &work, Formulas &host);

} // namespace attnc

#endif
