// Recursive descent over the subset of Python's grammar that the language has.
#include "dialect/parser/Syntax.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

namespace attnc::syntax {
namespace {

/// From loosest to tightest.
enum Level : uint8_t { Or, And, Not, Compare, BitOr, BitXor, BitAnd, Shift, Sum, Product, Sign };

/// Sign for a token that is no infix operator.
Level levelOf(const Token &token) {
  if (token.kind != Token::Symbol && token.kind != Token::Keyword)
    return Sign;
  return llvm::StringSwitch<Level>(token.text)
      .Case("or", Or)
      .Case("and", And)
      .Cases({"<", "<=", ">", ">=", "==", "!="}, Compare)
      .Case("|", BitOr)
      .Case("^", BitXor)
      .Case("&", BitAnd)
      .Cases({"<<", ">>"}, Shift)
      .Cases({"+", "-"}, Sum)
      .Cases({"*", "/", "//", "%"}, Product)
      .Default(Sign);
}

template <typename... Operands>
Expression node(Expression::Kind kind, const Token &token, Operands... operands) {
  Expression result{kind, token};
  (result.operands.push_back(std::move(operands)), ...);
  return result;
}

class Parser {
public:
  explicit Parser(std::string_view source) : tokens(tokenize(source)) {}

  Suite file() {
    Suite statements;
    while (peek().kind != Token::End)
      statement(statements);
    return statements;
  }

private:
  std::vector<Token> tokens;
  size_t cursor = 0;
  int depth = 0;

  const Token &peek() const { return tokens[cursor]; }
  const Token &take() { return tokens[cursor++]; }
  bool at(std::string_view text) const {
    return peek().text == text && (peek().kind == Token::Symbol || peek().kind == Token::Keyword);
  }
  bool accept(std::string_view text) { return at(text) && (take(), true); }
  const Token &expect(std::string_view text) { return at(text) ? take() : expected(quoted(text)); }
  const Token &expect(Token::Kind kind, const std::string &what) {
    return peek().kind == kind ? take() : expected(what);
  }

  [[noreturn]] const Token &expected(const std::string &what) const {
    const Token &found = peek();
    if (found.kind == Token::Indent)
      throw SourceError(found.at, "unexpected indentation");
    if (at("import") || at("from"))
      throw SourceError(found.at,
                        "imports are not part of the language; its functions are built in");
    if (at("."))
      throw SourceError(found.at, "attributes are not part of the language; write tanh(x), not "
                                  "torch.tanh(x) or x.tanh()");
    for (const char *keyword :
         {"None", "assert", "break", "class", "continue", "del", "global", "is", "lambda",
          "nonlocal", "raise", "try", "while", "with", "yield"})
      if (at(keyword))
        throw SourceError(found.at, quoted(keyword) + " is not part of the language");
    std::string name = found.kind == Token::Newline  ? "the end of the line"
                       : found.kind >= Token::Dedent ? "the end of the block"
                                                     : quoted(found.text);
    throw SourceError(found.at, "expected " + what + ", found " + name);
  }

  [[nodiscard]] llvm::SaveAndRestore<int> nest() {
    if (depth >= kMaxNesting)
      throw SourceError(peek().at, "nesting is deeper than the limit of 200");
    return {depth, depth + 1};
  }

  //===-- Statements --------------------------------------------------------------------------===//

  void statement(Suite &into) {
    if (at("def"))
      into.push_back(definition());
    else if (at("if"))
      into.push_back(branches());
    else if (at("for"))
      into.push_back(loop());
    else
      simpleStatements(into);
  }

  Suite suite() {
    auto nested = nest();
    expect(":");
    Suite statements;
    if (peek().kind != Token::Newline) {
      simpleStatements(statements);
      return statements;
    }
    take();
    expect(Token::Indent, "an indented block");
    while (peek().kind != Token::Dedent)
      statement(statements);
    take();
    return statements;
  }

