// The tiles of the kernels for statistics and for tangents.
#include "lowering/planner/Solo.h"

#include "runtime/Error.h"

namespace attnc {

/// The widest tile that fits, if possible beside a second block. Registers limit it to `mostKeys`.
static SoloConfig plan(const Program &program, int32_t mostKeys,
                       int64_t (*sharedBytesOf)(const Program &, const SoloConfig &)) {
  constexpr int32_t kFewestKeys = 16, kFewKeys = 32;
  bool hasWgmma = program.target.has(Instructions::Wgmma) && !program.dtype().isF32();
  for (auto [stagesQueries, residents] : {std::pair(true, 2), {true, 1}, {false, 1}}) {
    bool onWgmma = hasWgmma && stagesQueries;
    // Portable kernels must load on the GPUs that have the least shared memory too.
    int64_t limit = std::min(program.target.sharedLimitFor(residents),
                             (onWgmma ? program.target : Target(86)).sharedLimit);
    int32_t fewest = stagesQueries ? std::min(kFewKeys, mostKeys) : kFewestKeys / 2;
    for (int32_t keys = mostKeys; keys >= std::max(fewest, kFewestKeys); keys /= 2)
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

SoloConfig planStatistics(const Program &program) {
  return plan(program, isHeavy(program) ? 64 : 128, sharedBytesOfStatistics);
}

SoloConfig planTangents(const Program &program) {
  return plan(program, isHeavy(program) && program.vHeadDim() > 64 ? 32 : 64,
              sharedBytesOfTangents);
}

} // namespace attnc
