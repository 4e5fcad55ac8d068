#include "lowering/Terms.h"

#include "lowering/schedule/program/Program.h"

namespace attnc {
namespace {

using enum Term::Kind;

/// Each launch evaluates them all. A longer program leaves everything to the device.
constexpr size_t kMostTerms = 1024;

/// Equal terms are equal values, so that `q <= q` and `t[q] == t[q]` fold.
class TermBuilder {
public:
  explicit TermBuilder(const Program &program) : program(program) {}

  TermId constant(int64_t value) { return add({Range, value, value}); }
  TermId unknown(int64_t low, int64_t high, int64_t sources) {
    list.push_back({Range, low, high, sources});
    sourcesOf.push_back(sources);
    return static_cast<TermId>(list.size() - 1);
  }
  TermId apply(Term::Kind kind, TermId x, TermId y) { return apply(kind, x, y, y); }
  TermId apply(Term::Kind kind, TermId x, TermId y, TermId z) {
    if (x == y && (kind == Subtract || kind == Less || kind == Equal))
      return constant(kind == Equal ? 1 : 0);
    return add({kind, x, y, z});
  }

  /// With `query` in the place of its query.
  void translate(Block &function, attnc::Variable query = Variable::Query) {
    std::array variables = {Variable::Sequence, Variable::Head, query, Variable::Key};
    for (auto [argument, which] : llvm::zip(function.getArguments(), variables))
      terms[argument] = variable(which);
    if (function.getNumArguments() > attn::kScore)
      terms[function.getArgument(attn::kScore)] = unknown(0, 0, Term::kOnSequence | Term::kOnHead);
    translateOps(function);
  }
  TermId of(Value value) const { return terms.at(value); }

  /// Keeps only what `roots` need, and renumbers those.
  std::vector<Term> take(ArrayRef<TermId *> roots) const {
    std::vector<bool> isNeeded(list.size());
    for (TermId *root : roots)
      isNeeded[*root] = true;
    for (size_t id = list.size(); id-- > 0;)
      if (isNeeded[id] && list[id].kind >= Add)
        isNeeded[list[id].a] = isNeeded[list[id].b] = isNeeded[list[id].c] = true;
    std::vector<Term> kept;
    std::vector<TermId> numbers(list.size());
    for (auto [term, number, needed] : llvm::zip(list, numbers, isNeeded)) {
      if (!needed)
        continue;
      number = static_cast<TermId>(kept.size());
      kept.push_back(term.kind < Add
                         ? term
                         : Term{term.kind, numbers[term.a], numbers[term.b], numbers[term.c]});
    }
    for (TermId *root : roots)
      *root = numbers[*root];
    return kept;
  }

private:
  using Variable = attnc::Variable;

  const Program &program;
  std::vector<Term> list;
  /// For each term, as a range's `c`.
  std::vector<int64_t> sourcesOf;
  std::map<Term, TermId> ids;
  DenseMap<Value, TermId> terms;
  /// By an op's name, attributes, type and operands.
  std::map<std::vector<intptr_t>, TermId> unknowns;

  TermId add(const Term &term, int64_t sources = 0) {
    auto [entry, isNew] = ids.emplace(term, static_cast<TermId>(list.size()));
    if (isNew) {
      list.push_back(term);
      sourcesOf.push_back(
          term.kind < Add ? sources : sourcesOf[term.a] | sourcesOf[term.b] | sourcesOf[term.c]);
    }
    return entry->second;
  }

  TermId variable(Variable which) {
    return add({Term::Kind::Variable, static_cast<int64_t>(which)}, Term::sourcesOf(which));
  }
  TermId negated(TermId x) { return apply(Subtract, constant(1), x); }

  TermId anyOf(Type type, int64_t sources) {
    unsigned bits = type.getIntOrFloatBitWidth();
    return bits == 1 ? unknown(0, 1, sources)
                     : unknown(llvm::minIntN(bits), llvm::maxIntN(bits), sources);
  }

  int64_t sourcesOfInputs(Operation *op) const {
    // The table of block lists has one for each sequence and head.
    int64_t sources = 0;
    op->walk([&](attn::LoadOp load) {
      if (declarationOf(load).getInternal())
        sources = Term::kOnSequence | Term::kOnHead;
    });
    op->walk([&](attn::BuiltinOp builtin) { sources |= Term::sourcesOf(variableOf(builtin)); });
    for (Value input : attn::inputsOf(op))
      sources |= sourcesOf[of(input)];
    return sources;
  }

