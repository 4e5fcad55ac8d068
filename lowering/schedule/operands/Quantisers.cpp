#include "lowering/schedule/operands/Quantisers.h"

#include "lowering/schedule/operands/Pages.h"

namespace attnc {

using quantising::kWord;

void Quantisers::addKernel(const Twine &name, const Host &units,
                           function_ref<void(KernelBuilder &, Expr)> body, bool isByWarps) {
  KernelBuilder b(module, name.str(), host);
  // Left alone, ptxas keeps few loads in flight.
  b.kernel.setResidents(2);
  variant.requirements.push_back(
      {units.in(host), int64_t{1} << 30, "pieces to quantise; the limit is 2^30"});
  if (isByWarps)
    addWarpRole(b, "piece", units, [&](const Expr &unit, const Expr &) { body(b, unit); });
  else
    b.role("piece", 1, kWarpsPerBlock, std::nullopt, [&](const Expr &) {
      b.joinChain();
      body(b, b.blockId());
    });
  variant.kernels.push_back(
      b.finish(Kernel::Stage::Attention, isByWarps ? ceilDiv(units, kWarpsPerBlock) : units, true));
}

Expr Quantisers::addressOf(KernelBuilder &b, Role matrix, const Sequence &sequence,
                           const Expr &head, const Expr &row, const Expr &isReal) const {
  if (matrix == Role::Q || !program.isPaged())
    return rowAddress(b, matrix, sequence, head, row);
  auto [page, inPage] = locateKey(b, sequence, row, isReal);
  return select(isInCache(b, page), addressInPage(b, matrix, page, head, inPage),
                Expr(b, tile::NanRowOp::create(b)));
}

Exprs Quantisers::loadWord(KernelBuilder &b, Role matrix, const Expr &row, const Expr &word,
                           const Expr &isReal) const {
  int64_t bits = program.isE4m3(matrix) ? 8 : 16;
  Expr loaded =
      b.loadInput(row + (word * (kWord * bits / 8)).i64(), isReal & (word < wordsOf(matrix)),
                  Expr(0).materialized(b, b.getIntegerType(kWord * bits)));
  return map({loaded}, [&](ArrayRef<Expr> v) {
    Exprs floats;
    for (int64_t i = 0; i < kWord; ++i) {
      Expr element = v[0] >> i * bits;
      floats.push_back(bits == 8 ? fromFloat8(element, program.storedType(matrix))
                                 : element.to(b.getI16Type()).bitcast(program.dtype()).f32());
    }
    return floats;
  });
}

Exprs Quantisers::loadColumns(KernelBuilder &b, const Quantised::Columns &columns,
                              const Sequence &sequence, const Expr &kvHead, const Expr &word) {
  Expr address = columns.at(b, sequence.index, kvHead) + (word * (4 * kWord)).i64();
  Exprs floats;
  for (int64_t offset : {0, 8}) {
    Expr pair = b.load(address + offset, word < columns.width / kWord, b.i64(0));
    for (const Expr &half : {pair, pair >> 32})
      floats.push_back(half.i32().bitcast(b.getF32Type()));
  }
  return floats;
}

Expr Quantisers::joined(ArrayRef<Expr> pieces, Type type) {
  unsigned bits = pieces[0].element().getIntOrFloatBitWidth();
  Expr all = 0;
  for (auto [index, piece] : llvm::enumerate(pieces))
    all = all | (piece.to(type) & llvm::maxUIntN(bits)) << index * bits;
  return all;
}

Expr Quantisers::unitOf(const Expr &largest) {
  Expr exponent = largest.bitcast(largest.builder().getI32Type()) & 0x7F800000;
  return exponent.bitcast(largest.element()) * (1 / quantising::kTopValue);
}

Expr Quantisers::inverseOf(const Expr &unit) {
  return (0x7F000000 - unit.bitcast(unit.builder().getI32Type())).bitcast(unit.element());
}

void addQuantisers(ModuleOp module, const Quantised &quantised, Formulas &host, Regions &workspace,
                   Variant &variant) {
  const Program &program = quantised.program;
  Quantisers kernels{module, quantised, program, host, workspace, variant};
  if (!program.isQuantised()) {
    if (program.isE4m3(Role::Q))
      kernels.addWidenedQueries();
    return;
  }
  Host keys = quantised.keySequences * host[Quantity::KvHeads] * quantised.keyRows;
  variant.requirements.push_back(
      {keys.in(host), int64_t{1} << 30, "rows of K to quantise; the limit is 2^30"});
  if (quantised.seen.rowBytes > 0)
    kernels.addSeenKeys();
  kernels.addColumnTotals();
  kernels.addRows(Role::K);
  kernels.addRows(Role::Q);
}

} // namespace attnc
