#include "runtime/Architecture.h"
#include "runtime/Bundle.h"

namespace attnc {

std::vector<int32_t> Bundle::archs() const {
  std::vector<int32_t> found;
  for (const Variant &variant : variants)
    if (std::ranges::find(found, variant.arch) == found.end())
      found.push_back(variant.arch);
  return found;
}

attnc_bundle_info Bundle::describe(int32_t arch) const {
  attnc_bundle_info info{.format_version = version,
                         .arch = arch,
                         .dtype = problem.dtype,
                         .head_dim = problem.headDim,
                         .v_head_dim = problem.vHeadDim,
                         .packed = problem.packed,
                         .list_block_q = problem.listBlockQ,
                         .list_block_kv = problem.listBlockKv,
                         .shared_limit = Architecture::numbered(arch).sharedLimit,
                         .parameter_count = static_cast<int32_t>(parameters.size()),
                         .dropout = problem.dropout,
                         .backward = problem.backward,
                         .deterministic = problem.deterministic,
                         .arch_count = static_cast<int32_t>(archs().size()),
                         .paged = problem.paged,
                         .decode = problem.decode,
                         .quantize = problem.quantize,
                         .q_dtype = problem.qDtype,
                         .kv_dtype = problem.kvDtype,
                         .token_scales = problem.tokenScales,
                         .writer = problem.writer,
                         .scaled_rows = problem.scaledRows,
                         .max_scores = problem.maxScores,
                         .statistics = problem.statistics,
                         .tangents = problem.tangents,
                         .unnormalized = problem.unnormalized};
  for (const Variant &variant : variants) {
    if (variant.arch != arch || !variant.attends())
      continue;
    int32_t sharedBytes = 0, decodeBytes = 0;
    for (const Kernel &kernel : variant.kernels) {
      int32_t &most = kernel.hasDecodeTiles ? decodeBytes : sharedBytes;
      most = std::max(most, kernel.sharedBytes);
    }
    if (problem.decode && variant.direction == Direction::Forward) {
      info.decode_block_m = variant.decodeTiles.blockM;
      info.decode_stages = variant.decodeTiles.stages;
      info.decode_warps = variant.decodeTiles.warps;
      info.decode_shared_bytes = decodeBytes > 0 ? decodeBytes : sharedBytes;
    }
    auto [blockM, blockN, stages, warps] = variant.tiles;
    (variant.direction == Direction::Forward
         ? std::tie(info.block_m, info.block_n, info.stages, info.warps, info.shared_bytes,
                    info.portable)
         : std::tie(info.bwd_block_m, info.bwd_block_n, info.bwd_stages, info.bwd_warps,
                    info.bwd_shared_bytes, info.bwd_portable)) =
        std::tuple(blockM, blockN, stages, warps, sharedBytes, variant.isPortable);
  }
  return info;
}

} // namespace attnc
