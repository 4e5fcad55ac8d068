// Kernels that give each item of work a block of its own, on either kind of tensor core.
#ifndef ATTNC_LOWERING_SCHEDULE_OPERANDS_SOLOCONFIG_H
#define ATTNC_LOWERING_SCHEDULE_OPERANDS_SOLOCONFIG_H

#include "lowering/schedule/builder/Schedule.h"

namespace attnc {

struct SoloConfig {
  /// The keys of a warpgroup's tile, which has 64 queries.
  int32_t keys;
  /// Without that, the MMAs read the queries from global memory for each tile.
  bool stagesQueries;
  bool onWgmma;
  int32_t residents = 1;
  /// Of the rings that a loading warp fills. With none, the block is one warpgroup that also loads,
  /// and other blocks on the multiprocessor cover its waits.
  int32_t stages = 0;
  int32_t warpgroups = 1;

  Tiles tiles() const {
    return {int32_t{tile::kMmaRows} * warpgroups, keys, std::max(stages, 1),
            int32_t{tile::kWarpgroupWarps} * warpgroups};
  }
  WarpgroupShape shape() const { return {warpgroups, tile::kWarpgroupWarps, tile::kMmaRows, keys}; }
  Instructions needs() const {
    return stages > 0 ? kWarpSpecialised : onWgmma ? Instructions::Wgmma : Instructions::None;
  }

  /// Without a loading warp: waits for the copies of all the block's threads.
  void awaitTile(KernelBuilder &b) const {
    b.awaitCopies();
    if (onWgmma)
      tile::FenceProxyOp::create(b);
    b.syncGroup();
  }
};

} // namespace attnc

#endif
