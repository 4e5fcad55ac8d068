// A warpgroup's tile of pairs, and code that runs on each of them.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_PAIRS_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_PAIRS_H

#include "lowering/schedule/program/Program.h"

namespace attnc {

/// A warpgroup's rows of a work item.
struct Rows {
  Expr warpgroup;
  Site site;
  /// For each row. The head is a scalar where a tile holds only one.
  Expr head, position, isReal;
  /// The first and last position, where a tile holds one head.
  Expr first, last;

  int64_t count() const { return position.tileType().getRows(); }

  /// `count` rows of one head, from the site's row `firstRow` on.
  static Rows of(KernelBuilder &b, const Expr &warpgroup, const Site &site, const Expr &firstRow,
                 int64_t count) {
    Expr row = firstRow + b.rows(count), first = site.rows().offset + firstRow;
    return {warpgroup,
            site,
            site.head,
            clampPosition(site.rows().offset + row),
            row < site.rows().length,
            clampPosition(first),
            clampPosition(first + (count - 1))};
  }
};

struct Pairs {
  KernelBuilder *builder;
  Rows rows;
  /// The first counts within the call's chunk.
  Expr firstColumn;
  int64_t columns;

  /// Of a column, as functions see it.
  Expr positionOf(const Expr &column) const {
    return clampPosition(rows.site.columns().offset + firstColumn + column);
  }

  struct Element {
    Site site;
    /// The column's position is not clamped.
    Expr head, row, column;
    Expr isRealRow, isRealColumn, threadColumn;
    ArrayRef<Expr> extras;
  };
  Exprs map(ArrayRef<Expr> extras, function_ref<Exprs(const Element &)> body) const;

  /// A bit for each pair, in a word or two for each of a thread's rows.
  using Bits = Exprs;
  /// A thread has 2 of every 8 columns.
  static constexpr int64_t kColumnsPerWord = 128;
  /// Each thread's first column, in the shape of a word.
  static Expr threadColumns(KernelBuilder &b);
  /// Gives a thread's word to each of its columns among `count`.
  Expr spread(const Expr &words, int64_t count) const;
  Bits sameBits(bool value) const;
  /// Takes a few columns at a time, which bounds the registers and the code of a long test.
  Bits findBits(ArrayRef<Expr> extras, int64_t mostColumns,
                function_ref<Expr(const Element &)> test) const;
  /// The same with a test of all the pairs in those columns.
  Bits packBits(int64_t mostColumns, function_ref<Expr(const Pairs &part)> test) const;
  /// As `findBits`, for a mask. In a ragged order it has a second copy without divisions, for the
  /// grids.
  Bits findVisible(ArrayRef<Expr> extras, int64_t mostColumns,
                   function_ref<Expr(const Element &)> test) const;
  int64_t usualStep() const { return columns > 64 ? 32 : 16; }
  /// `tile` where the bit is set.
  Expr keep(const Bits &bits, const Expr &tile, double otherwise) const;
};

} // namespace attnc

#endif
