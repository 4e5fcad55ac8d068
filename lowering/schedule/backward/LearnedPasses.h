// Learned gradients whose terms a thread can sum in its registers, where the pass over queries
// comes first.
//
// That pass has the delta from the rounded output. It sums each row's P and dS, which say by how
// much that delta is off, and sums a term both with dS and with P, so that it can be corrected. The
// pass over keys then has the exact delta.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_LEARNEDPASSES_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_LEARNEDPASSES_H

#include "lowering/schedule/backward/ScoreGradients.h"
#include "lowering/schedule/guards/RowWalk.h"

namespace attnc {

/// Each of `tiles` times the score's slope by a read.
Exprs timesSlopeOf(Operation *read, const Logits &logits, const Logits::Tile &tile, const Expr &qk,
                   ArrayRef<Expr> tiles);

/// Whether a warp has a sum that is not finite. Only then must its pairs be tested one by one.
inline Expr isAnySpoilt(KernelBuilder &b, const Expr &sums) { return b.any(isNotFinite(sums)); }

/// What the pass over queries leaves for each row and part of its work.
class RowTotals {
public:
  /// `tiling` is that pass's. The workspace has room for `reservedTiles` of all `parts` together.
  RowTotals(const Program &program, const LearnedSums &sums, const Deltas &deltas,
            const Tiling &tiling, const Host &parts, const Host &reservedTiles, Formulas &host,
            Regions &workspace);

  std::unique_ptr<PassSums> sumsOfPass(KernelBuilder &b, const Logits &logits) const;
  /// Makes the deltas exact, and measures the rows' terms.
  Kernel buildCorrectingKernel(ModuleOp module) const;
  /// Adds those terms, once all others are measured too.
  void addAddingKernel(ModuleOp module, std::vector<Kernel> &kernels) const;

  /// The sums of P and of dS. The same two follow for each read, with its slope as a factor.
  enum Plane : uint8_t { kWeights, kGradients, kPlanesOfRead };
  Expr addressOf(KernelBuilder &b, const Deltas::Queries &queries, const Expr &part,
                 int64_t plane) const;

private:
  const Program &program;
  const LearnedSums &sums;
  const Deltas &deltas;
  Formulas &host;
  HeadTiles tiles;
  Host parts, address;

  int64_t planes() const { return (1 + std::ssize(sums.route.byQueries)) * kPlanesOfRead; }
  Kernel forTiles(ModuleOp module, StringRef name,
                  function_ref<void(KernelBuilder &, const Deltas::Queries &)> body) const;
};

/// Shared memory in which a warpgroup of the pass over keys sums a tile's diagonals. Each row is
/// shifted by its place among its warp's, so that a diagonal becomes a column.
class SkewedTiles {
public:
  SkewedTiles(KernelBuilder &b, const WarpgroupShape &shape);

  /// Before a warpgroup's first use.
  void clear(const Expr &warpgroup) const;
  /// For each of the lanes `diagonals()`, which count as in Diagonals.h.
  Expr sumDiagonals(const Expr &warpgroup, const Expr &tile) const;
  Expr diagonals() const { return b.lanesFor(shape.rows + shape.columns - 1); }
  /// For a tile of 4 columns.
  Expr sumAll(const Expr &warpgroup, const Expr &tile) const;

private:
  KernelBuilder &b;
  WarpgroupShape shape;
  /// A row's last word is a place of its own, and the one before stays 0.
  int64_t rowWords;
  Value words;

  Expr read(const Expr &warpgroup, const Expr &column, int64_t row) const;
};

/// For the pass over keys. `skewed` is null unless a read goes by diagonals.
std::unique_ptr<PassSums> sumsByKeys(KernelBuilder &b, const Program &program, const Logits &logits,
                                     const LearnedSums &sums, const SkewedTiles *skewed);

} // namespace attnc

#endif
