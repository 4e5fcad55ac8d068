// What a judge has found, and its report.
#ifndef ATTNC_SIMULATOR_FINDINGS_H
#define ATTNC_SIMULATOR_FINDINGS_H

#include "simulator/Accuracy.h"

#include <string>
#include <vector>

namespace attnc::sim {

struct Findings {
  struct Result {
    /// "output", "lse", "dq", "dslopes".
    std::string name;
    /// Of each dimension; null for one that is left out.
    std::array<const char *, 4> dimensions;
    /// Against fp64, beside plain attention in the dtype.
    Accuracy total;
    /// What the verdict rests on. With quantising, that is the kernel's own error, or for a foreign
    /// result its whole error beside that of plain quantised attention.
    Accuracy judged;
    /// Of fp64 on quantised inputs.
    Errors quantising;
  };
  std::vector<Result> results;
  bool isQuantised = false, isForeign = false;
  int64_t rows = 0, checkedRows = 0;
  /// Whether the rows outside the sample were too many to compute them all.
  bool searchedOnlyOutliers = false;

  // Of the inputs.
  double scale = 0;
  int64_t headDim = 1;
  /// Summed over the checked rows that see a key.
  double largestScores = 0, largestWeights = 0, liveRows = 0;
  double largestOutput = 0;
  bool hasNan = false;

  bool passes() const;
  std::string text() const;
  std::string json() const;

private:
  /// What about the inputs makes errors large.
  std::vector<std::string> notes() const;
};

} // namespace attnc::sim

#endif
