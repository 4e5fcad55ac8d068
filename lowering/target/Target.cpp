#include "lowering/target/Target.h"

#include "runtime/Bundle.h"

namespace attnc {

namespace {

constexpr int32_t kNoLastArch = INT32_MAX;

/// From the PTX manual's notes on each instruction's targets.
struct Availability {
  Instructions set;
  int32_t first, last = kNoLastArch;
  /// Otherwise only PTX for one architecture, such as sm_90a, may use it.
  bool isPortable = true;
};

constexpr auto kAvailabilities = std::to_array<Availability>({
    {Instructions::E4m3, kFirstE4m3Arch},
    {Instructions::Tma, 90},
    {Instructions::Stmatrix, 90},
    {Instructions::VectorAtomics, 90},
    {Instructions::DependentLaunch, 90},
    {Instructions::Clusters, 90},
    {Instructions::Setmaxnreg, 90, kNoLastArch, false},
    {Instructions::Wgmma, 90, 90, false},
});

Instructions instructionsOf(int32_t arch, bool onlyPortable) {
  Instructions all = Instructions::None;
  for (auto [set, first, last, isPortable] : kAvailabilities)
    if (arch >= first && arch <= last && (isPortable || !onlyPortable))
      all = all | set;
  return all;
}

} // namespace

Target::Target(int32_t number)
    : Architecture(numbered(number)), instructions(instructionsOf(number, false)) {}

PtxTarget::PtxTarget(const Target &target, Instructions needs) {
  for (const Availability &each : kAvailabilities) {
    if (bitEnumContainsAll(needs, each.set)) {
      arch = std::max(arch, each.isPortable ? each.first : target.number);
      isPortable &= each.isPortable;
    }
  }
  instructions = instructionsOf(arch, isPortable);
}

void PtxTarget::admit(mlir::ModuleOp kernels) {
  kernels.walk([&](tile::MmaOp mma) {
    if (tile::neededInstructions(mma) == Instructions::E4m3)
      version = std::max(version, 84);
  });
  auto admitAdding = [&](auto store) {
    if (store.getAdds() && bitEnumContainsAll(instructions, Instructions::VectorAtomics))
      version = std::max(version, 81);
  };
  kernels.walk([&](tile::StoreSumsOp store) { admitAdding(store); });
  kernels.walk([&](tile::StoreRowsOp store) { admitAdding(store); });
}

std::string PtxTarget::name() const {
  return "sm_" + std::to_string(arch) + (isPortable ? "" : "a");
}

} // namespace attnc
