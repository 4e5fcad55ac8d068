#include "tools/attnc/Job.h"

#include "attnc/simulator.h"

#include <iostream>
#include <span>
#include <utility>

namespace attnc::command {

Job::Job(const Settings &settings, bool attends)
    : program(settings), inputs(settings, program.options(), attends), settings(settings),
      attends(attends) {
  openDevice();
  program.compile(inputs.kernel,
                  settings.archs.empty() ? deviceInfo().compile_arch : archOf(settings),
                  isSimulated ? ATTNC_EMIT_SIMULATOR_BUNDLE : ATTNC_EMIT_BUNDLE);
  inputs.bind(program.parameters());
  use(program.bundle());
  upload();
}

void Job::use(const attnc_bundle *bundle) {
  attnc_module *loaded = nullptr;
  check(attnc_module_load(device.get(), bundle, &loaded));
  module.reset(loaded);
  if (placed)
    sizeWorkspace();
}

attnc_bundle_info Job::info() const {
  attnc_bundle_info result{sizeof result};
  check(attnc_module_get_info(module.get(), &result));
  return result;
}

Job::~Job() { releaseAll(); }

void Job::openDevice() {
  int32_t arch = archOf(settings);
  attnc_device *opened = nullptr;
  if (settings.device != "sim") {
    attnc_status status = attnc_device_open_cuda(0, &opened);
    if (status != ATTNC_NO_DEVICE || settings.device == "cuda")
      check(status);
    device.reset(opened);
  }
  // Asked to, a GPU also runs another architecture's portable kernels.
  if (device && arch != 0 && arch != deviceInfo().arch && settings.device == "auto")
    device.reset();
  if (device)
    return;

  attnc_simulator_options options{sizeof options,
                                  arch == 0 && program.isBundle() ? program.info().arch : arch};
  options.seed = settings.seed;
  options.user = &hasWarned;
  options.on_large_call = [](void *hasWarned, const char *message) {
    if (!std::exchange(*static_cast<bool *>(hasWarned), true))
      std::cerr << "warning: " << message << '\n';
    return 0;
  };
  check(attnc_device_open_simulator(&options, &opened));
  device.reset(opened);
  isSimulated = true;
}

attnc_device_info Job::deviceInfo() const {
  attnc_device_info info{sizeof info};
  check(attnc_device_get_info(device.get(), &info));
  return info;
}

void *Job::allocate(size_t bytes) {
  check(attnc_device_allocate(device.get(), bytes, &allocations.emplace_back()));
  return allocations.back();
}

void Job::releaseAll() {
  for (void *memory : std::exchange(allocations, {}))
    attnc_device_release(device.get(), memory);
}

void Job::upload() {
  releaseAll();
  plan = {};
  placed = std::make_unique<PlacedCall>(inputs, [this](HostTensor &tensor) {
    void *memory = allocate(tensor.bytes.size());
    check(
        attnc_device_copy(device.get(), memory, tensor.bytes.data(), tensor.bytes.size(), nullptr));
    return memory;
  });
  sizeWorkspace();
  if (!attends)
    return;
  results = std::make_unique<Results>(inputs, false);
  resultViews = placed->addResults(*results);
}

void Job::sizeWorkspace() {
  attnc_call &call = placed->call;
  size_t forward = 0, backward = 0;
  check(attnc_workspace_size(module.get(), &call, &forward));
  if (settings.wantsGradients())
    check(attnc_backward_workspace_size(module.get(), &call, &backward));
  if (attends && std::max(forward, backward) > call.workspace_bytes)
    call.workspace = allocate(call.workspace_bytes = std::max(forward, backward));
}

void Job::refuseFaults() const {
  attnc_fault fault{sizeof fault};
  check(attnc_take_fault(module.get(), nullptr, &fault));
  if (fault.cause)
    fail(ATTNC_INVALID_ARGUMENT, fault.cause,
         fault.sequence < 0 ? "" : concat(", in sequence ", fault.sequence));
}

const Results &Job::compute() {
  auto transfer = [&](bool toDevice) {
    for (size_t i = 0; i < resultViews.size(); ++i) {
      std::vector<char> &bytes = results->all[i].tensor.bytes;
      void *host = bytes.data(), *onDevice = resultViews[i]->data;
      // NaN, so that what was not written shows.
      std::ranges::fill(bytes, '\xFF');
      check(attnc_device_copy(device.get(), toDevice ? onDevice : host, toDevice ? host : onDevice,
                              bytes.size(), nullptr));
    }
  };
  transfer(true);
  check(attnc_forward(module.get(), &placed->call));
  if (settings.wantsGradients())
    check(attnc_backward(module.get(), &placed->call));
  refuseFaults();
  transfer(false);
  return *results;
}

double Job::time(Pass pass, int repeats) {
  std::tuple work(this, pass, repeats);
  auto enqueue = [](void *user) {
    auto [job, run, count] = *static_cast<decltype(work) *>(user);
    attnc_status status = ATTNC_OK;
    while (count-- > 0 && status == ATTNC_OK)
      status = run(job->module.get(), &job->placed->call);
    return status;
  };
  double milliseconds = 0;
  check(attnc_device_time(device.get(), nullptr, enqueue, &work, &milliseconds));
  refuseFaults();
  return milliseconds;
}

double Job::medianMilliseconds(Pass pass, size_t samples) {
  // Each sample is long enough to hide the launch, and some before them let the clocks settle.
  constexpr double kSampleMilliseconds = 10, kMostRepeats = 200;
  time(pass, 1);
  auto repeats =
      static_cast<int>(std::clamp(kSampleMilliseconds / time(pass, 1), 1.0, kMostRepeats));
  std::vector<double> times(samples / 2 + samples);
  std::ranges::generate(times, [&] { return time(pass, repeats) / repeats; });
  std::span counted = std::span(times).last(samples);
  std::ranges::sort(counted);
  return counted[samples / 2];
}

attnc_tile_report Job::inspect(attnc_tile_report request) {
  attnc_call call = placed->call;
  if (plan.struct_size == 0) {
    plan.struct_size = sizeof plan;
    check(attnc_plan_size(module.get(), &call, &plan.bytes));
    plan.memory = allocate(plan.bytes);
    check(attnc_plan_fill(module.get(), &call, &plan));
  }
  call.plan = &plan;
  check(attnc_plan_report(module.get(), &call, &request));
  return request;
}

attnc_tile_report Job::countTiles(int32_t sequence) {
  return inspect({.struct_size = sizeof(attnc_tile_report), .sequence = sequence});
}

std::vector<uint8_t> Job::tileClasses(int32_t sequence, int32_t head) {
  require(sequence >= 0 && sequence < inputs.batch(), "there is no sequence ", sequence,
          " in a batch of ", inputs.batch());
  int64_t queries = inputs.length(0, sequence), keys = inputs.length(1, sequence);
  // Before the plan is filled, which takes long at such sizes.
  int64_t count = ceilDiv(queries, info().block_m) * ceilDiv(keys, info().block_n);
  require(count <= int64_t{1} << 33, "a head has ", count,
          " tiles, and listing them takes a byte for each; the limit is 8 GiB");
  attnc_tile_report kernel = countTiles(sequence);
  std::vector<uint8_t> classes(ceilDiv(kernel.grid_rank ? kernel.q_rows : queries, kernel.block_m) *
                               ceilDiv(kernel.grid_rank ? kernel.kv_rows : keys, kernel.block_n));
  inspect({sizeof(attnc_tile_report), 0, 0, 0, classes.data(), classes.size(), sequence, head});
  return classes;
}

Report Job::report() const {
  Report result;
  result.fields = {{"device", isSimulated ? "sim" : "cuda"}, {"device_name", deviceInfo().name}};
  result.text = concat("device   ", deviceInfo().name, "\n");
  result.addKernel(info());
  return result;
}

} // namespace attnc::command
