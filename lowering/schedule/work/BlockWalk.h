// A worker's share of a round of InvertedLists, as tiles of rows that list one piece of keys.
//
// All of the round's work is laid on one line, by sequence and key head, then by piece, and then by
// chunk. Each worker takes an equal stretch of that line, however unevenly the blocks are chosen.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_BLOCKWALK_H
#define ATTNC_LOWERING_SCHEDULE_WORK_BLOCKWALK_H

#include "lowering/schedule/work/InvertedLists.h"

namespace attnc {

/// The code of a single warp, whose lanes stand for the round's chunks.
class BlockWalk {
public:
  static constexpr int64_t kTileRows = tile::kMmaRows;
  /// The rows that take as long as going on to another piece.
  static constexpr int64_t kRowsPerPiece = 96;

  BlockWalk(KernelBuilder &b, const Program &program, const InvertedLists &lists);

  struct Tile {
    /// Its `firstRow` and `rows` are keys.
    WorkItem keys;
    /// Whether the previous tile had other keys.
    Expr hasNewKeys;
    /// For each row. One that is not real repeats the sequence's first query and has no partial.
    Expr isReal, head, query, isFull, partial;
  };
  void forTiles(const Expr &worker, const Host &workers, KernelBuilder::Carried carried,
                function_ref<void(const Tile &)> visit);

private:
  KernelBuilder &b;
  const Program &program;
  const InvertedLists &lists;
  /// For each chunk: the piece's rows up to its own last, what makes those numbers positions among
  /// its own entries, and its first query.
  Value ends, shifts, firstQueries;

  Tile tileOf(const WorkItem &keys, const Expr &first, const Expr &end) const;
  void walkRun(const Expr &isInRun, WorkItem keys, const Expr &keyTiles, const Expr &low,
               const Expr &high, KernelBuilder::Carried carried,
               function_ref<void(const Tile &)> visit) const;
};

} // namespace attnc

#endif
