// From a call's options and shapes to the kernel that serves it. Everything here throws Error.
#ifndef ATTNC_OPTIONS_CHOICE_H
#define ATTNC_OPTIONS_CHOICE_H

#include "options/Options.h"

namespace attnc {

using Sizes = std::span<const int64_t>;

/// Kernels take head sizes in multiples of 8, and zeros change no dot product.
inline int64_t padded(int64_t headDim) { return (headDim + 7) / 8 * 8; }

/// The default follows from the head size before padding.
double scaleOf(const Options &options, int64_t headDim);

bool isPacked(const Options &options);
bool isPaged(const Options &options);
/// Of K's or V's scale, which may be null. Its dimensions are then in the order of K's.
bool isForEachToken(const attnc_value *scale);

/// The order of a matrix's dimensions, as the user gives it.
struct Order {
  /// For Q and the output, or for K and V.
  static Order of(const Options &options, bool ofKeys);

  size_t rank, rows, heads;
  /// Whether an attnc_call takes dimensions 1 and 2 the other way round.
  bool isSwapped;
  const char *text;

  void check(std::string_view name, Sizes shape) const;
};

/// The shape of LSE, given Q's.
std::vector<int64_t> lseShapeOf(const Options &options, Sizes q);

/// For Q, K and V of those shapes, whose ranks have been checked. Of the options, the caller has
/// settled the dtypes, `backward` and the bounds on lengths.
attnc_compile_options chooseKernel(const Options &options, Sizes q, Sizes k, Sizes v);

/// Whether the request's `quantize` is expected to save time, on a GPU of its `arch`. A mask that
/// `mayBeSparse` is taken to hide most keys, and any other half of them.
bool quantisingPays(const Options &options, const attnc_compile_options &request, Sizes q, Sizes k,
                    bool mayBeSparse);

/// Checks the head sizes, and pads them.
void setHeadSizes(attnc_compile_options &request, int64_t headDim, int64_t vHeadDim);

/// Fills in the defaults, and refuses a request that no kernel serves.
attnc_compile_options completed(attnc_compile_options request);

/// Refuses a bundle that was compiled otherwise than the options say. The runtime checks the rest,
/// which it can see in a call.
void checkBundle(const Options &options, const attnc_bundle_info &info, std::string_view name,
                 Spelling spelling);

} // namespace attnc

#endif
