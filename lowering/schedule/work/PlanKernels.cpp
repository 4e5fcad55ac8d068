// The kernels that fill a plan: block table, summaries, classes or runs, bits, order.
#include "lowering/schedule/program/CallerLists.h"
#include "lowering/schedule/work/TileSearch.h"

namespace attnc {
namespace {

using tile::Combiner;
using tile::kWarpThreads;

class PlanKernels {
public:
  PlanKernels(ModuleOp module, StringRef prefix, const Program &program, const Plan &plan,
              Formulas &host, std::vector<Kernel> &kernels)
      : module(module), prefix(prefix), program(program), plan(plan), host(host), kernels(kernels),
        firstKernel(kernels.size()) {}

  void addAll(PlanUse use) {
    if (program.hasBlockLists())
      addBlockTable();
    if (bounds.needsSummaries())
      addSummaries();
    // A mask that reads tensors may leave many tiles undecided, which need more than one block.
    Host isGeneral = 1;
    if (use == PlanUse::Lengths && !program.maskReadsTensors() && !bounds.needsSummaries()) {
      isGeneral = max(plan.outer.block < host[Quantity::QLen], plan.usesRuns());
      addWholeRows(1 - isGeneral);
    }
    Host inWords = isGeneral - plan.usesRuns(), isShared = 0;
    if (readsPairs(program.mask) && !host.order) {
      isShared = classWords() * 4 * kTilesPerByte < residentWarps(host);
      addSharedClasses(inWords * isShared);
    }
    addClasses(inWords * (1 - isShared));
    if (plan.runs)
      addRuns(*plan.runs);
    if (plan.spans)
      kernels.push_back(plan.spans->buildKernel(module, prefix + "_spans", plan, host));
    if (plan.seenKeys)
      kernels.push_back(buildSeenKeysKernel(module, program, plan, isGeneral, host));
    if (plan.allBits)
      kernels.push_back(
          buildPartialBitsKernel(module, prefix + "_bits", program, plan, *plan.allBits, host));
    if (use != PlanUse::Classes)
      addOrder(isGeneral);
  }

private:
  ModuleOp module;
  std::string prefix;
  const Program &program;
  const Plan &plan;
  Formulas &host;
  std::vector<Kernel> &kernels;
  size_t firstKernel;
  TileBounds bounds{program, plan};

  void finish(KernelBuilder &b, const Host &blocks) {
    // Loads of the block table do not wait, so its readers start only when it is complete.
    bool followsTable = program.hasBlockLists() && kernels.size() == firstKernel + 1;
    kernels.push_back(b.finish(Kernel::Stage::Plan, blocks, !followsTable));
  }

  //===-- Block lists -------------------------------------------------------------------------===//

  void addBlockTable() {
    KernelBuilder b(module, prefix + "_block_table", host);
    const BlockTable &table = plan.blockTable;
    Host units = table.sequences * table.heads * table.rows;
    addWarpRole(b, "row of blocks", units, [&](const Expr &unit, const Expr &warp) {
      Expr which = unit / b.arg32(table.rows), rowBytes = b.arg32(table.rowBytes());
      Expr head = which % b.arg32(table.heads), queries = unit % b.arg32(table.rows);
      Sequence sequence = Sequence::load(b, which / b.arg32(table.heads), program.storage());
      Expr row = b.arg64(table.address) + (unit * rowBytes).i64();
      auto clear = [&](const Expr &first) {
        Expr byte = first + b.lanes() * 4;
        b.store(b.i32(0), row + byte.i64(), byte < rowBytes);
      };
      b.forRange(0, rowBytes, {}, clear, 4 * kWarpThreads);

      for (const CallerList &list : kCallerLists) {
        Expr isListed = queries + sequence.q.start * b.arg32(host[list.indices].number()) <
                        b.arg32(host[list.indices].size(2));
        Expr count =
            min(list.loadCount(b, sequence, head, queries, isListed), b.arg32(list.length(host)));
        auto mark = [&](const Expr &first) {
          Expr place = first + b.lanes();
          Expr block = b.loadInput(CallerList::addressOf(b, list.indices, sequence, head, queries) +
                                       bytesAlong(b, host[list.indices], 3, place),
                                   place < count, b.i32(-1));
          b.store(b.i32(int{list.kind}).to(b.getI8Type()), row + block.i64(),
                  within(block, b.arg32(table.columns)));
        };
        b.sync(warp + 1, 1); // later writes must win
        b.forRange(0, count, {}, mark, kWarpThreads);
      }
    });
    finish(b, ceilDiv(units, kWarpsPerBlock));
  }

