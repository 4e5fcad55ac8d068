#include "lowering/schedule/backward/LearnedTerms.h"

namespace attnc {

using attn::Dependence;

Bins::Bins(KernelBuilder &b, const Program &program, const ScoreTables &tables,
           const WarpgroupShape &shape)
    : b(b), capacity(shape.rows + shape.columns) {
  for (attn::FetchOp fetch : program.scoreLoads(attn::Access::Table))
    if (fetch.getSlope())
      capacity = std::max(capacity, tables.wordsOf(fetch));
  capacity = shape.evenly(capacity);
  memory = b.words("bins", shape.warpgroups * 2 * capacity);
}

void Bins::clear(const Expr &warpgroup) const {
  b.write(0, memory, warpgroup * (2 * capacity) + b.lanes(2 * capacity));
  b.syncGroup(warpgroup);
}

// Shared memory adds only 32-bit integers by itself, so a bin is two words.
void Bins::pass(const Expr &warpgroup, const Expr &bins, const Expr &units, int64_t count,
                function_ref<void(Expr, Expr)> take) const {
  Expr low = warpgroup * (2 * capacity), high = low + capacity;
  map({bins, units}, [&](ArrayRef<Expr> v) {
    Expr old(b, tile::AddToWordOp::create(b, v[1].i32(), memory, low + v[0]));
    Expr carry = within(old + v[1].i32(), old);
    tile::AddToWordOp::create(b, (v[1] >> 32).i32() + carry.i32(), memory, high + v[0]);
    return Exprs();
  });
  b.syncGroup(warpgroup);
  Expr bin = b.lanesFor(count);
  Expr sum =
      (b.read(memory, high + bin).i64() << 32) | (b.read(memory, low + bin).i64() & UINT32_MAX);
  b.write(0, memory, low + bin);
  b.write(0, memory, high + bin);
  b.syncGroup(warpgroup);
  take(bin, sum);
}

LearnedTerms::LearnedTerms(KernelBuilder &b, const Program &program, const Logits &logits,
                           const ScoreTables &tables, const LearnedSums &sums)
    : b(b), program(program), logits(logits), tables(tables), sums(sums) {
  for (Operation *read : sums.route.inGeneral)
    reads[attn::parameterOf(read)].push_back(read);
}

double LearnedTerms::outputFactor() const {
  return cast<attn::ScoreOp>(program.score->getParentOp()).getOutputFactor().convertToDouble();
}

static Expr termOf(Inliner &score, Operation *read, const Expr &gradient) {
  Expr slope = score.result(attn::slopeOf(read).value_or(0));
  if (std::isfinite(slope.asConstantFloat().value_or(HUGE_VAL)))
    return gradient * slope;
  // Where the pair is hidden, the slope may be anything.
  return select(equal(gradient, 0), 0, gradient * slope);
}

Exprs LearnedTerms::noMagnitudes(int64_t rows) const {
  return any() ? Exprs(reads.size(), b.splat(b.f32(0), rows, 4)) : Exprs();
}

static bool isStep(Operation *op) { return isa<attn::StepOp>(op); }

void LearnedTerms::forEachStep(const Logits::Tile &tile, const Expr &qk, ArrayRef<Operation *> ops,
                               Known known, KernelBuilder::Carried carried,
                               function_ref<void(const Known &)> body) const {
  ArrayRef<Operation *> outside = ops.take_until(isStep);
  if (outside.size() == ops.size()) {
    body(known);
    return;
  }
  SmallVector<Value> results;
  for (Operation *op : outside)
    if (isa<scf::ForOp>(op))
      llvm::append_range(results, op->getResults());
  if (!results.empty()) {
    Exprs tiles = onScores(tile, qk, known, {},
                           [&](Inliner &score, ArrayRef<Expr>) { return score.values(results); });
    for (auto [value, result] : llvm::zip(results, tiles))
      known.emplace_back(value, result);
  }
  auto step = cast<attn::StepOp>(ops[outside.size()]);
  b.forRange(0, step.getCount(), carried, [&](const Expr &counter) {
    known.emplace_back(step, counter);
    forEachStep(tile, qk, ops.drop_front(outside.size() + 1), known, carried, body);
  });
}

Exprs LearnedTerms::onScores(const Logits::Tile &tile, const Expr &qk, const Known &known,
                             ArrayRef<Expr> extras, Logits::OnScore body) const {
  Exprs inputs(llvm::make_second_range(known));
  llvm::append_range(inputs, extras);
  return logits.onScores(tile, qk, inputs, [&](Inliner &score, ArrayRef<Expr> v) {
    for (auto [value, element] : llvm::zip(llvm::make_first_range(known), v))
      score.assume(value, element);
    return body(score, v.drop_front(known.size()));
  });
}

void LearnedTerms::measure(const Logits::Tile &tile, const Expr &qk, const Expr &gradients,
                           Exprs &magnitudes) const {
  for (auto [entry, magnitude] : llvm::zip(reads, magnitudes)) {
    auto addMagnitudes = [&](ArrayRef<Operation *> together, const Known &known) {
      Exprs terms = onScores(tile, qk, known, gradients, [&](Inliner &score, ArrayRef<Expr> v) {
        Expr sum;
        for (Operation *read : together)
          sum =
              sum.isNull() ? abs(termOf(score, read, v[0])) : sum + abs(termOf(score, read, v[0]));
        return Exprs{sum};
      });
      magnitude = magnitude + b.reduceRows(tile::Combiner::Add, terms[0], 4);
    };
    SmallVector<Operation *> outsideLoops;
    for (Operation *read : entry.second) {
      if (SmallVector<Operation *> ops = attn::sliceOfTerm(read); llvm::any_of(ops, isStep))
        forEachStep(tile, qk, ops, {}, {&magnitude},
                    [&](const Known &known) { addMagnitudes(read, known); });
      else
        outsideLoops.push_back(read);
    }
    if (!outsideLoops.empty())
      addMagnitudes(outsideLoops, {});
  }
}

void LearnedTerms::report(ArrayRef<Expr> magnitudes) const {
  for (auto [entry, magnitude] : llvm::zip(reads, magnitudes))
    sums.measure(b, entry.first, magnitude * outputFactor());
}

Exprs LearnedTerms::loadUnits() const {
  return llvm::map_to_vector<4>(
      reads, [&](const auto &entry) { return sums.unitsOf(b, entry.first) * outputFactor(); });
}

void LearnedTerms::add(const Logits::Tile &tile, const Expr &qk, const Expr &gradients,
                       ArrayRef<Expr> units, const Bins &bins) const {
  for (auto [entry, perOne] : llvm::zip(reads, units)) {
    for (Operation *read : entry.second) {
      forEachStep(tile, qk, attn::sliceOfTerm(read), {}, {}, [&](const Known &known) {
        Exprs terms = onScores(tile, qk, known, gradients, [&](Inliner &score, ArrayRef<Expr> v) {
          return Exprs{termOf(score, read, v[0]) * perOne};
        });
        addRead(tile, qk, known, read, terms[0], bins);
      });
    }
  }
}

/// Reduces as far as the way in which the read's index moves across the tile allows.
void LearnedTerms::addRead(const Logits::Tile &tile, const Expr &qk, const Known &known,
                           Operation *read, const Expr &terms, const Bins &bins) const {
  const Rows &rows = tile.rows;
  Site site = logits.withTables(rows.site, tile);
  auto assumeSteps = [&](Inliner &score) {
    for (const auto &[value, counter] : known)
      if (isStep(value.getDefiningOp()))
        score.assume(value, counter);
  };
  // Each bin stands for the pairs whose index is that of one pair.
  auto byPairs = [&](const Expr &numbers, const Expr &values, int64_t count,
                     function_ref<std::pair<Expr, Expr>(Expr)> pairOf) {
    bins.pass(rows.warpgroup, numbers, values.i64(), count, [&](const Expr &bin, const Expr &sum) {
      auto [row, column] = pairOf(bin);
      map({row, column, sum}, [&](ArrayRef<Expr> v) {
        Inliner score(b, program, program.score, site, site.pair(site.head, v[0], v[1]));
        assumeSteps(score);
        sums.add(b, read, score.values(read->getOperands()), v[2]);
        return Exprs();
      });
    });
  };
  auto byRows = [&](int64_t count) {
    byPairs(min(rows.position - rows.first, count - 1), b.reduceRows(tile::Combiner::Add, terms, 4),
            count, [&](const Expr &row) {
              return std::pair(clampPosition(rows.first + min(row, count - 1)), tile.positionOf(0));
            });
  };
  auto numbered = [&](function_ref<Expr(const Pairs::Element &)> number) {
    return tile.map({}, [&](const Pairs::Element &element) { return Exprs{number(element)}; })
        .front();
  };

  Dependence dependence(*program.score);
  Value value = read->getResult(0);
  auto fetch = dyn_cast<attn::FetchOp>(read);
  auto byElements = [&](const Logits::Tile &of) {
    onScores(of, qk, known, terms, [&](Inliner &score, ArrayRef<Expr> v) {
      sums.add(b, read, score.values(read->getOperands()), v[0].i64());
      return Exprs();
    });
  };
  // A tile of lists has several heads, and keys in no pattern, so it has no bins.
  if (site.listed) {
    if (dependence.any(value, Dependence::OnKey | Dependence::OnScore))
      return byElements(tile);
    // Each thread of a quad adds its own part of a row.
    map({rows.head, rows.position, b.reduceRows(tile::Combiner::Add, terms, 4)},
        [&](ArrayRef<Expr> v) {
          Inliner score(b, program, program.score, site, site.pair(v[0], v[1], tile.positionOf(0)));
          assumeSteps(score);
          sums.add(b, read, score.values(read->getOperands()), v[2].i64());
          return Exprs();
        });
    return;
  }
  if (!dependence.any(value, Dependence::OnKey | Dependence::OnScore)) {
    byRows(dependence.any(value, Dependence::OnQuery) ? rows.count() : 1);
    return;
  }
  auto inGeneral = [&] {
    Logits::Tile uneven = tile;
    if (fetch.getSaturates())
      uneven.isFlat = {};
    if (!dependence.any(value, Dependence::OnQuery | Dependence::OnScore)) {
      byPairs(numbered([](const Pairs::Element &element) {
                return element.threadColumn + element.site.columnStep;
              }),
              terms, tile.columns,
              [&](const Expr &column) { return std::pair(rows.first, tile.positionOf(column)); });
    } else if (fetch.getDiagonal()) {
      byPairs(numbered([&](const Pairs::Element &element) {
                return Diagonals::numberOf(tile, element);
              }),
              terms, rows.count() + tile.columns,
              [&](const Expr &diagonal) { return Diagonals::entryOf(tile, diagonal); });
    } else if (fetch.getAccess() == attn::Access::Table) {
      Exprs words = logits.onScores(uneven, qk, {}, [&](Inliner &score, ArrayRef<Expr>) {
        return Exprs{tables.wordOf(fetch, score.values(read->getOperands()))};
      });
      bins.pass(rows.warpgroup, words[0], terms.i64(), tables.wordsOf(fetch),
                [&](const Expr &word, const Expr &sum) {
                  Inliner score(b, program, program.score, site, {site.sequence.index, site.head});
                  sums.add(b, read, tables.operandsOf(fetch, word, score), sum);
                });
    } else {
      byElements(uneven);
    }
  };
  if (fetch.getSaturates())
    b.when(tile.isFlat, {}, [&] { byRows(1); }, inGeneral);
  else
    inGeneral();
}

} // namespace attnc
