// The online softmax over the rows of a team's tiles.
#ifndef ATTNC_LOWERING_SCHEDULE_SOFTMAX_H
#define ATTNC_LOWERING_SCHEDULE_SOFTMAX_H

#include "lowering/schedule/KernelBuilder.h"

namespace attnc {

/// Logits come unscaled: the true ones are `factor` times them, for a positive `factor`.
struct Softmax {
  /// Beyond this, the rounding error of what is subtracted from an exponent matters.
  static constexpr double kLargestShift = 512;
  /// Each row's largest logit so far, and each thread's share of its sum. Null before any tile.
  Expr top, sum;

  struct Step {
    /// Relative to the new top.
    Expr weights;
    /// What earlier tiles' weights must be multiplied by. Null for the first tile.
    Expr correction;
  };
  Step advance(KernelBuilder &b, Expr logits, const Expr &factor);

  struct Result {
    /// Turns weights into probabilities. 0 for a row with nothing visible.
    Expr normaliser;
    Expr lse;
  };
  /// `sink` may be null.
  Result finish(KernelBuilder &b, const Expr &factor, const Expr &sink) const;
  /// The same from whole rows' totals, and their true largest logits.
  static Result ofTotals(KernelBuilder &b, Expr total, Expr largest, const Expr &sink);
};

} // namespace attnc

#endif
