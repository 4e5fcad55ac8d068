#include "lowering/ptx/ThreadEmitter.h"

namespace attnc {

using tile::Combiner;

static Expr combined(Combiner combiner, const Expr &x, const Expr &y) {
  switch (combiner) {
  case Combiner::Add:
    return x + y;
  case Combiner::Max:
    return max(x, y);
  case Combiner::Min:
    return min(x, y);
  case Combiner::Or:
    return x | y;
  }
  llvm_unreachable("all combiners are handled");
}

/// Two interleaved chains hide each other's latency. A product that may contract joins its sum.
static Expr combined(Combiner combiner, ArrayRef<Expr> values) {
  Exprs chains(values.take_front(2));
  for (auto [index, value] : llvm::enumerate(values.drop_front(chains.size()))) {
    Expr &chain = chains[index % 2];
    auto product = Value(value).getDefiningOp<arith::MulFOp>();
    if (combiner == Combiner::Add && product &&
        product.getFastmath() == arith::FastMathFlags::contract)
      chain = fma({value.builder(), product.getLhs()}, {value.builder(), product.getRhs()}, chain);
    else
      chain = combined(combiner, chain, value);
  }
  return chains.size() == 1 ? chains[0] : combined(combiner, chains[0], chains[1]);
}

Expr ThreadEmitter::shuffle(StringRef mode, const Expr &value, const Expr &lanes) {
  if (value.type().isInteger(64)) {
    Expr low = shuffle(mode, value.i32(), lanes), high = shuffle(mode, (value >> 32).i32(), lanes);
    return (high.i64() << 32) | (low.i64() & UINT32_MAX);
  }
  Ptx ptx(b);
  ptx << "shfl.sync." << mode << ".b32 " << Ptx::Out{value.type()} << ", " << value << ", ";
  Expr source = lanes.materialized(b, b.getI32Type());
  if (std::optional<int64_t> constant = source.asConstantInt())
    ptx << *constant;
  else
    ptx << source;
  return (ptx << ", 31, -1;").pinned().front();
}

Expr ThreadEmitter::emitPrefixSum(tile::PrefixSumOp sum) {
  Expr ofGroup = scalar(sum.getTile()), earlier = i32(0);
  for (int64_t lanes = 1; lanes < tile::kWarpThreads; lanes *= 2) {
    Expr ofNeighbours = shuffle("bfly", ofGroup, lanes);
    earlier = earlier + select(unequal(lane & lanes, 0), ofNeighbours, 0);
    ofGroup = ofGroup + ofNeighbours;
  }
  return earlier;
}

Exprs ThreadEmitter::emitReduceRows(tile::ReduceRowsOp reduce) {
  Fragment fragment = fragmentOf(reduce.getTile().getType());
  ArrayRef<Expr> elements = lowered.at(reduce.getTile());
  Exprs rows;
  for (int64_t row = 0; row < fragment.rows; ++row)
    rows.push_back(
        combined(reduce.getCombiner(), elements.slice(row * fragment.columns, fragment.columns)));
  if (reduce.getType().getColumns() == 1)
    for (int64_t lanes : {1, 2})
      for (Expr &row : rows)
        row = combined(reduce.getCombiner(), row, shuffle("bfly", row, lanes));
  return rows;
}

Expr ThreadEmitter::emitReduce(tile::ReduceOp reduce) {
  Combiner combiner = reduce.getCombiner();
  Expr value = combined(combiner, lowered.at(reduce.getTile()));
  if (value.type().isInteger(64) || value.isFloat()) {
    for (int64_t lanes = 1; lanes < tile::kWarpThreads; lanes *= 2)
      value = combined(combiner, value, shuffle("bfly", value, lanes));
    return value;
  }
  Ptx ptx(b);
  if (value.type().isInteger(1))
    ptx << "vote.sync.any.pred ";
  else
    ptx << "redux.sync." << stringifyCombiner(combiner)
        << (combiner == Combiner::Or ? ".b32 " : ".s32 ");
  return (ptx << Ptx::Out{value.type()} << ", " << value << ", -1;").pinned().front();
}

} // namespace attnc
