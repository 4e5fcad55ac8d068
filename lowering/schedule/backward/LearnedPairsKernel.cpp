// One warp finds the steps that add to a tile of the gradient and starts their copies, three load
// the steps' row statistics in turn, and two warpgroups compute.
#include "lowering/schedule/backward/LearnedPairs.h"
#include "lowering/schedule/backward/LearnedPasses.h"
#include "lowering/schedule/operands/TileSource.h"
#include "lowering/schedule/work/Work.h"

namespace attnc {
namespace {

using tile::kMmaRows;

constexpr int64_t kWarpgroups = PairTiles::kRows / kMmaRows,
                  kComputingWarps = kWarpgroups * tile::kWarpgroupWarps, kStatsWarps = 3;
constexpr std::array kMatrices = {Role::Q, Role::K, Role::DOut, Role::V};

/// A step's words in shared memory. Flags below 0 end a ticket.
enum Word : uint8_t { kFlags, kSequence, kHead, kQuery, kKey, kIsHuge, kFirstStat = 8 };
constexpr int64_t kHeaderWords = kFirstStat + kStatPlanes.size() * PairTiles::kRows;

class PairKernel {
public:
  PairKernel(ModuleOp module, const Program &program, const PairTiles &tiles, const Plan &plan,
             const Deltas &deltas, Formulas &host)
      : b(module, "learned_pairs", host), program(program), tiles(tiles), plan(plan),
        deltas(deltas), slots(program.scoreLoads(attn::Access::Table).empty() ? 8 : 4),
        headers(b, "step", slots, kComputingWarps + kStatsWarps),
        stats(b, "stats", slots, kComputingWarps), words(b.words("steps", slots * kHeaderWords)),
        staging(b.words("output", kComputingWarps * 128)), tables(b, program, slots),
        diagonals(b, program, {kWarpgroups, tile::kWarpgroupWarps, kMmaRows, kMmaRows}),
        logits(b, program, Direction::Backward, attn::Axis::Q, tables, diagonals),
        tickets(tiles.count * tiles.parts), blocks(min(tickets, host[Quantity::Multiprocessors])) {
    constexpr int64_t kStreamBytes = 192 << 10;
    int64_t panels = llvm::divideCeilSigned(program.headDim(), 64) +
                     llvm::divideCeilSigned(program.vHeadDim(), 64);
    int64_t stages = kStreamBytes / ((PairTiles::kRows + tiles.columns) * panels *
                                     tile::BufferType::kPanelRowBytes);
    for (Role matrix : kMatrices)
      streams.emplace_back(
          b, program, matrix,
          TileRing::Shape{stages, partsOf(matrix), kMmaRows, depthOf(columnsOf(program, matrix))},
          kComputingWarps);
  }

  Kernel build() {
    constexpr int64_t kComputing = 232, kLoading = 40;
    b.role("compute", kWarpgroups, tile::kWarpgroupWarps, kComputing,
           [&](const Expr &warpgroup) { compute(warpgroup); });
    b.role("find steps", 1, 1, kLoading, [&](const Expr &) { findSteps(); });
    b.role("load stats", kStatsWarps, 1, kLoading, [&](const Expr &warp) { loadStats(warp); });
    return b.finish(Kernel::Stage::Attention, blocks, true);
  }

private:
  KernelBuilder b;
  const Program &program;
  const PairTiles &tiles;
  const Plan &plan;
  const Deltas &deltas;
  int64_t slots;
  /// A slot of `stats` is free once its header is.
  Ring headers, stats;
  Value words, staging;
  ScoreTables tables;
  Diagonals diagonals;
  Logits logits;
  SmallVector<TileRing, kMatrices.size()> streams;
  Host tickets, blocks;
  /// The headers so far, and those of them that were steps.
  Expr use, step;

  int64_t partsOf(Role matrix) const {
    return axisOf(matrix) == attn::Axis::Q ? kWarpgroups : tiles.columns / kMmaRows;
  }
  Expr wordAt(const Expr &word) const { return headers.slot(use) * kHeaderWords + word; }
  Expr read(Word word) { return b.read(words, wordAt(int{word})); }
  Site site() { return {Sequence::load(b, read(kSequence), {}), read(kHead), &plan.blockTable}; }

  void forTickets(function_ref<void(const Expr &ticket)> body) {
    b.joinChain();
    use = step = b.i32(0);
    Expr ticket = b.blockId();
    b.whileLoop(
        {&ticket, &use, &step}, [&] { return ticket < b.arg32(tickets); },
        [&] {
          body(ticket);
          ticket = ticket + b.arg32(blocks);
        });
  }

  //===-- Producers ---------------------------------------------------------------------------===//

