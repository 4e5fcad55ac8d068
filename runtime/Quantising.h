// What the kernels that quantise and the reference must agree on. docs/precision.md describes it.
#ifndef ATTNC_RUNTIME_QUANTISING_H
#define ATTNC_RUNTIME_QUANTISING_H

#include <cstdint>
#include <numeric>

namespace attnc::quantising {

/// A pair whose score function turns 0 into this or less counts as hidden, as under an additive
/// mask. Its key is still quantised, so a wrong guess costs only time.
constexpr double kHiddenLogit = -8192;

/// A row of Q or K is rotated in spans of columns. Each span has kQuarters interleaved parts, one
/// for each thread of the row, which take kWord columns in turn.
constexpr int64_t kWord = 4, kQuarters = 4;
constexpr int64_t spanOf(int64_t depth) { return std::gcd<int64_t>(depth, 128); }
/// Signs for a part's elements, without which a constant row would end up in one of them.
constexpr bool isNegated(int64_t element) { return (0x78887888U >> element & 1) != 0; }

/// Multiplies by a Hadamard matrix of 1 and -1, whose size is a power of 2.
template <typename Numbers>
void hadamard(Numbers &x) {
  for (size_t stride = 1; stride < x.size(); stride *= 2) {
    for (size_t i = 0; i < x.size(); ++i) {
      if (i & stride)
        continue;
      auto sum = x[i] + x[i + stride];
      x[i + stride] = x[i] - x[i + stride];
      x[i] = sum;
    }
  }
}

/// In a block of so many keys, those that one thread has in a tile of scores share a scale.
constexpr int64_t keysOfBlock(bool isFp8) { return isFp8 ? 128 : 32; }
/// Which of a block's kQuarters scales that is.
template <typename Index>
Index quarterOf(const Index &key) {
  return key / 2 % kQuarters;
}

/// K's mean and V's units come from a sample, which has the last key that is seen in each run of
/// keys. A run is the sequence's length over kSampledKeys, but from 1 to kLongestRun.
constexpr int64_t kSampledKeys = 1024, kLongestRun = 32;

/// The unit of a channel of V, and the size of a key's values, are powers of 2 that bring their
/// largest magnitude to between this and twice this. That leaves room for keys outside the sample.
constexpr double kTopValue = 32;
/// A key's values keep the size 1 if their largest, in units, is at least this and fits E4M3.
constexpr double kSmallValue = 1;
constexpr double kLeastSize = 0x1p-48, kLargestSize = 0x1p100;

} // namespace attnc::quantising

#endif
