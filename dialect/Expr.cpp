#include "dialect/Expr.h"

namespace attnc {

std::optional<int64_t> Expr::asConstantInt() const {
  APInt bits;
  if (!matchPattern(value, m_ConstantInt(&bits)))
    return std::nullopt;
  return bits.getBitWidth() == 1 ? static_cast<int64_t>(bits.getZExtValue()) : bits.getSExtValue();
}

std::optional<double> Expr::asConstantFloat() const {
  FloatAttr constant;
  if (!matchPattern(value, m_Constant(&constant)))
    return std::nullopt;
  return constant.getValueAsDouble();
}

Expr Expr::materialized(ImplicitLocOpBuilder &builder, Type type) const {
  if (value)
    return *this;
  TypedAttr constant;
  if (isa<FloatType>(type))
    constant = builder.getFloatAttr(type, real);
  else
    constant = builder.getIntegerAttr(
        type, APInt(type.getIntOrFloatBitWidth(), integer, true, /*implicitTrunc=*/true));
  return {builder, arith::ConstantOp::create(builder, constant)};
}

Expr Expr::to(Type target) const {
  Type source = element();
  if (source == target)
    return *this;
  bool widens = source.getIntOrFloatBitWidth() < target.getIntOrFloatBitWidth();
  return elementwise({*this}, [&](ImplicitLocOpBuilder &b, ValueRange v) -> Value {
    if (isa<FloatType>(source) && isa<FloatType>(target))
      return widens ? b.createOrFold<arith::ExtFOp>(target, v[0])
                    : b.createOrFold<arith::TruncFOp>(target, v[0]);
    if (isa<FloatType>(source))
      return b.createOrFold<arith::FPToSIOp>(target, v[0]);
    if (source.isInteger(1))
      return isa<FloatType>(target) ? b.createOrFold<arith::UIToFPOp>(target, v[0])
                                    : b.createOrFold<arith::ExtUIOp>(target, v[0]);
    if (isa<FloatType>(target))
      return b.createOrFold<arith::SIToFPOp>(target, v[0]);
    return widens ? b.createOrFold<arith::ExtSIOp>(target, v[0])
                  : b.createOrFold<arith::TruncIOp>(target, v[0]);
  });
}

Expr Expr::bitcast(Type target) const {
  return elementwise({*this}, [&](ImplicitLocOpBuilder &b, ValueRange v) {
    return b.createOrFold<arith::BitcastOp>(target, v[0]);
  });
}

Exprs wrap(ImplicitLocOpBuilder &builder, ValueRange values) {
  Exprs exprs;
  for (Value value : values)
    exprs.emplace_back(builder, value);
  return exprs;
}

SmallVector<Value> unwrap(ArrayRef<Expr> exprs) { return {exprs.begin(), exprs.end()}; }

Expr elementwise(ArrayRef<Expr> inputs,
                 function_ref<Value(ImplicitLocOpBuilder &, ValueRange)> body) {
  const Expr &typed = *llvm::find_if(llvm::reverse(inputs), [](auto &x) { return !x.isNull(); });
  ImplicitLocOpBuilder &b = typed.builder();
  Exprs operands = llvm::map_to_vector<4>(inputs, [&](const Expr &x) { return typed.like(x); });
  return map(operands, [&](ArrayRef<Expr> v) { return Exprs{{b, body(b, unwrap(v))}}; }).front();
}

namespace {

bool areFloats(const Expr &x, const Expr &y) { return (x.isNull() ? y : x).isFloat(); }

template <typename OnInts, typename OnFloats>
Expr emitEither(const Expr &x, const Expr &y) {
  return areFloats(x, y) ? emit<OnFloats>(x, y) : emit<OnInts>(x, y);
}

Expr compare(arith::CmpIPredicate onInts, arith::CmpFPredicate onFloats, const Expr &x,
             const Expr &y) {
  return elementwise({x, y}, [&](ImplicitLocOpBuilder &b, ValueRange v) {
    return areFloats(x, y) ? b.createOrFold<arith::CmpFOp>(onFloats, v[0], v[1])
                           : b.createOrFold<arith::CmpIOp>(onInts, v[0], v[1]);
  });
}

} // namespace

using IntTest = arith::CmpIPredicate;
using FloatTest = arith::CmpFPredicate;

Expr operator+(const Expr &x, const Expr &y) {
  return emitEither<arith::AddIOp, arith::AddFOp>(x, y);
}
Expr operator-(const Expr &x, const Expr &y) {
  return emitEither<arith::SubIOp, arith::SubFOp>(x, y);
}
Expr operator-(const Expr &x) { return x.isFloat() ? emit<arith::NegFOp>(x) : 0 - x; }
Expr operator*(const Expr &x, const Expr &y) {
  return emitEither<arith::MulIOp, arith::MulFOp>(x, y);
}
Expr operator/(const Expr &x, const Expr &y) {
  return emitEither<arith::DivUIOp, arith::DivFOp>(x, y);
}
Expr operator%(const Expr &x, const Expr &y) { return emit<arith::RemUIOp>(x, y); }
Expr operator&(const Expr &x, const Expr &y) { return emit<arith::AndIOp>(x, y); }
Expr operator|(const Expr &x, const Expr &y) { return emit<arith::OrIOp>(x, y); }
Expr operator^(const Expr &x, const Expr &y) { return emit<arith::XOrIOp>(x, y); }
Expr operator~(const Expr &x) { return x ^ -1; }
Expr operator<<(const Expr &x, const Expr &y) { return emit<arith::ShLIOp>(x, y); }
Expr operator>>(const Expr &x, const Expr &y) { return emit<arith::ShRSIOp>(x, y); }

Expr operator<(const Expr &x, const Expr &y) { return compare(IntTest::slt, FloatTest::OLT, x, y); }
Expr operator<=(const Expr &x, const Expr &y) {
  return compare(IntTest::sle, FloatTest::OLE, x, y);
}
Expr equal(const Expr &x, const Expr &y) { return compare(IntTest::eq, FloatTest::OEQ, x, y); }
Expr unequal(const Expr &x, const Expr &y) { return compare(IntTest::ne, FloatTest::UNE, x, y); }
Expr within(const Expr &x, const Expr &limit) {
  return compare(IntTest::ult, FloatTest::OLT, x, limit);
}
Expr isNan(const Expr &x) { return compare(IntTest::ne, FloatTest::UNO, x, x); }

Expr select(const Expr &condition, const Expr &x, const Expr &y) {
  return elementwise({condition, x, y}, [](ImplicitLocOpBuilder &b, ValueRange v) {
    return b.createOrFold<arith::SelectOp>(v[0], v[1], v[2]);
  });
}
Expr min(const Expr &x, const Expr &y) {
  return emitEither<arith::MinSIOp, arith::MinNumFOp>(x, y);
}
Expr max(const Expr &x, const Expr &y) {
  return emitEither<arith::MaxSIOp, arith::MaxNumFOp>(x, y);
}
Expr abs(const Expr &x) { return x.isFloat() ? emit<math::AbsFOp>(x) : max(x, -x); }
Expr fma(const Expr &x, const Expr &y, const Expr &z) {
  return elementwise({x, y, z}, [](ImplicitLocOpBuilder &b, ValueRange v) -> Value {
    return math::FmaOp::create(b, v[0], v[1], v[2]);
  });
}
template <typename Op>
static Expr fusable(const Expr &x, const Expr &y) {
  return elementwise({x, y}, [](ImplicitLocOpBuilder &b, ValueRange v) -> Value {
    return Op::create(b, v[0], v[1], arith::FastMathFlags::contract);
  });
}

Expr fusableProduct(const Expr &x, const Expr &y) { return fusable<arith::MulFOp>(x, y); }
Expr fusableSum(const Expr &x, const Expr &y) { return fusable<arith::AddFOp>(x, y); }

Expr approximateReciprocal(const Expr &x) {
  return elementwise({1, x}, [](ImplicitLocOpBuilder &b, ValueRange v) -> Value {
    return arith::DivFOp::create(b, v[0], v[1], arith::FastMathFlags::arcp);
  });
}

} // namespace attnc
