// Whether a call can take a variant's order of tokens, and the rows that it then has.
#ifndef ATTNC_RUNTIME_ARRANGEMENT_H
#define ATTNC_RUNTIME_ARRANGEMENT_H

#include "runtime/Call.h"

namespace attnc {

/// If the order serves the call, makes QLen and KvLen count rows, and sets each Placement. In a
/// bundle that `decodes`, the other kernels could split the call's keys.
bool arrange(Call &call, const TokenOrder &order, bool decodes);
/// Makes them count tokens again, if they did not.
void disarrange(Call &call);
/// Makes them count the most rows of any call that is no larger, whatever its scalars are. False
/// if the order serves none of those.
bool arrangeForSizes(Call &call, const TokenOrder &order);

/// One sequence of an arranged call, as its kernels see it.
struct ArrangedSequence {
  /// From its queries and keys, before max_q_len and max_kv_len cut them.
  ArrangedSequence(const Call &call, const TokenOrder &order, int64_t index, const RowSpan &queries,
                   const RowSpan &keys);

  /// Only the queries' start is kept, as a row of the whole packed batch.
  RowSpan queries, keys;
  /// Of both, or empty if it keeps the caller's order.
  std::vector<TokenLayout> layouts;

  /// Fills in the report's order.
  void describe(attnc_tile_report &report) const;
};

} // namespace attnc

#endif
