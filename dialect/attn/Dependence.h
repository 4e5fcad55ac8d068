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
    OnStep = 1 << 7,
  };

  /// What a loop carries depends on all that the loop uses.
  explicit Dependence(mlir::Block &function);

  /// Whether `value` depends on at least one of `sources`.
  bool any(mlir::Value value, unsigned sources) const {
    return (bits.lookup(value) & sources) != 0;
  }
  bool all(mlir::Value value, unsigned sources) const {
    return (bits.lookup(value) & sources) == sources;
  }
  /// Whether `value` is a result of its function, or meets one of `sources` in an op that uses it.
  bool meets(mlir::Value value, unsigned sources) const;

private:
  llvm::DenseMap<mlir::Value, unsigned> bits;

  void visit(mlir::Block &block);
};

/// An op's operands, and then the values that its body takes from outside.
llvm::SmallVector<mlir::Value> inputsOf(mlir::Operation *op);

/// Whether the op is a load or a fetch, or a loop with one.
bool readsTensor(mlir::Operation *op);

/// The values that feed a comparison or become integers. Their floats are never approximated.
llvm::DenseSet<mlir::Value> findExactValues(mlir::Block &function);

/// The ops that `roots` need, in the function's order. The search stops at values that are `known`.
/// A loop counts as one op, and its body can be sliced in turn.
llvm::SmallVector<mlir::Operation *> sliceOf(
    mlir::Block &function, mlir::ValueRange roots,
    llvm::function_ref<bool(mlir::Value)> known = [](mlir::Value) { return false; });

/// The ops behind a learned read's indices and its slope, in the function's order.
llvm::SmallVector<mlir::Operation *> sliceOfTerm(mlir::Operation *read);

} // namespace attnc::attn

#endif
