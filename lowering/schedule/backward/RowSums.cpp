#include "lowering/schedule/backward/RowSums.h"

#include "lowering/schedule/backward/ScoreGradients.h"
#include "lowering/schedule/operands/MmaOperands.h"

#include <numbers>

namespace attnc {
namespace {

using std::numbers::log2e;
using tile::Combiner;
using tile::kMmaRows;
using tile::kWarpThreads;

/// What the tiles may take of shared memory, which leaves room for the rest on every architecture.
constexpr int64_t kMostTileBytes = 80 << 10;
constexpr int64_t kResidents = 2;

struct Layout {
  explicit Layout(const RowSumsWork &work) {
    const Program &program = work.program;
    int64_t rowBytes = 0;
    for (int64_t size : {program.headDim(), program.vHeadDim()})
      rowBytes += llvm::divideCeilSigned(size, 64) * 64 * program.elementBytes();
    columns = std::min({kMmaRows, work.plans[0]->outer.block, work.plans[1]->outer.block});
    holdsInShared = (kMmaRows + columns) * rowBytes <= kMostTileBytes;
    while (columns * rowBytes > kMostTileBytes)
      columns /= 2;
  }

  /// Keys in a tile. That divides the plans' tiles.
  int64_t columns;
  bool holdsInShared;
};

class RowSums {
public:
  RowSums(ModuleOp module, const RowSumsWork &work, Formulas &host)
      : b(module, "backward_row_sums", host), work(work), program(work.program), layout(work),
        held{{{b, program, Role::Q, kMmaRows, layout.holdsInShared},
              {b, program, Role::DOut, kMmaRows, layout.holdsInShared}}},
        streams{{{b, program, Role::K, 1, layout.columns, held[0].depth.all},
                 {b, program, Role::V, 1, layout.columns, held[1].depth.all}}},
        tables(b, program, 1),
        diagonals(b, program, {1, tile::kWarpgroupWarps, kMmaRows, layout.columns}),
        logits(b, program, Direction::Backward, attn::Axis::Q, tables, diagonals) {}

  Kernel build() {
    const Deltas &deltas = work.deltas;
    // Most calls have no marks, so one wave of blocks looks for them.
    Host count = deltas.tiles.count(b.host);
    Host blocks =
        deltas.sumsAllRows ? count : min(count, kResidents * b.host[Quantity::Multiprocessors]);
    b.kernel.setResidents(kResidents);
    b.role("compute", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
      b.joinChain();
      // From the last, since later queries tend to see more keys.
      Expr last = b.arg32(count - 1) - b.blockId();
      auto visit = [&](const Expr &number) {
        item = deltas.tiles.locate(b, number);
        b.when(item.rows > 0, {}, [&] { sumRows(); });
      };
      if (deltas.sumsAllRows)
        return visit(last);
      Expr stride = b.arg32(blocks), turns = last / stride + 1;
      auto visitMarked = [&](const Expr &first) {
        Expr turn = first + b.warpLanes();
        forBits(b, bitsOf(deltas.isMarked(b, last - turn * stride, turn < turns)), {},
                [&](const Expr &bit) { visit(last - (first + bit) * stride); });
      };
      b.forRange(0, turns, {}, visitMarked, kWarpThreads);
    });
    return b.finish(Kernel::Stage::Attention, blocks, true);
  }

private:
  KernelBuilder b;
  const RowSumsWork &work;
  const Program &program;
  Layout layout;
  std::array<MmaHeld, 2> held;
  std::array<MmaStream, 2> streams;
  ScoreTables tables;
  Diagonals diagonals;
  Logits logits;
  HeadTiles::Tile item;

  /// A bit for each lane. Every warp has the same lanes, so all agree.
  Expr bitsOf(const Expr &lanes) {
    return b.reduce(Combiner::Or, select(lanes, 1 << b.warpLanes(), 0));
  }

  Rows rows() {
    Site site{item.sequence, item.head, &work.blockTable};
    return Rows::of(b, b.i32(0), site, item.firstRow, kMmaRows);
  }

  /// Whether the item's queries may see any of a tile's keys, and whether any may be hidden.
  Exprs classesIn(const Plan &plan, const Expr &firstKey, const Expr &isReal) {
    const Sequence &sequence = item.sequence;
    Expr row = plan.tableOf(b, sequence.index, item.head) * b.arg32(plan.rows) +
               plan.outer.firstSlot(b, sequence) + firstKey / plan.outer.block;
    Expr isVisited = isReal & ~isReal, isPartial = isVisited;
    b.forRange(item.firstRow / plan.inner.block,
               ceilDiv(item.firstRow + item.rows, plan.inner.block), {&isVisited, &isPartial},
               [&](const Expr &column) {
                 Expr kind = plan.classOf(b, row, column, isReal);
                 isVisited = isVisited | unequal(kind, 0);
                 isPartial = isPartial | unequal(kind, int{ATTNC_TILE_FULL});
               });
    return {isVisited, isPartial};
  }

  /// What the call's plan says, or `unplanned` for a sequence that it has no room for.
  Exprs askPlan(function_ref<Exprs(const Plan &)> ask, const Exprs &unplanned) {
    auto from = [&](size_t which) { return ask(*work.plans[which]); };
    auto planned = [&] {
      if (work.plans[0] == work.plans[1])
        return from(0);
      return b.choose(
          b.arg32(work.takesFirst) > 0, [&] { return from(0); }, [&] { return from(1); });
    };
    return b.choose(item.sequence.exceedsBounds(b), [&] { return unplanned; }, planned);
  }

