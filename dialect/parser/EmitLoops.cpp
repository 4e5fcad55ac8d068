// The emitter's loops: `for` statements, generators and their reductions.
//
// A loop starts unrolled. That shows what a step costs, and gives its variables their types. If all
// steps together would be long, the rest become one `scf.for`.
#include "dialect/parser/Emitter.h"
#include "dialect/parser/Operators.h"
#include "llvm/ADT/ScopeExit.h"

namespace attnc::syntax {
namespace {

/// Up to here, constant indices and straight-line code are worth their compile time.
constexpr int64_t kMostUnrolledCost = 144;
/// Of nested loops together.
constexpr int64_t kMostRepeats = 1 << 20;

/// Unrolling cannot get round this one.
struct TooManyRepeats : SourceError {
  explicit TooManyRepeats(Position at)
      : SourceError(at, "this loop, with those around it, exceeds the limit of 1,048,576 steps") {}
};

uint64_t lengthOf(const Range &range) {
  bool ascends = range.step > 0;
  auto [low, high] =
      ascends ? std::pair(range.start, range.stop) : std::pair(range.stop, range.start);
  auto stride = static_cast<uint64_t>(range.step);
  if (low >= high)
    return 0;
  return (static_cast<uint64_t>(high) - static_cast<uint64_t>(low) - 1) /
             (ascends ? stride : 0 - stride) +
         1;
}

int64_t identityOf(const void *pointer) { return std::bit_cast<int64_t>(pointer); }

} // namespace

Range Emitter::range(const Token &name, ArrayRef<Expression> arguments) {
  if (arguments.empty() || arguments.size() > 3)
    throw SourceError(name.at, "'range' takes 1 to 3 arguments");
  SmallVector<int64_t, 3> bounds;
  for (const Expression &argument : arguments) {
    std::optional<int64_t> bound = number(argument).asConstantInt();
    if (!bound)
      throw SourceError(argument.token.at, "'range' needs constant integers");
    bounds.push_back(*bound);
  }
  if (bounds.size() == 1)
    return {0, bounds[0], 1};
  if (bounds.size() == 3 && bounds[2] == 0)
    throw SourceError(arguments[2].token.at, "a range's step cannot be 0");
  return {bounds[0], bounds[1], bounds.size() == 3 ? bounds[2] : 1};
}

Tuple Emitter::zip(const Token &name, ArrayRef<Expression> arguments) {
  std::vector<Object> sequences, rows;
  uint64_t length = arguments.empty() ? 0 : UINT64_MAX;
  for (const Expression &argument : arguments) {
    const Object &sequence = sequences.emplace_back(evaluate(argument));
    if (const auto *tuple = sequence.as<Tuple>())
      length = std::min<uint64_t>(length, tuple->items->size());
    else if (const auto *range = sequence.as<Range>())
      length = std::min(length, lengthOf(*range));
    else
      throw SourceError(argument.token.at, "expected a range or a tuple, found " + sequence.kind());
  }
  // One that is too long is refused at once.
  steps += static_cast<int64_t>(std::min<uint64_t>(length, INT32_MAX));
  for (uint64_t place = 0; place < length; ++place) {
    std::vector<Object> items;
    for (const Object &sequence : sequences) {
      locate(name);
      if (const auto *range = sequence.as<Range>())
        items.emplace_back(Expr(static_cast<int64_t>(range->start + place * range->step))
                               .materialized(b, b.getI64Type()));
      else
        items.push_back((*sequence.as<Tuple>()->items)[place]);
    }
    rows.emplace_back(makeTuple(std::move(items), name));
  }
  return makeTuple(std::move(rows), name);
}

bool Emitter::runFor(const Statement &statement) {
  const Expression &items = statement.expressions[1];
  auto visit = [&](const Object &item, const Expr &included) {
    if (!included.asConstantInt())
      throw SourceError(items.token.at, "a 'for' needs a constant number of items");
    assign(statement.expressions[0], item);
    return !run(statement.suites[0]);
  };
  // While a generator runs, the scope is its own.
  if (items.kind == Expression::Generator)
    return !iterate(items, boolean(true), {visit});

  Scope assigned;
  declareLocals(statement, assigned);
  steps += std::ssize(assigned);
  auto getState = [&] {
    std::vector<Object> values;
    for (std::string_view name : llvm::make_first_range(assigned))
      values.push_back(scope()[name]);
    return Object(Tuple{std::make_shared<std::vector<Object>>(std::move(values))});
  };
  auto setState = [&](const Object &state) {
    for (auto [name, value] :
         llvm::zip(llvm::make_first_range(assigned), *state.as<Tuple>()->items))
      scope()[name] = value;
  };
  return !iterate(items, boolean(true), {visit, getState, setState});
}

Expr Emitter::aggregate(const Token &name, const Expression &items) {
  bool isSum = name.text == "sum", isAny = name.text == "any";
  bool isExtreme = name.text == "min" || name.text == "max";
  Object result = Unusable{};
  if (!isExtreme)
    result = boolean(!isSum && !isAny);
  auto visit = [&](const Object &item, const Expr &included) {
    Expr value = asNumber(item, items.token);
    const Expr *old = result.as<Expr>();
    if (!old) {
      if (!included.asConstantInt())
        throw SourceError(items.token.at,
                          quoted(name.text) + " cannot filter its first item at run time");
      result = value;
    } else if (isExtreme) {
      result = choose(included, applyFunction(name, {*old, value}), *old);
    } else if (isSum) {
      Token plus{Token::Symbol, name.at, "+"};
      result = applyBinary(plus, *old, choose(included, value, value.like(0)));
    } else {
      Expr decides = included & (isAny ? truthOf(value) : ~truthOf(value));
      result = isAny ? *old | decides : *old & ~decides;
    }
    return true;
  };
  iterate(items, boolean(true),
          {visit, [&] { return result; }, [&](const Object &state) { result = state; }});
  if (!result.as<Expr>())
    throw SourceError(name.at, quoted(name.text) + " needs at least 1 item");
  Expr total = *result.as<Expr>();
  return isSum && total.type().isInteger(1) ? total.i64() : total;
}

bool Emitter::iterate(const Expression &items, const Expr &included, const Visitor &visitor) {
  if (items.kind == Expression::Generator)
    return generate(items, 1, included, visitor);
  Object sequence = evaluate(items);
  if (const auto *tuple = sequence.as<Tuple>()) {
    return llvm::all_of(*tuple->items, [&](const Object &item) {
      locate(items.token);
      return visitor.visit(item, included);
    });
  }
  const auto *range = sequence.as<Range>();
  if (!range)
    throw SourceError(items.token.at, "expected a range or a tuple, found " + sequence.kind());

  int64_t costBefore = cost;
  uint64_t length = lengthOf(*range);
  for (uint64_t done = 0; done < length; ++done) {
    locate(items.token);
    auto item = static_cast<int64_t>(range->start + done * range->step);
    // Trying less and less often bounds the time that is lost on a loop that must be unrolled.
    bool isLong =
        std::has_single_bit(done) && length - done > 1 &&
        llvm::SaturatingMultiply<uint64_t>(cost - costBefore, length) > kMostUnrolledCost * done;
    if (isLong && mayKeepLoops && visitor.getState &&
        keepLoop(item, range->step, length - done, included, visitor, items.token))
      return true;
    if (!visitor.visit(Expr(item).materialized(b, b.getI64Type()), included))
      return false;
  }
  return true;
}

bool Emitter::generate(const Expression &generator, size_t clause, const Expr &included,
                       const Visitor &visitor) {
  auto nested = enter(generator.token);
  if (clause == generator.operands.size())
    return visitor.visit(evaluate(generator.operands[0]), included);
  const Expression &current = generator.operands[clause];
  if (current.kind == Expression::Filter) {
    Expr passes = truthOf(asNumber(evaluate(current.operands[0]), current.token));
    return passes.asConstantInt() == 0 ||
           generate(generator, clause + 1, included & passes, visitor);
  }
  auto visit = [&](const Object &item, const Expr &kept) {
    // The generator's variables are its own: neither its consumer nor later code sees them.
    Scope outer = scope();
    steps += std::ssize(outer) / 8;
    auto exchange = [&] { std::swap(scope(), outer); };
    llvm::scope_exit leave(exchange);
    assign(current.operands[0], item);
    auto outside = [&](const Object &value, const Expr &passed) {
      exchange();
      llvm::scope_exit reenter(exchange);
      return visitor.visit(value, passed);
    };
    return generate(generator, clause + 1, kept, {outside, visitor.getState, visitor.setState});
  };
  return iterate(current.operands[1], included, {visit, visitor.getState, visitor.setState});
}

Object Emitter::mapNumbers(const Object &object, function_ref<Expr(const Expr &)> change,
                           std::vector<int64_t> &form, const Token &at) {
  locate(at);
  form.push_back(static_cast<int64_t>(object.index()));
  if (const auto *number = object.as<Expr>()) {
    form.push_back(identityOf(number->type().getAsOpaquePointer()));
    return change(*number);
  }
  if (const auto *tuple = object.as<Tuple>()) {
    form.push_back(std::ssize(*tuple->items));
    std::vector<Object> items;
    for (const Object &item : *tuple->items)
      items.push_back(mapNumbers(item, change, form, at));
    return Tuple{std::make_shared<std::vector<Object>>(std::move(items)), tuple->depth};
  }
  if (const auto *tensor = object.as<Tensor>()) {
    form.insert(form.end(), {identityOf(tensor->declaration.getAsOpaquePointer()),
                             std::ssize(tensor->indices)});
    return Tensor{tensor->declaration, llvm::map_to_vector<4>(tensor->indices, change)};
  }
  if (const auto *range = object.as<Range>())
    form.insert(form.end(), {range->start, range->stop, range->step});
  else if (const auto *helper = object.as<Helper>())
    form.push_back(identityOf(helper->definition));
  else if (const auto *builtin = object.as<BuiltinFunction>())
    form.push_back(identityOf(builtin->name.data()));
  return object;
}

bool Emitter::keepLoop(int64_t first, int64_t step, uint64_t count, const Expr &included,
                       const Visitor &visitor, const Token &at) {
  hasTriedLoop = true;
  if (std::cmp_greater_equal(count, kMostRepeats / repeats))
    throw TooManyRepeats(at.at);
  llvm::SaveAndRestore nested(repeats, repeats * static_cast<int64_t>(count + 1));
  std::vector<std::pair<Expr, Object>> none;
  auto &returns = frame ? frame->returns : none;
  const Object before = visitor.getState();
  const size_t returnsBefore = returns.size();
  const std::pair counts(opCount, cost);

  // For each carried number: its first value, the body's argument, and its next value.
  auto body = std::make_unique<Block>();
  Expr counter(b, body->addArgument(b.getI32Type(), b.getLoc()));
  Exprs firsts, nexts;
  auto carry = [&](const Expr &value) {
    firsts.push_back(value);
    return Expr(b, body->addArgument(value.type(), b.getLoc()));
  };
  auto pass = [&](const Expr &value) { return nexts.emplace_back(value); };
  OpBuilder::InsertPoint outside = b.saveInsertionPoint();
  auto carryZero = [&](const Expr &value) {
    OpBuilder::InsertionGuard guard(b);
    b.restoreInsertionPoint(outside);
    return carry(value.like(0));
  };

  std::vector<int64_t> formBefore, formAfter, unused;
  Object after, returned;
  bool repeatsAlike = false;
  try {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToEnd(body.get());
    visitor.setState(mapNumbers(before, carry, formBefore, at));
    repeatsAlike = visitor.visit(counter.i64() * step + first, included);
    after = mapNumbers(visitor.getState(), pass, formAfter, at);
    repeatsAlike &= formAfter == formBefore;
    if (returns.size() > returnsBefore) {
      // The loop runs on after a return, and carries whether there has been one, and its value.
      auto [anyPath, value] = returns.back();
      for (auto &[path, earlier] :
           llvm::reverse(ArrayRef(returns).drop_front(returnsBefore).drop_back())) {
        value = merge(path, earlier, value, at);
        anyPath = anyPath | path;
      }
      Expr hasReturned = carryZero(anyPath);
      pass(hasReturned | anyPath);
      returned = mapNumbers(
          value, [&](const Expr &x) { return pass(select(hasReturned, carryZero(x), x)); }, unused,
          at);
      repeatsAlike &= !returned.as<Unusable>();
    }
    scf::YieldOp::create(b, unwrap(nexts));
  } catch (const TooManyRepeats &) {
    throw;
  } catch (const SourceError &) {
    // Such as an exponent or an inner range that must be a constant.
    repeatsAlike = false;
  }
  returns.resize(returnsBefore);
  if (!repeatsAlike) {
    visitor.setState(before);
    std::tie(opCount, cost) = counts;
    return false;
  }

  auto bound = [&](uint64_t value) { return Expr(value).materialized(b, b.getI32Type()); };
  Value lower = bound(0), upper = bound(count), stride = bound(1);
  auto loop = scf::ForOp::create(b, lower, upper, stride, unwrap(firsts),
                                 [](OpBuilder &, Location, Value, ValueRange) {});
  loop.getRegion().getBlocks().clear();
  loop.getRegion().push_back(body.release());
  unsigned next = 0;
  auto result = [&](const Expr &) { return Expr(b, loop.getResult(next++)); };
  visitor.setState(mapNumbers(after, result, unused, at));
  if (!returned.as<Unusable>()) {
    Expr hasReturned = result({});
    returns.emplace_back(hasReturned, mapNumbers(returned, result, unused, at));
  }
  return true;
}

} // namespace attnc::syntax
