// The kernel that follows a pass and looks for what the fast kernels cannot get right:
//
// - a length or a position on the device that is impossible, whose rows become NaN;
// - a sequence that is longer than max_q_len or max_kv_len, whose rows it computes again;
// - a row that is not finite, perhaps only because tensor cores take 0 x NaN for NaN. It computes
//   that again too, and finds any page that is outside the cache.
//
// A call in which the host can rule all that out does not launch it.
#ifndef ATTNC_LOWERING_SCHEDULE_GUARDS_REPAIR_H
#define ATTNC_LOWERING_SCHEDULE_GUARDS_REPAIR_H

#include "lowering/schedule/guards/RowWalk.h"
#include "lowering/schedule/work/HeadTiles.h"

namespace attnc {

/// One row of a query head, or of a key head.
struct RepairedRow {
  Sequence sequence;
  Expr head, row;
  /// Whether the fast kernels have left out some of its pairs. If not, the row may stay as it is
  /// once a visible pair proves not to be finite.
  Expr isIncomplete;
};

/// The results that have a row for each query, or for each key.
struct RepairedResults {
  SmallVector<Role, 2> results;
  /// A NaN in a hidden row of an input reaches the same column in all rows of a tile this tall.
  int64_t tileRows;
  /// Whether one can also fill a single row.
  bool spoilsSingleRows;
  /// The slow path.
  std::function<void(KernelBuilder &, const RepairedRow &)> recompute;
  /// Where a tile holds several heads of a group, and perhaps only one query of each.
  struct SharedTile {
    Host queries, heads;
  };
  std::optional<SharedTile> sharedTile;
  /// With that, and if not null: whether a kernel that mixes rows in another way found one spoilt.
  std::function<Expr(KernelBuilder &, const Sequence &, const Expr &head, const Expr &row,
                     const Expr &isReal)>
      isFlagged;
};

/// Whether a program has anything for that kernel to do, in any call.
bool needsRepair(const Program &program);
/// For such a program: 0 in a call for which the host has ruled all that out, else 1.
Host mayNeedRepair(const Program &program, const Faults &faults, Formulas &host);

/// That kernel's code, for one warp. Another kernel may use parts of it on its own results.
class Repair {
public:
  Repair(KernelBuilder &b, const Program &program, const Faults &faults,
         ArrayRef<RepairedResults> sides)
      : b(b), program(program), faults(faults), sides(sides) {}

  Host unitsOf(const RepairedResults &side) const;
  /// One warp's rows of one tile.
  void repair(const RepairedResults &side, const Expr &unit,
              function_ref<void(KernelBuilder &, const Sequence &)> onIncomplete) const;
  /// Checks cu_seqlens, as one of so many warps.
  void checkStarts(const Expr &warp, const Expr &warps) const;
  /// Rows must not be computed again if `checkStarts` overwrites them all.
  Expr orFallingStarts(Expr cause) const;

  struct Findings {
    Expr cause, isIncomplete;
  };
  /// For a sequence that was loaded without the bounds.
  Findings findingsOf(const Sequence &sequence) const;
  void repairRow(const RepairedResults &side, const RepairedRow &row, Expr cause) const;

private:
  KernelBuilder &b;
  const Program &program;
  const Faults &faults;
  ArrayRef<RepairedResults> sides;

  SmallVector<attn::Axis, 2> searchedAxes() const;
  Expr startsFall(attn::Axis axis, const Expr &first) const;
  void checkStartsFrom(attn::Axis axis, const Expr &first) const;
  void repairShared(const RepairedResults &side, const RepairedResults::SharedTile &shared,
                    const Expr &unit) const;
  HeadTiles tilesOf(const RepairedResults &side) const;
  Host warpsPerTile(const RepairedResults &side) const;
  bool checksLists(const RepairedResults &side) const {
    return program.hasBlockLists() && side.results.front() == Role::Out;
  }
  Expr isSpoilt(const RepairedResults &side, const Sequence &sequence, const Expr &head,
                const Expr &row) const;
  Expr startsSpoilt(const RepairedResults &side, const Sequence &sequence, const Expr &head,
                    const Expr &row, const Expr &isReal) const;
  Expr looksSpoilt(const RepairedResults &side, const HeadTiles::Tile &tile, const Expr &row,
                   const Expr &rows) const;
};

/// `isWanted` is 0 or 1. `onIncomplete` acts for a sequence that is longer than its bounds, and may
/// be null.
Kernel buildRepairKernel(ModuleOp module, StringRef name, const Program &program,
                         const Faults &faults, ArrayRef<RepairedResults> sides,
                         const Host &isWanted,
                         function_ref<void(KernelBuilder &, const Sequence &)> onIncomplete,
                         Formulas &host);

} // namespace attnc

#endif
