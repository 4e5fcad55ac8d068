// One warp hands out work and loads Q, one loads K and one V. Each team of four computing warps
// owns some rows of the tile. The stream of key tiles runs on from one work item into the next, so
// the tensor cores never drain between items. Copies go by TMA, but for some tiles of pages.
#include "lowering/schedule/Dropout.h"
#include "lowering/schedule/Forward.h"
#include "lowering/schedule/Logits.h"
#include "lowering/schedule/Pages.h"
#include "lowering/schedule/Results.h"

namespace attnc {

namespace {

using tile::kWarpgroupWarps;

/// wgmma takes any multiple of 8.
int64_t valueColumns(const Program &program, const ForwardConfig &config) {
  return std::min(config.slices(program).width, program.vHeadDim());
}

struct SharedMemory {
  SharedMemory(KernelBuilder &b, const Program &program, const ForwardConfig &config)
      : workSlots(program.scoreLoads(attn::Access::Table).empty() ? 4 : 2),
        queries(b, "Q", config.teams() * config.queryStages, kWarpgroupWarps),
        keys(b, "K", config.tiles.stages, config.tiles.warps),
        values(b, "V", config.tiles.stages, config.tiles.warps),
        work(b, "work", workSlots, config.tiles.warps + 2), tables(b, program, workSlots),
        diagonals(b, program, config.shape()) {
    auto buffer = [&](StringRef title, int64_t stages, int64_t rows, int64_t columns) {
      return b.allocate(title, b.getType<tile::BufferType>(stages, rows, columns, program.dtype()));
    };
    int64_t depth = depthOf(program.headDim());
    q = buffer("Q", config.teams() * config.queryStages, config.teamRows(), depth);
    k = buffer("K", config.tiles.stages, config.tiles.blockN, depth);
    v = buffer("V", config.tiles.stages, config.tiles.blockN, valueColumns(program, config));
    staging = b.words("output", config.tiles.warps * config.stagingBytes / 4);
    items = b.words("work items", workSlots * WorkItem::kWords);
    keyTiles = b.words("key tiles", config.tiles.stages);
    wanted = b.allocate("work wanted", b.getType<tile::BarriersType>(1, 1));
  }

  int64_t workSlots;
  Ring queries, keys, values, work;
  ScoreTables tables;
  Diagonals diagonals;
  Value q, k, v, staging, items;
  /// For each stage of K: its first key, above its Logits::Flags.
  Value keyTiles;
  /// The K loader arrives here near the end of each item. Taking work any earlier would unbalance
  /// the multiprocessors.
  Value wanted;
};

class HopperForward {
public:
  HopperForward(ModuleOp module, const ForwardWork &work, Formulas &host)
      : b(module, work.name, host), work(work), program(work.program), config(work.config),
        plan(work.plan), packing(work.packing), slices(config.slices(program)),
        shared(b, program, config), logits(b, program, work.audit, Direction::Forward,
                                           attn::Axis::Q, shared.tables, shared.diagonals),
        blocks(min(work.mostItems(), host[Quantity::Multiprocessors] * config.residents)) {}

  Kernel build() {
    b.kernel.setResidents(config.residents);
    RegisterBudget registers = config.registers(program);
    std::optional computing = registers.request(registers.computing()),
                  loading = registers.request(registers.loading());
    b.role("compute", config.teams(), kWarpgroupWarps, computing, [&](const Expr &index) {
      team = index;
      compute();
    });
    b.role("hand out work", 1, 1, loading, [&](const Expr &) { handOutWork(); });
    b.role("load K", 1, 1, loading,
           [&](const Expr &) { loadTiles(Role::K, shared.keys, shared.k); });
    b.role("load V", 1, 1, loading,
           [&](const Expr &) { loadTiles(Role::V, shared.values, shared.v); });
    return b.finish(Kernel::Stage::Attention, blocks, true);
  }

private:
  KernelBuilder b;
  const ForwardWork &work;
  const Program &program;
  const ForwardConfig &config;
  const Plan &plan;
  const HeadPacking &packing;
  Slices slices;
  SharedMemory shared;
  Logits logits;
  Host blocks;
  Expr team;

