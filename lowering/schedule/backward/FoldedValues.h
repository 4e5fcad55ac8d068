// Where V is the first columns of K, the caller may give the same view of dK as dV, and then gets
// the sum of the two there. Kernels see a dV in the workspace, which a last one adds to dK. So any
// of them may put terms of dV in dK's sums instead, and save their atomics.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_FOLDEDVALUES_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_FOLDEDVALUES_H

#include "lowering/schedule/program/Matrices.h"

namespace attnc {

class FoldedValues {
public:
  /// From here on, `host` has dV where kernels are to write it.
  FoldedValues(const Program &program, Formulas &host, Regions &workspace);

  /// Whether the program has such calls, and 1 if this is one.
  bool isPossible;
  Host isFolded = 0;

  void addKernel(ModuleOp module, Formulas &host, std::vector<Kernel> &kernels) const;

private:
  const Program &program;
};

} // namespace attnc

#endif
