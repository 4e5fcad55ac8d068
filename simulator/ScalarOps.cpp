#include "simulator/ScalarOps.h"

#include "dialect/attn/Arithmetic.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"

namespace attnc::sim {
namespace {

/// `element` takes up to three cells.
template <typename Element>
ArrayFunction onCells(Element element) {
  return [element](Array &result, Operands operands) {
    result.reshapeToHold(operands);
    const Array &x = *operands.front(), &y = *operands[operands.size() / 2], &z = *operands.back();
    int64_t columns = result.columns;
    auto stepOf = [](const Array &operand) { return operand.columns == 1 ? 0 : 1; };
    int64_t xStep = stepOf(x), yStep = stepOf(y), zStep = stepOf(z);
    for (int64_t row = 0; row < result.rows; ++row) {
      auto rowOf = [&](const Array &a) { return &a.cells[a.rows == 1 ? 0 : row * a.columns]; };
      const Cell *xs = rowOf(x), *ys = rowOf(y), *zs = rowOf(z);
      Cell *out = &result.cells[row * columns];
      for (int64_t i = 0; i < columns; ++i)
        out[i] = element(xs[i * xStep], ys[i * yStep], zs[i * zStep]);
    }
  };
}

/// Builds the function of one op, given its element-wise rule.
class Rules {
public:
  Rules(Operation *op, bool keepsDoubles)
      : type(op->getResult(0).getType()), dtype(keepsDoubles ? ATTNC_F64 : floatDtype(type)),
        bits(type.getIntOrFloatBitWidth()),
        operandBits(op->getNumOperands() ? op->getOperand(0).getType().getIntOrFloatBitWidth()
                                         : 0) {}

  Type type;
  int32_t dtype;
  unsigned bits, operandBits;

