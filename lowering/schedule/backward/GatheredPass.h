// A pass over the items of TileLists. A block holds Q and dO for the heads of a few queries, and
// gathers the keys that they list. It adds each tile's rows of dK and dV to sums in global memory,
// and those additions bound its speed.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_GATHEREDPASS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_GATHEREDPASS_H

#include "lowering/schedule/backward/FoldedValues.h"
#include "lowering/schedule/backward/LearnedSums.h"
#include "lowering/schedule/backward/ListedItem.h"
#include "lowering/schedule/backward/ScatteredSums.h"

namespace attnc {

struct GatheredWork {
  const Program &program;
  const TileLists &lists;
  const Deltas &deltas;
  const LearnedSums &learned;
  const FoldedValues &folded;
  /// Both lack only dV's constant factor, so that either can take terms of dV.
  const ScatteredSums &dk, &dv;

  /// Of the tile::kMmaRows slots from `first` on, in either of the two.
  ScatteredSums::Place placeOf(const ListedItem &own, const Expr &first) const {
    Expr step = own.b.rows(tile::kMmaRows);
    return {dk.rowOf(own.b, own.item.sequence, own.item.kvHead, own.keysAt(first, step)),
            step < own.slots() - first};
  }
  /// From dS x Q.
  Expr termsOfDk(KernelBuilder &b, const Expr &products) const {
    return products * (factorOf(b, program, Role::DK) / factorOf(b, program, Role::DV));
  }
  Expr isFolded(KernelBuilder &b) const {
    return folded.isPossible ? b.arg32(folded.isFolded) > 0 : b.boolean(false);
  }
};

/// The kernel on mma.sync serves every program. It takes wide heads in chunks of columns.
struct GatheredMma {
  static void addKernels(ModuleOp module, const GatheredWork &work, Regions &workspace,
                         Formulas &host, std::vector<Kernel> &kernels);
};

/// The kernel on wgmma. At wide heads shared memory has no room for V, so V must be a view of K.
struct GatheredWgmma {
  enum class Serves : uint8_t { NoCall, LatentCalls, AllCalls };
  static Serves serves(const Program &program);
  static Kernel build(ModuleOp module, const GatheredWork &work, const Host &isChosen,
                      Regions &workspace, Formulas &host);
};

} // namespace attnc

#endif
