// Partial sums in global memory. In a block each warp's rows have a run of their own, in which the
// lanes take turns: with 16 bytes each, or with 4 where atomics are no wider.
#include "lowering/ptx/ThreadEmitter.h"

namespace attnc {

using tile::kSumsRunBytes;
using tile::kWarpgroupWarps;

void ThreadEmitter::forEachSums(Type tile, const Expr &address, int64_t bandBytes,
                                VisitSums visit) {
  constexpr int64_t kUnitBytes = 16 * tile::kWarpThreads,
                    kUnitsPerBlock = kSumsRunBytes / kUnitBytes;
  int64_t together = kernel.getPortable() ? 1 : 4;
  Expr ofThread = warpInTeam() / kWarpgroupWarps * bandBytes +
                  warpInTeam() % kWarpgroupWarps * kSumsRunBytes + lane * (4 * together);
  Expr first = address + ofThread.to(address.type());
  Fragment fragment = fragmentOf(tile);
  for (int64_t row = 0; row < fragment.rows; row += 2) {
    int64_t run = row / 2 * teamWarps;
    for (int64_t unit = 0; unit < fragment.columns / 2; ++unit) {
      int64_t above = row * fragment.columns + 2 * unit, below = above + fragment.columns;
      int64_t offset = run / kWarpgroupWarps * bandBytes + run % kWarpgroupWarps * kSumsRunBytes +
                       unit / kUnitsPerBlock * tile::kSumsBlockBytes +
                       unit % kUnitsPerBlock * kUnitBytes;
      std::array registers = {above, above + 1, below, below + 1};
      for (int64_t i = 0; i < 4; i += together)
        visit(first, offset + i * kUnitBytes / 4, ArrayRef(registers).slice(i, together));
    }
  }
}

static const char *suffixFor(ArrayRef<int64_t> registers) {
  return registers.size() > 1 ? ".v4.f32 " : ".f32 ";
}

Exprs ThreadEmitter::emitLoadSums(tile::LoadSumsOp load) {
  Exprs registers(fragmentOf(load.getType()).registers());
  forEachSums(load.getType(), scalar(load.getAddress()), 0,
              [&](const Expr &first, int64_t offset, ArrayRef<int64_t> order) {
                Exprs loaded = (Ptx(b) << "ld.global" << suffixFor(order)
                                       << Ptx::Out{b.getF32Type(), std::ssize(order)} << ", ["
                                       << first << "+" << offset << "];")
                                   .pinned();
                for (auto [index, value] : llvm::zip(order, loaded))
                  registers[index] = value;
              });
  return registers;
}

void ThreadEmitter::emitStoreSums(tile::StoreSumsOp store) {
  auto storeAll = [&](const char *instruction, const Expr &address) {
    forEachSums(
        store.getTile().getType(), address, static_cast<int64_t>(store.getBandBytes()),
        [&](const Expr &first, int64_t offset, ArrayRef<int64_t> order) {
          Exprs values = pick(lowered.at(store.getTile()), order);
          Ptx ptx(b);
          ptx << instruction << suffixFor(order) << "[" << first << "+" << offset << "], ";
          ((values.size() > 1 ? ptx << Ptx::Vector{values} : ptx << values[0]) << ";").pinned();
        });
  };
  if (!store.getStaging()) {
    storeAll(store.getAdds() ? "red.global.add" : "st.global", scalar(store.getAddress()));
    return;
  }
  // Each warp sends its own run, so a team never has to meet.
  Expr staging = scalar(store.getStaging()) + warpInRole / teamWarps * tile::kSumsBlockBytes;
  Expr run = warpInTeam() * kSumsRunBytes;
  (Ptx(b) << "cp.async.bulk.wait_group.read 0;").ordered();
  syncWarp();
  storeAll("st.shared", staging);
  (Ptx(b) << "fence.proxy.async.shared::cta;").ordered();
  syncWarp();
  (Ptx(b).electOne() << "\n\t@one cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 ["
                     << scalar(store.getAddress()) + run.i64() << "], [" << staging + run << "], "
                     << kSumsRunBytes << "; cp.async.bulk.commit_group; }")
      .ordered();
}

} // namespace attnc
