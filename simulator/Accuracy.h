// Measures of error, and the accuracy rule of docs/results.md.
#ifndef ATTNC_SIMULATOR_ACCURACY_H
#define ATTNC_SIMULATOR_ACCURACY_H

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace attnc::sim {

struct Errors {
  using Index = std::array<int64_t, 4>;
  double largest = 0;
  struct {
    Index index;
    double value, truth;
  } worst{};
  /// At least 1, and the largest finite magnitude of the truth.
  double magnitude = 1;

  void add(double value, double truth, const Index &index = {}) {
    bool same = value == truth || (std::isnan(value) && std::isnan(truth));
    double error = same ? 0 : std::isnan(value - truth) ? HUGE_VAL : std::abs(value - truth);
    if (error > largest)
      worst = {index, value, truth};
    largest = std::max(largest, error);
    sum += error;
    squares += error * error;
    ++count;
    if (!std::isfinite(truth))
      return;
    magnitude = std::max(magnitude, std::abs(truth));
    truths += std::abs(truth);
    products += value * truth;
    valueSquares += value * value;
    truthSquares += truth * truth;
  }

  double mean() const { return sum / std::max(count, 1.0); }
  double rmse() const { return std::sqrt(squares / std::max(count, 1.0)); }
  double relativeL1() const { return sum == 0 ? 0 : sum / truths; }
  double cosine() const {
    return sum == 0 ? 1 : products / std::sqrt(valueSquares) / std::sqrt(truthSquares);
  }

private:
  double count = 0, sum = 0, squares = 0, truths = 0;
  double products = 0, valueSquares = 0, truthSquares = 0;
};

/// A result's errors against the truth, beside those of plain attention.
struct Accuracy {
  /// The rule does not limit LSE's mean error.
  bool limitsMean = true;
  /// 3 for a gradient, and 0 in fp32.
  double largestFactor = 2;
  Errors ours, plain;

  void add(double value, double plainValue, double truth, const Errors::Index &index = {}) {
    ours.add(value, truth, index);
    // Where plain attention breaks down, it sets no allowance.
    plain.add(std::isfinite(plainValue) ? plainValue : truth, truth);
  }

  double largestAllowed() const { return largestFactor * plain.largest + 2e-5 * ours.magnitude; }
  double meanAllowed() const {
    return limitsMean && largestFactor > 0 ? 1.5 * plain.mean() + 2e-5 * ours.magnitude
                                           : largestAllowed();
  }
  bool passes() const { return ours.largest <= largestAllowed() && ours.mean() <= meanAllowed(); }
};

} // namespace attnc::sim

#endif
