// The tiles of a score's t[..., q, kv] in a pass over keys on wgmma. A thread's pairs lie across
// the tensor's rows there, so the tiles come by TMA, and are transposed on their way to registers.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_BIASTILES_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_BIASTILES_H

#include "lowering/schedule/builder/Ring.h"
#include "lowering/schedule/program/Logits.h"

namespace attnc {

/// 1 if the last dimension is contiguous, and every row starts at a multiple of 16 bytes; else 0.
Host hasAlignedRows(const HostOperand &tensor, int64_t rank, int64_t elementBytes);

class BiasTiles {
public:
  /// Null unless the program has such a load.
  static attn::FetchOp loadOf(const Program &program);
  /// Whether the score needs registers for nothing else that changes from query to query.
  static bool isAllOfScore(const Program &program);
  BiasTiles(KernelBuilder &b, const Program &program, const WarpgroupShape &shape);

  /// For a loading warp, after the tile of Q. The first query and key count within the sequence.
  void copy(const Expr &use, const Site &site, const Expr &firstQuery, const Expr &firstKey) const;
  /// For a warpgroup. It loads from global memory what TMA cannot reach.
  Expr take(const Expr &use, const Logits &logits, const Logits::Tile &tile) const;
  /// After that. It has a fence, which is cheapest while no MMA is in flight.
  void release(const Expr &use) const;

private:
  KernelBuilder &b;
  const Program &program;
  attn::FetchOp fetch;
  int64_t warpgroups;
  /// One slot is enough, since it is free again before a step's exponentials.
  Ring ring;
  Value buffer;

  HostOperand tensor() const;
  Host suitsTma() const;
  Expr isCopied(const Sequence &sequence) const;
  Value tensorMap() const;
};

} // namespace attnc

#endif
