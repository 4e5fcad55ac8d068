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
  struct Origin {
    Expr row, head, batch;
  };
  Origin originOf(const Sequence &sequence, const Expr &head) const;
  void copy(const Ring &ring, const Expr &use, const Origin &origin, const Expr &row,
            const Expr &producer = 0) const;
  void prefetch(const Origin &origin, const Expr &row) const;

private:
  KernelBuilder &b;
  attn::Axis axis;
  bool isPacked;
  Host window;
  Value buffer, map;
};

} // namespace attnc

#endif
