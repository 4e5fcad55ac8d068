// Emits code that evaluates a function on a box of pairs instead of on one.
#ifndef ATTNC_LOWERING_PASSES_INTERVALS_H
#define ATTNC_LOWERING_PASSES_INTERVALS_H

#include "dialect/Expr.h"

namespace attnc {

/// Holds every value that an expression takes in the box. Integers are widened to i64, and false is
/// below true. A float interval has two NaN ends if nothing is known, and only then may the
/// expression be NaN.
struct Interval {
  Expr low, high;

  /// Known at compile time to be one value.
  bool isFixed() const { return Value(low) == Value(high); }
  Expr isPoint() const;
};

class IntervalEmitter {
public:
  /// `b` is inside a bounds function, whose arguments give the box.
  IntervalEmitter(ImplicitLocOpBuilder &b, Block &function);

  /// States a value's interval, so that the ops behind it are not looked at.
  void assume(Value value, const Interval &interval) { intervals[value] = interval; }
  Interval of(Value value);

private:
  ImplicitLocOpBuilder &b;
  Block &function;
  DenseMap<Value, Interval> intervals;
  /// In an order of tokens, they hold only for a box of one brick by one. Otherwise this is null.
  Expr isInBricks;

  void boundIn(Block &block, ValueRange values);
  void boundLoop(scf::ForOp loop);
  Interval bound(Operation *op);
  Expr atLowEnds(Operation *op, ArrayRef<Interval> operands);
  Interval everything(Type type);
};

} // namespace attnc

#endif
