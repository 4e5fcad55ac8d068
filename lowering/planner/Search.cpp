#include "lowering/planner/Search.h"

#include "runtime/Error.h"

#include <numeric>

namespace attnc {

using tile::kMmaRows;

const Architecture &architectureFor(const Program &program, int32_t arch) {
  const Architecture &architecture = Architecture::numbered(arch);
  if (arch != 90)
    fail(ATTNC_UNSUPPORTED, "this release has no schedule for sm_", arch,
         "; it compiles for sm_90");
  for (int64_t size : {program.headDim(), program.vHeadDim()}) {
    if (size > kMostRows)
      fail(ATTNC_UNSUPPORTED, "head size ", size, " is not supported; this release's limit is 256");
    if (size % 8 != 0)
      fail(ATTNC_UNSUPPORTED, "head size ", size, " is not a multiple of 8; pad the tensors to ",
           llvm::alignTo(size, 8), " with zeros, as `attnc run` and the Python package do");
  }
  return architecture;
}

void checkRange(int32_t value, const char *name, int32_t unit, int32_t most) {
  if (value < 0 || value > most || value % unit != 0)
    fail(ATTNC_UNSUPPORTED, name, "=", value, " is not possible: on sm_90 it must be ",
         unit > 1 ? concat("a multiple of ", unit, " ") : "", "from ", unit, " to ", most);
}

int64_t maskBlock(const Program &program, attn::Argument position) {
  if (!program.mask)
    return 0;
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

SmallVector<int32_t> candidates(int32_t wanted, int32_t favourite, int32_t unit) {
  SmallVector<int32_t> values = {wanted ? wanted : favourite};
  while (!wanted && values.back() > unit)
    values.push_back(values.back() - unit);
  return values;
}

std::string Needs::explain(const Architecture &arch) const {
  std::string message =
      concat("BLOCK_M=", tiles.blockM, " BLOCK_N=", tiles.blockN, " stages=", tiles.stages);
  if (totalOf(shared) <= arch.sharedLimit) {
    auto [need, limit] = registers > budget.computing()
                             ? std::pair(registers, budget.computing())
                             : std::pair(productRegisters, budget.starting());
    return concat(message, " warps=", tiles.warps, " needs ", need,
                  " registers for each thread; that many warps can have ", limit);
  }
  message += concat(" needs ", withCommas(totalOf(shared)), " bytes of shared memory; sm_",
                    arch.number, " allows ", withCommas(arch.sharedLimit), "\nnote: ");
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
