// What the side-effect-free scalar ops of `arith`, `math` and `attn` compute.
#ifndef ATTNC_SIMULATOR_SCALAROPS_H
#define ATTNC_SIMULATOR_SCALAROPS_H

#include "dialect/Dialects.h"
#include "simulator/Array.h"

namespace attnc::sim {

/// Applies an op to each element. `result` is none of the operands.
using ArrayFunction = std::function<void(Array &result, Operands operands)>;

/// With `keepsDoubles`, a float result is not rounded to its type. Throws for an unknown op.
ArrayFunction scalarOp(Operation *op, bool keepsDoubles = false);

int32_t floatDtype(Type type);
/// Of a value in memory. A bool takes a byte.
int64_t bytesOf(Type type);
Cell loadCell(Type type, const void *address);
void storeCell(Type type, void *address, Cell value);

} // namespace attnc::sim

#endif
