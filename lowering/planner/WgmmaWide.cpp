#include "lowering/planner/WgmmaWide.h"

#include "lowering/planner/Search.h"

namespace attnc {

/// More would leave the scoring warpgroup too few registers.
constexpr int32_t kMostKeys = 64, kMostStages = 4;

static std::optional<ForwardConfig> fit(const Program &program, int32_t keys, int32_t wantedStages,
                                        bool isLatent) {
  // A latent tile in 8 bits waits as bytes, and is widened just before its use.
  bool widens = isLatent && program.widens(Role::K);
  for (int32_t stages : candidates(wantedStages, kMostStages, 1)) {
    for (int32_t stagingBytes : {512, 256}) {
      ForwardConfig config{
          .schedule = &kWgmmaWideForward,
          .tiles = {tile::kMmaRows, keys, widens ? 1 : stages, 2 * tile::kWarpgroupWarps},
          .stagingBytes = stagingBytes,
          .byteStages = widens ? stages : 0,
          .isLatent = isLatent};
      if (totalOf(config.measure(program)) <= program.target.sharedLimitFor(1))
        return config;
    }
  }
  return std::nullopt;
}

static std::optional<ForwardConfigs> search(const Program &program, const Tiles &wanted) {
  int64_t keyBlock = wanted.blockN ? 0 : maskBlock(program, attn::Axis::Kv);
  for (int32_t keys : candidates(wanted.blockN, kMostKeys, kColumnUnit)) {
    std::optional<ForwardConfig> general = fit(program, keys, wanted.stages, false);
    if (keys > kMostKeys || keyBlock % keys != 0 || !general || !allows(wanted, general->tiles))
      continue;
    ForwardConfigs configs{*general};
    // With one stage, a latent tile could not load while another is in use.
    if (std::optional<ForwardConfig> latent = fit(program, keys, 0, true);
        latent && latent->tiles.stages + latent->byteStages > 1 &&
        program.vHeadDim() <= program.headDim())
      (program.hasScaledRows() ? configs.general : configs.forLatent.emplace()) = *latent;
    return configs;
  }
  return std::nullopt;
}

bool suitsWgmmaWide(const Program &program, const Tiles &wanted) {
  // Only a latent tile leaves room for stages of bytes.
  if (program.is8Bit(Role::K) && program.headDim() <= program.vHeadDim())
    return false;
  return program.vHeadDim() > ForwardConfig().widestSlice && !program.dtype().isF32() &&
         program.isSoftmax() && !program.isQuantised() && !program.is8Bit(Role::Q) &&
         search(program, wanted);
}

ForwardConfigs planWgmmaWide(const Program &program, const Tiles &wanted) {
  return search(program, wanted).value_or(ForwardConfigs());
}

} // namespace attnc
