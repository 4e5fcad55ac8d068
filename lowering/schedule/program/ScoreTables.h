// Shared-memory copies of the small table slices that a score function gathers from.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_SCORETABLES_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_SCORETABLES_H

#include "lowering/schedule/program/Program.h"

namespace attnc {

/// Each slot of the work ring has its own copies, since a slice follows the sequence and the head.
class ScoreTables {
public:
  ScoreTables(KernelBuilder &b, const Program &program, int64_t slots);

  void fill(const Expr &slot, const Site &site) const;
  /// `operands` are the fetch's, inlined. Null if it is not one of the tables.
  Expr read(const Expr &slot, attn::FetchOp fetch, ArrayRef<Expr> operands) const;

  /// A slice's elements are numbered, and one more word stands for all outside the tensor.
  int64_t wordsOf(attn::FetchOp fetch) const { return slices.lookup(fetch).words + 1; }
  Expr wordOf(attn::FetchOp fetch, ArrayRef<Expr> operands) const;
  /// The reverse. `score` knows the sequence and the head.
  Exprs operandsOf(attn::FetchOp fetch, const Expr &word, Inliner &score) const;

private:
  struct Slice {
    /// Its first word in a slot. A word of 0 follows it, for indices outside the tensor.
    int64_t offset, words;
    /// For each dimension, its size in the slice; 0 if its index is the same for a whole tile.
    SmallVector<int64_t> sizes;
  };

  KernelBuilder &b;
  const Program &program;
  llvm::MapVector<attn::FetchOp, Slice> slices;
  int64_t slotWords = 0;
  Value memory;
};

} // namespace attnc

#endif
