// One Philox draw serves 4 x 4 pairs: those whose positions differ only in bits 0 and 3. A thread
// of an MMA holds half of them, whether its rows are queries or keys.
#include "lowering/schedule/program/Dropout.h"

#include "lowering/schedule/program/Tokens.h"

namespace attnc {
namespace {

constexpr int64_t kMultiplier = 0xD256D193, kSharedBits = 9;
/// A draw's pairs lie within an aligned square of this side.
constexpr int64_t kSquare = 16;

struct Words {
  Expr first, second;
};

Words halvesOf(const Expr &number) { return {number.i32(), (number >> 32).i32()}; }

/// Philox-2x32, of Salmon, Moraes, Dror and Shaw (2011).
Words philox(Words counter, Expr key, int rounds) {
  constexpr int64_t kKeyStep = 0x9E3779B9;
  for (int round = 0; round < rounds; ++round, key = key + kKeyStep) {
    auto [low, high] = halvesOf((counter.first.i64() & UINT32_MAX) * kMultiplier);
    counter = {high ^ key ^ counter.second, low};
  }
  return counter;
}

Dropout::Stream deriveStream(KernelBuilder &b, const Site &site) {
  HostOperand state = b.host[Role::DropoutState];
  auto word = [&](int64_t index, Quantity byValue) {
    return halvesOf(b.loadInput(b.arg64(state.address() + state.stride(0) * index),
                                b.arg32(state.given()) > 0, b.arg64(b.host[byValue])));
  };
  Words seeded = philox(word(0, Quantity::DropoutSeed), site.sequence.index, 10);
  Words offset = word(1, Quantity::DropoutOffset);
  auto [key, salt] =
      philox({seeded.first ^ offset.first, seeded.second ^ offset.second}, site.head, 10);
  return {key, salt};
}

/// The positions must be without their kSharedBits.
Words drawAt(const Dropout::Stream &stream, ArrayRef<Expr> positions) {
  return philox({positions[0], positions[1] ^ stream.salt}, stream.key, 7);
}

/// A pair's number is a point of a shifted lattice, and so uniform in all 32 bits. Only the
/// kSharedBits of `row` and `column` count.
Expr isKept(KernelBuilder &b, const Words &draw, attn::Axis rowAxis, const Expr &row,
            const Expr &column) {
  Expr number = draw.first;
  // In an aligned tile, all factors but the first are constants.
  for (int bit : {1, 8}) {
    for (auto [position, axis] : {std::pair(row, rowAxis), {column, across(rowAxis)}}) {
      uint32_t power = 1;
      for (int exponent = axis == attn::Axis::Q ? bit : 2 * bit; exponent > 0; --exponent)
        power *= kMultiplier;
      number = number * select(unequal(position & bit, 0), b.i32(power), 1);
    }
  }
  return ~within(number + draw.second, b.arg32(b.host[Quantity::DropoutThreshold]));
}

Expr drawAlone(KernelBuilder &b, const Dropout::Stream &stream, const Expr &q, const Expr &kv) {
  return isKept(b, drawAt(stream, {q & ~kSharedBits, kv & ~kSharedBits}), attn::Axis::Q, q, kv);
}

/// Of an order's row.
Expr positionAt(KernelBuilder &b, const Extent &extent, const Expr &row, const Expr &step = {}) {
  return extent.firstToken + tokenAt(b, extent, row, step).index;
}

/// At any positions.
Pairs::Bits drawEachPair(const Pairs &pairs, const Dropout::Stream &stream, int64_t mostColumns) {
  KernelBuilder &b = *pairs.builder;
  return pairs.findBits({}, mostColumns, [&](const Pairs::Element &element) {
    const Site &site = element.site;
    Exprs positions =
        b.host.order
            ? site.ordered(positionAt(b, site.rows(), element.row),
                           positionAt(b, site.columns(), site.columnOrigin, site.columnStep))
            : site.ordered(element.row, element.column);
    return drawAlone(b, stream, positions[0], positions[1]);
  });
}

/// Whether threads can share draws, at least if the tile `isAligned`.
bool mayShareDraws(const Pairs &pairs) {
  return !pairs.builder->host.order && !pairs.rows.site.listed && pairs.columns % kSquare == 0;
}

Expr isAligned(const Pairs &pairs) {
  Expr firstColumn = pairs.rows.site.columns().offset + pairs.firstColumn;
  return equal((pairs.rows.first | firstColumn) % kSquare, 0);
}

/// Gives each pair of an aligned tile the words of its draw.
Exprs drawSquares(const Pairs &pairs, const Dropout::Stream &stream) {
  KernelBuilder &b = *pairs.builder;
  const Site &site = pairs.rows.site;
  // This is the same for both of a thread's rows in a square, so LLVM draws for them only once.
  Expr sharedRow = pairs.rows.first + (b.rows(pairs.rows.count()) & ~kSharedBits);
  Expr sharedColumn =
      site.columns().offset + pairs.firstColumn + Pairs::threadColumns(*pairs.builder);
  Expr steps = b.iota(tile::Index::ColumnStep, pairs.columns, b.mmaLayout());
  Exprs words(2);
  for (int64_t column = 0; column < pairs.columns; column += kSquare) {
    Exprs ofSquare = map({sharedRow, sharedColumn}, [&](ArrayRef<Expr> v) {
      auto [first, second] = drawAt(stream, site.ordered(v[0], v[1] + column));
      return Exprs{first, second};
    });
    for (auto [all, own] : llvm::zip(words, ofSquare)) {
      Expr spread = pairs.spread(own, pairs.columns);
      all = column == 0 ? spread : select(steps < column, all, spread);
    }
  }
  return words;
}

Expr areKept(const Pairs &pairs, Exprs words) {
  KernelBuilder &b = *pairs.builder;
  words.append(
      {b.rows(pairs.rows.count()), b.iota(tile::Index::ColumnStep, pairs.columns, b.mmaLayout())});
  return map(words,
             [&](ArrayRef<Expr> v) {
               return Exprs{isKept(b, {v[0], v[1]}, pairs.rows.site.rowAxis, v[2], v[3])};
             })
      .front();
}

Pairs::Bits draw(const Pairs &pairs, const Dropout::Stream &stream) {
  if (!mayShareDraws(pairs))
    return drawEachPair(pairs, stream, pairs.usualStep());
  auto ofPart = [&](const Pairs &part) { return areKept(part, drawSquares(part, stream)); };
  return pairs.builder->choose(
      isAligned(pairs), [&] { return pairs.packBits(4 * kSquare, ofPart); },
      [&] { return drawEachPair(pairs, stream, kSquare); });
}

} // namespace

Dropout::Stream Dropout::streamOf(KernelBuilder &b, const Program &program, const Site &site) {
  return program.hasDropout() ? deriveStream(b, site) : Stream();
}

Expr Dropout::keeps(KernelBuilder &b, const Site &site, const Expr &q, const Expr &kv) {
  if (!b.host.order)
    return drawAlone(b, deriveStream(b, site), q, kv);
  return drawAlone(b, deriveStream(b, site), positionAt(b, site.sequence.q, q),
                   positionAt(b, site.sequence.kv, kv));
}

Dropout::Dropout(const Program &program, const Pairs &pairs, const Stream &stream) : pairs(pairs) {
  if (!program.hasDropout())
    return;
  KernelBuilder &b = *pairs.builder;
  kept = b.choose(
      equal(b.arg32(b.host[Quantity::DropoutThreshold]), 0), [&] { return pairs.sameBits(true); },
      [&] { return draw(pairs, stream.key.isNull() ? deriveStream(b, pairs.rows.site) : stream); });
}

Dropout Dropout::asFactors(const Program &program, const Pairs &pairs, const Stream &stream) {
  if (!program.hasDropout() || !mayShareDraws(pairs))
    return {program, pairs, stream};
  KernelBuilder &b = *pairs.builder;
  Expr ones = b.splat(b.f32(1), pairs.rows.count(), pairs.columns);
  auto bySquares = [&] {
    return Exprs{select(areKept(pairs, drawSquares(pairs, stream)), ones, 0)};
  };
  auto byPairs = [&] { return Exprs{pairs.keep(drawEachPair(pairs, stream, kSquare), ones, 0)}; };
  Dropout dropout;
  dropout.factors = b.choose(isAligned(pairs), bySquares, byPairs).front();
  return dropout;
}

Expr Dropout::apply(const Expr &tile) const {
  if (!factors.isNull())
    return tile * factors;
  return kept.empty() ? tile : pairs.keep(kept, tile, 0);
}

Expr Dropout::factor(KernelBuilder &b, const Program &program) {
  if (!program.hasDropout())
    return b.f32(1);
  return b.arg32(b.host[Quantity::DropoutScaleBits]).bitcast(b.getF32Type());
}

QuickDropout::QuickDropout(const Program &program, const Pairs &pairs,
                           const Dropout::Stream &stream)
    : program(&program), pairs(pairs), stream(stream) {
  if (!program.hasDropout() || !mayShareDraws(pairs)) {
    drawn = {program, pairs, stream};
    return;
  }
  isWrong = ~isAligned(pairs);
  words = drawSquares(pairs, stream);
}

Expr QuickDropout::apply(const Expr &tile) const {
  return words.empty() ? drawn.apply(tile) : select(areKept(pairs, words), tile, 0);
}

Expr QuickDropout::applyAnywhere(const Expr &tile) const {
  return (words.empty() ? drawn : Dropout(*program, pairs, stream)).apply(tile);
}

} // namespace attnc
