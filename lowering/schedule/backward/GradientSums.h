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

  /// Of 64 rows.
  int64_t bandBytes() const {
    return llvm::divideCeilSigned(slices.count * slices.width, tile::kSumsBlock) *
           tile::kSumsBlockBytes;
  }
  int64_t tileBytes() const { return tiles.tiling.block / tile::kSumsBlock * bandBytes(); }
  /// `row` is a multiple of 16, and counts within the sequence.
  Expr addressOf(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &row,
                 const Expr &part = 0) const;
  /// For a warpgroup's tile, or a block of one.
  void store(KernelBuilder &b, const Expr &sums, const Expr &at, bool adds = false) const {
    tile::StoreSumsOp::create(b, sums, at, bandBytes(), adds);
  }
};

/// All the constants that the MMAs leave out.
Expr factorOf(KernelBuilder &b, const Program &program, Role gradient);

/// Scales and rounds a warpgroup's slice of finished sums, and stores the real rows.
void storeGradient(KernelBuilder &b, const Program &program, Role gradient,
                   const Sequence &sequence, const Expr &head, const Expr &firstRow,
                   const Slices &slices, const Expr &slice, const Expr &sums, Value staging);

/// Adds up the parts in order and stores the gradient, if `isNeeded` is 1.
Kernel buildRoundingKernel(ModuleOp module, const Program &program, const GradientSums &sums,
                           const Host &isNeeded, Formulas &host);

} // namespace attnc

#endif
