#include "lowering/schedule/backward/LearnedPasses.h"

#include "lowering/schedule/work/Work.h"

#include <numeric>

namespace attnc {
namespace {

using attn::Dependence;
using tile::Combiner;

class SumsByQueries : public PassSums {
public:
  SumsByQueries(KernelBuilder &b, const Program &program, const Logits &logits,
                const RowTotals &totals, const LearnedSums &sums)
      : b(b), program(program), logits(logits), totals(totals), sums(sums),
        reads(sums.route.byQueries) {}

  void open(const Rows &rows) override {
    Expr zero = b.splat(b.f32(0), rows.count(), 4);
    planes.assign(RowTotals::kPlanesOfRead, zero);
    for (Operation *read : reads)
      planes.append(RowTotals::kPlanesOfRead, variesInRow(read) ? zero : Expr());
    magnitudes.assign(sums.route.byKeys.size(), zero);
  }

  SmallVector<Expr *> state() override {
    SmallVector<Expr *> all;
    for (Expr &sum : llvm::concat<Expr>(planes, magnitudes))
      if (!sum.isNull())
        all.push_back(&sum);
    return all;
  }

  void take(const Logits::Tile &tile, const Expr &qk, const Expr &probabilities,
            Expr &gradients) override {
    // In the order of `state`.
    auto sumsOfTile = [&](bool isCareful) {
      Exprs tiles = {probabilities, gradients};
      auto addTerms = [&](Operation *read, ArrayRef<Expr> factors) {
        bool mayBeNan = isCareful && !matchPattern(slopeOf(read), m_Constant());
        for (const Expr &terms : timesSlopeOf(read, logits, tile, qk, factors))
          tiles.push_back(mayBeNan ? select(equal(probabilities, 0), 0, terms) : terms);
      };
      for (Operation *read : reads)
        if (variesInRow(read))
          addTerms(read, {probabilities, gradients});
      for (Operation *read : sums.route.byKeys) {
        addTerms(read, gradients);
        tiles.back() = abs(tiles.back());
      }
      for (Expr &terms : tiles)
        terms = b.reduceRows(Combiner::Add, terms, 4);
      return tiles;
    };
    Exprs ofTile = sumsOfTile(false);
    SmallVector<Expr *> mended(llvm::make_pointer_range(ofTile));
    mended.push_back(&gradients);
    b.when(isAnySpoilt(b, std::accumulate(ofTile.begin() + 2, ofTile.end(), ofTile[1])), mended,
           [&] {
             gradients = select(equal(probabilities, 0), 0, gradients);
             llvm::copy(sumsOfTile(true), ofTile.begin());
           });
    for (auto [sum, own] : llvm::zip_equal(state(), ofTile))
      *sum = *sum + own;
  }

  void close(const Rows &rows, const WorkItem &item) override {
    for (auto [read, magnitude] : llvm::zip(sums.route.byKeys, magnitudes))
      sums.measure(b, attn::parameterOf(read), magnitude * logits.factor());
    for (Expr &plane : planes)
      if (!plane.isNull())
        plane = b.reduceRows(Combiner::Add, plane);
    for (auto [index, read] : llvm::enumerate(reads)) {
      if (variesInRow(read))
        continue;
      Exprs own = map({rows.position, planes[0], planes[1]}, [&](ArrayRef<Expr> v) {
        Inliner score(b, program, program.score, rows.site, rows.site.pair(rows.head, v[0], {}));
        Expr slope = select(equal(v[1], 0), 0, score.value(slopeOf(read)));
        return Exprs{v[1] * slope, v[2] * slope};
      });
      llvm::copy(own, planes.begin() + (1 + index) * RowTotals::kPlanesOfRead);
    }
    Deltas::Queries queries{item.sequence, item.head, item.firstRow,
                            rows.warpgroup * rows.count() + b.rows(rows.count())};
    for (auto [index, plane] : llvm::enumerate(planes))
      b.store(plane, totals.addressOf(b, queries, item.part, static_cast<int64_t>(index)), true);
  }

private:
  KernelBuilder &b;
  const Program &program;
  const Logits &logits;
  const RowTotals &totals;
  const LearnedSums &sums;
  ArrayRef<Operation *> reads;
  /// A read whose slope a whole row shares has none until the end.
  Exprs planes;
  /// Of the terms that the pass over keys will add.
  Exprs magnitudes;

