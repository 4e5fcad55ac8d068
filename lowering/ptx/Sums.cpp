// Partial sums in global memory. In a block each warp's rows have a run of their own, in which the
// lanes alternate: with 16 bytes each, or with 4 where atomics are no wider.
#include "lowering/ptx/ThreadEmitter.h"

namespace attnc {

using tile::kWarpgroupWarps;

void ThreadEmitter::forEachSums(Type tile, const Expr &address, int64_t bandBytes,
                                VisitSums visit) {
  constexpr int64_t kUnitBytes = 16 * tile::kWarpThreads,
                    kUnitsPerBlock = tile::kSumsBlockBytes / kWarpgroupWarps / kUnitBytes;
  int64_t runBytes = tile::sumsBlockBytes(cast<tile::RegType>(tile).getColumns()) / kWarpgroupWarps;
  int64_t together = kernel.mayUse(Instructions::VectorAtomics) ? 4 : 1;
  Expr ofThread = warpInGroup() / kWarpgroupWarps * bandBytes +
                  warpInGroup() % kWarpgroupWarps * runBytes + lane * (4 * together);
  Expr first = address + ofThread.to(address.type());
  Fragment fragment = fragmentOf(tile);
  for (int64_t row = 0; row < fragment.rows; row += 2) {
    int64_t run = row / 2 * groupWarps;
    for (int64_t unit = 0; unit < fragment.columns / 2; ++unit) {
      int64_t above = row * fragment.columns + 2 * unit, below = above + fragment.columns;
      int64_t offset = run / kWarpgroupWarps * bandBytes + run % kWarpgroupWarps * runBytes +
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

void ThreadEmitter::storeSums(StringRef instruction, Value tile, const Expr &address,
                              int64_t bandBytes) {
  forEachSums(
      tile.getType(), address, bandBytes,
      [&](const Expr &first, int64_t offset, ArrayRef<int64_t> order) {
        Exprs values = pick(lowered.at(tile), order);
        Ptx ptx(b);
        ptx << instruction << suffixFor(order) << "[" << first << "+" << offset << "], ";
        ((values.size() > 1 ? ptx << Ptx::Vector{values} : ptx << values[0]) << ";").pinned();
      });
}

void ThreadEmitter::emitStoreSums(tile::StoreSumsOp store) {
  storeSums(store.getAdds() ? "red.global.add" : "st.global", store.getTile(),
            scalar(store.getAddress()), static_cast<int64_t>(store.getBandBytes()));
}

Expr ThreadEmitter::groupsBlock(Value staging, int64_t bytes) const {
  return scalar(staging) + warpInRole / groupWarps * bytes;
}

void ThreadEmitter::emitStageSums(tile::StageSumsOp stage) {
  (Ptx(b) << "cp.async.bulk.wait_group.read 0;").ordered();
  syncWarp();
  storeSums(
      "st.shared", stage.getTile(),
      groupsBlock(stage.getStaging(), tile::sumsBlockBytes(stage.getTile().getType().getColumns())),
      0);
}

/// Each warp sends its own run, so a group never has to meet.
void ThreadEmitter::emitSendSums(tile::SendSumsOp send) {
  int64_t bytes = send.getBlockBytes();
  Expr run = warpInGroup() * (bytes / kWarpgroupWarps);
  auto branch = scf::IfOp::create(b, scalar(send.getCondition()), /*withElseRegion=*/false);
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(branch.thenBlock());
  (Ptx(b).electOne() << "\n\t@one cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 ["
                     << scalar(send.getAddress()) + run.i64() << "], ["
                     << groupsBlock(send.getStaging(), bytes) + run << "], "
                     << scalar(send.getColumns()) * (tile::kWarpRows * 4)
                     << "; cp.async.bulk.commit_group; }")
      .ordered();
}

} // namespace attnc
