// How kernels reach the rows of Q, K, V, the output and their gradients.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_MATRICES_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_MATRICES_H

#include "lowering/schedule/builder/Ring.h"
#include "lowering/schedule/program/Program.h"
#include "lowering/schedule/program/Tokens.h"

namespace attnc {

attn::Axis axisOf(Role matrix);
/// Whether it has one f32 for each query, as LSE has.
inline bool isRowValue(Role role) {
  return role == Role::Lse || role == Role::DLse || role == Role::RowBases;
}
/// Those of a quantised Q or K include its padding.
int64_t columnsOf(const Program &program, Role matrix);
/// Of Q, K, V, their tangents or dO, for messages.
StringRef titleOf(Role matrix);

/// The offset of an index, not negative, along one dimension.
Expr bytesAlong(KernelBuilder &b, const HostOperand &tensor, int64_t dimension, const Expr &index);
/// Also for LSE. `head` and `row`, which counts within the sequence, may be tiles. The padding of
/// an order of tokens has the address 0.
Expr rowAddress(KernelBuilder &b, Role matrix, const Sequence &sequence, const Expr &head,
                const Expr &row);
/// The same for an order's row that has been located.
Expr tokenAddress(KernelBuilder &b, Role matrix, const Sequence &sequence, const Expr &head,
                  const Token &token);

/// MMAs take head sizes in multiples of 16, and copies fill the rest with zeros.
inline int64_t depthOf(int64_t headDim) { return llvm::divideCeilSigned(headDim, 16) * 16; }

/// Of Q and K. MMAs of 8-bit numbers take multiples of 32.
inline int64_t depthOf(const Program &program) {
  return program.isQuantised() ? llvm::divideCeilSigned(program.headDim(), 32) * 32
                               : depthOf(program.headDim());
}

/// A result's columns, where they are too many for one warpgroup's registers. Each slice is then a
/// work item of its own, which computes the scores again.
struct Slices {
  Slices(int64_t columns, int64_t widest)
      : columns(columns), count(llvm::divideCeilSigned(columns, widest)),
        width(count == 1 ? depthOf(columns) : llvm::divideCeilSigned(columns, count * 64) * 64) {}

  int64_t columns, count, width;

  /// Rounds a slice to `element`, and stores its `valid` rows in those at `addresses`.
  void store(KernelBuilder &b, Type element, const Expr &slice, const Expr &sums,
             const Expr &addresses, const Expr &valid, Value staging) const;
};

/// Allocates stages of a matrix's tiles. V in E4M3 is transposed.
Value allocateTiles(KernelBuilder &b, const Program &program, Role matrix, int64_t stages,
                    int64_t rows, int64_t columns);

/// 1 or 0. The caller's 8-bit floats need only be aligned to 8 bytes.
Host isAlignedForTma(Formulas &host, Role matrix, Value buffer);
/// For copies of the stages of `buffer`, which must not be made unless the matrix is so aligned.
TensorMapOf<Host> describeMatrix(Formulas &host, Role matrix, Value buffer);

/// A matrix's tensor map. It copies tiles with zeros past the end of their sequence.
class MatrixMap {
public:
  MatrixMap(KernelBuilder &b, const Program &program, Role matrix, Value buffer);

  /// Where a sequence's first row is. The sequence must outlive the box.
  Box originOf(const Sequence &sequence, const Expr &head) const;
  void copy(const Ring &ring, const Expr &use, const Box &box, const Expr &producer = 0) const;
  void prefetch(const Box &box) const;
  /// Gives `body` the tensor map that holds those rows, and their place in it.
  void locate(const Box &box, OnBox body) const;

private:
  KernelBuilder &b;
  Role matrix;
  bool isPacked;
  /// With an order of tokens there is no single map.
  Value map, buffer;
};

} // namespace attnc

#endif