  Statement definition() {
    take();
    Statement function{Statement::Define, expect(Token::Name, "a function's name")};
    expect("(");
    while (!at(")")) {
      const Token &name = expect(Token::Name, "a parameter's name");
      if (llvm::any_of(function.expressions, [&](auto &e) { return e.token.text == name.text; }))
        throw SourceError(name.at, "parameter " + quoted(name.text) + " appears twice");
      function.expressions.push_back(node(Expression::Atom, name));
      if (accept(":"))
        skipAnnotation();
      if (at("="))
        throw SourceError(peek().at, "parameters cannot have defaults");
      if (!accept(","))
        break;
    }
    expect(")");
    if (accept("->"))
      skipAnnotation();
    function.suites.push_back(suite());
    return function;
  }

  /// Annotations of parameters mean nothing, and may name what the language lacks (torch.Tensor).
  void skipAnnotation() {
    size_t start = cursor;
    for (int open = 0; peek().kind != Token::Newline; take()) {
      if (open == 0 && (at(",") || at(")") || at(":") || at("=")))
        break;
      open += static_cast<int>(at("(") || at("[")) - static_cast<int>(at(")") || at("]"));
    }
    if (cursor == start)
      expected("an annotation");
  }

  Statement branches() {
    Statement result{Statement::If, peek()};
    do {
      take();
      result.expressions.push_back(expression());
      result.suites.push_back(suite());
    } while (at("elif"));
    if (accept("else"))
      result.suites.push_back(suite());
    return result;
  }

  Statement loop() {
    Statement result{Statement::For, take()};
    result.expressions.push_back(loopTarget());
    result.expressions.push_back(list());
    result.suites.push_back(suite());
    return result;
  }

  void simpleStatements(Suite &into) {
    do {
      if (!accept("pass"))
        simpleStatement(into);
    } while (accept(";") && peek().kind != Token::Newline);
    expect(Token::Newline, "the end of the line");
  }

  void simpleStatement(Suite &into) {
    Statement result{Statement::Assign, peek()};
    if (accept("return"))
      result.kind = Statement::Return;
    const Expression &first = result.expressions.emplace_back(list());
    if (result.kind == Statement::Return) {
      into.push_back(std::move(result));
      return;
    }
    bool updates = peek().kind == Token::Symbol && peek().text.ends_with('=') && !at("=");
    if (updates || at(":")) {
      if (!first.isName())
        throw SourceError(first.token.at, "only a name can be assigned to");
      result.kind = updates ? Statement::Update : Statement::Declare;
      result.token = take();
      result.token.text.remove_suffix(1);
      result.expressions.push_back(list());
      if (!updates && accept("="))
        result.expressions.push_back(list());
    } else if (at("=")) {
      while (accept("=")) {
        checkTarget(result.expressions.back());
        result.expressions.push_back(list());
      }
    } else if (first.token.kind == Token::String && first.kind == Expression::Atom) {
      return; // a docstring
    } else if (peek().kind != Token::Newline && !at(";")) {
      expected("the end of the line");
    } else {
      throw SourceError(result.token.at, "this value is not used; is a 'return' missing?");
    }
    into.push_back(std::move(result));
  }

  static void checkTarget(const Expression &target) {
    if (target.kind == Expression::Tuple)
      llvm::for_each(target.operands, checkTarget);
    else if (!target.isName())
      throw SourceError(target.token.at, "only a name can be assigned to");
  }

  Expression loopTarget() {
    Expression target = list(&Parser::primary);
    checkTarget(target);
    expect("in");
    return target;
  }

  //===-- Expressions -------------------------------------------------------------------------===//

  bool atEndOfList() const {
    return peek().kind == Token::Newline || at(")") || at("]") || at("=") || at(":") || at(";") ||
           at("in");
  }

  /// One item, or a tuple if there is a comma.
  Expression list(Expression (Parser::*item)() = &Parser::expression) {
    Token start = peek();
    Expression first = (this->*item)();
    if (!at(","))
      return first;
    Expression tuple = node(Expression::Tuple, start, std::move(first));
    while (accept(",") && !atEndOfList())
      tuple.operands.push_back((this->*item)());
    return tuple;
  }