  static Variable variableOf(attn::BuiltinOp builtin) {
    return static_cast<Variable>(static_cast<int>(Variable::Batch) +
                                 static_cast<int>(builtin.getWhich()));
  }

  void translateOps(Block &block) {
    for (Operation &op : block.without_terminator()) {
      if (auto loop = dyn_cast<scf::ForOp>(op)) {
        int64_t sources = sourcesOfInputs(loop);
        Term first = list[of(loop.getLowerBound())], end = list[of(loop.getUpperBound())];
        terms[loop.getInductionVar()] = first.kind == Range && end.kind == Range
                                            ? unknown(first.a, end.b - 1, 0)
                                            : anyOf(loop.getInductionVar().getType(), 0);
        for (Value value : llvm::concat<Value>(ValueRange(loop.getRegionIterArgs()),
                                               ValueRange(loop.getResults())))
          terms[value] = anyOf(value.getType(), sources);
        translateOps(*loop.getBody());
        continue;
      }
      SmallVector<TermId> v = llvm::map_to_vector(op.getOperands(), [&](Value x) { return of(x); });
      Value result = op.getResult(0);
      std::optional<TermId> known =
          result.getType().isInteger() ? translateOp(&op, v) : std::nullopt;
      terms[result] = known ? *known : opaque(&op, v);
    }
  }

  TermId opaque(Operation *op, ArrayRef<TermId> operands) {
    Type type = op->getResult(0).getType();
    std::vector<intptr_t> key = {
        std::bit_cast<intptr_t>(op->getName().getAsOpaquePointer()),
        std::bit_cast<intptr_t>(op->getAttrDictionary().getAsOpaquePointer()),
        std::bit_cast<intptr_t>(type.getAsOpaquePointer())};
    llvm::append_range(key, operands);
    auto [entry, isNew] = unknowns.try_emplace(key);
    if (isNew)
      entry->second = anyOf(type, sourcesOfInputs(op));
    return entry->second;
  }

  std::optional<TermId> compare(arith::CmpIOp op, TermId x, TermId y) {
    using enum arith::CmpIPredicate;
    arith::CmpIPredicate relation = op.getPredicate();
    if (relation == eq || relation == ne)
      return relation == eq ? apply(Equal, x, y) : negated(apply(Equal, x, y));
    if (op.getLhs().getType().isInteger(1) || !llvm::is_contained({slt, sle, sgt, sge}, relation))
      return std::nullopt;
    TermId less = relation == slt || relation == sge ? apply(Less, x, y) : apply(Less, y, x);
    return relation == slt || relation == sgt ? less : negated(less);
  }

