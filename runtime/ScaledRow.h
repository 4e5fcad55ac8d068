// DeepSeek's row of a latent cache in FP8, which holds its own scales. It has the values in E4M3,
// then an f32 factor for each group of them, and then the key's other columns in 16 bits.
#ifndef ATTNC_RUNTIME_SCALEDROW_H
#define ATTNC_RUNTIME_SCALEDROW_H

#include <cstdint>

namespace attnc {

struct ScaledRow {
  static constexpr int64_t kColumns = 576, kValues = 512, kGroup = 128, kBytes = 656;

  /// The byte at which a value has its factor.
  static auto scaleAt(const auto &column) { return column / kGroup * 4 + kValues; }
  /// The byte of a column that is no value.
  static auto tailAt(const auto &column) { return column * 2 + (kBytes - 2 * kColumns); }
};

} // namespace attnc

#endif