  //===-- Summaries ---------------------------------------------------------------------------===//

  void addSummaries() {
    KernelBuilder b(module, prefix + "_summaries", host);
    finish(b, bounds.addSummaryRoles(b));
  }

  //===-- Classes -----------------------------------------------------------------------------===//

  /// Each step of the exact evaluation looks at this many rows, spread over the tile. Steps come
  /// from both ends in turn, so the first two usually find both kinds of pair.
  static constexpr int64_t kRowsPerStep = 4;

  Expr tilesOf(const TilePlace &place) const {
    return select(place.tile.rows > 0, ceilDiv(place.site.columns().length, plan.inner.block), 0);
  }

  /// A tile's positions along one axis.
  struct Side {
    Expr first, count;
    int64_t block;

    Expr steps() const { return min(count, block / kRowsPerStep); }
  };
  /// A dense mask lies in memory query by query, so lanes take its keys in any plan.
  bool stepsThroughColumns() const {
    return plan.outer.axis == attn::Axis::Kv && readsPairs(program.mask);
  }

  static constexpr int kVisible = 1, kHidden = 2, kTilesPerByte = 4;
  static_assert(kVisible == ATTNC_TILE_FULL && (kVisible | kHidden) == ATTNC_TILE_PARTIAL);
  /// From the kinds of pair that each tile of a word has shown.
  static Expr classesOf(const Expr &kinds) { return kinds & (kinds & Plan::kVisitedBits) * 3; }

  Host classWords() const { return plan.tables() * plan.rows * plan.rowWords; }

  /// Evaluates the mask until these steps have shown a visible and a hidden pair.
  Expr kindsOfPairs(KernelBuilder &b, const TilePlace &place, const Expr &column, Expr step,
                    int64_t stride) const {
    const Site &site = place.site;
    // They are made anew at each step, so that the loop holds few registers.
    auto sides = [&] {
      Expr first = column * plan.inner.block;
      Side rows{site.rows().offset + place.tile.firstRow, place.tile.rows, plan.outer.block};
      Side columns{site.columns().offset + first,
                   min(site.columns().length - first, plan.inner.block), plan.inner.block};
      return stepsThroughColumns() ? std::pair(columns, rows) : std::pair(rows, columns);
    };
    Expr seen = b.i32(0);
    b.whileLoop(
        {&seen, &step},
        [&] { return (step < sides().first.steps()) & (seen < (kVisible | kHidden)); },
        [&] {
          auto [stepped, ofLanes] = sides();
          Expr runs = b.iota(tile::Index::Row, kRowsPerStep, b.lanesLayout());
          Expr inRun = select(equal(step % 2, 0), step / 2, stepped.steps() - 1 - step / 2);
          Exprs positions = {
              positionsAcross(stepped.first, runs * (stepped.block / kRowsPerStep) + inRun,
                              stepped.count),
              positionsAcross(ofLanes.first, b.lanesFor(ofLanes.block), ofLanes.count)};
          if (stepsThroughColumns())
            std::swap(positions[0], positions[1]);
          Exprs kinds = map(positions, [&](ArrayRef<Expr> v) {
            Inliner mask(b, program, program.mask, site, site.pair(site.head, v[0], v[1]));
            return Exprs{select(mask.result(), b.i32(kVisible), kHidden)};
          });
          seen = seen | b.reduce(Combiner::Or, kinds[0]);
          step = step + stride;
        });
    return seen;
  }

  Expr exactClass(KernelBuilder &b, const TilePlace &place, const Expr &column) const {
    return classesOf(kindsOfPairs(b, place, column, b.i32(0), 1));
  }

