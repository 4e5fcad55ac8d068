// Scalar code on tiles. A `tile.map` holds no loops, so those move out and carry whole tiles: a
// thread then runs each loop once, and a step's loads serve all of its elements.
#include "dialect/Expr.h"
#include "dialect/attn/Dependence.h"

namespace attnc {
namespace {

using Body = function_ref<Exprs(ArrayRef<Expr>)>;

/// The shape to which `domain` and the tiles among `values` broadcast. Null if there are none.
tile::RegType domainOf(ArrayRef<Expr> values, tile::RegType domain = {}) {
  for (const Expr &value : values)
    if (tile::RegType type = value.tileType())
      domain = !domain ? type
                       : domain.with(std::max(domain.getRows(), type.getRows()),
                                     std::max(domain.getColumns(), type.getColumns()));
  return domain;
}

Exprs mapOver(ImplicitLocOpBuilder &b, tile::RegType domain, ArrayRef<Expr> inputs, Body body);

/// Copies scalar ops to where `outer` stands for `inner`, and gives `results` in at least the shape
/// of `domain`.
Exprs replay(ImplicitLocOpBuilder &b, tile::RegType domain, ArrayRef<Operation *> ops,
             ValueRange inner, ArrayRef<Expr> outer, ValueRange results) {
  return mapOver(b, domainOf(outer, domain), outer, [&](ArrayRef<Expr> elements) {
    IRMapping mapping;
    mapping.map(inner, unwrap(elements));
    for (Operation *op : ops)
      b.clone(*op, mapping);
    return llvm::map_to_vector<4>(results,
                                  [&](Value v) { return Expr(b, mapping.lookupOrDefault(v)); });
  });
}

/// Computes a value of a map's body before the map, from only the `tiles` that it needs.
Expr computeOutside(ImplicitLocOpBuilder &b, Block &body, ArrayRef<Value> tiles, Value value) {
  if (value.getParentBlock() != &body)
    return {b, value};
  SmallVector<Operation *> ops = attn::sliceOf(body, value);
  DenseSet<Value> used = {value};
  for (Operation *op : ops)
    used.insert_range(op->getOperands());
  SmallVector<Value> inner;
  Exprs outer;
  for (auto [argument, tile] : llvm::zip(body.getArguments(), tiles)) {
    if (used.contains(argument)) {
      inner.push_back(argument);
      outer.emplace_back(b, tile);
    }
  }
  return replay(b, {}, ops, inner, outer, value).front();
}

/// Emits the first loop of a map's body before the map, and gives its results.
ValueRange loopOutside(ImplicitLocOpBuilder &b, ArrayRef<Value> tiles, scf::ForOp loop) {
  SmallVector<Value> inputs = attn::inputsOf(loop);
  Exprs outer = llvm::map_to_vector<4>(
      inputs, [&](Value input) { return computeOutside(b, *loop->getBlock(), tiles, input); });
  tile::RegType domain = domainOf(outer);
  Exprs first = replay(b, domain, {}, inputs, outer, loop.getInitArgs());
  auto copy = scf::ForOp::create(b, outer[0], outer[1], outer[2], unwrap(first),
                                 [](OpBuilder &, Location, Value, ValueRange) {});

  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToEnd(copy.getBody());
  llvm::append_range(inputs, loop.getBody()->getArguments());
  outer.append(wrap(b, copy.getBody()->getArguments()));
  SmallVector<Operation *> ops(llvm::make_pointer_range(loop.getBody()->without_terminator()));
  scf::YieldOp::create(b, unwrap(replay(b, domain, ops, inputs, outer, loop.getYieldedValues())));
  return copy.getResults();
}

Exprs mapOver(ImplicitLocOpBuilder &b, tile::RegType domain, ArrayRef<Expr> inputs, Body body) {
  if (!domain)
    return body(inputs);
  auto block = std::make_unique<Block>();
  SmallVector<Value> tiles;
  auto elementOf = [&](const Expr &input) -> Expr {
    if (!input.tileType())
      return input;
    tiles.push_back(input);
    return {b, block->addArgument(input.element(), b.getLoc())};
  };
  Exprs elements = llvm::map_to_vector<4>(inputs, elementOf);

  SmallVector<Type> types;
  {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToEnd(block.get());
    Exprs results = body(elements);
    for (const Expr &result : results)
      types.push_back(domain.with(result.type()));
    tile::YieldOp::create(b, unwrap(results));
  }
  for (scf::ForOp loop : llvm::make_early_inc_range(block->getOps<scf::ForOp>())) {
    Exprs results = wrap(b, loopOutside(b, tiles, loop));
    loop->replaceAllUsesWith(unwrap(llvm::map_to_vector<4>(results, elementOf)));
    loop.erase();
  }
  auto op = tile::MapOp::create(b, types, tiles);
  op.getCode().push_back(block.release());
  return wrap(b, op.getOutputs());
}

} // namespace

Exprs map(ArrayRef<Expr> inputs, function_ref<Exprs(ArrayRef<Expr>)> body) {
  return mapOver(inputs.front().builder(), domainOf(inputs), inputs, body);
}

} // namespace attnc