  WorkItem itemAt(const Expr &number) {
    return WorkItem::read(b, shared.items, shared.work.slot(number), work.list != nullptr);
  }
  /// Waits for an item. One without tiles ends the work.
  Expr hasItem(const Expr &number) {
    shared.work.awaitFull(number);
    return itemAt(number).tiles > 0;
  }
  Site siteOf(const WorkItem &item) const { return plan.siteOf(item.sequence, item.head); }

  //===-- Loading -----------------------------------------------------------------------------===//

  /// Each sequence packs its heads in its own way, which no tensor map could follow.
  void gatherQueries(const WorkItem &item, const Expr &number) {
    b.forRange(0, config.teams(), {}, [&](const Expr &index) {
      auto [head, row] =
          packing.splitRow(b, item, index * config.teamRows() + b.gatheredRows(shared.q));
      Expr isReal = (row < item.sequence.q.length) & (head < item.head + item.heads);
      Expr addresses = select(isReal, rowAddress(b, Role::Q, item.sequence, head, row), 0);
      Expr use = number * config.teams() + index;
      shared.queries.awaitFree(use);
      shared.queries.gather(use, addresses, program.headDim(), shared.q);
    });
  }

  void copyQueries(const WorkItem &item, const Expr &number) {
    TensorMapOf<Host> layout = describeMatrix(b.host, Role::Q, shared.q);
    layout.box[1] = min(1 << packing.rowBits, config.teamRows());
    layout.box[2] = config.teamRows() / layout.box[1];
    Value map = b.tensorMap(layout);
    // Rows of a following sequence come along, but a row affects only its own results.
    auto forTeams = [&](function_ref<void(Expr use, Box box)> body) {
      b.forRange(0, config.teams(), {}, [&](const Expr &index) {
        auto [head, row] = packing.splitRow(b, item, index * config.teamRows());
        body(number * config.teams() + index,
             {item.sequence.q.start + row, head,
              program.isPacked() ? b.i32(0) : item.sequence.index});
      });
    };
    if (config.queryStages == 1 && !config.queriesInRegisters)
      forTeams([&](const Expr &, const Box &box) { box.prefetch(map, shared.q); });
    forTeams([&](const Expr &use, const Box &box) {
      shared.queries.awaitFree(use);
      shared.queries.copy(use, map, box, shared.q);
    });
  }

  void handOutWork() {
    tile::AwaitPreviousKernelOp::create(b);
    Expr ticket = b.blockId(), number = b.i32(0);
    auto publish = [&](const WorkItem &item) {
      shared.work.awaitFree(number);
      item.write(b, shared.items, shared.work.slot(number));
      if (!item.head.isNull())
        shared.tables.fill(shared.work.slot(number), siteOf(item));
      shared.work.publish(number);
    };
    Expr items = work.list ? work.list->items(b) : b.arg32(work.order.items);
    b.whileLoop(
        {&ticket, &number}, [&] { return ticket < items; },
        [&] {
          WorkItem item = work.item(b, ticket);
          b.when(
              item.tiles > 0, {&number},
              [&] {
                publish(item);
                if (work.list)
                  gatherQueries(itemAt(number), number);
                else
                  copyQueries(itemAt(number), number);
                tile::AwaitOp::create(b, shared.wanted, b.i32(0), number & 1);
                number = number + 1;
              },
              [&] { storeEmptyResults(b, work, item); });
          ticket = work.list ? work.list->nextTicket(b, blocks)
                             : work.order.nextTicket(b, ticket, blocks,
                                                     b.host[Quantity::WorkspaceAddress]);
        });
    WorkItem end;
    end.tiles = b.i32(0);
    publish(end);
    if (work.list) {
      tile::StartNextKernelOp::create(b);
      tile::AwaitCopiesOp::create(b, 0);
    }
  }

