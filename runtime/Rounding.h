// When a conversion to a narrower float is more than ordinary rounding. `attnc/_rounding.py` holds
// Python's arrays to the same rule.
#ifndef ATTNC_RUNTIME_ROUNDING_H
#define ATTNC_RUNTIME_ROUNDING_H

#include "runtime/Dtype.h"
#include "runtime/Error.h"

#include <charconv>
#include <span>

namespace attnc {

inline std::string shortestText(double x, std::chars_format format = std::chars_format::general) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), x, format).ptr};
}

/// Refuses numbers that would overflow, and those that share a large offset as times do: these
/// matter by their differences, which rounding would change.
inline void requireOrdinaryRounding(std::string_view name, int32_t dtype,
                                    std::span<const double> values) {
  auto refuse = [&](double x, const char *cause) {
    fail(ATTNC_INVALID_ARGUMENT, "'", name, "' is ", dtypeName(dtype), ", in which ",
         shortestText(x), " would become ", shortestText(roundTo(dtype, x)), cause);
  };
  double top = -HUGE_VAL, bottom = HUGE_VAL;
  for (double x : values) {
    if (!std::isfinite(x))
      continue;
    if (std::isinf(roundTo(dtype, x)))
      refuse(x, "; declare a wider type");
    top = std::max(top, x);
    bottom = std::min(bottom, x);
  }

  // Beside numbers nearer to 0, huge negative ones stand for a mask.
  double sign = top < bottom / 2 ? -1 : 1, largest = sign < 0 ? -bottom : top;
  if (largest <= 0x1p19 || largest >= 0x1p63)
    return;
  double least = largest, worst = 0;
  auto errorOf = [&](double x) { return std::abs(roundTo(dtype, x) - x); };
  for (double x : values) {
    // Far smaller numbers may be padding.
    if (!std::isfinite(x) || sign * x <= largest / 1024)
      continue;
    least = std::min(least, sign * x);
    worst = errorOf(x) > errorOf(worst) ? x : worst;
  }
  // A single number such as 1e10 means only "huge".
  bool isRound = shortestText(largest, std::chars_format::scientific)[1] == 'e';
  if (least == largest ? errorOf(worst) >= 0.5 && !isRound
                       : errorOf(worst) > 0x1p-6 && least > largest / 2)
    refuse(worst, "; declare it f64, subtract an offset, or round it yourself");
}

} // namespace attnc

#endif
