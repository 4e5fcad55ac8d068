// What the backward loops that add to dQ have in common. They hold K and V, and stream Q and dO.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_DQLOOP_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_DQLOOP_H

#include "lowering/schedule/backward/MainLoop.h"

namespace attnc {

class DqLoop : public BackwardLoop {
public:
  using BackwardLoop::BackwardLoop;

protected:
  const TileRing &keys = shared.held[0], &values = shared.held[1];
  const TileRing &queries = shared.streams[0], &dOut = shared.streams[1];
  const Ring &exchanged = *shared.exchanged;
  /// The first query of the block of dQ that is yet to be sent, or -1.
  Expr unsent;

  /// Before an item's first tile.
  void open(const WorkItem &item, const Expr &end) {
    unsent = b.i32(-1);
    lastStep = select(item.isLast > 0, end - 1, -1);
  }
  /// After its last MMA, so that the next one is loaded under the rest of this step.
  void releaseIfLast(const TileRing &held) const { held.release(opened, equal(step, lastStep)); }

  /// For all warpgroups, once it is fenced and published.
  void storeDs(const Expr &dScores) const {
    tile::StoreOperandOp::create(b, dScores, shared.dScores,
                                 exchanged.slot(step) * pass.warpgroups() + warpgroup);
  }
  /// Issues dS x K for a band of 64 of the tile's queries, and a panel of 64 columns or else all.
  Value multiplyDq(const Expr &band, const Expr &panel) const {
    Expr firstStage = exchanged.slot(step) * pass.warpgroups();
    Value sum;
    for (int64_t other = 0; other < pass.warpgroups(); ++other)
      sum = b.matmul({shared.dScores, firstStage + other, band},
                     {keys.buffer, keys.stage(opened, other), panel}, false, sum);
    return sum;
  }

private:
  /// The last step that uses the held rows if it is in the current item, or else -1.
  Expr lastStep;

  Expr stillHolds(const WorkItem &item) const override { return equal(item.tiles, 0); }
};

} // namespace attnc

#endif
