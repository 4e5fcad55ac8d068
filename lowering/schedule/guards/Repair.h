// The kernel that follows a pass and looks for what the fast kernels cannot get right:
//
// - a length or a position on the device that is impossible, whose rows become NaN;
// - a sequence that is longer than max_q_len or max_kv_len, whose rows it computes again;
// - a row that is not finite, perhaps only because tensor cores take 0 x NaN for NaN. It computes
//   that again too, and finds any page that is outside the cache.
//
// A call in which the host can rule all that out does not launch it.
#ifndef ATTNC_LOWERING_SCHEDULE_GUARDS_REPAIR_H
#define ATTNC_LOWERING_SCHEDULE_GUARDS_REPAIR_H

#include "lowering/schedule/guards/RowWalk.h"

namespace attnc {

/// One row of a query head, or of a key head.
struct RepairedRow {
  Sequence sequence;
  Expr head, row;
  /// Whether the fast kernels have left out some of its pairs. If not, the row may stay as it is
  /// once a visible pair proves not to be finite.
  Expr isIncomplete;
};

/// The results that have a row for each query, or for each key.
struct RepairedResults {
  SmallVector<Role, 2> results;
  /// A NaN in a hidden row of an input reaches the same column in all rows of a tile this tall.
  int64_t tileRows;
  /// Whether one can also fill a single row.
  bool spoilsSingleRows;
  /// Null where there is no slow path.
  std::function<void(KernelBuilder &, const RepairedRow &)> recompute;
};

/// Whether a program has anything for that kernel to do, in any call.
bool needsRepair(const Program &program);

/// `onIncomplete` acts for a sequence that is longer than its bounds, and may be null.
Kernel buildRepairKernel(ModuleOp module, StringRef name, const Program &program,
                         const Faults &faults, ArrayRef<RepairedResults> sides,
                         function_ref<void(KernelBuilder &, const Sequence &)> onIncomplete,
                         Formulas &host);

} // namespace attnc

#endif
