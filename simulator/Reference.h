// Attention as its definition has it, row by row. It shares nothing with the schedules.
#ifndef ATTNC_SIMULATOR_REFERENCE_H
#define ATTNC_SIMULATOR_REFERENCE_H

#include "attnc/simulator.h"
#include "mlir/IR/BuiltinOps.h"
#include "runtime/Call.h"

namespace attnc::sim {

/// `program` is as parsed, and for gradients differentiated. `plain` is as in attnc/simulator.h.
void computeReference(mlir::ModuleOp program, const Bundle &bundle, const Call &call,
                      Direction direction, bool plain);

void evaluateMask(mlir::ModuleOp program, const Bundle &bundle, const Call &call,
                  const attnc_mask_window &window, uint8_t *visible);

} // namespace attnc::sim

#endif
