#include "runtime/Formula.h"

#include <algorithm>
#include <bit>

namespace attnc {

int64_t combine(Formula::Kind kind, int64_t a, int64_t b) {
  auto saturated = [](__int128 exact) {
    return static_cast<int64_t>(std::clamp<__int128>(exact, INT64_MIN, INT64_MAX));
  };
  __int128 wide = a;
  switch (kind) {
  case Formula::Kind::Add:
    return saturated(wide + b);
  case Formula::Kind::Subtract:
    return saturated(wide - b);
  case Formula::Kind::Multiply:
    return saturated(wide * b);
  case Formula::Kind::Divide:
    if (b == -1)
      return saturated(-wide);
    return b == 0 ? 0 : a / b;
  case Formula::Kind::Min:
    return std::min(a, b);
  case Formula::Kind::Max:
    return std::max(a, b);
  case Formula::Kind::Less:
    return a < b ? 1 : 0;
  case Formula::Kind::ShiftLeft:
    return saturated(wide << std::clamp<int64_t>(b, 0, 63));
  case Formula::Kind::CeilLog2:
    return a <= 1 ? 0 : static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(a - 1)));
  default:
    return 0;
  }
}

} // namespace attnc