  std::optional<TermId> translateOp(Operation *op, ArrayRef<TermId> v) {
    using Result = std::optional<TermId>;
    bool isBool = op->getResult(0).getType().isInteger(1);
    auto binary = [&](Term::Kind kind) { return isBool ? Result() : apply(kind, v[0], v[1]); };
    // The second operand, if it is a constant from 0 to below `end`.
    auto small = [&](int64_t end) -> std::optional<int64_t> {
      const Term &term = list[v[1]];
      bool holds = term.kind == Range && term.a == term.b && term.a >= 0 && term.a < end;
      return holds ? std::optional(term.a) : std::nullopt;
    };
    auto shift = [&](Term::Kind kind) {
      std::optional<int64_t> count = small(63);
      return count ? apply(kind, v[0], constant(int64_t{1} << *count)) : Result();
    };
    return llvm::TypeSwitch<Operation *, Result>(op)
        .Case([&](arith::ConstantOp op) {
          APInt bits = cast<IntegerAttr>(op.getValue()).getValue();
          return constant(isBool ? bits.getBoolValue() : bits.getSExtValue());
        })
        .Case([&](attn::BuiltinOp op) { return variable(variableOf(op)); })
        .Case(
            [&](attn::ReadOp op) { return add({Scalar, program.parameterIndex(op.getScalar())}); })
        .Case([&](attn::SizeOp op) {
          return add({Size, program.parameterIndex(op.getTensor()),
                      static_cast<int64_t>(op.getDimension())});
        })
        .Case<arith::ExtSIOp, arith::ExtUIOp>([&](auto extension) {
          bool ofBool = extension.getIn().getType().isInteger(1);
          return ofBool == isa<arith::ExtUIOp>(op) ? v[0] : Result();
        })
        .Case([&](attn::TupleItemOp) { return v[0]; })
        .Case([&](arith::AddIOp) { return binary(Add); })
        .Case([&](arith::SubIOp) { return binary(Subtract); })
        .Case([&](arith::MulIOp) { return binary(Multiply); })
        .Case([&](attn::FloorDivOp) { return binary(FloorDivide); })
        .Case([&](attn::ModOp) { return binary(Modulo); })
        .Case([&](arith::MinSIOp) { return binary(Min); })
        .Case([&](arith::MaxSIOp) { return binary(Max); })
        .Case([&](math::AbsIOp) { return apply(Abs, v[0], v[0]); })
        .Case([&](attn::ShlOp) { return shift(Multiply); })
        .Case([&](attn::ShrOp) { return shift(FloorDivide); })
        .Case([&](arith::AndIOp) -> Result {
          if (isBool)
            return apply(Min, v[0], v[1]);
          std::optional<int64_t> bits = small(INT64_MAX);
          return bits && llvm::isMask_64(*bits) ? apply(Modulo, v[0], constant(*bits + 1))
                                                : Result();
        })
        .Case([&](arith::OrIOp) { return isBool ? apply(Max, v[0], v[1]) : Result(); })
        .Case([&](arith::XOrIOp) { return isBool ? negated(apply(Equal, v[0], v[1])) : Result(); })
        .Case([&](arith::CmpIOp op) { return compare(op, v[0], v[1]); })
        .Case([&](arith::SelectOp) { return add({Select, v[0], v[1], v[2]}); })
        .Default(std::nullopt);
  }
};

/// Whether a score may be -inf at some positions of a row and not at others.
bool mayHidePairs(Block &score) {
  using attn::Dependence;
  Dependence dependence(score);
  return llvm::any_of(score.without_terminator(), [&](Operation &op) {
    return isa<attn::LoadOp, arith::SelectOp, arith::DivFOp, math::LogOp, math::Log2Op,
               math::Log1pOp, math::PowFOp, math::ExpOp, math::Exp2Op, scf::ForOp>(op) &&
           dependence.any(op.getResult(0), Dependence::OnQuery | Dependence::OnKey);
  });
}

} // namespace

ProgramTerms termsOf(const Program &program, ArrayRef<FaultSite> sites) {
  TermBuilder terms(program);
  ProgramTerms result;
  for (auto [id, query] : {std::pair(&result.isVisible, attnc::Variable::Query),
                           {&result.isDiagonalVisible, attnc::Variable::Key}}) {
    *id = terms.constant(1);
    // A weight that is not bounded by 1 may also overflow the dtype, which the slow path mends.
    if (!program.isSoftmax() || (program.score && mayHidePairs(*program.score))) {
      *id = terms.unknown(0, 1, 0);
    } else if (program.mask) {
      terms.translate(*program.mask, query);
      *id = terms.of(resultsOf(program.mask).front());
    }
  }

  result.cause = terms.constant(0);
  if (program.faults) {
    terms.translate(*program.faults);
    TermId isAnyOutside = result.cause, none = result.cause;
    for (const FaultSite &site : sites) {
      result.checks.push_back(
          {terms.of(site.index), terms.of(site.size), terms.of(site.isOutside), site.cause});
      isAnyOutside = terms.apply(Max, isAnyOutside, terms.of(site.isOutside));
    }
    for (Value cause : resultsOf(program.faults))
      result.cause = terms.apply(Max, result.cause, terms.of(cause));
    // What a loop carries is unknown, but its indices may not be.
    result.cause = terms.apply(Select, isAnyOutside, result.cause, none);
  }

  SmallVector<TermId *> roots = {&result.isVisible, &result.isDiagonalVisible, &result.cause};
  for (IndexCheck &check : result.checks)
    roots.append({&check.index, &check.size, &check.isOutside});
  result.terms = terms.take(roots);
  if (result.terms.size() > kMostTerms)
    return {{{Range, 0, 1, Term::kOnSequence | Term::kOnHead}}};
  return result;
}

} // namespace attnc
