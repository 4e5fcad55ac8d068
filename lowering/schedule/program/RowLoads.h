// Loads of a score function that step through a tensor with the columns.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_ROWLOADS_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_ROWLOADS_H

#include "lowering/schedule/program/Program.h"

namespace attnc {

struct ColumnRun {
  /// Positions.
  Expr first, last;
  int64_t count;
  /// The bytes that are loaded at once, if the tensor's last dimension is the one that steps.
  int64_t alignment;
};

/// The address of a row's first element, and whether the run can be loaded from there unchecked.
std::pair<Expr, Expr> locateRun(KernelBuilder &b, const Program &program, attn::FetchOp fetch,
                                const Site &site, const Expr &head, const Expr &row,
                                const ColumnRun &run);

} // namespace attnc

#endif
