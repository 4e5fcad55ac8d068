// What the host can prove of a call from its shapes and numbers. Kernels look for the rest.
#ifndef ATTNC_RUNTIME_PROOFS_H
#define ATTNC_RUNTIME_PROOFS_H

#include "runtime/Call.h"

namespace attnc {

/// Refuses a call that is sure to index outside a tensor, and sets the quantities that say which
/// kernels it can do without.
void prove(Call &call, const Variant &variant);

} // namespace attnc

#endif
