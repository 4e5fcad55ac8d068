// The emitter's statements and function calls.
#include "dialect/parser/Emitter.h"

#include "dialect/parser/Operators.h"

namespace attnc::syntax {

static void declareLocals(const Expression &target, Scope &locals) {
  if (target.isName())
    locals.emplace(target.token.text, Unusable{"is used before it is assigned"});
  for (const Expression &part : target.operands)
    declareLocals(part, locals);
}

void declareLocals(const Statement &statement, Scope &locals) {
  size_t targets = statement.kind == Statement::Assign ? statement.expressions.size() - 1 : 1;
  if (statement.kind != Statement::If && statement.kind < Statement::Return)
    for (const Expression &target : ArrayRef(statement.expressions).take_front(targets))
      declareLocals(target, locals);
  for (const Suite &suite : statement.suites)
    for (const Statement &inner : suite)
      declareLocals(inner, locals);
}

Emitter::Emitter(StringAttr fileName, Block *block, int64_t &opCount)
    : b(UnknownLoc::get(fileName.getContext()), fileName.getContext()), fileName(fileName),
      opCount(opCount) {
  b.setInsertionPointToEnd(block);
  b.setListener(this);
}

void Emitter::notifyOperationInserted(Operation *op, OpBuilder::InsertPoint) {
  if (isa<arith::ConstantOp>(op))
    return;
  ++opCount;
  // Math functions are expanded, and a float that is loaded may need a gradient.
  constexpr int64_t kCostly = 6;
  bool givesFloat = llvm::any_of(op->getResultTypes(), llvm::IsaPred<FloatType>);
  bool isCostly = isa<math::MathDialect, attn::AttnDialect>(op->getDialect());
  cost += givesFloat && isCostly ? kCostly : 1;
}

void Emitter::locate(const Token &at) {
  // Loops over constants leave no ops behind, but must end as well.
  if (opCount > kMaxOps || ++steps > 20 * kMaxOps)
    throw SourceError(at.at, "the program exceeds the limit of 100,000 ops after inlining and "
                             "unrolling");
  b.setLoc(FileLineColLoc::get(fileName, at.at.line, at.at.column));
}

llvm::SaveAndRestore<int> Emitter::enter(const Token &at) {
  // Helpers that each nest deeply add up. A level of source nesting takes up to five of these.
  if (calls > kMaxNesting || depth > 5 * kMaxNesting)
    throw SourceError(at.at, "nesting is deeper than the limit of 200 once helpers are inlined; "
                             "does one call itself?");
  locate(at);
  return {depth, depth + 1};
}

/// A loop's results are no constants. A function that needs them to be has its loops unrolled.
Object Emitter::call(const Statement &function, ArrayRef<Object> arguments, const Token &at) {
  if (calls > 0)
    return inlineCall(function, arguments, at);
  Block &block = *b.getBlock();
  Operation *last = block.empty() ? nullptr : &block.back();
  std::pair counts(opCount, steps);
  hasTriedLoop = false;
  try {
    return inlineCall(function, arguments, at);
  } catch (const SourceError &error) {
    if (!hasTriedLoop)
      throw;
    while (!block.empty() && &block.back() != last)
      block.back().erase();
    std::tie(opCount, steps) = counts;
    llvm::SaveAndRestore unrolling(mayKeepLoops, false);
    try {
      return inlineCall(function, arguments, at);
    } catch (const SourceError &) {
      throw error;
    }
  }
}

Object Emitter::inlineCall(const Statement &function, ArrayRef<Object> arguments, const Token &at) {
  if (arguments.size() != function.expressions.size())
    throw SourceError(at.at, quoted(function.token.text) + " takes " +
                                 std::to_string(function.expressions.size()) +
                                 " argument(s), but got " + std::to_string(arguments.size()));
  Frame callee{.path = boolean(true)};
  for (auto [parameter, argument] : llvm::zip(function.expressions, arguments))
    callee.locals[parameter.token.text] = argument;
  // As in Python, a name assigned anywhere in a function is local throughout it.
  declareLocals(function, callee.locals);
  steps += static_cast<int64_t>(callee.locals.size());

  llvm::SaveAndRestore<Frame *> inCallee(frame, &callee);
  llvm::SaveAndRestore deeper(calls, calls + 1);
  if (!run(function.suites[0]))
    throw SourceError(function.token.at,
                      quoted(function.token.text) + " can reach its end without a 'return'");
  Object result = callee.returns.back().second;
  for (auto &[path, value] : llvm::drop_begin(llvm::reverse(callee.returns)))
    result = merge(path, value, result, at);
  if (result.as<Unusable>())
    throw SourceError(function.token.at,
                      quoted(function.token.text) + " returns different kinds of value");
  return result;
}

void Emitter::execute(const Statement &statement) { run(statement); }

bool Emitter::run(const Suite &suite) {
  return llvm::any_of(suite, [&](const Statement &statement) { return run(statement); });
}

bool Emitter::run(const Statement &statement) {
  auto nested = enter(statement.token);
  ArrayRef<Expression> parts = statement.expressions;
  if (!frame && statement.kind >= Statement::If && statement.kind <= Statement::Return)
    throw SourceError(statement.token.at,
                      quoted(statement.token.text) + " is allowed only inside a function");
  switch (statement.kind) {
  case Statement::Assign: {
    Object value = evaluate(parts.back());
    for (const Expression &target : parts.drop_back())
      assign(target, value);
    return false;
  }
  case Statement::Update: {
    Expr old = number(parts[0]);
    assign(parts[0], applyBinary(statement.token, old, number(parts[1])));
    return false;
  }
  case Statement::Declare: // a local's annotation, which means nothing
    if (parts.size() == 3)
      assign(parts[0], evaluate(parts[2]));
    return false;
  case Statement::If:
    return runBranches(statement);
  case Statement::For:
    return runFor(statement);
  case Statement::Return: {
    Object value = evaluate(parts[0]);
    frame->returns.emplace_back(frame->path, value);
    return true;
  }
  case Statement::Define:
    if (frame)
      throw SourceError(statement.token.at, "functions are defined only at the top of the file");
    globals[statement.token.text] = Helper{&statement};
    return false;
  }
  llvm_unreachable("all statements are handled");
}

bool Emitter::runBranches(const Statement &statement) {
  struct Survivor {
    Expr path;
    Scope locals;
  };
  std::vector<Survivor> survivors;
  llvm::SaveAndRestore outerPath(frame->path);
  const Scope before = frame->locals;

  for (size_t index = 0;; ++index) {
    Expr condition = index < statement.expressions.size()
                         ? truthOf(number(statement.expressions[index]))
                         : boolean(true);
    if (condition.asConstantInt() == 0)
      continue;
    Expr restPath = frame->path & ~condition;
    frame->path = frame->path & condition;
    if (index == statement.suites.size() || !run(statement.suites[index]))
      survivors.push_back({frame->path, std::move(frame->locals)});
    frame->locals = before;
    steps += static_cast<int64_t>(before.size());
    if (condition.asConstantInt() == 1)
      break;
    frame->path = restPath;
  }

  if (survivors.empty())
    return true;
  frame->locals = std::move(survivors.back().locals);
  for (Survivor &survivor : llvm::drop_begin(llvm::reverse(survivors)))
    for (auto &[name, value] : frame->locals)
      value = merge(survivor.path, survivor.locals[name], value, statement.token);
  return false;
}

void Emitter::assign(const Expression &target, const Object &value) {
  if (target.isName()) {
    scope()[target.token.text] = value;
    return;
  }
  const auto *tuple = value.as<Tuple>();
  if (!tuple || tuple->items->size() != target.operands.size())
    throw SourceError(target.token.at,
                      "cannot unpack " + value.kind() +
                          (tuple ? " of " + std::to_string(tuple->items->size()) : "") + " into " +
                          std::to_string(target.operands.size()) + " names");
  for (auto [part, item] : llvm::zip(target.operands, *tuple->items))
    assign(part, item);
}

Object Emitter::merge(const Expr &condition, const Object &x, const Object &y, const Token &at) {
  locate(at);
  constexpr Unusable kDiffers{"holds different kinds of value on different paths"};
  if (x.as<Unusable>() || y.as<Unusable>())
    return Unusable{"is not assigned on every path that leads here"};
  if (x.index() != y.index())
    return kDiffers;
  if (x.as<Expr>())
    return choose(condition, *x.as<Expr>(), *y.as<Expr>());

  if (const auto *first = x.as<Tuple>()) {
    const Tuple &second = *y.as<Tuple>();
    if (first->items == second.items)
      return x;
    if (first->items->size() != second.items->size())
      return kDiffers;
    std::vector<Object> items;
    for (auto [left, right] : llvm::zip(*first->items, *second.items))
      if (items.emplace_back(merge(condition, left, right, at)).as<Unusable>())
        return kDiffers;
    return makeTuple(std::move(items), at);
  }
  if (const auto *first = x.as<Tensor>()) {
    Tensor result = *y.as<Tensor>();
    if (first->declaration != result.declaration || first->indices.size() != result.indices.size())
      return kDiffers;
    for (auto [left, right] : llvm::zip(first->indices, result.indices))
      right = select(condition, left, right);
    return result;
  }
  bool same = x.as<Range>()    ? *x.as<Range>() == *y.as<Range>()
              : x.as<Helper>() ? x.as<Helper>()->definition == y.as<Helper>()->definition
                               : x.as<BuiltinFunction>()->name == y.as<BuiltinFunction>()->name;
  return same ? x : Object(kDiffers);
}

} // namespace attnc::syntax
