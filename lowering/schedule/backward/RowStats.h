// What the backward pass knows of each query before it sees a tile: its LSE, and
// delta = sum(dO * O) - dLSE. A logit's gradient is P * (dP - delta). Where the rounding of O or
// of LSE would show, RowSums.h corrects both.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_ROWSTATS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_ROWSTATS_H

#include "lowering/schedule/backward/DeltaError.h"
#include "lowering/schedule/backward/GradientSums.h"
#include "lowering/schedule/backward/LearnedReads.h"

namespace attnc {

/// Each is a tile with one row or one column.
struct RowStats {
  /// P = exp2(logit * log2(e) + shift). Where some LSE is so huge that the shift's rounding error
  /// would show, logits must first go through `rebase`, and a shift is only what LSE has lost.
  Expr shift, base, delta;
  /// For each warp. Weights that are not normalised have an LSE of 0, and for them this tells of
  /// any other: that of a row with a fault, or of padding.
  Expr isHuge;

  /// For each row, from its LSE.
  static Expr areHuge(const Expr &lse);
  /// Whether a row's weights sum to 1 but for rounding. If more is missing, LSE covers further
  /// keys, as in ring attention, and the caller's output knows delta better.
  static Expr isWhole(const Expr &mass, const Expr &lse);
  /// Logits come and go unscaled, as in Softmax.
  static Expr rebase(const Expr &logits, const Expr &factor, const Expr &base);
  static Expr probabilities(const Expr &logits, const Expr &factor, const Expr &shift);
  /// For weights that come as they are: 1 over the row's sum, and 0 for a row that has none.
  static Expr reciprocalOf(const Expr &base);
};

/// Those that shared memory holds for each row, in their order there.
constexpr std::array kStatPlanes = {&RowStats::shift, &RowStats::base, &RowStats::delta};

/// The stats of a tile's columns, in shared memory from word `first` on.
struct ColumnStats {
  KernelBuilder &b;
  Value words;
  Expr first;
  int64_t columns;

  static int64_t planeWords(int64_t columns) {
    return llvm::divideCeilSigned(columns, tile::kWarpThreads) * tile::kWarpThreads;
  }
  static int64_t wordsFor(int64_t columns) { return 3 * planeWords(columns); }

  /// A thread writes the columns `lane + steps`. Every warp has all of them, so all agree on
  /// `isHuge`. The steps are constants, which keeps addresses out of a loading warp's registers.
  struct Shares {
    Expr lane, steps;
  };
  static Shares sharesOf(KernelBuilder &b, int64_t columns);
  void write(const RowStats &stats) const;
  Expr read(Expr RowStats::*which) const;
  /// For any f32 of each column.
  void writePlane(int64_t plane, const Expr &values) const;
  Expr readPlane(int64_t plane) const;
};

/// The deltas in the workspace, and for each row with a huge LSE its correction: -log2 of the sum
/// of exp(logit - LSE).
class Deltas {
public:
  Deltas(const Program &program, const LearnedRoute &route, Formulas &host, Regions &workspace);
  Deltas(const Program &program, Formulas &host, Regions &workspace)
      : Deltas(program, LearnedRoute::general(program), host, workspace) {}

  /// RowSums.h visits those of these tiles that are marked. A spare slot's mark is arbitrary.
  HeadTiles tiles;
  /// Whether it visits all, and there are no marks. The estimate for those knows only the softmax.
  bool sumsAllRows;
  /// Whether the passes need delta at all, and so that kernel.
  bool matter;
  Expr isMarked(KernelBuilder &b, const Expr &tile, const Expr &isReal) const;

  /// A tile of steps from the `first` in a sequence.
  struct Queries {
    const Sequence &sequence;
    Expr head, first, steps;

    Expr areReal() const { return steps < sequence.q.length - first; }
  };
  /// Shared out for ColumnStats::write.
  static Queries columnsOf(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                           const Expr &first, int64_t columns);
  /// Those past the sequence's end get a P of 0.
  static Expr loadLse(KernelBuilder &b, const Queries &queries);
  /// The same once the deltas are known, which is cheaper in an order of tokens.
  Expr loadLseOfPass(KernelBuilder &b, const Queries &queries) const;
  Expr loadDelta(KernelBuilder &b, const Queries &queries) const;
  /// 0 where `lse` is not huge.
  Expr loadCorrection(KernelBuilder &b, const Queries &queries, const Expr &lse) const;
  /// P of one logit in each row.
  Expr weightOf(KernelBuilder &b, const Queries &queries, const Expr &lse, const Expr &logit) const;
  RowStats loadStats(KernelBuilder &b, const Queries &queries) const;
  /// The same from an LSE and a delta that were asked for early.
  RowStats statsOf(KernelBuilder &b, const Queries &queries, const Expr &lse,
                   const Expr &delta) const;
  /// The same in two steps, for a warp with few registers. If the stats are huge, it must
  /// `correct` them once they are written.
  RowStats loadUncorrected(KernelBuilder &b, const Queries &queries) const;
  void correct(const ColumnStats &stats, const Sequence &sequence, const Expr &head,
               const Expr &first) const;
  static Expr loadDLse(KernelBuilder &b, const Queries &queries);
  void storeDelta(KernelBuilder &b, const Queries &queries, const Expr &delta,
                  const Expr &condition) const;
  void storeCorrection(KernelBuilder &b, const Queries &queries, const Expr &correction) const;

  /// The kernel that writes them and the marks. It also zeroes the ticket `counters`, and `dq`
  /// unless that is null.
  Kernel buildKernel(ModuleOp module, const Program &program, ArrayRef<Host> counters,
                     const GradientSums *dq, Formulas &host) const;

private:
  Host address, planeBytes, marks;
  /// Only with a learned pair bias: 1 in calls that mark every tile.
  std::optional<Host> marksAll;

  /// Of the deltas. The corrections are a plane further.
  Expr addressesOf(KernelBuilder &b, const Queries &queries) const;
  RowStats uncorrected(KernelBuilder &b, const Expr &lse, const Expr &delta) const;
  void mark(KernelBuilder &b, const Program &program, const SampleMemory &memory,
            const Sequence &sequence, const Expr &head, const Expr &firstRow) const;
};

} // namespace attnc

#endif
