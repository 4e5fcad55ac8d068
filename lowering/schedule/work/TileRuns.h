// The form that a plan's rows take in very long calls: runs of tiles of one class.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_TILERUNS_H
#define ATTNC_LOWERING_SCHEDULE_WORK_TILERUNS_H

#include "lowering/schedule/program/Program.h"

namespace attnc {

struct Plan;

/// A row is then pairs of words. The first pair counts its runs and their tiles. Run i, from 1, is
/// pair i: twice its first tile plus 1 if it is partial, and its number of tiles.
/// runtime/TileReport.cpp reads this too.
class TileRuns {
public:
  /// Takes the place of the plan's classes in `memory`, with room for either form.
  TileRuns(const Program &program, const Plan &plan, Formulas &host, Regions &memory);

  /// 1 in calls whose rows hold runs, and 0 in those with two bits for each tile.
  Host areUsed;
  /// Of the classes, in either form.
  Host address, rowWords;

  /// A row has room for this many words of classes, and for fewer in a call with very many rows.
  static constexpr int64_t kMostWords = 512, kFewestWords = 128;
  /// So few rows keep their classes at any length, since many warps can fill one such row.
  static constexpr int64_t kFewRows = 256;
  /// A run's index and a count of its tiles share one register.
  static constexpr int64_t kIndexEnd = kMostWords, kTilesEnd = (int64_t{1} << 31) / kIndexEnd;

  Expr used(KernelBuilder &b) const { return b.arg32(areUsed) > 0; }
  /// The most runs of a row.
  Expr capacity(KernelBuilder &b) const { return b.arg32(rowWords / 2 - 1); }

  struct Run {
    Expr first, count, isPartial;

    Expr end() const { return first + count; }
  };
  // What these give is in range even if the plan is stale, and a run has at least one tile.
  Expr countOf(KernelBuilder &b, const Expr &row, const Expr &isReal) const;
  Run load(KernelBuilder &b, const Expr &row, const Expr &index, const Expr &isReal) const;
  Expr classOf(KernelBuilder &b, const Expr &row, const Expr &tile, const Expr &isReal) const;
  void forEach(KernelBuilder &b, const Expr &row, KernelBuilder::Carried carried,
               function_ref<void(const Run &)> visit) const;
  /// Unclamped.
  Expr tilesOf(KernelBuilder &b, const Expr &row, const Expr &isReal) const;

  /// Adds tiles to a row, in ascending order.
  using Append = function_ref<void(const Run &)>;
  /// One warp writes a row from what `find` appends, which may stop once the row has no room. It is
  /// then asked again, and runs that are close are joined into partial ones.
  void
  fill(KernelBuilder &b, const Expr &row, const Expr &warp,
       function_ref<void(KernelBuilder::Carried, function_ref<Expr()> hasRoom, Append)> find) const;

private:
  Host tiles;

  Expr pairAt(KernelBuilder &b, const Expr &row, const Expr &index) const;
};

} // namespace attnc

#endif
