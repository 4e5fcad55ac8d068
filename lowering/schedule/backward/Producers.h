// The warps that feed a backward pass on wgmma.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_PRODUCERS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_PRODUCERS_H

#include "lowering/schedule/backward/Pipeline.h"

namespace attnc {

class BackwardProducers : BackwardRole {
public:
  explicit BackwardProducers(const BackwardRole &role) : BackwardRole(role) {}

  /// Takes work, and loads what the block holds. A tile of keys meets all the query heads of its
  /// key head, each as an item of its own, so that its gradients are rounded once.
  void schedule(const Host &blocks) const;
  void load(const TileRing &stream) const;
  /// Writes the TileHeaders.
  void describeTiles() const;

private:
  struct StreamedTile {
    /// Counts through all items, and within this one.
    Expr use, index;
    Expr firstColumn, isPartial, bitsEntry;
  };

  void push(const Expr &number, const WorkItem &item) const;
  void loadHeld(ArrayRef<MatrixMap> matrices, const WorkItem &item, const Expr &use) const;
  /// For the header. The warp that writes the rest of it has no registers to spare.
  void loadColumns(const WorkItem &item, const StreamedTile &tile) const;
  void forEachTile(function_ref<void(const WorkItem &, const StreamedTile &)> visit,
                   function_ref<void(const WorkItem &)> finish = nullptr) const;
};

} // namespace attnc

#endif