  /// Whether any pair of each step may be visible, and whether any may be hidden.
  std::pair<Expr, Expr> classesOf(const PairTiles::Step &of) {
    Expr isPartial = of.counts & ~of.counts, isVisited = isPartial;
    if (!program.mask)
      return {of.counts, isPartial};
    auto forOverlapped = [&](const Tiling &tiling, const Expr &first, int64_t size,
                             function_ref<void(Expr tile, Expr isReal)> body) {
      Expr end = min(first + size, of.sequence.along(tiling.axis).length);
      b.forRange(0, (size - 1) / tiling.block + 2, {&isVisited, &isPartial},
                 [&](const Expr &index) {
                   Expr tile = max(first, 0) / tiling.block + index;
                   body(tile, of.counts & (tile * tiling.block < end));
                 });
    };
    Expr table = plan.tableOf(b, of.sequence.index, of.head) * b.arg32(plan.rows);
    forOverlapped(plan.outer, of.firstKey, tiles.columns, [&](Expr row, Expr isRow) {
      forOverlapped(plan.inner, of.firstQuery, PairTiles::kRows, [&](Expr column, Expr isColumn) {
        Expr isReal = isRow & isColumn, kind = plan.classOf(b, table + row, column, isReal);
        isVisited = isVisited | (isReal & unequal(kind, 0));
        isPartial = isPartial | (isReal & unequal(kind, int{ATTNC_TILE_FULL}));
      });
    });
    return {isVisited, isPartial};
  }

  /// `fields` are the header's first words.
  void publish(ArrayRef<Expr> fields) {
    headers.awaitFree(use);
    for (auto [word, field] : llvm::enumerate(fields))
      b.write(field, words, wordAt(word));
    headers.publish(use);
    use = use + 1;
  }

  void copy(ArrayRef<Expr> fields) {
    Expr kvHead = fields[kHead] / b.arg32(groupSize(b.host));
    for (const TileRing &ring : streams) {
      Box box = axisOf(ring.matrix) == attn::Axis::Q
                    ? Box{fields[kQuery], fields[kHead], fields[kSequence]}
                    : Box{fields[kKey], kvHead, fields[kSequence]};
      MatrixMap matrix(b, program, ring.matrix, ring.buffer);
      ring.awaitFree(step);
      for (int64_t part = 0; part < partsOf(ring.matrix); ++part)
        matrix.copy(ring, step, box.below(part * kMmaRows), part);
    }
    step = step + 1;
  }

  void findSteps() {
    forTickets([&](const Expr &ticket) {
      Expr part = ticket / b.arg32(tiles.count), parts = b.arg32(tiles.parts);
      PairTiles::Tile tile = tiles.locate(b, ticket - part * b.arg32(tiles.count));
      auto takeSome = [&](const Expr &turn) {
        PairTiles::Step some = tiles.stepOf(b, tile, (turn + b.lanes()) * parts + part);
        auto [isVisited, isPartial] = classesOf(some);
        Expr isCut = (min(some.firstQuery, some.firstKey) < 0) |
                     (some.firstQuery + PairTiles::kRows > some.sequence.q.length) |
                     (some.firstKey + tiles.columns > some.sequence.kv.length);
        Exprs all = {logits.flagsOf(isPartial, isCut), some.sequence.index, some.head,
                     some.firstQuery, some.firstKey};
        forLanes(b, isVisited, {&use, &step}, [&](const Lane &lane) {
          Exprs fields = llvm::map_to_vector<4>(all, lane);
          publish(fields);
          copy(fields);
        });
      };
      b.forRange(0, b.arg32(ceilDiv(tiles.steps, tiles.parts)), {&use, &step}, takeSome,
                 tile::kWarpThreads);
      publish(b.i32(-1));
    });
  }

  void writeStats() {
    Site own = site();
    Expr row = b.lanes(PairTiles::kRows);
    RowStats loaded =
        deltas.loadStats(b, {own.sequence, own.head, b.i32(0), max(read(kQuery) + row, 0)});
    for (auto [plane, which] : llvm::enumerate(kStatPlanes))
      b.write((loaded.*which).bitcast(b.getI32Type()), words,
              wordAt(row + (kFirstStat + plane * PairTiles::kRows)));
    b.write(loaded.isHuge.i32(), words, wordAt(int{kIsHuge}));
    tables.fill(headers.slot(use), own);
  }

  void loadStats(const Expr &warp) {
    auto takeHeader = [&] {
      headers.awaitFull(use);
      Expr isStep = read(kFlags) >= 0;
      b.when(equal(use % kStatsWarps, warp), {}, [&] {
        b.when(isStep, {}, [&] { writeStats(); });
        stats.publish(use);
      });
      headers.release(use);
      use = use + 1;
      return isStep;
    };
    forTickets([&](const Expr &) { b.whileLoop({&use}, takeHeader, [] {}); });
  }

