// A block takes one key head, and computes its scores twice: its warps first hold queries, for
// delta and dQ, and then keys, for dK and dV. So they exchange only the queries' stats, shared
// memory holds nothing but the four matrices, and each gradient is rounded once.
#include "lowering/schedule/backward/ScoreGradients.h"
#include "lowering/schedule/backward/SlowBackward.h"
#include "lowering/schedule/tiny/SharedGradients.h"
#include "lowering/schedule/tiny/TinyStats.h"

namespace attnc {
namespace {

using attn::Axis;
using tile::Combiner;
using tile::kWarpRows;
using Later = TinyBlock::Later;

struct TinyWork {
  const Program &program;
  const TinyConfig &config;
  const TinyGrid &grid;
  const Deltas &deltas;
  const SharedGradients &gradients;
  const TinyRepair &repair;
};

class TinyBackward {
public:
  /// Without `isGrouped`, each key head has one query head.
  TinyBackward(ModuleOp module, const TinyWork &work, bool isGrouped, Formulas &host)
      : b(module, isGrouped ? "backward_grouped" : "backward", host), work(work),
        program(work.program), config(work.config), isGrouped(isGrouped),
        block(b, program, config, Direction::Backward),
        byQueries(b, program, Direction::Backward, Axis::Q, block.tables, block.diagonals),
        byKeys(b, program, Direction::Backward, Axis::Kv, block.tables, block.diagonals) {}

  Kernel build(const Host &isChosen) {
    TinyGrid grid = work.grid;
    grid.hasRuns &= !isGrouped;
    learnedSums.resize(learnedReadsOf(program.score).size());
    auto load = [&] {
      block.load(Role::K, block.head);
      block.load(Role::V, block.head);
      if (!isGrouped)
        loadQueries(block.head);
    };
    auto attend = [&] {
      isSpoilt = b.boolean(false);
      if (!isGrouped)
        attendHead();
      else if (config.hasWholeRows())
        attendGroup();
      else
        attendGroupInRounds();
      work.repair.report(b, block, isSpoilt);
    };
    b.kernel.setResidents(isGrouped ? config.gqaResidents : config.residents);
    SmallVector<Expr *> carried = upcoming.state();
    llvm::append_range(carried, llvm::make_pointer_range(learnedSums));
    block.run(grid, {load, [&] { prepare(); }, attend,
                     [&] { work.gradients.store(b, block, block.head, learnedSums); }, carried});
    return b.finish(Kernel::Stage::Attention, grid.blocks() * isChosen, true);
  }

private:
  KernelBuilder b;
  const TinyWork &work;
  const Program &program;
  const TinyConfig &config;
  bool isGrouped;
  TinyBlock block;
  Logits byQueries, byKeys;
  std::optional<Logits::Tile> keptByQueries, keptByKeys;
  Exprs learnedSums;
  /// With whole rows, these are loaded a sequence ahead.
  TinyStats::Given upcoming;
  Expr isSpoilt;

  void loadQueries(const Expr &head) {
    block.load(Role::Q, head);
    block.load(Role::DOut, head);
  }

  void prepare() {
    if (isGrouped)
      return;
    llvm::copy(work.gradients.zeros(b), learnedSums.begin());
    if (config.hasWholeRows())
      upcoming = givenFor(block.sequence, block.head);
    if (!work.grid.preparesOnce)
      return;
    Expr firstRow = block.firstRow();
    keptByQueries = block.prepare(byQueries, block.rowsOf(Axis::Q, block.head, firstRow));
    keptByKeys = block.prepare(byKeys, block.rowsOf(Axis::Kv, block.head, firstRow));
  }

  Deltas::Queries queriesOf(const Expr &head, const Expr &firstRow) {
    return {block.sequence, head, firstRow, b.rows(config.rows())};
  }

  TinyStats::Given givenFor(const Sequence &sequence, const Expr &head) {
    return TinyStats::Given::load(b, {sequence, head, block.firstRow(), b.rows(config.rows())},
                                  config.length);
  }

