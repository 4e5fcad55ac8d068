// The rows of Q, of any head in a group, that list a block of keys. A block of threads finds them
// in a *round* of TileLists, one list for each thread, so no inverted lists are stored.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_CHOOSINGROWS_H
#define ATTNC_LOWERING_SCHEDULE_WORK_CHOOSINGROWS_H

#include "lowering/schedule/work/TileLists.h"

namespace attnc {

class ChoosingRows {
public:
  /// The lists' tiles have tile::kMmaRows rows.
  ChoosingRows(KernelBuilder &b, const TileLists &lists, int64_t warps);
  static Value allocate(KernelBuilder &b, int64_t warps);

  /// Of the longest sequence, at most.
  static Host roundsOf(const TileLists &lists, int64_t warps, Formulas &host);
  /// About how many rounds it takes to find as many rows as one round has.
  static Host rarity(const TileLists &lists, Formulas &host);
  /// Whether the mask is yet to be applied to some of the rows.
  Expr needsMask() const;

  /// Gives the number of rows. The warps must have met since they last used a row.
  Expr search(const WorkItem &keys, const Expr &round);

  struct Row {
    /// A row past the last has the sequence's length as its query.
    Expr head, query, kind;
  };
  Row rowAt(const WorkItem &keys, const Expr &index) const;

private:
  KernelBuilder &b;
  const TileLists &lists;
  int64_t warps;
  /// For each list: its warp's rows up to its own last, then two words each of bits for the rows
  /// that list the block, and for those that list it as full.
  Value words;
  Expr firstList, count;

  /// The first head in the group, and the first query, of a sequence's list.
  std::pair<Expr, Expr> originOf(const Expr &number) const;
  Expr read(int64_t plane, const Expr &thread) const;
  Expr rowsOfWarp(int64_t warp) const;
};

} // namespace attnc

#endif
