// A pass that gives one or both gradients of the matrices that it holds. Its warpgroups need
// nothing of each other, so they ping-pong at the tensor cores.
#include "lowering/schedule/backward/MainLoop.h"

namespace attnc {

namespace {

class PlainLoop : public BackwardLoop {
public:
  using BackwardLoop::BackwardLoop;

private:
  PingPong pingPong() const { return {b, warpgroup, pass.warpgroups()}; }

  void start() const override { pingPong().start(); }
  Expr stillHolds(const WorkItem &) const override { return b.boolean(true); }

  void takeTiles(const WorkItem &, const Expr &end) override {
    if (pass.givesFirst && gradientsMayLag()) {
      SmallVector<Expr *> carried = gradients.state();
      carried.append({&step, &first, &second});
      b.when(step < end, carried, [&] { takeTilesWithLag(end); });
    } else if (!pass.givesFirst && pass.secondStages > 1) {
      SmallVector<Expr *> carried = gradients.state();
      carried.append({&step, &second});
      b.when(step < end, carried, [&] { takeDvWithLag(end); });
    } else {
      forEachStep(end, {}, [&] { pass.givesFirst ? advance() : advanceForDv(); });
    }
  }

  /// A lag holds two stages at once.
  bool gradientsMayLag() const {
    return gradientsLag(program, pass.axis) && pass.tiles.stages > 1 &&
           (!pass.givesSecond || pass.secondStages > 1);
  }

  struct Pending {
    Value first, second;
  };
  ScoreGradients::Result rounded(const ScoreGradients::Result &result) const {
    Expr dScores = result.dScores.to(program.dtype());
    return {pass.givesSecond ? result.weights.to(program.dtype()) : Expr(), dScores};
  }

  Pending multiplyGradients(const ScoreGradients::Result &operands, const Expr &use) const {
    Pending pending;
    if (pass.givesSecond)
      pending.second = b.matmul({operands.weights}, shared.streams[1].at(use), false, second);
    pending.first = b.matmul({operands.dScores}, shared.streams[0].at(use), false, first);
    return pending;
  }

  void awaitGradients(const Pending &pending, const Expr &use, const Expr &releases = true) {
    if (pass.givesSecond) {
      second = b.wait(pending.second);
      shared.streams[1].release(use, releases);
    }
    first = b.wait(pending.first);
    shared.streams[0].release(use, releases);
  }

  ScoreGradients::Result operandsOf(Tile &tile, Value scores, Value dP) const {
    prepare(tile);
    return rounded(differentiate(tile, b.wait(scores), [&] {
      Expr sums = b.wait(dP);
      if (!pass.givesSecond)
        shared.streams[1].release(step);
      return sums;
    }));
  }

  /// In a pass over keys, the streams are Q and dO, and the gradients dK and perhaps dV. In one
  /// over queries they are K and V, and the gradient is dQ.
  void advance() {
    Tile tile = acquireHeader();
    pingPong().acquire();
    Value scores = multiplyHeld(0), dP = multiplyHeld(1);
    pingPong().release();

    Pending pending = multiplyGradients(operandsOf(tile, scores, dP), step);
    shared.headers.release(step);
    if (gradients.passSums) {
      gradients.passSums->afterRounding(tile.pairs);
      gradients.passSums->finish();
    }
    awaitGradients(pending, step);
  }

  /// A tile's gradients are multiplied in the next tile's turn at the tensor cores, so that all of
  /// the other warpgroup's turn is left for P and dS. The first turn multiplies zeros instead.
  void takeTilesWithLag(const Expr &end) {
    Expr start = step, zeros = b.splat(b.f32(0), tile::kMmaRows, pass.columns());
    ScoreGradients::Result operands = rounded({zeros, zeros});
    SmallVector<Expr *> carried = {&operands.weights, &operands.dScores};
    if (gradients.passSums)
      carried.append(gradients.passSums->defer(zeros));
    auto finish = [&] {
      if (gradients.passSums)
        gradients.passSums->finish();
    };
    auto multiplyFull = [&](size_t which) {
      return b.matmul(shared.held[which].at(opened, warpgroup), shared.streams[which].at(step),
                      true);
    };
    forEachStep(end, carried, [&] {
      Tile tile = acquireHeader();
      Expr previous = max(step - 1, start);
      for (const TileRing &stream : shared.streams)
        stream.awaitFull(step);
      pingPong().acquire();
      Pending pending = multiplyGradients(operands, previous);
      finish();
      // The next two MMAs take all of shared memory's time.
      if (pass.holdsKeys())
        readColumns(tile.pairs);
      Value scores = multiplyFull(0);
      // dP needs the operands' registers.
      awaitGradients(pending, previous, step > start);
      Value dP = multiplyFull(1);
      pingPong().release();

      operands = operandsOf(tile, scores, dP);
      shared.headers.release(step);
      if (gradients.passSums)
        gradients.passSums->afterRounding(tile.pairs);
    });
    Pending pending = multiplyGradients(operands, step - 1);
    finish();
    awaitGradients(pending, step - 1);
  }

  /// As in the forward pass, one turn has a tile's scores and the dV of the tile before.
  void takeDvWithLag(const Expr &end) {
    const TileRing &queries = shared.streams[0], &dOut = shared.streams[1];
    Expr start = step;
    Expr weights = b.splat(b.f32(0), tile::kMmaRows, pass.columns()).to(program.dtype());
    auto multiplyWeights = [&](const Expr &use) {
      return b.matmul({weights}, dOut.at(use), false, second);
    };
    dOut.awaitFull(start);
    forEachStep(end, {&weights}, [&] {
      Tile tile = acquireHeader();
      Expr previous = max(step - 1, start);
      pingPong().acquire();
      Value scores = multiplyHeld(0), dV = multiplyWeights(previous);
      pingPong().release();

      prepare(tile);
      Expr qk = b.wait(scores);
      queries.release(step);
      Expr exact = differentiate(tile, qk, nullptr).weights;
      tile::PinOp::create(b, exact);
      // This wait is a loop, which keeps ptxas from moving the next one above the exponentials.
      dOut.awaitFull(step);
      second = b.wait(dV);
      dOut.release(previous, step > start);
      weights = exact.to(program.dtype());
      shared.headers.release(step);
    });
    second = b.wait(multiplyWeights(step - 1));
    dOut.release(step - 1);
  }

  /// dV = P' x dO needs no dP.
  void advanceForDv() {
    const TileRing &queries = shared.streams[0], &dOut = shared.streams[1];
    Tile tile = acquireHeader();
    pingPong().acquire();
    Value scores = multiplyHeld(0);
    pingPong().release();

    prepare(tile);
    Expr qk = b.wait(scores);
    queries.release(step);
    Expr weights = differentiate(tile, qk, nullptr).weights;

    dOut.awaitFull(step);
    Value dV = b.matmul({weights.to(program.dtype())}, dOut.at(step), false, second);
    shared.headers.release(step);
    second = b.wait(dV);
    dOut.release(step);
  }
};

} // namespace

void runPlainBackwardLoop(const BackwardRole &role, const Expr &warpgroup) {
  PlainLoop(role, warpgroup).run();
}

} // namespace attnc
