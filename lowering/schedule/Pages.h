// Keys and values in a paged cache.
#ifndef ATTNC_LOWERING_SCHEDULE_PAGES_H
#define ATTNC_LOWERING_SCHEDULE_PAGES_H

#include "lowering/schedule/Work.h"

namespace attnc {

/// A tile of an item's keys, as the cache holds them.
struct PagedTile {
  const Plan &plan;
  const WorkItem &item;
  /// `keys` may exceed the tile's.
  Expr firstKey, keys, isPartial;

  /// For a `tile.gather_rows` of K or V to `buffer`. An address is 0 for a key past the end, in no
  /// page of the cache, or seen by no query.
  Expr addresses(KernelBuilder &b, Role matrix, Value buffer, const Expr &firstColumn) const;
};

} // namespace attnc

#endif
