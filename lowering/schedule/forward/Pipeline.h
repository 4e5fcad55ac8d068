// The shared memory through which the roles of the forward kernel on wgmma work together.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_PIPELINE_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_PIPELINE_H

#include "lowering/schedule/forward/Forward.h"
#include "lowering/schedule/operands/TileSource.h"
#include "lowering/schedule/work/WorkQueue.h"

namespace attnc {

struct ForwardPipeline {
  ForwardPipeline(KernelBuilder &b, const Program &program, const ForwardConfig &config);

  WorkQueue queue;
  /// Each warpgroup has slots of Q of its own. Only wide heads come in several pieces, and those
  /// have no `values` if they are latent.
  using Pieces = std::vector<TileRing>;
  Pieces queries, keys, values;
  /// With wideners, the loading warps fill these instead, for as many pieces as have them.
  Pieces keyBytes, valueBytes;
  ScoreTables tables;
  Diagonals diagonals;
  /// Two words for each tile of K on its way: its first key, above its Logits::Flags; and its entry
  /// in the PartialBits.
  int64_t headerSlots;
  Value headers;
  /// With INT8 keys, `scalesPerSlot` for each slot of K. In each run of `keysPerScale` keys, one
  /// serves a thread's columns. Those of a thread lie together, so that it reads them at once.
  Value keyScales;
  int64_t keysPerScale, scalesPerSlot;
  /// For the epilogue.
  Value staging;
  /// For the finishers: that an item's results are stored, and which of its rows are not finite.
  /// Both go by the queue's slots.
  std::optional<Ring> stored;
  Value spoilt;
  /// For wide heads: a tile's weights and a float for each row, from one warpgroup to the other;
  /// and that one's staging.
  std::optional<Ring> handedOver;
  Value weights, rowValues, secondStaging;

  Expr headerOf(const Expr &use) const { return use % headerSlots * 2; }
  const TileRing &loaded(Role matrix) const {
    if (matrix == Role::K)
      return (keyBytes.empty() ? keys : keyBytes).front();
    return (valueBytes.empty() ? values : valueBytes).front();
  }
  /// The rings that each loading warp fills. The first is that of K with the headers.
  SmallVector<SmallVector<const TileRing *, 2>, 3> loads() const;
};

/// What the code of each role starts from.
class ForwardRole {
public:
  ForwardRole(KernelBuilder &b, const ForwardWork &work, const ForwardPipeline &shared,
              const Logits &logits)
      : b(b), work(work), program(work.program), config(work.config), plan(work.plan),
        shared(shared), queue(shared.queue), logits(logits) {}

protected:
  KernelBuilder &b;
  const ForwardWork &work;
  const Program &program;
  const ForwardConfig &config;
  const Plan &plan;
  const ForwardPipeline &shared;
  const WorkQueue &queue;
  const Logits &logits;

  /// The use of the ring of Q that holds a warpgroup's rows of an item.
  Expr queryUse(const Expr &number, const Expr &warpgroup) const {
    return number * config.warpgroups() + warpgroup;
  }

  // For the computing warpgroups.
  Rows rowsOf(const Expr &number, const Expr &warpgroup) const;
  /// Within the sequence, for each of those.
  Expr rowOf(const WorkItem &item, const Expr &warpgroup) const;
  /// From the header of a tile of K that has arrived.
  Logits::Tile pairsOf(const Expr &number, const Expr &warpgroup, const Expr &step,
                       ArrayRef<Expr> rowTerms) const;
};

} // namespace attnc

#endif
