#include "lowering/schedule/program/RowLoads.h"

#include "lowering/schedule/program/Logits.h"

namespace attnc {

using attn::Dependence;

bool indexesBy(attn::FetchOp fetch, int64_t dimension, attn::Argument argument) {
  auto narrow = [](Value x) {
    auto extension = x.getDefiningOp<arith::ExtSIOp>();
    return extension ? extension.getIn() : x;
  };
  auto isOwn = [&](Value x) { return narrow(x) == fetch->getBlock()->getArgument(argument); };
  auto isSize = [&](Value x) {
    if (auto size = x.getDefiningOp<attn::SizeOp>())
      return size.getTensor() == fetch.getTensor() &&
             std::cmp_equal(size.getDimension(), dimension);
    APInt size;
    return matchPattern(x, m_ConstantInt(&size)) &&
           declarationOf(fetch).getConstantSize(dimension) == size.getSExtValue();
  };
  Value index = narrow(fetch.getIndices()[dimension]);
  auto wrap = index.getDefiningOp<arith::SelectOp>();
  if (!wrap)
    return isOwn(index);
  auto test = wrap.getCondition().getDefiningOp<arith::CmpIOp>();
  auto sum = narrow(wrap.getTrueValue()).getDefiningOp<arith::AddIOp>();
  return test && test.getPredicate() == arith::CmpIPredicate::slt && isOwn(test.getLhs()) &&
         matchPattern(test.getRhs(), m_Zero()) && sum && isOwn(sum.getLhs()) &&
         isSize(sum.getRhs()) && isOwn(wrap.getFalseValue());
}

/// The dimension whose index is known to go up by 1 with each column, while the others stay.
static std::optional<int64_t> steppingDimension(attn::FetchOp fetch, attn::Axis rowAxis) {
  ValueRange indices = fetch.getIndices();
  if (rowAxis == attn::Axis::Q)
    return std::ssize(indices) - 1;
  Dependence dependence(*fetch->getBlock());
  auto moves = [&](Value index) { return dependence.any(index, Dependence::OnQuery); };
  int64_t found = llvm::find_if(indices, moves) - indices.begin();
  if (llvm::count_if(indices, moves) != 1 || !indexesBy(fetch, found, attn::kQuery))
    return std::nullopt;
  return found;
}

static Expr strideOf(KernelBuilder &b, const Program &program, attn::FetchOp fetch,
                     int64_t dimension) {
  return b.arg64(b.host.parameter(program.parameterIndex(fetch.getTensor())).stride(dimension));
}

std::pair<Expr, Expr> locateRun(KernelBuilder &b, const Program &program, attn::FetchOp fetch,
                                const Site &site, const Expr &head, const Expr &row,
                                const ColumnRun &run) {
  int64_t dimension = steppingDimension(fetch, site.rowAxis).value_or(0);
  int64_t bytes = declarationOf(fetch).getType().getIntOrFloatBitWidth() / 8;
  Expr stride = strideOf(b, program, fetch, dimension), usable = b.boolean(true);
  Exprs ends;
  for (const Expr &column : {run.first, run.last}) {
    Inliner end(b, program, program.score, site, site.pair(head, row, column));
    usable = usable & end.value(fetch.getInside());
    ends.push_back(end.address(fetch, end.values(fetch.getIndices())));
  }
  if (dimension + 1 < std::ssize(fetch.getIndices()))
    return {ends[0], usable & within(stride, b.i64(INT32_MAX / run.count)) &
                         equal(ends[1] - ends[0], stride * (run.count - 1))};
  return {ends[0], usable & equal(stride, bytes) &
                       equal(ends[1] - ends[0], (run.count - 1) * bytes) &
                       equal(ends[0] & (run.alignment - 1), 0)};
}

/// Where every row lies inside the tensor, its elements need no checks, and along the last
/// dimension they come as whole vectors.
Expr Logits::loadRows(const Tile &tile, attn::FetchOp fetch) const {
  auto gather = [&] {
    return onElements(tile, {}, [&](const Element &element) {
      Inliner score = inliner(program.score, element);
      Expr inside = score.value(fetch.getInside());
      return Exprs{score.loadStored(fetch, inside, score.values(fetch.getIndices()))};
    });
  };
  std::optional<int64_t> dimension = steppingDimension(fetch, rowAxis);
  if (!dimension)
    return gather().front();

  const Rows &rows = tile.rows;
  Type stored = declarationOf(fetch).getType();
  int64_t bytes = stored.getIntOrFloatBitWidth() / 8, columns = tile.columns;
  bool isLast = *dimension + 1 == std::ssize(fetch.getIndices());
  Expr stride = strideOf(b, program, fetch, *dimension);
  Exprs ends = map({rows.head, rows.position, rows.isReal}, [&](ArrayRef<Expr> v) {
    auto [address, usable] =
        locateRun(b, program, fetch, rows.site, v[0], v[1],
                  {tile.positionOf(0), tile.positionOf(columns - 1), columns, 2 * bytes});
    return Exprs{address, v[2] & ~usable};
  });
  auto loadUnchecked = [&] {
    Type type = b.getType<tile::RegType>(rows.count(), columns, stored, b.mmaLayout());
    if (isLast)
      return Exprs{{b, tile::LoadRowsOp::create(b, type, ends[0], rows.isReal, nullptr)}};
    auto offset = [&](tile::Index part) {
      return (b.iota(part, columns, b.mmaLayout()) * stride.i32()).i64() & UINT32_MAX;
    };
    return Exprs{
        b.loadInput(ends[0] + offset(tile::Index::ThreadColumn) + offset(tile::Index::ColumnStep),
                    rows.isReal, Expr(0).materialized(b, stored))};
  };
  return b.choose(b.any(ends[1]), gather, loadUnchecked).front();
}

} // namespace attnc
