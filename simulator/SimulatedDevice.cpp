#include "simulator/SimulatedDevice.h"

#include "dialect/ForkGuard.h"
#include "runtime/Architecture.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "simulator/Bytecode.h"
#include "simulator/RowFunction.h"

#include <atomic>
#include <chrono>

namespace attnc::sim {
namespace {

class SimulatedExecutable : public Executable {
public:
  SimulatedExecutable(const Device &device, const attnc_simulator_options &options,
                      std::shared_ptr<const Bundle> ofBundle, int32_t served,
                      const Rebuild &rebuild)
      : device(device), options(options), bundle(std::move(ofBundle)),
        faults(bundle->variants.size()) {
    for (const Variant &variant : bundle->variants) {
      if (variant.arch != served)
        continue;
      rebuilt.push_back({variant.arch, variant.direction, variant.tiles});
      rebuilt.back().order = variant.order;
      rebuilt.back().tinyLen = variant.tinyLen;
      modules.push_back(rebuild(*context, *bundle, rebuilt.back()));
      std::vector<SimulatedKernel> &list = kernels.emplace_back();
      for (tile::KernelOp kernel : modules.back()->getOps<tile::KernelOp>())
        list.emplace_back(kernel);
    }
  }

  const std::vector<Variant> &variants() const override { return rebuilt; }

  void launch(const Launch &launch) const override {
    if (options.on_large_call && launch.followsOnlyPlan && !launch.kernel.plans() &&
        rebuilt[launch.variant].attends())
      announceIfLarge(launch.call);
    Grid grid{GlobalMemory(launch.call)};
    grid.overlapsPrevious = launch.overlapsPrevious;
    grid.followsOnlyPlan = launch.followsOnlyPlan;
    for (auto [kind, source] : launch.kernel.arguments) {
      Cell value = kind == Argument::Kind::TensorMap ? source : launch.values[source];
      grid.arguments.push_back(kind == Argument::Kind::I32 ? static_cast<int32_t>(value) : value);
    }
    for (size_t index = 0; index < launch.kernel.tensorMaps.size(); ++index)
      grid.tensorMaps.push_back(launch.tensorMap(index));

    grid.memory.allow("the fault word", addressOf(&grid.fault), sizeof grid.fault);
    try {
      kernels[launch.variant][launch.index].run(grid, launch.values[launch.kernel.blocks],
                                                device.multiprocessors, options.seed);
    } catch (...) {
      // A GPU cannot go on after such an end. Here a later call could find counters half used.
      std::fill_n(pointerTo(launch.call[Quantity::WorkspaceAddress]), launch.call.workspaceBytes,
                  0);
      throw;
    }
    if (grid.fault == 0)
      return;
    faults[launch.variant] = grid.fault;
    if (options.warn)
      options.warn(options.user, rebuilt[launch.variant].causes[(grid.fault >> 32) - 1].c_str());
  }

  uint64_t takeFault(size_t variant, void *) const override { return faults[variant].exchange(0); }

private:
  const Device &device;
  attnc_simulator_options options;
  std::shared_ptr<const Bundle> bundle;
  mutable std::vector<std::atomic<uint64_t>> faults;
  std::unique_ptr<MLIRContext> context = makeContext();
  std::vector<Variant> rebuilt;
  std::vector<OwningOpRef<ModuleOp>> modules;
  std::vector<std::vector<SimulatedKernel>> kernels;

  void announceIfLarge(const Call &call) const {
    constexpr double kLarge = 0x1p33;
    double pairs = 0;
    for (int64_t b = 0; b < call[Quantity::Batch]; ++b) {
      Sequence sequence(call, b);
      pairs += static_cast<double>(sequence.q.length * sequence.kv.length);
    }
    int64_t perPair = call[Quantity::Heads] * (bundle->problem.headDim + bundle->problem.vHeadDim);
    if (pairs * static_cast<double>(perPair) < kLarge)
      return;
    const char *message = "this large call runs on the CPU, in a simulator that is made for tests "
                          "and far slower than a GPU; it may take minutes or hours";
    if (options.on_large_call(options.user, message))
      fail(ATTNC_UNSUPPORTED, message);
  }
};

class SimulatedDevice : public Device {
public:
  SimulatedDevice(const attnc_simulator_options &options, Rebuild rebuild)
      : options(options), rebuild(std::move(rebuild)) {
    require(options.multiprocessors >= 0 && options.multiprocessors <= 1024 &&
                options.shared_limit >= 0,
            "the simulator has 1 to 1,024 multiprocessors, and a positive shared-memory limit");
    name = "the simulator";
    arch = options.arch ? options.arch : 90;
    multiprocessors = options.multiprocessors ? options.multiprocessors : 4;
    int32_t usual = Architecture::numbered(arch).sharedLimit;
    sharedLimit = options.shared_limit ? options.shared_limit : usual;
  }

  std::unique_ptr<Executable> load(std::shared_ptr<const Bundle> bundle, int32_t served) override {
    ForkGuard guard;
    return std::make_unique<SimulatedExecutable>(*this, options, std::move(bundle), served,
                                                 rebuild);
  }

  /// Poisoned: NaN as any float, and -1 as an integer.
  void *allocate(size_t bytes) override {
    return std::memset(operator new(bytes, kAlignment), 0xFF, bytes);
  }
  void release(void *memory) override { operator delete(memory, kAlignment); }
  void copy(void *to, const void *from, size_t bytes, void *) override {
    std::memmove(to, from, bytes);
  }

  double time(void *, const std::function<void()> &enqueue) override {
    auto start = std::chrono::steady_clock::now();
    enqueue();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
        .count();
  }

private:
  static constexpr std::align_val_t kAlignment{256};
  attnc_simulator_options options;
  Rebuild rebuild;
};

} // namespace

std::shared_ptr<Device> openSimulator(const attnc_simulator_options &options, Rebuild rebuild) {
  return std::make_shared<SimulatedDevice>(options, std::move(rebuild));
}

} // namespace attnc::sim
