// Runs a program's statements symbolically: helpers are inlined, loops unrolled, and both sides of
// a branch computed and selected between, which leaves straight-line code.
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
  int calls = 0, depth = 0;
  Frame *frame = nullptr;
  /// Whether Python would be running this code. Only warnings use it.
  Expr taken;

  void notifyOperationInserted(Operation *op, OpBuilder::InsertPoint previous) override;
  [[nodiscard]] llvm::SaveAndRestore<int> enter(const Token &at);
  void locate(const Token &at);
  Scope &scope() { return frame ? frame->locals : globals; }

  // Statements. Each tells whether every path through it has returned.
  bool run(const Suite &suite);
  bool run(const Statement &statement);
  bool runBranches(const Statement &statement);
  void assign(const Expression &target, const Object &value);
  Object merge(const Expr &condition, const Object &x, const Object &y, const Token &at);

  // Expressions.
  Object lookUp(const Token &name);
  Object atom(const Token &token);
  Object evaluateIf(const Expr &condition, const Expression &expression);
  Object conditional(const Expression &condition, const Expression &x, const Expression &y);
  Expr comparison(const Expression &chain);
  Expr logical(const Expression &chain);
  Object subscript(const Object &base, const Object &index, const Token &at);
  Object tupleItem(const Tuple &tuple, const Expr &index, const Token &at);
  static Tuple makeTuple(std::vector<Object> items, const Token &at);

  // Calls and iteration. A visitor returns false to stop.
  using Visitor = function_ref<bool(const Object &item, const Expr &included)>;
  Object callExpression(const Expression &call);
  Object callBuiltin(Token name, ArrayRef<Expression> arguments);
  Range range(const Token &name, ArrayRef<Expression> arguments);
  Expr aggregate(const Token &name, const Expression &items);
  bool iterate(const Expression &items, const Expr &included, Visitor visit);
  bool generate(const Expression &generator, size_t clause, const Expr &included, Visitor visit);
};

/// The built-in value of this name that programs can use.
std::optional<attn::Builtin> builtinNamed(std::string_view name);

} // namespace attnc::syntax

#endif
