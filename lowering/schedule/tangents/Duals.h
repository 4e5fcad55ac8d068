// The tangents of a score's and a sink's results. They come from the slopes that the backward pass
// uses too: each slope times the tangent of what it is the slope by.
#ifndef ATTNC_LOWERING_SCHEDULE_TANGENTS_DUALS_H
#define ATTNC_LOWERING_SCHEDULE_TANGENTS_DUALS_H

#include "lowering/schedule/program/Softmax.h"

namespace attnc {

/// Of a pair, or of a tile of them. With a plain softmax, all are short of Logits::factor.
struct Duals {
  Expr first, last, dFirst, dLast;

  /// `dProduct` is the tangent of Q x K. The result is in the order of the fields.
  static Exprs ofScore(KernelBuilder &b, const Program &program, Inliner &score,
                       const Expr &dProduct);
  static Duals from(ArrayRef<Expr> v) { return {v[0], v[1], v[2], v[3]}; }
};

/// What is left to do for some rows once all their keys are summed.
struct TangentRows {
  /// `moment` is the tangent of `total`. The rest is as for Softmax::ofRowSums and Logits::sink.
  TangentRows(KernelBuilder &b, const Program &program, const Site &site, const Expr &row,
              const Expr &total, const Expr &moment, const Expr &largest);

  Expr normaliser, lse, dLse;

  void storeLse(KernelBuilder &b, const Site &site, const Expr &row, const Expr &isReal) const;
};

} // namespace attnc

#endif
