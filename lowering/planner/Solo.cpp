// The tiles of the kernels for statistics and for tangents.
#include "lowering/planner/Solo.h"

#include "lowering/planner/Search.h"
#include "runtime/Error.h"

namespace attnc {

constexpr int32_t kFewestKeys = 16, kFewKeys = 32;

/// The widest tile that fits, beside as many blocks as possible. Registers limit both.
static SoloConfig plan(const Program &program, bool hasWgmma, int32_t mostKeys,
                       int32_t mostResidents,
                       int64_t (*sharedBytesOf)(const Program &, const SoloConfig &)) {
  for (auto [stagesQueries, residents] :
       {std::pair(true, mostResidents), {true, 2}, {true, 1}, {false, 1}}) {
    bool onWgmma = hasWgmma && stagesQueries;
    // Portable kernels must load on the GPUs that have the least shared memory too.
    int64_t limit = std::min(program.target.sharedLimitFor(residents),
                             (onWgmma ? program.target : Target(86)).sharedLimit);
    int32_t fewest = residents > 2 ? mostKeys : stagesQueries ? kFewKeys : kFewestKeys;
    for (int32_t keys = mostKeys; keys >= fewest; keys /= 2)
      if (SoloConfig config{keys, stagesQueries, onWgmma, residents};
          sharedBytesOf(program, config) <= limit)
        return config;
  }
  fail(ATTNC_UNSUPPORTED, "head sizes of ", program.headDim(), " and ", program.vHeadDim(),
       " in this dtype leave no room in shared memory for tangents or statistics");
}

/// Whether its score needs more registers for each pair than the products take.
static bool isHeavy(const Program &program) {
  return program.hasTwoResults() || !program.scoreLoads(attn::Access::Rows).empty() ||
         program.dtype().isF32();
}

static bool suitsWgmma(const Program &program) {
  return program.target.has(kWarpSpecialised) && !program.dtype().isF32();
}

SoloConfig planStatistics(const Program &program) {
  return plan(program, suitsWgmma(program), isHeavy(program) ? 64 : 128, program.gathers() ? 2 : 3,
              sharedBytesOfStatistics);
}

/// Two sums, and the tiles of scores and their tangents, share what the score function leaves.
static int32_t mostKeysOfTangents(const Program &program, bool onWgmma) {
  constexpr int64_t kRegistersOfPlain = 208, kMostKeys = 128;
  if (program.weighing() == attn::Weighing::Normalized ||
      (isHeavy(program) && program.vHeadDim() > 64))
    return kFewKeys;
  bool isPlain = program.isSoftmax() && program.score->getOperations().size() <= 2 &&
                 !program.hasDropout() && maskBlock(program, attn::Axis::Kv) == 0;
  if (!isPlain || !onWgmma)
    return 2 * kFewKeys;
  return static_cast<int32_t>(
      std::min(kRegistersOfPlain - tangentSlicesOf(program).width, kMostKeys));
}

SoloConfig planTangents(const Program &program) {
  if (suitsWgmma(program))
    for (int32_t warpgroups : {2, 1})
      for (int32_t keys = mostKeysOfTangents(program, true); keys >= kFewKeys; keys -= kFewestKeys)
        if (SoloConfig config{keys, true, true, 1, 2, warpgroups};
            sharedBytesOfHopperTangents(program, config) <= program.target.sharedLimit)
          return config;
  return plan(program, false, mostKeysOfTangents(program, false), 2, sharedBytesOfMmaTangents);
}

} // namespace attnc
