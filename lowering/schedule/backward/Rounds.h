// Stored tiles: where they lie, and the rounds that keep them under their cap.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_ROUNDS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_ROUNDS_H

#include "lowering/schedule/backward/Backward.h"
#include "lowering/schedule/work/WorkQueue.h"

namespace attnc {

/// A round takes as many rows of tiles as it has room for: whole groups, which are the query heads
/// of one sequence's key head; or some heads of one group; or some rows of one head. So at most one
/// key head's gradients are unfinished between rounds.
struct Rounds {
  /// `unfinishedBytes` are for one key head's sums. `mayDecline` says that a call can do without
  /// stored tiles.
  Rounds(const Plan &byQueries, const Host &unfinishedBytes, bool mayDecline, Regions &workspace,
         Formulas &host);

  static constexpr int64_t kTile = BackwardConfig::kStoredTiles.blockM;
  static constexpr int64_t kRowBytes = 2 * kTile, kMatrixBytes = kTile * kRowBytes;
  /// The matrices of a stored tile.
  enum Stored : uint8_t { kWeights, kDScores, kMatrices };

  /// The part of a count that a round takes.
  struct Share {
    /// Takes its own digit off `round`.
    Share(const Host &all, const Host &most, Host &round);

    Host rounds, each, first, count, isFirst, isLast;
  };

  Host keyTiles, allSlots, allGroups, rowBytes;
  /// The bytes that tiles and sums may take together, and the rows of tiles that fit those.
  Host room, fitting, round;
  Share slots, heads, groups;
  /// Of the tiles, and of the sums. Rounds of whole groups have tiles in both places.
  Host address, unfinished;
  /// 1 if the call should store tiles, and 0 if its rounds would be too small.
  Host arePreferred;

  Host count() const { return groups.rounds * heads.rounds * slots.rounds; }
  Host rows() const { return groups.count * heads.count * slots.count; }

  /// A head of the round. Both indices count from the round's first.
  struct Head {
    Expr sequence, kvHead, head, firstTile;
  };
  Head headAt(KernelBuilder &b, const Expr &group, const Expr &head) const;
  /// The stored tile of a row's first keys. `slot` is the queries' in their tiling.
  Expr firstTileOf(KernelBuilder &b, const Head &head, const Expr &slot) const;

  struct Row {
    WorkItem item;
    Expr firstTile;
  };
  /// `rank` counts from the round's last row, as those are the longest under most masks.
  Row rowAt(KernelBuilder &b, const WorkOrder &order, const Head &head, const Expr &rank) const;
};

struct StoredWork {
  const Program &program;
  const Plan &byKeys, &byQueries;
  const Rounds &rounds;
  const Deltas &deltas;
  const LearnedSums &learned;
  /// The addresses of the two kernels' ticket counters.
  ArrayRef<Host> counters;
};

/// A persistent block of two computing warpgroups, and a warp that takes work and loads for them.
class RoundKernel {
public:
  static constexpr int64_t kWarpgroups = Rounds::kTile / tile::kMmaRows,
                           kWarps = kWarpgroups * tile::kWarpgroupWarps;

  static WorkQueue allocateQueue(KernelBuilder &b) {
    return {b, {.slots = 2, .consumerWarps = kWarps}};
  }

protected:
  RoundKernel(ModuleOp module, StringRef name, const StoredWork &work, Formulas &host)
      : b(module, name, host), program(work.program), work(work), rounds(work.rounds) {}

  KernelBuilder b;
  const Program &program;
  const StoredWork &work;
  const Rounds &rounds;
  /// The items that a role has passed, and the stages of its operands.
  Expr number, use;

  /// Gives the warpgroups an item that has rows, and a word to go with it.
  void handOver(const WorkQueue &queue, const WorkItem &item, const Expr &note);
  struct Roles {
    /// May hand over one item, and must then load for it and count it.
    function_ref<void(const Expr &ticket)> take;
    function_ref<void(const Expr &warpgroup)> start;
    function_ref<void(const Expr &warpgroup, function_ref<WorkItem()> item, const Expr &note)>
        compute;
  };
  /// It takes tickets from counter `which`, and zeroes the other.
  Kernel finish(const WorkQueue &queue, size_t which, const Host &tickets, const Roles &roles);

  /// For the loading warp.
  void forEachTile(const Plan &plan, const WorkItem &item,
                   function_ref<void(Expr index, Expr firstColumn, TileCursor::Tile)> visit);
};

} // namespace attnc

#endif
