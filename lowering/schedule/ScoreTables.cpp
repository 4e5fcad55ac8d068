#include "lowering/schedule/ScoreTables.h"

namespace attnc {

ScoreTables::ScoreTables(KernelBuilder &b, const Program &program, int64_t slots)
    : b(b), program(program) {
  using attn::Dependence;
  for (attn::FetchOp fetch : program.scoreLoads(attn::Access::Table)) {
    Dependence dependence(*program.score);
    Slice slice{slotWords, 1};
    for (auto [dimension, index] : llvm::enumerate(fetch.getIndices())) {
      bool varies =
          dependence.any(index, Dependence::OnQuery | Dependence::OnKey | Dependence::OnScore);
      slice.sizes.push_back(varies ? declarationOf(fetch).getConstantSize(dimension).value_or(0)
                                   : 0);
      slice.words *= std::max<int64_t>(slice.sizes.back(), 1);
    }
    slotWords += slice.words + 1;
    slices[fetch] = slice;
  }
  if (slotWords > 0)
    memory = b.words("tables", slots * slotWords);
}

void ScoreTables::fill(const Expr &slot, const Site &site) const {
  for (auto [fetch, slice] : slices) {
    Inliner score(b, program, program.score, site, {site.sequence.index, site.head});
    HostOperand tensor = b.host.parameter(program.parameterIndex(fetch.getTensor()));
    auto copyWords = [&](const Expr &first) {
      Expr word = min(first + b.lanes(), slice.words), inside = word < slice.words, rest = word;
      Exprs indices(slice.sizes.size());
      for (int64_t dimension = std::ssize(indices) - 1; dimension >= 0; --dimension) {
        Expr &index = indices[dimension];
        if (int64_t size = slice.sizes[dimension]) {
          index = (rest % size).i64();
          rest = rest / size;
        } else {
          index = score.value(fetch.getIndices()[dimension]);
          inside = inside & within(index, b.arg64(tensor.size(dimension)));
        }
      }
      Expr value = score.load(fetch, inside, indices);
      b.write(value.isFloat() ? value.bitcast(b.getI32Type()) : value.i32(), memory,
              slot * slotWords + slice.offset + word);
    };
    b.forRange(0, slice.words + 1, {}, copyWords, tile::kWarpThreads);
  }
}

Expr ScoreTables::read(const Expr &slot, attn::FetchOp fetch, ArrayRef<Expr> operands) const {
  const auto *found = slices.find(fetch);
  if (found == slices.end())
    return {};
  const Slice &slice = found->second;
  Expr word = b.i32(0);
  for (auto [size, index] : llvm::zip(slice.sizes, operands.drop_front()))
    if (size > 0)
      word = word * size + index.i32();
  Expr bits =
      b.read(memory, slot * slotWords + slice.offset + select(operands[0], word, slice.words));
  return fetch.getType().isF32() ? bits.bitcast(fetch.getType()) : bits.to(fetch.getType());
}

} // namespace attnc