  /// The classes of `count` tiles from `firstTile` on, as bits of one word.
  Expr classify(KernelBuilder &b, const TilePlace &place, const Expr &row, const Expr &firstTile,
                const Expr &count) const {
    Expr lane = b.lanes(), live = lane < count;
    auto gather = [&](const Expr &chosen) {
      return b.reduce(Combiner::Or, select(chosen, 1 << ((2 * lane) & 31), 0));
    };
    if (!program.mask)
      return gather(live);
    Exprs holds = bounds.of(b, place, row, firstTile + lane, live);
    Expr word = gather(live & holds[0]), undecided = gather(live & holds[1] & ~holds[0]);
    b.whileLoop(
        {&word, &undecided}, [&] { return unequal(undecided, 0); },
        [&] {
          Expr bit = emit<math::CountTrailingZerosOp>(undecided);
          word = word | (exactClass(b, place, firstTile + bit / 2) << bit);
          undecided = undecided & (undecided - 1);
        });
    return word;
  }

  void addClasses(const Host &isNeeded) {
    KernelBuilder b(module, prefix + "_classes", host);
    // A warp takes a word of tiles, or only a byte if that is needed to fill the GPU.
    Host words = classWords();
    Host unitBytes = select(words < residentWarps(host), 1, 4);
    Host units = words * 4 / unitBytes;
    auto fillUnit = [&](const Expr &unit, const Expr &) {
      Expr bytes = b.arg32(unitBytes), rowBytes = b.arg32(plan.rowWords * 4),
           firstByte = unit * bytes;
      Expr row = firstByte / rowBytes, firstTile = firstByte % rowBytes * 4;
      TilePlace place = bounds.locate(b, plan.outer, row);
      Expr count =
          min(ceilDiv(place.site.columns().length, plan.inner.block) - firstTile, bytes * 4);
      Expr word = b.i32(0);
      b.when((place.tile.rows > 0) & (count > 0), {&word},
             [&] { word = classify(b, place, row, firstTile, count); });
      Expr lane = b.lanes();
      b.store((word >> ((8 * lane) & 31)).to(b.getI8Type()),
              b.arg64(plan.classes) + (firstByte + lane).i64(), lane < bytes);
    };
    if (host.order) {
      // Its intervals take more registers, above all where sizes are not constants.
      Host blocks = TileSearch::addRole(b, "tiles of a row", units, fillUnit);
      b.kernel.setResidents(4 - (host.order->readsScalars() ? 1 : 0) -
                            (host.hasRaggedOrder ? 1 : 0));
      return finish(b, blocks * isNeeded);
    }
    b.kernel.setResidents(kRoomyResidents);
    addWarpRole(b, "tiles of a row", units, fillUnit);
    finish(b, ceilDiv(units * isNeeded, kWarpsPerBlock));
  }

  /// Each step through a dense mask waits for memory. So where tiles are few, a block takes one
  /// byte of classes, and several of its warps share each tile.
  void addSharedClasses(const Host &isNeeded) {
    constexpr int64_t kShares = kWarpThreads / kTilesPerByte;
    KernelBuilder b(module, prefix + "_shared_classes", host);
    Value found = b.words("kinds", kWarpThreads);
    b.role("share of a tile", kWarpThreads, 1, std::nullopt, [&](const Expr &warp) {
      b.joinChain();
      Expr rowBytes = b.arg32(plan.rowWords * 4), row = b.blockId() / rowBytes;
      Expr inByte = warp / kShares, tile = b.blockId() % rowBytes * kTilesPerByte + inByte;
      TilePlace place = bounds.locate(b, plan.outer, row);
      Expr kinds = b.i32(0);
      b.when(tile < tilesOf(place), {&kinds}, [&] {
        Expr isOwn = equal(b.lanes(), 0);
        Exprs holds = bounds.of(b, place, row, tile + b.lanes(), isOwn);
        kinds = b.any(isOwn & holds[0]).i32();
        b.when(b.any(isOwn & holds[1] & ~holds[0]), {&kinds},
               [&] { kinds = kindsOfPairs(b, place, tile, warp % kShares, kShares); });
      });
      b.write(kinds << 2 * inByte, found, warp);
      b.sync(0, kWarpThreads);
      b.store(classesOf(b.reduce(Combiner::Or, b.read(found, b.lanes()))).to(b.getI8Type()),
              b.arg64(plan.classes) + b.blockId().i64(), equal(warp, 0));
    });
    finish(b, classWords() * 4 * isNeeded);
  }

