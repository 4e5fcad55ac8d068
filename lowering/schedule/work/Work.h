// Units of work, and their way from the plan to the warps that do them.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_WORK_H
#define ATTNC_LOWERING_SCHEDULE_WORK_WORK_H

#include "lowering/schedule/program/Pairs.h"
#include "lowering/schedule/work/Plan.h"

namespace attnc {

/// One tile of rows, against the tiles of columns that it sees. Rows are queries or keys.
struct WorkItem {
  Sequence sequence;
  /// Counted from the sequence's first row.
  Expr firstRow, rows;
  /// The query heads in the tile: several only when queries are short.
  Expr head, heads, kvHead;
  /// The tiles to visit, the plan's row that lists them, and the word at which visits start.
  Expr tiles, planRow, firstWord;
  /// Where work is split or sliced: which part this is, and the listed tiles that come before its
  /// own.
  Expr part, skipped;
  /// 1 unless the next item goes on with the same sums.
  Expr isLast;

  // From a WorkList only.
  /// Its own HeadPacking::rowBits, and 1 if it goes on with the sums of the item before.
  Expr rowBits, resumes;
  /// Its sequence's first row in the Partials, or -1 if it is not split; and which split this is.
  Expr firstPartial, split, splits;
  /// The sequences whose queries share its tile and its keys. Otherwise there are none.
  Expr members, firstMember;

  /// Narrows it to one of `runs` nearly equal runs of its tiles.
  void takeRun(const Expr &run, const Expr &runs);
  /// To the run of its `part`. The runs rotate, for heads with few tiles each.
  void takePart(const Expr &runs) { takeRun((part + head) % runs, runs); }

  /// A multiple of 4, for vector loads.
  static int64_t wordsOf(bool isListed) { return isListed ? 28 : 24; }
  void write(KernelBuilder &b, Value words, const Expr &slot, bool isListed) const;
  /// Fields that end up unused cost nothing.
  static WorkItem read(KernelBuilder &b, Value words, const Expr &slot, bool isListed);

private:
  SmallVector<Expr *> fields(const Formulas &host, bool isListed);
};

inline Expr headOf(const WorkItem &item, attn::Axis axis) {
  return axis == attn::Axis::Q ? item.head : item.kvHead;
}

/// How a persistent block finds its tickets, each of which is the number of an item in the call.
struct Tickets {
  Host blocks;
  /// The address of an i32 that starts as 0. Without one, the blocks take the items in rotation.
  std::optional<Host> counter;
  /// In calls where this is 0, each block has one item, and the counter is left alone.
  Host takesWaves = 1;
  /// Whether it is a Counter instead, which may start as anything. That is slow to open, so a
  /// block's first ticket is then its own index.
  bool opensCounter = false;

  /// A block that starts late, as beside another stream's kernel, must not have work set aside.
  Expr first(KernelBuilder &b) const;
  Expr next(KernelBuilder &b, Expr ticket, const Expr &count) const;

private:
  Expr takeOr(KernelBuilder &b, Expr otherwise) const;
};

/// An order of the cells of a table whose rows go from longest to shortest. Going column by column
/// keeps what a column streams in L2. Only the end needs balancing, so just enough columns for a
/// few waves go row by row together.
class Sweep {
public:
  /// Where `takesBands` is 1, a column streams too much for L2, and blocks share it only while they
  /// keep in step. Bands of columns then go row by row, so that neighbouring rows start together.
  Sweep(const Host &columns, const Host &rows, bool balances, Formulas &host,
        const std::optional<Host> &takesBands = std::nullopt);

  Host cells() const { return columns * rows; }
  /// A ticket's column and row.
  std::pair<Expr, Expr> cellOf(KernelBuilder &b, const Expr &ticket) const;

private:
  Host columns, rows, tailColumns;
  std::optional<Host> bandColumns;
  bool balances;
};

/// Numbers the items of a call in the order in which they are handed out. A column is all the rows
/// of one sequence, or of the packed batch, for one head or some such share of the work.
class WorkOrder {
public:
  /// `takesBands` is as in Sweep.
  WorkOrder(const Plan &plan, Formulas &host, const Host &columnsPerSequence,
            const std::optional<Host> &takesBands = std::nullopt);

