// FlashAttention-3's loop. Warpgroups ping-pong at the tensor cores, and each runs its softmax
// while its own P x V is in flight.
#include "lowering/schedule/forward/MainLoop.h"

namespace attnc {

namespace {

class Loop16Bit : public ForwardLoop {
public:
  using ForwardLoop::ForwardLoop;

private:
  PingPong pingPong() const override { return {b, warpgroup, config.warpgroups()}; }

  /// Where tiles ascend under a mask, a bias like ALiBi would move the running maximum in most.
  bool rescalesLazily() const { return !program.score || !program.mask || plan.descends; }

  ScaledLogits awaitLogits(const State &state, KeyTile &tile, Value scores) const {
    prepare(state, tile);
    Expr keyScales = keyScalesOf(state), qk = b.wait(scores);
    releaseKeys(state, tile);
    return logitsOf(state, tile, qk, keyScales);
  }

  Expr awaitOutput(const State &previous, Value pending) const {
    Expr output = b.wait(pending);
    releaseValues(previous);
    return output;
  }

  void start(State &state, KeyTile &tile) const override {
    Expr logits = awaitLogits(state, tile, multiplyKeys(state)).whole();
    state.weights = operandOf(tile, state.softmax.advance(b, logits, factorOf(state)).weights);
  }

  Expr advance(State &state, const State &previous, KeyTile &tile) const override {
    pingPong().acquire();
    Value scores = multiplyKeys(state);
    Value pending = multiplyValues(previous, previous.output);
    pingPong().release();

    bool isSameItem = !state.isAtFirstTile();
    ScaledLogits scaled = awaitLogits(state, tile, scores);
    Expr factor = factorOf(state);
    if (isSameItem && rescalesLazily()) {
      Expr output = awaitOutput(previous, pending);
      Type element = program.elementOf(Role::V);
      auto round = [&](const Expr &exact) { return tile.dropout.apply(exact).to(element); };
      auto again = [&](const Expr &exact) { return tile.dropout.applyAnywhere(exact).to(element); };
      state.weights = state.softmax.advanceLazily(b, scaled.logits, factor, {&output}, round,
                                                  {again, tile.dropout.isWrong}, scaled.keyScales);
      return output;
    }
    auto [weights, correction] = state.softmax.advance(b, scaled.whole(), factor);
    Expr output = awaitOutput(previous, pending);
    state.weights = operandOf(tile, weights);
    return isSameItem ? output * correction : output;
  }

  Expr drain(const State &state) const override {
    return b.wait(multiplyValues(state, state.output));
  }
};

} // namespace

void runForwardLoop16Bit(const ForwardRole &role, const Expr &warpgroup) {
  Loop16Bit(role, warpgroup).run();
}

} // namespace attnc
