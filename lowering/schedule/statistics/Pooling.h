// How the pairs are shared out for summing. A *cell* is one block of pairs, for one run of heads.
// A *span* has whole cells along one axis: as many as fit one tile, or a single one of several
// tiles. A thread block takes a span of keys with a few of queries, so no sum is shared or atomic.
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

    /// A span's positions, its cells, and a cell's positions in one tile.
    Host span, cells, inTile;
    /// Of the longest sequence.
    Host allSpans, allCells, spanTiles;
  };
  Side queries, keys;
  /// In one run.
  Host heads;
  /// A band is a span of queries with all keys. For choosing keys, the workspace holds the sums of
  /// a round of them, in which a cell without a visible pair is -0.
  Host bands, rounds, firstOfRound, inRound;
  /// That a span of queries and one of keys have, in all their heads.
  Host tiles() const { return queries.spanTiles * keys.spanTiles * heads; }

  struct Band {
    Sequence sequence;
    /// Among the runs of heads, and the sequence's rows of cells.
    Expr run, firstCell;
  };
  /// `band` counts within the round.
  Band locate(KernelBuilder &b, const Program &program, const Expr &band) const;
  /// The address of the sums of one of its rows of cells.
  Expr scratchRow(KernelBuilder &b, const Expr &band, const Expr &row) const;
  /// The address of an i32 that says whether a span of keys has sums there. If not, it is hidden.
  Expr scratchFlag(KernelBuilder &b, const Expr &band, const Expr &span) const;

  /// The address of a row of cells in one of the call's results, and whether it has that row.
  static std::pair<Expr, Expr> resultRow(KernelBuilder &b, Role result, const Sequence &sequence,
                                         const Expr &run, const Expr &cell);

private:
  Host scratch, bandBytes;
};

} // namespace attnc

#endif