  Host items;
  /// 1 if some block may take a second item, else 0.
  Host takesWaves;

  struct Place {
    /// The column counts within the sequence, and the rank from the longest row.
    Expr sequence, column, rank;
  };
  Place place(KernelBuilder &b, const Expr &ticket) const;
  /// Leaves `heads`, `kvHead` and the fields of split work null. A `known` slot overrides the
  /// plan's.
  WorkItem item(KernelBuilder &b, const Place &place, const Expr &head,
                const Expr &known = {}) const;
  /// The rank of an item's rows among those of another head.
  Expr rankFor(KernelBuilder &b, const Place &place, const WorkItem &item, const Expr &head) const;
  /// The same rows for another head, whose tiles may differ.
  WorkItem forHead(KernelBuilder &b, const Place &place, WorkItem item, const Expr &head) const;
  /// The item of the rows in a slot of the plan's outer tiling.
  WorkItem itemInSlot(KernelBuilder &b, const Expr &sequence, const Expr &head,
                      const Expr &slot) const;
  Tickets tickets(const Host &blocks, const Host &counter) const {
    return {blocks, counter, takesWaves};
  }
  void require(Variant &variant, Formulas &host) const;

private:
  const Plan &plan;
  Host columnsPerSequence;
  Sweep sweep;
};

/// Query heads of one key head share a tile when queries are short.
class HeadPacking {
public:
  /// Each tile is an item for each of `slices`. `isAllowed` also holds for a WorkList's own
  /// packing.
  HeadPacking(const Plan &plan, Formulas &host, bool isAllowed, int64_t slices,
              bool allowsPackedBatch);

  /// Row r of a tile is query r % 2^rowBits of head r / 2^rowBits.
  Host rowBits;
  static constexpr int64_t kAllRows = 30;
  Host columnsPerSequence;

  WorkItem item(KernelBuilder &b, const WorkOrder &order, const Expr &ticket) const;
  /// The head of a tile's row, and its row in the sequence.
  std::pair<Expr, Expr> splitRow(KernelBuilder &b, const WorkItem &item, const Expr &tileRow) const;
  /// `count` of a tile's rows, from `first` on.
  Rows rowsOf(KernelBuilder &b, const Expr &warpgroup, const Site &site, const WorkItem &item,
              const Expr &first, int64_t count) const;

private:
  bool isAllowed;
  int64_t slices;
  Host group, headsPerTile, tilesPerGroup;
};

/// The query heads of one key head.
inline Host groupSize(Formulas &host) {
  return max(host[Quantity::Heads] / host[Quantity::KvHeads], 1);
}

/// Walks the tiles that an item visits.
class TileCursor {
public:
  TileCursor(KernelBuilder &b, const Plan &plan, const WorkItem &item);

  struct Tile {
    Expr index, isPartial;
    /// Its entry in the plan's PartialBits, if it has those; negative for none.
    Expr bitsEntry;
  };
  /// `step` counts the tiles so far, skipped ones too.
  Tile next(const Expr &step);
  void skip(const Expr &count);
  SmallVector<Expr *> state() { return {&word, &bits, &partials}; }

private:
  KernelBuilder &b;
  const Plan &plan;
  /// In a row of runs, `word` is a run's index plus kIndexEnd for each of its tiles that is left,
  /// and `bits` is twice the next tile, plus 1 if it is partial.
  Expr row, word, bits, partials;

  Tile nextInWords();
  void countPartial(Tile &tile);
  /// Moves on to the next run if no tile is left.
  void openRun(const TileRuns &runs);
  void passInRun(const Expr &count);
};

} // namespace attnc

#endif
