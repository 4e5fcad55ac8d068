// The two computing warpgroups of the forward kernel for wide heads, whose output does not fit the
// registers of one. Both have the same 64 rows, and each has half of the output's columns. The
// first computes the scores, and hands the weights to the second through shared memory.
//
// Each widens its own half of a latent tile in 8 bits, while the other has the tensor cores.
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
  void awaitValues(size_t half, const Expr &step) const;
  /// Does nothing unless that piece of K waits as bytes.
  void widen(size_t piece, const Expr &step) const;
  void finish(size_t half, const Expr &number, const Split &split) const;

  void score(const Expr &number, const Expr &first, const Expr &end) const;
  Value multiplyKeys(const Expr &number, const Expr &step) const;
  /// Writes the floats of a handover, once the last has been taken.
  void stage(const Expr &use, const Expr &ofRows) const;

  void follow(const Expr &number, const Expr &first, const Expr &end) const;
  Expr takeOver(const Expr &use) const;
};

} // namespace attnc

#endif