  /// Where each sequence has one row of tiles, a block does all for it, in a single launch. The
  /// rows stay in their order.
  void addWholeRows(const Host &isNeeded) {
    KernelBuilder b(module, prefix + "_rows", host);
    b.kernel.setResidents(2);
    b.kernel.setAwaitsCaller(true);
    Value totals = b.words("totals", 3 * kWarpsPerBlock);
    b.role("words of a row", kWarpsPerBlock, 1, std::nullopt, [&](const Expr &warp) {
      tile::StartNextKernelOp::create(b);
      Expr row = b.blockId(), rowWords = b.arg32(plan.rowWords);
      TilePlace place = bounds.locate(b, plan.outer, row);
      Expr tiles = tilesOf(place), words = ceilDiv(tiles, Plan::kTilesPerWord);
      Expr visited = b.i32(0), first = rowWords, last = b.i32(0);
      auto classifyWord = [&](const Expr &word) {
        Expr firstTile = word * Plan::kTilesPerWord;
        Expr bits = classify(b, place, row, firstTile, min(tiles - firstTile, Plan::kTilesPerWord));
        b.store(bits, plan.classWord(b, row, word), true);
        visited = visited + emit<math::CtPopOp>(bits & Plan::kVisitedBits);
        first = select(unequal(bits, 0), min(first, word), first);
        last = select(unequal(bits, 0), word, last);
        if (!plan.seenKeys)
          return;
        b.sync(warp + 1, 1);
        forLanes(b, unequal((bits >> b.lanes()) & b.lanes() & 1, 0), {}, [&](const Lane &bit) {
          findSeenKeys(b, program, plan, place.site, firstTile + bit.index / 2);
        });
      };
      b.forRange(warp, words, {&visited, &first, &last}, classifyWord, kWarpsPerBlock);
      auto clear = [&](const Expr &word) {
        b.store(b.i32(0), plan.classWord(b, row, word + b.lanes()), word + b.lanes() < rowWords);
      };
      b.forRange(words + warp * kWarpThreads, rowWords, {}, clear, kWarpsPerBlock * kWarpThreads);

      for (auto [index, total] : llvm::enumerate(Exprs{visited, first, last}))
        b.write(total, totals, index * kWarpsPerBlock + warp);
      b.sync(0, kWarpsPerBlock);
      auto ofWarps = [&](int64_t index) {
        return b.read(totals, index * kWarpsPerBlock + b.lanes() % kWarpsPerBlock);
      };
      auto store = [&](Plan::OrderField field, const Expr &value) {
        b.store(value, plan.orderField(b, row, field), equal(warp, 0));
      };
      store(Plan::kRow, row % b.arg32(plan.rows));
      store(Plan::kRank, row % b.arg32(plan.rows));
      store(Plan::kVisitedTiles,
            b.reduce(Combiner::Add, select(b.lanes() < kWarpsPerBlock, ofWarps(0), 0)));
      store(Plan::kFirstWord, min(b.reduce(Combiner::Min, ofWarps(1)), rowWords - 1));
      store(Plan::kLastWord, b.reduce(Combiner::Max, ofWarps(2)));
    });
    finish(b, plan.tables() * plan.rows * isNeeded);
  }

  void addRuns(const TileRuns &runs) {
    TileSearch search(program, plan);
    search.addSummaryKernel(module, prefix + "_ranges", Kernel::Stage::Plan, runs.areUsed, host,
                            kernels);
    KernelBuilder b(module, prefix + "_runs", host);
    auto fillRow = [&](const Expr &row, const Expr &warp) {
      TilePlace place = bounds.locate(b, plan.outer, row);
      Expr tiles = tilesOf(place);
      auto find = [&](KernelBuilder::Carried carried, function_ref<Expr()> hasRoom,
                      TileRuns::Append append) {
        auto held = [&](const Expr &first, const Expr &count) {
          append({first, count, b.boolean(false)});
        };
        if (!program.mask)
          return b.when(tiles > 0, carried, [&] { held(b.i32(0), tiles); });
        auto undecided = [&](const Expr &tile) {
          Expr kind = exactClass(b, place, tile);
          b.when(unequal(kind, int{ATTNC_TILE_EMPTY}), carried,
                 [&] { append({tile, b.i32(1), equal(kind, int{ATTNC_TILE_PARTIAL})}); });
        };
        search.search(b, place, row, b.i32(0), tiles, {carried, undecided, held, hasRoom});
      };
      runs.fill(b, row, warp, find);
    };
    finish(b, TileSearch::addRole(b, "row of tiles", plan.tables() * plan.rows, fillRow) *
                  runs.areUsed);
  }

