// The warps that feed the forward kernel on wgmma.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_PRODUCERS_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_PRODUCERS_H

#include "lowering/schedule/forward/Pipeline.h"

namespace attnc {

class ForwardProducers : ForwardRole {
public:
  explicit ForwardProducers(const ForwardRole &role) : ForwardRole(role) {}

  /// Takes work and loads Q. The pipeline holds no item without tiles: a WorkList gives none, and
  /// for others it writes the results itself.
  void schedule(const Host &blocks) const;
  /// Streams the tiles of some rings of K and V.
  void load(ArrayRef<const TileRing *> rings) const;
  /// Brings the first tiles of the block's first item into L2, before the last kernel has ended.
  void prefetch() const;
  /// By a warpgroup, for 8-bit tiles.
  void widen() const;

private:
  TileSource::Tile tileOf(const WorkItem &item, const TileCursor::Tile &visited) const;
  bool isQueryTail(const TileRing &ring) const;
  Expr firstColumnOf(const TileRing &ring, const WorkItem &item) const;
  void gatherQueries(const WorkItem &item, const Expr &number) const;
  void copyQueries(const WorkItem &item, const Expr &number) const;
  void acquireKeys(const Expr &use, const WorkItem &item, const TileSource::Tile &tile,
                   const TileCursor::Tile &visited, const Expr &wantsWork) const;
};

} // namespace attnc

#endif
