// What the kernels of both passes share. A stage has 16 rows, and MMAs span as many stages as they
// need, so a sequence costs only the rows that it fills.
#ifndef ATTNC_LOWERING_SCHEDULE_TINY_TINYBLOCK_H
#define ATTNC_LOWERING_SCHEDULE_TINY_TINYBLOCK_H

#include "lowering/schedule/operands/MmaOperands.h"
#include "lowering/schedule/program/Logits.h"
#include "lowering/schedule/tiny/Tiny.h"

namespace attnc {

/// Which sequences a block takes, all for the same head.
struct TinyGrid {
  /// `heads` are those of Q, or of K.
  TinyGrid(const Program &program, const TinyConfig &config, Direction direction, Host heads,
           Formulas &host);

  Host heads;
  /// Block i starts with sequence i / heads, and goes on in these steps.
  Host stride;
  /// Whether a block may have several.
  bool hasRuns;
  /// Whether `Logits::prepare` gives the same for all of a block's sequences, from global memory.
  bool preparesOnce;

  Host blocks() const { return heads * stride; }
  /// Leaves calls that are too long, or too large to number, to the next variant.
  void require(const TinyConfig &config, Variant &variant, Formulas &host) const;
};

class TinyBlock {
public:
  TinyBlock(KernelBuilder &b, const Program &program, const TinyConfig &config,
            Direction direction);

  ScoreTables tables;
  Diagonals diagonals;
  /// For `tile.store_rows`, and in the backward pass for the queries' RowStats.
  Value staging, stats;

  // From `run`.
  Expr group, head;
  Sequence sequence;

  /// Adds the role. `load` starts the current sequence's copies, `prepare` runs once under the
  /// first ones, and `attend` awaits them. Only `attend` changes what is `carried`, which `prepare`
  /// sets. Only a block that may have several sequences runs `finish`.
  struct Steps {
    function_ref<void()> load, prepare, attend, finish;
    KernelBuilder::Carried carried;
  };
  void run(const TinyGrid &grid, const Steps &steps);

  void load(Role matrix, const Expr &ofHead) const;
  /// Fills the tables for a query head, and waits for what all warps have loaded.
  void awaitLoads(const Expr &queryHead) const;
  void sync() const { b.sync(0, config.warps()); }

  /// Of the group's first tile.
  Expr firstRow() const { return group * config.rows(); }
  /// Visits the group's tiles along an axis. With whole rows its one tile may be only padding.
  void forTiles(attn::Axis axis, KernelBuilder::Carried carried,
                function_ref<void(const Expr &firstRow)> visit) const;
  Rows rowsOf(attn::Axis axis, const Expr &queryHead, const Expr &firstRow) const;
  /// For whole rows: what `forScores` then need not prepare.
  Logits::Tile prepare(const Logits &logits, const Rows &rows) const;
  /// Visits the rows' prepared tiles of scores, but not those that the mask's bounds rule out.
  void forScores(const Logits &logits, const Rows &rows, const std::optional<Logits::Tile> &kept,
                 KernelBuilder::Carried carried,
                 function_ref<void(const Logits::Tile &)> visit) const;

  /// It is called once, where the value is needed. A wgmma runs until then, and mma.sync starts
  /// only then, to spare registers.
  using Later = std::function<Expr()>;
  /// A tile of a matrix's rows, as the left operand of `multiply`. With `isKept` it is loaded now.
  Later operand(Role matrix, const Expr &firstRow, bool isKept) const;
  /// Those rows x the tile's columns of a matrix, transposed.
  Later multiply(const Later &rows, Role matrix, const Pairs &tile) const;
  /// The same with K for rows of queries, and with Q for rows of keys.
  Later scores(const Later &rows, const Pairs &tile) const;
  Expr zerosLike(Role matrix) const;
  /// sums + weights x the tile's columns of a matrix. It starts at once.
  Later addWeighted(const Expr &sums, const Expr &weights, Role matrix, const Pairs &tile) const;

private:
  KernelBuilder &b;
  const Program &program;
  const TinyConfig &config;
  bool learnsScore;
  std::map<Role, MmaStream> matrices;
  /// The first stage of the current sequence's slot.
  Expr firstStage;
  /// With two slots, `awaitLoads` starts the next sequence's copies by this.
  std::function<void()> loadNext;

  void takeRun(const TinyGrid &grid, const Steps &steps);
  Expr stageOf(const Expr &row) const { return firstStage + row / tile::kWarpRows; }
  /// Whether the padding among keys is hidden by starting its scores from -inf.
  bool startsHidden() const {
    return !program.score && !config.takesWgmma && config.hasWholeRows();
  }
  Expr addProducts(const Expr &sums, const Expr &rows, Role matrix, const Pairs &tile) const;
  Later startWgmma(const Expr &lhs, Role matrix, const Pairs &tile, const Expr &sums) const;
  Logits::Tile tileOf(const Logits &logits, const Rows &rows, const Expr &first, int64_t columns,
                      const Expr &isPartial) const;
  /// Whether the mask holds for all pairs of such a tile, and whether it may for any.
  Exprs boundsOf(const Rows &rows, const Expr &first, int64_t columns) const;
};

} // namespace attnc

#endif