  /// Of a tile whose block is known to have a huge LSE, or not.
  TinyStats statsOf(const Expr &head, const Expr &firstRow, const Expr &isHuge) {
    Deltas::Queries queries = queriesOf(head, firstRow);
    return {b, program, queries, TinyStats::Given::load(b, queries, 1), isHuge};
  }

  void store(Role gradient, const Expr &head, const Expr &firstRow, const Expr &sums) {
    int64_t columns = columnsOf(program, gradient);
    storeGradient(b, program, gradient, block.sequence, head, firstRow, {columns, columns}, 0, sums,
                  block.staging);
    isSpoilt = work.repair.inspect(b, isSpoilt, sums,
                                   firstRow + b.rows(config.rows()) <
                                       block.sequence.along(axisOf(gradient)).length);
  }

  Expr probabilities(const Logits &logits, const Logits::Tile &tile, const Expr &qk,
                     const Expr &isHuge, function_ref<Expr(Expr RowStats::*)> stat) {
    return ScoreGradients::probabilitiesOf(logits, tile, logits.score(tile, qk),
                                           {qk, isHuge, stat});
  }

  /// From the gradients of the logits to those of the dot products, but for constant factors.
  Expr timesSlope(const Logits &logits, const Logits::Tile &tile, const Expr &qk,
                  const Expr &gradients) {
    if (program.constantSlope())
      return gradients;
    return logits.onScores(tile, qk, gradients, [](Inliner &score, ArrayRef<Expr> v) {
      return Exprs{select(equal(v[0], 0), 0, v[0] * score.result(attn::kSlope))};
    })[0];
  }

  Expr afterDropout(const Dropout &dropout, const Expr &dP) {
    return program.hasDropout() ? dropout.apply(dP) * Dropout::factor(b, program) : dP;
  }

  /// Each thread's sums of P x dP. The slow path can mend dQ and dK after a NaN in a hidden value,
  /// but needs delta for that, so such a dP becomes 0.
  Expr sumWeighted(const Expr &p, Expr &dP) {
    auto sum = [&] { return b.reduceRows(Combiner::Add, p * dP, 4); };
    Expr sums = sum();
    if (program.mask || program.score)
      b.when(b.any(isNotFinite(sums)), {&dP, &sums}, [&] {
        dP = select(equal(p, 0), 0, dP);
        sums = sum();
      });
    return sums;
  }

  /// Unless the group has whole rows, it goes through them once more, first for delta alone.
  void holdQueries(const Expr &head, const Expr &firstRow, TinyStats stats) {
    Rows rows = block.rowsOf(Axis::Q, head, firstRow);
    Later queries = block.operand(Role::Q, firstRow, !config.hasWholeRows()),
          dOut = block.operand(Role::DOut, firstRow, !config.hasWholeRows());
    Dropout::Stream stream = Dropout::streamOf(b, program, rows.site);
    auto scoresOf = [&](const Logits::Tile &tile) {
      Later scores = block.scores(queries, tile), dP = block.multiply(dOut, Role::V, tile);
      Dropout dropout(program, tile, stream);
      auto stat = [&](Expr RowStats::*which) { return stats.*which; };
      Expr qk = scores(), p = probabilities(byQueries, tile, qk, stats.isHuge, stat);
      return std::array{qk, p, afterDropout(dropout, dP())};
    };
    Expr mass = b.splat(b.f32(0), config.rows(), 4), weighted = mass;
    auto addToRowSums = [&](const Expr &p, Expr &dP) {
      mass = mass + b.reduceRows(Combiner::Add, p, 4);
      weighted = weighted + sumWeighted(p, dP);
    };
    auto settle = [&] {
      stats.settle(b.reduceRows(Combiner::Add, mass), b.reduceRows(Combiner::Add, weighted));
      bool comesAgain = isGrouped && !config.hasWholeRows();
      if (comesAgain || needsRepair(program))
        stats.store(work.deltas);
      if (!comesAgain)
        stats.write(block.stats);
    };

    if (!config.hasWholeRows()) {
      block.forScores(byQueries, rows, {}, {&mass, &weighted}, [&](const Logits::Tile &tile) {
        auto [qk, p, dP] = scoresOf(tile);
        addToRowSums(p, dP);
      });
      settle();
    }
    Expr dQ = block.zerosLike(Role::Q);
    block.forScores(byQueries, rows, keptByQueries, {&dQ}, [&](const Logits::Tile &tile) {
      auto [qk, p, dP] = scoresOf(tile);
      if (config.hasWholeRows()) {
        addToRowSums(p, dP);
        settle();
        b.when(stats.isHuge, {&p}, [&] { p = p * approximate<math::Exp2Op>(stats.shift); });
      }
      Expr gradients = p * (dP - stats.delta);
      work.gradients.add(learnedSums, byQueries, tile, qk, gradients);
      dQ = block.addWeighted(dQ, timesSlope(byQueries, tile, qk, gradients), Role::K, tile)();
    });
    store(Role::DQ, head, firstRow, dQ);
  }

