// The language's arithmetic on the host, for constant folding and for the reference.
#ifndef ATTNC_DIALECT_ATTN_ARITHMETIC_H
#define ATTNC_DIALECT_ATTN_ARITHMETIC_H

#include <cmath>
#include <cstdint>
#include <limits>

namespace attnc::attn {

inline int64_t floorDiv(int64_t a, int64_t b) {
  if (b == 0)
    return 0;
  if (b == -1)
    return static_cast<int64_t>(0 - static_cast<uint64_t>(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

inline int64_t floorMod(int64_t a, int64_t b) {
  if (b == 0 || b == -1)
    return 0;
  int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

inline double floorMod(double a, double b) {
  double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

inline double floorDiv(double a, double b) {
  if (b == 0 || !std::isfinite(a))
    return a / b;
  if (std::isinf(b))
    return a != 0 && (a < 0) != (b < 0) ? -1 : 0;
  return std::round((a - floorMod(a, b)) / b);
}

inline int64_t shiftLeft(int64_t a, int64_t count) {
  return count < 0 || count > 63 ? 0 : static_cast<int64_t>(static_cast<uint64_t>(a) << count);
}

inline int64_t shiftRight(int64_t a, int64_t count) {
  return a >> (count < 0 || count > 63 ? 63 : count);
}

inline int64_t toInt(double x) {
  if (std::isnan(x))
    return 0;
  if (x >= 0x1p63)
    return std::numeric_limits<int64_t>::max();
  return x <= -0x1p63 ? std::numeric_limits<int64_t>::min() : static_cast<int64_t>(x);
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

} // namespace attnc::attn

#endif
