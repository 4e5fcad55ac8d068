// The online softmax over the rows of a warpgroup's tiles.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_SOFTMAX_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_SOFTMAX_H

#include "lowering/schedule/builder/Ring.h"

namespace attnc {

/// Logits come unscaled: the true ones are `factor` times them, for a positive `factor`.
struct Softmax {
  /// Beyond this, the rounding error of what is subtracted from an exponent matters.
  static constexpr double kLargestShift = 512;
  /// Each row's logit that weights are relative to, and each thread's share of their sum. Null
  /// before any tile.
  Expr runningMax, sum;
  /// For E4M3 only: the largest logit so far.
  Expr peak;

  /// For a loop that carries it from before the first tile.
  static Softmax ofNothing(KernelBuilder &b, int64_t rows, bool inE4m3);
  SmallVector<Expr *> state() { return {&runningMax, &sum, &peak}; }

  struct Step {
    /// Relative to the new running maximum.
    Expr weights;
    /// What earlier tiles' weights must be multiplied by. Null for the first tile.
    Expr correction;
  };
  /// Weights for E4M3 use all of its short range: the running maximum is each tile's own, and its
  /// weight is 2^kE4m3WeightBits. The exponentials take one of `pingPong`.
  Step advance(KernelBuilder &b, const Expr &logits, const Expr &factor, bool inE4m3 = false,
               const std::optional<PingPong> &pingPong = {});
  using Round = function_ref<Expr(const Expr &)>;
  /// Another way to round, for tiles whose weights are computed again. A `condition` that is not
  /// null asks for that in any case.
  struct Again {
    Round round;
    Expr condition;
  };
  /// It needs a running maximum, if only that of nothing. It keeps a row's running maximum until
  /// weights grow too large, so that most tiles need neither a maximum nor a correction of the
  /// `outputs`. Gives the weights after `round`.
  Expr advanceLazily(KernelBuilder &b, const Expr &logits, const Expr &factor,
                     KernelBuilder::Carried outputs, Round round, const Again &again = {});

  struct Result {
    /// Turns weights into probabilities. 0 for a row with nothing visible.
    Expr normaliser;
    Expr lse;
  };
  /// From whole rows' totals, and their true running maxima. `sink` may be null.
  static Result ofRowSums(KernelBuilder &b, Expr total, Expr largest, const Expr &sink);
};

} // namespace attnc

#endif
