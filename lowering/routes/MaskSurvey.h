// The kernels that decide whether a score's added tensor is no more than a mask.
#ifndef ATTNC_LOWERING_ROUTES_MASKSURVEY_H
#define ATTNC_LOWERING_ROUTES_MASKSURVEY_H

#include "lowering/schedule/program/Program.h"

namespace attnc {

/// It is a mask if, in each row, the visible entries below the largest get a weight of exactly 0,
/// and the largest is as RowPeaks needs it. Both hold only while Q x K is small enough, so the
/// survey finds the largest score that the tensor allows. Unless that is vast, it then measures Q
/// and K.
class MaskSurvey {
public:
  /// The program's score is `s` plus the tensor. Takes its place in `workspace`.
  MaskSurvey(const Program &program, Direction direction, Formulas &host, Regions &workspace);

  /// The table of RowPeaks. A size is 1 where all rows along it are alike.
  Host sequences, queries, peaks;
  /// Of what it finds.
  Host findings;

  /// They run in calls where `isTaken` is 1. The first also zeroes the ticket counter.
  std::vector<Kernel> addKernels(ModuleOp module, const Host &isTaken, Formulas &host) const;
  /// The verdict, from the address of the findings and the bits of the scale. It is false for the
  /// address 0.
  static Expr findsMask(const Expr &findings, const Expr &scaleBits);

private:
  const Program &program;
  Direction direction;

  void surveyRow(KernelBuilder &b, const Expr &unit) const;
  Expr isLseAtPeak(KernelBuilder &b, const Expr &unit, const Expr &peak) const;
  void measure(KernelBuilder &b, Role matrix, const Expr &warp, const Expr &warps) const;
};

} // namespace attnc

#endif
