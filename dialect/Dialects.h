// The dialects in which programs and kernels are written, before their lowering to LLVM.
#ifndef ATTNC_DIALECT_DIALECTS_H
#define ATTNC_DIALECT_DIALECTS_H

#include "dialect/attn/AttnOps.h"
#include "dialect/tile/TileOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

#include <memory>

namespace attnc {

using namespace mlir;

void registerDialects(DialectRegistry &registry);

/// A single-threaded context with those dialects loaded.
std::unique_ptr<MLIRContext> makeContext();

/// The module's only op of a kind, or null.
template <typename Op>
Op findOp(ModuleOp module) {
  auto ops = module.getOps<Op>();
  return ops.empty() ? Op() : *ops.begin();
}

} // namespace attnc

#endif
