// A program loaded on a device, and a call to it, all through the C interfaces.
#ifndef ATTNC_TEST_UNIT_HARNESS_H
#define ATTNC_TEST_UNIT_HARNESS_H

#include "attnc/compiler.h"
#include "attnc/simulator.h"
#include "runtime/Bundle.h"
#include "runtime/Dtype.h"
#include "tools/attnc/HostTensor.h"

#include <gmock/gmock.h>

#include <cmath>
#include <deque>

namespace attnc::test {

using command::HostTensor;
using command::Shape;

constexpr std::string_view kWindow = "window: i32 = 100\n"
                                     "def mask(b, h, q, kv): return 0 <= q - kv < window";

MATCHER(IsOk, "succeeds") {
  *result_listener << attnc_last_error();
  return arg == ATTNC_OK;
}

MATCHER_P2(FailsWith, status, text, "") {
  *result_listener << attnc_last_error();
  return arg == status && std::string_view(attnc_last_error()).find(text) != std::string_view::npos;
}

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T *)>;

inline Owned<attnc_output> compile(std::string_view source, attnc_compile_options options = {}) {
  options.struct_size = sizeof options;
  options.head_dim = options.head_dim ? options.head_dim : 64;
  attnc_output *output = nullptr;
  EXPECT_THAT(attnc_compile(source.data(), source.size(), &options, &output), IsOk());
  return {output, attnc_output_free};
}

/// The parameter says whether the device is the GPU.
class OnDevice : public testing::TestWithParam<bool> {
protected:
  attnc_device *device = nullptr;
  attnc_module *module = nullptr;
  attnc_tensor q{}, k{}, v{}, out{};
  attnc_call call{sizeof call, &q, &k, &v, &out};

  void SetUp() override {
    if (!GetParam())
      ASSERT_THAT(attnc_device_open_simulator(nullptr, &device), IsOk());
    else if (attnc_device_open_cuda(0, &device) != ATTNC_OK)
      GTEST_SKIP() << attnc_last_error();
    // One more that stays open keeps CUDA's context, which takes seconds to make.
    if (static attnc_device *kept = nullptr; GetParam() && !kept)
      ASSERT_THAT(attnc_device_open_cuda(0, &kept), IsOk());
  }

  void TearDown() override {
    for (void *memory : allocations)
      attnc_device_release(device, memory);
    attnc_device_free(device); // before its module: any order is allowed
    attnc_module_free(module);
  }

  void load(std::string_view source, attnc_compile_options options = {}) {
    options.emit = GetParam() ? ATTNC_EMIT_BUNDLE : ATTNC_EMIT_SIMULATOR_BUNDLE;
    attnc_module_free(module);
    ASSERT_THAT(
        attnc_module_load(device, attnc_output_bundle(compile(source, options).get()), &module),
        IsOk());
  }

  /// For a GPU, since the simulator builds its kernels anew. No schedule asks for clusters yet.
  void loadInClusters(std::string_view source, int32_t size) {
    Bundle changed = *attnc_output_bundle(compile(source).get())->contents;
    for (Kernel &kernel : changed.variants[0].kernels)
      if (kernel.name == "forward")
        kernel.clusterSize = size;
    attnc_bundle bundle{std::make_shared<Bundle>(Bundle::deserialize(changed.serialize()))};
    attnc_module_free(module);
    ASSERT_THAT(attnc_module_load(device, &bundle, &module), IsOk());
  }

  void *allocate(size_t bytes) {
    EXPECT_THAT(attnc_device_allocate(device, bytes, &allocations.emplace_back()), IsOk());
    return allocations.back();
  }

  void copy(void *to, const void *from, size_t bytes) {
    EXPECT_THAT(attnc_device_copy(device, to, from, bytes, nullptr), IsOk());
  }

  attnc_tensor upload(const HostTensor &host) {
    attnc_tensor view = host.viewAt(allocate(host.bytes.size()));
    copy(view.data, host.bytes.data(), host.bytes.size());
    return view;
  }

  template <typename T>
  std::vector<T> download(const attnc_tensor &tensor) {
    std::vector<T> values(command::elementsOf({tensor.shape, tensor.shape + tensor.rank}));
    copy(values.data(), tensor.data, values.size() * sizeof(T));
    return values;
  }

  const attnc_tensor *integers(const std::vector<int32_t> &values) {
    HostTensor host(ATTNC_I32, {std::ssize(values)});
    std::memcpy(host.bytes.data(), values.data(), host.bytes.size());
    return &kept.emplace_back(upload(host));
  }

  /// Words of every magnitude.
  std::vector<int32_t> junk(size_t count) {
    std::vector<int32_t> words(count);
    for (int32_t &word : words)
      word = static_cast<int32_t>(random()) >> (random() % 32);
    return words;
  }

  void drawInputs(const Shape &shape) {
    for (attnc_tensor *tensor : {&q, &k, &v, &out})
      *tensor = upload(HostTensor::random(ATTNC_BF16, shape, random));
  }

  void addWorkspace() {
    ASSERT_THAT(attnc_workspace_size(module, &call, &call.workspace_bytes), IsOk());
    call.workspace = allocate(call.workspace_bytes);
  }

  attnc_plan filledPlan() {
    attnc_plan plan{sizeof plan};
    EXPECT_THAT(attnc_plan_size(module, &call, &plan.bytes), IsOk());
    plan.memory = allocate(plan.bytes);
    EXPECT_THAT(attnc_plan_fill(module, &call, &plan), IsOk());
    return plan;
  }

  /// Runs the call on an output of NaN, and gives its bytes.
  std::vector<char> forward() {
    std::vector<char> bytes(2 * command::elementsOf({out.shape, out.shape + out.rank}), '\xFF');
    copy(out.data, bytes.data(), bytes.size());
    EXPECT_THAT(attnc_forward(module, &call), IsOk());
    copy(bytes.data(), out.data, bytes.size());
    return bytes;
  }

  /// Counted in the order of memory.
  std::vector<int64_t> nanRowsOf(const std::vector<char> &bytes) const {
    std::vector<int64_t> rows;
    for (int64_t size = 2 * out.shape[out.rank - 1], row = 0; row * size < std::ssize(bytes); ++row)
      if (std::isnan(loadFloat(ATTNC_BF16, &bytes[row * size])))
        rows.push_back(row);
    return rows;
  }

  attnc_fault takeFault() {
    attnc_fault fault{sizeof fault};
    EXPECT_THAT(attnc_take_fault(module, nullptr, &fault), IsOk());
    return fault;
  }

  std::mt19937_64 random{1};

private:
  std::vector<void *> allocations;
  std::deque<attnc_tensor> kept;
};

#define ATTNC_ON_BOTH_DEVICES(Suite)                                                               \
  INSTANTIATE_TEST_SUITE_P(Devices, Suite, testing::Bool(),                                        \
                           [](auto test) { return test.param ? "Gpu" : "Simulator"; })

} // namespace attnc::test

#endif
