// dQ, dK or dV while several blocks still contribute to it: fp32 sums, rounded once at the end.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_GRADIENTSUMS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_GRADIENTSUMS_H

#include "lowering/schedule/program/Matrices.h"
#include "lowering/schedule/work/HeadTiles.h"

namespace attnc {

struct GradientSums {
  /// The tiling's block is a multiple of 64, or divides it.
  GradientSums(Role gradient, Tiling tiling, const Slices &slices);

  Role gradient;
  HeadTiles tiles;
  Slices slices;
  /// Each part has its own copy of the whole gradient.
  Host address, parts = 1;
  /// 0 in calls that do without these sums.
  Host isUsed = 1;

  /// The blocks in a band of 64 rows, and the columns of each.
  int64_t panels() const {
    return llvm::divideCeilSigned(slices.count * slices.width, tile::kSumsBlock);
  }
  int64_t panelColumns() const { return std::min(slices.width, tile::kSumsBlock); }
  int64_t blockBytes() const { return tile::sumsBlockBytes(slices.width); }
  int64_t bandBytes() const { return panels() * blockBytes(); }
  int64_t tileBytes() const { return tiles.tiling.block / tile::kSumsBlock * bandBytes(); }
  /// `row` is a multiple of 16, and counts within the sequence.
  Expr addressOf(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &row,
                 const Expr &part = 0) const;
  /// Those of a panel that count. The rest is padding, which may hold anything.
  Expr columnsIn(KernelBuilder &b, const Expr &panel) const;
  /// Zeroes the band of 64 rows at this address.
  void clear(KernelBuilder &b, const Expr &band) const;
  /// For a warpgroup's tile, or a block of one.
  void store(KernelBuilder &b, const Expr &sums, const Expr &at, bool adds = false) const {
    tile::StoreSumsOp::create(b, sums, at, bandBytes(), adds);
  }
};

/// Kernels of one warpgroup that only stream rows need this many blocks to keep memory busy.
constexpr int64_t kStreamingResidents = 5;

/// All the constants that the MMAs leave out.
Expr factorOf(KernelBuilder &b, const Program &program, Role gradient);

/// Scales and rounds a warpgroup's slice of finished sums, and stores the real rows.
void storeGradient(KernelBuilder &b, const Program &program, Role gradient,
                   const Sequence &sequence, const Expr &head, const Expr &firstRow,
                   const Slices &slices, const Expr &slice, const Expr &sums, Value staging);

/// More parts than this come with few bands, so a block must load that many at once.
constexpr int64_t kPartsAtOnce = 3;
/// For each of `all`, adds up the parts in order and stores the gradient.
Kernel buildRoundingKernel(ModuleOp module, const Program &program, ArrayRef<GradientSums> all,
                           Formulas &host, bool hasManyParts = false);

} // namespace attnc

#endif
