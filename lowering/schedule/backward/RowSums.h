// A pass over queries that takes each row's sums from P and dP themselves, as autograd does.
//
// The sum of P gives back what a huge fp32 LSE has lost. With delta as the sum of P * dP, a row's
// dS sums to 0; the gradient of a learned `slope * kv` multiplies any remainder by the position.
// The pass visits every row if a learned read takes the general route, and otherwise only tiles
// that have a huge LSE, or that DeltaError.h finds.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_ROWSUMS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_ROWSUMS_H

#include "lowering/schedule/backward/RowStats.h"
#include "lowering/schedule/work/TileLists.h"

namespace attnc {

struct RowSumsWork {
  const Program &program;
  const Deltas &deltas;
  /// Plans by keys. A call fills the first if `takesFirst` is 1, and otherwise the second.
  std::array<const Plan *, 2> plans;
  Host takesFirst;
  const BlockTable &blockTable;
};

/// It follows the kernel that writes the deltas.
Kernel buildRowSumsKernel(ModuleOp module, const RowSumsWork &work, Formulas &host);
/// For lists whose tiles have so many `keys`.
Kernel buildListedRowSumsKernel(ModuleOp module, const Program &program, const Deltas &deltas,
                                const TileLists &lists, int64_t keys, Formulas &host);

} // namespace attnc

#endif
