// Attention as its definition has it, row by row. It shares nothing with the schedules.
#ifndef ATTNC_SIMULATOR_REFERENCE_H
#define ATTNC_SIMULATOR_REFERENCE_H

#include "attnc/simulator.h"
#include "mlir/IR/BuiltinOps.h"
#include "runtime/Call.h"

namespace attnc::sim {

/// `program` is as parsed, and for derivatives differentiated. `kind` is an attnc_reference_kind.
void computeReference(mlir::ModuleOp program, const Bundle &bundle, const Call &call,
                      Direction direction, int32_t kind);
/// Its parts for two of the directions.
void computeStatistics(mlir::ModuleOp program, const Bundle &bundle, const Call &call,
                       int32_t kind);
void computeTangents(mlir::ModuleOp program, const Bundle &bundle, const Call &call, int32_t kind);

/// `row` counts through Q. The rows after a packed batch's last sequence have the next index.
struct RowPlace {
  int64_t sequence, head, row;

  auto operator<=>(const RowPlace &) const = default;
};
struct RowResult {
  std::vector<double> output;
  double lse = -HUGE_VAL;
  /// Of the magnitudes of the scaled products, and of the weights.
  double largestScore = 0, largestWeight = 0;
};
/// The forward pass for some rows only.
std::vector<RowResult> referenceRows(mlir::ModuleOp program, const Bundle &bundle, const Call &call,
                                     int32_t kind, llvm::ArrayRef<RowPlace> places);

void evaluateMask(mlir::ModuleOp program, const Bundle &bundle, const Call &call,
                  const attnc_mask_window &window, uint8_t *visible);

} // namespace attnc::sim

#endif
