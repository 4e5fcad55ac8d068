// A block takes one query head. It has no pipeline: the other blocks on its multiprocessor compute
// while it loads.
#include "lowering/schedule/forward/Epilogue.h"
#include "lowering/schedule/forward/SlowForward.h"
#include "lowering/schedule/guards/IndexChecks.h"
#include "lowering/schedule/program/Dropout.h"
#include "lowering/schedule/tiny/TinyRepair.h"

namespace attnc {
namespace {

constexpr attn::Axis kQueries = attn::Axis::Q;

class TinyForward {
public:
  TinyForward(ModuleOp module, const Program &program, const TinyConfig &config,
              const TinyRepair &repair, Formulas &host)
      : b(module, "forward", host), program(program), config(config), repair(repair),
        block(b, program, config, Direction::Forward),
        logits(b, program, Direction::Forward, kQueries, block.tables, block.diagonals) {}

  Kernel build(const TinyGrid &grid) {
    auto load = [&] {
      block.load(Role::Q, block.head);
      for (Role matrix : {Role::K, Role::V})
        block.load(matrix, block.head / b.arg32(groupSize(b.host)));
    };
    auto prepare = [&] {
      if (grid.preparesOnce)
        kept = block.prepare(logits, block.rowsOf(kQueries, block.head, block.firstRow()));
    };
    auto attend = [&] {
      block.awaitLoads(block.head);
      Expr isSpoilt = b.boolean(false);
      block.forTiles(kQueries, {&isSpoilt},
                     [&](const Expr &firstRow) { attendRows(firstRow, isSpoilt); });
      repair.report(b, block, isSpoilt);
    };
    b.kernel.setResidents(config.residents);
    block.run(grid, {load, prepare, attend});
    return b.finish(Kernel::Stage::Attention, grid.blocks(), false);
  }

private:
  KernelBuilder b;
  const Program &program;
  const TinyConfig &config;
  const TinyRepair &repair;
  TinyBlock block;
  Logits logits;
  std::optional<Logits::Tile> kept;

  void attendRows(const Expr &firstRow, Expr &isSpoilt) {
    Rows rows = block.rowsOf(kQueries, block.head, firstRow);
    TinyBlock::Later queries = block.operand(Role::Q, firstRow, true);
    Expr output = block.zerosLike(Role::V);
    Softmax softmax =
        config.hasWholeRows() ? Softmax() : Softmax::ofNothing(b, rows.count(), false);
    Dropout::Stream stream = Dropout::streamOf(b, program, rows.site);
    SmallVector<Expr *> carried = softmax.state();
    carried.push_back(&output);
    block.forScores(logits, rows, kept, carried, [&](const Logits::Tile &tile) {
      TinyBlock::Later qk = block.scores(queries, tile);
      Dropout dropout(program, tile, stream);
      auto [weights, correction] = softmax.advance(b, logits.apply(tile, qk()), logits.factor());
      output = block.addWeighted(correction.isNull() ? output : output * correction,
                                 dropout.apply(weights), Role::V, tile)();
    });

    auto [normaliser, lse] = Softmax::ofRowSums(b, b.reduceRows(tile::Combiner::Add, softmax.sum),
                                                softmax.runningMax * logits.factor(),
                                                Logits::sink(b, program, rows.site, rows.head, {}));
    output = output * (normaliser * Dropout::factor(b, program));
    Expr row = firstRow + b.rows(rows.count());
    Slices(program.vHeadDim(), program.vHeadDim())
        .store(b, program.dtype(), 0, output,
               rowAddress(b, Role::Out, block.sequence, block.head, row), rows.isReal,
               block.staging);
    storeLse(b, block.sequence, block.head, row, rows.isReal, lse);
    isSpoilt = repair.inspect(b, isSpoilt, output, rows.isReal);
  }
};

} // namespace

Host addTinyForward(ModuleOp module, const Program &program, const Program *audit,
                    const TinyConfig &config, Formulas &host, Variant &variant) {
  Regions workspace{host[Quantity::WorkspaceAddress]};
  TinyGrid grid(program, config, Direction::Forward, host[Quantity::Heads], host);
  grid.require(config, variant, host);
  Faults faults(program, audit, variant);
  TinyRepair repair(program, config, faults, grid.heads, host, workspace);
  variant.kernels.push_back(TinyForward(module, program, config, repair, host).build(grid));
  Plan tiling(program, kQueries, config.tiles(), host);
  if (needsRepair(program))
    variant.kernels.push_back(
        repair.build(module, "repair", forwardResults(program, tiling, faults), nullptr));
  if (audit)
    addIndexChecks(module, faults, tiling.blockTable, host, workspace, variant.kernels);
  return workspace.bytes;
}

} // namespace attnc
