#include "runtime/Proofs.h"

#include "runtime/Error.h"

namespace attnc {
namespace {

using Wide = __int128;

struct Interval {
  int64_t low = INT64_MIN, high = INT64_MAX;

  static Interval of(int64_t value) { return {value, value}; }
  /// Integers wrap, so one that can overflow can be anything.
  static Interval around(std::initializer_list<Wide> values) {
    auto [least, most] = std::minmax(values);
    if (least < INT64_MIN || most > INT64_MAX)
      return {};
    return {static_cast<int64_t>(least), static_cast<int64_t>(most)};
  }
  bool isPoint() const { return low == high; }
  bool contains(const Interval &other) const { return low <= other.low && other.high <= high; }
  Interval operator+(const Interval &other) const {
    return around({Wide{low} + other.low, Wide{high} + other.high});
  }
  Interval operator-(const Interval &other) const {
    return around({Wide{low} - other.high, Wide{high} - other.low});
  }
};

/// For a positive `y`.
int64_t floorDivide(int64_t x, int64_t y) { return x / y - (x % y < 0 ? 1 : 0); }

Interval quotientOf(const Interval &x, const Interval &y) {
  if (y.low <= 0)
    return {};
  return Interval::around({floorDivide(x.low, y.low), floorDivide(x.low, y.high),
                           floorDivide(x.high, y.low), floorDivide(x.high, y.high)});
}

Interval remainderOf(const Interval &x, const Interval &y) {
  if (y.low <= 0)
    return {};
  Interval quotient = quotientOf(x, y);
  if (!y.isPoint() || !quotient.isPoint())
    return {0, y.high - 1};
  Wide taken = Wide{quotient.low} * y.low;
  return Interval::around({x.low - taken, x.high - taken});
}

Interval apply(Term::Kind kind, const Interval &x, const Interval &y, const Interval &z) {
  using enum Term::Kind;
  switch (kind) {
  case Add:
    return x + y;
  case Subtract:
    return x - y;
  case Multiply:
    return Interval::around(
        {Wide{x.low} * y.low, Wide{x.low} * y.high, Wide{x.high} * y.low, Wide{x.high} * y.high});
  case FloorDivide:
    return quotientOf(x, y);
  case Modulo:
    return remainderOf(x, y);
  case Min:
    return {std::min(x.low, y.low), std::min(x.high, y.high)};
  case Max:
    return {std::max(x.low, y.low), std::max(x.high, y.high)};
  case Abs:
    return Interval::around(
        {std::max({Wide{x.low}, -Wide{x.high}, Wide{0}}), std::max(-Wide{x.low}, Wide{x.high})});
  case Less:
    return {x.high < y.low ? 1 : 0, x.low < y.high ? 1 : 0};
  case Equal:
    return {x.isPoint() && y.isPoint() && x.low == y.low ? 1 : 0,
            x.low <= y.high && y.low <= x.high ? 1 : 0};
  case Select:
    if (x.isPoint())
      return x.low ? y : z;
    return {std::min(y.low, z.low), std::max(y.high, z.high)};
  default:
    return {};
  }
}

/// Holds every value that the variables take for some of a call's pairs.
class Box {
public:
  /// Of all its pairs.
  explicit Box(const Call &call) {
    bool isPacked = call[Role::QStarts].given;
    auto position = [&](Role role) {
      isExact &= call[role].address == 0;
      return call[role].address ? Interval{0, kLengthLimit - 1} : Interval::of(call[role].number);
    };
    auto describe = [&](Quantity longest, bool varies, Role offset, Role whole) {
      isExact &= !varies;
      Interval length{varies ? 0 : call[longest], call[longest]}, first = position(offset);
      return std::array{length, first, call[whole].given ? position(whole) : first + length};
    };
    auto [queries, qOffset, qWhole] =
        describe(Quantity::QLen, isPacked, Role::QOffset, Role::QWhole);
    auto [keys, kvOffset, kvWhole] = describe(Quantity::KvLen, isPacked || call[Role::KvLens].given,
                                              Role::KvOffset, Role::KvWhole);
    int64_t lastQuery = qOffset.high + queries.high - 1;
    if (call[Quantity::AlignEnd]) {
      qWhole = kvWhole;
      qOffset = kvWhole - queries;
      lastQuery = kvWhole.high - 1;
    }
    auto start = [&](Role starts, Role matrix) {
      return Interval{0, call[starts].given ? call[matrix].sizes[2] : 0};
    };
    values = {{{0, call[Quantity::Batch] - 1},
               {0, call[Quantity::Heads] - 1},
               {qOffset.low, std::max(lastQuery, qOffset.low)},
               {kvOffset.low, kvOffset.high + std::max<int64_t>(keys.high - 1, 0)},
               Interval::of(call[Quantity::Batch]),
               Interval::of(call[Quantity::Heads]),
               Interval::of(call[Quantity::KvHeads]),
               qWhole,
               kvWhole,
               start(Role::QStarts, Role::Q),
               start(Role::KvStarts, Role::K),
               qOffset,
               kvOffset}};
    isExact &= std::min({call[Quantity::Batch], call[Quantity::Heads], queries.low, keys.low}) > 0;
  }