  /// Waits for the head's copies, and gives whether its LSE is huge.
  Expr holdAllQueries(const Expr &head) {
    if (config.hasWholeRows()) {
      TinyStats::Given given = isGrouped ? givenFor(block.sequence, head) : upcoming;
      block.awaitLoads(head);
      TinyStats stats(b, program, queriesOf(head, block.firstRow()), given);
      if (work.grid.hasRuns && !isGrouped) {
        Sequence next = block.sequence;
        next.index =
            min(next.index + b.arg32(work.grid.stride), b.arg32(b.host[Quantity::Batch]) - 1);
        upcoming = givenFor(next, head);
      }
      holdQueries(head, block.firstRow(), stats);
      return stats.isHuge;
    }
    Expr isHuge = TinyStats::anyHuge(b, block.sequence, head, config.length);
    block.awaitLoads(head);
    block.forTiles(Axis::Q, {&isSpoilt}, [&](const Expr &firstRow) {
      holdQueries(head, firstRow, statsOf(head, firstRow, isHuge));
    });
    return isHuge;
  }

  /// Adds a head's terms. `onValues` follows those of each tile for dV.
  void holdKeys(const Expr &head, const Expr &firstRow, const Expr &isHuge, Expr &dK, Expr &dV,
                function_ref<void()> onValues = nullptr) {
    Rows rows = block.rowsOf(Axis::Kv, head, firstRow);
    Later keys = block.operand(Role::K, firstRow, config.keepsKeys),
          values = block.operand(Role::V, firstRow, config.keepsKeys);
    Dropout::Stream stream = Dropout::streamOf(b, program, rows.site);
    block.forScores(byKeys, rows, keptByKeys, {&dK, &dV}, [&](const Logits::Tile &tile) {
      Later scores = block.scores(keys, tile), dP = block.multiply(values, Role::DOut, tile);
      Dropout dropout(program, tile, stream);
      auto stat = [&](Expr RowStats::*which) { return TinyStats::read(block.stats, tile, which); };
      Expr qk = scores(), p = probabilities(byKeys, tile, qk, isHuge, stat);
      Later ofValues = block.addWeighted(dV, dropout.apply(p), Role::DOut, tile);
      if (onValues) {
        dV = ofValues();
        onValues();
      }
      Expr centred = afterDropout(dropout, dP());
      centred = centred - stat(&RowStats::delta);
      dK = block.addWeighted(dK, timesSlope(byKeys, tile, qk, p * centred), Role::Q, tile)();
      if (!onValues)
        dV = ofValues();
    });
  }

  void attendHead() {
    Expr isHuge = holdAllQueries(block.head);
    block.sync();
    block.forTiles(Axis::Kv, {&isSpoilt}, [&](const Expr &firstRow) {
      Expr dK = block.zerosLike(Role::K), dV = block.zerosLike(Role::V);
      auto storeValues = [&] { store(Role::DV, block.head, firstRow, dV); };
      if (config.hasWholeRows() && !config.takesWgmma) {
        // dV then leaves its registers to dK.
        holdKeys(block.head, firstRow, isHuge, dK, dV, storeValues);
      } else {
        holdKeys(block.head, firstRow, isHuge, dK, dV);
        storeValues();
      }
      store(Role::DK, block.head, firstRow, dK);
    });
  }

