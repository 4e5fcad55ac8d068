// The code of a consumer warpgroup in the forward kernel on wgmma. This class has the steps, which
// a subclass for each numerical scheme arranges into its loops over items and tiles.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_MAINLOOP_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_MAINLOOP_H

#include "lowering/schedule/forward/Pipeline.h"
#include "lowering/schedule/forward/Scales.h"
#include "lowering/schedule/program/Dropout.h"
#include "lowering/schedule/program/Softmax.h"

namespace attnc {

class ForwardLoop : protected ForwardRole {
public:
  ForwardLoop(const ForwardRole &role, const Expr &warpgroup)
      : ForwardRole(role), warpgroup(warpgroup), scales(b, work),
        pingPong{b, warpgroup, config.warpgroups()} {}

protected:
  /// What a warpgroup holds between tiles.
  struct State {
    /// The current item, and the tiles of keys taken so far.
    Expr number, step;
    /// Q if it is held in registers, or its stage if that is.
    Expr queries;
    Exprs rowTerms, rowScales;
    Dropout::Stream stream;
    Softmax softmax;
    /// The last tile's P if it is yet to be multiplied by V; and the sum of the earlier P x V.
    Expr weights, output;

    bool isAtFirstTile() const { return softmax.runningMax.isNull(); }
    SmallVector<Expr *> ofTile();
    SmallVector<Expr *> all();
  };

  /// A tile of keys that has arrived.
  struct KeyTile {
    Expr isLastOfItem;
    /// Both are complete after `awaitProducts`.
    Logits::Tile pairs;
    QuickDropout dropout;
  };

  State open(const Expr &number, const Expr &step) const;
  Expr noOutput() const;
  /// `previous` has weights that are to be multiplied together with this tile, and may be null.
  KeyTile awaitKeys(const State &state, const State *previous, const Expr &isLastOfItem) const;
  /// Issues Q x K'.
  Value multiplyKeys(const State &state) const;
  /// Waits for that, and releases its operands.
  Scales::Products awaitProducts(const State &state, KeyTile &tile, Value scores) const;
  Expr factorOf(const State &state) const { return scales.factor(state.rowScales); }
  /// P as the tensor cores take it, after dropout.
  Expr operandOf(const KeyTile &tile, const Expr &weights) const;
  /// Issues P x V, which is added to `accumulator` if there is one.
  Value multiplyValues(const Expr &weights, const Expr &step, Value accumulator,
                       int64_t part = 0) const;
  void releaseValues(const Expr &step) const { valueRing.release(step); }
  /// One fence serves gathered Q, K and V, while no MMA is in flight.
  void fenceGathered(const State *previous) const;
  /// After an item's last tile.
  void closeQueries(const State &state) const;
  void finish(const State &state, const Expr &output) const;

  Expr warpgroup;
  Scales scales;
  PingPong pingPong;

private:
  const TileRing &queryRing = shared.queries.front(), &keyRing = shared.keys.front(),
                 &valueRing = shared.values.front();

  /// What comes from global memory is asked for before the MMAs.
  bool loadsMask() const { return plan.bits || work.loadsClasses(); }
  /// 8-bit loops are bound by their instructions, and others by their registers.
  bool holdsQueryStage() const { return program.isQuantised(); }
  /// A single stage of Q is wanted back at once. Otherwise tiles are spared the test for the last.
  bool releasesQueriesLate() const { return holdsQueryStage() && config.queryStages > 1; }
  /// Null unless the keys are INT8.
  Expr keyScalesOf(const State &state) const;
};

/// With P and V in 16 bits, and Q and K in those or in INT8.
void runForwardLoop16Bit(const ForwardRole &role, const Expr &warpgroup);
/// With P and V in E4M3.
void runForwardLoopE4m3(const ForwardRole &role, const Expr &warpgroup);

} // namespace attnc

#endif
