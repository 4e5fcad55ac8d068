// Dot products of rows in global memory, for kernels that only stream them.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_ROWPRODUCTS_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_ROWPRODUCTS_H

#include "lowering/schedule/program/Program.h"

namespace attnc {

/// Each of the `addresses` has one for every row of an MMA's tile. Gives the dot product of the
/// first with each of those that `others` picks, and 0 for a row that is not real.
Exprs dotRows(KernelBuilder &b, const Program &program, int64_t columns, ArrayRef<Expr> addresses,
              const Expr &isReal, ArrayRef<size_t> others);

} // namespace attnc

#endif
