// The gradients of what a score has learned, where all sequences read the same elements. A warp
// sums the terms of its pairs in registers over a block's sequences, and leaves them in the
// workspace. A small kernel then adds those to the LearnedSums.
#ifndef ATTNC_LOWERING_SCHEDULE_TINY_SHAREDGRADIENTS_H
#define ATTNC_LOWERING_SCHEDULE_TINY_SHAREDGRADIENTS_H

#include "lowering/schedule/backward/LearnedSums.h"
#include "lowering/schedule/tiny/TinyBlock.h"

namespace attnc {

class SharedGradients {
public:
  /// Whether each learned read of the score has one element for each head and pair of positions.
  static bool serve(const Program &program);

  SharedGradients(const Program &program, const TinyConfig &config, const TinyGrid &grid,
                  Formulas &host, Regions &workspace);

  LearnedSums learned;

  /// A tile for each read.
  Exprs zeros(KernelBuilder &b) const;
  /// `gradients` are those of the tile's logits.
  void add(Exprs &sums, const Logits &logits, const Logits::Tile &tile, const Expr &qk,
           const Expr &gradients) const;
  /// Of a block whose first sequence is the current one.
  void store(KernelBuilder &b, const TinyBlock &block, const Expr &queryHead,
             ArrayRef<Expr> sums) const;

  void addKernel(ModuleOp module, std::vector<Kernel> &kernels) const;

private:
  const Program &program;
  Formulas &host;
  SmallVector<Operation *> reads;
  int64_t rows, length;
  /// The sums of so many blocks lie at this address, as [block, head, read, query, key].
  Host blocks, address;

  Expr addressOf(KernelBuilder &b, const Expr &block, const Expr &head, size_t read,
                 const Expr &pair) const;
  void addRun(KernelBuilder &b, const Expr &firstBlock, const Expr &endBlock, const Expr &head,
              const Expr &pair) const;
};

} // namespace attnc

#endif
