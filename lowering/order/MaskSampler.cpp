#include "lowering/order/MaskSampler.h"

namespace attnc {
namespace {

using attn::Dependence;
using Numbers = std::vector<double>;

/// Keys that are evaluated together.
constexpr int64_t kRun = 1024;
constexpr double kTypicalScalar = 8, kTypicalSize = 64, kLeastSize = 4;

double at(const Numbers &x, size_t index) { return x[x.size() == 1 ? 0 : index]; }

Numbers each(const Numbers &x, const Numbers &y, auto function) {
  Numbers result(std::max(x.size(), y.size()));
  if (x.size() == y.size())
    std::ranges::transform(x, y, result.begin(), function);
  else if (x.size() == 1)
    std::ranges::transform(y, result.begin(), std::bind_front(function, x[0]));
  else
    std::ranges::transform(x, result.begin(), [&, b = y[0]](double a) { return function(a, b); });
  return result;
}

int64_t bitsOf(double x) { return std::abs(x) < 0x1p62 ? static_cast<int64_t>(x) : 0; }
double quotient(double x, double y) { return y == 0 ? 0 : std::floor(x / y); }

/// `relation` ends in lt, le, gt, ge, eq or ne.
Numbers compare(StringRef relation, const Numbers &x, const Numbers &y) {
  StringRef test = relation.take_back(2);
  bool ifBelow = test.starts_with("l") || test == "ne",
       ifAbove = test.starts_with("g") || test == "ne",
       ifEqual = test == "le" || test == "ge" || test == "eq";
  return each(x, y, [=](double a, double b) {
    return a < b ? ifBelow : a > b ? ifAbove : ifEqual;
  });
}

/// Doubles stand for integers too. An op with one operand has it as both.
Numbers apply(Operation *op, const Numbers &x, const Numbers &y) {
  auto by = [&](auto function) { return [&, function](auto) { return each(x, y, function); }; };
  return llvm::TypeSwitch<Operation *, Numbers>(op)
      .Case<arith::AddIOp, arith::AddFOp>(by(std::plus()))
      .Case<arith::SubIOp, arith::SubFOp>(by(std::minus()))
      .Case<arith::MulIOp, arith::MulFOp>(by(std::multiplies()))
      .Case<arith::DivFOp>(by(std::divides()))
      .Case<attn::FloorDivOp>(by([](double a, double b) { return quotient(a, b); }))
      .Case<attn::ModOp>(by([](double a, double b) { return a - quotient(a, b) * b; }))
      .Case<attn::ShlOp>(by([](double a, double b) { return a * std::exp2(b); }))
      .Case<attn::ShrOp>(by([](double a, double b) { return quotient(a, std::exp2(b)); }))
      .Case<arith::MinSIOp, arith::MinimumFOp>(
          by([](double a, double b) { return std::min(a, b); }))
      .Case<arith::MaxSIOp, arith::MaximumFOp>(
          by([](double a, double b) { return std::max(a, b); }))
      .Case<arith::AndIOp>(by([](double a, double b) { return bitsOf(a) & bitsOf(b); }))
      .Case<arith::OrIOp>(by([](double a, double b) { return bitsOf(a) | bitsOf(b); }))
      .Case<arith::XOrIOp>(by([](double a, double b) { return bitsOf(a) ^ bitsOf(b); }))
      .Case<math::AbsIOp, math::AbsFOp>(by([](double a, double) { return std::abs(a); }))
      .Case<arith::NegFOp>(by([](double a, double) { return -a; }))
      .Case<math::SqrtOp>(by([](double a, double) { return std::sqrt(a); }))
      .Case<math::PowFOp>(by([](double a, double b) { return std::pow(a, b); }))
      .Case<math::FloorOp>(by([](double a, double) { return std::floor(a); }))
      .Case<math::RoundEvenOp>(by([](double a, double) { return std::nearbyint(a); }))
      .Case<attn::ToIntOp>(by([](double a, double) { return std::trunc(a); }))
      .Case<arith::ExtSIOp, arith::ExtUIOp, arith::TruncIOp, arith::SIToFPOp, arith::UIToFPOp,
            arith::ExtFOp, arith::TruncFOp, attn::TupleItemOp, attn::StopGradientOp>(
          [&](auto) { return x; })
      .Case<arith::CmpIOp, arith::CmpFOp>(
          [&](auto test) { return compare(stringifyEnum(test.getPredicate()), x, y); })
      .Default(Numbers());
}

Numbers choose(const Numbers &condition, const Numbers &x, const Numbers &y) {
  if (condition.empty() || x.empty() || y.empty())
    return {};
  Numbers result(std::max({condition.size(), x.size(), y.size()}));
  for (size_t index = 0; index < result.size(); ++index)
    result[index] = at(at(condition, index) != 0 ? x : y, index);
  return result;
}

} // namespace

MaskSampler::MaskSampler(attn::MaskOp mask, const TokenOrder &grid)
    : mask(*mask.getBody()), dependence(this->mask),
      parameters(parametersIn(mask->getParentOfType<ModuleOp>())) {
  Count frame = strideOf(grid, 0);
  for (auto [index, parameter] : llvm::enumerate(parameters)) {
    auto fallback = parameter->getAttrOfType<FloatAttr>("fallback");
    double value = fallback ? fallback.getValueAsDouble() : kTypicalScalar;
    bool isSize = llvm::is_contained(frame.scalars, static_cast<int32_t>(index));
    if (llvm::is_contained(grid.start.scalars, static_cast<int32_t>(index)))
      value = std::max(value, 1.0);
    scalars.push_back(isSize && (!fallback || value < kLeastSize) ? kTypicalSize : value);
  }
}

int64_t MaskSampler::valueOf(const Count &count) const {
  auto value = static_cast<double>(count.factor);
  for (int32_t index : count.scalars)
    value *= scalars[index];
  return static_cast<int64_t>(std::min<double>(value, TokenOrder::kMostRows));
}

Numbers MaskSampler::leaf(Operation *op, int64_t length) const {
  if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
    if (auto real = dyn_cast<FloatAttr>(constant.getValue()))
      return {real.getValueAsDouble()};
    APInt bits = cast<IntegerAttr>(constant.getValue()).getValue();
    return {static_cast<double>(bits.getBitWidth() == 1 ? int{bits.getBoolValue()}
                                                        : bits.getSExtValue())};
  }
  if (auto builtin = dyn_cast<attn::BuiltinOp>(op)) {
    attn::Builtin which = builtin.getWhich();
    return {which <= attn::Builtin::KvHeads ? kTypicalScalar
            : which <= attn::Builtin::KvLen ? static_cast<double>(length)
                                            : 0};
  }
  if (op->getResult(0).getType().isInteger(1))
    return {};
  if (auto read = dyn_cast<attn::ReadOp>(op))
    for (auto [parameter, value] : llvm::zip(parameters, scalars))
      if (SymbolTable::getSymbolName(parameter) == read.getScalar())
        return {value};
  // Such as a window's size for each head.
  if (!dependence.any(op->getResult(0), Dependence::OnQuery | Dependence::OnKey))
    return {kTypicalScalar};
  return {};
}

