// The code of a consumer warpgroup in the forward kernel on wgmma. This class walks the items and
// their tiles, and a subclass for each numerical scheme says what happens to one tile.
//
// P x V of one tile is issued together with Q x K' of the next. The stream of tiles runs on from
// one item into the next, so the tensor cores never drain between items.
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
      : ForwardRole(role), warpgroup(warpgroup), scales(b, work) {}
  virtual ~ForwardLoop() = default;

  void run();

protected:
  /// What a warpgroup holds between tiles.
  struct State {
    /// The current item, and the tiles of keys taken so far.
    Expr number, step;
    /// Q, if it is held in registers.
    Expr queries;
    Exprs rowTerms, rowScales;
    Dropout::Stream stream;
    Softmax softmax;
    /// The last tile's P, which is yet to be multiplied by V; and the sum of the earlier P x V.
    Expr weights, output;
    /// What `output` is yet to be multiplied by, for a scheme that puts that off.
    Expr correction;

    bool isAtFirstTile() const { return softmax.runningMax.isNull(); }
    SmallVector<Expr *> ofTile();
    SmallVector<Expr *> all();
  };

  /// A tile of keys that has arrived.
  struct KeyTile {
    Expr isLastOfItem;
    /// Both are complete after `prepare`.
    Logits::Tile pairs;
    QuickDropout dropout;
  };

  // The numerical scheme.
  /// How the warpgroups share whichever unit is scarcest.
  virtual PingPong pingPong() const = 0;
  /// Takes the block's very first tile.
  virtual void start(State &state, KeyTile &tile) const = 0;
  /// Takes any other, while `previous` multiplies its weights by V. Gives the output that results.
  /// `previous` is the same item a tile earlier, or the item before.
  virtual Expr advance(State &state, const State &previous, KeyTile &tile) const = 0;
  /// Multiplies the block's very last weights by V, and gives the output.
  virtual Expr drain(const State &state) const = 0;
  /// After an item's first tile.
  virtual void clearOutput(State &state) const;

  // The steps that schemes are made of.
  /// Issues Q x K'.
  Value multiplyKeys(const State &state) const;
  /// Issues P x V, which is added to `accumulator` if there is one.
  Value multiplyValues(const State &state, Value accumulator) const;
  void releaseValues(const State &state) const { valueRing.release(state.step - 1); }
  /// Does all that needs no scores, so it belongs before the wait for them.
  void prepare(const State &state, KeyTile &tile) const;
  /// Null unless the keys are INT8. They hold unless the tile is uneven, and a thread has few
  /// different ones.
  Expr keyScalesOf(const State &state) const;
  /// With Q, after its last use.
  void releaseKeys(const State &state, const KeyTile &tile) const;
  struct ScaledLogits {
    /// Short of `factorOf`, and of the `keyScales` unless those are null.
    Expr logits, keyScales;

    Expr whole() const { return keyScales.isNull() ? logits : logits * keyScales; }
  };
  ScaledLogits logitsOf(const State &state, const KeyTile &tile, const Expr &qk,
                        const Expr &keyScales) const;
  Expr factorOf(const State &state) const { return scales.factor(state.rowScales); }
  /// P as the tensor cores take it, after dropout.
  Expr operandOf(const KeyTile &tile, const Expr &weights) const;

  Expr warpgroup;
  Scales scales;

private:
  const TileRing &queryRing = shared.queries.front(), &keyRing = shared.keys.front(),
                 &valueRing = shared.values.front();

  /// What comes from global memory is asked for before the MMAs.
  bool loadsMask() const { return plan.bits || work.loadsClasses(); }
  void fenceGathered(const State *previous) const;
  State open(const Expr &number, const Expr &step) const;
  Expr takeTile(State &state, const State *previous, const Expr &isLastOfItem) const;
  State begin(const Expr &number, const State *previous) const;
  void finish(const State &state, const Expr &output) const;
};

/// With P and V in 16 bits, and Q and K in those or in INT8.
void runForwardLoop16Bit(const ForwardRole &role, const Expr &warpgroup);
/// With P and V in E4M3.
void runForwardLoopE4m3(const ForwardRole &role, const Expr &warpgroup);

} // namespace attnc

#endif
