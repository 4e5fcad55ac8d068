// Works out for which pairs a function's result depends on an index that is outside its tensor.
#ifndef ATTNC_LOWERING_PASSES_FINDFAULTS_H
#define ATTNC_LOWERING_PASSES_FINDFAULTS_H

#include "dialect/Dialects.h"

namespace attnc {

/// One index in an `attn.faults`.
struct FaultSite {
  Value index, size, isOutside;
  int32_t cause;
};

/// What `attn-find-faults` does. It gives no sites, and adds nothing, if no index can be outside.
SmallVector<FaultSite> findFaults(ModuleOp module);

} // namespace attnc

#endif
