// From a row of an order to its token, as ops. TokenLayout does the same in numbers.
#ifndef ATTNC_LOWERING_ORDER_BRICKS_H
#define ATTNC_LOWERING_ORDER_BRICKS_H

#include "dialect/Expr.h"
#include "runtime/TokenOrder.h"

namespace attnc {

/// One sequence's grid. All its values are i32.
class Bricks {
public:
  /// What tokens and frames are counted from. Both are null to count within the call's chunk.
  struct Origin {
    Expr token, frame;
    /// Whether the token may be negative.
    bool isSigned;
  };
  /// `start` tokens come before the grid. The first of the `sizes` is the number of frames.
  Bricks(const TokenOrder &order, const Expr &start, ArrayRef<Expr> sizes,
         const Origin &origin = {});

  /// What the rows of a brick share.
  struct Corner {
    /// Both are null for an order whose tokens are all in the grid.
    Expr isInGrid, isBefore;
    /// Of its first row.
    Exprs coordinates;
    Expr token;
  };
  Corner cornerOf(const Expr &brick) const;

  struct Place {
    /// These are arbitrary outside the grid, and in padding.
    Exprs coordinates;
    Expr token, isReal;
  };
  /// `bits` gives some of a row's low bits, in the type that the results are to have. In i64 their
  /// ranges show that they fit 32 bits.
  Place placeOf(const Corner &corner, function_ref<Expr(int first, int count)> bits) const;

  /// The tokens between neighbours along each axis.
  Exprs strides;

private:
  const TokenOrder &order;
  Expr start;
  Exprs sizes;
  Origin origin;
};

} // namespace attnc

#endif
