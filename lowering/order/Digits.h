// Positions as numbers whose digits are a grid's coordinates, and the arithmetic that keeps to
// them.
#ifndef ATTNC_LOWERING_ORDER_DIGITS_H
#define ATTNC_LOWERING_ORDER_DIGITS_H

#include "dialect/Dialects.h"
#include "dialect/attn/Dependence.h"
#include "runtime/TokenOrder.h"

namespace attnc {

using Count = TokenOrder::Count;

Count operator*(const Count &x, const Count &y);
/// x / y, if that is whole whatever the scalars are.
std::optional<Count> quotientOf(const Count &x, const Count &y);
/// The tokens between neighbours along an axis.
Count strideOf(const TokenOrder &order, size_t axis);

/// The declarations that a Count's scalars are indices into.
SmallVector<Operation *> parametersIn(ModuleOp module);

/// Limits on the frames. Tokens may follow a grid that has no limit, or one that has reached it.
constexpr int64_t kNoLimit = TokenOrder::kMostRows, kUnreachedLimit = kNoLimit - 1;

/// Some tokens, counted from the grid's first.
struct TokenRange {
  int64_t first, last;

  static TokenRange before() { return {-attn::kPositionLimit, -1}; }
  static TokenRange inside(const TokenOrder &order);
  static TokenRange after(const TokenOrder &order);
};

/// Finds the integers of a function that are sums of multiples of q's and kv's coordinates, for
/// tokens in the grid.
class Digits {
public:
  Digits(Block &function, const TokenOrder &order);

  struct Term {
    static constexpr int kConstant = -1;
    /// kQuery or kKey, and then the coordinate's axis; or kConstant.
    int position = kConstant;
    size_t axis = 0;
    Count times;
  };
  using Sum = SmallVector<Term>;
  /// Null for any other value.
  const Sum *sumOf(Value value) const;
  /// The position that `sum` is, apart from its constant terms, or kConstant.
  int positionIn(const Sum &sum) const;

  /// The sum's constant term, if it has at most one.
  static std::optional<Count> constantOf(const Sum &sum);

  /// Two values differ by a position's distance from the grid's first token, plus `offset`.
  struct Difference {
    int position;
    int64_t offset;
  };
  std::optional<Difference> differenceOf(Value x, Value y) const;
  /// A test of a position, if it is the same for all those tokens. The position may be of either
  /// side.
  std::optional<bool> decide(Value test, const TokenRange &tokens) const;

  /// An op that divides a sum with coordinates in it by a count, or takes the remainder.
  struct Division {
    Operation *op;
    bool givesRemainder;
    Count divisor;
    /// The dividend is `divisor` x `multiples` + `rest`.
    Sum multiples, rest;
    /// Whether that holds for all values, so that the op may be rewritten.
    bool isSound;
    /// Whether `multiples` and `rest` are then the quotient and the remainder.
    bool isExact;
    /// A position can also matter by choosing an operand, and then has no term.
    bool readsQuery, readsKey;

    bool reads(int position) const { return position == attn::kQuery ? readsQuery : readsKey; }
  };
  /// In the function's order.
  SmallVector<Division> divisions;

private:
  const TokenOrder &order;
  attn::Dependence dependence;
  SmallVector<Operation *> parameters;
  DenseMap<Value, Sum> sums;

  std::optional<Count> countOf(Value value) const;
  std::optional<Sum> pickedInGrid(Operation *op) const;
  std::optional<Sum> find(Operation *op);
  std::optional<Sum> divide(Operation *op, std::optional<Count> divisor, bool givesRemainder);
  bool isSmall(const Term &term) const;
  bool isBelow(Sum sum, const Count &limit) const;
};

} // namespace attnc

#endif
