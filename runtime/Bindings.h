// The part of a call that names the program's own parameters.
#ifndef ATTNC_RUNTIME_BINDINGS_H
#define ATTNC_RUNTIME_BINDINGS_H

#include "runtime/Call.h"

namespace attnc {

struct BindingRules {
  Call::Purpose purpose;
  bool isBackward;
  /// The least sizes of `q_len` and `kv_len`.
  int64_t wholeQ, wholeKv;
};

/// Fills `call.parameters`, after the matrices and lengths have been read.
void readBindings(Call &call, const std::vector<Parameter> &declared, const attnc_call &raw,
                  const BindingRules &rules);
/// Then `call.gradients`, which hold tangents unless they `areGradients`, and must be in `dtype`.
/// For a gradient in f32, a parameter's own 16 bits will do too.
void readLearnedDerivatives(Call &call, const Bundle &bundle, const attnc_call &raw, int32_t dtype,
                            bool areGradients);

} // namespace attnc

#endif
