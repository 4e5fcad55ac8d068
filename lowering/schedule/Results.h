// Writes rows of the output and of LSE.
#ifndef ATTNC_LOWERING_SCHEDULE_RESULTS_H
#define ATTNC_LOWERING_SCHEDULE_RESULTS_H

#include "lowering/schedule/Work.h"

namespace attnc {

/// `head` and `row` (within the sequence) are given for each row of the `mma` tile `output`.
void storeResults(KernelBuilder &b, const Program &program, const Sequence &sequence,
                  const Expr &head, const Expr &row, const Expr &isReal, const Expr &output,
                  const Expr &lse, Value staging);

/// For an item that sees no key, by a team of one warp.
void storeEmptyResults(KernelBuilder &b, const Program &program, const Program *audit,
                       const WorkItem &item);

} // namespace attnc

#endif
