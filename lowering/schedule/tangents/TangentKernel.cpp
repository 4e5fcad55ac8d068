// A block takes one tile of queries through its keys, with six MMAs for each tile. While it works
// on K and dK, V and dV are on their way, and the other way round.
#include "lowering/schedule/builder/Budget.h"
#include "lowering/schedule/operands/MmaOperands.h"
#include "lowering/schedule/program/Dropout.h"
#include "lowering/schedule/tangents/Duals.h"
#include "lowering/schedule/tangents/Tangents.h"

#include <numbers>

namespace attnc {
namespace {

using tile::Combiner;
using tile::kMmaRows;

/// Each pair is a matrix and its tangent.
struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, const SoloConfig &config)
      : q{{{b, program, Role::Q, kMmaRows, config.stagesQueries},
           {b, program, Role::DQ, kMmaRows, config.stagesQueries}}},
        k{{{b, program, Role::K, 1, config.keys, q[0].depth.all},
           {b, program, Role::DK, 1, config.keys, q[0].depth.all}}},
        v{{{b, program, Role::V, 1, config.keys, tangentSlicesOf(program).width},
           {b, program, Role::DV, 1, config.keys, tangentSlicesOf(program).width}}},
        tables(b, program, 1), diagonals(b, program, config.shape()),
        staging(b.words("output", tile::kWarpgroupWarps * 128)) {}

  std::array<MmaHeld, 2> q;
  std::array<MmaStream, 2> k, v;
  ScoreTables tables;
  Diagonals diagonals;
  Value staging;
};

class TangentKernel {
public:
  TangentKernel(ModuleOp module, const TangentWork &work, Formulas &host)
      : b(module, "forward", host), work(work), program(work.program), config(work.config),
        slices(tangentSlicesOf(program)), shared(b, program, config),
        logits(b, program, Direction::Tangents, attn::Axis::Q, shared.tables, shared.diagonals) {}

  Kernel build() {
    b.kernel.setResidents(config.residents);
    b.role("compute", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
      WorkOrder::Place place = work.order.place(b, b.blockId());
      item = work.order.item(b, place, place.column / slices.count);
      item.part = place.column % slices.count;
      item.kvHead = item.head / b.arg32(groupSize(b.host));
      b.when(item.rows > 0, {}, [&] { attend(); });
    });
    return b.finish(Kernel::Stage::Attention, work.order.items, false);
  }

