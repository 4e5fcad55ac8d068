#include "lowering/schedule/program/Dropout.h"

#include "lowering/schedule/program/Tokens.h"

namespace attnc {
namespace {

struct Words {
  Expr first, second;
};

Words halvesOf(const Expr &number) { return {number.i32(), (number >> 32).i32()}; }

/// Philox-2x32, of Salmon, Moraes, Dror and Shaw (2011).
Words philox(Words counter, Expr key, int rounds) {
  constexpr int64_t kMultiplier = 0xD256D193, kKeyStep = 0x9E3779B9;
  for (int round = 0; round < rounds; ++round, key = key + kKeyStep) {
    auto [low, high] = halvesOf((counter.first.i64() & UINT32_MAX) * kMultiplier);
    counter = {high ^ key ^ counter.second, low};
  }
  return counter;
}

/// What a head of a sequence draws from.
Words streamOf(KernelBuilder &b, const Site &site) {
  HostOperand state = b.host[Role::DropoutState];
  auto word = [&](int64_t index, Quantity byValue) {
    return halvesOf(b.loadInput(b.arg64(state.address() + state.stride(0) * index),
                                b.arg32(state.given()) > 0, b.arg64(b.host[byValue])));
  };
  Words seeded = philox(word(0, Quantity::DropoutSeed), site.sequence.index, 10);
  Words offset = word(1, Quantity::DropoutOffset);
  return philox({seeded.first ^ offset.first, seeded.second ^ offset.second}, site.head, 10);
}

Expr isKept(KernelBuilder &b, const Words &stream, const Expr &q, const Expr &kv) {
  return ~within(philox({q, kv ^ stream.second}, stream.first, 7).first,
                 b.arg32(b.host[Quantity::DropoutThreshold]));
}

/// Of an order's row.
Expr positionAt(KernelBuilder &b, const Extent &extent, const Expr &row, const Expr &step = {}) {
  return extent.firstToken + tokenAt(b, extent, row, step).index;
}

} // namespace

Expr Dropout::keeps(KernelBuilder &b, const Site &site, const Expr &q, const Expr &kv) {
  if (!b.host.order)
    return isKept(b, streamOf(b, site), q, kv);
  return isKept(b, streamOf(b, site), positionAt(b, site.sequence.q, q),
                positionAt(b, site.sequence.kv, kv));
}

Dropout::Dropout(const Program &program, const Pairs &pairs) : pairs(pairs) {
  if (!program.hasDropout())
    return;
  KernelBuilder &b = *pairs.builder;
  Expr threshold = b.arg32(b.host[Quantity::DropoutThreshold]);
  auto draw = [&] {
    Words stream = streamOf(b, pairs.rows.site);
    return pairs.findBits({}, pairs.usualStep(), [&](const Pairs::Element &element) {
      const Site &site = element.site;
      Exprs positions =
          b.host.order
              ? site.ordered(positionAt(b, site.rows(), element.row),
                             positionAt(b, site.columns(), site.columnOrigin, site.columnStep))
              : site.ordered(element.row, element.column);
      return isKept(b, stream, positions[0], positions[1]);
    });
  };
  kept = b.choose(equal(threshold, 0), [&] { return pairs.sameBits(true); }, draw);
}

Expr Dropout::factor(KernelBuilder &b, const Program &program) {
  if (!program.hasDropout())
    return b.f32(1);
  return b.arg32(b.host[Quantity::DropoutScaleBits]).bitcast(b.getF32Type());
}

} // namespace attnc
