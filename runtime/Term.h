// The integer arithmetic of a program's functions as data, which the host evaluates on intervals.
// The enumerators here are stored in bundles, so new ones go at the end.
#ifndef ATTNC_RUNTIME_TERM_H
#define ATTNC_RUNTIME_TERM_H

#include <compare>
#include <cstdint>
#include <vector>

namespace attnc {

/// An index into a list of terms. Each uses only earlier ones.
using TermId = int32_t;

/// What a function knows of a pair and of its call.
enum class Variable : uint8_t {
  Sequence,
  Head,
  Query,
  Key,
  Batch,
  Heads,
  KvHeads,
  QLen,
  KvLen,
  QStart,
  KvStart,
  QOffset,
  KvOffset,
  Count
};

/// A bool is 0 or 1, and arithmetic is the language's.
struct Term {
  enum class Kind : uint8_t {
    Range,    // anything from a to b, such as what is loaded; c has its sources
    Variable, // Variable a
    Scalar,   // parameter a
    Size,     // dimension b of parameter a
    // The rest combine terms a, b and c.
    Add,
    Subtract,
    Multiply,
    FloorDivide,
    Modulo,
    Min,
    Max,
    Abs,
    Less,
    Equal,
    Select,
    Count
  };
  Kind kind = Kind::Range;
  int64_t a = 0, b = 0, c = 0;

  auto operator<=>(const Term &) const = default;

  /// Sources: whether a value may differ among sequences, and among heads.
  static constexpr int64_t kOnSequence = 1, kOnHead = 2;
  static constexpr int64_t sourcesOf(attnc::Variable which) {
    return which == Variable::Sequence ? kOnSequence : which == Variable::Head ? kOnHead : 0;
  }
};

/// One index of one load.
struct IndexCheck {
  TermId index = 0, size = 0, isOutside = 0;
  int32_t cause = 0;
};

struct ProgramTerms {
  /// Empty in a bundle of format 1.
  std::vector<Term> terms;
  std::vector<IndexCheck> checks;
  /// Whether the mask shows a pair and the score keeps it, and the same with the query as the key.
  TermId isVisible = 0, isDiagonalVisible = 0;
  /// Of a pair's fault, which counts the variant's causes from 1; or 0.
  TermId cause = 0;
};

} // namespace attnc

#endif
