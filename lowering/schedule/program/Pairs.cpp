#include "lowering/schedule/program/Pairs.h"

#include "lowering/schedule/program/Tokens.h"

#include <numeric>

namespace attnc {

static Expr bitOf(const Expr &columnStep) { return 1 << (columnStep / 4 + columnStep % 2); }

Expr Pairs::threadColumns(KernelBuilder &b) {
  return b.reduceRows(tile::Combiner::Or, b.iota(tile::Index::ThreadColumn, 8, b.mmaLayout()), 4);
}

Expr Pairs::spread(const Expr &words, int64_t count) const {
  tile::RegType type = words.tileType();
  return {*builder, tile::SpreadOp::create(*builder, type.with(type.getRows(), count), words)};
}

Exprs Pairs::map(ArrayRef<Expr> extras, function_ref<Exprs(const Element &)> body) const {
  Exprs inputs = {rows.head, rows.position, rows.isReal,
                  builder->iota(tile::Index::ThreadColumn, columns, builder->mmaLayout()),
                  builder->iota(tile::Index::ColumnStep, columns, builder->mmaLayout())};
  inputs.append(extras.begin(), extras.end());
  return attnc::map(inputs, [&](ArrayRef<Expr> v) {
    Site site = rows.site;
    if (site.listed) {
      const ListedKeys &listed = *rows.site.listed;
      Expr step = v[3] + v[4];
      site.columnStep = v[4];
      site.fetch = [&](attn::FetchOp fetch, ArrayRef<Expr>) {
        if (!declarationOf(fetch).getInternal())
          return Expr();
        return listed.classAt(v[0], v[1] - site.rows().offset, firstColumn, step)
            .to(fetch.getType());
      };
      return body({site, listed.headAt ? listed.headAt(firstColumn, step) : v[0], v[1],
                   site.columns().offset + listed.keyAt(firstColumn, step), v[2],
                   step < listed.slots - firstColumn, v[3], v.take_back(extras.size())});
    }
    Expr ofThread = firstColumn + v[3];
    site.columnOrigin = site.columns().offset + ofThread;
    site.columnStep = v[4];
    return body({site, v[0], v[1], site.columnOrigin + site.columnStep, v[2],
                 site.columnStep < site.columns().length - ofThread, v[3],
                 v.take_back(extras.size())});
  });
}

Pairs::Bits Pairs::sameBits(bool value) const {
  return Bits(llvm::divideCeilSigned(columns, kColumnsPerWord),
              builder->splat(builder->i32(value ? -1 : 0), rows.count(), 4));
}

/// `bitsOf` gives each pair of a part its own bit, or 0.
static Pairs::Bits collect(const Pairs &pairs, int64_t mostColumns,
                           function_ref<Expr(const Pairs &part)> bitsOf) {
  KernelBuilder &b = *pairs.builder;
  Pairs::Bits words = pairs.sameBits(false);
  Pairs part = pairs;
  for (auto [index, word] : llvm::enumerate(words)) {
    int64_t first = static_cast<int64_t>(index) * Pairs::kColumnsPerWord;
    int64_t count = std::min(pairs.columns - first, Pairs::kColumnsPerWord);
    part.columns = std::gcd<int64_t>(count, mostColumns);
    auto addPart = [&](const Expr &column) {
      part.firstColumn = pairs.firstColumn + first + column;
      word = word | (b.reduceRows(tile::Combiner::Or, bitsOf(part), 4) << (column / 4));
    };
    b.forRange(0, count, {&word}, addPart, part.columns);
  }
  return words;
}

Pairs::Bits Pairs::findBits(ArrayRef<Expr> extras, int64_t mostColumns,
                            function_ref<Expr(const Element &)> test) const {
  return collect(*this, mostColumns, [&](const Pairs &part) {
    auto bit = [&](const Element &element) {
      return Exprs{select(test(element), bitOf(element.site.columnStep), 0)};
    };
    return part.map(extras, bit).front();
  });
}

Pairs::Bits Pairs::packBits(int64_t mostColumns, function_ref<Expr(const Pairs &)> test) const {
  return collect(*this, mostColumns, [&](const Pairs &part) {
    Expr steps = builder->iota(tile::Index::ColumnStep, part.columns, builder->mmaLayout());
    return select(test(part), bitOf(steps), 0);
  });
}

Pairs::Bits Pairs::findVisible(ArrayRef<Expr> extras, int64_t mostColumns,
                               function_ref<Expr(const Element &)> test) const {
  KernelBuilder &b = *builder;
  if (!b.host.hasRaggedOrder)
    return findBits(extras, mostColumns, test);
  Pairs inGrids = *this;
  inGrids.rows.site.isInGrids = true;
  return b.choose(
      isInGrid(b, rows.site.rows(), rows.first) & isInGrid(b, rows.site.columns(), firstColumn),
      [&] { return inGrids.findBits(extras, mostColumns, test); },
      [&] { return findBits(extras, 8, test); });
}

Expr Pairs::keep(const Bits &bits, const Expr &tile, double otherwise) const {
  Exprs inputs = {tile, builder->iota(tile::Index::ColumnStep, columns, builder->mmaLayout())};
  for (const Expr &word : bits)
    inputs.push_back(spread(word, columns));
  return attnc::map(inputs,
                    [&](ArrayRef<Expr> v) {
                      Expr word = select(v[1] < kColumnsPerWord, v[2], v.back());
                      return Exprs{select(unequal(word & bitOf(v[1] % kColumnsPerWord), 0), v[0],
                                          otherwise)};
                    })
      .front();
}

} // namespace attnc