  /// Whether every pair in it is one of the call's.
  bool isExact = true;

  Interval &operator[](Variable which) { return values[static_cast<size_t>(which)]; }
  const Interval &operator[](Variable which) const { return values[static_cast<size_t>(which)]; }
  /// With a variable at one of its ends.
  Box at(Variable which, bool isLast) const {
    Box box = *this;
    box[which] = Interval::of(isLast ? box[which].high : box[which].low);
    return box;
  }

private:
  std::array<Interval, static_cast<size_t>(Variable::Count)> values;
};

class Prover {
public:
  Prover(Call &call, const Variant &variant)
      : call(call), program(variant.program), causes(variant.causes), whole(call),
        values(program.terms.size()) {
    evaluate(whole);
    showsDiagonal = values[program.isDiagonalVisible].low == 1;
  }

  /// It must come first, as it takes the values for the whole box.
  void checkIndices() {
    bool isProven = values[program.cause].high == 0;
    int64_t sources = isProven ? 0 : sourcesOfCause();
    bool bySequence = !whole.isExact || (sources & Term::kOnSequence);
    call[Quantity::CheckedSequences] = isProven ? 0 : bySequence ? call[Quantity::Batch] : 1;
    call[Quantity::CheckedHeads] = sources & Term::kOnHead ? call[Quantity::Heads] : 1;
    if (isProven || !whole.isExact)
      return;
    // An index is most likely to be at its extremes in the corners.
    Box last = whole.at(Variable::Sequence, true).at(Variable::Head, true);
    for (bool isLastQuery : {true, false})
      for (bool isLastKey : {true, false})
        checkPair(last.at(Variable::Query, isLastQuery).at(Variable::Key, isLastKey));
  }

  /// Whether each key or query is sure to meet its own position, the last query or the first key.
  bool showsAll(Variable axis) {
    Variable other = axis == Variable::Key ? Variable::Query : Variable::Key;
    if (!whole.isExact)
      return false;
    if (showsDiagonal && whole[other].contains(whole[axis]))
      return true;
    evaluate(whole.at(other, other == Variable::Query));
    return values[program.isVisible].low == 1;
  }

private:
  Call &call;
  const ProgramTerms &program;
  const std::vector<std::string> &causes;
  Box whole;
  std::vector<Interval> values;
  bool showsDiagonal;

  Interval valueOf(const Term &term, const Box &box) const {
    switch (term.kind) {
    case Term::Kind::Range:
      return {term.a, term.b};
    case Term::Kind::Variable:
      return box[static_cast<Variable>(term.a)];
    case Term::Kind::Scalar:
      if (const Operand &scalar = call.parameters[term.a]; scalar.given && scalar.address == 0)
        return Interval::of(scalar.number);
      return {};
    case Term::Kind::Size:
      if (const Operand &tensor = call.parameters[term.a]; tensor.given)
        return Interval::of(tensor.sizes[term.b]);
      return {};
    default:
      return apply(term.kind, values[term.a], values[term.b], values[term.c]);
    }
  }

  void evaluate(const Box &box) {
    for (size_t id = 0; id < values.size(); ++id)
      values[id] = valueOf(program.terms[id], box);
  }

  /// A term that has one value in the whole box passes on none of its operands' sources.
  int64_t sourcesOfCause() const {
    std::vector<int64_t> sources(values.size());
    for (size_t id = 0; id < values.size(); ++id) {
      auto [kind, a, b, c] = program.terms[id];
      if (values[id].isPoint())
        continue;
      if (kind == Term::Kind::Range)
        sources[id] = c;
      else if (kind == Term::Kind::Variable)
        sources[id] = Term::sourcesOf(static_cast<Variable>(a));
      else if (kind >= Term::Kind::Add)
        sources[id] = sources[a] | sources[b] | sources[c];
    }
    return sources[program.cause];
  }

  void checkPair(const Box &pair) {
    evaluate(pair);
    for (const IndexCheck &check : program.checks) {
      Interval index = values[check.index];
      if (values[program.cause].low != check.cause || values[check.isOutside].low == 0)
        continue;
      fail(ATTNC_INVALID_ARGUMENT, causes[check.cause - 1], ", whose size is ",
           values[check.size].low, index.isPoint() ? concat(": it is ", index.low) : ",",
           " for b=", pair[Variable::Sequence].low, ", h=", pair[Variable::Head].low,
           ", q=", pair[Variable::Query].low, ", kv=", pair[Variable::Key].low);
    }
  }
};

} // namespace

void prove(Call &call, const Variant &variant) {
  if (variant.program.terms.empty())
    return;
  Prover prover(call, variant);
  prover.checkIndices();
  // In the forward pass a query reaches only its own results.
  bool showsAll = prover.showsAll(Variable::Key) &&
                  (variant.direction != Direction::Backward || prover.showsAll(Variable::Query));
  call[Quantity::MayHideRows] = showsAll ? 0 : 1;
}

} // namespace attnc
