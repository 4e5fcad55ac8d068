// The sums of a gradient whose rows are gathered. They lie row by row, and are added to atomically.
//
// Exact sums are in 64-bit fixed point, so that no order changes them. Each row has its own unit,
// for which all terms must be measured before the first is added.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_SCATTEREDSUMS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_SCATTEREDSUMS_H

#include "lowering/schedule/backward/GradientSums.h"

namespace attnc {

class ScatteredSums {
public:
  /// With `mostTerms`, which bounds those of one element, the sums are exact.
  ScatteredSums(const Program &program, Role gradient, const std::optional<Host> &mostTerms,
                Formulas &host, Regions &workspace);

  /// The same memory by tiles, which serves only to clear fp32 sums.
  GradientSums memory;

  /// Numbers the rows of all sequences and heads, in i64.
  Expr rowOf(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &row) const;

  /// Where a tile of tile::kSumsBlock columns goes.
  struct Place {
    Expr rows, areReal, column;
  };
  void measure(KernelBuilder &b, const Expr &terms, const Place &place) const;
  void add(KernelBuilder &b, const Expr &terms, const Place &place, Value staging) const;

  /// The sums still lack the constant factor of the gradient `like`.
  Kernel buildRoundingKernel(ModuleOp module, Role like, Formulas &host) const;

private:
  const Program &program;
  bool isExact;
  /// Of exact sums: the bits by which they may exceed a term, and the address of each row's
  /// largest magnitude.
  Host headroom, largest;

  int64_t elementBytes() const { return isExact ? 8 : 4; }
  Expr addressOf(KernelBuilder &b, const Place &place) const;
  Expr loadLargest(KernelBuilder &b, const Place &place) const;
  /// How many units make 1.
  Expr unitsFor(KernelBuilder &b, const Expr &largestBits) const;
  Expr load(KernelBuilder &b, const Place &place) const;
};

/// Zeroes whole blocks of tile::kSumsBlockBytes, as all sums take.
Kernel buildClearingKernel(ModuleOp module, const Regions &sums, Formulas &host);

} // namespace attnc

#endif
