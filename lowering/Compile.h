// The compiler from end to end. Everything here throws Error.
#ifndef ATTNC_LOWERING_COMPILE_H
#define ATTNC_LOWERING_COMPILE_H

#include "lowering/Request.h"
#include "lowering/Schedule.h"

namespace attnc {

/// Runs only `attn-differentiate`.
void differentiate(ModuleOp program);

/// From a bundle's source and problem to `tile` kernels. With `audits` they also check indices.
Scheduled buildKernels(MLIRContext &context, const Bundle &bundle, const Variant &wanted,
                       bool audits);

struct Compiled {
  Bundle bundle;
  /// What the options ask for: text, or the serialised bundle.
  std::string output;
  bool wasCached = false;
};
Compiled compile(std::string_view source, const attnc_compile_options &options);

} // namespace attnc

#endif
