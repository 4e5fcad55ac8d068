// A program and its inputs, ready to run on a device.
#ifndef ATTNC_TOOLS_ATTNC_JOB_H
#define ATTNC_TOOLS_ATTNC_JOB_H

#include "tools/attnc/Output.h"
#include "tools/attnc/PlacedCall.h"

namespace attnc::command {

inline int64_t ceilDiv(int64_t x, int64_t y) { return (x + y - 1) / y; }

class Job {
public:
  /// Without `attends`, only the mask's inputs are needed.
  Job(const Settings &settings, bool attends);
  ~Job();
  Job(const Job &) = delete;
  Job &operator=(const Job &) = delete;

  Program program;
  Inputs inputs;

  /// Puts the inputs, as they are now, on the device.
  void upload();
  /// Runs the forward pass, and the backward if gradients are wanted. Each makes its own plan.
  const Results &compute();
  using Pass = attnc_status (*)(const attnc_module *, const attnc_call *);
  double medianMilliseconds(Pass pass, size_t samples);
  /// Runs this in place of the program's own bundle from now on.
  void use(const attnc_bundle *bundle);
  /// Of the kernels that run.
  attnc_bundle_info info() const;

  attnc_tile_report countTiles(int32_t sequence = 0);
  /// Row by row.
  std::vector<uint8_t> tileClasses(int32_t sequence, int32_t head);

  /// Starts with the device and the kernel.
  Report report() const;

private:
  const Settings &settings;
  bool attends, isSimulated = false, hasWarned = false;
  Owned<attnc_device> device{nullptr, attnc_device_free};
  Owned<attnc_module> module{nullptr, attnc_module_free};
  std::vector<void *> allocations;
  std::unique_ptr<PlacedCall> placed;
  std::unique_ptr<Results> results;
  std::vector<const attnc_tensor *> resultViews;
  attnc_plan plan{};

  void openDevice();
  attnc_device_info deviceInfo() const;
  void *allocate(size_t bytes);
  void sizeWorkspace();
  void refuseFaults() const;
  /// Of `repeats` calls, in milliseconds.
  double time(Pass pass, int repeats);
  void releaseAll();
  attnc_tile_report inspect(attnc_tile_report request);
};

} // namespace attnc::command

#endif
