// What a name or an expression stands for while a function is being inlined.
#ifndef ATTNC_DIALECT_PARSER_OBJECT_H
#define ATTNC_DIALECT_PARSER_OBJECT_H

#include "dialect/Expr.h"
#include "dialect/parser/Syntax.h"

#include <map>
#include <variant>

namespace attnc::syntax {

struct Object;

struct Tuple {
  /// Shared, so that tuples of tuples cost no more than their text.
  std::shared_ptr<const std::vector<Object>> items;
  int depth = 1;
};

/// A captured tensor, perhaps with its first indices given.
struct Tensor {
  attn::TensorOp declaration;
  Exprs indices;
};

struct Range {
  int64_t start, stop, step;
  bool operator==(const Range &) const = default;
};

struct Helper {
  const Statement *definition;
};

struct BuiltinFunction {
  std::string_view name;
};

/// A local that cannot be read here, and the rest of the sentence that says why.
struct Unusable {
  const char *reason;
};

// NOLINTNEXTLINE(bugprone-exception-escape): only running out of memory could throw in a move.
struct Object : std::variant<Unusable, Expr, Tuple, Tensor, Range, Helper, BuiltinFunction> {
  using variant::variant;

  template <typename T>
  const T *as() const {
    return std::get_if<T>(this);
  }

  std::string kind() const {
    if (const auto *number = as<Expr>())
      return number->isFloat() ? "a float" : number->type().isInteger(1) ? "a bool" : "an integer";
    if (const auto *tensor = as<Tensor>()) {
      attn::TensorOp declaration = tensor->declaration;
      return "tensor " + quoted(declaration.getSymName()) + " with " +
             std::to_string(tensor->indices.size()) + " of its " +
             std::to_string(declaration.getSizes().size()) + " indices";
    }
    return as<Tuple>() ? "a tuple" : as<Range>() ? "a range" : "a function";
  }
};

using Scope = std::map<std::string_view, Object>;

} // namespace attnc::syntax

#endif
