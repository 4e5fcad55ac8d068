// The shared memory through which the roles of a backward pass on wgmma work together.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_PIPELINE_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_PIPELINE_H

#include "lowering/schedule/backward/Backward.h"
#include "lowering/schedule/backward/BiasTiles.h"
#include "lowering/schedule/backward/LearnedPasses.h"
#include "lowering/schedule/operands/TileSource.h"
#include "lowering/schedule/work/WorkQueue.h"

namespace attnc {

/// What the consumers need to know of each streamed tile.
class TileHeaders : public Ring {
public:
  TileHeaders(KernelBuilder &b, const Program &program, const BackwardPass &pass);

  /// Above those of Logits. A first column is a multiple of 16, which leaves room for them.
  static constexpr int kHugeFlag = Logits::kFlagsEnd, kFlagsEnd = 16;
  /// The first column plus the flags, and the entry in the PartialBits.
  enum Word : uint8_t { kColumnAndFlags, kBitsEntry, kStats = 4 };

  Expr read(const Expr &use, Word word) const { return b.read(words, first(use) + int{word}); }
  void write(const Expr &value, const Expr &use, Word word) const {
    b.write(value, words, first(use) + int{word});
  }
  /// If queries are streamed.
  ColumnStats stats(const Expr &use) const { return {b, words, first(use) + int{kStats}, columns}; }
  /// Logits::columnLoad, or null. Its values follow the stats, as a single plane.
  attn::FetchOp columnLoad;
  ColumnStats loaded(const Expr &use) const {
    return {b, words, first(use) + size - ColumnStats::planeWords(columns), columns};
  }

private:
  KernelBuilder &b;
  int64_t columns, size;
  Value words;

  Expr first(const Expr &use) const { return slot(use) * size; }
};

struct BackwardPipeline {
  BackwardPipeline(KernelBuilder &b, const Program &program, const BackwardPass &pass);

  WorkQueue queue;
  TileHeaders headers;
  ProgramMemory ofProgram;
  /// As in BackwardPass. Each warpgroup has its own part of what is held.
  SmallVector<TileRing, 2> held, streams;
  /// For dQ, each warpgroup needs every warpgroup's dS.
  std::unique_ptr<Ring> exchanged;
  Value dScores, dqStaging;
  /// In a pass over keys, where the program needs them.
  std::optional<BiasTiles> bias;
  std::optional<SkewedTiles> skewed;
  /// For the epilogue.
  Value staging;
};

/// What the code of each role starts from.
class BackwardRole {
public:
  BackwardRole(KernelBuilder &b, const BackwardWork &work, const BackwardPipeline &shared,
               ScoreGradients &gradients)
      : b(b), work(work), program(work.program), pass(work.pass), plan(work.plan), shared(shared),
        queue(shared.queue), gradients(gradients) {}

protected:
  KernelBuilder &b;
  const BackwardWork &work;
  const Program &program;
  const BackwardPass &pass;
  const Plan &plan;
  const BackwardPipeline &shared;
  const WorkQueue &queue;
  ScoreGradients &gradients;
};

} // namespace attnc

#endif
