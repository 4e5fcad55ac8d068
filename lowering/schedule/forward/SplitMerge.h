// Joins the splits of a row's keys.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_SPLITMERGE_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_SPLITMERGE_H

#include "lowering/schedule/program/Softmax.h"
#include "lowering/schedule/work/TileLists.h"

namespace attnc {

/// A tile's columns of a row of V's width, of which some may lie past its end.
struct ValueColumns {
  ValueColumns(KernelBuilder &b, const Program &program, const Expr &first, int64_t count,
               tile::Layout layout);

  /// The step is known at compile time, and so becomes an instruction's offset.
  Expr ofThread, step, isInside;

  Expr in(const Expr &row, int64_t elementBytes) const {
    return row + (ofThread * elementBytes).i64() + (step * elementBytes).i64();
  }
};

/// The columns that a single warp needs for a whole row.
inline int64_t lanesOfValues(const Program &program) {
  return llvm::divideCeilSigned(program.vHeadDim(), tile::kWarpThreads) * tile::kWarpThreads;
}

/// Attention over some keys, before it is normalised. A maximum passes over NaN, so such logits
/// show only in the total.
struct Split {
  Expr runningMax, total, sums;

  SmallVector<Expr *> state() { return {&runningMax, &total, &sums}; }
  static Split of(KernelBuilder &b, const Softmax &softmax, const Expr &sums) {
    return {softmax.runningMax, b.reduceRows(tile::Combiner::Add, softmax.sum),
            softmax.outputUnit.isNull() ? sums : sums * softmax.outputUnit};
  }
  /// A row that is not real has no keys.
  static Split load(KernelBuilder &b, const Partials &partials, const Expr &row,
                    const ValueColumns &columns, const Expr &isReal);
  /// Every kernel joins splits by this, from the first on, so all of them round alike. A split that
  /// hides all its keys changes no bit.
  Split followedBy(KernelBuilder &b, const Program &program, const Split &next) const;
  /// As `load(...).followedBy(*this)`, but without a second tile of sums in registers.
  Split afterStored(KernelBuilder &b, const Program &program, const Partials &partials,
                    const Expr &row, const ValueColumns &columns, const Expr &isReal) const;
};

/// For a single warp. `row`, and the head and query that go with it, may be tiles of one column.
struct SplitMerge {
  KernelBuilder &b;
  const Program &program;
  const Partials &partials;
  Expr row, isReal;
  ValueColumns columns;

  /// Of `count` splits that lie `step` rows apart, `inFlight` of which are loaded at once.
  Split merge(const Expr &count, const Expr &step, int64_t inFlight) const;
  /// In place of the first.
  void storePartial(const Split &merged) const;
  /// Tells whether any of the results is not finite.
  Expr storeFinal(const Split &merged, const Sequence &sequence, const Expr &head,
                  const Expr &query) const;
};

/// From the list's Partials to the results of its split sequences, if `isNeeded`.
Kernel buildSplitMerge(ModuleOp module, const Program &program, const WorkList &list,
                       const Host &isNeeded, Formulas &host);
Kernel buildSplitMerge(ModuleOp module, const Program &program, const TileLists &lists,
                       Formulas &host);

} // namespace attnc

#endif
