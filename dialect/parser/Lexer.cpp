// Python's tokens and indentation rules.
#include "dialect/parser/Syntax.h"

#include "llvm/ADT/APInt.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"

#include <array>

namespace attnc::syntax {
namespace {

constexpr auto kKeywords = std::to_array<std::string_view>(
    {"False", "None",     "True",  "and",    "as",   "assert", "async",  "await",    "break",
     "class", "continue", "def",   "del",    "elif", "else",   "except", "finally",  "for",
     "from",  "global",   "if",    "import", "in",   "is",     "lambda", "nonlocal", "not",
     "or",    "pass",     "raise", "return", "try",  "while",  "with",   "yield"});

// Longest first, so that the first match is the token.
constexpr auto kSymbols = std::to_array<std::string_view>(
    {"**=", "//=", "<<=", ">>=", "**", "//", "<<", ">>", "<=", ">=", "==", "!=", "+=", "-=",
     "*=",  "/=",  "%=",  "&=",  "|=", "^=", "->", "+",  "-",  "*",  "/",  "%",  "&",  "|",
     "^",   "~",   "<",   ">",   "=",  "(",  ")",  "[",  "]",  ",",  ":",  ";",  "."});

bool isNameCharacter(char c) { return llvm::isAlnum(c) || c == '_'; }
bool isLineEnd(char c) { return c == '\n' || c == '\r'; }
bool isQuote(char c) { return c == '"' || c == '\''; }

class Lexer {
public:
  explicit Lexer(std::string_view source) : rest(source) {}

  std::vector<Token> run() {
    if (rest.find('\0') != std::string_view::npos)
      throw SourceError(at, "the file contains NUL bytes; it must be UTF-8 text");
    if (rest.starts_with("\xEF\xBB\xBF"))
      rest.remove_prefix(3);
    while (!rest.empty())
      line();
    indent({});
    tokens.push_back({Token::End, at});
    return std::move(tokens);
  }

private:
  /// Python measures indentation with tabs of 8 and of 1, and the two must agree on the structure.
  struct Indentation {
    size_t wide = 0, narrow = 0;
  };

  std::string_view rest;
  Position at;
  std::vector<Token> tokens, brackets;
  std::vector<Indentation> levels{1};

  char peek(size_t ahead = 0) const { return ahead < rest.size() ? rest[ahead] : '\0'; }

  std::string_view advance(size_t count = 1) {
    std::string_view passed = rest.substr(0, count);
    for (size_t i = 0; i < passed.size(); ++i) {
      if (isLineEnd(passed[i]) && (passed[i] == '\n' || peek(i + 1) != '\n'))
        at = {at.line + 1, 1};
      else if ((passed[i] & 0xC0) != 0x80)
        ++at.column;
    }
    rest.remove_prefix(passed.size());
    return passed;
  }

  void skipLineEnd() { advance(rest.starts_with("\r\n") ? 2 : 1); }

  Token &take(Token::Kind kind, size_t length) {
    Position start = at;
    return tokens.emplace_back(Token{kind, start, advance(length)});
  }

  /// One logical line, which brackets and backslashes may spread over several.
  void line() {
    Indentation depth;
    for (; peek() == ' ' || peek() == '\t' || peek() == '\f'; advance()) {
      size_t wide = peek() == '\t' ? (depth.wide / 8 + 1) * 8 : depth.wide + 1;
      depth = peek() == '\f' ? Indentation{} : Indentation{wide, depth.narrow + 1};
    }
    bool blank = rest.empty() || peek() == '#' || isLineEnd(peek());
    if (!blank)
      indent(depth);
    while (!rest.empty() && (!isLineEnd(peek()) || !brackets.empty()))
      next();
    if (!brackets.empty())
      throw SourceError(brackets.back().at, quoted(brackets.back().text) + " is never closed");
    if (!blank)
      tokens.push_back({Token::Newline, at});
    skipLineEnd();
  }

  void indent(Indentation depth) {
    bool consistent = true;
    if (depth.wide > levels.back().wide) {
      consistent = depth.narrow > levels.back().narrow;
      levels.push_back(depth);
      tokens.push_back({Token::Indent, at});
    }
    for (; depth.wide < levels.back().wide; levels.pop_back())
      tokens.push_back({Token::Dedent, at});
    if (depth.wide != levels.back().wide)
      throw SourceError(at, "this indentation matches no outer level");
    if (!consistent || depth.narrow != levels.back().narrow)
      throw SourceError(at, "inconsistent use of tabs and spaces in indentation");
  }

