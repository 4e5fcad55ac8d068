#include "lowering/schedule/backward/BiasTiles.h"

#include "lowering/schedule/backward/LearnedReads.h"

namespace attnc {

using tile::kMmaRows;

Host hasAlignedRows(const HostOperand &tensor, int64_t rank, int64_t elementBytes) {
  auto isAligned = [](const Host &bytes) { return bytes - bytes / 16 * 16 < 1; };
  Host step = tensor.stride(rank - 1);
  Host all = (elementBytes - 1 < step) * (step < elementBytes + 1) * isAligned(tensor.address());
  for (int64_t dimension = 0; dimension + 1 < rank; ++dimension)
    all = all * (-1 < tensor.stride(dimension)) * isAligned(tensor.stride(dimension));
  return all;
}

attn::FetchOp BiasTiles::loadOf(const Program &program) {
  for (attn::FetchOp fetch : program.scoreLoads(attn::Access::Rows))
    if (shapeOf(program, fetch) == ReadShape::Pair && !program.module->hasAttr(attn::kOrderedAttr))
      return fetch;
  return nullptr;
}

bool BiasTiles::isAllOfScore(const Program &program) {
  attn::FetchOp bias = loadOf(program);
  if (!bias || !program.constantSlope())
    return false;
  attn::Dependence dependence(*program.score);
  return llvm::all_of(program.score->getOps<attn::FetchOp>(), [&](attn::FetchOp fetch) {
    return fetch == bias || !dependence.any(fetch, attn::Dependence::OnQuery);
  });
}

BiasTiles::BiasTiles(KernelBuilder &b, const Program &program, const WarpgroupShape &shape)
    : b(b), program(program), fetch(loadOf(program)), warpgroups(shape.warpgroups),
      ring(b, "bias", 1, warpgroups * shape.warps, warpgroups),
      buffer(b.allocate("bias", b.getType<tile::BufferType>(warpgroups, shape.columns, kMmaRows,
                                                            declarationOf(fetch).getType()))) {}

static tile::BufferType typeOf(Value buffer) { return cast<tile::BufferType>(buffer.getType()); }
static int64_t rankOf(attn::FetchOp fetch) { return std::ssize(fetch.getIndices()); }

HostOperand BiasTiles::tensor() const {
  return b.host.parameter(program.parameterIndex(attn::FetchOp(fetch).getTensor()));
}

Host BiasTiles::suitsTma() const {
  int64_t rank = rankOf(fetch);
  // A dimension of size 1 takes any index.
  Host suits = hasAlignedRows(tensor(), rank, typeOf(buffer).getElementBytes()) *
               (1 < tensor().size(rank - 2));
  for (int64_t dimension = 0; dimension < rank; ++dimension)
    suits = suits * (0 < tensor().size(dimension));
  return suits;
}

Expr BiasTiles::isCopied(const Sequence &sequence) const {
  return (b.arg32(suitsTma()) > 0) & (sequence.q.offset >= 0) &
         equal(sequence.kv.offset % (16 / typeOf(buffer).getElementBytes()), 0);
}

Value BiasTiles::tensorMap() const {
  tile::BufferType type = typeOf(buffer);
  Host suits = suitsTma();
  // A map that is never used must still be valid.
  TensorMapOf<Host> layout{select(suits, tensor().address(), b.host[Quantity::WorkspaceAddress]),
                           {1, 1, 1, 1},
                           {type.getPanelColumns(), type.getRows(), 1, 1, 1},
                           {},
                           static_cast<int32_t>(type.getElementBytes())};
  for (int64_t index = 0, last = rankOf(fetch) - 1; index <= last; ++index) {
    layout.sizes[index] = select(suits, tensor().size(last - index), 1);
    if (index > 0)
      layout.strides[index - 1] = suits * tensor().stride(last - index);
  }
  return b.tensorMap(layout);
}

void BiasTiles::copy(const Expr &use, const Site &site, const Expr &firstQuery,
                     const Expr &firstKey) const {
  const Sequence &sequence = site.sequence;
  Inliner score(b, program, program.score, site, {sequence.index, site.head});
  // Outside the tensor, TMA gives zeros as a fetch does.
  auto coordinate = [&](int64_t dimension) {
    if (dimension < 0)
      return b.i32(0);
    Expr index = score.value(attn::FetchOp(fetch).getIndices()[dimension]);
    return select(b.arg32(1 < tensor().size(dimension)) > 0, clamp(index, -1, INT32_MAX).i32(), 0);
  };
  Box box{sequence.q.offset + firstQuery, coordinate(rankOf(fetch) - 3),
          coordinate(rankOf(fetch) - 4)};
  ring.awaitFree(use);
  b.forRange(0, warpgroups, {}, [&](const Expr &warpgroup) {
    Expr key = sequence.kv.offset + firstKey + warpgroup * kMmaRows;
    b.when(
        isCopied(sequence), {},
        [&] { ring.copy(use, tensorMap(), box.from(key), buffer, warpgroup); },
        [&] { ring.publish(use); });
  });
}

Expr BiasTiles::take(const Expr &use, const Logits &logits, const Logits::Tile &tile) const {
  auto fromShared = [&] {
    Type type = b.getType<tile::RegType>(kMmaRows, tile.columns, typeOf(buffer).getElement(),
                                         b.mmaLayout());
    return Exprs{{b, tile::LoadOperandOp::create(b, type, buffer, tile.rows.warpgroup,
                                                 /*transposed=*/true)}};
  };
  auto fromGlobal = [&] {
    Logits::Tile rare = tile;
    rare.rows = tile.rowsAgain();
    return Exprs{logits.loadRows(rare, fetch)};
  };
  ring.awaitFull(use);
  return b.choose(isCopied(tile.rows.site.sequence), fromShared, fromGlobal).front();
}

void BiasTiles::release(const Expr &use) const {
  // Under MMAs, `ldmatrix` can take so long that the next copy would overtake it.
  tile::FenceProxyOp::create(b);
  ring.release(use);
}

} // namespace attnc
