// The tiles of all heads of Q or of K, for kernels that need no plan.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_HEADTILES_H
#define ATTNC_LOWERING_SCHEDULE_WORK_HEADTILES_H

#include "lowering/schedule/program/Sequence.h"

namespace attnc {

struct HeadTiles {
  Tiling tiling;

  Host heads(Formulas &host) const {
    return host[tiling.axis == attn::Axis::Q ? Quantity::Heads : Quantity::KvHeads];
  }
  Host count(Formulas &host) const {
    return (tiling.storage.packed ? 1 : host[Quantity::Batch]) * heads(host) * tiling.slots(host);
  }

  struct Tile : Tiling::Tile {
    Expr head;
  };
  Tile locate(KernelBuilder &b, const Expr &number) const;
  /// Of a head's first tile in a sequence.
  Expr firstOf(KernelBuilder &b, const Sequence &sequence, const Expr &head) const;
};

} // namespace attnc

#endif
