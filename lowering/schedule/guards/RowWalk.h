// The slow path's arithmetic: one warp takes one query through its keys, or one key through a
// head's queries. It uses no tensor cores and no plan, and never reads the row of a hidden pair.
#ifndef ATTNC_LOWERING_SCHEDULE_GUARDS_ROWWALK_H
#define ATTNC_LOWERING_SCHEDULE_GUARDS_ROWWALK_H

#include "lowering/schedule/guards/Faults.h"
#include "lowering/schedule/program/Logits.h"

namespace attnc {

inline Expr isNotFinite(const Expr &x) { return ~(abs(x) < HUGE_VAL); }

/// A row of a matrix in f32, spread over a warp's lanes.
class RowVector {
public:
  /// Zeros, as wide as the matrix.
  RowVector(KernelBuilder &b, const Program &program, Role matrix);
  /// With a `scale`, the products are rounded to the dtype, as the main kernels round them.
  static RowVector load(KernelBuilder &b, const Program &program, Role matrix, const Expr &address,
                        const Expr &scale = {});
  void store(const Expr &address) const;

  void scale(const Expr &factor);
  void addScaled(const RowVector &other, const Expr &factor);
  Expr isFinite() const;
  SmallVector<Expr *> state() { return llvm::to_vector(llvm::make_pointer_range(elements)); }

private:
  KernelBuilder &b;
  const Program &program;
  Role matrix;
  /// Each lane has runs of four columns.
  Expr run;
  Exprs elements;

  Expr isReal() const;
};

class RowWalk {
public:
  /// The site's head is a query head, and `row` counts within the sequence.
  RowWalk(KernelBuilder &b, const Program &program, const Faults &faults, Site site,
          const Expr &row);

  /// The row with 32 columns. Both indices count within the sequence.
  struct Run {
    Expr first, query, key, isVisible;
  };
  /// Visits the runs that have a visible pair, until `stops` holds or `cause` is set.
  void forRuns(KernelBuilder::Carried carried, Expr &stops, function_ref<void(const Run &)> visit);
  /// The fault that has ended a walk, or 0.
  Expr cause;

  /// The dot product of each visible pair's rows.
  Expr dot(const Run &run, Role ofQueries, Role ofKeys) const;
  /// Each pair's logit, which is -inf if it is hidden, and with `withSlope` its slope by Q x K.
  Exprs logits(const Run &run, bool withSlope);
  /// In place of that, for a weighing other than the plain softmax: logits, and what multiplies
  /// their softmax. Weights that are not normalised have logits of 0.
  Exprs logitsAndGates(const Run &run);
  /// Gives `body` the program's score on each pair, and its own elements of the `extras`.
  Exprs onScores(const Run &run, ArrayRef<Expr> extras, Logits::OnScore body);
  /// 0 for a pair that dropout drops, and otherwise 1 / (1 - p).
  Expr dropout(const Run &run) const;
  /// Visits the columns that `count` in turn, with their `values` as scalars.
  void forColumns(const Run &run, const Expr &count, ArrayRef<Expr> values,
                  KernelBuilder::Carried carried,
                  function_ref<void(const Expr &column, ArrayRef<Expr>)> visit) const;
  /// A visible column's row of a matrix.
  RowVector load(Role matrix, const Expr &column) const;

  Expr kvHead() const;

private:
  KernelBuilder &b;
  const Program &program;
  const Faults &faults;
  Site site;
  Expr row;

  Expr addressOf(Role matrix, const Expr &index, const Expr &isRead) const;
  /// Null without scales for each token.
  Expr tokenScale(Role matrix, const Expr &key, const Expr &isRead) const;
  /// The run's (q, kv), as functions see them.
  std::array<Expr, 2> positionsOf(const Run &run) const;
  /// Evaluates one of the program's functions on each pair. `scores` may be null.
  Exprs onPairs(const Run &run, Block *function, const Expr &scores, ArrayRef<Expr> extras,
                Logits::OnScore body) const;
  /// Q x K with the scales of 8-bit heads.
  Expr products(const Run &run) const;
  void checkScores(const Run &run, const Expr &scores);
  void fail(const Expr &causes, const Expr &condition);
};

} // namespace attnc

#endif
