// Work for sequences of any lengths, listed on the GPU. Keys are split where that evens out the
// multiprocessors, and the longest items come first. Where all sequences are alike, formulas take
// the place of the list.
//
// WorkList.cpp lays the list out, ListKernel.cpp writes it, and ListedItems.cpp reads it.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_WORKLIST_H
#define ATTNC_LOWERING_SCHEDULE_WORK_WORKLIST_H

#include "lowering/schedule/work/Prefixes.h"
#include "lowering/schedule/work/Work.h"

namespace attnc {

/// What splits leave in the workspace: a row for each split, head and query of a sequence.
struct Partials {
  /// For each row, an f32 running maximum and total as in Softmax, then an i64 for a Counter; and
  /// the f32 sums of weights times V.
  Host headers, sums;
  int64_t columns;
  static constexpr int64_t kHeaderBytes = 16;

  Expr softmaxAt(KernelBuilder &b, const Expr &row) const {
    return b.arg64(headers) + row.i64() * kHeaderBytes;
  }
  Expr counterAt(KernelBuilder &b, const Expr &row) const { return softmaxAt(b, row) + 8; }
  Expr sumsAt(KernelBuilder &b, const Expr &row) const {
    return b.arg64(sums) + row.i64() * (4 * columns);
  }
};

class WorkList {
public:
  /// The kernel that takes the items.
  struct Taker {
    Host blockM, slices, residents;
    /// The warpgroups that hold each row.
    int64_t holders;
  };
  /// `most` has the largest of each over all calls, so that a workspace serves smaller ones.
  WorkList(const Program &program, const Plan &plan, const Taker &taker, const Taker &most,
           bool isPersistent, Formulas &host, Regions &workspace);

  /// Every sequence has the call's lengths and visits all its keys, so no list is written.
  bool isEven;
  Host mostItems;
  /// The blocks that a kernel may have, if each takes items until none is left.
  Host mostBlocks;
  /// The rows of results that may have splits to merge.
  Host mostMergedRows;
  /// 1 if the caller has fixed the splits, whose merge must then always round alike.
  Host isFixed;
  Partials partials;
  /// Absent where no call can share a prefix.
  std::optional<Prefixes> prefixes;

  /// Adds its limits, and its place in a caller's plan.
  void describe(Variant &variant, Formulas &host) const;
  Kernel buildKernel(ModuleOp module, Formulas &host) const;

  Expr items(KernelBuilder &b) const;
  Tickets tickets(const Host &blocks) const;

  /// Tells whether the members of an item turn out not to share its pages. Its results must then be
  /// dropped, and an item for each member follows.
  using IsMistaken = function_ref<Expr()>;
  /// A ticket is as a rule one item. With `split_size`, a sequence that is not split among blocks
  /// has one for each split, whose sums the block carries on. An item of a persistent kernel has at
  /// least one tile, perhaps without keys.
  void forEachItem(KernelBuilder &b, const Expr &ticket, KernelBuilder::Carried carried,
                   function_ref<void(const WorkItem &, IsMistaken)> take) const;
  /// The first of those. It may have no rows or no tiles.
  WorkItem firstItemOf(KernelBuilder &b, const Expr &ticket) const;

  /// A sequence's part of the list. Its splits of a shared prefix come first.
  struct Entry {
    Expr start, queries;
    /// As in WorkItem, where it has one row of tiles for all heads.
    Expr tiles, firstWord;
    Expr splits, firstPartial, firstMergedRow;
    /// With `split_size`: the first split that has a tile.
    Expr firstSplit;
    /// Only the first of the members counts them.
    Expr sharedTiles, sharedSplits, members, firstMember;
    /// Its items for each split.
    Expr width;

    SmallVector<Expr *> fields();
  };
  /// Safe to use even if the caller's plan is stale.
  Entry entryOf(KernelBuilder &b, const Expr &sequence) const;
  Sequence sequenceOf(KernelBuilder &b, const Expr &index, const Entry &entry) const;

  /// A row of an item's tile. Only the index and the queries' start of its sequence are set.
  struct Row {
    Sequence sequence;
    Expr head, isReal, partial;
  };
  /// `head` and `query` are what HeadPacking::splitRow gives.
  Row rowOf(KernelBuilder &b, const WorkItem &item, const Expr &head, const Expr &query) const;
  /// The Partials' row in which a block carries a row of its tile from item to item.
  Expr carriedRow(KernelBuilder &b, const Expr &tileRow) const {
    return b.arg32(partialRows) + b.blockId() * b.arg32(taker.blockM * taker.holders) + tileRow;
  }

  Expr mergedRows(KernelBuilder &b) const;
  Expr sequenceOfMergedRow(KernelBuilder &b, const Expr &row) const;

private:
  friend class Lister;

  /// A tile's time is the unit. Left to itself, the list gives a block at most so many splits.
  static constexpr int64_t kItemTime = 2, kMergeTime = 2, kMostSplitsPerBlock = 4;
  static constexpr int64_t kEntryWords = 16;

  const Program &program;
  const Plan &plan;
  Taker taker;
  bool isPersistent;
  Host counter, bytes, blocks, sequences, tilesPerSplit, partialRows;
  /// Addresses: of the counts of items and of merged rows, of the entries, and of an i64 for each
  /// ticket. That has its number among a run's items, and above it the run: twice the sequence,
  /// plus 1 for a shared prefix.
  Host counts, entries, places;
  Host mostPlaces;
  /// Of each sequence, if `isEven`.
  Host evenSplits, evenItems;

  /// How a sequence's queries and heads divide into tiles.
  struct Shape {
    Expr rowBits, headsPerTile, tilesPerGroup, columns, rowTiles;
  };
  Shape shapeOf(KernelBuilder &b, const Expr &queries) const;
  Host sharesTiles() const;
  Host sizePartials(const Taker &most, Formulas &host) const;
  void sizeItems(const Taker &most, Formulas &host);

  Entry loadEntry(KernelBuilder &b, const Expr &sequence, const Expr &isReal) const;
  /// Leaves out the fields that are null.
  void storeEntry(KernelBuilder &b, const Expr &sequence, Entry entry, const Expr &isReal) const;
  Expr planRowOf(KernelBuilder &b, const WorkItem &item, const Expr &rowTile) const;
  /// Sets `tiles` and `firstWord` from the item's row of the plan, and gives its last word.
  Expr lookUp(KernelBuilder &b, WorkItem &item, const Expr &isReal) const;

  WorkItem itemOf(KernelBuilder &b, const Expr &ticket, const Expr &round) const;
  void takeSizedSplit(KernelBuilder &b, WorkItem &item, const Expr &all, const Expr &split) const;
  Expr visitedBefore(KernelBuilder &b, const WorkItem &item, const Expr &all,
                     const Expr &tile) const;
  void seekFirstTile(KernelBuilder &b, WorkItem &item) const;
};

} // namespace attnc

#endif
