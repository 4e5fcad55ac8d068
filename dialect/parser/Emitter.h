// Runs a program's statements symbolically: helpers are inlined, short loops unrolled, and both
// sides of a branch computed and selected between. That leaves straight-line code and `scf.for`.
#ifndef ATTNC_DIALECT_PARSER_EMITTER_H
#define ATTNC_DIALECT_PARSER_EMITTER_H

#include "dialect/parser/Object.h"
#include "llvm/Support/SaveAndRestore.h"

namespace attnc::syntax {

/// Everything here throws SourceError.
class Emitter : OpBuilder::Listener {
public:
  /// `opCount` is shared by a program's functions.
  Emitter(StringAttr fileName, Block *block, int64_t &opCount);

  ImplicitLocOpBuilder b;
  Scope globals;

  /// Runs a statement at the top level of the file.
  void execute(const Statement &statement);
  Object evaluate(const Expression &expression);
  Expr number(const Expression &expression) {
    return asNumber(evaluate(expression), expression.token);
  }
  Object call(const Statement &function, ArrayRef<Object> arguments, const Token &at);
  static Expr asNumber(const Object &object, const Token &at);

private:
  struct Frame {
    Scope locals;
    /// The branches that lead here, within this function.
    Expr path;
    /// The first whose path holds is the result.
    std::vector<std::pair<Expr, Object>> returns;
  };

  StringAttr fileName;
  int64_t &opCount;
  int64_t steps = 0;
  /// What the ops so far will take to compile, counted in plain ones.
  int64_t cost = 0;
  int calls = 0, depth = 0;
  Frame *frame = nullptr;
  /// How often the loops around this code repeat it.
  int64_t repeats = 1;
  bool mayKeepLoops = true, hasTriedLoop = false;

  void notifyOperationInserted(Operation *op, OpBuilder::InsertPoint previous) override;
  [[nodiscard]] llvm::SaveAndRestore<int> enter(const Token &at);
  void locate(const Token &at);
  Expr boolean(bool value) { return Expr(value).materialized(b, b.getI1Type()); }
  Scope &scope() { return frame ? frame->locals : globals; }

  Object inlineCall(const Statement &function, ArrayRef<Object> arguments, const Token &at);

  // Statements. Each tells whether every path through it has returned.
  bool run(const Suite &suite);
  bool run(const Statement &statement);
  bool runFor(const Statement &statement);
  bool runBranches(const Statement &statement);
  void assign(const Expression &target, const Object &value);
  Object merge(const Expr &condition, const Object &x, const Object &y, const Token &at);

  // Expressions.
  Object lookUp(const Token &name);
  /// Empty if none is near.
  std::string_view nearestName(StringRef unknown);
  Object atom(const Token &token);
  Object conditional(const Expression &condition, const Expression &x, const Expression &y);
  Expr comparison(const Expression &chain);
  Expr logical(const Expression &chain);
  Object subscript(const Object &base, const Object &index, const Token &at);
  Object tupleItem(const Tuple &tuple, const Expr &index, const Token &at);
  static Tuple makeTuple(std::vector<Object> items, const Token &at);

  // Calls.
  Object callExpression(const Expression &call);
  Object callBuiltin(Token name, ArrayRef<Expression> arguments);
  Expr searchSorted(const Token &name, ArrayRef<Expression> arguments);

  // Loops.
  struct Visitor {
    /// Returns false to stop.
    function_ref<bool(const Object &item, const Expr &included)> visit;
    /// All that `visit` changes. Without these, the loop is unrolled.
    function_ref<Object()> getState;
    function_ref<void(const Object &)> setState;
  };
  Range range(const Token &name, ArrayRef<Expression> arguments);
  Tuple zip(const Token &name, ArrayRef<Expression> arguments);
  Expr aggregate(const Token &name, const Expression &items);
  bool iterate(const Expression &items, const Expr &included, const Visitor &visitor);
  bool generate(const Expression &generator, size_t clause, const Expr &included,
                const Visitor &visitor);
  /// Visits `count` items in an `scf.for`. If they cannot share one body, it changes nothing and
  /// returns false.
  bool keepLoop(int64_t first, int64_t step, uint64_t count, const Expr &included,
                const Visitor &visitor, const Token &at);
  /// `object` with each of its numbers changed. `form` gains all else about it.
  Object mapNumbers(const Object &object, function_ref<Expr(const Expr &)> change,
                    std::vector<int64_t> &form, const Token &at);
};

/// The built-in functions that are not numeric, as they take more than numbers.
constexpr std::array<std::string_view, 8> kSpecialFunctions = {
    "where", "pow", "range", "zip", "any", "all", "sum", "searchsorted"};

/// Adds the names that `statement` may assign.
void declareLocals(const Statement &statement, Scope &locals);

/// The built-in value of this name that programs can use.
std::optional<attn::Builtin> builtinNamed(std::string_view name);

} // namespace attnc::syntax

#endif