  //===-- Order -------------------------------------------------------------------------------===//

  /// Sorts each window of a table's rows by counting, for each row, the rows that go before it.
  /// Beyond a window's worth of rows, order no longer matters for balance.
  void addOrder(const Host &isNeeded) {
    constexpr int64_t kWindow = 1024, kWarps = kWindow / kWarpThreads, kInFlight = 16;
    KernelBuilder b(module, prefix + "_order", host);
    Value lengths = b.words("lengths", kWindow);
    Host windows = ceilDiv(plan.rows, kWindow);
    b.role("window of rows", kWarps, 1, std::nullopt, [&](const Expr &warp) {
      b.joinChain();
      Expr rows = b.arg32(plan.rows), table = b.blockId() / b.arg32(windows);
      Expr first = b.blockId() % b.arg32(windows) * kWindow, count = min(rows - first, kWindow);
      Expr mine = warp * kWarpThreads + b.lanes(), live = mine < count;
      Expr hasRows = warp * kWarpThreads < count, base = table * rows + first;

      Expr visited = mine * 0, firstWord = visited, lastWord = visited;
      auto addWords = [&](const Expr &firstOfRound) {
        Exprs loaded;
        for (int64_t step = 0; step < kInFlight; ++step)
          loaded.push_back(b.load(plan.classWord(b, base + mine, firstOfRound + step),
                                  live & (firstOfRound + step < b.arg32(plan.rowWords)), b.i32(0)));
        for (auto [step, bits] : llvm::enumerate(loaded)) {
          firstWord = select(equal(visited, 0) & unequal(bits, 0), firstOfRound + step, firstWord);
          lastWord = select(unequal(bits, 0), firstOfRound + step, lastWord);
          visited = visited + emit<math::CtPopOp>(bits & Plan::kVisitedBits);
        }
      };
      auto ofRuns = [&](const TileRuns &runs) {
        visited = runs.tilesOf(b, base + mine, live);
        firstWord = firstWord + 1;
        lastWord = runs.countOf(b, base + mine, live);
      };
      plan.byForm(b, {&visited, &firstWord, &lastWord}, ofRuns, [&] {
        b.forRange(0, select(hasRows, b.arg32(plan.rowWords), 0), {&visited, &firstWord, &lastWord},
                   addWords, kInFlight);
      });
      b.write(visited, lengths, mine);
      b.sync(0, kWarps);

      Expr rank = mine * 0;
      b.forRange(0, select(hasRows, count, 0), {&rank}, [&](const Expr &other) {
        rank = rank + (b.read(lengths, other) + (other < mine).i32() > visited).i32();
      });
      b.store(first + mine, plan.orderField(b, base + rank, Plan::kRow), live);
      b.store(visited, plan.orderField(b, base + rank, Plan::kVisitedTiles), live);
      b.store(firstWord, plan.orderField(b, base + rank, Plan::kFirstWord), live);
      b.store(lastWord, plan.orderField(b, base + rank, Plan::kLastWord), live);
      b.store(first + rank, plan.orderField(b, base + mine, Plan::kRank), live);

      Expr counter = b.arg64(host[Quantity::WorkspaceAddress]);
      b.store(b.i32(0), counter, unequal(counter, 0) & equal(b.blockId() + warp, 0));
    });
    finish(b, plan.tables() * windows * isNeeded);
  }
};

} // namespace

void addPlanKernels(ModuleOp module, StringRef prefix, const Program &program, const Plan &plan,
                    Formulas &host, std::vector<Kernel> &kernels, PlanUse use) {
  PlanKernels(module, prefix, program, plan, host, kernels).addAll(use);
}

Kernel buildResetKernel(ModuleOp module, const Host &isNeeded, Formulas &host) {
  KernelBuilder b(module, kResetKernel, host);
  b.role("counter", 1, 1, std::nullopt, [&](const Expr &) {
    tile::StartNextKernelOp::create(b);
    b.store(b.i32(0), b.arg64(host[Quantity::WorkspaceAddress]), true);
  });
  return b.finish(Kernel::Stage::Attention, isNeeded, false);
}

} // namespace attnc
