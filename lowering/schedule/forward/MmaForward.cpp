// A block takes one item. While it works on a tile of K, the next tile of V is on its way, and the
// other way round; a second block on the multiprocessor covers the rest.
#include "lowering/schedule/forward/Epilogue.h"
#include "lowering/schedule/forward/Forward.h"
#include "lowering/schedule/forward/Scales.h"
#include "lowering/schedule/operands/MmaOperands.h"
#include "lowering/schedule/program/Dropout.h"
#include "lowering/schedule/program/Logits.h"

namespace attnc {
namespace {

struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, const ForwardConfig &config)
      : q(b, program, Role::Q, config.warpgroupRows(), config.queryStages > 0),
        k(b, program, Role::K, config.tiles.stages, config.tiles.blockN, q.depth.all),
        v(b, program, Role::V, config.tiles.stages, config.tiles.blockN,
          config.slices(program).width),
        tables(b, program, 1), diagonals(b, program, config.shape()),
        staging(b.words("output", config.tiles.warps * config.stagingBytes / 4)) {}

  MmaHeld q;
  MmaStream k, v;
  ScoreTables tables;
  Diagonals diagonals;
  Value staging;
};

class MmaForward {
public:
  MmaForward(ModuleOp module, const ForwardWork &work, Formulas &host)
      : b(module, work.name, host), work(work), program(work.program), config(work.config),
        slices(config.slices(program)), shared(b, program, config),
        logits(b, program, Direction::Forward, attn::Axis::Q, shared.tables, shared.diagonals),
        scales(b, work) {}

  Kernel build() {
    b.kernel.setResidents(config.residents);
    Host blocks = work.list ? min(work.mostItems(), work.list->mostBlocks) : work.mostItems();
    b.role("compute", 1, config.tiles.warps, std::nullopt, [&](const Expr &) {
      if (work.list) {
        takeListed(blocks);
        return;
      }
      item = work.itemOf(b, b.blockId());
      b.when((item.rows > 0) & (b.blockId() < work.items(b)), {}, [&] { attend(); });
    });
    return b.finish(Kernel::Stage::Attention, blocks, false);
  }

private:
  KernelBuilder b;
  const ForwardWork &work;
  const Program &program;
  const ForwardConfig &config;
  Slices slices;
  SharedMemory shared;
  Logits logits;
  Scales scales;
  WorkItem item;

  /// With `split_size` each block needs room for its sums, so there are fewer blocks than items.
  void takeListed(const Host &blocks) {
    Expr ticket = b.blockId(), count = work.items(b);
    auto take = [&](const WorkItem &next, WorkList::IsMistaken) {
      item = next;
      attend();
      b.syncGroup();
    };
    b.whileLoop(
        {&ticket}, [&] { return ticket < count; },
        [&] {
          work.list->forEachItem(b, ticket, {}, take);
          ticket = ticket + b.arg32(blocks);
        });
  }

  Expr row() { return work.packing.splitRow(b, item, b.rows(config.warpgroupRows())).second; }

  Rows rows() {
    Rows all = work.packing.rowsOf(b, b.i32(0), work.siteOf(b, item), item, b.i32(0),
                                   config.warpgroupRows());
    if (config.warpgroupRows() > config.tiles.blockM)
      all.isReal = all.isReal & (b.rows(config.warpgroupRows()) < config.tiles.blockM);
    return all;
  }

  Value copy(Role role, const Expr &use, const TileQueue::Tile &next) {
    const MmaStream &stream = role == Role::K ? shared.k : shared.v;
    Expr column = role == Role::V && slices.count > 1 ? item.part * slices.width : 0;
    TileSource::Tile keys{next.firstColumn, next.columns, next.isPartial};
    if (work.tileLists)
      keys = work.listedTile(b, item, next.firstColumn, next.columns);
    PagedTile tile{program, work.plan, item, keys.firstRow, keys.rows, keys.isPartial, keys.listed};
    if (program.gathers(role))
      return stream.gather(use, tile, column);
    if (role == Role::V && program.isFp8())
      return stream.copyTransposed(use, work.quantised, tile, column);
    return stream.copy(use, item.sequence, item.kvHead, tile.firstKey, tile.keys, column);
  }

