#include "lowering/schedule/program/RowProducts.h"

namespace attnc {

// Any order of columns will do, so each thread loads 8 bytes and a quad a whole sector.
Exprs dotRows(KernelBuilder &b, const Program &program, int64_t columns, ArrayRef<Expr> addresses,
              const Expr &isReal, ArrayRef<size_t> others) {
  int64_t perWord = 8 / program.elementBytes(), bits = 8 * program.elementBytes();
  int64_t words = columns / perWord,
          atOnce = std::min<int64_t>(llvm::divideCeilSigned(words, 8) * 8, 64);
  Exprs inputs = {isReal, b.iota(tile::Index::ThreadColumn, atOnce, b.mmaLayout()),
                  b.iota(tile::Index::ColumnStep, atOnce, b.mmaLayout())};
  inputs.append(addresses.begin(), addresses.end());
  Exprs totals(others.size(), b.splat(b.f32(0), isReal.tileType().getRows(), 4));
  auto addProducts = [&](const Expr &first) {
    Exprs products = map(inputs, [&](ArrayRef<Expr> v) {
      Expr ofThread = first + v[1] / 2, step = v[2] + v[2] % 2 * 3;
      Expr isLoaded = words % atOnce == 0 ? v[0] : v[0] & (ofThread + step < words);
      Exprs loaded = llvm::map_to_vector<4>(v.take_back(addresses.size()), [&](const Expr &start) {
        return b.loadInput(start + (ofThread * 8).i64() + (step * 8).i64(), isLoaded, b.i64(0));
      });
      Exprs sums(others.size(), b.f32(0));
      for (int64_t index = 0; index < perWord; ++index) {
        auto element = [&](const Expr &word) {
          return (word >> (bits * index)).to(b.getIntegerType(bits)).bitcast(program.dtype()).f32();
        };
        for (auto [sum, other] : llvm::zip(sums, others))
          sum = fma(element(loaded[0]), element(loaded[other]), sum);
      }
      return sums;
    });
    for (auto [total, own] : llvm::zip(totals, products))
      total = total + b.reduceRows(tile::Combiner::Add, own, 4);
  };
  b.forRange(0, words, llvm::to_vector(llvm::make_pointer_range(totals)), addProducts, atOnce);
  for (Expr &total : totals)
    total = b.reduceRows(tile::Combiner::Add, total);
  return totals;
}

} // namespace attnc
