// A program's functions, interpreted for a row of pairs at a time.
#ifndef ATTNC_SIMULATOR_ROWFUNCTION_H
#define ATTNC_SIMULATOR_ROWFUNCTION_H

#include "dialect/Dialects.h"
#include "runtime/Call.h"
#include "simulator/Array.h"

namespace attnc::sim {

struct Extent {
  int64_t start, length, offset, whole;
};

/// Of a call in host memory.
struct Sequence {
  Sequence(const Call &call, int64_t index);

  int64_t index;
  Extent q, kv;
};

/// One query, and some of the keys. All count within the sequence.
struct Row {
  const Sequence &sequence;
  int64_t head, query;
  std::vector<int64_t> keys;
};

class RowFunction {
public:
  /// Computes `roots` of the function. Unless `plain`, floats that decide nothing are kept in fp64.
  RowFunction(Block &function, ValueRange roots, const Bundle &bundle, const Call &call,
              bool plain);

  /// `scores` are for a score function.
  std::vector<Array> operator()(const Row &row, const Array &scores = {}) const;

private:
  using Run = std::function<void(const Sequence &, Array &, Operands)>;
  struct Step {
    Run run;
    SmallVector<size_t> operands;
  };

  const Call &call;
  std::vector<Step> steps;
  std::vector<size_t> lastUse, results;
  size_t arguments;
  bool roundsScore;

  Run stepFor(Operation *op, const Bundle &bundle, bool keepsDoubles) const;
};

/// The address of an element, or 0 if it is outside. A negative index counts from the end.
int64_t elementAddress(const Operand &tensor, Operands indices, int64_t column);

/// The program's mask, and the call's block lists.
class Visibility {
public:
  Visibility(ModuleOp program, const Bundle &bundle, const Call &call);

  /// With those of `count` keys from `first` on that it sees.
  Row rowOf(const Sequence &sequence, int64_t head, int64_t query, int64_t first,
            int64_t count) const;

private:
  const Problem &problem;
  const Call &call;
  std::optional<RowFunction> mask;

  std::vector<bool> listedBlocks(Role counts, Role indices, const Row &row) const;
};

} // namespace attnc::sim

#endif
