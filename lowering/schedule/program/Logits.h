// Applies a program's score and mask to a warpgroup's tile of dot products.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_LOGITS_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_LOGITS_H

#include "lowering/schedule/program/Diagonals.h"
#include "lowering/schedule/program/ScoreTables.h"

namespace attnc {

/// The call's scale.
Expr scaleOf(KernelBuilder &b);
/// What a score's `s` is of the dot product.
Expr inputScaleOf(KernelBuilder &b, const Program &program);

/// Whether a fetch's index is one of its function's arguments itself. A negative `q` counts from
/// the end.
bool indexesBy(attn::FetchOp fetch, int64_t dimension, attn::Argument argument);

class Logits {
public:
  Logits(KernelBuilder &b, const Program &program, Direction direction, attn::Axis rowAxis,
         const ScoreTables &tables, const Diagonals &diagonals);

  attn::Weighing weighing() const { return program.weighing(); }

  /// Whether rows of different heads can share a tile.
  static bool allowsSharedTiles(const Program &program);
  /// Whether the mask is unrolled over a tile. A long one would spill, so it is evaluated into
  /// bits, a few columns at a time. Either way it needs few registers, so the planner does not ask.
  static bool unrollsMask(const Program &program);
  /// A load of the score that all of a tile's rows share, and that `prepare` makes only once for
  /// them. Null if there is none.
  static attn::FetchOp columnLoad(const Program &program, attn::Axis rowAxis);
  /// The positive number by which the results of `apply` are yet to be multiplied.
  Expr factor() const { return factorOf(b, program); }
  static Expr factorOf(KernelBuilder &b, const Program &program);

  /// The costly values that depend on no column, to be computed once for a work item.
  Exprs rowTerms(const Rows &rows) const;

  /// What a tile needs besides its score function.
  enum Flags : uint8_t { kPartial = 1, kEdge = 2, kFlagsEnd = 4 };
  /// For the warp that loads a tile. `isCut` says that it has padding to hide: columns, and in the
  /// backward pass rows too.
  Expr flagsOf(const Expr &isPartial, const Expr &isCut) const;

  struct Tile : Pairs {
    Exprs rowTerms;
    /// The work item's slot.
    Expr slot, flags;
    /// Gives `rows` anew, inside a branch that most tiles skip.
    std::function<Rows()> rowsAgain;
    /// From the plan if it `hasBits` for this tile, or else from `prepare`.
    Bits visibleBits;
    Expr hasBits;
    /// If not null, it hides a partial tile's pairs in place of all that.
    std::function<Expr(const Tile &, const Expr &values, double hidden)> hideUnlisted;
    /// For the slopes of a score whose weighing is not the softmax. See Inliner::assumeCotangents.
    Exprs cotangents;

    // From `prepare`, which keeps `loadedRows` if it is given.
    Expr loadedRows, loadedColumns, isFlat;
  };
  /// Does what needs no scores, and is best issued before waiting for them.
  void prepare(Tile &tile) const;
  /// The stored elements of the score's load with attn::Access::Rows.
  Expr loadRows(const Tile &tile, attn::FetchOp fetch) const;
  Expr apply(const Tile &tile, const Expr &qk) const { return hide(tile, score(tile, qk)); }

  // The two steps of `apply`, for callers that want more than the logit.
  Expr score(const Tile &tile, const Expr &qk) const;
  using OnScore = function_ref<Exprs(Inliner &score, ArrayRef<Expr> extras)>;
  /// For a program with a score.
  Exprs onScores(const Tile &tile, const Expr &qk, ArrayRef<Expr> extras, OnScore body) const;
  /// Puts `hidden` in the place of each hidden pair. Without a score, `values` must be logits.
  Expr hide(const Tile &tile, Expr values, double hidden = -HUGE_VAL) const;
  /// The first and the last result of a score, for hidden pairs too.
  Exprs results(const Tile &tile, const Expr &qk) const;

  /// The site, reading the tile's tables from shared memory.
  Site withTables(Site site, const Tile &tile) const;

  /// Null without a sink, and -inf if the call omits it. Weights that are not normalised have a
  /// total of 0 and a sink of 0, so that they are divided by 1. `row` counts within the sequence.
  static Expr sink(KernelBuilder &b, const Program &program, const Site &site, const Expr &head,
                   const Expr &row);

private:
  KernelBuilder &b;
  const Program &program;
  Direction direction;
  attn::Axis rowAxis;
  const ScoreTables &tables;
  const Diagonals &diagonals;
  /// Those of the mask come first.
  SmallVector<Value> hoisted;
  attn::FetchOp columnFetch;

  using Element = Pairs::Element;
  /// The tile's row terms follow `extras` in each element.
  static Exprs onElements(const Tile &tile, ArrayRef<Expr> extras,
                          function_ref<Exprs(const Element &)> body);
  Inliner inliner(Block *function, const Element &element, const Expr &score = {}) const;
  Exprs inlineScore(const Tile &tile, const Expr &qk, ArrayRef<Expr> extras, OnScore body,
                    bool flat) const;
  Expr hideEdge(const Tile &tile, const Expr &values, double hidden) const;
  Expr hideMasked(const Tile &tile, const Expr &values, double hidden) const;
};

} // namespace attnc

#endif
