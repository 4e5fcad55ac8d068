// Element types, and their conversion on the host.
#ifndef ATTNC_RUNTIME_DTYPE_H
#define ATTNC_RUNTIME_DTYPE_H

#include "attnc/runtime.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace attnc {

inline bool isDtype(int64_t dtype) { return dtype >= ATTNC_BF16 && dtype <= ATTNC_F64; }

inline const char *dtypeName(int32_t dtype) {
  constexpr std::array kNames = {
      "an unknown dtype", "bf16", "f16", "f32", "bool", "i32", "i64", "f64"};
  return kNames[isDtype(dtype) ? dtype : 0];
}

inline int64_t dtypeBytes(int32_t dtype) {
  constexpr std::array kBytes = {1, 2, 2, 4, 1, 4, 8, 8};
  return kBytes[isDtype(dtype) ? dtype : 0];
}

inline float bf16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline float f16ToFloat(uint16_t bits) {
  uint32_t magnitude = (bits & 0x7FFFU) << 13;
  float value = (bits & 0x7C00) == 0x7C00 ? std::bit_cast<float>(magnitude | 0x7F800000)
                                          : std::bit_cast<float>(magnitude) * 0x1p112F;
  return bits & 0x8000 ? -value : value;
}

/// Rounds to the nearest value of a float dtype, ties to even.
inline double roundTo(int32_t dtype, double x) {
  if (dtype != ATTNC_BF16 && dtype != ATTNC_F16)
    return dtype == ATTNC_F32 ? static_cast<float>(x) : x;
  bool half = dtype == ATTNC_F16;
  // Adding and subtracting 2^52 units in the last place lets the hardware do the rounding.
  auto binade = std::bit_cast<double>(std::bit_cast<uint64_t>(x) & 0x7FF0000000000000);
  double shift = half ? std::clamp(binade, 0x1p-14, 0x1p16) * 0x1p42
                      : std::clamp(binade, 0x1p-126, 0x1p128) * 0x1p45;
  double rounded = std::abs(x) + shift - shift;
  return std::copysign(rounded >= (half ? 0x1p16 : 0x1p128) ? HUGE_VAL : rounded, x);
}

/// The bits of `x` rounded to bf16 or f16.
inline uint16_t toHalfBits(int32_t dtype, double x) {
  auto rounded = static_cast<float>(roundTo(dtype, x));
  auto bits = std::bit_cast<uint32_t>(rounded);
  if (std::isnan(rounded))
    return 0x7FFF;
  if (dtype == ATTNC_BF16)
    return bits >> 16;
  uint32_t magnitude = std::bit_cast<uint32_t>(std::abs(rounded) * 0x1p-112F) >> 13;
  return (bits >> 16 & 0x8000) | std::min(magnitude, 0x7C00U);
}

template <typename T>
T loadAs(const void *address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
void storeAs(void *address, T value) {
  std::memcpy(address, &value, sizeof value);
}

inline double loadFloat(int32_t dtype, const void *address) {
  if (dtypeBytes(dtype) == 2)
    return (dtype == ATTNC_BF16 ? bf16ToFloat : f16ToFloat)(loadAs<uint16_t>(address));
  return dtype == ATTNC_F32 ? loadAs<float>(address) : loadAs<double>(address);
}

inline void storeFloat(int32_t dtype, void *address, double value) {
  if (dtypeBytes(dtype) == 2)
    storeAs(address, toHalfBits(dtype, value));
  else if (dtype == ATTNC_F32)
    storeAs(address, static_cast<float>(value));
  else
    storeAs(address, value);
}

/// Kernels and formulas hold addresses as integers.
inline char *pointerTo(int64_t address) { return std::bit_cast<char *>(address); }
inline int64_t addressOf(const void *pointer) { return std::bit_cast<int64_t>(pointer); }

} // namespace attnc

#endif
