// How kernels reach the rows of Q, K, V, the output and their gradients.
#ifndef ATTNC_LOWERING_SCHEDULE_MATRICES_H
#define ATTNC_LOWERING_SCHEDULE_MATRICES_H

#include "lowering/schedule/Program.h"

namespace attnc {

attn::Axis axisOf(Role matrix);

/// Also for LSE. `head` and `row`, which counts within the sequence, may be tiles.
Expr rowAddress(KernelBuilder &b, Role matrix, const Sequence &sequence, const Expr &head,
                const Expr &row);

/// Products take head sizes in multiples of 16, and copies fill the rest with zeros.
inline int64_t depthOf(int64_t headDim) { return llvm::divideCeilSigned(headDim, 16) * 16; }

/// For copies of the stages of `buffer`.
TensorMapOf<Host> describeMatrix(Formulas &host, Role matrix, Value buffer);

/// Copies tiles of a matrix, with zeros past the end of their sequence.
class MatrixSource {
public:
  MatrixSource(KernelBuilder &b, const Program &program, Role matrix, Value buffer);

  /// Where a sequence's first row is in the tensor map.
  Box originOf(const Sequence &sequence, const Expr &head) const;
  void copy(const Ring &ring, const Expr &use, const Box &box, const Expr &producer = 0) const {
    ring.copy(use, map, box, buffer, producer);
  }
  void prefetch(const Box &box) const { box.prefetch(map, buffer); }

private:
  KernelBuilder &b;
  attn::Axis axis;
  bool isPacked;

  Value buffer, map;
};

} // namespace attnc

#endif
