// The row sums by the tiles of TileLists. A tile is taken if any of its heads is marked.
#include "lowering/schedule/backward/ListedItem.h"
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
      Expr isMarked = deltas.sumsAllRows ? item.rows > 0 : b.boolean(false);
      for (int64_t first = 0; first < kMmaRows && !deltas.sumsAllRows;
           first += tile::kWarpThreads) {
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

  ListedItem listed() { return {b, lists, table, item}; }
  Deltas::Queries queries() override { return listed().queriesOf(item.sequence); }
  Rows rows() override { return listed().rows(); }

  void load(const MmaStream &stream, Role matrix, const KeyTile &tile) override {
    if (program.gathersKeys)
      listed().gather(program, matrix, {stream.buffer, b.i32(0)},
                      listed().keysToGather(stream.buffer, tile.firstColumn), 0);
    else
      RowSumsKernel::load(stream, matrix, tile);
  }

  void forKeyTiles(KernelBuilder::Carried sums,
                   function_ref<void(const KeyTile &)> visit) override {
    ListedKeys keys = lists.keysOf(b, item);
    auto visitTile = [&](const Expr &first) {
      Expr key = keys.keyAt(first, 0);
      Expr left = keys.slots - first;
      visit({first, key, program.gathersKeys ? left : min(left, item.sequence.kv.length - key),
             lists.isPartial(b)});
    };
    b.forRange(0, keys.slots, sums, visitTile, layout.columns);
  }
};

} // namespace

Kernel buildListedRowSumsKernel(ModuleOp module, const Program &program, const Deltas &deltas,
                                const TileLists &lists, int64_t keys, Formulas &host) {
  return ListedRowSums(module, program, deltas, lists, keys, host).build();
}

} // namespace attnc
