// The reference's model of 8-bit attention.
#ifndef ATTNC_SIMULATOR_QUANTISER_H
#define ATTNC_SIMULATOR_QUANTISER_H

#include "simulator/Operands.h"

namespace attnc::sim {

/// Rounds Q and K, and for fp8 V, as the problem's kernels do. Q and K are left rotated.
void quantise(Matrices &matrices, ModuleOp program, const Bundle &bundle, const Call &call);

/// Rounds the weights of a row's keys to E4M3, as plain attention on those matrices does.
void roundWeights(const Matrices &matrices, const Row &row, MutableArrayRef<double> weights);

} // namespace attnc::sim

#endif
