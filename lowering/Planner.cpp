#include "lowering/Planner.h"

#include "runtime/Architecture.h"
#include "runtime/Error.h"

#include <numeric>

namespace attnc {
namespace {

using tile::kMmaRows;
using tile::kWarpgroupWarps;

constexpr int32_t kMostRows = 256, kMostStages = 8, kMostWarps = 16, kColumnUnit = 16;
constexpr int32_t kRowsPerWarp = kMmaRows / kWarpgroupWarps;

void checkRanges(const Tiles &tiles) {
  auto check = [](int32_t value, const char *name, int32_t unit, int32_t most) {
    if (value < 0 || value > most || value % unit != 0)
      fail(ATTNC_UNSUPPORTED, name, "=", value, " is not possible: on sm_90 it must be ",
           unit > 1 ? concat("a multiple of ", unit, " ") : "", "from ", unit, " to ", most);
  };
  check(tiles.blockM, "BLOCK_M", kMmaRows, kMostRows);
  check(tiles.blockN, "BLOCK_N", kColumnUnit, kMostRows);
  check(tiles.stages, "stages", 1, kMostStages);
  check(tiles.warps, "warps", kWarpgroupWarps, kMostWarps);
  if (tiles.warps && tiles.blockM % (tiles.warps * kRowsPerWarp) != 0)
    fail(ATTNC_UNSUPPORTED, "BLOCK_M=", tiles.blockM, " does not divide among ", tiles.warps,
         " warps: every 4 take a multiple of 64 rows\nnote: --block-m ", tiles.blockM, " --warps ",
         tiles.blockM / kRowsPerWarp, " does");
}

int64_t totalOf(const SharedUse &use) {
  return llvm::sum_of(llvm::make_second_range(use), int64_t{0});
}

/// The largest number that divides every block size by which the mask divides a position; 0 if
/// there is none. Tiles that straddle such blocks would be partial.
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

class Planner {
public:
  Planner(const Program &program, const Architecture &arch)
      : program(program), problem(program.problem), arch(arch),
        headDim(static_cast<int64_t>(problem.getHeadDim())),
        vHeadDim(static_cast<int64_t>(problem.getVHeadDim())) {}

  ForwardConfig plan(const Tiles &wanted) {
    for (int64_t reserve : {comfortableReserve(), kLeastReserve})
      if (std::optional<ForwardConfig> config = search(wanted, reserve))
        return *config;
    refuse(wanted);
  }

private:
  /// Registers for everything but tiles. With the least, a user's choice runs but may spill.
  static constexpr int64_t kLeastReserve = 16;

  const Program &program;
  attn::ProblemOp problem;
  const Architecture &arch;
  int64_t headDim, vHeadDim;

  bool isPlain() const { return !program.score && program.hasShortMask(); }
  int64_t comfortableReserve() const { return isPlain() ? 32 : 44; }

  /// The output, one tile's scores and the previous tile's weights.
  int64_t tileRegisters(const ForwardConfig &config) const {
    int64_t columns = config.tiles.blockN, perRow = vHeadDim + columns + columns / 2;
    if (!program.scoreLoads(attn::Access::Rows).empty())
      perRow += columns;
    if (config.queriesInRegisters)
      perRow += llvm::divideCeilSigned(headDim, 16) * 8;
    return config.teamRows() * perRow / (kWarpgroupWarps * tile::kWarpThreads);
  }

  /// ptxas wants each instruction to fit the registers that the block starts with.
  int64_t productRegisters(const ForwardConfig &config) const {
    return std::max<int64_t>(vHeadDim, config.tiles.blockN) / 2 + 30;
  }

  bool fitsShared(const ForwardConfig &config) const {
    return totalOf(measureHopperForward(program, config)) <= arch.sharedLimitFor(config.residents);
  }

  /// The best way to run exactly these tiles.
  std::optional<ForwardConfig> fit(const Tiles &tiles, int64_t reserve) const {
    // A lone team needs a second block to fill the tensor cores during its softmax.
    for (int32_t residents = tiles.warps == kWarpgroupWarps ? 2 : 1; residents > 0; --residents) {
      for (ForwardConfig config : {ForwardConfig{tiles, residents, 1, true, 512},
                                   {tiles, residents, 2, false, 512},
                                   {tiles, residents, 1, false, 512},
                                   {tiles, residents, 1, false, 256}}) {
        // Beyond small tiles, that is slower than reading them from shared memory.
        if (config.queriesInRegisters && (headDim > 64 || tiles.blockN > 128))
          continue;
        int64_t spare = config.queriesInRegisters ? comfortableReserve() : reserve;
        if (tileRegisters(config) + spare <= config.computingRegisters() &&
            productRegisters(config) <= config.startingRegisters() && fitsShared(config))
          return config;
      }
    }
    return std::nullopt;
  }

  /// Measured on an H200; docs/performance.md has the figures.
  Tiles favourite() const {
    bool isSmall = std::max(headDim, vHeadDim) <= 64;
    // Larger tiles are faster, but waste more along a mask's edges and a sequence's end.
    bool hasEdges = program.mask || program.isPacked();
    Tiles tiles{128, 128, isSmall ? 3 : 2};
    if (!program.score && !hasEdges)
      tiles = isSmall ? Tiles{192, 128, 3} : Tiles{128, 176, 2};
    if (int64_t block = maskBlock(program, attn::kQuery); block % tiles.blockM != 0)
      tiles.blockM = block % 128 == 0 ? 128 : 64;
    return tiles;
  }

