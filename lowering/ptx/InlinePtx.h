// Single PTX instructions that NVVM lacks, written with their operands in place.
#ifndef ATTNC_LOWERING_PTX_INLINEPTX_H
#define ATTNC_LOWERING_PTX_INLINEPTX_H

#include "dialect/Expr.h"

namespace attnc {

/// `(Ptx(b) << "ex2.approx.f32 " << Ptx::Out{f32} << ", " << x << ";").pure()`
class Ptx {
public:
  explicit Ptx(ImplicitLocOpBuilder &b) : b(b) {}

  /// New registers. Several are written as a vector.
  struct Out {
    Type type;
    int64_t count = 1;
    bool braced = count > 1;
  };
  /// Registers that are read and written.
  struct InOut {
    ArrayRef<Expr> values;
    bool braced = true;
  };
  struct Vector {
    ArrayRef<Expr> values;
  };

  Ptx &operator<<(const char *piece) { return append(piece); }
  Ptx &operator<<(StringRef piece) { return append(piece); }
  Ptx &operator<<(int64_t number) { return append(std::to_string(number)); }
  Ptx &operator<<(const Expr &input);
  Ptx &operator<<(const Out &out);
  Ptx &operator<<(const InOut &registers);
  Ptx &operator<<(const Vector &inputs);

  /// Starts a predicated instruction, unless the condition is known to hold.
  Ptx &onlyIf(const Expr &condition);
  /// Opens a block whose instructions can be predicated on `@one`, which holds in a single lane.
  Ptx &electOne() { return append("{ .reg .pred one; elect.sync _|one, -1;"); }
  /// Passes values through without naming them, so that no use of them moves above the instruction.
  Ptx &holding(ArrayRef<Expr> values);

  /// Each emits the instruction and gives its outputs in order.
  Exprs pure() { return emit(false, false); }
  /// Stays in order with others of its kind, but not with memory accesses.
  Exprs pinned() { return emit(true, false); }
  Exprs ordered() { return emit(true, true); }

private:
  struct Reference {
    size_t at;
    bool isOutput;
    size_t index;
  };

  ImplicitLocOpBuilder &b;
  std::string text;
  SmallVector<Reference> references;
  SmallVector<Type> outputs;
  SmallVector<Value> inputs;
  SmallVector<std::string> inputConstraints;

  Ptx &append(StringRef piece);
  Ptx &lastOutputs(size_t count, bool braced);
  Exprs emit(bool hasEffects, bool touchesMemory);
};

} // namespace attnc

#endif
