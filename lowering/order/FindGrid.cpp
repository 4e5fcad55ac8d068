#include "lowering/order/FindGrid.h"

#include "dialect/attn/Dependence.h"

namespace attnc {
namespace {

using Term = Digits::Term;

/// Gives an axis an inner part of that size, if it divides the axis.
bool split(TokenOrder &grid, size_t axis, const Count &inner) {
  std::optional<Count> outer = quotientOf(grid.axes[axis].size, inner);
  if (axis == 0 && grid.axes[0].size.factor == kNoLimit)
    outer = grid.axes[0].size;
  if (!outer || *outer == Count() || inner == Count() ||
      (axis == 0 && (strideOf(grid, 0) * inner).factor > TokenOrder::kMostFrameTokens))
    return false;
  grid.axes[axis].size = *outer;
  grid.axes.insert(grid.axes.begin() + static_cast<ptrdiff_t>(axis) + 1, {inner});
  return true;
}

bool splitOnce(Block &mask, TokenOrder &grid) {
  for (const Digits::Division &division : Digits(mask, grid).divisions)
    for (const auto &[position, axis, times] : division.rest)
      if (position != Term::kConstant)
        if (auto inner = quotientOf(division.divisor, {std::abs(times.factor), times.scalars}))
          if (split(grid, axis, *inner))
            return true;
  return false;
}

} // namespace

TokenOrder findStart(Block &mask) {
  constexpr int kMostTries = 16;
  TokenOrder plain{{{{kNoLimit}}}};
  Digits digits(mask, plain);
  int tries = 0;
  for (Operation &op : mask.without_terminator()) {
    const Digits::Sum *sum = op.getNumResults() == 1 ? digits.sumOf(op.getResult(0)) : nullptr;
    if (!sum || digits.positionIn(*sum) == Term::kConstant)
      continue;
    TokenOrder tried = plain;
    tried.start = Digits::constantOf(*sum).value_or(Count{0}) * Count{-1};
    tried.hasRest = true;
    if (tried.start.factor <= 0 || tried.start.factor >= TokenOrder::kMostRows ||
        tried.start.scalars.size() > 1 || ++tries > kMostTries)
      continue;
    Digits shifted(mask, tried);
    for (const Digits::Division &division : shifted.divisions) {
      const Digits::Sum &dividend = *shifted.sumOf(division.op->getOperand(0));
      if (dividend.size() == 1)
        return tried;
    }
  }
  return plain;
}

void splitAxes(Block &mask, TokenOrder &grid) {
  while (grid.axes.size() < TokenOrder::kMostAxes && splitOnce(mask, grid)) {
  }
}

void findRest(Block &mask, TokenOrder &grid) {
  using attn::Dependence;
  Dependence dependence(mask);
  Digits digits(mask, grid);
  Count frame = strideOf(grid, 0);
  int64_t frames = 0;
  bool mayHaveTail = false;
  for (arith::CmpIOp test : mask.getOps<arith::CmpIOp>()) {
    for (auto [tested, limit] :
         {std::pair<Value, Value>(test.getLhs(), test.getRhs()), {test.getRhs(), test.getLhs()}}) {
      const Digits::Sum *sum = digits.sumOf(tested);
      if (!sum || digits.positionIn(*sum) == Term::kConstant ||
          dependence.any(limit, Dependence::OnQuery | Dependence::OnKey))
        continue;
      std::optional<Digits::Difference> found = digits.differenceOf(tested, limit);
      mayHaveTail |= !found || found->offset < -1;
      // The limit may be the grid's last token.
      if (found && frame.scalars.empty() && (1 - found->offset) % frame.factor <= 1)
        frames = std::max(frames, (1 - found->offset) / frame.factor);
    }
  }
  grid.hasRest |= mayHaveTail;
  // Many a number is next to the end of a tiny frame.
  constexpr int64_t kFewestTokens = 1024, kSmallestFrame = 16;
  if (frames * frame.factor >= kFewestTokens && frame.factor >= kSmallestFrame)
    grid.axes[0].size.factor = frames;
  else if (!mayHaveTail)
    grid.axes[0].size.factor = kUnreachedLimit;
}

} // namespace attnc
