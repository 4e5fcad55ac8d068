// Units of work, and their way from the plan to the warps that do them.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_H
#define ATTNC_LOWERING_SCHEDULE_WORK_H

#include "lowering/schedule/Plan.h"

namespace attnc {

/// One tile of queries, against all the keys that it sees.
struct WorkItem {
  Sequence sequence;
  /// Counted from the sequence's first query.
  Expr firstRow, rows;
  /// The query heads in the tile: several only when queries are short.
  Expr head, heads, kvHead;
  /// The tiles of keys to visit, the plan's row that lists them, and that row's first useful word.
  Expr tiles, planRow, firstWord;

  static constexpr int64_t kWords = 20;
  void write(KernelBuilder &b, Value words, const Expr &slot) const;
  /// Fields that end up unused cost nothing.
  static WorkItem read(KernelBuilder &b, Value words, const Expr &slot);

private:
  SmallVector<Expr *> fields();
};

/// Numbers the items of a call in the order in which they are handed out.
class WorkOrder {
public:
  /// With `sharesTiles`, query heads of one key head share a tile when queries are short.
  WorkOrder(const Plan &plan, Formulas &host, bool sharesTiles);

  Host items;
  /// Row r of a tile is query r % 2^rowBits of head r / 2^rowBits.
  Host rowBits;

  WorkItem item(KernelBuilder &b, const Expr &ticket) const;

private:
  const Plan &plan;
  /// A column is one sequence's (or the packed batch's) items for one tile's worth of heads.
  Host group, headsPerTile, tilesPerGroup, columnsPerSequence, columns, tailColumns;
};

/// Walks the key tiles that an item visits.
class TileCursor {
public:
  TileCursor(KernelBuilder &b, const Plan &plan, const WorkItem &item);

  struct Tile {
    Expr index, isPartial;
  };
  /// `step` counts the calls.
  Tile next(const Expr &step);
  SmallVector<Expr *> state() { return {&word, &bits}; }

private:
  KernelBuilder &b;
  const Plan &plan;
  Expr row, word, bits;
};

} // namespace attnc

#endif
