// Bad data that only the device can see. The rows that it affects become NaN, and a word in the
// module's memory says why.
#ifndef ATTNC_LOWERING_SCHEDULE_GUARDS_FAULTS_H
#define ATTNC_LOWERING_SCHEDULE_GUARDS_FAULTS_H

#include "lowering/schedule/program/Matrices.h"

namespace attnc {

/// A cause is an i32 that counts a variant's messages from 1, or 0 for no fault.
class Faults {
public:
  Faults(const Program &program, const Program *audit, Variant &variant);

  /// The program after `attn-isolate-faults`, or null if no index can be outside its tensor.
  const Program *audit;
  /// Those in which the checks of indices mark a row.
  SmallVector<Role> checkedResults = {Role::Out, Role::Lse};
  /// Whether a fault can depend on the score itself. Attention's own kernels then give NaN.
  bool dependOnScores() const;
  /// For an audit: the causes at these positions, of the faults that depend on the `scores`, or
  /// without scores of the others.
  Expr ofPairs(KernelBuilder &b, const Site &site, const Expr &q, const Expr &kv,
               const Expr &scores = {}) const;

  int64_t causeOf(const std::string &message) const;
  int64_t ofStarts(attn::Axis axis) const;
  int64_t ofBounds() const { return causeOf("a sequence is longer than max_q_len or max_kv_len"); }
  int64_t ofPages() const {
    return causeOf("page_table puts a key that a query sees in a page outside the cache");
  }
  /// Of two causes, the first that is not 0.
  static Expr either(const Expr &cause, const Expr &other) {
    return select(unequal(cause, 0), cause, other);
  }
  /// For a sequence that was loaded without the bounds: why its lengths or positions are not the
  /// ones that the caller gave.
  Expr ofSequence(KernelBuilder &b, const Sequence &sequence) const;
  /// For rows of queries: whether a block list's count is past the end of the list.
  Expr ofLists(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &row,
               const Expr &isReal) const;

  /// Does nothing for a cause of 0. A sequence of -1 stands for the whole batch.
  static void record(KernelBuilder &b, const Expr &cause, const Expr &sequence);
  /// A single warp writes NaN to a row of each of the `results`, of which LSE may be one.
  void poison(KernelBuilder &b, ArrayRef<Role> results, const Sequence &sequence, const Expr &head,
              const Expr &row) const;

private:
  const Program &program;
  std::vector<std::string> &causes;
};

} // namespace attnc

#endif
