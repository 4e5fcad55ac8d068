// The compiler from end to end. Everything here throws Error.
#ifndef ATTNC_LOWERING_COMPILE_H
#define ATTNC_LOWERING_COMPILE_H

#include "lowering/Request.h"
#include "lowering/Schedule.h"

namespace attnc {

/// A bundle's program with its `attn.faults`, and perhaps its slopes.
OwningOpRef<ModuleOp> parseForReference(MLIRContext &context, const Bundle &bundle,
                                        bool differentiates);

/// From a bundle's source and problem to `tile` kernels.
Scheduled buildKernels(MLIRContext &context, const Bundle &bundle, const Variant &wanted);

struct Compiled {
  Bundle bundle;
  /// What the options ask for: text, or the serialised bundle.
  std::string output;
  bool wasCached = false;
};
Compiled compile(std::string_view source, const attnc_compile_options &options);

} // namespace attnc

#endif
