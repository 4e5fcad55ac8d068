#include "lowering/planner/Tiny.h"

#include "lowering/schedule/tiny/SharedGradients.h"
#include "runtime/Error.h"

namespace attnc {
namespace {

using tile::kWarpRows;

/// A group that fills its own diagonals needs one of the last 8 named barriers.
constexpr int64_t kMostGroups = 8;
constexpr int64_t kMostRegisters = 255;

class TinyPlanner {
public:
  TinyPlanner(const Program &program, Direction direction, int64_t length)
      : program(program), direction(direction), length(length),
        isForward(direction == Direction::Forward),
        // Only stages of one panel follow each other as wgmma needs.
        mayTakeWgmma(program.target.has(Instructions::Wgmma) &&
                     std::max(program.headDim(), program.vHeadDim()) <= 64) {}

  /// Either has no residents if it cannot be used.
  TinyConfig withWholeRows() const {
    bool takesWgmma = mayTakeWgmma && length % tile::kMmaRows == 0;
    TinyConfig config{length, takesWgmma, length / (takesWgmma ? tile::kMmaRows : kWarpRows),
                      length};
    // Most sequences of a packed batch would leave much of a long row empty.
    bool isShort = length <= (program.isPacked() ? 32 : kMostGroups * kWarpRows);
    config.residents = isShort ? residentsOf(config) : 0;
    TinyConfig twice = config;
    twice.slots = 2;
    return takesRuns(program, config, direction) && residentsOf(twice) == config.residents ? twice
                                                                                           : config;
  }

  TinyConfig inParts() const {
    int64_t tiles = length / kWarpRows, rounds = llvm::divideCeilSigned(tiles, kMostGroups);
    TinyConfig config{length, mayTakeWgmma && length > tile::kMmaRows,
                      llvm::divideCeilSigned(tiles, rounds), 64};
    if (config.takesWgmma)
      config.groups = isForward ? 2 : 1;
    else if (!isForward)
      config.columns = 32;
    while (config.columns >= length)
      config.columns /= 2;
    config.residents = config.columns >= kWarpRows ? residentsOf(config) : 0;
    // A lone block needs more warps to keep the tensor cores busy.
    if (config.takesWgmma && !isForward && config.residents == 1)
      config.groups = warpsFor(registersOf(config)) / tile::kWarpgroupWarps;

    int64_t warps = config.warps() * config.residents;
    bool isRoomy = config.takesWgmma && warps <= 8 && !program.score && !program.hasDropout();
    config.keyColumns = std::min<int64_t>(config.columns, isRoomy ? 64 : 32);
    // In a packed batch, most sequences would then end in several narrow tiles.
    if (isRoomy && !isForward && !program.isPacked() && !program.mask && config.residents > 1 &&
        length > 128)
      config.columns = 128;
    config.keepsKeys = config.takesWgmma && warps <= 12;
    return config;
  }

  /// With groups of query heads, dK and dV stay in registers from one head to the next.
  int64_t gqaResidentsOf(const TinyConfig &config) const {
    int64_t held = config.hasWholeRows() ? (program.headDim() + program.vHeadDim()) * 5 / 16 : 16;
    return std::max<int64_t>(residentsOf(config, held), 1);
  }

private:
  const Program &program;
  Direction direction;
  int64_t length;
  bool isForward, mayTakeWgmma;

  /// What a thread needs if it is not to spill much.
  int64_t registersOf(const TinyConfig &config) const {
    constexpr int64_t kAddresses = 32;
    int64_t scores = config.columns / 2, first = depthOf(program.headDim()) / 2,
            second = depthOf(program.vHeadDim()) / 2, bias = 0;
    for (attn::FetchOp fetch : program.scoreLoads(attn::Access::Rows))
      bias += scores * declarationOf(fetch).getType().getIntOrFloatBitWidth() / 32;
    // ptxas widens a bias that serves several sequences.
    if (bias > 0 && takesRuns(program, config, direction))
      bias = scores;
    if (isForward && config.hasWholeRows())
      return kAddresses + std::max(scores, scores / 2 + second) + 2 * bias;
    if (isForward)
      return kAddresses + scores + first / 2 + second + bias;
    int64_t tiles = (program.constantSlope() ? 2 : 3) + std::ssize(learnedReadsOf(program.score));
    return kAddresses + tiles * scores +
           (config.hasWholeRows() ? 2 * bias + std::max(first, second) / 2 : bias + first + second);
  }

  /// On one multiprocessor, whose four schedulers each have their own registers.
  int64_t warpsFor(int64_t registers) const {
    constexpr int64_t kSchedulers = 4, kMostWarps = 32;
    int64_t perWarp = llvm::divideCeilSigned(registers, 8) * 8 * tile::kWarpThreads;
    return std::min(program.target.registers / kSchedulers / perWarp * kSchedulers, kMostWarps);
  }

  /// 0 if it does not fit. `more` are further registers.
  int64_t residentsOf(const TinyConfig &config, int64_t more = 0) const {
    constexpr int64_t kMostResidents = 16;
    int64_t registers = registersOf(config) + more;
    int64_t bytes = totalOf(measureTiny(program, config, direction));
    // A portable bundle must load on the GPUs that have the least shared memory too.
    const Target &target = program.target;
    if (registers > kMostRegisters ||
        bytes > (target.has(Instructions::Wgmma) ? target : Target(86)).sharedLimit)
      return 0;
    int64_t residents = std::min(warpsFor(registers) / config.warps(), kMostResidents);
    while (residents > 1 && bytes > target.sharedLimitFor(static_cast<int32_t>(residents)))
      --residents;
    return residents;
  }
};

/// Longer sequences fill the general kernels' tiles, whose pipeline and plan then win. That comes
/// sooner in the forward pass, where those have no other kernels around them, and for programs that
/// are costly to evaluate three times. Measured on an H200.
bool losesToGeneral(const Program &program, Direction direction, const TinyConfig &config) {
  bool isLong = config.length > 128, isWide = program.headDim() + program.vHeadDim() > 128;
  if (isLong && config.residents < 2 && !config.takesWgmma)
    return true;
  if (program.isPacked() || config.length <= 96)
    return false;
  if ((readsPairs(program.mask) || readsPairs(program.score)) &&
      !takesRuns(program, config, direction))
    return true;
  if (direction == Direction::Forward)
    return isLong || (isWide && !program.score);
  return isLong &&
         (program.score || program.hasDropout() || (program.mask && config.residents < 2));
}

} // namespace

TinyConfig planTiny(const Program &program, Direction direction, int64_t length) {
  if (!program.isSoftmax() || program.sinkReadsQuery() || program.givesMaxScores())
    fail(ATTNC_UNSUPPORTED, "no kernel for tiny sequences serves this program");
  bool learns = direction == Direction::Backward && !learnedReadsOf(program.score).empty();
  TinyPlanner planner(program, direction, length);
  TinyConfig best = planner.withWholeRows();
  // Without a second block, nothing would compute while the first one loads.
  if (!learns && best.residents < 2)
    if (TinyConfig inParts = planner.inParts(); inParts.residents > best.residents)
      best = inParts;
  if (best.residents == 0 || losesToGeneral(program, direction, best) ||
      (learns && !SharedGradients::serve(program)))
    fail(ATTNC_UNSUPPORTED, "no kernel for tiny sequences serves this pass");
  best.gqaResidents = planner.gqaResidentsOf(best);
  return best;
}

} // namespace attnc
