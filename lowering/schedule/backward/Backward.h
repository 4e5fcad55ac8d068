// The kernels of the backward pass, in order, and the memory that they share.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_BACKWARD_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_BACKWARD_H

#include "lowering/schedule/backward/LearnedSums.h"
#include "lowering/schedule/builder/Schedule.h"
#include "lowering/schedule/work/Work.h"

namespace attnc {

struct BackwardPass;
struct BackwardWork;
class RowTotals;
using BackwardSchedule = ScheduleOf<BackwardPass, BackwardWork>;
extern const BackwardSchedule kWgmmaBackward, kMmaSyncBackward;

inline LearnedRoute learnedRouteOf(const Program &program, const BackwardSchedule *schedule) {
  return schedule == &kWgmmaBackward ? LearnedRoute::onWgmma(program)
                                     : LearnedRoute::general(program);
}

/// Whether a pass on wgmma that leaves dQ to another gains by multiplying a tile's gradients in the
/// next tile's turn. The sums of learned gradients leave too little time for the plain order.
inline bool gradientsLag(const Program &program, attn::Axis axis) {
  return LearnedRoute::onWgmma(program).startsWithQueries() ||
         (axis == attn::Axis::Kv && !program.score && !program.hasDropout() &&
          std::max(program.headDim(), program.vHeadDim()) <= 128);
}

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
  /// Of what it holds, and of the second stream. Without a stage, mma.sync reads what it holds from
  /// global memory for each tile.
  int32_t heldStages = 1, secondStages = 0;
  /// For each computing warp, to regroup a gradient.
  int32_t stagingBytes = 512;
  int32_t widestSlice = 256;
  const BackwardSchedule *schedule = nullptr;
  /// With `addsDq` on wgmma: the stages of dS, and whether dQ's sums leave by TMA.
  int32_t dsStages = 2;
  bool stagesDq = true;
  /// Whether it runs MainLoopWide.cpp.
  bool isWide = false;
  /// Whether it has the registers for Dropout::asFactors.
  bool dropsByFactors = false;

  bool holdsKeys() const { return axis == attn::Axis::Kv; }
  int64_t warpgroups() const { return schedule->warpgroups(tiles); }
  int64_t rows() const { return holdsKeys() ? tiles.blockN : tiles.blockM; }
  int64_t columns() const { return holdsKeys() ? tiles.blockM : tiles.blockN; }
  WarpgroupShape shape() const {
    return {warpgroups(), tiles.warps / warpgroups(), rows() / warpgroups(), columns()};
  }

  SharedUse measure(const Program &program) const { return schedule->measure(program, *this); }
  RegisterBudget registers(const Program &program) const {
    return {program.target.registers, warpgroups(), residents};
  }

  std::array<Role, 2> held() const {
    return holdsKeys() ? std::array{Role::K, Role::V} : std::array{Role::Q, Role::DOut};
  }
  std::array<Role, 2> streamed() const {
    return holdsKeys() ? std::array{Role::Q, Role::DOut} : std::array{Role::K, Role::V};
  }
  /// Of the first gradient or of the second. A pass that gives both has one slice.
  Slices slices(const Program &program, size_t which) const {
    return {columnsOf(program, held()[which]), widestSlice};
  }
  int64_t sliceCount(const Program &program) const {
    return slices(program, givesFirst ? 0 : 1).count;
  }

  const char *name() const {
    return !holdsKeys()  ? "backward_dq"
           : !givesFirst ? "backward_dv"
           : addsDq      ? (givesSecond ? "backward" : "backward_dk_dq")
           : givesSecond ? "backward_dk_dv"
                         : "backward_dk";
  }
};

/// Of the kernel that stores P and dS.
struct StoredConfig {
  /// Whether Q and dO stay in shared memory for all of an item's tiles.
  bool holds;
  /// Each has a chunk of 64 columns of K or V.
  int64_t stages;
  static constexpr int64_t kFewestStages = 5;
};

/// The planner's choice. With both passes and stored tiles, each call takes one of the two.
struct BackwardConfig {
  /// Those that hold keys come first, and have the same tiles.
  SmallVector<BackwardPass> passes;
  std::optional<StoredConfig> stored;

  /// At wide heads on Hopper, P and dS go through the workspace in tiles of this size.
  static constexpr Tiles kStoredTiles{128, 128, 3, 8};
  const Tiles &tiles() const { return stored ? kStoredTiles : passes.front().tiles; }
  Instructions needs() const { return stored ? kWarpSpecialised : passes.front().schedule->needs; }
};

/// The parts of a tile's work. Each takes some of the tile's query heads, and one of the runs into
/// which the tiles of each head are divided.
struct Splits {
  Host count, runs, headsOfPart;
};

/// Where a pass finds its work, and leaves what is not finished.
struct BackwardWork {
  const Program &program;
  const BackwardPass &pass;
  const Plan &plan;
  /// Its columns count heads, then splits, then slices.
  const WorkOrder &order;
  Splits splits;
  /// The address of the ticket counter.
  Host counter;
  const Deltas &deltas;
  const LearnedSums &learned;
  /// For split work, of the gradients that it keeps in registers.
  ArrayRef<GradientSums> parts;
  /// With `addsDq`.
  const GradientSums *dq;
  /// Where the pass over queries comes first.
  const RowTotals *totals = nullptr;
};

/// The kernels that `add` appends run only in calls where `condition` is 1.
void addIf(const Host &condition, std::vector<Kernel> &kernels, Formulas &host,
           function_ref<void()> add);

/// What sums and stored tiles may take. A sixteenth of the budget is for all else.
inline Host budgetForSums(Formulas &host) { return host[Quantity::WorkspaceBudget] / 16 * 15; }

/// A workspace in which only the first ticket counter has its place, where the plan expects it.
Regions startWorkspace(Formulas &host);

/// Gives the bytes of workspace.
Host addBackwardKernels(ModuleOp module, const Program &program, const BackwardConfig &config,
                        Regions workspace, Formulas &host, Variant &variant);

} // namespace attnc

#endif
