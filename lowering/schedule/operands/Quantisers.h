// What the kernels that quantise Q, K and V share. simulator/Quantiser.cpp models their rounding
// bit for bit.
#ifndef ATTNC_LOWERING_SCHEDULE_OPERANDS_QUANTISERS_H
#define ATTNC_LOWERING_SCHEDULE_OPERANDS_QUANTISERS_H

#include "lowering/schedule/operands/Quantised.h"
#include "runtime/Quantising.h"

namespace attnc {

struct Quantisers {
  ModuleOp module;
  const Quantised &quantised;
  const Program &program;
  Formulas &host;
  Regions &workspace;
  Variant &variant;

  /// Finds the keys that some query sees. Means and shared scales come from those alone.
  void addSeenKeys();
  /// The means of K, and for E4M3 the units of V.
  void addColumnTotals();
  /// Of Q, or of K. For E4M3 the latter also copies V.
  void addRows(Role matrix);
  void addWidenedQueries();

  /// A kernel in which each warp has a unit of work, or else each block.
  void addKernel(const Twine &name, const Host &units,
                 function_ref<void(KernelBuilder &, Expr unit)> body, bool isByWarps = true);
  /// Gives the remainder, and leaves the quotient.
  static Expr take(Expr &unit, const Expr &count) {
    return std::exchange(unit, unit / count) % count;
  }

  // Threads read quantising::kWord columns at once.
  int64_t wordsOf(Role matrix) const {
    return (matrix == Role::V ? program.vHeadDim() : program.headDim()) / quantising::kWord;
  }
  /// Of a row of the caller's matrix. A page outside the cache reads as NaN.
  Expr addressOf(KernelBuilder &b, Role matrix, const Sequence &sequence, const Expr &head,
                 const Expr &row, const Expr &isReal) const;
  /// Of such a row, as f32. What is not there reads as 0.
  Exprs loadWord(KernelBuilder &b, Role matrix, const Expr &row, const Expr &word,
                 const Expr &isReal) const;
  /// Of numbers that an earlier kernel left for each column.
  static Exprs loadColumns(KernelBuilder &b, const Quantised::Columns &columns,
                           const Sequence &sequence, const Expr &kvHead, const Expr &word);
  /// Integers of one width, side by side in one of `type`.
  static Expr joined(ArrayRef<Expr> pieces, Type type);

  static Expr finiteOrZero(const Expr &x) { return select(abs(x) < HUGE_VAL, x, 0); }
  /// The power of 2 that brings a positive f32 to between kTopValue and twice that.
  static Expr unitOf(const Expr &largest);
  /// Of a power of 2.
  static Expr inverseOf(const Expr &unit);
};

} // namespace attnc

#endif
