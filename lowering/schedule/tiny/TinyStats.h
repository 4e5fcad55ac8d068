// The RowStats of a tiny backward pass. Its warps see all of a row's keys, so they take delta from
// P and dP, and read the output only if LSE covers further keys.
#ifndef ATTNC_LOWERING_SCHEDULE_TINY_TINYSTATS_H
#define ATTNC_LOWERING_SCHEDULE_TINY_TINYSTATS_H

#include "lowering/schedule/backward/RowStats.h"
#include "lowering/schedule/tiny/TinyRepair.h"

namespace attnc {

/// Those of a tile of queries, or for the slow path of one.
class TinyStats : public RowStats {
public:
  /// What the caller gave. Nothing waits for these loads until they become stats.
  struct Given {
    Expr lse, dLse;
    /// Of all the head's rows, in each warp.
    Expr allLse;

    /// Of a head with at most `length` rows.
    static Given load(KernelBuilder &b, const Deltas::Queries &queries, int64_t length);
    SmallVector<Expr *> state() { return {&lse, &dLse, &allLse}; }
  };
  /// They give P, but without the correction of a huge LSE. All warps must agree on `isHuge`,
  /// which by default follows from `allLse`.
  TinyStats(KernelBuilder &b, const Program &program, const Deltas::Queries &queries,
            const Given &given, const Expr &isAnyHuge = {});

  /// That `isHuge` alone.
  static Expr anyHuge(KernelBuilder &b, const Sequence &sequence, const Expr &head, int64_t length);

  /// From each row's sums of P and of P x dP. It adds the correction to `shift`.
  void settle(Expr mass, const Expr &weighted);
  /// For the slow path, learned sinks, and `restore`.
  void store(const Deltas &deltas) const;
  /// In place of `settle`.
  void restore(const Deltas &deltas);

  /// To a block's words, from which `read` gives them as a tile's columns.
  void write(Value words) const;
  static Expr read(Value words, const Pairs &tile, Expr RowStats::*which);

private:
  KernelBuilder &b;
  const Program &program;
  Deltas::Queries queries;
  Expr lse, dLse, correction;

  Expr dotWithOutput() const;
};

/// The kernel that gives the slow path the deltas of sequences that are longer than their bounds.
Kernel buildIncompleteDeltas(ModuleOp module, const Program &program, const Faults &faults,
                             const Deltas &deltas, const TinyRepair &repair);

} // namespace attnc

#endif
