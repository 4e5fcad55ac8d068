// The forward pass on TMA and wgmma: persistent, with specialised warps.
#ifndef ATTNC_LOWERING_SCHEDULE_HOPPERFORWARD_H
#define ATTNC_LOWERING_SCHEDULE_HOPPERFORWARD_H

#include "lowering/schedule/Budget.h"
#include "lowering/schedule/Work.h"

namespace attnc {

/// The planner's choice. All but `tiles` follows from the tiles and the program.
struct ForwardConfig {
  Tiles tiles;
  /// Blocks on one multiprocessor.
  int32_t residents = 1;
  /// Tiles of queries in shared memory: a second lets the next item's load start early.
  int32_t queryStages = 1;
  bool queriesInRegisters = false;
  /// For each computing warp, to regroup the output.
  int32_t stagingBytes = 512;

  int64_t teams() const { return tiles.warps / tile::kWarpgroupWarps; }
  int64_t teamRows() const { return tiles.blockM / teams(); }
  RegisterBudget registers() const { return {teams(), residents}; }
};

SharedUse measureHopperForward(const Program &program, const ForwardConfig &config);

/// `audit` is the program with its index checks, or null.
Kernel buildHopperForward(ModuleOp module, const Program &program, const Program *audit,
                          const ForwardConfig &config, const Plan &plan, const HeadPacking &packing,
                          const WorkOrder &order, Formulas &host);

} // namespace attnc

#endif
