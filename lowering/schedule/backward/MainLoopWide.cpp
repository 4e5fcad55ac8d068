// The backward loop for heads too wide for MainLoopFused.cpp. A block holds K and V, streams Q and
// dO, keeps dK in registers, and adds each tile's share of dQ to sums in global memory. If dV does
// not fit beside dK, it has a pass of its own.
#include "lowering/schedule/backward/DqLoop.h"

namespace attnc {

namespace {

class WideLoop : public DqLoop {
public:
  using DqLoop::DqLoop;

private:
  /// One panel of dQ is sent with the next step, and is either staged or kept in registers until
  /// then.
  Expr latePanel, lateSums;

  /// The scores and dP do not fit the registers together, so P is rounded before dP is issued.
  void advanceWithDv() {
    Tile tile = acquireHeader();
    Value scores = multiplyHeld(0);
    sendLate();
    prepare(tile);
    auto stat = [&](Expr RowStats::*which) { return shared.headers.stats(step).read(which); };
    Expr qk = b.wait(scores);
    Expr weights = ScoreGradients::probabilitiesOf(
                       gradients.logits, tile.pairs, gradients.logits.score(tile.pairs, qk),
                       {qk, unequal(tile.header & TileHeaders::kHugeFlag, 0), stat})
                       .to(program.dtype());
    Value dP = multiplyHeld(1);
    Value dV = b.matmul({weights}, dOut.at(step), false, second);
    exchanged.awaitFree(step);
    Expr sums = b.wait(dP);
    releaseIfLast(values);
    Expr dScores = (weights.f32() * (sums - stat(&RowStats::delta))).to(program.dtype());
    second = b.wait(dV);
    dOut.release(step);
    multiplyDs(tile, dScores);
  }

  void advance() {
    Tile tile = acquireHeader();
    // Q may have only one stage, which is the last to be filled again.
    Value dP = multiplyHeld(1);
    sendLate();
    Value scores = multiplyHeld(0);
    Expr sums = b.wait(dP);
    dOut.release(step);
    releaseIfLast(values);
    prepare(tile);
    Expr dScores = differentiate(tile, b.wait(scores), [&] { return sums; }).dScores;
    dScores = dScores.to(program.dtype());
    exchanged.awaitFree(step);
    multiplyDs(tile, dScores);
  }

  /// The two warpgroups divide dQ = dS x K in panels of 64 columns. Of three, they take the last in
  /// turns. Adding a panel takes as long as an MMA, so each is added under another.
  void multiplyDs(const Tile &tile, const Expr &dScores) {
    storeDs(dScores);
    auto multiplyDk = [&] { return b.matmul({dScores}, queries.at(step), false, first); };
    auto awaitDk = [&](Value dK) {
      first = b.wait(dK);
      queries.release(step);
    };
    // dK covers the wait for the other's dS, unless a panel needs that cover more.
    bool hasTwoPanels = work.dq->panels() == 4;
    Value dK = hasTwoPanels ? nullptr : multiplyDk();
    tile::FenceProxyOp::create(b);
    exchanged.publish(step);
    shared.headers.release(step);
    exchanged.awaitFull(step);
    Value one = multiplyPanel(warpgroup);

    unsent = tile.pairs.firstColumn;
    if (hasTwoPanels) {
      dK = multiplyDk();
      send(warpgroup, b.wait(one));
      Value other = multiplyPanel(warpgroup + 2);
      awaitDk(dK);
      keepLate(warpgroup + 2, b.wait(other));
    } else {
      awaitDk(dK);
      keepLate(warpgroup, b.wait(one));
      b.when(equal(step % 2, warpgroup), {&lateSums, &latePanel}, [&] {
        Value other = multiplyPanel(b.i32(2));
        sendLate();
        keepLate(b.i32(2), b.wait(other));
      });
    }
    exchanged.release(step);
    releaseIfLast(keys);
  }

  Value multiplyPanel(const Expr &panel) const { return multiplyDq(b.i32(0), panel); }

  /// A score function or dropout leaves no registers to keep a panel in.
  bool keepsLate() const { return !pass.stagesDq && !program.score && !program.hasDropout(); }

  void keepLate(const Expr &panel, const Expr &sums) {
    latePanel = panel;
    if (pass.stagesDq)
      tile::StageSumsOp::create(b, sums, shared.dqStaging);
    else if (keepsLate())
      lateSums = sums + 0; // ptxas would not let an MMA's own registers be read beside the next MMA
    else
      send(panel, sums);
  }

  void sendLate() const {
    if (pass.stagesDq || keepsLate())
      b.when(unsent >= 0, {}, [&] { send(latePanel, lateSums); });
  }

  /// Null `sums` have been staged.
  void send(const Expr &panel, const Expr &sums) const {
    WorkItem item = queue[number];
    Expr at = work.dq->addressOf(b, item.sequence, item.head, unsent) +
              (panel * tile::kSumsBlockBytes).i64();
    if (!pass.stagesDq)
      return work.dq->store(b, sums, at, /*adds=*/true);
    if (!sums.isNull())
      tile::StageSumsOp::create(b, sums, shared.dqStaging);
    tile::FenceProxyOp::create(b);
    tile::SendSumsOp::create(b, shared.dqStaging, work.dq->columnsIn(b, panel), at,
                             b.boolean(true));
  }

  void takeTiles(const WorkItem &item, const Expr &end) override {
    open(item, end);
    latePanel = warpgroup;
    if (keepsLate())
      lateSums = b.splat(b.f32(0), tile::kMmaRows, tile::kSumsBlock);
    forEachStep(end, {&unsent, &lateSums, &latePanel},
                [&] { pass.givesSecond ? advanceWithDv() : advance(); });
    sendLate();
  }
};

} // namespace

void runWideBackwardLoop(const BackwardRole &role, const Expr &warpgroup) {
  WideLoop(role, warpgroup).run();
}

} // namespace attnc
