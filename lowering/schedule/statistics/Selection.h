// Finds the k largest of a row of sums by radix selection. Up to four passes each fix a byte of the
// k-th largest, and one more lists those that reach it. Ties go to the first.
#ifndef ATTNC_LOWERING_SCHEDULE_STATISTICS_SELECTION_H
#define ATTNC_LOWERING_SCHEDULE_STATISTICS_SELECTION_H

#include "lowering/schedule/builder/KernelBuilder.h"

namespace attnc {

/// The code of one warp. The warps of a team share a row, and each takes a stretch of it.
class Selection {
public:
  /// The bits of -0, the sum of a cell without a visible pair.
  static constexpr int32_t kHidden = INT32_MIN;

  /// A block is either one team, or teams of one warp.
  struct Teams {
    Teams(KernelBuilder &b, bool isOneTeam);

    int64_t warps;
    /// Each warp's histogram; and for several, their sum in each pass and three words of each.
    Value bins, totals, notes;
  };
  /// `sums` is the row's address. Cells outside `first` to `end` are not read.
  Selection(KernelBuilder &b, const Teams &teams, const Expr &warp, const Expr &sums,
            const Expr &first, const Expr &end);

  /// This warp's place in its team, and its cells.
  Expr member, first, end;

  /// Gives `store` the chosen cells with their ranks. Gives how many the row has, or -1 for a NaN.
  /// The team has then synchronised.
  using Store = function_ref<void(const Expr &rank, const Expr &cell, const Expr &isChosen)>;
  Expr choose(const Expr &k, Store store);
  void sync() const;

private:
  KernelBuilder &b;
  const Teams &teams;
  Expr warp, sums;
  /// The bits that are fixed, their values, and how many keys with those are to be chosen.
  Expr fixed, threshold, ties;
  /// Of this warp's keys: those above the threshold, and those at it. Then the team's at it.
  Expr above, level, allLevel;

  void forCells(KernelBuilder::Carried carried,
                function_ref<void(const Expr &cell, const Expr &bits)> visit) const;
  void fixDigit(const Expr &pass);
  /// Of the team's values: the sum of those before this warp's, and of all.
  std::pair<Expr, Expr> share(int64_t note, const Expr &value) const;
};

} // namespace attnc

#endif