  void loadTiles(Role role, const Ring &ring, Value buffer) {
    std::optional<MatrixSource> source;
    std::optional<PageSource> pages;
    if (program.isPaged())
      pages.emplace(b, program, role, buffer);
    else
      source.emplace(b, program, role, buffer);
    Expr number = b.i32(0), step = b.i32(0);
    auto loadItem = [&] {
      WorkItem item = itemAt(number);
      const Extent &keys = item.sequence.kv;
      Box origin = source ? source->originOf(item.sequence, item.kvHead) : Box();
      if (role == Role::V && slices.count > 1)
        origin.column = item.part * slices.width;
      TileCursor cursor(b, plan, item);
      if (work.list)
        cursor.skip(item.skipped);
      b.forRange(0, item.tiles, cursor.state(), [&](const Expr &index) {
        TileCursor::Tile tile = cursor.next(work.list ? item.skipped + index : index);
        Expr firstKey = min(tile.index * config.tiles.blockN, keys.length), use = step + index;
        auto acquire = [&] {
          ring.awaitFree(use);
          if (role != Role::K)
            return;
          constexpr int kLead = 3;
          tile::ArriveOp::create(b, shared.wanted, b.i32(0),
                                 equal(index, max(item.tiles - kLead, 0)));
          Expr flags = logits.flagsOf(tile.isPartial, firstKey + config.tiles.blockN > keys.length);
          b.write(firstKey * int{Logits::kFlagsEnd} + flags, shared.keyTiles, ring.slot(use));
        };
        if (pages) {
          pages->load(ring, use, {plan, item, firstKey, keys.length - firstKey, tile.isPartial},
                      origin.column.isNull() ? 0 : origin.column, acquire);
        } else if (source) {
          acquire();
          source->copy(ring, use, origin.below(firstKey));
        }
      });
      shared.work.release(number);
      step = step + item.tiles;
      number = number + 1;
    };
    b.whileLoop({&number, &step}, [&] { return hasItem(number); }, loadItem);
    if (!source)
      tile::AwaitCopiesOp::create(b, 0);
  }

  //===-- Computing ---------------------------------------------------------------------------===//

  Rows rowsOf(const Expr &number) {
    WorkItem item = itemAt(number);
    return packing.rowsOf(b, team, siteOf(item), item, team * config.teamRows(), config.teamRows());
  }

  Turns turns() { return {b, team, config.teams()}; }

  /// What a team holds between tiles: the last tile's weights are yet to be multiplied by V.
  struct State {
    /// The current item, and the tiles of keys taken so far.
    Expr number, step;
    Expr queries;
    Exprs rowTerms;
    Softmax softmax;
    Expr weights, output;

    SmallVector<Expr *> ofTile() { return {&step, &softmax.top, &softmax.sum, &weights, &output}; }
    SmallVector<Expr *> all() {
      SmallVector<Expr *> fields = ofTile();
      fields.append({&number, &queries});
      llvm::append_range(fields, llvm::make_pointer_range(rowTerms));
      return fields;
    }
  };

  Expr queryUse(const State &state) const { return state.number * config.teams() + team; }

  State open(const Expr &number, const Expr &step) {
    State state{number, step};
    state.rowTerms = logits.rowTerms(rowsOf(number));
    shared.queries.awaitFull(queryUse(state));
    if (work.list && !program.isPaged())
      tile::FenceProductsOp::create(b);
    if (config.queriesInRegisters) {
      auto buffer = cast<tile::BufferType>(shared.q.getType());
      Type type = b.getType<tile::RegType>(buffer.getRows(), buffer.getColumns(),
                                           buffer.getElement(), tile::Layout::Mma);
      state.queries = {
          b, tile::LoadOperandOp::create(b, type, shared.q, shared.queries.slot(queryUse(state)))};
    }
    return state;
  }

  Value multiplyKeys(const State &state) {
    KernelBuilder::Stage keys{shared.k, shared.keys.slot(state.step)};
    if (config.queriesInRegisters)
      return b.matmul({state.queries}, keys, true);
    return b.matmul({shared.q, shared.queries.slot(queryUse(state))}, keys, true);
  }

  /// Gathered rows need a fence. One serves Q, K and V, while no product is in flight.
  void awaitPages(const State *previous) {
    if (!program.isPaged())
      return;
    if (previous)
      shared.values.awaitFull(previous->step - 1);
    tile::FenceProductsOp::create(b);
  }

