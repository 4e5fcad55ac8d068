// Tokens and the syntax tree of the .attn language.
#ifndef ATTNC_DIALECT_PARSER_SYNTAX_H
#define ATTNC_DIALECT_PARSER_SYNTAX_H

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace attnc::syntax {

constexpr size_t kMaxSourceBytes = size_t{1} << 20;
constexpr int kMaxNesting = 200;
constexpr int64_t kMaxOps = 100'000;
constexpr size_t kMaxTensors = 32;
constexpr size_t kMaxScalars = 256;

/// Both count from 1; the column counts characters.
struct Position {
  unsigned line = 1, column = 1;
};

struct SourceError : std::runtime_error {
  SourceError(Position at, const std::string &message) : std::runtime_error(message), at(at) {}
  Position at;
};

inline std::string quoted(std::string_view text) {
  constexpr size_t kLongest = 60;
  return "'" + std::string(text.substr(0, kLongest)) + (text.size() > kLongest ? "...'" : "'");
}

struct Token {
  enum Kind : uint8_t { Name, Keyword, Int, Float, String, Symbol, Newline, Indent, Dedent, End };
  Kind kind = End;
  Position at;
  /// A string's text is without its quotes.
  std::string_view text;
  int64_t integer = 0;
  double real = 0;
};

/// Runs of operators and of subscripts are flat lists, so that only real nesting makes a tree deep.
struct Expression {
  enum Kind : uint8_t {
    Atom,        // a name or a literal: `token`
    Unary,       // `token` operands[0]
    Binary,      // operands[0] operators[0] operands[1] ..., from left to right
    Comparison,  // likewise, chained
    Logical,     // likewise, all `and` or all `or`
    Conditional, // operands[0] if operands[1] else operands[2]
    Call,        // operands[0](operands[1], ...)
    Subscript,   // operands[0][operands[1]][operands[2]]...
    Tuple,       // operands
    Generator,   // operands[0], then Loop and Filter clauses
    Loop,        // for operands[0] in operands[1]
    Filter,      // if operands[0]
  };
  Kind kind = Atom;
  /// Where errors point.
  Token token;
  std::vector<Expression> operands;
  std::vector<Token> operators;

  bool isName() const { return kind == Atom && token.kind == Token::Name; }
};

struct Statement;
using Suite = std::vector<Statement>;

struct Statement {
  enum Kind : uint8_t {
    Assign,  // expressions[0] = ... = expressions.back()
    Update,  // expressions[0] `token` expressions[1], as in +=
    Declare, // expressions[0]: expressions[1] [= expressions[2]]
    If,      // a suite for each of the conditions in `expressions`, and perhaps one for else
    For,     // for expressions[0] in expressions[1]: suites[0]
    Return,  // expressions[0]
    Define,  // def `token`(expressions): suites[0]
  };
  Kind kind = Assign;
  Token token;
  std::vector<Expression> expressions;
  std::vector<Suite> suites;
};

/// These throw SourceError. Their results point into `source`.
std::vector<Token> tokenize(std::string_view source);
Suite parse(std::string_view source);

} // namespace attnc::syntax

#endif
