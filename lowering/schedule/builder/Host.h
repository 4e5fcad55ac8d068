// Arithmetic that the runtime does on the host, for each call.
#ifndef ATTNC_LOWERING_SCHEDULE_BUILDER_HOST_H
#define ATTNC_LOWERING_SCHEDULE_BUILDER_HOST_H

#include "runtime/Formula.h"

#include <map>
#include <vector>

namespace attnc {

class Formulas;
struct TokenOrder;

/// A formula, or a literal that becomes one when combined with another.
class Host {
public:
  Host(int64_t literal = 0) : literal(literal) {}
  Host(Formulas &owner, FormulaId id) : owner(&owner), id(id) {}

  FormulaId in(Formulas &formulas) const;
  static Host combined(Formula::Kind kind, const Host &x, const Host &y);

private:
  Formulas *owner = nullptr;
  FormulaId id = 0;
  int64_t literal = 0;
};

/// What the host knows of a tensor or a value of the call.
struct HostOperand {
  Formulas &formulas;
  Formula::Kind kind;
  int64_t index;

  Host given() const { return field(Field::Given); }
  Host number() const { return field(Field::Number); }
  Host address() const { return field(Field::Address); }
  Host size(int64_t dimension) const { return field(Field::Size, dimension); }
  Host stride(int64_t dimension) const { return field(Field::Stride, dimension); }
  Host dtype() const { return field(Field::Dtype); }
  Host field(Field which, int64_t dimension = 0) const;
};

/// A variant's formulas, each stored once.
class Formulas {
public:
  /// The variant's, or null for the caller's own. With one, QLen and KvLen count its rows.
  const TokenOrder *order = nullptr;
  /// Whether each sequence has its own grids, which only the device knows.
  bool hasRaggedOrder = false;

  FormulaId add(const Formula &formula) {
    auto [entry, isNew] = ids.emplace(formula, static_cast<FormulaId>(list.size()));
    if (isNew)
      list.push_back(formula);
    return entry->second;
  }
  /// From now on, a field of one of the call's tensors reads as this.
  void replace(Role role, Field field, int64_t dimension, const Host &value) {
    FormulaId id = value.in(*this);
    ids[{Formula::Kind::Role, static_cast<int64_t>(role),
         static_cast<int64_t>(field) + dimension}] = id;
  }
  const std::vector<Formula> &all() const { return list; }

  Host operator[](Quantity which) {
    return {*this, add({Formula::Kind::Quantity, static_cast<int64_t>(which)})};
  }
  HostOperand operator[](Role which) {
    return {*this, Formula::Kind::Role, static_cast<int64_t>(which)};
  }
  HostOperand parameter(int64_t index) { return {*this, Formula::Kind::Parameter, index}; }
  HostOperand gradient(int64_t index) { return {*this, Formula::Kind::Gradient, index}; }

private:
  std::vector<Formula> list;
  std::map<Formula, FormulaId> ids;
};

inline FormulaId Host::in(Formulas &formulas) const {
  return owner ? id : formulas.add({Formula::Kind::Constant, literal});
}

inline Host Host::combined(Formula::Kind kind, const Host &x, const Host &y) {
  Formulas *formulas = x.owner ? x.owner : y.owner;
  if (!formulas)
    return combine(kind, x.literal, y.literal);
  // Each formula costs every launch some time.
  using enum Formula::Kind;
  auto is = [](const Host &z, int64_t literal) { return !z.owner && z.literal == literal; };
  if (kind == Multiply && (is(x, 0) || is(y, 0)))
    return 0;
  if ((kind == Add && is(x, 0)) || (kind == Multiply && is(x, 1)))
    return y;
  if (((kind == Add || kind == Subtract) && is(y, 0)) ||
      ((kind == Multiply || kind == Divide) && is(y, 1)))
    return x;
  return {*formulas, formulas->add({kind, x.in(*formulas), y.in(*formulas)})};
}

inline Host HostOperand::field(Field which, int64_t dimension) const {
  return {formulas, formulas.add({kind, index, static_cast<int64_t>(which) + dimension})};
}

// clang-format off
inline Host operator+(const Host &x, const Host &y) { return Host::combined(Formula::Kind::Add, x, y); }
inline Host operator-(const Host &x, const Host &y) { return Host::combined(Formula::Kind::Subtract, x, y); }
inline Host operator*(const Host &x, const Host &y) { return Host::combined(Formula::Kind::Multiply, x, y); }
inline Host operator/(const Host &x, const Host &y) { return Host::combined(Formula::Kind::Divide, x, y); }
inline Host operator<(const Host &x, const Host &y) { return Host::combined(Formula::Kind::Less, x, y); }
inline Host operator<<(const Host &x, const Host &y) { return Host::combined(Formula::Kind::ShiftLeft, x, y); }
inline Host min(const Host &x, const Host &y) { return Host::combined(Formula::Kind::Min, x, y); }
inline Host max(const Host &x, const Host &y) { return Host::combined(Formula::Kind::Max, x, y); }
inline Host ceilLog2(const Host &x) { return Host::combined(Formula::Kind::CeilLog2, x, x); }
// clang-format on

inline Host ceilDiv(const Host &x, const Host &y) { return (x + (y - 1)) / y; }
inline Host roundUp(const Host &x, int64_t unit) { return ceilDiv(x, unit) * unit; }
/// `condition` is 0 or 1.
inline Host select(const Host &condition, const Host &x, const Host &y) {
  return condition * x + (1 - condition) * y;
}

/// Hands out consecutive regions of a caller's memory.
struct Regions {
  Host address, bytes = 0;

  Host reserve(const Host &size, int64_t unit = 16) {
    Host first = address + bytes;
    bytes = bytes + roundUp(size, unit);
    return first;
  }
};

} // namespace attnc

#endif
