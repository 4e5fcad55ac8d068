#include "lowering/order/Digits.h"

namespace attnc {
namespace {

using Sum = Digits::Sum;
using Term = Digits::Term;

/// Sums beyond these are not followed, so no factor overflows.
constexpr int64_t kLargestFactor = int64_t{1} << 30;
constexpr size_t kMostScalars = 3, kMostTerms = 32;

Sum added(Sum sum, const Sum &more) {
  for (const Term &term : more) {
    auto *like = llvm::find_if(sum, [&](const Term &x) {
      return x.position == term.position && x.axis == term.axis &&
             x.times.scalars == term.times.scalars;
    });
    if (like == sum.end())
      sum.push_back(term);
    else
      like->times.factor += term.times.factor;
  }
  llvm::erase_if(sum, [](const Term &x) { return x.times.factor == 0; });
  return sum;
}

Sum scaled(Sum sum, const Count &by) {
  for (Term &term : sum)
    term.times = term.times * by;
  return added({}, sum);
}

Sum constant(const Count &count) { return added({}, {{Term::kConstant, 0, count}}); }

bool isFollowed(const Sum &sum) {
  return sum.size() <= kMostTerms && llvm::all_of(sum, [](const Term &term) {
           return term.times.factor >= -kLargestFactor && term.times.factor <= kLargestFactor &&
                  term.times.scalars.size() <= kMostScalars;
         });
}

std::optional<int64_t> constantIn(Value value) {
  APInt bits;
  return matchPattern(value, m_ConstantInt(&bits)) ? std::optional(bits.getSExtValue())
                                                   : std::nullopt;
}

/// 2 to the power of a shift's count.
std::optional<Count> powerOf(Value count) {
  int64_t bits = constantIn(count).value_or(-1);
  return bits >= 0 && bits <= 30 ? std::optional(Count{int64_t{1} << bits}) : std::nullopt;
}

} // namespace

Count operator*(const Count &x, const Count &y) {
  Count product{x.factor * y.factor};
  std::ranges::merge(x.scalars, y.scalars, std::back_inserter(product.scalars));
  return product;
}

std::optional<Count> quotientOf(const Count &x, const Count &y) {
  if (y.factor == 0 || x.factor % y.factor != 0 || !std::ranges::includes(x.scalars, y.scalars))
    return std::nullopt;
  Count quotient{x.factor / y.factor};
  std::ranges::set_difference(x.scalars, y.scalars, std::back_inserter(quotient.scalars));
  return quotient;
}

Count strideOf(const TokenOrder &order, size_t axis) {
  Count stride;
  for (const TokenOrder::Axis &inner : llvm::drop_begin(order.axes, axis + 1))
    stride = stride * inner.size;
  return stride;
}

SmallVector<Operation *> parametersIn(ModuleOp module) {
  SmallVector<Operation *> found;
  for (Operation &op : module.getOps())
    if (auto tensor = dyn_cast<attn::TensorOp>(op);
        tensor ? !tensor.getInternal() : isa<attn::ScalarOp>(op))
      found.push_back(&op);
  return found;
}

TokenRange TokenRange::inside(const TokenOrder &order) {
  int64_t end = after(order).first;
  bool isKnown = end > 0 && strideOf(order, 0).scalars.empty();
  return {0, isKnown ? end - 1 : attn::kPositionLimit};
}

TokenRange TokenRange::after(const TokenOrder &order) {
  int64_t frames = order.axes[0].size.factor;
  return {frames == kNoLimit ? 0 : frames * strideOf(order, 0).factor, attn::kPositionLimit};
}

Digits::Digits(Block &function, const TokenOrder &order)
    : order(order), dependence(function),
      parameters(parametersIn(function.getParentOp()->getParentOfType<ModuleOp>())) {
  for (int position : {attn::kQuery, attn::kKey}) {
    Sum &sum = sums[function.getArgument(position)] = constant(order.start);
    for (size_t axis = 0; axis < order.axes.size(); ++axis)
      sum.push_back({position, axis, strideOf(order, axis)});
  }
  function.walk([&](Operation *op) {
    if (std::optional<Sum> sum = find(op); sum && isFollowed(*sum))
      sums[op->getResult(0)] = std::move(*sum);
  });
}

const Sum *Digits::sumOf(Value value) const {
  auto found = sums.find(value);
  return found == sums.end() ? nullptr : &found->second;
}

int Digits::positionIn(const Sum &sum) const {
  int position = Term::kConstant;
  size_t count = 0;
  for (const Term &term : sum) {
    if (term.position == Term::kConstant)
      continue;
    if (term.times != strideOf(order, term.axis) || (count > 0 && term.position != position))
      return Term::kConstant;
    position = term.position;
    ++count;
  }
  return count == order.axes.size() ? position : Term::kConstant;
}

std::optional<Count> Digits::constantOf(const Sum &sum) {
  auto constants =
      llvm::filter_to_vector(sum, [](const Term &x) { return x.position == Term::kConstant; });
  if (constants.size() > 1)
    return std::nullopt;
  return constants.empty() ? Count{0} : constants[0].times;
}

std::optional<Digits::Difference> Digits::differenceOf(Value x, Value y) const {
  if (!sumOf(x) || !sumOf(y))
    return std::nullopt;
  // A comparison, unlike a difference, notices a side that has wrapped.
  for (const Sum *side : {sumOf(x), sumOf(y)})
    if (!llvm::all_of(*side, [&](const Term &term) { return isSmall(term); }))
      return std::nullopt;
  Sum difference = added(*sumOf(x), scaled(*sumOf(y), {-1}));
  std::optional<Count> offset = constantOf(difference);
  int position = positionIn(difference);
  if (position == Term::kConstant || !offset || !offset->scalars.empty())
    return std::nullopt;
  return Difference{position, offset->factor};
}

std::optional<bool> Digits::decide(Value test, const TokenRange &tokens) const {
  auto op = test.getDefiningOp<arith::CmpIOp>();
  if (!op || !stringifyEnum(op.getPredicate()).starts_with("s"))
    return std::nullopt;
  for (int64_t sign : {1, -1}) {
    std::optional<Difference> found =
        differenceOf(op->getOperand(sign > 0 ? 0 : 1), op->getOperand(sign > 0 ? 1 : 0));
    if (!found)
      continue;
    auto holds = [&](int64_t token) {
      return arith::applyCmpPredicate(
          op.getPredicate(), APInt(64, sign * (token + found->offset), true), APInt(64, 0));
    };
    if (holds(tokens.first) == holds(tokens.last))
      return holds(tokens.first);
  }
  return std::nullopt;
}

/// The operand that a `max`, a `min` or a `where` gives for every token of the grid. Masks use
/// those to keep the positions of text out of their divisions.
std::optional<Sum> Digits::pickedInGrid(Operation *op) const {
  TokenRange tokens = TokenRange::inside(order);
  Value picked;
  if (auto choice = dyn_cast<arith::SelectOp>(op)) {
    if (std::optional<bool> holds = decide(choice.getCondition(), tokens))
      picked = *holds ? choice.getTrueValue() : choice.getFalseValue();
  } else if (auto found = differenceOf(op->getOperand(0), op->getOperand(1))) {
    if (isa<arith::MaxSIOp>(op) ? tokens.first + found->offset >= 0
                                : tokens.last + found->offset <= 0)
      picked = op->getOperand(0);
  }
  return picked && sumOf(picked) ? std::optional(*sumOf(picked)) : std::nullopt;
}

std::optional<Count> Digits::countOf(Value value) const {
  const Sum *sum = sumOf(value);
  if (!sum || sum->size() != 1 || sum->front().position != Term::kConstant)
    return std::nullopt;
  return sum->front().times;
}

std::optional<Sum> Digits::find(Operation *op) {
  using Result = std::optional<Sum>;
  if (auto read = dyn_cast<attn::ReadOp>(op); read && read.getType().isInteger(32)) {
    auto *declared = llvm::find_if(parameters, [&](Operation *x) {
      return SymbolTable::getSymbolName(x) == read.getScalar();
    });
    return constant({1, {static_cast<int32_t>(declared - parameters.begin())}});
  }
  // Narrower arithmetic would wrap sooner.
  if (op->getNumResults() != 1 || !op->getResult(0).getType().isInteger(64))
    return std::nullopt;
  if (std::optional<int64_t> number = constantIn(op->getResult(0)))
    return constant({*number});
  if (isa<arith::SelectOp, arith::MaxSIOp, arith::MinSIOp>(op))
    return pickedInGrid(op);
  if (op->getNumOperands() == 0 || !sumOf(op->getOperand(0)))
    return std::nullopt;

  const Sum &x = *sumOf(op->getOperand(0));
  Value second = op->getOperands().back();
  const Sum *y = sumOf(second);
  auto times = [](const Sum &sum, const std::optional<Count> &count) {
    return count ? scaled(sum, *count) : Result();
  };
  return llvm::TypeSwitch<Operation *, Result>(op)
      .Case([&](arith::ExtSIOp) { return x; })
      .Case([&](arith::AddIOp) { return y ? added(x, *y) : Result(); })
      .Case([&](arith::SubIOp) { return y ? added(x, scaled(*y, {-1})) : Result(); })
      .Case([&](arith::MulIOp) {
        return y && !countOf(second) ? times(*y, countOf(op->getOperand(0)))
                                     : times(x, countOf(second));
      })
      .Case([&](attn::ShlOp) { return times(x, powerOf(second)); })
      .Case([&](attn::ShrOp) { return divide(op, powerOf(second), false); })
      .Case([&](attn::FloorDivOp) { return divide(op, countOf(second), false); })
      .Case([&](attn::ModOp) { return divide(op, countOf(second), true); })
      .Case([&](arith::AndIOp) {
        std::optional<Count> low = countOf(second);
        bool isMask =
            low && low->scalars.empty() && low->factor > 0 && llvm::isMask_64(low->factor);
        return isMask ? divide(op, Count{low->factor + 1}, true) : Result();
      })
      .Default(std::nullopt);
}

std::optional<Sum> Digits::divide(Operation *op, std::optional<Count> divisor,
                                  bool givesRemainder) {
  const Sum &dividend = *sumOf(op->getOperand(0));
  if (!divisor || divisor->factor < 1 ||
      llvm::all_of(dividend, [](const Term &term) { return term.position == Term::kConstant; }))
    return std::nullopt;
  Division division{op, givesRemainder, *divisor};
  for (Term term : dividend) {
    std::optional<Count> multiple = quotientOf(term.times, *divisor);
    term.times = multiple.value_or(term.times);
    (multiple ? division.multiples : division.rest).push_back(term);
  }
  // The runtime sees to it that what divides a frame is positive.
  division.isSound = quotientOf(strideOf(order, 0), *divisor) &&
                     llvm::all_of(dividend, [&](const Term &term) { return isSmall(term); });
  division.isExact = division.isSound && isBelow(division.rest, *divisor);
  division.readsQuery = dependence.any(op->getResult(0), attn::Dependence::OnQuery);
  division.readsKey = dependence.any(op->getResult(0), attn::Dependence::OnKey);
  divisions.push_back(division);
  if (!division.isExact)
    return std::nullopt;
  return givesRemainder ? division.rest : division.multiples;
}

/// Whether it stays below 2^53, so that no sum of such terms wraps.
bool Digits::isSmall(const Term &term) const {
  if (term.position == Term::kConstant && term.times.scalars.size() <= 1)
    return term.times.scalars.empty() ||
           std::abs(term.times.factor) <= TokenOrder::kMostFrameTokens;
  return quotientOf(strideOf(order, 0), term.times).has_value();
}

/// Whether it is from 0 to below the limit, as digits are that do not overlap.
bool Digits::isBelow(Sum sum, const Count &limit) const {
  llvm::sort(sum, [](const Term &x, const Term &y) { return x.axis > y.axis; });
  Count end;
  for (const Term &term : sum) {
    if (term.position == Term::kConstant || term.axis == 0 || term.times.factor < 0 ||
        !quotientOf(term.times, end))
      return false;
    end = term.times * order.axes[term.axis].size;
  }
  return quotientOf(limit, end).has_value();
}

} // namespace attnc
