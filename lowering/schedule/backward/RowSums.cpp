#include "lowering/schedule/backward/RowSums.h"

#include "lowering/schedule/backward/RowSumsKernel.h"

namespace attnc {
namespace {

using tile::kMmaRows;
using tile::kWarpThreads;

class RowSums : public RowSumsKernel {
public:
  RowSums(ModuleOp module, const RowSumsWork &work, Formulas &host)
      : RowSumsKernel(module, work.program, work.deltas,
                      std::min(work.plans[0]->outer.block, work.plans[1]->outer.block), host),
        work(work) {}

  Kernel build() {
    // Most calls have no marks, so one wave of blocks looks for them.
    Host count = deltas.tiles.count(b.host);
    Host blocks =
        deltas.sumsAllRows ? count : min(count, residents * b.host[Quantity::Multiprocessors]);
    // Under a causal mask, a pair of tiles takes as long as any other.
    Host takesPairs = program.mask ? blocks < count : 0;
    b.role("compute", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
      b.joinChain();
      Expr paired = b.arg32(takesPairs), stride = b.arg32(blocks);
      auto placeAt = [&](const Expr &turn) {
        return (((turn >> paired) * stride + b.blockId()) << paired) + (turn & paired);
      };
      auto visit = [&](const Expr &turn) {
        HeadTiles::Tile tile = deltas.tiles.locate(b, tileAt(placeAt(turn), paired));
        item = {tile.sequence, tile.firstRow, tile.rows, tile.head};
        b.when(item.rows > 0, {}, [&] { sumRows(); });
      };
      if (deltas.sumsAllRows)
        return visit(b.i32(0));
      Expr turns = b.arg32(ceilDiv(count, blocks << takesPairs) << takesPairs);
      auto visitMarked = [&](const Expr &first) {
        Expr turn = first + b.warpLanes(), place = placeAt(min(turn, turns - 1));
        Expr isReal = (turn < turns) & (place < b.arg32(count));
        forBits(b, b.ballot(deltas.isMarked(b, tileAt(place, paired), isReal)), {},
                [&](const Expr &bit) { visit(first + bit); });
      };
      b.forRange(0, turns, {}, visitMarked, kWarpThreads);
    });
    return b.finish(Kernel::Stage::Attention, blocks, true);
  }

private:
  const RowSumsWork &work;

  /// From the last, since later queries tend to see more keys. Where `paired` is 1, each head's
  /// tiles come from both of its ends in turn.
  Expr tileAt(const Expr &place, const Expr &paired) {
    Expr slots = b.arg32(deltas.tiles.tiling.slots(b.host)),
         number = b.arg32(deltas.tiles.count(b.host) - 1) - place;
    Expr column = number / slots, slot = number % slots;
    slot = select(unequal(slot & paired, 0), slots - 1 - (slot >> 1), slot >> paired);
    if (std::optional<Host> byHeads = work.plans[0]->goesByHeads) {
      Expr sequences = b.arg32(select(*byHeads, b.host[Quantity::Batch], 1));
      column = column % sequences * b.arg32(b.host[Quantity::Heads]) + column / sequences;
    }
    return column * slots + slot;
  }

  Deltas::Queries queries() override {
    return {item.sequence, item.head, item.firstRow, b.rows(kMmaRows)};
  }

  Rows rows() override {
    Site site{item.sequence, item.head, &work.blockTable};
    return Rows::of(b, b.i32(0), site, item.firstRow, kMmaRows);
  }

  /// Whether the item's queries may see any of a tile's keys, and whether any may be hidden.
  Exprs classesIn(const Plan &plan, const Expr &firstKey, const Expr &isReal) {
    const Sequence &sequence = item.sequence;
    Expr row = plan.firstRowOf(b, sequence, item.head) + firstKey / plan.outer.block;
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
                   function_ref<void(const KeyTile &)> visit) override {
    Expr first = b.i32(0);
    auto hasKeys = [&] {
      first = nextKeys(first);
      return first < item.sequence.kv.length;
    };
    auto visitRun = [&] {
      Exprs classes = classesOf(first + b.warpLanes() * layout.columns);
      Expr partial = b.ballot(classes[1]);
      forBits(b, b.ballot(classes[0]), sums, [&](const Expr &bit) {
        Expr key = first + bit * layout.columns;
        visit({key, key, item.sequence.kv.length - key, unequal((partial >> bit) & 1, 0)});
      });
      first = first + kWarpThreads * layout.columns;
    };
    SmallVector<Expr *> state(sums);
    state.push_back(&first);
    b.whileLoop(state, hasKeys, visitRun);
  }
};

} // namespace

Kernel buildRowSumsKernel(ModuleOp module, const RowSumsWork &work, Formulas &host) {
  return RowSums(module, work, host).build();
}

} // namespace attnc
