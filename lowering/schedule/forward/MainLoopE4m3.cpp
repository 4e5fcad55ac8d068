// Tensor cores sum E4M3 in fewer bits than f32 has, so each tile's P x V starts from zero and is
// added to the output in f32. A warpgroup takes one MMA at a time, so that this sum and the scores
// share their registers, and warpgroups ping-pong at the exponentials.
#include "lowering/schedule/forward/MainLoop.h"

namespace attnc {

namespace {

using tile::Combiner;

class LoopE4m3 : public ForwardLoop {
public:
  using ForwardLoop::ForwardLoop;

  void run() const {
    pingPong.start();
    Expr number = b.i32(0), step = b.i32(0);
    auto takeItem = [&] {
      State state = open(number, step);
      state.softmax = Softmax::ofNothing(b, config.warpgroupRows(), true);
      state.output = noOutput();
      Expr end = step + queue[number].tiles;
      b.whileLoop(
          state.ofTile(), [&] { return state.step < end; },
          [&] { takeTile(state, equal(state.step + 1, end)); });
      closeQueries(state);
      finish(state, state.output);
      step = state.step;
      number = number + 1;
    };
    b.whileLoop({&number, &step}, [&] { return queue.awaitItem(number); }, takeItem);
  }

private:
  /// A tile's weights as the tensor cores take them, and the softmax after them.
  struct Weighed {
    Softmax softmax;
    Softmax::Step step;

    SmallVector<Expr *> fields() {
      SmallVector<Expr *> all = softmax.state();
      all.append({&step.weights, &step.correction});
      return all;
    }
  };

  Weighed either(const Expr &condition, function_ref<Weighed()> body,
                 function_ref<Weighed()> otherwise) const {
    auto valuesOf = [](Weighed weighed) {
      return Exprs(llvm::make_pointee_range(weighed.fields()));
    };
    Exprs values = b.choose(
        condition, [&] { return valuesOf(body()); }, [&] { return valuesOf(otherwise()); });
    Weighed chosen;
    for (auto [field, value] : llvm::zip_equal(chosen.fields(), values))
      *field = value;
    return chosen;
  }

  /// The delay is always 0, but makes ptxas finish the maximum first.
  void awaitTurn(const Softmax &softmax) const {
    if (config.warpgroups() > 1)
      pingPong.acquire(b.any(softmax.peak < softmax.runningMax).i32());
  }

  Weighed rounded(const KeyTile &tile, const Softmax &softmax, const Softmax::Step &step) const {
    return {softmax, {operandOf(tile, step.weights), step.correction}};
  }

  Weighed weighAnyTile(const State &state, const KeyTile &tile, const Scales::Products &products,
                       bool awaitsTurn) const {
    Expr all = scales.logitsOf(products), factor = factorOf(state);
    Softmax followed = state.softmax;
    Expr previous = followed.followTile(b.reduceRows(Combiner::Max, all), factor);
    if (awaitsTurn)
      awaitTurn(followed);
    auto weigh = [&](bool hasSizes) {
      Softmax softmax = followed;
      Softmax::Step step = softmax.weighInE4m3(b, all, factor, previous);
      if (hasSizes)
        softmax.applySizes(b, step,
                           scales.timesValueSizes(step.weights, products.item(), tile.pairs));
      return rounded(tile, softmax, step);
    };
    return either(
        scales.isUneven(products.keyScales), [&] { return weigh(true); },
        [&] { return weigh(false); });
  }

  /// In a full and even tile, a thread has one scale for each run of keys. It then takes the
  /// maximum of the products as they are, and does all else between the exponentials.
  Weighed weighUsualTile(const State &state, const KeyTile &tile,
                         const Scales::Products &products) const {
    Expr factor = factorOf(state), largest;
    for (int64_t first = 0; first < config.tiles.blockN; first += shared.keysPerScale) {
      auto ofThreads = [&](const Expr &all) {
        return b.reduceRows(Combiner::Max, b.slice(all, first, shared.keysPerScale), 4);
      };
      Expr ofRun = ofThreads(products.qk).f32() * ofThreads(products.keyScales);
      largest = largest.isNull() ? ofRun : max(largest, ofRun);
    }
    Softmax softmax = state.softmax;
    Expr previous = softmax.followTile(b.reduceRows(Combiner::Max, largest), factor);
    Expr isRare = unequal(tile.pairs.flags, 0) | b.any(softmax.isHuge(factor));
    awaitTurn(softmax);
    return either(
        isRare, [&] { return weighAnyTile(state, tile, products, false); },
        [&] {
          Softmax::Step step =
              softmax.weighInE4m3(b, products.qk.f32(), factor, previous, products.keyScales);
          return rounded(tile, softmax, step);
        });
  }

  void takeTile(State &state, const Expr &isLastOfItem) const {
    KeyTile tile = awaitKeys(state, nullptr, isLastOfItem);
    Scales::Products products = awaitProducts(state, tile, multiplyKeys(state));
    auto [softmax, step] = program.score ? weighAnyTile(state, tile, products, true)
                                         : weighUsualTile(state, tile, products);
    if (config.warpgroups() > 1)
      pingPong.release(b.any(softmax.sum < 0).i32());

    int64_t columns = config.valueColumns(program) / config.valueParts;
    Exprs parts;
    for (int64_t part = 0; part < config.valueParts; ++part) {
      Expr ofTile = b.wait(multiplyValues(step.weights, state.step, nullptr, part));
      parts.push_back(fma(b.slice(state.output, part * columns, columns), step.correction, ofTile));
      tile::PinOp::create(b, parts.back());
    }
    releaseValues(state.step);
    state.softmax = softmax;
    state.output = b.join(parts);
    state.step = state.step + 1;
  }
};

} // namespace

void runForwardLoopE4m3(const ForwardRole &role, const Expr &warpgroup) {
  LoopE4m3(role, warpgroup).run();
}

} // namespace attnc
