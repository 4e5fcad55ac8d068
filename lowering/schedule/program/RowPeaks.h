// What is left of an additive mask once it has become a boolean one: each row's largest entry.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_ROWPEAKS_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_ROWPEAKS_H

#include "lowering/schedule/program/Program.h"

namespace attnc {

/// A program with this tensor adds a row's peak to the logits of its visible pairs. A peak is 0, or
/// so low that every such sum rounds to it, which makes the row's weights equal. So main loops add
/// nothing: the forward pass scales such a row's logits to nothing, and the backward pass clamps
/// them at LSE, as it does in all huge rows.
struct RowPeaks {
  /// Of f32 [sequences, queries]. The space keeps it apart from any name that a program can have.
  static constexpr StringLiteral kName = "row peaks";

  static bool exist(const Program &program) {
    return program.parameterIndex(kName) < std::ssize(program.parameters);
  }

  /// `row` counts within the sequence, and may be a tile.
  static Expr load(KernelBuilder &b, const Program &program, const Sequence &sequence,
                   const Expr &row) {
    HostOperand peaks = b.host.parameter(program.parameterIndex(kName));
    Expr first = b.arg64(peaks.address()) + sequence.index.i64() * b.arg64(peaks.stride(0));
    return b.load(first + row.i64() * b.arg64(peaks.stride(1)), row < sequence.q.length, b.f32(0));
  }
};

} // namespace attnc

#endif
