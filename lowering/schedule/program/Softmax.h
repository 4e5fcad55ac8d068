// The online softmax over the rows of a warpgroup's tiles.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_SOFTMAX_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_SOFTMAX_H

#include "lowering/schedule/program/Logits.h"

namespace attnc {

/// Logits come unscaled: the true ones are `factor` times them, for a positive `factor`.
struct Softmax {
  /// Beyond this, the rounding error of what is subtracted from an exponent matters.
  static constexpr double kLargestShift = 512;
  /// Each row's logit that weights are relative to, and each thread's share of their sum. Null
  /// before any tile.
  Expr runningMax, sum;
  /// For E4M3 only: the largest logit so far, and what the output is yet to be multiplied by.
  Expr peak, outputUnit;
  /// Unless it is null, `advanceLazily` keeps each thread's largest weight here.
  Expr heaviest;

  /// For a loop that carries it from before the first tile.
  static Softmax ofNothing(KernelBuilder &b, int64_t rows, bool inE4m3);
  SmallVector<Expr *> state() {
    SmallVector<Expr *> all = {&runningMax, &sum, &peak, &outputUnit};
    if (!heaviest.isNull())
      all.push_back(&heaviest);
    return all;
  }

  struct Step {
    /// Relative to the new running maximum.
    Expr weights;
    /// What earlier tiles' weights must be multiplied by. Null for the first tile.
    Expr correction;

    Expr corrected(const Expr &sums) const {
      return correction.isNull() ? sums : sums * correction;
    }
  };
  /// A running maximum stays until a weight would pass 2^slackBits.
  Step advance(KernelBuilder &b, const Expr &logits, const Expr &factor, double slackBits = 0);
  /// For a program of any weighing, from its products. Weights that are not normalised keep a
  /// running maximum and a sum of 0, and never need a correction.
  Step advance(const Logits &logits, const Logits::Tile &tile, const Expr &qk);
  /// For weights that come as they are, and are to be divided by the sum of their `magnitudes`.
  /// Gives what to multiply the tile's by, as a single column.
  Step advanceByMagnitudes(KernelBuilder &b, const Expr &magnitudes);
  using Round = function_ref<Expr(const Expr &)>;
  /// Another way to round, for tiles whose weights are computed again. A `condition` that is not
  /// null asks for that in any case.
  struct Again {
    Round round;
    Expr condition;
  };
  /// For logits that are only a guess at the true ones.
  struct Guess {
    /// What they are yet to be multiplied by. These are positive, and a thread has few different
    /// ones.
    Expr keyScales;
    /// Whether the guess fails for this tile, whose logits and scales may then be anything.
    Expr fails;
    function_ref<Expr()> trueLogits;
  };
  /// It needs a running maximum, if only that of nothing. It keeps a row's running maximum until
  /// weights grow too large, so that most tiles need neither a maximum nor a correction of the
  /// `outputs`. Gives the weights after `round`.
  Expr advanceLazily(KernelBuilder &b, const Expr &logits, const Expr &factor,
                     KernelBuilder::Carried outputs, Round round, const Again &again = {},
                     const Guess &guess = {});

  // Weights for E4M3 use all of its short range: the running maximum is each tile's own, and its
  // weight is 2^kE4m3WeightBits. A tile takes two steps, so that a loop can pause between them.
  /// Moves the running maximum, and gives the one before.
  Expr followTile(const Expr &largestHere, const Expr &factor);
  /// With `keyScales`, as in a Guess, no logit may be -inf and no row huge.
  Step weighInE4m3(KernelBuilder &b, const Expr &logits, const Expr &factor, const Expr &previous,
                   const Expr &keyScales = {});
  /// Takes the weights times the sizes of their keys' values, and fits those to the range again.
  void applySizes(KernelBuilder &b, Step &step, const Expr &sized);
  /// For each row: whether rounding the running maximum's exponent would matter.
  Expr isHuge(const Expr &factor) const;

  struct Result {
    /// Turns weights into probabilities. 0 for a row with nothing visible.
    Expr normaliser;
    Expr lse;
  };
  /// From whole rows' totals, and their true running maxima. `sink` may be null.
  static Result ofRowSums(KernelBuilder &b, Expr total, Expr largest, const Expr &sink);

private:
  Step add(KernelBuilder &b, const Expr &weights, const Expr &previous, const Expr &base,
           const Expr &toExponent);
};

} // namespace attnc

#endif
