#include "lowering/passes/Intervals.h"

#include "dialect/attn/Dependence.h"

namespace attnc {
namespace {

/// An op's interval, and the condition under which that holds.
struct Rule {
  Interval result;
  Expr applies = true;
};

using Operands = ArrayRef<Interval>;

bool isBool(const Expr &x) { return x.type().isInteger(1); }
Expr widened(const Expr &x) { return x.isFloat() || isBool(x) ? x : x.i64(); }

/// These keep a NaN, so that an unknown stays unknown.
Expr lower(const Expr &x, const Expr &y) {
  return x.isFloat() ? emit<arith::MinimumFOp>(x, y) : isBool(x) ? x & y : min(x, y);
}
Expr higher(const Expr &x, const Expr &y) {
  return x.isFloat() ? emit<arith::MaximumFOp>(x, y) : isBool(x) ? x | y : max(x, y);
}

Interval choose(const Expr &condition, const Interval &x, const Interval &y) {
  return {select(condition, x.low, y.low), select(condition, x.high, y.high)};
}

/// For a function that is monotonic in each operand while the other is held.
Interval corners(const Interval &x, const Interval &y, Expr (*apply)(const Expr &, const Expr &)) {
  Exprs values = {apply(x.low, y.low)};
  if (!x.isFixed())
    values.push_back(apply(x.high, y.low));
  if (!y.isFixed())
    values.push_back(apply(x.low, y.high));
  if (!x.isFixed() && !y.isFixed())
    values.push_back(apply(x.high, y.high));
  Interval result{values[0], values[0]};
  for (const Expr &value : llvm::drop_begin(values))
    result = {lower(result.low, value), higher(result.high, value)};
  return result;
}

Expr below(const Interval &x, int bits) {
  int64_t limit = int64_t{1} << bits;
  return (x.low > -limit) & (x.high < limit);
}
Expr finite(const Interval &x) { return (x.low > -HUGE_VAL) & (x.high < HUGE_VAL); }
Expr excludesZero(const Interval &x) { return (x.low > 0) | (x.high < 0); }
Interval sum(const Interval &x, const Interval &y) { return {x.low + y.low, x.high + y.high}; }
Interval difference(const Interval &x, const Interval &y) {
  return {x.low - y.high, x.high - y.low};
}
Interval magnitude(const Interval &x) {
  return {higher(higher(x.low, -x.high), x.low.like(0)), higher(-x.low, x.high)};
}

Interval product(Operation *op, Operands v) {
  if (op->getOperand(0) != op->getOperand(1))
    return corners(v[0], v[1], operator*);
  Interval size = magnitude(v[0]);
  return {size.low * size.low, size.high * size.high};
}

Interval remainder(const Interval &x, const Interval &y) {
  Expr onePeriod = y.isPoint() & equal(emit<attn::FloorDivOp>(x.low, y.low),
                                       emit<attn::FloorDivOp>(x.high, y.low));
  return choose(onePeriod, {emit<attn::ModOp>(x.low, y.low), emit<attn::ModOp>(x.high, y.low)},
                {min(y.low, -1) + 1, max(y.high, 1) - 1});
}

/// The bits above the highest one in which an interval's ends differ are known.
Interval bitwise(Operation *op, const Interval &x, const Interval &y) {
  auto unknownBits = [](const Interval &z) {
    if (z.isFixed())
      return z.low.like(0);
    Expr leading = emit<math::CountLeadingZerosOp>((z.low ^ z.high) | 1);
    return select(z.isPoint(), 0, emit<arith::ShRUIOp>(-1, leading));
  };
  Expr xFree = unknownBits(x), yFree = unknownBits(y), surely, possibly;
  if (isa<arith::AndIOp>(op)) {
    surely = x.low & ~xFree & y.low & ~yFree;
    possibly = (x.low | xFree) & (y.low | yFree);
  } else if (isa<arith::OrIOp>(op)) {
    surely = (x.low & ~xFree) | (y.low & ~yFree);
    possibly = x.low | xFree | y.low | yFree;
  } else {
    surely = (x.low ^ y.low) & ~(xFree | yFree);
    possibly = surely | xFree | yFree;
  }
  Expr freeSign = (surely ^ possibly) & INT64_MIN;
  return {surely | freeSign, possibly & ~freeSign};
}

Interval logical(Operation *op, const Interval &x, const Interval &y) {
  if (isa<arith::AndIOp>(op))
    return {x.low & y.low, x.high & y.high};
  if (isa<arith::OrIOp>(op))
    return {x.low | y.low, x.high | y.high};
  return {(x.low & ~y.high) | (y.low & ~x.high), (x.high & ~y.low) | (y.high & ~x.low)};
}

/// `relation` is lt, le, gt, ge, eq or ne. Each end is decided by a test that a NaN fails.
std::optional<Rule> comparison(StringRef relation, Interval x, Interval y) {
  if (relation == "gt" || relation == "ge")
    std::swap(x, y);
  if (relation == "lt" || relation == "gt")
    return Rule{{x.high < y.low, ~(x.low >= y.high)}};
  if (relation == "le" || relation == "ge")
    return Rule{{x.high <= y.low, ~(x.low > y.high)}};
  Expr same = (x.high <= y.low) & (y.high <= x.low), apart = (x.high < y.low) | (y.high < x.low);
  if (relation == "eq")
    return Rule{{same, ~apart}};
  return relation == "ne" ? std::optional(Rule{{apart, ~same}}) : std::nullopt;
}

template <typename Op>
Interval increasing(const Interval &x) {
  return {emit<Op>(x.low), emit<Op>(x.high)};
}

std::optional<Rule> integerRule(Operation *op, Operands v) {
  using Result = std::optional<Rule>;
  return llvm::TypeSwitch<Operation *, Result>(op)
      .Case([&](arith::AddIOp) { return Rule{sum(v[0], v[1]), below(v[0], 62) & below(v[1], 62)}; })
      .Case([&](arith::SubIOp) {
        return Rule{difference(v[0], v[1]), below(v[0], 62) & below(v[1], 62)};
      })
      .Case([&](arith::MulIOp) { return Rule{product(op, v), below(v[0], 31) & below(v[1], 32)}; })
      .Case([&](math::AbsIOp) { return Rule{magnitude(v[0]), below(v[0], 62)}; })
      .Case([&](attn::FloorDivOp) {
        return Rule{corners(v[0], v[1], emit<attn::FloorDivOp>),
                    excludesZero(v[1]) & below(v[0], 62)};
      })
      .Case([&](attn::ModOp) { return Rule{remainder(v[0], v[1])}; })
      .Case([&](attn::ShlOp) {
        return Rule{corners(v[0], v[1], emit<attn::ShlOp>),
                    below(v[0], 31) & (v[1].low >= 0) & (v[1].high < 32)};
      })
      .Case(
          [&](attn::ShrOp) { return Rule{corners(v[0], v[1], emit<attn::ShrOp>), v[1].low >= 0}; })
      .Case([&](attn::ToIntOp) { return Rule{increasing<attn::ToIntOp>(v[0]), ~isNan(v[0].low)}; })
      .Default(std::nullopt);
}

/// Rounding keeps order, so the ends need no widening.
std::optional<Rule> floatRule(Operation *op, Operands v) {
  using Result = std::optional<Rule>;
  auto bothFinite = [&] { return finite(v[0]) & finite(v[1]); };
  Type type = op->getResult(0).getType();
  // In f64 these are not correctly rounded, so they may step back by a unit in the last place.
  if (type.isF64() && isa<math::ExpOp, math::Exp2Op, math::LogOp, math::Log2Op, math::AtanOp>(op))
    return std::nullopt;
  return llvm::TypeSwitch<Operation *, Result>(op)
      .Case([&](arith::AddFOp) { return Rule{sum(v[0], v[1]), bothFinite()}; })
      .Case([&](arith::SubFOp) { return Rule{difference(v[0], v[1]), bothFinite()}; })
      .Case([&](arith::MulFOp) { return Rule{product(op, v), bothFinite()}; })
      .Case([&](arith::DivFOp) {
        return Rule{corners(v[0], v[1], operator/), bothFinite() & excludesZero(v[1])};
      })
      .Case([&](arith::NegFOp) { return Rule{{-v[0].high, -v[0].low}}; })
      .Case([&](math::AbsFOp) { return Rule{magnitude(v[0])}; })
      .Case<arith::SIToFPOp, arith::UIToFPOp>([&](auto) -> Result {
        if (isa<arith::UIToFPOp>(op) != isBool(v[0].low))
          return std::nullopt;
        return Rule{{v[0].low.to(type), v[0].high.to(type)}};
      })
      .Case<arith::ExtFOp, arith::TruncFOp>(
          [&](auto) { return Rule{{v[0].low.to(type), v[0].high.to(type)}}; })
      .Case<math::FloorOp, math::RoundEvenOp, attn::StopGradientOp, math::ExpOp, math::Exp2Op,
            math::AtanOp>([&](auto function) { return Rule{increasing<decltype(function)>(v[0])}; })
      .Case<math::SqrtOp, math::LogOp, math::Log2Op>(
          [&](auto function) { return Rule{increasing<decltype(function)>(v[0]), v[0].low >= 0}; })
      .Default(std::nullopt);
}

std::optional<Rule> ruleFor(Operation *op, Operands v) {
  Type type = op->getResult(0).getType();
  bool onBools = isBool(v[0].low);
  if (isa<arith::SelectOp>(op)) {
    Interval either{lower(v[1].low, v[2].low), higher(v[1].high, v[2].high)};
    return Rule{choose(v[0].low, v[1], choose(v[0].high, either, v[2]))};
  }
  if (isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op))
    return Rule{onBools ? logical(op, v[0], v[1]) : bitwise(op, v[0], v[1])};
  if (auto bits = dyn_cast<attn::BitsOp>(op)) {
    Expr period = v[0].low.like(int64_t{1} << bits.getCount());
    return Rule{
        remainder({v[0].low >> bits.getFirst(), v[0].high >> bits.getFirst()}, {period, period})};
  }
  if (onBools ? isa<arith::ExtUIOp>(op) : isa<arith::ExtSIOp>(op))
    return Rule{{v[0].low.i64(), v[0].high.i64()}};
  if (!onBools && isa<arith::MinSIOp, arith::MinimumFOp>(op))
    return Rule{{lower(v[0].low, v[1].low), lower(v[0].high, v[1].high)}};
  if (!onBools && isa<arith::MaxSIOp, arith::MaximumFOp>(op))
    return Rule{{higher(v[0].low, v[1].low), higher(v[0].high, v[1].high)}};
  if (auto test = dyn_cast<arith::CmpIOp>(op); test && !onBools) {
    StringRef relation = stringifyEnum(test.getPredicate());
    relation.consume_front("s");
    return comparison(relation, v[0], v[1]);
  }
  if (auto test = dyn_cast<arith::CmpFOp>(op))
    return comparison(stringifyEnum(test.getPredicate()).drop_front(), v[0], v[1]);
  if (type.isInteger(64))
    return integerRule(op, v);
  return isa<FloatType>(type) ? floatRule(op, v) : std::nullopt;
}

} // namespace

