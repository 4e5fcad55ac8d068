// The forward pass's plan where each query has its own block lists. A tile's rows are the heads of
// a few queries, and its list is the sorted union of theirs. The keys of that list fill *slots*,
// and the kernel visits the slots as it would a sequence's keys. Time and memory follow the lists,
// and a tile never visits more keys than it would without them.
//
// TileLists.cpp lays the lists out and reads them, and TileListKernel.cpp writes them.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_TILELISTS_H
#define ATTNC_LOWERING_SCHEDULE_WORK_TILELISTS_H

#include "lowering/schedule/work/HeadTiles.h"
#include "lowering/schedule/work/WorkList.h"

namespace attnc {

class TileLists {
public:
  /// Whether a program's forward pass takes these in place of a table of tiles.
  static bool serve(const Program &program);

  /// `audit` is as in Faults. Each tile is `slices` items, which `blocks` take at once.
  TileLists(const Program &program, const Program *audit, const Tiles &tiles, int64_t slices,
            const Host &blocks, Formulas &host, Regions &memory, Regions &workspace);

  /// As in HeadPacking.
  Host rowBits, headsPerTile;
  Host items;
  /// Among how many blocks a decode program divides each tile's slots. Each split has a row in the
  /// partials for each of `rows`.
  Host splits = 1;
  HeadTiles rows;
  Partials partials;

  /// Adds its limits, and what a plan must have been filled for.
  void describe(Variant &variant, Formulas &host) const;
  Kernel buildKernel(ModuleOp module, StringRef name, Formulas &host) const;

  Tickets tickets(const Host &blocks) const { return {blocks, counter, std::nullopt, true}; }
  /// It has at least one tile, perhaps without slots.
  WorkItem itemOf(KernelBuilder &b, const Expr &ticket) const;
  static Expr slotsOf(const WorkItem &item) { return item.firstWord; }
  /// Whether some rows of a tile may not see some of its slots.
  Expr isPartial(KernelBuilder &b) const { return b.arg32(hasClasses) > 0; }
  ListedKeys keysOf(KernelBuilder &b, const WorkItem &item) const;
  /// For kernels that do not go by tiles. It searches.
  BlockTable table() const;

private:
  friend class TileListWriter;
  friend class ChoosingRows;
  static constexpr int64_t kClassesPerWord = 16;

  const Program &program;
  int64_t blockM, blockN, slices, blockKeys;
  /// Whether the mask is applied to the lists, which leaves only full blocks.
  bool appliesMask;
  Host counter, queriesPerTile, tilesPerGroup;
  /// Whether the caller's lists differ within a group of heads, and between groups; each 0 or 1.
  Host byHead, byGroup;
  /// Tiles along the queries, the lists that each has across the heads, and all lists.
  Host rowTiles, columns, count;
  /// The caller's lists that are joined in one, and the most entries that they can have together.
  Host joined, capacity;
  /// 1 if an entry has a BlockClass for each of those, and 0 if all are full.
  Host hasClasses, classWords;
  /// Addresses: of each list's number of slots, its entries, and its classes.
  Host slots, entries, classes;

  /// `rowTile` counts through the batch.
  Tiling::Tile locate(KernelBuilder &b, const Expr &rowTile) const;
  Expr firstRowTile(KernelBuilder &b, const Sequence &sequence) const;
  Expr listOf(KernelBuilder &b, const Expr &rowTile, const Expr &head) const;
  Expr loadSlots(KernelBuilder &b, const Expr &list, const Expr &isReal) const;
  Expr entryAt(KernelBuilder &b, const Expr &list, const Expr &entry) const;
  /// The entry that has a block, and whether there is one.
  std::pair<Expr, Expr> find(KernelBuilder &b, const Expr &list, const Expr &block,
                             const Expr &isReal) const;
  /// As `loadClass`, but also where the lists have none.
  Expr classOf(KernelBuilder &b, const Expr &list, const Expr &member, const Expr &entry,
               const Expr &isFound) const;
  /// `head` and `query` count within the tile.
  Expr memberOf(KernelBuilder &b, const Expr &head, const Expr &query) const;
  Expr classWordAt(KernelBuilder &b, const Expr &list, const Expr &member, const Expr &word) const;
  Expr loadClass(KernelBuilder &b, const Expr &list, const Expr &member, const Expr &entry,
                 const Expr &isReal) const;
};

} // namespace attnc

#endif