  void next() {
    char c = peek();
    if (c == ' ' || c == '\t' || c == '\f' || isLineEnd(c)) {
      advance();
    } else if (c == '#') {
      advance(rest.find_first_of("\r\n"));
    } else if (c == '\\' && isLineEnd(peek(1))) {
      advance();
      skipLineEnd();
    } else if (isQuote(c) ||
               (llvm::is_contained(std::string_view("rRuU"), c) && isQuote(peek(1)))) {
      string();
    } else if (llvm::isDigit(c) || (c == '.' && llvm::isDigit(peek(1)))) {
      number();
    } else if (isNameCharacter(c)) {
      Token &name = take(Token::Name, llvm::find_if_not(rest, isNameCharacter) - rest.begin());
      if (llvm::is_contained(kKeywords, name.text))
        name.kind = Token::Keyword;
    } else {
      symbol();
    }
  }

  void string() {
    Position start = at;
    if (!isQuote(peek()))
      advance();
    std::string quote(peek(1) == peek() && peek(2) == peek() ? 3 : 1, peek());
    advance(quote.size());
    size_t length = 0;
    while (length < rest.size() && !rest.substr(length).starts_with(quote)) {
      if (quote.size() == 1 && isLineEnd(rest[length]))
        length = rest.size();
      else if (rest[length] == '\\')
        length += rest.substr(length + 1).starts_with("\r\n") ? 3 : 2;
      else
        ++length;
    }
    if (length >= rest.size())
      throw SourceError(start, "this string is never closed");
    take(Token::String, length).at = start;
    advance(quote.size());
  }

  void number() {
    bool prefixed = peek() == '0' && llvm::is_contained(std::string_view("xXoObB"), peek(1));
    size_t length = 0;
    for (char last = 0;; last = peek(length++)) {
      bool exponentSign =
          !prefixed && llvm::toLower(last) == 'e' && (peek(length) == '+' || peek(length) == '-');
      if (!isNameCharacter(peek(length)) && peek(length) != '.' && !exponentSign)
        break;
    }
    Token &token = take(Token::Int, length);
    std::string digits;
    bool valid = true;
    auto isDigit = prefixed ? llvm::isHexDigit : llvm::isDigit;
    for (size_t i = 0; i < length; ++i) {
      if (token.text[i] != '_')
        digits += llvm::toLower(token.text[i]);
      else
        valid &= i + 1 < length && isDigit(token.text[i + 1]) &&
                 (prefixed || isDigit(token.text[i - 1]));
    }
    if (!prefixed && digits.find_first_of(".e") != std::string::npos) {
      token.kind = Token::Float;
      valid &= llvm::isDigit(digits.back()) || digits.back() == '.';
      valid = valid && !llvm::StringRef(digits).getAsDouble(token.real);
    } else {
      valid = valid && integer(digits, prefixed, token);
    }
    if (!valid)
      throw SourceError(token.at, quoted(token.text) + " is not a number");
  }

  /// Hexadecimal, octal and binary literals may use all 64 bits, as hash constants do.
  static bool integer(llvm::StringRef digits, bool prefixed, Token &token) {
    constexpr size_t kLongest = 100;
    if (!prefixed && digits.starts_with('0'))
      return digits.ltrim('0').empty();
    llvm::APInt value;
    if (digits.take_front(kLongest).getAsInteger(prefixed ? 0 : 10, value))
      return false;
    if (digits.size() > kLongest || value.ugt(prefixed ? UINT64_MAX : uint64_t{1} << 63))
      throw SourceError(token.at, quoted(token.text) + " does not fit a 64-bit integer");
    token.integer = static_cast<int64_t>(value.getZExtValue());
    return true;
  }

  void symbol() {
    const auto *match = llvm::find_if(kSymbols, [&](auto text) { return rest.starts_with(text); });
    if (match == kSymbols.end()) {
      if (!llvm::isASCII(peek()))
        throw SourceError(at, "characters outside ASCII are allowed only in comments and strings");
      throw SourceError(at, "unexpected character " +
                                (llvm::isPrint(peek()) ? quoted(rest.substr(0, 1))
                                                       : "0x" + llvm::toHex(rest.substr(0, 1))));
    }
    const Token &token = take(Token::Symbol, match->size());
    if (token.text == "(" || token.text == "[") {
      brackets.push_back(token);
    } else if (token.text == ")" || token.text == "]") {
      if (brackets.empty() || (brackets.back().text == "(") != (token.text == ")"))
        throw SourceError(token.at, "unmatched " + quoted(token.text));
      brackets.pop_back();
    }
  }
};

} // namespace

std::vector<Token> tokenize(std::string_view source) { return Lexer(source).run(); }

} // namespace attnc::syntax
