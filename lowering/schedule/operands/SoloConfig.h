// Kernels whose block is one warpgroup that both loads and computes, on either kind of tensor core.
// Other blocks on the multiprocessor cover its waits.
#ifndef ATTNC_LOWERING_SCHEDULE_OPERANDS_SOLOCONFIG_H
#define ATTNC_LOWERING_SCHEDULE_OPERANDS_SOLOCONFIG_H

#include "lowering/schedule/builder/KernelBuilder.h"

namespace attnc {

struct SoloConfig {
  /// The keys of a tile, which has 64 queries.
  int32_t keys;
  /// Without that, the MMAs read the queries from global memory for each tile.
  bool stagesQueries;
  bool onWgmma;
  int32_t residents = 1;

  Tiles tiles() const { return {tile::kMmaRows, keys, 1, tile::kWarpgroupWarps}; }
  WarpgroupShape shape() const { return {1, tile::kWarpgroupWarps, tile::kMmaRows, keys}; }
  Instructions needs() const { return onWgmma ? Instructions::Wgmma : Instructions::None; }

  /// Waits for the copies of all the block's threads.
  void awaitTile(KernelBuilder &b) const {
    b.awaitCopies();
    if (onWgmma)
      tile::FenceProxyOp::create(b);
    b.syncGroup();
  }
};

} // namespace attnc

#endif