  /// The query heads take turns in shared memory.
  void forHeads(KernelBuilder::Carried carried, function_ref<void(const Expr &)> visit) {
    Expr group = b.arg32(groupSize(b.host));
    b.forRange(block.head * group, (block.head + 1) * group, carried, [&](const Expr &head) {
      loadQueries(head);
      visit(head);
      block.sync();
    });
  }

  void attendGroup() {
    Expr firstRow = block.firstRow(), dK = block.zerosLike(Role::K), dV = block.zerosLike(Role::V);
    forHeads({&isSpoilt, &dK, &dV}, [&](const Expr &head) {
      learnedSums = work.gradients.zeros(b);
      Expr isHuge = holdAllQueries(head);
      work.gradients.store(b, block, head, learnedSums);
      block.sync();
      holdKeys(head, firstRow, isHuge, dK, dV);
    });
    store(Role::DK, block.head, firstRow, dK);
    store(Role::DV, block.head, firstRow, dV);
  }

  /// Without whole rows, the query heads come again from L2 for each round of tiles of keys.
  void attendGroupInRounds() {
    forHeads({&isSpoilt}, [&](const Expr &head) { holdAllQueries(head); });
    const Expr &keys = block.sequence.kv.length;
    auto takeRound = [&](const Expr &first) {
      Expr firstRow = first + block.firstRow();
      Expr dK = block.zerosLike(Role::K), dV = block.zerosLike(Role::V);
      forHeads({&dK, &dV}, [&](const Expr &head) {
        Expr isHuge = TinyStats::anyHuge(b, block.sequence, head, config.length);
        block.forTiles(Axis::Q, {}, [&](const Expr &firstQuery) {
          TinyStats stats = statsOf(head, firstQuery, isHuge);
          stats.restore(work.deltas);
          stats.write(block.stats);
        });
        block.awaitLoads(head);
        b.when(firstRow < keys, {&dK, &dV}, [&] { holdKeys(head, firstRow, isHuge, dK, dV); });
      });
      store(Role::DK, block.head, firstRow, dK);
      store(Role::DV, block.head, firstRow, dV);
    };
    b.forRange(0, keys, {&isSpoilt}, takeRound, config.warps() * kWarpRows);
  }
};

} // namespace

Host addTinyBackward(ModuleOp module, const Program &program, const TinyConfig &config,
                     Formulas &host, Variant &variant) {
  std::vector<Kernel> &kernels = variant.kernels;
  Regions workspace{host[Quantity::WorkspaceAddress]};
  TinyGrid grid(program, config, Direction::Backward, host[Quantity::KvHeads], host);
  Host isGrouped = 1 < groupSize(host);
  grid.stride = select(isGrouped, host[Quantity::Batch], grid.stride);
  grid.require(config, variant, host);

  Faults faults(program, nullptr, variant);
  Deltas deltas(program, host, workspace);
  SharedGradients gradients(program, config, grid, host, workspace);
  TinyRepair repair(program, config, faults, grid.heads, host, workspace);
  TinyWork work{program, config, grid, deltas, gradients, repair};
  const LearnedSums &learned = gradients.learned;

  learned.addClearingKernel(module, kernels);
  kernels.push_back(TinyBackward(module, work, false, host).build(1 - isGrouped));
  kernels.push_back(TinyBackward(module, work, true, host).build(isGrouped));
  if (program.isPacked())
    kernels.push_back(buildIncompleteDeltas(module, program, faults, deltas, repair));
  for (bool measures : {true, false})
    learned.addSinkKernel(module, deltas, measures, kernels);
  gradients.addKernel(module, kernels);
  if (needsRepair(program)) {
    BlockTable noLists;
    SlowBackward slow{program, faults, deltas, learned, noLists, kWarpRows, kWarpRows};
    kernels.push_back(repair.build(module, "backward_repair", backwardResults(slow),
                                   std::bind_front(spoilLearned, slow)));
  }
  learned.addStoringKernels(module, kernels);
  return workspace.bytes;
}

} // namespace attnc
