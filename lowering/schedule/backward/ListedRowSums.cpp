// The row sums by the tiles of TileLists. A tile is taken if any of its heads is marked.
#include "lowering/schedule/backward/RowSums.h"
#include "lowering/schedule/backward/RowSumsKernel.h"

namespace attnc {
namespace {

using tile::kMmaRows;

class ListedRowSums : public RowSumsKernel {
public:
  ListedRowSums(ModuleOp module, const Program &program, const Deltas &deltas,
                const TileLists &lists, int64_t keys, Formulas &host)
      : RowSumsKernel(module, program, deltas, keys, host), lists(lists), table(lists.table()) {}

  Kernel build() {
    b.role("compute", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
      b.joinChain();
      item = lists.itemOf(b, b.blockId());
      Expr isMarked = b.boolean(false);
      for (int64_t first = 0; first < kMmaRows; first += tile::kWarpThreads) {
        Expr head = first + b.warpLanes();
        Expr tile =
            deltas.tiles.firstOf(b, item.sequence, item.head + head) + item.firstRow / kMmaRows;
        isMarked =
            isMarked | b.any(deltas.isMarked(b, tile, (head < item.heads) & (item.rows > 0)));
      }
      b.when(isMarked, {}, [&] { sumRows(); });
    });
    return b.finish(Kernel::Stage::Attention, lists.items, true);
  }

private:
  const TileLists &lists;
  BlockTable table;

  Deltas::Queries queries() override {
    Expr row = b.rows(kMmaRows), head = row >> item.rowBits, query = row - (head << item.rowBits);
    return {item.sequence, item.head + min(head, item.heads - 1), item.firstRow,
            select(head < item.heads, query, item.sequence.q.length)};
  }

  Rows rows() override {
    Site site{item.sequence, item.head, &table};
    site.listed = lists.keysOf(b, item);
    Deltas::Queries own = queries();
    Rows all = Rows::of(b, b.i32(0), site, item.firstRow, kMmaRows);
    all.head = own.head;
    all.position = clampPosition(item.sequence.q.offset + own.first + own.steps);
    all.isReal = own.areReal();
    return all;
  }

  void forKeyTiles(KernelBuilder::Carried sums,
                   function_ref<void(const KeyTile &)> visit) override {
    ListedKeys listed = lists.keysOf(b, item);
    auto visitTile = [&](const Expr &first) {
      Expr key = listed.keyAt(first, 0);
      visit({first, key, min(listed.slots - first, item.sequence.kv.length - key),
             lists.isPartial(b)});
    };
    b.forRange(0, listed.slots, sums, visitTile, layout.columns);
  }
};

} // namespace

Kernel buildListedRowSumsKernel(ModuleOp module, const Program &program, const Deltas &deltas,
                                const TileLists &lists, int64_t keys, Formulas &host) {
  return ListedRowSums(module, program, deltas, lists, keys, host).build();
}

} // namespace attnc