  Exprs classesOf(const Expr &firstKey) {
    Expr isReal = firstKey < item.sequence.kv.length;
    if (!program.mask)
      return {isReal, ~isReal};
    return askPlan([&](const Plan &plan) { return classesIn(plan, firstKey, isReal); },
                   {isReal, isReal});
  }

  /// The first tile of keys from this one on that the item's queries may see.
  Expr nextKeys(const Expr &firstKey) {
    if (!work.plans[0]->spans)
      return firstKey;
    auto ask = [&](const Plan &plan) {
      Expr row = plan.nextRowNear(b, item.sequence, item.head, firstKey / plan.outer.block,
                                  item.firstRow / plan.inner.block,
                                  (item.firstRow + item.rows - 1) / plan.inner.block);
      return Exprs{max(firstKey, row * plan.outer.block)};
    };
    return askPlan(ask, {firstKey})[0];
  }

  /// Visits the tiles of keys that are not empty.
  void forKeyTiles(KernelBuilder::Carried sums,
                   function_ref<void(Expr firstKey, Expr isPartial)> visit) {
    Expr first = b.i32(0);
    auto hasKeys = [&] {
      first = nextKeys(first);
      return first < item.sequence.kv.length;
    };
    auto visitRun = [&] {
      Exprs classes = classesOf(first + b.warpLanes() * layout.columns);
      Expr partial = bitsOf(classes[1]);
      forBits(b, bitsOf(classes[0]), sums, [&](const Expr &bit) {
        visit(first + bit * layout.columns, unequal((partial >> bit) & 1, 0));
      });
      first = first + kWarpThreads * layout.columns;
    };
    SmallVector<Expr *> state(sums);
    state.push_back(&first);
    b.whileLoop(state, hasKeys, visitRun);
  }

  void sumRows() {
    const Sequence &sequence = item.sequence;
    Expr kvHead = item.head / b.arg32(groupSize(b.host));
    b.syncGroup(); // the previous tile of queries is done with shared memory
    for (const MmaHeld &matrix : held)
      if (matrix.staged)
        matrix.staged->copy(0, sequence, item.head, item.firstRow, item.rows);
    tables.fill(b.i32(0), rows().site);
    Exprs rowTerms = logits.rowTerms(rows());

    // P as the other passes compute it, but without the correction that is to be found.
    Deltas::Queries queries{sequence, item.head, item.firstRow, b.rows(kMmaRows)};
    Expr lse = Deltas::loadLse(b, queries), isEmpty = equal(lse, -HUGE_VAL);
    RowStats stats{{}, select(isEmpty, HUGE_VAL, lse), {}, b.any(RowStats::areHuge(lse))};
    stats.shift = select(stats.isHuge, 0, -stats.base * log2e);

    Expr mass = b.splat(b.f32(0), kMmaRows, 4), weighted = mass;
    forKeyTiles({&mass, &weighted}, [&](const Expr &firstKey, const Expr &isPartial) {
      Expr keys = sequence.kv.length - firstKey;
      b.syncGroup();
      for (const MmaStream &stream : streams)
        stream.copy(0, sequence, kvHead, firstKey, keys);
      Logits::Tile tile{{&b, rows(), firstKey, layout.columns},
                        rowTerms,
                        b.i32(0),
                        logits.flagsOf(isPartial, (keys < layout.columns) | (item.rows < kMmaRows)),
                        [&] { return rows(); }};
      logits.prepare(tile);
      Dropout dropout(program, tile);
      b.awaitCopies();
      b.syncGroup();
      auto multiply = [&](size_t which) {
        return held[which].multiply(sequence, item.head, item.firstRow + queries.steps,
                                    tile.rows.isReal, streams[which], 0);
      };
      Expr p = ScoreGradients::probabilitiesOf(
          logits, tile, logits.score(tile, multiply(0)),
          {{}, stats.isHuge, [&](Expr RowStats::*which) { return stats.*which; }});
      mass = mass + b.reduceRows(Combiner::Add, p, 4);
      weighted = weighted + b.reduceRows(Combiner::Add,
                                         select(equal(p, 0), 0, p * dropout.apply(multiply(1))), 4);
    });
    b.awaitCopies();
    store(queries, lse, b.reduceRows(Combiner::Add, mass),
          b.reduceRows(Combiner::Add, weighted) * Dropout::factor(b, program));
  }

  void store(const Deltas::Queries &queries, const Expr &lse, Expr mass, const Expr &weighted) {
    Expr sink = Logits::sink(b, program, rows().site, item.head);
    if (!sink.isNull())
      mass = mass + approximate<math::Exp2Op>(min(sink - lse, 0) * log2e);
    // If more is missing than rounding explains, LSE covers further keys, as in ring attention, and
    // the caller's output knows better.
    Expr excess = approximate<math::Log2Op>(mass);
    Expr isWhole = (mass > 0) & (abs(excess) <= fma(abs(lse), 0x1p-20, 0x1p-12));
    work.deltas.storeCorrection(b, queries, select(isWhole, -excess, 0));
    work.deltas.storeDelta(b, queries, weighted / mass - Deltas::loadDLse(b, queries), isWhole);
  }
};

} // namespace

Kernel buildRowSumsKernel(ModuleOp module, const RowSumsWork &work, Formulas &host) {
  return RowSums(module, work, host).build();
}

} // namespace attnc
