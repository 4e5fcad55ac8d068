// Partial sums in global memory. In a block each warp has a run of its own, and in that each 8
// columns give every lane 16 consecutive bytes.
#include "lowering/ptx/ThreadEmitter.h"

namespace attnc {

constexpr int64_t kLaneBytes = 16, kUnitBytes = kLaneBytes * tile::kWarpThreads;
constexpr int64_t kWarpBytes = tile::kSumsBlockBytes / tile::kWarpgroupWarps;
constexpr int64_t kUnitsPerBlock = kWarpBytes / kUnitBytes;

void ThreadEmitter::forEachSums(Type tile, function_ref<void(int64_t, ArrayRef<int64_t>)> visit) {
  Fragment fragment = fragmentOf(tile);
  int64_t units = fragment.columns / 2, blocks = llvm::divideCeilSigned(units, kUnitsPerBlock);
  for (int64_t row = 0; row < fragment.rows; row += 2) {
    for (int64_t unit = 0; unit < units; ++unit) {
      int64_t first = row * fragment.columns + 2 * unit, below = first + fragment.columns;
      visit((row / 2 * blocks + unit / kUnitsPerBlock) * tile::kSumsBlockBytes +
                unit % kUnitsPerBlock * kUnitBytes,
            {first, first + 1, below, below + 1});
    }
  }
}

Expr ThreadEmitter::firstSums(Value address) {
  return scalar(address) + (warpInTeam() * kWarpBytes + lane * kLaneBytes).i64();
}

Exprs ThreadEmitter::emitLoadSums(tile::LoadSumsOp load) {
  Exprs registers(fragmentOf(load.getType()).registers());
  Expr first = firstSums(load.getAddress());
  forEachSums(load.getType(), [&](int64_t offset, ArrayRef<int64_t> order) {
    Exprs loaded = (Ptx(b) << "ld.global.v4.f32 " << Ptx::Out{b.getF32Type(), 4} << ", [" << first
                           << "+" << offset << "];")
                       .pinned();
    for (auto [index, value] : llvm::zip(order, loaded))
      registers[index] = value;
  });
  return registers;
}

void ThreadEmitter::emitStoreSums(tile::StoreSumsOp store) {
  auto storeAll = [&](const char *instruction, const Expr &first) {
    forEachSums(store.getTile().getType(), [&](int64_t offset, ArrayRef<int64_t> order) {
      (Ptx(b) << instruction << ".v4.f32 [" << first << "+" << offset << "], "
              << Ptx::Vector{pick(lowered.at(store.getTile()), order)} << ";")
          .pinned();
    });
  };
  if (!store.getStaging()) {
    storeAll("st.global", firstSums(store.getAddress()));
    return;
  }
  // Each warp sends its own run, so a team never has to meet.
  Expr staging = scalar(store.getStaging()) + warpInRole * kWarpBytes;
  (Ptx(b) << "cp.async.bulk.wait_group.read 0;").ordered();
  syncWarp();
  storeAll("st.shared", staging + lane * kLaneBytes);
  (Ptx(b) << "fence.proxy.async.shared::cta;").ordered();
  syncWarp();
  (Ptx(b).electOne() << "\n\t@one cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 ["
                     << scalar(store.getAddress()) + (warpInTeam() * kWarpBytes).i64() << "], ["
                     << staging << "], " << kWarpBytes << "; cp.async.bulk.commit_group; }")
      .ordered();
}

} // namespace attnc
