#include "simulator/Outliers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

namespace attnc::sim {
namespace {

/// How far a row stands out beside a neighbour. Each picks its own rows, so that many rows which
/// are odd in one way, such as empty ones, cannot crowd out one that is odd in another.
using Measure = double (*)(const RowSummary &row, const RowSummary &next);

double finiteOrZero(double x) { return std::isfinite(x) ? x : 0; }

constexpr std::array<Measure, 6> kMeasures = {
    [](auto &row, auto &) { return finiteOrZero(row.magnitude); },
    [](auto &row, auto &next) { return finiteOrZero(row.magnitude / next.magnitude); },
    [](auto &row, auto &next) { return finiteOrZero(next.magnitude / row.magnitude); },
    [](auto &row, auto &next) { return finiteOrZero(std::abs(row.lse - next.lse)); },
    [](auto &row, auto &next) { return row.magnitude == 0 ? next.magnitude : 0; },
    // A row that sees no key has both zeros and an LSE of -inf.
    [](auto &row, auto &) { return (row.magnitude == 0) == std::isinf(row.lse) ? 0.0 : 1.0; },
};

} // namespace

std::vector<size_t> findOutliers(std::span<const RowSummary> rows, size_t count) {
  std::set<size_t> chosen;
  for (Measure measure : kMeasures) {
    std::vector<std::pair<double, size_t>> ranked;
    for (size_t i = 0; i < rows.size(); ++i) {
      double score = std::max(measure(rows[i], rows[i > 0 ? i - 1 : i]),
                              measure(rows[i], rows[std::min(i + 1, rows.size() - 1)]));
      if (score > 0)
        ranked.emplace_back(score, i);
    }
    size_t share = std::min(count / kMeasures.size(), ranked.size());
    std::ranges::nth_element(ranked, ranked.begin() + static_cast<ptrdiff_t>(share),
                             std::greater());
    for (size_t i = 0; i < share; ++i)
      chosen.insert(ranked[i].second);
  }
  return {chosen.begin(), chosen.end()};
}

} // namespace attnc::sim