MaskSampler::Values MaskSampler::valuesFor(const Keys &keys, int64_t skipped) const {
  Numbers run(std::min(kRun, keys.count - skipped));
  for (double &key : run)
    key = static_cast<double>(keys.first + skipped++ * keys.step);
  return {{mask.getArgument(attn::kBatch), Numbers{0}},
          {mask.getArgument(attn::kHead), Numbers{0}},
          {mask.getArgument(attn::kQuery), run},
          {mask.getArgument(attn::kKey), run}};
}

void MaskSampler::evaluate(Values &values, int64_t length, function_ref<bool(Value)> isDue) const {
  const Numbers unknown;
  for (Operation &op : mask.without_terminator()) {
    if (op.getNumResults() != 1 || !isDue(op.getResult(0)))
      continue;
    auto operand = [&](unsigned index) -> const Numbers & {
      auto found = values.find(op.getOperand(std::min(index, op.getNumOperands() - 1)));
      return found == values.end() ? unknown : found->second;
    };
    Numbers result;
    if (op.getNumOperands() == 0 || isa<attn::LoadOp, scf::ForOp>(op))
      result = leaf(&op, length);
    else if (isa<arith::SelectOp>(op))
      result = choose(operand(0), operand(1), operand(2));
    else if (!operand(0).empty() && !operand(1).empty())
      result = apply(&op, operand(0), operand(1));
    else if (isa<arith::AndIOp, arith::OrIOp>(op) && op.getResult(0).getType().isInteger(1))
      result = operand(operand(0).empty() ? 1 : 0);
    values[op.getResult(0)] = std::move(result);
  }
}

const Numbers &MaskSampler::resultOf(const Values &values) const {
  static const Numbers visible = {1};
  auto found = values.find(mask.getTerminator()->getOperand(0));
  return found == values.end() || found->second.empty() ? visible : found->second;
}

std::vector<std::vector<int32_t>> MaskSampler::seenBy(ArrayRef<Query> queries, const Keys &keys,
                                                      int64_t length) const {
  auto isOfQuery = [&](Value x) {
    return dependence.any(x, Dependence::OnQuery | Dependence::OnHead);
  };
  std::vector<std::vector<int32_t>> all(queries.size());
  for (int64_t first = 0; first < keys.count; first += kRun) {
    Values values = valuesFor(keys, first);
    evaluate(values, length, [&](Value x) { return !isOfQuery(x); });
    for (auto [query, seen] : llvm::zip(queries, all)) {
      values[mask.getArgument(attn::kHead)] = {static_cast<double>(query.head)};
      values[mask.getArgument(attn::kQuery)] = {static_cast<double>(query.position)};
      evaluate(values, length, isOfQuery);
      const Numbers &isVisible = resultOf(values);
      for (int64_t key = first; key < std::min(first + kRun, keys.count); ++key)
        if (at(isVisible, key - first) != 0)
          seen.push_back(static_cast<int32_t>(key));
    }
  }
  return all;
}

int64_t MaskSampler::lastOnDiagonal(int64_t length) const {
  for (int64_t first = (length - 1) / kRun * kRun; first >= 0; first -= kRun) {
    Values values = valuesFor({0, length}, first);
    evaluate(values, length, [](Value) { return true; });
    const Numbers &isVisible = resultOf(values);
    for (int64_t key = std::min(first + kRun, length) - 1; key >= first; --key)
      if (at(isVisible, key - first) != 0)
        return key;
  }
  return -1;
}

} // namespace attnc
