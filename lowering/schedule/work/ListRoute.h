// Which forward kernel a call takes, where each query has its own lists.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_LISTROUTE_H
#define ATTNC_LOWERING_SCHEDULE_WORK_LISTROUTE_H

#include "lowering/schedule/builder/KernelBuilder.h"

namespace attnc {

/// Whether to go by blocks depends on how much neighbouring lists overlap, which the host cannot
/// know. So it launches the kernels of two routes, and a survey of a few tiles picks one.
struct ListSurvey {
  static constexpr int64_t kSamples = tile::kWarpThreads, kBytes = (kSamples + 1) * 4;

  /// 1 in the calls that have one, and in those for which a smaller call may.
  Host isTaken, mayBeTaken;
  /// For a slot of TileLists, and by blocks for one row and one of its entries.
  Host timePerSlot, timePerEntry;
  /// In the plan: for each sample an f32 of the time that going by blocks gains, and the verdict.
  Host address;

  Expr gainAt(KernelBuilder &b, const Expr &sample) const {
    return b.arg64(address) + (sample * 4).i64();
  }
  Expr verdictAt(KernelBuilder &b) const { return b.arg64(address) + kSamples * 4; }
  /// For the kernels after the one that joins lists.
  Expr goesByBlocks(KernelBuilder &b) const {
    return b.load(verdictAt(b), b.arg32(isTaken) > 0, b.i32(0)) > 0;
  }
};

struct ListRoute {
  /// The tiles of the dense route, if the program has one. BLOCK_N is a power of two.
  std::optional<Tiles> dense;
  /// 1 if the call takes it. Memory must serve smaller calls too, which take it up to so many keys.
  Host isDense = 0, mostDenseKeys = 0;
  /// If the program can go by blocks.
  std::optional<ListSurvey> survey;

  Expr goesByBlocks(KernelBuilder &b) const {
    return survey ? survey->goesByBlocks(b) : b.boolean(false);
  }
};

} // namespace attnc

#endif
