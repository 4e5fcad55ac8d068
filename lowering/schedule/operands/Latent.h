// How the host recognises a latent cache, of which one tile serves as K and as V.
#ifndef ATTNC_LOWERING_SCHEDULE_OPERANDS_LATENT_H
#define ATTNC_LOWERING_SCHEDULE_OPERANDS_LATENT_H

#include "lowering/schedule/program/Program.h"

namespace attnc {

/// 1 if two tensors have the same first element in every row, else 0.
inline Host startAlike(const HostOperand &x, const HostOperand &y) {
  auto differ = [](const Host &one, const Host &other) { return (one < other) + (other < one); };
  Host differences = differ(x.address(), y.address());
  for (int64_t dimension = 0; dimension < 3; ++dimension)
    differences =
        differences + (1 < x.size(dimension)) * differ(x.stride(dimension), y.stride(dimension));
  return differences < 1;
}

/// 1 if V is the first columns of K, else 0.
inline Host valuesAreKeys(const Program &program, Formulas &host) {
  return startAlike(host[Role::K], host[Role::V]) *
         (program.hasTokenScales() ? startAlike(host[Role::KScale], host[Role::VScale]) : 1);
}

} // namespace attnc

#endif