  Value multiplyValues(const State &state) {
    if (!program.isPaged())
      shared.values.awaitFull(state.step - 1);
    return b.matmul({state.weights}, {shared.v, shared.values.slot(state.step - 1)}, false,
                    state.output);
  }

  /// Takes `state` through one tile of keys while `previous`, if any, multiplies its last weights
  /// by V. Gives that product, and the correction that this tile asks of it.
  std::pair<Expr, Expr> advance(State &state, const State *previous, const Expr &isLastTile) {
    shared.keys.awaitFull(state.step);
    awaitPages(previous);
    if (previous)
      turns().take();
    Value scores = multiplyKeys(state), pending;
    if (previous) {
      pending = multiplyValues(*previous);
      turns().pass();
    }
    Expr keyTile = b.read(shared.keyTiles, shared.keys.slot(state.step));
    auto rows = [&] { return rowsOf(state.number); };
    Logits::Tile tile{{&b, rows(), keyTile / int{Logits::kFlagsEnd}, config.tiles.blockN},
                      state.rowTerms,
                      shared.work.slot(state.number),
                      keyTile % int{Logits::kFlagsEnd},
                      rows};
    logits.prepare(tile);
    Dropout dropout(program, tile);

    Expr products = b.wait(scores, previous ? 1 : 0);
    shared.keys.release(state.step);
    if (!config.queriesInRegisters)
      shared.queries.release(queryUse(state), isLastTile);
    else if (state.softmax.top.isNull())
      shared.queries.release(queryUse(state));
    auto [weights, correction] =
        state.softmax.advance(b, logits.apply(tile, products), logits.factor());

    Expr output;
    if (previous) {
      output = b.wait(pending);
      shared.values.release(state.step - 1);
    }
    state.weights = dropout.apply(weights).to(program.dtype());
    state.step = state.step + 1;
    return {output, correction};
  }

  /// Starts an item with its first tile, and meanwhile finishes the previous one.
  State begin(const Expr &number, const State *previous) {
    State state = open(number, previous ? previous->step : b.i32(0));
    Expr output = advance(state, previous, equal(itemAt(number).tiles, 1)).first;
    if (previous)
      finish(*previous, output);
    state.output = b.splat(b.f32(0), config.teamRows(),
                           cast<tile::BufferType>(shared.v.getType()).getColumns());
    return state;
  }

  void finish(const State &state, const Expr &output) {
    WorkItem item = itemAt(state.number);
    Expr row =
        packing.splitRow(b, item, team * config.teamRows() + b.rows(config.teamRows())).second;
    storeResults(b, work, item, rowsOf(state.number), row,
                 {state.softmax, logits.factor(), output, slices}, shared.staging);
    shared.work.release(state.number);
  }

  void compute() {
    b.when(hasItem(b.i32(0)), {}, [&] {
      turns().start();
      State state = begin(b.i32(0), nullptr);
      auto finishTiles = [&] {
        Expr end = state.step + itemAt(state.number).tiles - 1;
        b.whileLoop(
            state.ofTile(), [&] { return state.step < end; },
            [&] {
              State previous = state;
              auto [output, correction] = advance(state, &previous, equal(state.step + 1, end));
              state.output = output * correction;
            });
        return hasItem(state.number + 1);
      };
      b.whileLoop(state.all(), finishTiles, [&] {
        State previous = state;
        State next = begin(state.number + 1, &previous);
        for (auto [to, from] : llvm::zip(state.all(), next.all()))
          *to = *from;
      });
      awaitPages(&state);
      finish(state, b.wait(multiplyValues(state)));
    });
  }
};

} // namespace

SharedUse measureHopperForward(const Program &program, const ForwardConfig &config) {
  return measureShared(program.dtype().getContext(),
                       [&](KernelBuilder &b) { SharedMemory memory(b, program, config); });
}

Kernel buildHopperForward(ModuleOp module, const ForwardWork &work, Formulas &host) {
  return HopperForward(module, work, host).build();
}

} // namespace attnc
