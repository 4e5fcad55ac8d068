// The forward pass on TMA and wgmma: persistent, with specialised warps.
#ifndef ATTNC_LOWERING_SCHEDULE_HOPPERFORWARD_H
#define ATTNC_LOWERING_SCHEDULE_HOPPERFORWARD_H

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
  /// For each thread.
  int64_t startingRegisters() const;
  int64_t computingRegisters() const;
  int64_t loadingRegisters() const;
};

/// The bytes of each allocation that the kernel would make, by title.
using SharedUse = SmallVector<std::pair<std::string, int64_t>>;
SharedUse measureHopperForward(const Program &program, const ForwardConfig &config);

/// `audit` is the program with its index checks, or null.
Kernel buildHopperForward(ModuleOp module, const Program &program, const Program *audit,
                          const ForwardConfig &config, const Plan &plan, const WorkOrder &order,
                          Formulas &host);

} // namespace attnc

#endif
