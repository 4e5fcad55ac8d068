// attnc/runtime.h, over the classes of this folder.
#include "runtime/Architecture.h"
#include "runtime/File.h"
#include "runtime/Module.h"

using namespace attnc;

/// A fixed buffer, so that reporting a failure cannot fail.
static std::array<char, 4096> &lastError() {
  thread_local std::array<char, 4096> message{};
  return message;
}

const char *attnc_last_error() { return lastError().data(); }

void attnc_set_last_error(const char *message) {
  size_t length = message ? strnlen(message, lastError().size() - 1) : 0;
  std::copy_n(message, length, lastError().data());
  lastError()[length] = '\0';
}

const char *attnc_version() { return ATTNC_VERSION; }

//===-- Bundles -------------------------------------------------------------------------------===//

attnc_status attnc_bundle_load(const void *bytes, size_t size, attnc_bundle **bundle) {
  return guarded([&] {
    attnc_bundle *&result = given(bundle, "bundle") = nullptr;
    require(bytes != nullptr || size == 0, "bytes is NULL");
    result = new attnc_bundle{
        std::make_shared<Bundle>(Bundle::deserialize({static_cast<const char *>(bytes), size}))};
  });
}

attnc_status attnc_bundle_load_file(const char *path, attnc_bundle **bundle) {
  constexpr size_t kImplausible = size_t{1} << 30;
  std::string bytes;
  attnc_status status = guarded([&] { bytes = readFile(&given(path, "path"), kImplausible); });
  return status == ATTNC_OK ? attnc_bundle_load(bytes.data(), bytes.size(), bundle) : status;
}

void attnc_bundle_free(attnc_bundle *bundle) { delete bundle; }

attnc_status attnc_bundle_get_info(const attnc_bundle *bundle, attnc_bundle_info *info) {
  return attnc_bundle_get_arch_info(bundle, 0, info);
}

attnc_status attnc_bundle_get_arch_info(const attnc_bundle *handle, int32_t index,
                                        attnc_bundle_info *info) {
  return guarded([&] {
    const Bundle &bundle = *given(handle, "bundle").contents;
    std::vector<int32_t> archs = bundle.archs();
    require(index >= 0 && index < std::ssize(archs), "the bundle has no architecture ", index);
    writeStruct(info, bundle.describe(archs[index]), "info");
  });
}

attnc_status attnc_bundle_get_parameter(const attnc_bundle *bundle, int32_t index,
                                        attnc_parameter *parameter) {
  return guarded([&] {
    const std::vector<Parameter> &all = given(bundle, "bundle").contents->parameters;
    require(index >= 0 && index < std::ssize(all), "the bundle has no parameter ", index);
    const Parameter &found = all[index];
    attnc_parameter result{.name = found.name.c_str(),
                           .dtype = found.dtype,
                           .rank = static_cast<int32_t>(found.sizes.size()),
                           .in_mask = found.inMask,
                           .has_default = found.hasDefault,
                           .default_value = found.fallback,
                           .learned = found.learned};
    for (size_t i = 0; i < found.sizes.size(); ++i) {
      result.sizes[i] = found.sizes[i].constant;
      result.size_names[i] = found.sizes[i].name.empty() ? nullptr : found.sizes[i].name.c_str();
    }
    writeStruct(parameter, result, "parameter");
  });
}

//===-- Devices -------------------------------------------------------------------------------===//

attnc_status attnc_device_open_cuda(int32_t ordinal, attnc_device **device) {
  return guarded([&] {
    attnc_device *&result = given(device, "device") = nullptr;
    result = new attnc_device{openCudaDevice(ordinal)};
  });
}

void attnc_device_free(attnc_device *device) { delete device; }

attnc_status attnc_device_get_info(const attnc_device *handle, attnc_device_info *info) {
  return guarded([&] {
    const Device &device = *given(handle, "device").contents;
    writeStruct(info,
                {0, device.name.c_str(), device.arch, device.multiprocessors, device.sharedLimit,
                 Architecture::nearest(device.arch).number},
                "info");
  });
}

attnc_status attnc_device_allocate(attnc_device *device, size_t bytes, void **memory) {
  return guarded([&] {
    void *&result = given(memory, "memory") = nullptr;
    result = given(device, "device").contents->allocate(bytes);
  });
}

void attnc_device_release(attnc_device *device, void *memory) {
  if (device && memory)
    guarded([&] { device->contents->release(memory); });
}

attnc_status attnc_device_copy(attnc_device *device, void *to, const void *from, size_t bytes,
                               void *stream) {
  return guarded([&] {
    require(bytes == 0 || (to && from), "a copy's address is NULL");
    if (bytes > 0)
      given(device, "device").contents->copy(to, from, bytes, stream);
  });
}

