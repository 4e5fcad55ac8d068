// A score's load whose index steps with a tile's columns, made for the whole tile at once.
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
  Expr stride =
      b.arg64(b.host.parameter(program.parameterIndex(fetch.getTensor())).stride(*dimension));
  Exprs ends = map({rows.head, rows.position, rows.isReal}, [&](ArrayRef<Expr> v) {
    Expr usable = b.boolean(true);
    Exprs addresses;
    for (int64_t column : {int64_t{0}, columns - 1}) {
      Inliner end(b, program, program.score, rows.site,
                  rows.site.pair(v[0], v[1], tile.positionOf(column)));
      usable = usable & end.value(fetch.getInside());
      addresses.push_back(end.address(fetch, end.values(fetch.getIndices())));
    }
    if (isLast)
      usable = usable & equal(stride, bytes) &
               equal(addresses[1] - addresses[0], (columns - 1) * bytes) &
               equal(addresses[0] & (2 * bytes - 1), 0);
    else
      usable = usable & within(stride, b.i64(INT32_MAX / columns)) &
               equal(addresses[1] - addresses[0], stride * (columns - 1));
    return Exprs{addresses[0], v[2] & ~usable};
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