private:
  KernelBuilder b;
  const TangentWork &work;
  const Program &program;
  const SoloConfig &config;
  Slices slices;
  SharedMemory shared;
  Logits logits;
  WorkItem item;

  Softmax softmax;
  /// The tangent of the softmax's sum, and the estimate of dLSE that `dOutput` has subtracted. If
  /// that waited for the end, a part of dW that a row shares would swamp the rest in 16 bits.
  Expr moment, centre;
  Expr output, dOutput;

  Rows rows() {
    return Rows::of(b, b.i32(0), work.plan.siteOf(item.sequence, item.head), item.firstRow,
                    kMmaRows);
  }
  Expr row() { return item.firstRow + b.rows(kMmaRows); }

  void copy(const std::array<MmaStream, 2> &streams, const TileQueue::Tile &tile,
            const Expr &firstColumn = 0) {
    for (const MmaStream &stream : streams)
      stream.copy(0, item.sequence, item.kvHead, tile.firstColumn, tile.columns, firstColumn);
  }

  /// Q x K' and its tangent. `meanwhile` needs neither.
  Exprs multiplyKeys(function_ref<void()> meanwhile) {
    if (config.onWgmma) {
      auto issue = [&](size_t query, size_t key, Value sum = {}) {
        return b.matmul({shared.q[query].buffer(), b.i32(0)}, {shared.k[key].buffer, b.i32(0)},
                        true, sum);
      };
      Value products = issue(0, 0), tangents = issue(0, 1, issue(1, 0));
      meanwhile();
      return {b.wait(products), b.wait(tangents)};
    }
    meanwhile();
    auto multiply = [&](size_t query, size_t key) {
      return shared.q[query].multiply(item.sequence, item.head, row(), rows().isReal, shared.k[key],
                                      0);
    };
    return {multiply(0, 0), multiply(1, 0) + multiply(0, 1)};
  }

  void multiplyValues(Expr weights, Expr dWeights) {
    weights = weights.to(program.dtype());
    dWeights = dWeights.to(program.dtype());
    if (!config.onWgmma) {
      output = shared.v[0].addWeighted(output, weights, 0);
      dOutput = shared.v[1].addWeighted(shared.v[0].addWeighted(dOutput, dWeights, 0), weights, 0);
      return;
    }
    auto issue = [&](const Expr &lhs, size_t value, Value sum) {
      return b.matmul({lhs}, {shared.v[value].buffer, b.i32(0)}, false, sum);
    };
    Value sums = issue(weights, 0, output),
          tangents = issue(weights, 1, issue(dWeights, 0, dOutput));
    output = b.wait(sums);
    dOutput = b.wait(tangents);
  }

  struct Step {
    Softmax::Step own;
    /// The tangents of the weights, and of what each pair adds to its row's sum.
    Expr dWeights, dShares;
  };

  Step weigh(const Logits::Tile &tile, const Duals &duals) {
    auto visible = [&](const Expr &values) { return logits.hide(tile, values, 0); };
    if (program.isUnnormalized())
      return {{visible(duals.last)}, visible(duals.dLast)};
    if (program.weighing() == attn::Weighing::Normalized) {
      auto [scale, correction] = softmax.advanceByMagnitudes(b, visible(duals.first));
      return {{visible(duals.last) * scale, correction},
              visible(duals.dLast) * scale,
              visible(duals.dFirst) * scale};
    }
    auto [shares, correction] = softmax.advance(b, logits.hide(tile, duals.first), logits.factor());
    // A hidden pair's gate and tangents may be anything.
    auto weighted = [&](const Expr &x) { return select(equal(shares, 0), 0, shares * x); };
    Expr dShares = weighted(duals.dFirst * logits.factor());
    if (program.isSoftmax())
      return {{shares, correction}, dShares, dShares};
    return {{weighted(duals.last), correction},
            weighted(fma(duals.last, duals.dFirst, duals.dLast)),
            dShares};
  }

  /// Moves the sums to the new running maximum and centre, and gives the tile's centred dW.
  Expr recentre(const Step &step) {
    if (program.isUnnormalized())
      return step.dWeights;
    const Expr &correction = step.own.correction;
    moment = fma(moment, correction, b.reduceRows(Combiner::Add, step.dShares));
    Expr total = b.reduceRows(Combiner::Add, softmax.sum);
    Expr previous =
        std::exchange(centre, select(total < 0x1p-100, 0, moment * approximateReciprocal(total)));
    output = output * correction;
    dOutput = fma(output, previous - centre, dOutput * correction);
    return fma(step.own.weights, -centre, step.dWeights);
  }

  void takeTile(const TileQueue &queue, ArrayRef<Expr> rowTerms, const Dropout::Stream &stream) {
    config.awaitTile(b);
    copy(shared.v, queue[0], item.part * slices.width);
    auto [firstKey, keys, isPartial] = queue[0];
    Logits::Tile tile{{&b, rows(), firstKey, config.keys},
                      Exprs(rowTerms),
                      b.i32(0),
                      logits.flagsOf(isPartial, keys < config.keys),
                      [&] { return rows(); }};
    Dropout dropout;
    Exprs products = multiplyKeys([&] {
      logits.prepare(tile);
      dropout = {program, tile, stream};
    });
    config.awaitTile(b);
    copy(shared.k, queue[1]);

    Step step =
        weigh(tile, Duals::from(logits.onScores(tile, products[0], products[1],
                                                [&](Inliner &score, ArrayRef<Expr> v) {
                                                  return Duals::ofScore(b, program, score, v[0]);
                                                })));
    Expr dWeights = recentre(step);
    multiplyValues(dropout.apply(step.own.weights), dropout.apply(dWeights));
  }

  void attend() {
    for (const MmaHeld &held : shared.q)
      if (held.staged)
        held.staged->copy(0, item.sequence, item.head, item.firstRow, item.rows);
    TileQueue queue(b, work.plan, item, 2);
    copy(shared.k, queue[0]);
    shared.tables.fill(b.i32(0), rows().site);
    Exprs rowTerms = logits.rowTerms(rows());
    Dropout::Stream stream = Dropout::streamOf(b, program, rows().site);

    softmax = Softmax::ofNothing(b, kMmaRows, false);
    // A weight of 0 may have a tangent, so given weights need a scale before any is positive.
    if (program.isUnnormalized() || program.weighing() == attn::Weighing::Normalized)
      softmax.runningMax =
          b.splat(b.f32(program.isUnnormalized() ? 0 : -100 * std::numbers::ln2), kMmaRows, 1);
    moment = centre = b.splat(b.f32(0), kMmaRows, 1);
    output = dOutput = b.splat(b.f32(0), kMmaRows, slices.width);
    SmallVector<Expr *> carried = queue.state();
    carried.append(softmax.state());
    carried.append({&moment, &centre, &output, &dOutput});
    b.forRange(0, item.tiles, carried, [&](const Expr &step) {
      takeTile(queue, rowTerms, stream);
      queue.advance(step);
    });
    b.awaitCopies();
    store();
  }

  void store() {
    Rows own = rows();
    TangentRows sums(b, program, own.site, row(), b.reduceRows(Combiner::Add, softmax.sum), moment,
                     softmax.runningMax * logits.factor());
    Expr factor = sums.normaliser * Dropout::factor(b, program), mean = output * factor;
    for (auto [result, values] : {std::pair(Role::Out, mean),
                                  {Role::DOut, fma(mean, centre - sums.dLse, dOutput * factor)}})
      slices.store(b, program.dtype(), item.part, values,
                   rowAddress(b, result, item.sequence, item.head, row()), own.isReal,
                   shared.staging);
    sums.storeLse(b, own.site, row(), own.isReal);
  }
};

} // namespace

Kernel buildTangentKernel(ModuleOp module, const TangentWork &work, Formulas &host) {
  return TangentKernel(module, work, host).build();
}

int64_t sharedBytesOfTangents(const Program &program, const SoloConfig &config) {
  return totalOf(measureShared(program.dtype().getContext(),
                               [&](KernelBuilder &b) { SharedMemory memory(b, program, config); }));
}

} // namespace attnc