  Softmax::Step weighInE4m3(Softmax &softmax, const Scales::Products &products) {
    Expr all = scales.logitsOf(products), factor = scales.factor(products.rowScales);
    Expr previous = softmax.followTile(b.reduceRows(tile::Combiner::Max, all), factor);
    Softmax::Step step = softmax.weighInE4m3(b, all, factor, previous);
    b.when(scales.isUneven(products.keyScales),
           {&step.weights, &step.correction, &softmax.outputUnit}, [&] {
             softmax.applySizes(b, step, scales.timesValueSizes(step.weights, item, products.tile));
           });
    return step;
  }

  /// It also tells that every warp has left the other stream's tile.
  void awaitTile(CopiesInFlight &copies) {
    copies.awaitOldest();
    b.syncGroup();
  }

  void attend() {
    const int64_t stages = config.tiles.stages;
    if (shared.q.staged)
      shared.q.staged->copy(0, item.sequence, item.head, item.firstRow, item.rows, 0,
                            {item.heads, work.list ? item.rowBits : b.arg32(work.packing.rowBits)});
    WorkItem visited = item;
    if (work.tileLists)
      visited.sequence.kv.length = TileLists::slotsOf(item);
    TileQueue queue(b, work.plan, visited, stages + 1);
    CopiesInFlight ofK(b, stages), ofV(b, stages);
    for (int64_t ahead = 0; ahead < stages; ++ahead) {
      ofK.add(copy(Role::K, ahead, queue[ahead]));
      if (ahead + 1 < stages)
        ofV.add(copy(Role::V, ahead, queue[ahead]));
    }
    shared.tables.fill(b.i32(0), rows().site);
    Exprs rowTerms = work.rowTermsOf(b, logits, item, rows());
    Exprs rowScales = scales.ofRows(item, rows(), row());

    Softmax softmax = Softmax::ofNothing(b, config.warpgroupRows(), program.isFp8());
    Expr output = b.splat(b.f32(0), config.warpgroupRows(), slices.width);
    SmallVector<Expr *> carried = queue.state();
    carried.append(softmax.state());
    carried.push_back(&output);
    carried.append(ofK.state());
    carried.append(ofV.state());
    b.forRange(0, item.tiles, carried, [&](const Expr &step) {
      awaitTile(ofK);
      ofV.add(copy(Role::V, step + (stages - 1), queue[stages - 1]));
      auto [firstKey, keys, isPartial] = queue[0];
      if (work.tileLists)
        isPartial = work.tileLists->isPartial(b);
      Pairs pairs{&b, rows(), firstKey, config.tiles.blockN};
      Expr isEdge = keys < config.tiles.blockN;
      Expr keyScales = program.isQuantised() ? scales.loadShared(item, pairs) : Expr();
      Logits::Tile tile{pairs, rowTerms, b.i32(0), logits.flagsOf(isPartial, isEdge),
                        [&] { return rows(); }};
      if (work.loadsClasses())
        work.tileLists->loadClasses(b, rowTerms.front(), tile);
      logits.prepare(tile);
      Dropout dropout(program, tile);
      Expr qk =
          shared.q.multiply(item.sequence, tile.rows.head, row(), tile.rows.isReal, shared.k, step);
      if (program.isQuantised()) {
        scales.markUneven(keyScales, isEdge);
        tile.flags = logits.flagsOf(isPartial, isEdge);
      }

      awaitTile(ofV);
      ofK.add(copy(Role::K, step + stages, queue[stages]));
      auto current = [&] { return item; };
      Scales::Products products{logits, tile, qk, rowScales, keyScales, current};
      Softmax::Step weighed =
          program.isFp8() ? weighInE4m3(softmax, products) : scales.advance(softmax, products);
      output =
          shared.v.addWeighted(weighed.corrected(output), dropout.apply(weighed.weights), step);
      queue.advance(step);
    });
    b.awaitCopies();
    storeResults(b, work, item, rows(), row(),
                 {Split::of(b, softmax, output), scales.factor(rowScales), slices}, shared.staging);
  }
};

SharedUse measure(const Program &program, const ForwardConfig &config) {
  return measureShared(program.dtype().getContext(),
                       [&](KernelBuilder &b) { SharedMemory memory(b, program, config); });
}

Kernel build(ModuleOp module, const ForwardWork &work, Formulas &host) {
  return MmaForward(module, work, host).build();
}

} // namespace

const ForwardSchedule kMmaSyncForward{.needs = Instructions::None,
                                      .isPersistent = false,
                                      .splitsWarpgroups = false,
                                      .takesBits = false,
                                      .measure = measure,
                                      .build = build};

} // namespace attnc