/// Equal float ends of 0 may stand for both zeros, which some functions tell apart.
Expr Interval::isPoint() const {
  if (isFixed())
    return Expr(true).materialized(low.builder(), low.builder().getI1Type());
  return low.isFloat() ? equal(low, high) & unequal(low, 0) : equal(low, high);
}

IntervalEmitter::IntervalEmitter(ImplicitLocOpBuilder &b, Block &function)
    : b(b), function(function) {
  auto box = [&](unsigned index) { return Expr(b, b.getBlock()->getArgument(index)).i64(); };
  for (unsigned index : {attn::kBatch, attn::kHead}) {
    Expr value = box(index);
    assume(function.getArgument(index), {value, value});
  }
  assume(function.getArgument(attn::kQuery), {box(attn::kQuery), box(attn::kLastQuery)});
  assume(function.getArgument(attn::kKey), {box(attn::kKey), box(attn::kLastKey)});
}

Interval IntervalEmitter::of(Value value) {
  boundIn(function, value);
  if (isInBricks.isNull())
    return intervals.at(value);
  return choose(isInBricks, intervals.at(value), everything(value.getType()));
}

void IntervalEmitter::boundIn(Block &block, ValueRange values) {
  for (Operation *op :
       attn::sliceOf(block, values, [&](Value v) { return intervals.contains(v); })) {
    b.setLoc(op->getLoc());
    if (auto loop = dyn_cast<scf::ForOp>(op))
      boundLoop(loop);
    else
      assume(op->getResult(0), bound(op));
  }
}

