// How the pairs are shared out for summing. A *cell* is one block of pairs, for one run of heads.
// A thread block takes whole cells: as many as fit one tile, or along either axis a single one that
// spans several tiles. No sum is therefore shared, and none is atomic.
#ifndef ATTNC_LOWERING_SCHEDULE_STATISTICS_POOLING_H
#define ATTNC_LOWERING_SCHEDULE_STATISTICS_POOLING_H

#include "lowering/schedule/operands/SoloConfig.h"
#include "lowering/schedule/program/Program.h"

namespace attnc {

struct Pooling {
  Pooling(const SoloConfig &config, Formulas &host, Regions &workspace);

  /// Along the queries or the keys.
  struct Side {
    Side(const Host &length, const Host &block, int64_t tile);

    /// The positions that a thread block takes, its cells, and a cell's positions in one tile.
    Host span, cells, inTile;
    /// Of the longest sequence.
    Host allSpans, allCells;
  };
  Side queries, keys;
  /// In one run.
  Host heads;
  /// A band is a span of queries with all keys. For choosing keys, the workspace holds the sums of
  /// a round of them, in which a cell without a visible pair is -0.
  Host bands, rounds, firstOfRound, inRound;

  struct Band {
    Sequence sequence;
    /// Among the runs of heads, and the sequence's rows of cells.
    Expr run, firstCell;
  };
  /// `band` counts within the round.
  Band locate(KernelBuilder &b, const Program &program, const Expr &band) const;
  /// The address of the sums of one of its rows of cells.
  Expr scratchRow(KernelBuilder &b, const Expr &band, const Expr &row) const;

  /// The address of a row of cells in one of the call's results, and whether it has that row.
  static std::pair<Expr, Expr> resultRow(KernelBuilder &b, Role result, const Sequence &sequence,
                                         const Expr &run, const Expr &cell);

private:
  Host scratch;
};

} // namespace attnc

#endif
