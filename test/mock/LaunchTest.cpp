// What the runtime asks of the CUDA driver, which here is a mock.
#include "bench/HeapBytes.h"
#include "runtime/Bundle.h"
#include "runtime/CudaDriver.h"
#include "runtime/Error.h"
#include "test/mock/CudaMock.h"
#include "test/unit/Harness.h"

#include <thread>

namespace attnc::test {
namespace {

class LaunchTest : public OnDevice {
protected:
  void SetUp() override {
    OnDevice::SetUp();
    setenv("ATTNC_PTXAS", "", 1); // NOLINT(concurrency-mt-unsafe): no other thread runs yet.
    load(kWindow, {.decode = 1});
    drawInputs({2, 2, 500, 64});
    addWorkspace();
  }

  /// Takes turns at prefill and decoding.
  void launchMany(int count) const {
    attnc_tensor queries = q, results = out;
    attnc_call own = call;
    own.q = &queries;
    own.out = &results;
    for (int i = 0; i < count; ++i) {
      queries.shape[2] = results.shape[2] = 1 + i % 32;
      ASSERT_THAT(attnc_forward(module, &own), IsOk());
    }
  }
};
INSTANTIATE_TEST_SUITE_P(Mock, LaunchTest, testing::Values(true));

TEST_P(LaunchTest, EvenAFirstLaunchOnlyLaunches) {
  int others = cudaCalls().others, launches = cudaCalls().launches;
  launchMany(32);
  EXPECT_EQ(cudaCalls().others, others);
  // The plan, the list and attention. Over 16 queries, a merge and the search for hidden NaN
  // follow.
  EXPECT_EQ(cudaCalls().launches - launches, 16 * 3 + 16 * 5);
}

TEST_P(LaunchTest, DecodingEqualLengthsIsOneLaunch) {
  auto launchesFor = [&](int64_t batch, int32_t splits) {
    call.splits = splits;
    drawInputs({batch, 2, 500, 16});
    q.shape[2] = out.shape[2] = 1;
    addWorkspace();
    int before = cudaCalls().launches;
    EXPECT_THAT(attnc_forward(module, &call), IsOk());
    return cudaCalls().launches - before;
  };
  load("", {.head_dim = 16, .decode = 1});
  EXPECT_EQ(launchesFor(1, 0), 1);
  EXPECT_EQ(launchesFor(64, 0), 1);
  EXPECT_EQ(launchesFor(64, 1), 1);
  EXPECT_EQ(launchesFor(64, 3), 1);
}

TEST_P(LaunchTest, WhatTheHostCanProveNeedsNoKernel) {
  std::array<int32_t, 500> documents{};
  attnc_tensor tensor{sizeof tensor, documents.data(), ATTNC_I32, 1, {500}, {1}};
  attnc_value binding{sizeof binding, "t", 0, &tensor};
  auto launchesFor = [&](const char *mask, int64_t queries) {
    load(concat("t: i32[n]\ndef mask(b, h, q, kv): return ", mask));
    call.bindings = &binding;
    call.binding_count = 1;
    q.shape[2] = out.shape[2] = queries;
    addWorkspace();
    int before = cudaCalls().launches;
    EXPECT_THAT(attnc_forward(module, &call), IsOk());
    return cudaCalls().launches - before;
  };
  const char *packed = "kv <= q and t[q] == t[kv]";
  int planAndAttention = launchesFor(packed, 500);
  EXPECT_EQ(planAndAttention, 5);
  EXPECT_EQ(launchesFor(packed, 400), planAndAttention + 1) << "the last keys are hidden";
  EXPECT_EQ(launchesFor("kv <= q and t[t[q]] == t[t[kv]]", 500), planAndAttention + 2)
      << "indices are on the device";
}

TEST_P(LaunchTest, AHundredThousandLeaveTheHeapFlat) {
  launchMany(1000);
  size_t before = heapBytes();
  launchMany(100'000);
  EXPECT_GT(before, 0);
  EXPECT_LE(heapBytes(), before);
}

TEST_P(LaunchTest, ThreadsShareAModule) {
  int launches = cudaCalls().launches;
  std::vector<std::jthread> threads(8);
  for (std::jthread &thread : threads)
    thread = std::jthread([this] { launchMany(320); });
  threads.clear();
  EXPECT_EQ(cudaCalls().launches - launches, 8 * 160 * (3 + 5));
}

TEST_P(LaunchTest, ADriversFailureBecomesAStatus) {
  cudaCalls().launchResult = 719;
  EXPECT_THAT(attnc_forward(module, &call), FailsWith(ATTNC_DEVICE_ERROR, "a mock failure"));
  cudaCalls().launchResult = 0;
  EXPECT_THAT(attnc_forward(module, &call), IsOk());
}

TEST_P(LaunchTest, SizesThatWouldOverflowAnAddressAreRefused) {
  for (int64_t bytes : {INT64_MAX, int64_t{-16}}) {
    for (bool ofPlan : {false, true}) {
      Bundle changed = *attnc_output_bundle(compile(kWindow).get())->contents;
      Variant &variant = changed.variants[0];
      (ofPlan ? variant.plan.bytes : variant.workspaceBytes) =
          static_cast<FormulaId>(variant.formulas.size());
      variant.formulas.push_back({Formula::Kind::Constant, bytes});
      attnc_bundle bundle{std::make_shared<Bundle>(changed)};
      attnc_module_free(module);
      ASSERT_THAT(attnc_module_load(device, &bundle, &module), IsOk());
      EXPECT_THAT(attnc_forward(module, &call), FailsWith(ATTNC_UNSUPPORTED, "no device can hold"));
    }
  }
}

TEST_P(LaunchTest, AReportReadsNothingOutsideThePlan) {
  Bundle changed = *attnc_output_bundle(compile(kWindow).get())->contents;
  Variant &variant = changed.variants[0];
  variant.plan.rowBytes = variant.plan.bytes;
  attnc_bundle bundle{std::make_shared<Bundle>(changed)};
  attnc_module_free(module);
  ASSERT_THAT(attnc_module_load(device, &bundle, &module), IsOk());
  attnc_plan plan = filledPlan();
  call.plan = &plan;
  attnc_tile_report report{sizeof report};
  EXPECT_THAT(attnc_plan_report(module, &call, &report),
              FailsWith(ATTNC_INVALID_BUNDLE, "its classes do not fit its plan"));
}

TEST_P(LaunchTest, AKernelsClustersMustDivideItsBlocks) {
  loadInClusters(kWindow, 4);
  addWorkspace();
  EXPECT_THAT(attnc_forward(module, &call), IsOk());
  EXPECT_EQ(cudaCalls().clusterSize, 4);
  loadInClusters(kWindow, 3);
  EXPECT_THAT(attnc_forward(module, &call),
              FailsWith(ATTNC_INVALID_BUNDLE, "32 blocks, which do not form clusters of 3"));
}

TEST_P(LaunchTest, TensorMapsHaveTheirOwnElements) {
  load("", {.quantize = ATTNC_QUANTIZE_INT8});
  addWorkspace();
  cudaCalls().mapTypes = 0;
  EXPECT_THAT(attnc_forward(module, &call), IsOk());
  EXPECT_EQ(cudaCalls().mapTypes, 1 << cuda::kUint8 | 1 << cuda::kUint16);
}

TEST_P(LaunchTest, FreeingAModuleUnloadsItsCode) {
  EXPECT_GT(cudaCalls().loadedLibraries, 0);
  attnc_module_free(module);
  module = nullptr;
  EXPECT_EQ(cudaCalls().loadedLibraries, 0);
}

} // namespace
} // namespace attnc::test
