#include "lowering/schedule/program/ScoreTables.h"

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

Exprs ScoreTables::operandsOf(attn::FetchOp fetch, const Expr &word, Inliner &score) const {
  Slice slice = slices.lookup(fetch);
  HostOperand tensor = b.host.parameter(program.parameterIndex(fetch.getTensor()));
  Expr inside = word < slice.words, rest = word;
  Exprs operands(slice.sizes.size() + 1);
  for (int64_t dimension = std::ssize(slice.sizes) - 1; dimension >= 0; --dimension) {
    Expr &index = operands[dimension + 1];
    if (int64_t size = slice.sizes[dimension]) {
      index = (rest % size).i64();
      rest = rest / size;
    } else {
      index = score.value(fetch.getIndices()[dimension]);
      Expr extent = b.arg64(tensor.size(dimension));
      inside = inside & (within(index, extent) | equal(extent, 1));
    }
  }
  operands[0] = inside;
  return operands;
}

void ScoreTables::fill(const Expr &slot, const Site &site) const {
  for (auto [fetch, slice] : slices) {
    Inliner score(b, program, program.score, site, {site.sequence.index, site.head});
    auto copyWords = [&](const Expr &first) {
      Expr word = min(first + b.lanes(b.threads()), slice.words);
      Exprs operands = operandsOf(fetch, word, score);
      Expr value = score.load(fetch, operands[0], ArrayRef(operands).drop_front());
      b.write(value.isFloat() ? value.bitcast(b.getI32Type()) : value.i32(), memory,
              slot * slotWords + slice.offset + word);
    };
    b.forRange(0, slice.words + 1, {}, copyWords, b.threads());
  }
}

Expr ScoreTables::wordOf(attn::FetchOp fetch, ArrayRef<Expr> operands) const {
  Slice slice = slices.lookup(fetch);
  Expr word = b.i32(0);
  for (auto [size, index] : llvm::zip(slice.sizes, operands.drop_front()))
    if (size > 0)
      word = word * size + index.i32();
  return select(operands[0], word, slice.words);
}

Expr ScoreTables::read(const Expr &slot, attn::FetchOp fetch, ArrayRef<Expr> operands) const {
  if (!slices.contains(fetch))
    return {};
  Expr bits =
      b.read(memory, slot * slotWords + slices.lookup(fetch).offset + wordOf(fetch, operands));
  return fetch.getType().isF32() ? bits.bitcast(fetch.getType()) : bits.to(fetch.getType());
}

} // namespace attnc