  Value slopeOf(Operation *read) const {
    return resultsOf(program.score)[attn::slopeOf(read).value_or(0)];
  }
  bool variesInRow(Operation *read) const {
    return Dependence(*program.score).any(slopeOf(read), Dependence::OnKey | Dependence::OnScore);
  }
};

} // namespace

Exprs timesSlopeOf(Operation *read, const Logits &logits, const Logits::Tile &tile, const Expr &qk,
                   ArrayRef<Expr> tiles) {
  Value slope = resultsOf(read->getBlock())[attn::slopeOf(read).value_or(0)];
  if (APFloat constant(0.0F); matchPattern(slope, m_ConstantFloat(&constant)))
    return llvm::map_to_vector<4>(tiles,
                                  [&](const Expr &x) { return x * constant.convertToDouble(); });
  return logits.onScores(tile, qk, tiles, [&](Inliner &score, ArrayRef<Expr> v) {
    // `tile.reduce_rows` may fuse these products with its additions.
    return llvm::map_to_vector<4>(
        v, [&](const Expr &x) { return fusableProduct(x, score.value(slope)); });
  });
}

RowTotals::RowTotals(const Program &program, const LearnedSums &sums, const Deltas &deltas,
                     const Tiling &tiling, const Host &parts, const Host &reservedTiles,
                     Formulas &host, Regions &workspace)
    : program(program), sums(sums), deltas(deltas), host(host), tiles{tiling}, parts(parts),
      address(workspace.reserve(max(tiles.count(host), reservedTiles) *
                                (planes() * tiling.block * 4))) {}

std::unique_ptr<PassSums> RowTotals::sumsOfPass(KernelBuilder &b, const Logits &logits) const {
  return std::make_unique<SumsByQueries>(b, program, logits, *this, sums);
}

Expr RowTotals::addressOf(KernelBuilder &b, const Deltas::Queries &queries, const Expr &part,
                          int64_t plane) const {
  int64_t block = tiles.tiling.block;
  Expr tile = b.i32(part) * b.arg32(tiles.count(host)) +
              tiles.firstOf(b, queries.sequence, queries.head) + queries.first / block;
  return b.arg64(address) + tile.i64() * (planes() * block * 4) + (queries.steps * 4).i64() +
         plane * block * 4;
}

Kernel
RowTotals::forTiles(ModuleOp module, StringRef name,
                    function_ref<void(KernelBuilder &, const Deltas::Queries &)> body) const {
  KernelBuilder b(module, name, host);
  b.kernel.setResidents(2);
  addWarpRole(b, "tile of rows", tiles.count(host), [&](const Expr &unit, const Expr &) {
    HeadTiles::Tile tile = tiles.locate(b, unit);
    b.when((tile.rows > 0) & (tile.sequence.index < b.arg32(host[Quantity::Batch])), {}, [&] {
      body(b, {tile.sequence, tile.head, tile.firstRow, b.lanes(tiles.tiling.block)});
    });
  });
  return b.finish(Kernel::Stage::Attention, ceilDiv(tiles.count(host), kWarpsPerBlock), true);
}

Kernel RowTotals::buildCorrectingKernel(ModuleOp module) const {
  return forTiles(module, "correct_deltas", [&](KernelBuilder &b, const Deltas::Queries &queries) {
    Expr lse = Deltas::loadLse(b, queries), delta = deltas.loadDelta(b, queries);
    Exprs totals(planes(), (queries.steps * 0).f32());
    b.forRange(0, b.arg32(parts), llvm::to_vector(llvm::make_pointer_range(totals)),
               [&](const Expr &part) {
                 for (int64_t plane = 0; plane < planes(); ++plane)
                   totals[plane] =
                       totals[plane] + b.load(addressOf(b, queries, part, plane), true, b.f32(0));
               });
    Expr mass = totals[kWeights], gradients = totals[kGradients];
    if (Expr sink = Logits::sink(b, program, {queries.sequence, queries.head}, queries.head,
                                 queries.first + queries.steps);
        !sink.isNull()) {
      // A sink has no value, so its dP is 0.
      Expr weight = deltas.weightOf(b, queries, lse, sink);
      mass = mass + weight;
      gradients = gradients - weight * delta;
    }
    // With the exact delta, a row's dS sums to its dLSE.
    Expr error = select(RowStats::isWhole(mass, lse) & unequal(lse, -HUGE_VAL),
                        gradients / mass - Deltas::loadDLse(b, queries), 0);
    deltas.storeDelta(b, queries, delta + error, b.boolean(true));

    for (auto [index, read] : llvm::enumerate(sums.route.byQueries)) {
      auto first = static_cast<int64_t>(1 + index) * kPlanesOfRead;
      Expr terms = fma(-error, totals[first + kWeights], totals[first + kGradients]) *
                   Logits::factorOf(b, program);
      b.store(terms, addressOf(b, queries, 0, first), true);
      sums.measure(b, attn::parameterOf(read), LearnedSums::largestIn(b, terms));
    }
  });
}

void RowTotals::addAddingKernel(ModuleOp module, std::vector<Kernel> &kernels) const {
  auto addTerms = [&](KernelBuilder &b, const Deltas::Queries &queries) {
    Site site{queries.sequence, queries.head};
    for (auto [index, read] : llvm::enumerate(sums.route.byQueries)) {
      Expr terms = b.load(addressOf(b, queries, 0, static_cast<int64_t>(1 + index) * kPlanesOfRead),
                          true, b.f32(0));
      Expr units = (terms * sums.unitsOf(b, attn::parameterOf(read))).i64();
      Expr query = site.sequence.q.offset + queries.first;
      if (Dependence(*program.score).any(read->getResult(0), Dependence::OnQuery))
        query = query + queries.steps;
      else
        units = b.reduce(Combiner::Add, units);
      map({clampPosition(query), units}, [&](ArrayRef<Expr> v) {
        Inliner score(b, program, program.score, site, site.pair(site.head, v[0], {}));
        sums.add(b, read, score.values(read->getOperands()), v[1]);
        return Exprs();
      });
    }
  };
  if (!sums.route.byQueries.empty())
    kernels.push_back(forTiles(module, "add_learned_rows", addTerms));
}

} // namespace attnc
