// What the backward kernels on mma.sync share. A block takes one tile of rows. A tile of keys meets
// all the query heads of its key head in turn, so its gradients are rounded once.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_MMABLOCK_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_MMABLOCK_H

#include "lowering/schedule/backward/Backward.h"
#include "lowering/schedule/operands/MmaOperands.h"
#include "lowering/schedule/program/Logits.h"

namespace attnc {

/// For passes that add to dQ, in place of kMmaSyncBackward. MmaPaired.cpp describes it.
extern const BackwardSchedule kMmaPairedBackward;
/// Whether it can run the program in the tiles of such a pass.
bool suitsMmaPaired(const Program &program, const BackwardPass &pass);

/// The code of one of a block's roles.
class MmaBlock {
public:
  MmaBlock(KernelBuilder &b, const BackwardWork &work)
      : b(b), program(work.program), pass(work.pass), work(work), plan(work.plan) {}
  virtual ~MmaBlock() = default;

  void run();

protected:
  KernelBuilder &b;
  const Program &program;
  const BackwardPass &pass;
  const BackwardWork &work;
  const Plan &plan;
  /// The held rows with the current query head.
  WorkItem item;
  Expr slice;
  /// The gradients of the first and of the second held matrix.
  Expr first, second;

  /// Starts to copy the held rows, and clears their gradients.
  virtual void start(const WorkItem &held) = 0;
  virtual void takeItem() = 0;
  virtual void finish(const WorkItem &held) = 0;

  Rows rows() const {
    return Rows::of(b, b.i32(0), plan.siteOf(item.sequence, item.head), item.firstRow, pass.rows());
  }
  Logits::Tile pairsOf(const TileQueue::Tile &tile, const Logits &logits,
                       const Exprs &rowTerms) const;
  /// A tile of queries' stats are asked for a step ahead, and not looked at until they are written.
  struct Fetched {
    Deltas::Queries queries;
    Expr lse, delta;
  };
  Fetched fetchStats(const TileQueue::Tile &tile) const;
  /// To a step's place among the two in `words`. Gives whether they are huge.
  Expr writeStats(const Fetched &fetched, Value words, const Expr &step) const;
  ColumnStats statsAt(Value words, const Expr &step) const;

  /// dQ = dS x K comes in blocks of 64 x 64, of which each four warps take one. This many rows
  /// have all those blocks below each other.
  int64_t dqRows() const;
  /// Adds as many as the role has warps for, from `firstRow` on.
  void addDq(Value dScores, Value keys, const Expr &firstQuery, const Expr &firstRow) const;
};

} // namespace attnc

#endif
