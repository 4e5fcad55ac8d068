// The two computing warpgroups of the forward kernel for wide heads, whose output does not fit the
// registers of one. Both have the same 64 rows, and each has half of the output's columns. The
// first computes the scores, and hands the weights to the second through shared memory.
//
// A tile is done before the next starts. Shared memory holds only two, so any overlap would leave
// the loads no time.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_WIDELOOP_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_WIDELOOP_H

#include "lowering/schedule/forward/Epilogue.h"
#include "lowering/schedule/forward/Pipeline.h"

namespace attnc {

class WideLoop : ForwardRole {
public:
  explicit WideLoop(const ForwardRole &role) : ForwardRole(role) {}

  static constexpr int64_t kScoringRegisters = 240, kFollowingRegisters = 184,
                           kLoadingRegisters = 80;
  void addRoles() const;

private:
  const TileRing &valuesOf(size_t half) const {
    return config.isLatent ? shared.keys[half] : shared.values[half];
  }
  /// An item hands over each tile, and then its running maxima and its totals.
  static Expr handoverOf(const Expr &number, const Expr &step) { return step + number * 2; }
  Expr zerosOf(size_t half) const;
  Expr addValues(size_t half, const KernelBuilder::Stage &weights, const Expr &step,
                 const Expr &output) const;
  void finish(size_t half, const Expr &number, const Split &split) const;

  void score(const Expr &number, const Expr &first, const Expr &end) const;
  Value multiplyKeys(const Expr &number, const Expr &step) const;
  void handOver(const Expr &use, const Expr &ofRows, const Expr &weights = {}) const;

  void follow(const Expr &number, const Expr &first, const Expr &end) const;
  Expr takeOver(const Expr &use) const;
};

} // namespace attnc

#endif
