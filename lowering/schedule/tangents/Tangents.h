// The kernels of attnc_tangents: attention and its forward-mode derivative in one pass.
//
// With weights W, and d for a tangent: O = W x V, and dO = (dW - dLSE W) x V + W x dV, where dW is
// what the tangent of W would be if its row's total stood still.
#ifndef ATTNC_LOWERING_SCHEDULE_TANGENTS_TANGENTS_H
#define ATTNC_LOWERING_SCHEDULE_TANGENTS_TANGENTS_H

#include "lowering/schedule/guards/Repair.h"
#include "lowering/schedule/operands/SoloConfig.h"
#include "lowering/schedule/work/Work.h"

namespace attnc {

/// Its program always has a score, which is differentiated.
struct TangentWork {
  const Program &program;
  const SoloConfig &config;
  const Plan &plan;
  const WorkOrder &order;
  const Faults &faults;
};

/// Two sums as wide as a slice of the output must fit the registers.
inline Slices tangentSlicesOf(const Program &program) {
  return {program.vHeadDim(), program.dtype().isF32() ? 64 : 128};
}

Kernel buildHopperTangents(ModuleOp module, const TangentWork &work, Formulas &host);
int64_t sharedBytesOfHopperTangents(const Program &program, const SoloConfig &config);
Kernel buildMmaTangents(ModuleOp module, const TangentWork &work, Formulas &host);
int64_t sharedBytesOfMmaTangents(const Program &program, const SoloConfig &config);
/// The slow path.
void recomputeTangents(const TangentWork &work, KernelBuilder &b, const RepairedRow &query);

/// Gives the bytes of workspace. `audit` is as in Faults.
Host addTangentKernels(ModuleOp module, const Program &program, const Program *audit,
                       const SoloConfig &config, Formulas &host, Variant &variant);

} // namespace attnc

#endif
