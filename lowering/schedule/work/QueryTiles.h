// A Tiling of the whole batch's queries, whose block is a formula.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_QUERYTILES_H
#define ATTNC_LOWERING_SCHEDULE_WORK_QUERYTILES_H

#include "lowering/schedule/program/Sequence.h"

namespace attnc {

struct QueryTiles {
  Host size;
  Storage storage;

  Host count(Formulas &host) const;
  /// A sequence's first tile.
  Expr firstOf(KernelBuilder &b, const Sequence &sequence) const;
  Tiling::Tile locate(KernelBuilder &b, const Expr &number) const;
};

} // namespace attnc

#endif
