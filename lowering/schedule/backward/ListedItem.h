// An item of TileLists, as the passes over queries see it.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_LISTEDITEM_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_LISTEDITEM_H

#include "lowering/schedule/backward/RowStats.h"
#include "lowering/schedule/program/Logits.h"
#include "lowering/schedule/work/TileLists.h"

namespace attnc {

/// Its tile::kMmaRows rows are the heads of a few queries.
struct ListedItem {
  KernelBuilder &b;
  const TileLists &lists;
  const BlockTable &table;
  WorkItem item;

  Expr slots() const { return TileLists::slotsOf(item); }
  /// The result refers to `sequence`, which is the item's own or a copy of it.
  Deltas::Queries queriesOf(const Sequence &sequence) const;
  Rows rows() const;
  /// The Logits::Flags of tile::kMmaRows slots.
  Expr flagsAt(const Logits &logits, const Expr &first) const;
  Expr keysAt(const Expr &first, const Expr &steps) const {
    return lists.keysOf(b, item).keyAt(first, steps);
  }
  /// For the slots from `first` on, as `gather` takes them. Those past the last are -1.
  Expr keysToGather(Value buffer, const Expr &first) const;

  // These start to fill a stage with a matrix's columns from `column` on.
  void copy(const Program &program, Role matrix, const KernelBuilder::Stage &to,
            const Expr &column) const;
  void gather(const Program &program, Role matrix, const KernelBuilder::Stage &to, const Expr &keys,
              const Expr &column) const;

  /// Scales, rounds and stores the first `columns` of these sums, from `column` on.
  void storeDq(const Program &program, const Expr &sums, const Expr &column, int64_t columns,
               Value staging) const;
};

} // namespace attnc

#endif
