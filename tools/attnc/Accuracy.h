// The accuracy rule of docs/results.md.
#ifndef ATTNC_TOOLS_ATTNC_ACCURACY_H
#define ATTNC_TOOLS_ATTNC_ACCURACY_H

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace attnc::driver {

/// A result's errors against the truth, beside those of plain attention.
struct Accuracy {
  struct Errors {
    double largest = 0, sum = 0;

    void add(double value, double truth) {
      bool same = value == truth || (std::isnan(value) && std::isnan(truth));
      double error = same ? 0 : std::isnan(value - truth) ? HUGE_VAL : std::abs(value - truth);
      largest = std::max(largest, error);
      sum += error;
    }
  };

  /// The rule does not limit LSE's mean error.
  bool limitsMean = true;
  /// 3 for a gradient, and 0 in fp32.
  double largestFactor = 2;
  Errors ours, plain;
  int64_t count = 0;
  double magnitude = 1;

  void add(double value, double plainValue, double truth) {
    ours.add(value, truth);
    // Where plain attention breaks down, it sets no allowance.
    plain.add(std::isfinite(plainValue) ? plainValue : truth, truth);
    magnitude = std::isfinite(truth) ? std::max(magnitude, std::abs(truth)) : magnitude;
    ++count;
  }

  double mean(const Errors &errors) const {
    return errors.sum / static_cast<double>(std::max<int64_t>(count, 1));
  }
  double largestAllowed() const { return largestFactor * plain.largest + 2e-5 * magnitude; }
  double meanAllowed() const {
    return limitsMean && largestFactor > 0 ? 1.5 * mean(plain) + 2e-5 * magnitude
                                           : largestAllowed();
  }
  bool passes() const { return ours.largest <= largestAllowed() && mean(ours) <= meanAllowed(); }
};

} // namespace attnc::driver

#endif
