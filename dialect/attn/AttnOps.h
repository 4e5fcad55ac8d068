#ifndef ATTNC_DIALECT_ATTN_ATTNOPS_H
#define ATTNC_DIALECT_ATTN_ATTNOPS_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferIntRangeInterface.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dialect/attn/AttnDialect.h.inc"
#include "dialect/attn/AttnEnums.h.inc"

#define GET_OP_CLASSES
#include "dialect/attn/AttnOps.h.inc"

namespace attnc::attn {

/// Sizes and positions stay below this in magnitude, so the difference of two fits 32 bits.
constexpr int64_t kPositionLimit = int64_t{1} << 30;

/// A module's attributes for the program's `token_grid`, `token_grid_start` and `token_brick`.
constexpr llvm::StringLiteral kGridAttr = "attn.grid", kGridStartAttr = "attn.grid_start",
                              kBrickAttr = "attn.brick";
/// Marks a module whose functions take the rows of an order of tokens, in place of positions.
constexpr llvm::StringLiteral kOrderedAttr = "attn.ordered";
/// In such a module, marks a second `attn.mask_bounds`, which takes positions.
constexpr llvm::StringLiteral kOfPositionsAttr = "attn.of_positions";

/// The order of a function's arguments.
enum Argument : uint8_t { kBatch, kHead, kQuery, kKey, kScore };
/// Those that differentiation adds to a score whose weighing is not the softmax.
enum CotangentArgument : uint8_t { kOfFirstResult = kScore + 1, kOfLastResult };

inline bool hasTwoResults(Weighing weighing) {
  return weighing == Weighing::Gated || weighing == Weighing::Normalized;
}
/// A score's or a sink's results, without their slopes. `function` may be of any other op too.
llvm::SmallVector<mlir::Value, 2> primalResultsOf(mlir::Block &function);

/// Bounds functions take the box's last positions after its first, then the summaries.
enum BoundsArgument : uint8_t { kLastQuery = 4, kLastKey, kFirstSummary };

/// A differentiated score's results. The slopes by learned values follow.
enum ScoreResult : uint8_t { kLogit, kSlope };

/// The results of an `attn.faults`.
enum FaultsResult : uint8_t { kOfMask, kOfScore, kOfSink };

/// For a read of a learned tensor or scalar: which of its function's results is the slope by it.
std::optional<uint64_t> slopeOf(mlir::Operation *op);
/// The tensor or scalar that a load, a fetch or a read names; null for other ops.
mlir::FlatSymbolRefAttr parameterOf(mlir::Operation *op);

/// The declaration of the tensor that `user` names.
template <typename Op>
TensorOp declarationOf(Op user) {
  return mlir::SymbolTable::lookupNearestSymbolFrom<TensorOp>(user, user.getTensorAttr());
}

} // namespace attnc::attn

#endif
