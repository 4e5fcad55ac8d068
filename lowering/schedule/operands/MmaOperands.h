// What the schedules on mma.sync share. The block's warps act as one warpgroup, and do both the
// loading and the computing.
#ifndef ATTNC_LOWERING_SCHEDULE_OPERANDS_MMAOPERANDS_H
#define ATTNC_LOWERING_SCHEDULE_OPERANDS_MMAOPERANDS_H

#include "lowering/schedule/operands/Pages.h"
#include "lowering/schedule/operands/Quantised.h"

namespace attnc {

/// The columns that an MMA sums over at once, and in all.
struct Depth {
  /// Code grows with the step, and so do the registers of what is read from global memory.
  Depth(const Program &program, int64_t headDim, bool isInShared)
      : step(depthOf(headDim)), all(step) {
    if (headDim > (isInShared && !program.dtype().isF32() ? 256 : 64)) {
      step = program.isQuantised() ? 128 : 64;
      all = llvm::divideCeilSigned(headDim, step) * step;
    }
  }
  int64_t step, all;
};

/// Stages of a matrix's tiles.
class MmaStream {
public:
  MmaStream(KernelBuilder &b, const Program &program, Role matrix, int64_t stages, int64_t rows,
            int64_t columns);

  /// Several heads in one tile, as HeadPacking has them.
  struct Heads {
    Expr count, rowBits;
  };
  /// Starts to fill the stage of a `use`, with zeros after `rows`. Gives the copy's token.
  Value copy(const Expr &use, const Sequence &sequence, const Expr &head, const Expr &firstRow,
             const Expr &rows, const Expr &firstColumn = 0,
             const Heads &heads = {1, HeadPacking::kAllRows}) const;
  /// The same where the program gathers.
  Value gather(const Expr &use, const PagedTile &tile, const Expr &firstColumn) const;
  /// Of V in E4M3: a tile's channels from `firstChannel` on.
  Value copyTransposed(const Expr &use, const Quantised &quantised, const PagedTile &tile,
                       const Expr &firstChannel) const;
  /// sums + weights x the stage, of which the sums take the columns from `firstColumn` on.
  Expr addWeighted(const Expr &sums, const Expr &weights, const Expr &use,
                   const Expr &firstColumn = 0) const;

  Expr stage(const Expr &use) const { return b.i32(use) % stages; }
  Value buffer;

private:
  KernelBuilder &b;
  const Program &program;
  Role matrix;
  int64_t stages;
};

/// The tokens of a stream's copies that are yet to be awaited, oldest first.
class CopiesInFlight {
public:
  CopiesInFlight(KernelBuilder &b, int64_t stages) : b(b) { tokens.reserve(stages + 1); }

  void add(Value token) { tokens.emplace_back(b, token); }
  /// Each thread waits only for its own part.
  void awaitOldest() {
    b.awaitCopies(tokens.front());
    tokens.erase(tokens.begin());
  }
  /// For a loop that adds as many as it awaits.
  SmallVector<Expr *> state() { return llvm::to_vector(llvm::make_pointer_range(tokens)); }

private:
  KernelBuilder &b;
  /// It never outgrows its first allocation, to which `state` points.
  Exprs tokens;
};

/// The rows that a block holds: in shared memory, or read again for each tile.
class MmaHeld {
public:
  MmaHeld(KernelBuilder &b, const Program &program, Role matrix, int64_t rows, bool isInShared);

  Depth depth;
  std::optional<MmaStream> staged;
  Value buffer() const { return staged ? staged->buffer : nullptr; }

  /// The rows x the stream's stage, transposed. `row` counts within the sequence.
  Expr multiply(const Sequence &sequence, const Expr &head, const Expr &row, const Expr &isReal,
                const MmaStream &stream, const Expr &use) const;

private:
  KernelBuilder &b;
  const Program &program;
  Role matrix;
};

/// An item's current tile and the next few, whose copies start early.
class TileQueue {
public:
  TileQueue(KernelBuilder &b, const Plan &plan, const WorkItem &item, int64_t length);

  struct Tile {
    /// After the last tile come some without columns.
    Expr firstColumn, columns, isPartial;
  };
  Tile operator[](int64_t ahead) const;
  /// Makes tile `step` + 1 the current one.
  void advance(const Expr &step);
  SmallVector<Expr *> state();

private:
  KernelBuilder &b;
  const Plan &plan;
  WorkItem item;
  TileCursor cursor;
  /// A first column, plus 1 if the tile is partial; or -1.
  Exprs words;

  Expr take(const Expr &step);
};

} // namespace attnc

#endif
