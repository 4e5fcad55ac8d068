// The gradient of a learned t[..., q, kv], such as a pair bias that a batch shares.
//
// A block holds a tile of the gradient in registers, and computes dS again for each sequence and
// head that reads it. That takes two MMAs for a tile, but no atomics, and the order is fixed.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_LEARNEDPAIRS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_LEARNEDPAIRS_H

#include "lowering/schedule/backward/RowStats.h"
#include "lowering/schedule/work/Plan.h"

namespace attnc {

/// Divides the gradient into tiles, and each tile's steps into parts.
class PairTiles {
public:
  /// Takes the start of `scratch` for sums that are not yet complete.
  PairTiles(const Program &program, attn::FetchOp read, Regions &scratch, Formulas &host);

  static constexpr int64_t kRows = 2 * tile::kMmaRows;
  attn::FetchOp read;
  int64_t columns;
  /// A ticket is one part of one tile. The parts take turns at the steps.
  Host count, parts, steps;

  struct Tile {
    /// Along the dimensions before the last two.
    Exprs indices;
    Expr firstRow, firstColumn;
  };
  Tile locate(KernelBuilder &b, const Expr &number) const;

  /// A tile of pairs. Its first query and key count within the sequence, and may be negative.
  struct Step {
    Sequence sequence;
    Expr head, firstQuery, firstKey;
    /// Whether any of them is real and reads the gradient's tile.
    Expr counts;
  };
  /// `step` may be a tile.
  Step stepOf(KernelBuilder &b, const Tile &tile, const Expr &step) const;

  /// For a warpgroup's block of a ticket's sums.
  void store(KernelBuilder &b, const Expr &ticket, const Expr &row, int64_t column,
             const Expr &sums, Value staging) const;
  /// Adds up what `store` has left in the workspace, in the calls where it does that.
  Kernel buildJoiningKernel(ModuleOp module) const;

private:
  const Program &program;
  Formulas &host;
  HostOperand tensor, gradient;
  int64_t leading;
  /// By query and by key: 1 if that dimension has one element, which all positions share.
  std::array<Host, 2> isShared;
  /// The sequences, heads, tiles of queries and tiles of keys that a tile's steps run through.
  std::array<Host, 4> ranges;
  Host isJoined, partials;

  /// The dimension whose index is this argument itself.
  std::optional<int64_t> dimensionOf(attn::Argument argument) const;
  Expr rowAddressOf(KernelBuilder &b, const Tile &tile, const Expr &row) const;
  Expr partialRow(KernelBuilder &b, const Expr &ticket, const Expr &row) const;
};

/// `plan` is by keys.
Kernel buildPairKernel(ModuleOp module, const Program &program, const PairTiles &tiles,
                       const Plan &plan, const Deltas &deltas, Formulas &host);

} // namespace attnc

#endif