  /// `wanted` if given; otherwise the favourite and the smaller values.
  static SmallVector<int32_t> candidates(int32_t wanted, int32_t favourite, int32_t unit) {
    SmallVector<int32_t> values = {wanted ? wanted : favourite};
    while (!wanted && values.back() > unit)
      values.push_back(values.back() - unit);
    return values;
  }

  std::optional<ForwardConfig> search(const Tiles &wanted, int64_t reserve) const {
    Tiles best = favourite();
    int32_t rowUnit = std::max<int32_t>(wanted.warps, kWarpgroupWarps) * kRowsPerWarp;
    int64_t keyBlock = wanted.blockN ? 0 : maskBlock(program, attn::kKey);
    // One stage and narrow tiles are last resorts.
    for (auto [fewestStages, fewestColumns] : {std::pair(2, 48), {2, 0}, {1, 0}}) {
      for (int32_t blockM :
           candidates(wanted.blockM, wanted.warps ? rowUnit : best.blockM, rowUnit)) {
        for (int32_t blockN : candidates(wanted.blockN, best.blockN, kColumnUnit)) {
          if (!wanted.blockN && (blockN < fewestColumns || keyBlock % blockN != 0))
            continue;
          for (int32_t stages : candidates(wanted.stages, best.stages, 1)) {
            if (!wanted.stages && stages < fewestStages)
              continue;
            for (int32_t warps : candidates(wanted.warps, blockM / kRowsPerWarp, kWarpgroupWarps)) {
              if (blockM % (warps * kRowsPerWarp) != 0)
                continue;
              Tiles tiles{blockM, blockN, stages, warps};
              if (std::optional<ForwardConfig> config = fit(tiles, reserve))
                return config;
            }
          }
        }
      }
    }
    return std::nullopt;
  }

  [[noreturn]] void refuse(const Tiles &wanted) const {
    // The user's choice, with the least of whatever was left open.
    ForwardConfig least{wanted, 1, 1, false, 256};
    Tiles &tiles = least.tiles;
    tiles.blockM = wanted.blockM ? wanted.blockM
                                 : std::max<int32_t>(wanted.warps, kWarpgroupWarps) * kRowsPerWarp;
    tiles.warps = wanted.warps ? wanted.warps : tiles.blockM / kRowsPerWarp;
    tiles.blockN = std::max(wanted.blockN, kColumnUnit);
    tiles.stages = std::max(wanted.stages, 1);
    std::string message =
        concat("BLOCK_M=", tiles.blockM, " BLOCK_N=", tiles.blockN, " stages=", tiles.stages);

    if (SharedUse use = measureHopperForward(program, least); totalOf(use) > arch.sharedLimit) {
      message += concat(" needs ", withCommas(totalOf(use)), " bytes of shared memory; sm_",
                        arch.number, " allows ", withCommas(arch.sharedLimit), "\nnote: ");
      constexpr size_t kMatrices = 3;
      for (auto &[title, bytes] : ArrayRef(use).take_front(kMatrices))
        message += concat(title, " ", withCommas(bytes), " + ");
      message += concat("other ", withCommas(totalOf({use.begin() + kMatrices, use.end()})));
    } else {
      std::pair registers(tileRegisters(least) + kLeastReserve, least.computingRegisters());
      if (registers.first <= registers.second)
        registers = {productRegisters(least), least.startingRegisters()};
      message += concat(" warps=", tiles.warps, " needs ", registers.first,
                        " registers for each thread; that many warps can have ", registers.second);
    }

    // Give up as little of the user's choice as possible.
    for (Tiles kept : {Tiles{wanted.blockM, 0, wanted.stages, wanted.warps},
                       Tiles{wanted.blockM, wanted.blockN, 0, 0}, Tiles{wanted.blockM}, Tiles{}}) {
      std::optional<ForwardConfig> config = search(kept, comfortableReserve());
      if (!config)
        continue;
      auto [blockM, blockN, stages, warps] = config->tiles;
      message += concat("\nnote: --block-m ", blockM, " --block-n ", blockN, " --stages ", stages,
                        " --warps ", warps, " fits (",
                        withCommas(totalOf(measureHopperForward(program, *config))), " bytes)");
      break;
    }
    fail(ATTNC_UNSUPPORTED, message);
  }
};

} // namespace

ForwardConfig planForward(const Program &program, int32_t arch, const Tiles &wanted) {
  const Architecture &architecture = Architecture::numbered(arch);
  if (arch != 90)
    fail(ATTNC_UNSUPPORTED, "this release has no schedule for sm_", arch,
         "; it compiles for sm_90");
  attn::ProblemOp problem = program.problem;
  for (uint64_t size : {problem.getHeadDim(), problem.getVHeadDim()}) {
    if (size > kMostRows)
      fail(ATTNC_UNSUPPORTED, "head size ", size, " is not supported; this release's limit is 256");
    if (size % 8 != 0)
      fail(ATTNC_UNSUPPORTED, "head size ", size, " is not a multiple of 8; pad the tensors to ",
           llvm::alignTo(size, 8), " with zeros, as `attnc run` and the Python package do");
  }
  checkRanges(wanted);
  return Planner(program, architecture).plan(wanted);
}

} // namespace attnc
