#include "lowering/schedule/backward/LearnedPasses.h"

namespace attnc {

using tile::Combiner;
using tile::kWarpRows;

// That many words in a row leave at most two lanes of a write in one bank.
SkewedTiles::SkewedTiles(KernelBuilder &b, const WarpgroupShape &shape)
    : b(b), shape(shape), rowWords(shape.columns + kWarpRows + 4),
      words(b.words("diagonal sums", shape.warpgroups * shape.rows * rowWords)) {}

void SkewedTiles::clear(const Expr &warpgroup) const {
  int64_t count = shape.rows * rowWords;
  b.forRange(
      0, count, {},
      [&](const Expr &first) {
        b.write(0, words, warpgroup * count + min(first + b.lanes(b.threads()), count - 1));
      },
      b.threads());
}

Expr SkewedTiles::read(const Expr &warpgroup, const Expr &column, int64_t row) const {
  return b.read(words, warpgroup * (shape.rows * rowWords) + column + row * rowWords)
      .bitcast(b.getF32Type());
}

Expr SkewedTiles::sumDiagonals(const Expr &warpgroup, const Expr &tile) const {
  Expr row = b.rows(shape.rows);
  Expr first = (warpgroup * shape.rows + row) * rowWords + (kWarpRows - 1 - row % kWarpRows);
  b.syncGroup(warpgroup); // the previous tile has been read
  b.write(tile.bitcast(b.getI32Type()), words,
          first + b.iota(tile::Index::ThreadColumn, shape.columns, b.mmaLayout()) +
              b.iota(tile::Index::ColumnStep, shape.columns, b.mmaLayout()));
  b.syncGroup(warpgroup);
  Expr total = (diagonals() * 0).f32();
  b.forRange(
      0, shape.rows, {&total},
      [&](const Expr &band) {
        Expr column = diagonals() + band + (kWarpRows - shape.rows);
        column = select(within(column, rowWords - 1), column, rowWords - 2) + band * rowWords;
        Expr sum = read(warpgroup, column, 0);
        for (int64_t own = 1; own < kWarpRows; ++own)
          sum = sum + read(warpgroup, column, own);
        total = total + sum;
      },
      kWarpRows);
  return total;
}

Expr SkewedTiles::sumAll(const Expr &warpgroup, const Expr &tile) const {
  constexpr int64_t kTogether = 8;
  b.syncGroup(warpgroup);
  b.write(b.reduceRows(Combiner::Add, tile).bitcast(b.getI32Type()), words,
          (warpgroup * shape.rows + b.rows(shape.rows) + 1) * rowWords - 1);
  b.syncGroup(warpgroup);
  Expr total = b.f32(0);
  b.forRange(
      0, shape.rows, {&total},
      [&](const Expr &first) {
        for (int64_t row = 0; row < kTogether; ++row)
          total = total + read(warpgroup, (first + 1) * rowWords - 1, row);
      },
      kTogether);
  return total;
}

namespace {

class SumsByKeys : public PassSums {
public:
  SumsByKeys(KernelBuilder &b, const Program &program, const Logits &logits,
             const LearnedSums &sums, const SkewedTiles *skewed)
      : b(b), program(program), logits(logits), sums(sums), skewed(skewed) {
    for (Operation *read : sums.route.byKeys)
      runs.push_back({cast<attn::FetchOp>(read)});
  }

  void start(const Expr &warpgroup) const override {
    if (skewed)
      skewed->clear(warpgroup);
  }

  void open(const Rows &rows) override {
    for (Run &run : runs) {
      if (!run.read.getDiagonal() || run.read.getSaturates())
        run.sum = b.splat(b.f32(0), rows.count(), 4);
      if (run.read.getSaturates())
        run.end = b.i32(-1);
    }
  }

  SmallVector<Expr *> state() override {
    SmallVector<Expr *> all;
    for (Run &run : runs)
      all.append({&run.sum, &run.end});
    return all;
  }

  void take(const Logits::Tile &tile, const Expr &qk, const Expr &, Expr &gradients) override {
    for (Run &run : runs)
      run.terms = timesSlopeOf(run.read, logits, tile, qk, gradients)[0];
  }

