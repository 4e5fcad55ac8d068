// Picks the rows of a result that look wrong, without computing any attention.
#ifndef ATTNC_SIMULATOR_OUTLIERS_H
#define ATTNC_SIMULATOR_OUTLIERS_H

#include <cstddef>
#include <span>
#include <vector>

namespace attnc::sim {

struct RowSummary {
  /// The largest in the row's output, or infinity if any is not finite.
  double magnitude;
  double lse;
};

/// The indices, in order, of at most `count` rows: the largest, and those whose magnitude or LSE
/// differs most from a neighbour's.
std::vector<size_t> findOutliers(std::span<const RowSummary> rows, size_t count);

} // namespace attnc::sim

#endif