  //===-- Consumers ---------------------------------------------------------------------------===//

  /// A warpgroup takes a step's keys in blocks of 64.
  Logits::Tile pairsOf(const Expr &warpgroup, int64_t block) {
    auto rows = [this, warpgroup] {
      Expr first = read(kQuery) + warpgroup * kMmaRows;
      Rows own = Rows::of(b, warpgroup, site(), first, kMmaRows);
      own.isReal = own.isReal & (first + b.rows(kMmaRows) >= 0);
      return own;
    };
    return {{&b, rows(), read(kKey) + block * kMmaRows, kMmaRows},
            logits.rowTerms(rows()),
            headers.slot(use),
            read(kFlags),
            rows};
  }

  /// `values` are the block's own of the learned tensor.
  void addBlock(const Expr &warpgroup, int64_t block, const Expr &values, Expr &sums) {
    auto multiply = [&](size_t first) {
      if (block == 0)
        for (size_t which : {first, first + 1})
          streams[which].awaitFull(step);
      return b.matmul(streams[first].at(step, warpgroup), streams[first + 1].at(step, block), true);
    };
    auto await = [&](Value pending, size_t first) {
      Expr product = b.wait(pending);
      if (block + 1 == partsOf(Role::K))
        for (size_t which : {first, first + 1})
          streams[which].release(step);
      return product;
    };
    auto stat = [&](Expr RowStats::*which) {
      int64_t plane = llvm::find(kStatPlanes, which) - kStatPlanes.begin();
      return b
          .read(words, wordAt(warpgroup * kMmaRows + b.rows(kMmaRows)) +
                           (kFirstStat + plane * PairTiles::kRows))
          .bitcast(b.getF32Type());
    };
    Value scores = multiply(0), dP = multiply(2);
    Logits::Tile tile = pairsOf(warpgroup, block);
    tile.loadedRows = values;
    logits.prepare(tile);
    Dropout dropout(program, tile);
    Expr isHuge = unequal(read(kIsHuge), 0), qk = await(scores, 0), own = logits.score(tile, qk);
    b.when(tile.firstColumn < 0, {&own},
           [&] { own = select(tile.firstColumn + b.columns(kMmaRows) < 0, -HUGE_VAL, own); });
    Expr p = ScoreGradients::probabilitiesOf(logits, tile, own, {qk, isHuge, stat});
    Expr centred =
        ScoreGradients::centred(b, program, dropout, await(dP, 2), stat(&RowStats::delta));
    Expr factor = timesSlopeOf(tiles.read, logits, tile, qk, centred)[0];
    // A hidden value may be NaN.
    b.when(isAnySpoilt(b, b.reduceRows(tile::Combiner::Add, factor, 4)), {&factor},
           [&] { factor = select(equal(p, 0), 0, factor); });
    sums = fma(p, factor, sums);
  }

  void compute(const Expr &warpgroup) {
    auto awaitStep = [&] {
      stats.awaitFull(use);
      return read(kFlags) >= 0;
    };
    auto pass = [&] {
      headers.release(use);
      use = use + 1;
    };
    forTickets([&](const Expr &ticket) {
      Exprs sums(partsOf(Role::K), b.splat(b.f32(0), kMmaRows, kMmaRows));
      SmallVector<Expr *> carried(llvm::make_pointer_range(sums));
      carried.append({&use, &step});
      b.when(awaitStep(), carried, [&] {
        Exprs values;
        for (int64_t block = 0; block < std::ssize(sums); ++block) {
          // A row that is padding in this step may be real in another.
          Logits::Tile whole = pairsOf(warpgroup, block);
          whole.rows.isReal = b.splat(b.boolean(true), kMmaRows, 1);
          values.push_back(logits.loadRows(whole, tiles.read));
        }
        auto takeStep = [&] {
          for (int64_t block = 0; block < std::ssize(sums); ++block)
            addBlock(warpgroup, block, values[block], sums[block]);
          step = step + 1;
          pass();
          return awaitStep();
        };
        b.whileLoop(carried, takeStep, [] {});
      });
      pass();
      for (int64_t block = 0; block < std::ssize(sums); ++block)
        tiles.store(b, ticket, warpgroup * kMmaRows + b.rows(kMmaRows), block * kMmaRows,
                    sums[block] * logits.factor(), staging);
    });
  }
};

} // namespace

Kernel buildPairKernel(ModuleOp module, const Program &program, const PairTiles &tiles,
                       const Plan &plan, const Deltas &deltas, Formulas &host) {
  return PairKernel(module, program, tiles, plan, deltas, host).build();
}

} // namespace attnc
