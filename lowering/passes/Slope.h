// Slopes, and the chain rule for each op.
#ifndef ATTNC_LOWERING_PASSES_SLOPE_H
#define ATTNC_LOWERING_PASSES_SLOPE_H

#include "dialect/Expr.h"

namespace attnc {

/// factor * value where `taken` holds, else 0. Null stands for 1 and for true.
///
/// A branch is left out by the condition, not multiplied by 0, since its own slope may be NaN.
/// Constants are kept apart so that they cancel, as in `30 * tanh(s / 30)`.
struct Slope {
  double factor = 1;
  Expr value, taken;
  /// If not null, a factor of `value`. Where that is 0, no condition is needed.
  Value vanishesWith;

  Slope times(double constant) const { return {factor * constant, value, taken}; }
  Slope times(const Expr &x) const;
  Slope times(const Slope &other) const;
  Slope onlyIf(const Expr &condition) const;
  Slope plus(ImplicitLocOpBuilder &b, Type type, const Slope &other) const;
  /// As the slope by, or of, a float of that type. For one of 16 bits it is an f32.
  Slope to(Type type) const;
  Expr number(ImplicitLocOpBuilder &b, Type type) const;
};

/// `outer` times the slope of a float op by one of its operands. None for a step function. What it
/// emits is approximate only if the op is.
std::optional<Slope> applyChainRule(ImplicitLocOpBuilder &b, Operation *op, unsigned operand,
                                    const Slope &outer);

} // namespace attnc

#endif
