// A block takes 64 queries through their keys: once for their sums, unless the caller's LSE will
// do, and once more for their entropy.
#include "lowering/schedule/builder/Budget.h"
#include "lowering/schedule/program/Softmax.h"
#include "lowering/schedule/statistics/TileWeights.h"

#include <numbers>

namespace attnc {
namespace {

using std::numbers::ln2;
using std::numbers::log2e;
using tile::Combiner;
using tile::kMmaRows;

class RowKernel {
public:
  RowKernel(ModuleOp module, const StatisticsWork &work, Formulas &host)
      : b(module, "rows", host), program(work.program), config(work.config), weights(b, work) {}

  Kernel build() {
    Host tiles = ceilDiv(b.host[Quantity::QLen], kMmaRows), heads = b.host[Quantity::Heads];
    b.kernel.setResidents(config.residents);
    b.role("compute", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
      b.joinChain();
      Expr column = b.blockId() / b.arg32(tiles);
      sequence = Sequence::load(b, column / b.arg32(heads), program.storage());
      head = column % b.arg32(heads);
      // From the last, since later queries tend to see more keys.
      queries.first = (b.arg32(tiles - 1) - b.blockId() % b.arg32(tiles)) * kMmaRows;
      queries.count = min(sequence.q.length - queries.first, kMmaRows);
      b.when(queries.count > 0, {}, [&] { takeRows(); });
    });
    return b.finish(Kernel::Stage::Attention, b.host[Quantity::Batch] * heads * tiles, true);
  }

private:
  KernelBuilder b;
  const Program &program;
  const SoloConfig &config;
  TileWeights weights;
  Sequence sequence;
  Expr head;
  Span queries;

  TileWeights::Place placeOf(const Expr &tile) {
    Expr first = tile * config.keys;
    return {sequence,
            head,
            head / b.arg32(groupSize(b.host)),
            queries,
            {first, min(sequence.kv.length - first, config.keys)}};
  }
  Rows rows() { return weights.rowsOf(placeOf(b.i32(0))); }
  Expr row() { return queries.first + b.rows(kMmaRows); }
  Expr sink() { return Logits::sink(b, program, rows().site, head, row()); }

  void sweep(KernelBuilder::Carried carried,
             function_ref<void(const TileWeights::Visited &)> visit) {
    Expr tiles = ceilDiv(sequence.kv.length, config.keys);
    TileWeights::Walk(weights, tiles, [&](const Expr &tile) {
      return placeOf(tile);
    }).takeUntil(tiles, carried, visit);
  }

  Expr loadLse(const Expr &step) {
    return b.load(rowAddress(b, Role::Lse, sequence, head, queries.first + step),
                  (step < queries.count) & (b.arg32(b.host[Role::Lse].given()) > 0), b.f32(0));
  }

  /// Every warp looks at all rows, so all agree.
  Expr needsSums() {
    Expr needs = equal(b.arg32(b.host[Role::Lse].given()), 0);
    for (int64_t first = 0; first < kMmaRows; first += tile::kWarpThreads) {
      Expr lse = loadLse(first + b.warpLanes());
      needs = needs | b.any((abs(lse) * log2e > Softmax::kLargestShift) & unequal(lse, -HUGE_VAL));
    }
    return needs;
  }

  RowBase findSums() {
    Softmax softmax = Softmax::ofNothing(b, kMmaRows, false);
    sweep(softmax.state(), [&](const TileWeights::Visited &visited) {
      softmax.advance(weights.logits, visited.tile, visited.qk);
    });
    Expr largest = softmax.runningMax * weights.logits.factor(), ofSink = sink();
    Expr base = ofSink.isNull() ? largest : max(largest, ofSink);
    base = select(equal(base, -HUGE_VAL), 0, base);
    Expr rest = Softmax::ofRowSums(b, b.reduceRows(Combiner::Add, softmax.sum), largest - base,
                                   ofSink.isNull() ? ofSink : ofSink - base)
                    .lse;
    return {select(isNan(rest), rest, base), select(equal(rest, -HUGE_VAL), rest, rest * -log2e)};
  }

  /// In bits, and negated.
  static Expr entropyTerm(const Expr &share, const Expr &exponent) {
    return share * max(exponent, -256);
  }

  void storeEntropy(const RowBase &ofRows) {
    Expr sum = b.splat(b.f32(0), kMmaRows, 4);
    sweep({&sum}, [&](const TileWeights::Visited &visited) {
      auto add = [&](bool isRare) {
        TileWeights::Weights found = weights.weightsOf(visited, ofRows, isRare);
        Expr terms = entropyTerm(found.share, found.exponent);
        terms = isRare ? weights.logits.hide(visited.tile, terms, 0) : terms;
        sum = sum + b.reduceRows(Combiner::Add, terms, 4);
      };
      b.when(
          unequal(visited.tile.flags, 0) | b.any(ofRows.isHuge()), {&sum}, [&] { add(true); },
          [&] { add(false); });
    });
    sum = b.reduceRows(Combiner::Add, sum);
    if (Expr ofSink = sink(); !ofSink.isNull()) {
      Expr exponent = ofRows.exponentOf(ofSink);
      sum = sum + entropyTerm(approximate<math::Exp2Op>(exponent), exponent);
    }
    sum = sum * -ln2;
    b.store(max(sum, 0) + sum * 0, rowAddress(b, Role::Entropy, sequence, head, row()),
            rows().isReal);
  }

  void takeRows() {
    if (program.isUnnormalized())
      return RowBase{b.f32(0), b.f32(0)}.store(b, rows());
    Expr lse = loadLse(b.rows(kMmaRows)), isEmpty = equal(lse, -HUGE_VAL);
    RowBase ofRows{select(isEmpty, 0, lse), select(isEmpty, lse, 0)};
    b.when(needsSums(), {&ofRows.base, &ofRows.shift}, [&] { ofRows = findSums(); });
    ofRows.store(b, rows());
    b.when(b.arg32(b.host[Role::Entropy].given()) > 0, {}, [&] { storeEntropy(ofRows); });
  }
};

} // namespace

Kernel buildRowKernel(ModuleOp module, const StatisticsWork &work, Formulas &host) {
  return RowKernel(module, work, host).build();
}

int64_t sharedBytesOfRowKernel(const Program &program, const SoloConfig &config) {
  return totalOf(measureShared(program.dtype().getContext(),
                               [&](KernelBuilder &b) { WeightMemory memory(b, program, config); }));
}

} // namespace attnc
