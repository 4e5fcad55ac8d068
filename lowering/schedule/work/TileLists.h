// The forward pass's plan where each query has its own block lists. A tile's rows are the heads of
// a few queries, and its list is the sorted union of theirs. The keys of that list fill *slots*,
// and the kernel visits the slots as it would a sequence's keys. Time and memory follow the lists,
// and a tile never visits more keys than it would without them.
//
// Where a tile's rows would list most keys anyway, a call takes the *dense route*. Its tiles are
// taller, and an entry is a *span* of blocks that fills whole tiles of keys.
//
// TileLists.cpp lays the lists out and reads them, and TileListKernel.cpp writes them.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_TILELISTS_H
#define ATTNC_LOWERING_SCHEDULE_WORK_TILELISTS_H

#include "lowering/schedule/program/ListedMask.h"
#include "lowering/schedule/work/HeadTiles.h"
#include "lowering/schedule/work/ListRoute.h"
#include "lowering/schedule/work/QueryTiles.h"
#include "lowering/schedule/work/WorkList.h"

namespace attnc {

class TileLists {
public:
  /// Whether a program's forward pass takes these in place of a table of tiles.
  static bool serve(const Program &program);

  /// 1 if no sequence's results may depend on the rest of the call.
  static Host isBatchInvariant(Formulas &host) {
    return 0 < host[Quantity::SplitSize] + host[Quantity::Splits];
  }
  /// The queries in a tile of so many rows.
  static Host queriesIn(const Program &program, int64_t rows, Formulas &host);
  /// The keys of a span on the dense route.
  static int64_t spanOf(const Program &program, const Tiles &dense);

  /// `audit` is as in Faults. Each tile is `slices` items, which `blocks` take at once.
  TileLists(const Program &program, const Program *audit, const Tiles &tiles, int64_t slices,
            const Host &blocks, Formulas &host, Regions &memory, Regions &workspace,
            const ListRoute &route = {});
  /// The same lists, for the kernel of the dense route.
  TileLists onDenseRoute(const Tiles &dense) const;

  ListRoute route;
  /// As in HeadPacking.
  Host rowBits, queriesPerTile, headsPerTile;
  Host items;
  /// Among how many blocks a decode program divides each tile's slots. Each split has a row in the
  /// partials for each of `rows`.
  Host splits = 1;
  HeadTiles rows;
  Partials partials;

  /// Adds its limits, and what a plan must have been filled for.
  void describe(Variant &variant, Formulas &host) const;
  Kernel buildKernel(ModuleOp module, StringRef name, Formulas &host) const;
  /// It comes first, if the route has a survey.
  Kernel buildSurvey(ModuleOp module, Formulas &host) const;

  Tickets tickets(const Host &blocks) const { return {blocks, counter, 1, true}; }
  /// It has at least one tile, perhaps without slots.
  WorkItem itemOf(KernelBuilder &b, const Expr &ticket) const;
  static Expr slotsOf(const WorkItem &item) { return item.firstWord; }
  /// Whether some rows of a tile may not see some of its slots.
  Expr isPartial(KernelBuilder &b) const { return b.arg32(hasClasses) > 0; }
  ListedKeys keysOf(KernelBuilder &b, const WorkItem &item) const;
  /// Whether words of classes suit the tiles. Otherwise each pair looks up its own.
  bool hasTileClasses() const;
  /// For each of an item's rows, the address from which a tile of it loads its TileClasses.
  Expr classesOf(KernelBuilder &b, const WorkItem &item, const Rows &own) const;
  void loadClasses(KernelBuilder &b, const Expr &ofRows, Logits::Tile &tile) const;
  /// For kernels that do not go by tiles. It searches.
  BlockTable table() const;

private:
  friend class TileListWriter;
  friend class ChoosingRows;
  static constexpr int64_t kClassesPerWord = TileClasses::kPerWord;

  const Program &program;
  int64_t blockN, slices, blockKeys;
  /// Of the kernel that reads them: the keys of an entry, and whether it gathers them.
  int64_t spanKeys;
  bool gathersKeys;
  /// Whether the mask is applied to the lists, which leaves only full blocks.
  bool appliesMask;
  /// Whether a partial block may be listed as full where the mask hides none of it.
  bool mayPromote;
  Host counter, tilesPerGroup;
  /// A span of the call has 2^spanBits blocks.
  Host spanBits = 0;
  /// Whether the caller's lists differ within a group of heads, and between groups; each 0 or 1.
  Host byHead, byGroup;
  /// Tiles along the queries, the lists that each has across the heads, and all lists.
  Host rowTiles, columns, count;
  /// The caller's lists that are joined in one, and the most entries that they can have together.
  Host joined, capacity;
  /// 1 if each block of an entry has a BlockClass for each of those, and 0 if all are full.
  Host hasClasses, classWords;
  /// Addresses: of each list's number of slots, its entries, and its classes.
  Host slots, entries, classes;

  /// Sets all that follows from `queriesPerTile` and `spanBits`, and gives the end in `memory`.
  Host layOut(const Host &height, const Host &width, const Host &keys, Regions memory,
              Formulas &host);
  /// The classes of single keys lie as TileClasses wants them. They move within units of so many.
  int64_t classUnit() const { return blockKeys == 1 ? TileClasses::kInterleaved : kClassesPerWord; }
  Expr placeOfClass(const Expr &number) const {
    return blockKeys == 1 ? TileClasses::interleave(number) : number;
  }
  QueryTiles queryTiles() const { return {queriesPerTile, program.storage()}; }
  /// `rowTile` counts through the batch.
  Tiling::Tile locate(KernelBuilder &b, const Expr &rowTile) const {
    return queryTiles().locate(b, rowTile);
  }
  Expr firstRowTile(KernelBuilder &b, const Sequence &sequence) const {
    return queryTiles().firstOf(b, sequence);
  }
  Expr listOf(KernelBuilder &b, const Expr &rowTile, const Expr &head) const;
  Expr loadSlots(KernelBuilder &b, const Expr &list, const Expr &isReal) const;
  Expr entryAt(KernelBuilder &b, const Expr &list, const Expr &entry) const;
  /// A block's number among those of the list, and whether it is there.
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
