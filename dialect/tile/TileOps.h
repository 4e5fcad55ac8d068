#ifndef ATTNC_DIALECT_TILE_TILEOPS_H
#define ATTNC_DIALECT_TILE_TILEOPS_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "llvm/ADT/MapVector.h"

#include "dialect/tile/TileDialect.h.inc"
#include "dialect/tile/TileEnums.h.inc"
#include "dialect/tile/TileLayouts.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dialect/tile/TileAttrs.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialect/tile/TileTypes.h.inc"

#define GET_OP_CLASSES
#include "dialect/tile/TileOps.h.inc"

namespace attnc::tile {

constexpr int64_t kWarpThreads = 32;
constexpr int64_t kWarpgroupWarps = 4;
/// The rows of one `mma.sync`, and of one `wgmma`.
constexpr int64_t kWarpRows = 16, kMmaRows = kWarpgroupWarps * kWarpRows;
/// `tile.store_sums` keeps blocks of this many rows and columns together.
constexpr int64_t kSumsBlock = 64, kSumsBlockBytes = kSumsBlock * kSumsBlock * 4;
/// A tile of fewer columns has blocks of just those.
constexpr int64_t sumsBlockBytes(int64_t columns) {
  return kSumsBlock * std::min(columns, kSumsBlock) * 4;
}

/// The column of an 8-bit register tile that a column of the other operand's stage meets. A thread
/// holds 2 of every 8 columns, but the instructions take 4 in a row from it.
template <typename Index>
Index permutedColumn(const Index &column) {
  return (column & ~14) | (column & 12) >> 1 | (column & 2) << 2;
}

/// How a group holds the addresses of `tile.gather_rows`.
struct GatherLayout {
  GatherLayout(int64_t rows, int64_t warps)
      : threads(warps * kWarpThreads), run(llvm::divideCeilSigned(rows, 8 * warps) * 8),
        entries(llvm::divideCeilSigned(run, kWarpThreads) * threads) {}

  /// The group's threads, each warp's rows, and the columns of the tile of addresses.
  int64_t threads, run, entries;

  int64_t entryOf(int64_t row) const {
    return row / run * kWarpThreads + row % run / kWarpThreads * threads + row % run % kWarpThreads;
  }
};

/// What an op cannot be lowered without. It does not look into regions.
Instructions neededInstructions(mlir::Operation *op);

/// Where a kernel's allocations lie. The planner and the lowering both count from this.
struct SharedLayout {
  struct Span {
    int64_t offset, bytes;
  };
  llvm::MapVector<AllocOp, Span> spans;
  int64_t bytes = 0;

  explicit SharedLayout(KernelOp kernel);
};

} // namespace attnc::tile

#endif