  Expression expression() {
    Expression value = infix(Or);
    if (!at("if"))
      return value;
    auto nested = nest();
    Expression result = node(Expression::Conditional, take(), std::move(value));
    result.operands.push_back(infix(Or));
    expect("else");
    result.operands.push_back(expression());
    return result;
  }

  /// An expression, or a generator if `for` follows it.
  Expression element() {
    Expression value = expression();
    if (!at("for"))
      return value;
    Expression generator = node(Expression::Generator, peek(), std::move(value));
    while (at("for") || at("if")) {
      Expression clause = node(at("for") ? Expression::Loop : Expression::Filter, peek());
      if (take().text == "for")
        clause.operands.push_back(loopTarget());
      clause.operands.push_back(infix(Or));
      generator.operands.push_back(std::move(clause));
    }
    return generator;
  }

  /// Operators that bind at least as tightly as `loosest`.
  Expression infix(Level loosest) {
    Expression left = loosest <= Not && at("not") ? prefixed(Not) : signedOperand();
    for (Level level = levelOf(peek()); level != Sign && level >= loosest;
         level = levelOf(peek())) {
      Expression::Kind kind = level <= And       ? Expression::Logical
                              : level == Compare ? Expression::Comparison
                                                 : Expression::Binary;
      left = node(kind, peek(), std::move(left));
      while (levelOf(peek()) == level) {
        left.operators.push_back(take());
        left.operands.push_back(infix(static_cast<Level>(level + 1)));
      }
    }
    return left;
  }

  Expression prefixed(Level level) {
    auto nested = nest();
    const Token &sign = take();
    return node(Expression::Unary, sign, infix(level));
  }

  Expression signedOperand() {
    if (at("-") || at("+") || at("~"))
      return prefixed(Sign);
    Expression base = primary();
    if (!at("**"))
      return base;
    auto nested = nest();
    Expression power = node(Expression::Binary, peek(), std::move(base));
    power.operators.push_back(take());
    power.operands.push_back(signedOperand());
    return power;
  }

  Expression primary() {
    Token start = peek();
    Expression value = atom();
    if (at("("))
      value = call(std::move(value));
    if (!at("["))
      return value;
    auto nested = nest();
    value = node(Expression::Subscript, start, std::move(value));
    while (accept("[")) {
      if (!at(":"))
        value.operands.push_back(list());
      if (at(":"))
        throw SourceError(peek().at, "slices are not part of the language");
      expect("]");
    }
    return value;
  }

  Expression call(Expression callee) {
    auto nested = nest();
    Token name = callee.token;
    Expression result = node(Expression::Call, name, std::move(callee));
    take();
    while (!at(")")) {
      result.operands.push_back(element());
      if (at("="))
        throw SourceError(peek().at, "arguments are passed by position only");
      if (!accept(","))
        break;
    }
    expect(")");
    return result;
  }

  /// Lists are tuples here: neither can change.
  Expression bracketed() {
    auto nested = nest();
    Expression tuple = node(Expression::Tuple, take());
    bool isList = tuple.token.text == "[", comma = true;
    while (comma && !at(")") && !at("]")) {
      tuple.operands.push_back(element());
      comma = accept(",");
    }
    expect(isList ? "]" : ")");
    if (tuple.operands.size() == 1 && !comma &&
        (!isList || tuple.operands[0].kind == Expression::Generator))
      return std::move(tuple.operands[0]);
    return tuple;
  }

  Expression atom() {
    const Token &start = peek();
    if (at("(") || at("["))
      return bracketed();
    if (start.kind == Token::Keyword ? !at("True") && !at("False") : start.kind >= Token::Symbol)
      expected("an expression");
    return node(Expression::Atom, take());
  }
};

} // namespace

Suite parse(std::string_view source) { return Parser(source).file(); }

} // namespace attnc::syntax
