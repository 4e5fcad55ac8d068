// The one launcher: chooses a variant, lays out the workspace and enqueues kernels on any device.
#ifndef ATTNC_RUNTIME_MODULE_H
#define ATTNC_RUNTIME_MODULE_H

#include "runtime/Device.h"

namespace attnc {

class Module {
public:
  Module(std::shared_ptr<Device> device, std::shared_ptr<const Bundle> bundle);

  /// A call, with the variant that serves it and the values of that variant's formulas.
  struct Prepared {
    Call call;
    size_t index;
    const Variant &variant;
    std::vector<int64_t> values;
    /// Where the variant's tables start in a caller's plan.
    int64_t planOffset = 0;
    /// For a backward pass with a caller's plan, which knows its shapes by the forward one's keys.
    std::optional<uint64_t> forwardShapes;

    int64_t planBytes() const { return values[variant.plan.bytes]; }
    int64_t listBytes() const {
      return variant.plan.listKeys.empty() ? 0 : values[variant.plan.listBytes];
    }
    int64_t workspaceBytes() const;
  };

  /// A variant for tiny sequences ignores a call's plan, so plans are always those of the others.
  /// `needsPlan` passes it over, as the purposes of plans do.
  Prepared prepare(const attnc_call *call, Call::Purpose purpose,
                   Direction direction = Direction::Forward, bool needsPlan = false) const;
  /// Enough for every smaller call too, whichever variant serves that.
  int64_t workspaceBytes(const attnc_call *call, Direction direction) const;
  /// Refuses a plan that was visibly filled for something else.
  static void checkPlan(const Prepared &prepared);
  attnc_bundle_info describe() const { return bundle->describe(arch); }
  void run(const attnc_call *call, Direction direction) const;
  void merge(const attnc_merge_call *call) const;
  int64_t mergeWorkspaceBytes(const attnc_merge_call *call) const;
  void write(const attnc_write_call *call) const;
  attnc_fault takeFault(void *stream) const;
  /// Of all the directions that the bundle has, and the list.
  int64_t planBytes(const attnc_call *call) const;
  void fillPlan(const attnc_call *call, attnc_plan *plan) const;
  void reportTiles(const attnc_call *call, attnc_tile_report *report) const;

private:
  std::shared_ptr<Device> device;
  std::shared_ptr<const Bundle> bundle;
  /// Of the variants that serve the device.
  int32_t arch;
  std::unique_ptr<Executable> executable;
  /// For each variant, the formulas that must wait until the plan and the list have their places.
  std::vector<std::vector<FormulaId>> planAddresses;

  Prepared chooseVariant(Call &&call, Direction direction, int64_t planOffset,
                         bool needsPlan = false) const;
  /// The most that `bytesOf` gives for a variant that may serve the call, or a smaller one.
  int64_t mostBytes(const attnc_call *call, Call::Purpose purpose, Direction direction,
                    int64_t (*bytesOf)(const Prepared &)) const;
  void checkSharedMemory(const Variant &variant) const;
  std::vector<Direction> directions() const;
  /// Lets the call use its plan's list, if that was made for a call like it.
  static void findList(Prepared &prepared);
  void launch(Prepared &prepared, bool plans, bool attends) const;
};

} // namespace attnc

// NOLINTNEXTLINE(readability-identifier-naming): the C interface names it.
struct attnc_module : attnc::Module {
  using Module::Module;
};

#endif
