// The code of a consumer warpgroup in a backward pass on wgmma, which owns 64 of the held rows.
// This class walks the items, and a subclass says what happens to their tiles.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_MAINLOOP_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_MAINLOOP_H

#include "lowering/schedule/backward/Pipeline.h"

namespace attnc {

class BackwardLoop : protected BackwardRole {
public:
  BackwardLoop(const BackwardRole &role, const Expr &warpgroup)
      : BackwardRole(role), warpgroup(warpgroup) {}
  virtual ~BackwardLoop() = default;

  void run();

protected:
  Expr warpgroup;
  /// The current item, the tiles of rows held so far, and the tiles streamed so far.
  Expr number, opened, step;
  /// The gradients of the first and of the second held matrix.
  Expr first, second;

  /// Before the first item.
  virtual void start() const {}
  /// Takes the item's tiles, until `step` is `end`.
  virtual void takeTiles(const WorkItem &item, const Expr &end) = 0;
  /// Whether the held rows are yet to be released after their last item.
  virtual Expr stillHolds(const WorkItem &item) const = 0;

  // The steps that those are made of.
  void forEachStep(const Expr &end, KernelBuilder::Carried more, function_ref<void()> advance);

  struct Tile {
    Expr header;
    Logits::Tile pairs;
    /// From `prepare`.
    Dropout dropout;
  };
  Tile acquireHeader() const;
  /// Issues the MMA of a held matrix with its stream: 0 for the scores, and 1 for dP.
  Value multiplyHeld(size_t which) const;
  /// Does all that needs no scores, so it belongs before the wait for them.
  void prepare(Tile &tile) const;
  /// Logits::columnLoad, unless the tile has it. `differentiate` does that at the latest.
  void readColumns(Logits::Tile &pairs) const;
  /// P and dS. `awaitDp` is called as late as it can be.
  ScoreGradients::Result differentiate(const Tile &tile, const Expr &qk,
                                       function_ref<Expr()> awaitDp,
                                       function_ref<void()> afterScore = nullptr) const;

private:
  /// Of the current item's rows, if those are queries.
  RowStats heldStats;
  Dropout::Stream stream;

  Expr firstRowOf(const WorkItem &item) const { return item.firstRow + warpgroup * tile::kMmaRows; }
  Rows rows() const;
  void takeItem();
  void takeRows();
};

/// Gives dK and dV, and adds to dQ: five MMAs for each tile.
void runFusedBackwardLoop(const BackwardRole &role, const Expr &warpgroup);
/// Gives dK, with dV if that fits, and adds to dQ: four or five MMAs for each tile.
void runWideBackwardLoop(const BackwardRole &role, const Expr &warpgroup);
/// Gives only gradients of what the block holds.
void runPlainBackwardLoop(const BackwardRole &role, const Expr &warpgroup);

} // namespace attnc

#endif
