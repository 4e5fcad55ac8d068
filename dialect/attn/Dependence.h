// What each value of a function depends on, and which of its floats must be computed as written.
#ifndef ATTNC_DIALECT_ATTN_DEPENDENCE_H
#define ATTNC_DIALECT_ATTN_DEPENDENCE_H

#include "dialect/attn/AttnOps.h"

namespace attnc::attn {

class Dependence {
public:
  /// The first five follow the order of a function's arguments.
  enum On : uint8_t {
    OnBatch = 1 << kBatch,
    OnHead = 1 << kHead,
    OnQuery = 1 << kQuery,
    OnKey = 1 << kKey,
    OnScore = 1 << kScore,
    OnTensor = 1 << 5,
    OnScalar = 1 << 6,
  };

  explicit Dependence(mlir::Block &function);

  /// Whether `value` depends on at least one of `sources`.
  bool any(mlir::Value value, unsigned sources) const {
    return (bits.lookup(value) & sources) != 0;
  }
  bool all(mlir::Value value, unsigned sources) const {
    return (bits.lookup(value) & sources) == sources;
  }

private:
  llvm::DenseMap<mlir::Value, unsigned> bits;
};

/// The values that feed a comparison or become integers. Their floats are never approximated.
llvm::DenseSet<mlir::Value> findExactValues(mlir::Block &function);

/// The ops that `roots` need, in the function's order. The search stops at values that are `known`.
llvm::SmallVector<mlir::Operation *> sliceOf(
    mlir::Block &function, mlir::ValueRange roots,
    llvm::function_ref<bool(mlir::Value)> known = [](mlir::Value) { return false; });

} // namespace attnc::attn

#endif