attnc_status attnc_device_time(attnc_device *device, void *stream, attnc_status (*enqueue)(void *),
                               void *user, double *milliseconds) {
  return guarded([&] {
    require(enqueue != nullptr, "enqueue is NULL");
    double &result = given(milliseconds, "milliseconds");
    result = given(device, "device").contents->time(stream, [&] {
      if (attnc_status status = enqueue(user))
        fail(status, attnc_last_error());
    });
  });
}

//===-- Calls ---------------------------------------------------------------------------------===//

attnc_status attnc_module_load(attnc_device *device, const attnc_bundle *bundle,
                               attnc_module **module) {
  return guarded([&] {
    attnc_module *&result = given(module, "module") = nullptr;
    result = new attnc_module(given(device, "device").contents, given(bundle, "bundle").contents);
  });
}

void attnc_module_free(attnc_module *module) { delete module; }

attnc_status attnc_module_get_info(const attnc_module *module, attnc_bundle_info *info) {
  return guarded([&] { writeStruct(info, given(module, "module").describe(), "info"); });
}

attnc_status attnc_supports(const attnc_module *module, const attnc_call *call) {
  return guarded([&] {
    Direction direction = readStruct(call, "call").dout ? Direction::Backward : Direction::Forward;
    Module::checkPlan(given(module, "module").prepare(call, Call::Purpose::Sizes, direction));
  });
}

attnc_status attnc_workspace_size(const attnc_module *module, const attnc_call *call,
                                  size_t *bytes) {
  return guarded([&] {
    given(bytes, "bytes") = given(module, "module").workspaceBytes(call, Direction::Forward);
  });
}

attnc_status attnc_plan_size(const attnc_module *module, const attnc_call *call, size_t *bytes) {
  return guarded([&] { given(bytes, "bytes") = given(module, "module").planBytes(call); });
}

attnc_status attnc_forward(const attnc_module *module, const attnc_call *call) {
  return guarded([&] { given(module, "module").run(call, Direction::Forward); });
}

attnc_status attnc_backward_workspace_size(const attnc_module *module, const attnc_call *call,
                                           size_t *bytes) {
  return guarded([&] {
    given(bytes, "bytes") = given(module, "module").workspaceBytes(call, Direction::Backward);
  });
}

attnc_status attnc_backward(const attnc_module *module, const attnc_call *call) {
  return guarded([&] { given(module, "module").run(call, Direction::Backward); });
}

attnc_status attnc_statistics_workspace_size(const attnc_module *module, const attnc_call *call,
                                             size_t *bytes) {
  return guarded([&] {
    given(bytes, "bytes") = given(module, "module").workspaceBytes(call, Direction::Statistics);
  });
}

attnc_status attnc_statistics(const attnc_module *module, const attnc_call *call) {
  return guarded([&] { given(module, "module").run(call, Direction::Statistics); });
}

attnc_status attnc_tangents_workspace_size(const attnc_module *module, const attnc_call *call,
                                           size_t *bytes) {
  return guarded([&] {
    given(bytes, "bytes") = given(module, "module").workspaceBytes(call, Direction::Tangents);
  });
}

attnc_status attnc_tangents(const attnc_module *module, const attnc_call *call) {
  return guarded([&] { given(module, "module").run(call, Direction::Tangents); });
}

attnc_status attnc_merge(const attnc_module *module, const attnc_merge_call *call) {
  return guarded([&] { given(module, "module").merge(call); });
}

attnc_status attnc_merge_workspace_size(const attnc_module *module, const attnc_merge_call *call,
                                        size_t *bytes) {
  return guarded(
      [&] { given(bytes, "bytes") = given(module, "module").mergeWorkspaceBytes(call); });
}

attnc_status attnc_write_cache(const attnc_module *module, const attnc_write_call *call) {
  return guarded([&] { given(module, "module").write(call); });
}

attnc_status attnc_take_fault(const attnc_module *module, void *stream, attnc_fault *fault) {
  return guarded([&] {
    readStruct(fault, "fault"); // a refusal must not lose the fault
    writeStruct(fault, given(module, "module").takeFault(stream), "fault");
  });
}

attnc_status attnc_plan_fill(const attnc_module *module, const attnc_call *call, attnc_plan *plan) {
  return guarded([&] { given(module, "module").fillPlan(call, plan); });
}

attnc_status attnc_plan_report(const attnc_module *module, const attnc_call *call,
                               attnc_tile_report *report) {
  return guarded([&] { given(module, "module").reportTiles(call, report); });
}
