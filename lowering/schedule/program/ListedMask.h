// The mask of a program with lists for each query, for blocks that are known to be listed.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_LISTEDMASK_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_LISTEDMASK_H

#include "lowering/schedule/program/Logits.h"

namespace attnc {

/// The keys in a listed block.
inline int64_t keysPerBlock(const Program &program) {
  return attn::ProblemOp(program.problem).getListBlockAttr()[1];
}

/// The site, with every block listed as partial.
Site withPartialBlocks(Site site);

/// Whether the mask's bounds show that it hides no key of a block from a query, in any head. The
/// block is then as good as full. `query` and `block` count within the sequence.
Expr maskHoldsThroughout(KernelBuilder &b, const Program &program, const Sequence &sequence,
                         const Expr &query, const Expr &block);

/// The BlockClass of each block in a tile, for each row. A block may be of both kinds.
struct TileClasses {
  static constexpr int64_t kPerWord = 16, kInterleaved = 64;
  /// Among so many single keys, each thread's come together, and so fill one word.
  static Expr interleave(const Expr &key) {
    return (key & -kInterleaved) | (key & 6) << 3 | (key & 56) >> 2 | (key & 1);
  }

  /// They have two bits for each block from the tile's first on, and none beyond. Each is a tile of
  /// one column, or for single keys one of four, with each thread's own word.
  Exprs words;
  /// A power of two, or at least the tile's columns.
  int64_t blockKeys;
  bool mayBePartial;

  /// Has the tile hide its pairs by these. The mask is evaluated only where a block is partial.
  void applyTo(const Program &program, Logits::Tile &tile) const;

private:
  /// `listed` where a pair's block has any of these bits.
  Expr choose(const Pairs &tile, int kinds, const Expr &listed, const Expr &otherwise) const;
};

} // namespace attnc

#endif