  void afterRounding(const Logits::Tile &tile) override {
    for (Run &run : runs) {
      if (!run.read.getDiagonal())
        continue;
      auto whereFlat = [&] {
        // Neighbours share diagonals, so they read the same element if both are flat.
        b.when(unequal(tile.firstColumn, run.end), {&run.sum},
               [&] { endRun(tile.rowsAgain(), run); });
        run.end = tile.firstColumn + tile.columns;
        extend(run);
      };
      if (run.read.getSaturates())
        b.when(tile.isFlat, {&run.sum, &run.end}, whereFlat, [&] { addDiagonals(tile, run); });
      else
        addDiagonals(tile, run);
    }
  }

  void finish() override {
    for (Run &run : runs)
      if (!run.read.getDiagonal())
        extend(run);
  }

  SmallVector<Expr *> defer(const Expr &zeros) override {
    SmallVector<Expr *> carried;
    for (Run &run : runs)
      if (!run.read.getDiagonal())
        carried.push_back(&(run.terms = zeros));
    return carried;
  }

  void close(const Rows &rows, const WorkItem &) override {
    for (Run &run : runs) {
      if (run.read.getSaturates())
        endRun(rows, run);
      else if (!run.read.getDiagonal())
        // Each thread of a quad adds its own part of a row.
        add(run, elementAt(rows.site, run, rows.position, rows.first), run.sum);
    }
  }

private:
  /// The terms that go to the same elements in tile after tile.
  struct Run {
    attn::FetchOp read;
    Expr sum;
    /// The last tile's, which are yet to join the sum.
    Expr terms;
    /// For an index that saturates: the column after the tiles in `sum`, or -1.
    Expr end;
  };

  KernelBuilder &b;
  const Program &program;
  const Logits &logits;
  const LearnedSums &sums;
  const SkewedTiles *skewed;
  SmallVector<Run> runs;

  /// A NaN of a visible pair has been measured, and spoils the gradient in that way.
  static Expr withoutNan(const Expr &terms) { return select(isNan(terms), 0, terms); }

  Expr elementAt(const Site &site, const Run &run, const Expr &key, const Expr &query) const {
    return map({key, query}, [&](ArrayRef<Expr> v) {
      Inliner score(b, program, program.score, site, site.pair(site.head, v[0], v[1]));
      return Exprs{sums.addressOf(b, run.read, score.values(run.read->getOperands()))};
    })[0];
  }

  void add(const Run &run, const Expr &element, const Expr &sum) const {
    LearnedSums::addAt(
        b, element, (sum * (sums.unitsOf(b, attn::parameterOf(run.read)) * logits.factor())).i64());
  }

  void extend(Run &run) const {
    Expr own = b.reduceRows(Combiner::Add, run.terms, 4);
    b.when(isAnySpoilt(b, own), {&own},
           [&] { own = b.reduceRows(Combiner::Add, withoutNan(run.terms), 4); });
    run.sum = run.sum + own;
  }

  void endRun(const Rows &rows, Run &run) const {
    b.when(run.end >= 0, {}, [&] {
      Expr total = skewed->sumAll(rows.warpgroup, run.sum);
      Expr query = clampPosition(rows.site.columns().offset + run.end - 1);
      add(run, elementAt(rows.site, run, rows.first, query), total);
    });
    run.sum = b.splat(b.f32(0), rows.count(), 4);
  }

  void addDiagonals(const Logits::Tile &tile, const Run &run) const {
    Expr totals = skewed->sumDiagonals(tile.rows.warpgroup, withoutNan(run.terms));
    Pairs rare = tile;
    rare.rows = tile.rowsAgain();
    auto [key, query] = Diagonals::entryOf(rare, skewed->diagonals());
    add(run, elementAt(rare.rows.site, run, key, query), totals);
  }
};

} // namespace

std::unique_ptr<PassSums> sumsByKeys(KernelBuilder &b, const Program &program, const Logits &logits,
                                     const LearnedSums &sums, const SkewedTiles *skewed) {
  return std::make_unique<SumsByKeys>(b, program, logits, sums, skewed);
}

} // namespace attnc
