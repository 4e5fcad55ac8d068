// Any bytes are refused, or give a bundle whose every formula and argument the runtime can follow.
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "runtime/Module.h"

using namespace attnc;

namespace {

/// Reads all that a launch would.
struct Reader : Executable {
  uint64_t takeFault(size_t, void *) const override { return 0; }
  std::shared_ptr<const Bundle> bundle;
  mutable volatile int64_t read = 0;
  mutable int launches = 0;

  const std::vector<Variant> &variants() const override { return bundle->variants; }
  void launch(const Launch &launch) const override {
    require(++launches < 100, "a bundle is code, and may ask for any number of rounds");
    for (auto [kind, source] : launch.kernel.arguments)
      read = kind == Argument::Kind::TensorMap ? launch.tensorMap(source).address
                                               : launch.values[source];
  }
};

struct IdleDevice : Device {
  std::unique_ptr<Executable> load(std::shared_ptr<const Bundle> bundle, int32_t) override {
    auto reader = std::make_unique<Reader>();
    reader->bundle = std::move(bundle);
    return reader;
  }
  void *allocate(size_t) override { return nullptr; }
  void release(void *) override {}
  void copy(void *, const void *, size_t, void *) override {}
  double time(void *, const std::function<void()> &) override { return 0; }
};

void use(const attnc_bundle *bundle) {
  attnc_bundle_info info{sizeof info};
  attnc_parameter parameter{sizeof parameter};
  attnc_bundle_get_info(bundle, &info);
  for (int32_t index = 0; index < info.parameter_count; ++index)
    attnc_bundle_get_parameter(bundle, index, &parameter);

  attnc_device device{std::make_shared<IdleDevice>()};
  device.contents->arch = 90;
  device.contents->multiprocessors = 4;
  device.contents->sharedLimit = 232448;
  attnc_module *module = nullptr;
  attnc_module_load(&device, bundle, &module);
  attnc_tensor x{sizeof x, pointerTo(256), info.dtype, 4, {1, 1, 9, info.head_dim}, {0, 0, 64, 1}};
  attnc_tensor lse{sizeof lse, x.data, ATTNC_F32, 3, {1, 1, 9}, {0, 0, 1}};
  attnc_call call{sizeof call, &x, &x, &x, &x, &lse};
  call.workspace = x.data;
  call.workspace_bytes = SIZE_MAX;
  call.dout = call.dq = call.dk = call.dv = &x;
  attnc_plan plan{sizeof plan, x.data, SIZE_MAX};
  attnc_forward(module, &call);
  attnc_plan_fill(module, &call, &plan);
  call.plan = &plan;
  attnc_backward(module, &call);
  attnc_tangents(module, &call);
  attnc_tensor weights{sizeof weights, x.data, ATTNC_F32, 4, {1, 1, 9, 9}, {0, 0, 9, 1}};
  call.weights = &weights;
  attnc_statistics(module, &call);
  attnc_module_free(module);
}

} // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  // A second try has the right size and checksum, or no mutation would get past them.
  constexpr size_t kSizeAt = 16, kChecksumAt = 24, kPayloadAt = 32;
  std::string_view given(data, size);
  std::string sealed(given);
  if (size >= kPayloadAt) {
    storeAs<uint64_t>(&sealed[kSizeAt], size - kPayloadAt);
    storeAs(&sealed[kChecksumAt], hashBytes(given.substr(kPayloadAt)));
  }
  for (std::string_view bytes : {given, std::string_view(sealed)}) {
    attnc_bundle *bundle = nullptr;
    attnc_status status = attnc_bundle_load(bytes.data(), bytes.size(), &bundle);
    if (status == ATTNC_OK)
      use(bundle);
    else if (status != ATTNC_INVALID_BUNDLE && status != ATTNC_UNSUPPORTED)
      std::abort();
    attnc_bundle_free(bundle);
  }
  return 0;
}
