// The addresses of keys and values that are gathered: those in pages, and those to be widened.
#ifndef ATTNC_LOWERING_SCHEDULE_OPERANDS_PAGES_H
#define ATTNC_LOWERING_SCHEDULE_OPERANDS_PAGES_H

#include "lowering/schedule/program/Matrices.h"
#include "lowering/schedule/work/Work.h"

namespace attnc {

/// The page of one of a sequence's keys, and its row there. The page is -1 unless `isRead`, and
/// for an order's padding. The key is `first` + `step`, which may be null, as for `tokenAt`.
std::pair<Expr, Expr> locateKey(KernelBuilder &b, const Sequence &sequence, const Expr &first,
                                const Expr &isRead, const Expr &step = {});
/// Of a row of K, V or their scales.
inline Expr addressInPage(KernelBuilder &b, Role tensor, const Expr &page, const Expr &kvHead,
                          const Expr &row) {
  HostOperand cache = b.host[tensor];
  return b.arg64(cache.address()) + bytesAlong(b, cache, 0, page) +
         bytesAlong(b, cache, 1, kvHead) + bytesAlong(b, cache, 2, row);
}
inline Expr isInCache(KernelBuilder &b, const Expr &page) {
  return within(page, b.arg32(b.host[Role::K].size(0)));
}

/// For `tile.gather_rows`.
inline int64_t scaledColumnsOf(const Program &program, Role matrix) {
  return program.hasScaledRows() ? columnsOf(program, matrix) : 0;
}

/// A tile of an item's keys, as memory holds them.
struct PagedTile {
  const Program &program;
  const Plan &plan;
  const WorkItem &item;
  /// `keys` may exceed the tile's.
  Expr firstKey, keys, isPartial;
  /// Where the program gathers keys, `firstKey` is a slot of these.
  std::optional<ListedKeys> listed;

  /// For a `tile.gather_rows` of K or V to `buffer`. An address is 0 for a key past the end or seen
  /// by no query. Any other key in no page of the cache is NaN, which sends it to the slow path.
  Expr addresses(KernelBuilder &b, Role matrix, Value buffer, const Expr &firstColumn) const;
  /// The scale that goes with each of those addresses, or null without scales for each token. Where
  /// the address is 0, the scale is 0 and is not read.
  Expr scales(KernelBuilder &b, Role matrix, Value buffer) const;
  /// Whether every row of the tile is a key that some query sees.
  Expr isWhole(KernelBuilder &b) const;

private:
  /// Of the rows of K, V or their scales, each `skipped` bytes on.
  Expr rowsOf(KernelBuilder &b, Role tensor, Value buffer, const Expr &skipped) const;
  /// The plan's bits for 32 of the keys.
  Expr seenBits(KernelBuilder &b, const Expr &word, const Expr &isRead) const;
};

} // namespace attnc

#endif