  /// The operands as signed numbers.
  template <typename Rule>
  ArrayFunction ints(Rule rule) const {
    return onCells([rule, bits = bits](Cell x, Cell y, Cell) {
      return llvm::SignExtend64(static_cast<uint64_t>(rule(x, y)), bits);
    });
  }
  /// The operands as unsigned numbers, with which arithmetic wraps.
  template <typename Rule>
  ArrayFunction words(Rule rule) const {
    return ints([rule, mask = llvm::maxUIntN(operandBits)](Cell x, Cell y) {
      return rule(static_cast<uint64_t>(x) & mask, static_cast<uint64_t>(y) & mask);
    });
  }
  /// `rule` gives a double from cells.
  template <typename Rule>
  ArrayFunction rounded(Rule rule) const {
    if (dtype == ATTNC_F32)
      return onCells([rule](Cell x, Cell y, Cell z) {
        return cellOf(static_cast<double>(static_cast<float>(rule(x, y, z))));
      });
    return onCells([rule, dtype = dtype](Cell x, Cell y, Cell z) {
      return cellOf(roundTo(dtype, rule(x, y, z)));
    });
  }
  template <typename Rule>
  ArrayFunction reals(Rule rule) const {
    return rounded([rule](Cell x, Cell y, Cell) { return rule(real(x), real(y)); });
  }
  ArrayFunction function(double (*rule)(double)) const {
    return reals([rule](double x, double) { return rule(x); });
  }
};

/// What LLVM leaves undefined must never matter, so it gives something that would be noticed.
constexpr Cell kUndefined = 0x5A5A5A5A5A5A5A5A;

int64_t checkedDivisor(int64_t divisor) {
  if (divisor == 0)
    fail(ATTNC_DEVICE_ERROR, "divides by zero");
  return divisor;
}

ArrayFunction integerOp(Operation *op, const Rules &r) {
  using U = uint64_t;
  U bits = r.bits;
  return llvm::TypeSwitch<Operation *, ArrayFunction>(op)
      .Case([&](arith::AddIOp) { return r.words(std::plus()); })
      .Case([&](arith::SubIOp) { return r.words(std::minus()); })
      .Case([&](arith::MulIOp) { return r.words(std::multiplies()); })
      .Case([&](arith::AndIOp) { return r.ints(std::bit_and()); })
      .Case([&](arith::OrIOp) { return r.ints(std::bit_or()); })
      .Case([&](arith::XOrIOp) { return r.ints(std::bit_xor()); })
      .Case([&](arith::DivUIOp) {
        return r.words([](U x, U y) { return x / checkedDivisor(static_cast<Cell>(y)); });
      })
      .Case([&](arith::RemUIOp) {
        return r.words([](U x, U y) { return x % checkedDivisor(static_cast<Cell>(y)); });
      })
      .Case([&](arith::DivSIOp) {
        return r.ints([](Cell x, Cell y) { return x / checkedDivisor(y); });
      })
      .Case([&](arith::RemSIOp) {
        return r.ints([](Cell x, Cell y) { return x % checkedDivisor(y); });
      })
      .Case([&](arith::MinSIOp) { return r.ints([](Cell x, Cell y) { return std::min(x, y); }); })
      .Case([&](arith::MaxSIOp) { return r.ints([](Cell x, Cell y) { return std::max(x, y); }); })
      .Case([&](arith::MinUIOp) { return r.words([](U x, U y) { return std::min(x, y); }); })
      .Case([&](arith::ShLIOp) {
        return r.words([=](U x, U y) { return y < bits ? x << y : kUndefined; });
      })
      .Case([&](arith::ShRUIOp) {
        return r.words([=](U x, U y) { return y < bits ? x >> y : kUndefined; });
      })
      .Case([&](arith::ShRSIOp) {
        return r.ints(
            [=](Cell x, Cell y) { return y >= 0 && std::cmp_less(y, bits) ? x >> y : kUndefined; });
      })
      .Case<arith::ExtSIOp, arith::TruncIOp>(
          [&](auto) { return r.ints([](Cell x, Cell) { return x; }); })
      .Case([&](arith::ExtUIOp) { return r.words([](U x, U) { return x; }); })
      .Case([&](math::AbsIOp) {
        return r.ints([](Cell x, Cell) { return x < 0 ? 0 - static_cast<U>(x) : x; });
      })
      .Case([&](math::CtPopOp) { return r.words([](U x, U) { return std::popcount(x); }); })
      .Case([&](math::CountLeadingZerosOp) {
        return r.words([=](U x, U) { return bits - std::bit_width(x); });
      })
      .Case([&](math::CountTrailingZerosOp) {
        return r.words([=](U x, U) { return std::min<U>(std::countr_zero(x), bits); });
      })
      .Case([&](attn::FloorDivOp) {
        return r.ints([](Cell x, Cell y) { return attn::floorDiv(x, y); });
      })
      .Case(
          [&](attn::ModOp) { return r.ints([](Cell x, Cell y) { return attn::floorMod(x, y); }); })
      .Case([&](attn::ShlOp) { return r.ints(attn::shiftLeft); })
      .Case([&](attn::ShrOp) { return r.ints(attn::shiftRight); })
      .Case(
          [&](attn::ToIntOp) { return r.ints([](Cell x, Cell) { return attn::toInt(real(x)); }); })
      .Case([&](arith::FPToSIOp) {
        return r.ints([limit = std::ldexp(1, static_cast<int>(bits) - 1)](Cell x, Cell) {
          return real(x) >= -limit && real(x) < limit ? static_cast<Cell>(real(x)) : kUndefined;
        });
      })
      .Default(nullptr);
}

ArrayFunction floatOp(Operation *op, const Rules &r) {
  auto extreme = [](bool largest, bool keepsNan) {
    return [=](double x, double y) {
      if (std::isnan(x) || std::isnan(y))
        return std::isnan(x) == keepsNan ? x : y;
      return (x == y ? std::signbit(x) : x < y) == largest ? y : x;
    };
  };
  bool single = r.dtype == ATTNC_F32;
  return llvm::TypeSwitch<Operation *, ArrayFunction>(op)
      .Case([&](arith::AddFOp) { return r.reals(std::plus()); })
      .Case([&](arith::SubFOp) { return r.reals(std::minus()); })
      .Case([&](arith::MulFOp) { return r.reals(std::multiplies()); })
      .Case([&](arith::DivFOp) { return r.reals(std::divides()); })
      .Case([&](arith::NegFOp) { return r.reals([](double x, double) { return -x; }); })
      .Case([&](arith::MinNumFOp) { return r.reals(extreme(false, false)); })
      .Case([&](arith::MaxNumFOp) { return r.reals(extreme(true, false)); })
      .Case([&](arith::MinimumFOp) { return r.reals(extreme(false, true)); })
      .Case([&](arith::MaximumFOp) { return r.reals(extreme(true, true)); })
      .Case<arith::ExtFOp, arith::TruncFOp, attn::AtStepOp, attn::StopGradientOp>(
          [&](auto) { return r.reals([](double x, double) { return x; }); })
      .Case([&](arith::SIToFPOp) {
        return r.rounded([=](Cell x, Cell, Cell) {
          return single ? static_cast<float>(x) : static_cast<double>(x);
        });
      })
      .Case([&](arith::UIToFPOp) {
        return r.rounded([mask = llvm::maxUIntN(r.operandBits)](Cell x, Cell, Cell) {
          return static_cast<double>(static_cast<uint64_t>(x) & mask);
        });
      })
      .Case([&](math::FmaOp) {
        // The product of two floats is exact in a double.
        return r.rounded([=](Cell x, Cell y, Cell z) {
          return single ? real(x) * real(y) + real(z) : std::fma(real(x), real(y), real(z));
        });
      })
      .Case([&](math::CopySignOp) {
        return r.reals([](double x, double y) { return std::copysign(x, y); });
      })
      .Case(
          [&](math::PowFOp) { return r.reals([](double x, double y) { return std::pow(x, y); }); })
      .Case([&](math::AbsFOp) { return r.function(::fabs); })
      .Case([&](math::FloorOp) { return r.function(::floor); })
      .Case([&](math::RoundEvenOp) { return r.function(::nearbyint); })
      .Case([&](math::SqrtOp) { return r.function(::sqrt); })
      .Case([&](math::ExpOp) { return r.function(::exp); })
      .Case([&](math::Exp2Op) { return r.function(::exp2); })
      .Case([&](math::LogOp) { return r.function(::log); })
      .Case([&](math::Log2Op) { return r.function(::log2); })
      .Case([&](math::TanhOp) { return r.function(::tanh); })
      .Case([&](math::ErfOp) { return r.function(::erf); })
      .Case([&](math::ErfcOp) { return r.function(::erfc); })
      .Case([&](math::ExpM1Op) { return r.function(::expm1); })
      .Case([&](math::Log1pOp) { return r.function(::log1p); })
      .Case([&](math::SinOp) { return r.function(::sin); })
      .Case([&](math::CosOp) { return r.function(::cos); })
      .Case([&](math::AsinOp) { return r.function(::asin); })
      .Case([&](math::AcosOp) { return r.function(::acos); })
      .Case([&](math::AtanOp) { return r.function(::atan); })
      .Case([&](math::Atan2Op) {
        return r.reals([](double y, double x) { return std::atan2(y, x); });
      })
      .Case([&](attn::SigmoidOp) { return r.function(attn::sigmoid); })
      .Case([&](attn::FloorDivOp) {
        return r.reals([](double x, double y) { return attn::floorDiv(x, y); });
      })
      .Case([&](attn::ModOp) {
        return r.reals([](double x, double y) { return attn::floorMod(x, y); });
      })
      .Default(nullptr);
}

/// A predicate is the set of orderings for which it holds.
enum Ordering : uint8_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <typename Number>
ArrayFunction comparison(StringRef relation, unsigned unordered) {
  unsigned holds = unordered | llvm::StringSwitch<unsigned>(relation)
                                   .Case("lt", kLess)
                                   .Case("le", kLess | kEqual)
                                   .Case("eq", kEqual)
                                   .Case("ge", kGreater | kEqual)
                                   .Case("gt", kGreater)
                                   .Case("ne", kLess | kGreater)
                                   .Case("rd", kLess | kEqual | kGreater)
                                   .Default(0);
  return onCells([holds](Cell a, Cell b, Cell) {
    auto x = std::bit_cast<Number>(a), y = std::bit_cast<Number>(b);
    return cellOf((holds & (x < y ? kLess : x == y ? kEqual : x > y ? kGreater : kUnordered)) != 0);
  });
}

ArrayFunction constant(Attribute attribute) {
  auto integer = dyn_cast<IntegerAttr>(attribute);
  Cell value = integer ? integer.getValue().getSExtValue()
                       : cellOf(cast<FloatAttr>(attribute).getValueAsDouble());
  return [value](Array &result, Operands) { result.set(value); };
}

} // namespace

int32_t floatDtype(Type type) {
  return type.isF32()                  ? ATTNC_F32
         : type.isBF16()               ? ATTNC_BF16
         : type.isF16()                ? ATTNC_F16
         : isa<Float8E4M3FNType>(type) ? ATTNC_E4M3
         : isa<Float8E5M2Type>(type)   ? ATTNC_E5M2
                                       : ATTNC_F64;
}

int64_t bytesOf(Type type) { return llvm::divideCeil(type.getIntOrFloatBitWidth(), 8); }

Cell loadCell(Type type, const void *address) {
  if (isa<FloatType>(type))
    return cellOf(loadFloat(floatDtype(type), address));
  uint64_t bits = 0;
  std::memcpy(&bits, address, bytesOf(type));
  return type.isInteger(1) ? cellOf(bits != 0)
                           : llvm::SignExtend64(bits, type.getIntOrFloatBitWidth());
}

void storeCell(Type type, void *address, Cell value) {
  if (isa<FloatType>(type))
    storeFloat(floatDtype(type), address, real(value));
  else
    std::memcpy(address, &value, bytesOf(type));
}

ArrayFunction scalarOp(Operation *op, bool keepsDoubles) {
  ArrayFunction function =
      llvm::TypeSwitch<Operation *, ArrayFunction>(op)
          .Case([](arith::ConstantOp op) { return constant(op.getValue()); })
          .Case([](arith::SelectOp) {
            return onCells([](Cell c, Cell x, Cell y) { return c ? x : y; });
          })
          .Case([](arith::BitcastOp op) {
            return onCells([from = op.getIn().getType(), to = op.getType()](Cell x, Cell, Cell) {
              uint64_t bits = 0;
              storeCell(from, &bits, x);
              return loadCell(to, &bits);
            });
          })
          .Case([](arith::CmpIOp op) {
            // Sign extension keeps the order of unsigned numbers too.
            StringRef name = stringifyEnum(op.getPredicate());
            return name.starts_with("u") ? comparison<uint64_t>(name.take_back(2), 0)
                                         : comparison<int64_t>(name.take_back(2), 0);
          })
          .Case([](arith::CmpFOp op) {
            StringRef name = stringifyEnum(op.getPredicate());
            return comparison<double>(name.take_back(2), name.starts_with("u") ? kUnordered : 0);
          })
          .Default([&](Operation *) -> ArrayFunction {
            if (op->getNumResults() != 1 || !op->getResult(0).getType().isIntOrFloat())
              return nullptr;
            Rules rules(op, keepsDoubles);
            return rules.type.isInteger() ? integerOp(op, rules) : floatOp(op, rules);
          });
  if (!function)
    fail(ATTNC_INTERNAL_ERROR, "the simulator cannot run ", op->getName().getStringRef().str());
  return function;
}

} // namespace attnc::sim
