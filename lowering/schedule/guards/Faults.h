// Bad data that only the device can see. The rows that it affects become NaN, and a word in the
// module's memory says why.
#ifndef ATTNC_LOWERING_SCHEDULE_GUARDS_FAULTS_H
#define ATTNC_LOWERING_SCHEDULE_GUARDS_FAULTS_H

#include "lowering/schedule/program/Matrices.h"

namespace attnc {

/// A cause is an i32 that counts a variant's messages from 1, or 0 for no fault.
class Faults {
public:
  Faults(const Program &program, Variant &variant) : program(program), causes(variant.causes) {}

  int64_t causeOf(const std::string &message) const;
  int64_t ofStarts(attn::Axis axis) const;
  int64_t ofBounds() const { return causeOf("a sequence is longer than max_q_len or max_kv_len"); }
  /// Of two causes, the first that is not 0.
  static Expr either(const Expr &cause, const Expr &other) {
    return select(unequal(cause, 0), cause, other);
  }
  /// For a sequence that was loaded without the bounds: why its lengths or positions are not the
  /// ones that the caller gave.
  Expr ofSequence(KernelBuilder &b, const Sequence &sequence) const;

  /// Does nothing for a cause of 0. A sequence of -1 stands for the whole batch.
  static void record(KernelBuilder &b, const Expr &cause, const Expr &sequence);
  /// A team of one warp writes NaN to a row of each of the `results`, of which LSE may be one.
  void poison(KernelBuilder &b, ArrayRef<Role> results, const Sequence &sequence, const Expr &head,
              const Expr &row) const;

private:
  const Program &program;
  std::vector<std::string> &causes;
};

} // namespace attnc

#endif
