// Tensor cores sum E4M3 in fewer bits than f32 has, so each tile's P x V starts from zero and is
// added to the output in f32. Its registers are freed before the softmax, so it is issued first.
// Exponentials are then scarcer than the tensor cores, and warpgroups ping-pong at those.
#include "lowering/schedule/forward/MainLoop.h"

namespace attnc {

namespace {

using tile::Combiner;

class LoopE4m3 : public ForwardLoop {
public:
  using ForwardLoop::ForwardLoop;

private:
  PingPong pingPong() const override { return {b, warpgroup, config.warpgroups()}; }

  Expr awaitOutput(const State &state, Value pending) const {
    return fma(state.output, state.correction, b.wait(pending));
  }

  /// The delay is always 0, but makes ptxas finish the maximum first.
  void awaitTurn(const Softmax &softmax) const {
    if (config.warpgroups() > 1)
      pingPong().acquire(b.any(softmax.peak < softmax.runningMax).i32());
  }

  void takeStep(State &state, const KeyTile &tile, const Softmax::Step &step) const {
    state.weights = operandOf(tile, step.weights);
    state.correction = step.correction;
  }

  /// Runs one of two ways to weigh a tile.
  void either(State &state, const Expr &condition, function_ref<void()> body,
              function_ref<void()> otherwise) const {
    State before = state;
    auto fieldsOf = [&] {
      SmallVector<Expr *> fields = state.softmax.state();
      fields.append({&state.weights, &state.correction});
      llvm::erase_if(fields, [](const Expr *field) { return field->isNull(); });
      return fields;
    };
    auto resultsOf = [&](function_ref<void()> way) {
      state = before;
      way();
      return llvm::map_to_vector<4>(fieldsOf(), [](const Expr *field) { return *field; });
    };
    Exprs results =
        b.choose(condition, [&] { return resultsOf(body); }, [&] { return resultsOf(otherwise); });
    for (auto [field, result] : llvm::zip_equal(fieldsOf(), results))
      *field = result;
  }

  void weighAnyTile(State &state, const KeyTile &tile, const Expr &qk, const Expr &keyScales,
                    bool awaitsTurn) const {
    Softmax &softmax = state.softmax;
    Expr all = logitsOf(state, tile, qk, keyScales).whole();
    Expr previous = softmax.followTile(b.reduceRows(Combiner::Max, all), factorOf(state));
    if (awaitsTurn)
      awaitTurn(softmax);
    auto weigh = [&] { return softmax.weighInE4m3(b, all, factorOf(state), previous); };
    auto withSizes = [&] {
      Softmax::Step step = weigh();
      softmax.applySizes(b, step, scales.valueSizes(queue[state.number], tile.pairs));
      takeStep(state, tile, step);
    };
    either(state, scales.isUneven(keyScales), withSizes, [&] { takeStep(state, tile, weigh()); });
  }

  /// In a full and even tile, a thread has one scale. It then takes the maximum of the integers,
  /// three at a time, and does all else between the exponentials.
  void weighUsualTile(State &state, const KeyTile &tile, const Expr &qk,
                      const Expr &keyScales) const {
    Expr factor = factorOf(state), scale = b.reduceRows(Combiner::Max, keyScales, 4);
    Softmax usual = state.softmax;
    Expr previous = usual.followTile(
        b.reduceRows(Combiner::Max, b.reduceRows(Combiner::Max, qk, 4).f32() * scale), factor);
    Expr isRare = unequal(tile.pairs.flags, 0) | b.any(usual.isHuge(factor) | ~(scale > 0));
    awaitTurn(usual);
    either(
        state, isRare, [&] { weighAnyTile(state, tile, qk, keyScales, false); },
        [&] {
          state.softmax = usual;
          takeStep(state, tile,
                   state.softmax.weighInE4m3(b, qk.f32(), factor, previous, keyScales));
        });
  }

  void takeWeights(State &state, KeyTile &tile, Value scores) const {
    Expr keyScales = keyScalesOf(state);
    prepare(state, tile);
    Expr qk = b.wait(scores);
    releaseKeys(state, tile);
    if (state.isAtFirstTile() || program.score || shared.keysPerScale < config.tiles.blockN)
      weighAnyTile(state, tile, qk, keyScales, true);
    else
      weighUsualTile(state, tile, qk, keyScales);
    if (config.warpgroups() > 1)
      pingPong().release(b.any(state.softmax.sum < 0).i32());
  }

  void start(State &state, KeyTile &tile) const override {
    takeWeights(state, tile, multiplyKeys(state));
  }

  Expr advance(State &state, const State &previous, KeyTile &tile) const override {
    Value pending = multiplyValues(previous, nullptr);
    Value scores = multiplyKeys(state);
    Expr output = awaitOutput(previous, pending);
    releaseValues(previous);
    tile::PinOp::create(b, output);
    takeWeights(state, tile, scores);
    return output;
  }

  Expr drain(const State &state) const override {
    return awaitOutput(state, multiplyValues(state, nullptr));
  }

  void clearOutput(State &state) const override {
    ForwardLoop::clearOutput(state);
    state.correction = b.splat(b.f32(0), config.warpgroupRows(), 1);
  }
};

} // namespace

void runForwardLoopE4m3(const ForwardRole &role, const Expr &warpgroup) {
  LoopE4m3(role, warpgroup).run();
}

} // namespace attnc
