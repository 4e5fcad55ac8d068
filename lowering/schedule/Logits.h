// Applies a program's score and mask to a team's tile of dot products.
#ifndef ATTNC_LOWERING_SCHEDULE_LOGITS_H
#define ATTNC_LOWERING_SCHEDULE_LOGITS_H

#include "lowering/schedule/Diagonals.h"
#include "lowering/schedule/ScoreTables.h"

namespace attnc {

/// A team's rows of a work item.
struct Rows {
  Expr team;
  Site site;
  /// For each row. The head is a scalar where a tile holds only one.
  Expr head, query, isReal;
  /// The first and last of `query`, where a tile holds one head.
  Expr firstQuery, lastQuery;
};

class Logits {
public:
  /// `audit` is the program with its index checks, or null.
  Logits(KernelBuilder &b, const Program &program, const Program *audit, const ScoreTables &tables,
         const Diagonals &diagonals);

  /// Whether rows of different heads can share a tile.
  static bool allowsSharedTiles(const Program &program);
  /// The positive number by which the results of `apply` are yet to be multiplied.
  Expr factor() const;

  /// The costly values that depend on no key, to be computed once for a work item.
  Exprs rowTerms(const Rows &rows) const;

  /// What a tile needs besides its score function.
  enum Flags : uint8_t { kPartial = 1, kEdge = 2, kFlagsEnd = 4 };
  /// For the warp that loads a tile. `isCut` says that the sequence ends inside it.
  Expr flagsOf(const Expr &isPartial, const Expr &isCut) const;

  /// A tile of keys.
  struct Tile {
    Rows rows;
    Exprs rowTerms;
    /// The work item's slot, and the tile's first key within the call's chunk.
    Expr slot, firstKey, flags;
    int64_t columns;
    /// Gives `rows` anew, inside a branch that most tiles skip.
    std::function<Rows()> rowsAgain;

    // From `prepare`.
    Expr loadedRows, isFlat;
    /// One for each of a thread's columns, in a word or two for each of its rows.
    Exprs visibleBits;
  };
  /// Does what needs no scores, and is best issued before waiting for them.
  void prepare(Tile &tile) const;
  Expr apply(const Tile &tile, const Expr &products) const;

  /// Null without a sink.
  static Expr sink(KernelBuilder &b, const Program &program, const Program *audit, const Site &site,
                   const Expr &head, const Expr &isReal);

private:
  KernelBuilder &b;
  const Program &program;
  const Program *audit;
  const ScoreTables &tables;
  const Diagonals &diagonals;
  /// Those of the mask come first.
  SmallVector<Value> hoisted;

  /// One element's view of a tile.
  struct Element {
    Site site;
    Exprs arguments;
    Expr isRealRow, isRealKey, threadColumn;
    ArrayRef<Expr> extras, rowTerms;
  };
  Exprs onElements(const Tile &tile, ArrayRef<Expr> extras,
                   function_ref<Exprs(const Element &)> body) const;
  Inliner inliner(Block *function, const Element &element, const Expr &score = {}) const;
  /// Whether the call's scale cannot be `factor`, so that every tile must apply it.
  Expr hasOddScale() const;
  Expr loadRows(const Tile &tile, attn::FetchOp fetch) const;
  /// The site, reading the tile's tables from shared memory.
  Site withTables(Site site, const Tile &tile) const;
  Expr applyScore(const Tile &tile, const Expr &products, bool flat) const;
  Expr score(const Tile &tile, const Expr &products) const;
  void findVisibleBits(Tile &tile) const;
  Expr hideEdge(const Tile &tile, const Expr &logits) const;
  Expr hideMasked(const Tile &tile, const Expr &logits) const;
};

} // namespace attnc

#endif