/// The same loop, carrying both ends of each value.
void IntervalEmitter::boundLoop(scf::ForOp loop) {
  auto endsOf = [&](ValueRange values) {
    SmallVector<Value> ends;
    for (Value value : values)
      ends.append({intervals.at(value).low, intervals.at(value).high});
    return ends;
  };
  auto assumeEnds = [&](ValueRange values, ValueRange ends) {
    for (auto [index, value] : llvm::enumerate(values))
      intervals.try_emplace(value, Interval{{b, ends[2 * index]}, {b, ends[2 * index + 1]}});
  };
  SmallVector<Value> bounds =
      llvm::map_to_vector(loop->getOperands().take_front(loop.getNumControlOperands()),
                          [&](Value bound) -> Value { return intervals.at(bound).low.i32(); });
  auto copy = scf::ForOp::create(b, bounds[0], bounds[1], bounds[2], endsOf(loop.getInitArgs()),
                                 [](OpBuilder &, Location, Value, ValueRange) {});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToEnd(copy.getBody());
  Expr counter = Expr(b, copy.getInductionVar()).i64();
  assume(loop.getInductionVar(), {counter, counter});
  assumeEnds(loop.getRegionIterArgs(), copy.getRegionIterArgs());
  boundIn(*loop.getBody(), loop.getYieldedValues());
  scf::YieldOp::create(b, endsOf(loop.getYieldedValues()));
  assumeEnds(loop.getResults(), copy.getResults());
}

