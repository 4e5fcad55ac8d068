// FlashAttention-3's loop. Warpgroups ping-pong at the tensor cores, and P x V of one tile is
// issued together with Q x K' of the next. The stream of tiles runs on from one item into the next,
// so the tensor cores never drain between items.
#include "lowering/schedule/forward/MainLoop.h"

namespace attnc {

namespace {

class Loop16Bit : public ForwardLoop {
public:
  using ForwardLoop::ForwardLoop;

  void run() const {
    b.when(queue.awaitItem(b.i32(0)), {}, [&] {
      pingPong.start();
      State state = begin(b.i32(0), nullptr);
      auto finishTiles = [&] {
        Expr end = state.step + queue[state.number].tiles - 1;
        b.whileLoop(
            state.ofTile(), [&] { return uniformly(state.step < end); },
            [&] {
              State previous = state;
              state.output = takeTile(state, &previous, equal(state.step + 1, end));
            });
        closeQueries(state);
        return queue.awaitItem(state.number + 1);
      };
      b.whileLoop(state.all(), finishTiles, [&] {
        State previous = state;
        State next = begin(state.number + 1, &previous);
        for (auto [to, from] : llvm::zip(state.all(), next.all()))
          *to = *from;
      });
      fenceGathered(&state);
      finish(state, b.wait(multiplyWeights(state)));
    });
  }

private:
  /// Where tiles ascend under a mask, a bias like ALiBi would move the running maximum in most. A
  /// split has no place for its largest logit but that maximum.
  bool rescalesLazily() const {
    return program.isSoftmax() && !(program.givesMaxScores() && program.decodes()) &&
           (!program.score || !program.mask || plan.descends);
  }

  /// With no running maximum, ptxas takes the loop for divergent, and copies Q's descriptors to
  /// uniform registers before each MMA. A vote on its condition prevents that.
  Expr uniformly(const Expr &condition) const {
    return program.isUnnormalized() ? b.any(b.splat(condition, config.warpgroupRows(), 1))
                                    : condition;
  }

  Value multiplyWeights(const State &state) const {
    return multiplyValues(state.weights, state.step - 1, state.output);
  }

  /// Starts an item with its first tile, and meanwhile finishes the previous one.
  State begin(const Expr &number, const State *previous) const {
    State state = open(number, previous ? previous->step : b.i32(0));
    Expr output = takeTile(state, previous, equal(queue[number].tiles, 1));
    if (previous)
      finish(*previous, output);
    state.output = noOutput();
    return state;
  }

  /// Gives the output of `previous`, which is the same item a tile earlier, or the item before. It
  /// is null only at the block's very first tile.
  Expr takeTile(State &state, const State *previous, const Expr &isLastOfItem) const {
    KeyTile tile = awaitKeys(state, previous, isLastOfItem);
    Expr output;
    if (previous) {
      output = advance(state, *previous, tile);
    } else {
      Scales::Products products = awaitProducts(state, tile, multiplyKeys(state));
      state.weights = operandOf(tile, scales.advance(state.softmax, products).weights);
    }
    if (program.givesMaxScores() && rescalesLazily() && state.softmax.heaviest.isNull())
      state.softmax.heaviest = b.splat(b.f32(1), config.warpgroupRows(), 4);
    state.step = state.step + 1;
    return output;
  }

  Expr advance(State &state, const State &previous, KeyTile &tile) const {
    pingPong.acquire();
    Value scores = multiplyKeys(state), pending = multiplyWeights(previous);
    pingPong.release();
    auto awaitOutput = [&] {
      Expr output = b.wait(pending);
      releaseValues(previous.step - 1);
      return output;
    };

    bool isSameItem = !state.isAtFirstTile();
    Scales::Products products = awaitProducts(state, tile, scores);
    if (isSameItem && rescalesLazily())
      return advanceLazily(state, tile, products, awaitOutput);
    Softmax::Step step = scales.advance(state.softmax, products);
    Expr output = awaitOutput();
    state.weights = operandOf(tile, step.weights);
    return step.corrected(output);
  }

  Expr advanceLazily(State &state, const KeyTile &tile, const Scales::Products &products,
                     function_ref<Expr()> awaitOutput) const {
    Type element = program.elementOf(Role::V);
    auto round = [&](const Expr &exact) { return tile.dropout.apply(exact).to(element); };
    auto anywhere = [&](const Expr &exact) {
      return tile.dropout.applyAnywhere(exact).to(element);
    };
    auto exactly = [&] { return scales.logitsOf(products); };
    Softmax::Again again{anywhere, tile.dropout.isWrong};
    Softmax::Guess guess;
    // Integers are then converted between the exponentials, with no branch before those.
    bool guesses = program.isQuantised() && !program.score;
    if (guesses)
      guess = {products.keyScales, unequal(tile.pairs.flags, 0), exactly};
    Expr all = guesses ? products.qk.f32() : exactly();
    Expr factor = factorOf(state), output = awaitOutput();
    state.weights = state.softmax.advanceLazily(b, all, factor, {&output}, round, again, guess);
    return output;
  }
};

} // namespace

void runForwardLoop16Bit(const ForwardRole &role, const Expr &warpgroup) {
  Loop16Bit(role, warpgroup).run();
}

} // namespace attnc
