// The online softmax over the rows of a team's tiles.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_SOFTMAX_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_SOFTMAX_H

#include "lowering/schedule/builder/Ring.h"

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
  /// The top's weight is 2^`bits`. The exponentials take one of `turns`.
  Step advance(KernelBuilder &b, Expr logits, const Expr &factor, int bits,
               const std::optional<Turns> &turns = {});

  struct Result {
    /// Turns weights into probabilities. 0 for a row with nothing visible.
    Expr normaliser;
    Expr lse;
  };
  /// `leftOut` is added to every logit. It and `sink` may be null.
  Result finish(KernelBuilder &b, const Expr &factor, const Expr &leftOut, const Expr &sink) const;
  /// The same from whole rows' totals, and their true largest logits.
  static Result ofTotals(KernelBuilder &b, Expr total, Expr largest, const Expr &sink);
};

} // namespace attnc

#endif
