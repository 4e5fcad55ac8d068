// Writes rows of the output and of LSE, or what a split leaves to be merged.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_EPILOGUE_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_EPILOGUE_H

#include "lowering/schedule/forward/Forward.h"
#include "lowering/schedule/forward/SplitMerge.h"

namespace attnc {

/// What a warpgroup has summed for an item.
struct Summed {
  /// Its sums are the item's slice of the output.
  Split split;
  /// As in Softmax.
  Expr factor;
  const Slices &slices;
  /// If not null, it is shown the rows that are stored as results.
  function_ref<void(const Expr &mean)> inspect;
  /// The columns of the output that come before the slices.
  int64_t skipped = 0;
  /// Each row's largest weight, unless that is 1.
  Expr heaviest;
};

void storeLse(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &row,
              const Expr &isReal, const Expr &lse);
/// Likewise each row's largest logit, if the program gives that.
void storeMaxScore(KernelBuilder &b, const Program &program, const Sequence &sequence,
                   const Expr &head, const Expr &row, const Expr &isReal, const Expr &largest);

/// `row` counts within the sequence, for each of `rows`. Unless `isKept`, a split is dropped.
void storeResults(KernelBuilder &b, const ForwardWork &work, const WorkItem &item, const Rows &rows,
                  const Expr &row, const Summed &summed, Value staging, const Expr &isKept = true);

/// For an item that sees no key and is in no WorkList, by a single warp.
void storeEmptyResults(KernelBuilder &b, const Program &program, const WorkItem &item);

} // namespace attnc

#endif
