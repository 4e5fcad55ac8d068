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
  /// The name of an operand that gives it an impossible length or position, if any does.
  const char *culprit = nullptr;
  Extent q, kv;
};

/// One query, and some of the keys. All count within the sequence.
struct Row {
  const Sequence &sequence;
  int64_t head, query;
  std::vector<int64_t> keys;

  /// `holds` takes a place in `keys`.
  template <typename Test>
  void keepWhere(const Test &holds) {
    size_t kept = 0;
    for (int64_t i = 0; i < std::ssize(keys); ++i)
      if (holds(i))
        keys[kept++] = keys[i];
    keys.resize(kept);
  }
};

class RowFunction {
public:
  /// Computes `roots` of the function. Unless `plain`, floats that decide nothing are kept in fp64.
  RowFunction(Block &function, ValueRange roots, const Bundle &bundle, const Call &call,
              bool plain);

  /// `scores` and `cotangents` are for a score function. The roots must not depend on an
  /// `attn.step`.
  std::vector<Array> operator()(const Row &row, const Array &scores = {},
                                ArrayRef<Array> cotangents = {}) const;
  using Visit = function_ref<void(std::vector<Array> roots)>;
  /// For each combination of the steps that the roots depend on.
  void forEachStep(const Row &row, const Array &scores, ArrayRef<Array> cotangents,
                   Visit visit) const;

private:
  using Run = std::function<void(const Sequence &, Array &, Operands)>;
  /// An op, with its values as numbers of slots.
  struct Instruction {
    /// Null for a loop and for a step.
    Run run;
    SmallVector<size_t> operands;
    /// A loop has its counter here, and what it carries in the next slots.
    size_t result = 0;
    /// The slots that nothing reads after this.
    SmallVector<size_t> freed;
    /// Of a loop.
    std::vector<Instruction> body;
    SmallVector<size_t> yielded;
    /// Of an `attn.step`.
    int64_t steps = 0;
  };

  const Bundle &bundle;
  const Call &call;
  bool plain;
  DenseSet<Value> exact;
  DenseMap<Value, size_t> slots;
  size_t slotCount = 0;
  std::vector<Instruction> instructions;
  SmallVector<size_t> results;
  bool roundsScore;

  SmallVector<size_t> slotsOf(ValueRange values) const;
  Instruction translate(Operation *op);
  Run runFor(Operation *op) const;
  /// Calls `done` at the end of `code`, once for each combination of its steps.
  static void execute(ArrayRef<Instruction> code, const Sequence &sequence,
                      std::vector<Array> &values, function_ref<void()> done);
};

/// The address of an element, or 0 if it is outside. A negative index counts from the end.
int64_t elementAddress(const Operand &tensor, Operands indices, int64_t column);

/// Refuses a row for one of whose pairs a function is undefined.
class FaultCheck {
public:
  FaultCheck(ModuleOp program, attn::FaultsResult which, const Bundle &bundle, const Call &call);

  void operator()(const Row &row, const Array &scores = {}) const;

private:
  attn::FaultsOp faults;
  std::optional<RowFunction> causes;
};

/// The program's mask, and the call's block lists.
class Visibility {
public:
  Visibility(ModuleOp program, const Bundle &bundle, const Call &call);

  /// With those of `count` keys from `first` on that it sees.
  Row rowOf(const Sequence &sequence, int64_t head, int64_t query, int64_t first,
            int64_t count) const;
  /// Removes the keys that it does not see.
  void hide(Row &row) const;

private:
  const Problem &problem;
  const Call &call;
  std::optional<RowFunction> mask;
  FaultCheck checkMask;

  std::vector<bool> listedBlocks(Role counts, Role indices, const Row &row) const;
};

} // namespace attnc::sim

#endif
