// FlashAttention's backward loop: a block holds K and V, streams Q and dO, keeps dK and dV in
// registers, and adds each tile's share of dQ to sums in global memory. Warpgroups wait for each
// other's dS, so a ping-pong would gain nothing.
#include "lowering/schedule/backward/DqLoop.h"

namespace attnc {

namespace {

class FusedLoop : public DqLoop {
public:
  using DqLoop::DqLoop;

private:
  void advance() {
    Tile tile = acquireHeader();
    Value scores = multiplyHeld(0), dP;
    auto startDp = [&] {
      if (!dP)
        dP = multiplyHeld(1);
    };
    // A tile of a bias has the registers of dP until it is added to the scores.
    if (!shared.bias || !program.constantSlope())
      startDp();
    prepare(tile);
    auto awaitDp = [&] {
      // Waiting here keeps ptxas from moving the wait for dP above the exponentials.
      exchanged.awaitFree(step);
      Expr sums = b.wait(dP);
      releaseIfLast(values);
      return sums;
    };
    auto [weights, dScores] = differentiate(tile, b.wait(scores), awaitDp, startDp);
    dScores = dScores.to(program.dtype());
    storeDs(dScores);

    // dV covers the fence and the wait for the others' dS, and dK covers the staging of dQ.
    Value dV = b.matmul({weights.to(program.dtype())}, dOut.at(step), false, second);
    tile::FenceProxyOp::create(b);
    exchanged.publish(step);
    sendDq(unsent, dqBlocks() - 1);
    exchanged.awaitFull(step);
    Value dQ = multiplyBlock(0);
    Value dK = b.matmul({dScores}, queries.at(step), false, first);
    shared.headers.release(step);

    second = b.wait(dV);
    dOut.release(step);
    addDq(tile.pairs.firstColumn, dQ);
    first = b.wait(dK);
    queries.release(step);
  }

  void takeTiles(const WorkItem &item, const Expr &end) override {
    open(item, end);
    forEachStep(end, {&unsent}, [&] { advance(); });
    tile::FenceProxyOp::create(b);
    sendDq(unsent, dqBlocks() - 1);
  }

  /// Warpgroups divide dQ = dS x K among them in blocks of 64 x 64.
  int64_t dqBlocks() const {
    return pass.columns() / tile::kMmaRows * work.dq->panels() / pass.warpgroups();
  }

  Value multiplyBlock(int64_t index) const {
    Expr block = warpgroup * dqBlocks() + index;
    int64_t panels = work.dq->panels();
    return multiplyDq(block / panels, panels > 1 ? block % panels : Expr());
  }

  /// After a fence.
  void sendDq(const Expr &firstQuery, int64_t index) const {
    WorkItem item = queue[number];
    Expr block = warpgroup * dqBlocks() + index, offset = block * work.dq->blockBytes();
    Expr isReal = firstQuery >= 0;
    // The sums end with the sequence's last band.
    if (pass.columns() > tile::kMmaRows)
      isReal = isReal &
               (firstQuery + block / work.dq->panels() * tile::kMmaRows < item.sequence.q.length);
    tile::SendSumsOp::create(
        b, shared.dqStaging, work.dq->columnsIn(b, block % work.dq->panels()),
        work.dq->addressOf(b, item.sequence, item.head, firstQuery) + offset.i64(), isReal);
  }

  /// The first block is in flight. The last waits for the next tile's fence, since one made here
  /// would be slow beside the MMA for dK.
  void addDq(const Expr &firstQuery, Value pending) {
    for (int64_t index = 0; index < dqBlocks(); ++index) {
      bool isLast = index + 1 == dqBlocks();
      Expr sum = b.wait(index == 0 ? pending : multiplyBlock(index));
      if (isLast) {
        exchanged.release(step);
        releaseIfLast(keys);
      }
      tile::StageSumsOp::create(b, sum, shared.dqStaging);
      if (!isLast) {
        tile::FenceProxyOp::create(b);
        sendDq(firstQuery, index);
      }
    }
    unsent = firstQuery;
  }
};

} // namespace

void runFusedBackwardLoop(const BackwardRole &role, const Expr &warpgroup) {
  FusedLoop(role, warpgroup).run();
}

} // namespace attnc