Expr IntervalEmitter::atLowEnds(Operation *op, ArrayRef<Interval> operands) {
  IRMapping mapping;
  for (auto [operand, interval] : llvm::zip(op->getOperands(), operands))
    mapping.map(operand, Value(interval.low.to(operand.getType())));
  return widened(Expr(b, b.clone(*op, mapping)->getResult(0)));
}

Interval IntervalEmitter::everything(Type type) {
  if (isa<FloatType>(type))
    return {Expr(std::nan("")).materialized(b, type), Expr(std::nan("")).materialized(b, type)};
  if (type.isInteger(1))
    return {Expr(false).materialized(b, type), Expr(true).materialized(b, type)};
  unsigned bits = type.getIntOrFloatBitWidth();
  return {Expr(llvm::minIntN(bits)).materialized(b, b.getI64Type()),
          Expr(llvm::maxIntN(bits)).materialized(b, b.getI64Type())};
}

Interval IntervalEmitter::bound(Operation *op) {
  SmallVector<Interval> operands =
      llvm::map_to_vector(op->getOperands(), [&](Value v) { return intervals.at(v); });
  if (llvm::all_of(operands, [](const Interval &x) { return x.isFixed(); })) {
    Expr value = atLowEnds(op, operands);
    return {value, value};
  }
  // A row's top bits number its brick. Taking that to be one makes most of an order's ops fixed.
  if (auto bits = dyn_cast<attn::BitsOp>(op);
      bits && bits.getFirst() + bits.getCount() == llvm::Log2_64(attn::kPositionLimit)) {
    Expr brick = atLowEnds(op, operands), isOne = equal(brick, operands[0].high >> bits.getFirst());
    isInBricks = isInBricks.isNull() ? isOne : isInBricks & isOne;
    return {brick, brick};
  }
  std::optional<Rule> rule = ruleFor(op, operands);
  if (rule && rule->applies.isNull())
    return rule->result;

  // Any op, a load too, has one value if each of its operands has one.
  Expr allPoints = operands[0].isPoint();
  for (const Interval &operand : llvm::drop_begin(operands))
    allPoints = allPoints & operand.isPoint();
  Expr value = atLowEnds(op, operands);
  Interval fallback = choose(allPoints, {value, value}, everything(op->getResult(0).getType()));
  return rule ? choose(rule->applies, rule->result, fallback) : fallback;
}

} // namespace attnc
