#include "lowering/planner/Search.h"

#include "lowering/order/Order.h"
#include "lowering/schedule/program/Logits.h"
#include "runtime/Error.h"

#include <numeric>

namespace attnc {

using tile::kMmaRows;

bool allows(const Tiles &wanted, const Tiles &tiles) {
  return llvm::all_of(
      std::array{&Tiles::blockM, &Tiles::blockN, &Tiles::stages, &Tiles::warps},
      [&](auto field) { return wanted.*field == 0 || wanted.*field == tiles.*field; });
}

Tiles oriented(attn::Axis axis, Tiles tiles) {
  if (axis == attn::Axis::Kv)
    std::swap(tiles.blockM, tiles.blockN);
  return tiles;
}

SmallVector<BackwardPass> kindsOverKeys(const Program &program, const BackwardSchedule &schedule) {
  using attn::Axis;
  SmallVector<BackwardPass> kinds = {{Axis::Kv, true, true}, {Axis::Kv, true, false}};
  // Atomic sums of dQ depend on their order, and most learned terms need a pass over queries.
  if (!attn::ProblemOp(program.problem).getDeterministic() &&
      !learnedRouteOf(program, &schedule).needsQueryPass() && !program.dtype().isF32())
    kinds.insert(kinds.begin(), {Axis::Kv, true, true, true});
  return kinds;
}

int64_t liveTiles(const Program &program, const BackwardPass &pass) {
  LearnedRoute route = learnedRouteOf(program, pass.schedule);
  // Terms that have a slope of their own keep the scores alive.
  bool keepsScores =
      !route.inGeneral.empty() || (!program.constantSlope() && route.startsWithQueries() &&
                                   !(pass.holdsKeys() && route.byKeys.empty()));
  int64_t tiles = !pass.givesFirst ? 1 : keepsScores ? 3 : 2;
  tiles += program.hasTwoResults() ? 1 : 0;
  for (attn::FetchOp fetch : program.scoreLoads(attn::Access::Rows)) {
    // On wgmma these are one value for each held key, or come from shared memory.
    bool isLight = pass.schedule == &kWgmmaBackward &&
                   (pass.holdsKeys() ? llvm::is_contained({ReadShape::Key, ReadShape::Pair},
                                                          shapeOf(program, fetch))
                                     : fetch == Logits::columnLoad(program, attn::Axis::Q));
    tiles += isLight ? 0 : 1;
  }
  return tiles;
}

int64_t maskBlock(const Program &program, attn::Axis axis) {
  attn::Argument position = axis == attn::Axis::Q ? attn::kQuery : attn::kKey;
  if (!program.mask)
    return 0;
  if (isOrdered(program.module))
    return TokenOrder::kBrickRows;
  attn::Dependence dependence(*program.mask);
  unsigned other = (attn::Dependence::OnQuery | attn::Dependence::OnKey) ^ (1U << position);
  int64_t common = 0;
  for (Operation &op : *program.mask) {
    APInt constant;
    if (!isa<arith::ShRSIOp, arith::DivSIOp>(op) ||
        !matchPattern(op.getOperand(1), m_ConstantInt(&constant)) ||
        !dependence.any(op.getOperand(0), 1U << position) ||
        dependence.any(op.getOperand(0), other))
      continue;
    int64_t block = isa<arith::DivSIOp>(op) ? constant.getSExtValue()
                                            : int64_t{1} << constant.getLimitedValue(30);
    // Blocks of thousands lose little at their edges.
    if (block > 0 && block <= 2048 && block % kMmaRows == 0)
      common = std::gcd(common, block);
  }
  return common;
}

bool hasOneEdge(const Program &program) {
  if (!program.mask)
    return true;
  attn::Dependence dependence(*program.mask);
  int edges = 0;
  for (Operation &op : program.mask->without_terminator()) {
    Value result = op.getResult(0);
    if (!dependence.any(result, attn::Dependence::OnQuery) ||
        !dependence.any(result, attn::Dependence::OnKey))
      continue;
    if (isa<arith::CmpIOp>(op))
      ++edges;
    else if (!isa<arith::AddIOp, arith::SubIOp, arith::ExtSIOp, arith::OrIOp>(op))
      return false;
  }
  return edges <= 1;
}

SmallVector<int32_t> candidates(int32_t wanted, int32_t favourite, int32_t unit) {
  SmallVector<int32_t> values = {wanted ? wanted : favourite};
  while (!wanted && values.back() > unit)
    values.push_back(values.back() - unit);
  return values;
}

std::string Needs::explain(const Target &target) const {
  std::string message =
      concat("BLOCK_M=", tiles.blockM, " BLOCK_N=", tiles.blockN, " stages=", tiles.stages);
  if (totalOf(shared) <= target.sharedLimit)
    return concat(message, " warps=", tiles.warps, " needs ", registers,
                  " registers for each thread; that many warps can have ", registerLimit);
  message += concat(" needs ", withCommas(totalOf(shared)), " bytes of shared memory; sm_",
                    target.number, " allows ", withCommas(target.sharedLimit), "\nnote: ");
  int64_t other = 0;
  for (const auto &[title, bytes] : shared) {
    if (llvm::is_contained<StringRef, StringRef>({"Q", "K", "V", "dO"}, title))
      message += concat(title, " ", withCommas(bytes), " + ");
    else
      other += bytes;
  }
  return concat(message, "other ", withCommas(other));
}

std::string suggestion(const char *prefix, const Tiles &tiles, const SharedUse &shared) {
  return concat("\nnote: ", prefix, "block-m ", tiles.blockM, " ", prefix, "block-n ", tiles.blockN,
                " ", prefix, "stages ", tiles.stages, " ", prefix, "warps ", tiles.warps, " fits (",
                withCommas(totalOf(shared)), " bytes)");
}

} // namespace attnc
