#include "lowering/schedule/program/ListedMask.h"

#include "lowering/passes/Passes.h"

namespace attnc {

Site withPartialBlocks(Site site) {
  ImplicitLocOpBuilder &b = site.sequence.index.builder();
  site.fetch = [&b](attn::FetchOp fetch, ArrayRef<Expr>) {
    return declarationOf(fetch).getInternal()
               ? Expr(int{kPartialBlock}).materialized(b, fetch.getType())
               : Expr();
  };
  return site;
}

Expr maskHoldsThroughout(KernelBuilder &b, const Program &program, const Sequence &sequence,
                         const Expr &query, const Expr &block) {
  // A plan of lists has no summaries.
  if (program.maskReads(attn::kHead) || program.summary(attn::Axis::Q) ||
      program.summary(attn::Axis::Kv))
    return b.boolean(false);
  BlockTable table{.rows = attn::kPositionLimit, .columns = attn::kPositionLimit};
  Site site = withPartialBlocks({sequence, b.i32(0), &table});
  int64_t keys = keysPerBlock(program);
  return map({query, block}, [&](ArrayRef<Expr> v) {
    Expr row = clampPosition(sequence.q.offset + v[0]), first = v[1] * keys;
    Expr last = first + max(min(sequence.kv.length - first, keys) - 1, 0);
    Exprs box = site.pair(site.head, row, sequence.kv.offset + first);
    box.append({row, sequence.kv.offset + last});
    return Exprs{Inliner(b, program, program.maskBounds, site, box).result()};
  })[0];
}

Expr TileClasses::choose(const Pairs &tile, int kinds, const Expr &listed,
                         const Expr &otherwise) const {
  KernelBuilder &b = *tile.builder;
  Exprs inputs = {listed, otherwise, b.iota(tile::Index::ThreadColumn, tile.columns, b.mmaLayout()),
                  b.iota(tile::Index::ColumnStep, tile.columns, b.mmaLayout())};
  for (const Expr &word : words)
    inputs.push_back(blockKeys > 1 ? word
                                   : Expr(b, tile::SpreadOp::create(
                                                 b, listed.tileType().with(word.element()), word)));
  return map(inputs, [&](ArrayRef<Expr> v) {
    // The step is known at compile time, so a thread tests each of its blocks once.
    Expr block = blockKeys > 1 ? v[3] / blockKeys : v[3] / 8 * 2 + v[3] % 2, word;
    for (auto [index, own] : llvm::enumerate(v.take_back(words.size())))
      word = index == 0 ? own : select(equal(block / kPerWord, index), own, word);
    if (blockKeys > 1 && blockKeys < 8)
      word = word >> (v[2] / blockKeys * 2);
    return Exprs{select(unequal(word & (kinds << (block % kPerWord * 2)), 0), v[0], v[1])};
  })[0];
}

void TileClasses::applyTo(const Program &program, Logits::Tile &tile) const {
  tile.hideUnlisted = [classes = *this, &program](const Logits::Tile &pairs, Expr logits,
                                                  double hidden) {
    KernelBuilder &b = *pairs.builder;
    auto holds = [&](const Pairs::Element &element) {
      Exprs pair = element.site.pair(element.head, element.row, clampPosition(element.column));
      return Inliner(b, program, program.mask, withPartialBlocks(element.site), pair).result();
    };
    if (classes.mayBePartial) {
      Expr onlyPartial = b.i32(0);
      for (const Expr &word : classes.words)
        onlyPartial = onlyPartial | (word & ~(word >> 1));
      b.when(b.any(unequal(onlyPartial & 0x55555555, 0)), {&logits}, [&] {
        Pairs rare = pairs;
        rare.rows = pairs.rowsAgain();
        Pairs::Bits bits = rare.findBits({}, program.gathers() ? 16 : rare.usualStep(), holds);
        logits = classes.choose(rare, kFullBlock, logits, rare.keep(bits, logits, hidden));
      });
    }
    return classes.choose(pairs, kPartialBlock | kFullBlock, logits, logits.like(hidden));
  };
}

} // namespace attnc
