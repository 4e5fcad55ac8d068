// Queries in two parts, for kernels that read them as one matrix.
#ifndef ATTNC_LOWERING_SCHEDULE_OPERANDS_QUERYTAIL_H
#define ATTNC_LOWERING_SCHEDULE_OPERANDS_QUERYTAIL_H

#include "lowering/schedule/program/Matrices.h"

namespace attnc {

/// Whether a call may give Role::QTail.
inline bool takesQueryTail(const Program &program) {
  return program.headDim() > program.vHeadDim() && !program.isQuantised() &&
         !program.is8Bit(Role::Q);
}

/// The kernel that joins the parts in the workspace, in calls that have two. Kernels that are built
/// after it read that copy as Q.
Kernel buildQueryJoin(ModuleOp module, const Program &program, Formulas &host, Regions &workspace);

} // namespace attnc

#endif
