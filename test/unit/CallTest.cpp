// Argument checks, launch arithmetic, threads and contexts.
#include "test/unit/Harness.h"

#include <dlfcn.h>
#include <thread>

namespace attnc::test {
namespace {

class CallTest : public OnDevice {
protected:
  void prepare() {
    load(kWindow);
    drawInputs({2, 2, 200, 64});
    addWorkspace();
  }

  void expectRefusal(const char *text, attnc_status status = ATTNC_INVALID_ARGUMENT) {
    EXPECT_THAT(attnc_forward(module, &call), FailsWith(status, text));
  }

  /// Shapes without memory.
  void describe(int64_t batch, int64_t heads, int64_t length) {
    q = k = v = {sizeof q, nullptr, ATTNC_BF16, 4, {batch, heads, length, 64}};
  }

  size_t workspaceBytes() {
    size_t bytes = 0;
    EXPECT_THAT(attnc_workspace_size(module, &call, &bytes), IsOk());
    return bytes;
  }
};
ATTNC_ON_BOTH_DEVICES(CallTest);

class ClusterTest : public CallTest {};
INSTANTIATE_TEST_SUITE_P(Devices, ClusterTest, testing::Values(true), [](auto) { return "Gpu"; });

TEST_P(ClusterTest, ChangesNoResult) {
  prepare();
  std::vector<char> alone = forward();
  loadInClusters(kWindow, 2);
  EXPECT_EQ(forward(), alone);
}

TEST_P(CallTest, NamesWhatIsWrongWithATensor) {
  prepare();
  const attnc_tensor good = k;
  auto refused = [&](const char *text) {
    expectRefusal(text);
    k = good;
  };
  k.data = static_cast<char *>(k.data) + 2;
  refused("k's address must be a multiple of 16 bytes");
  k.data = nullptr;
  refused("k's data is NULL");
  k.strides[2] = 68;
  refused("k's strides must be multiples of 16 bytes");
  k.strides[2] = -64;
  refused("k's strides must be multiples of 16 bytes");
  k.strides[3] = 2;
  refused("k's last stride must be 1");
  k.strides[0] = INT64_MAX;
  refused("k's strides overflow");
  k.dtype = ATTNC_F16;
  refused("k must be bf16, not f16");
  k.shape[2] = -1;
  refused("k has a negative size");
  k.rank = 9;
  refused("k has rank 9");
  k.struct_size = 0;
  refused("k: struct_size is not set");
  out.strides[1] = 0;
  refused("out is written, so no stride may be 0");
  call.out = nullptr;
  refused("out is NULL");
  EXPECT_THAT(attnc_forward(module, nullptr), FailsWith(ATTNC_INVALID_ARGUMENT, "call is NULL"));
  EXPECT_THAT(attnc_forward(nullptr, &call), FailsWith(ATTNC_INVALID_ARGUMENT, "module is NULL"));
}

TEST_P(CallTest, ChecksTheWorkspace) {
  prepare();
  --call.workspace_bytes;
  expectRefusal("bytes, but this call needs");
  ++call.workspace_bytes;
  call.workspace = static_cast<char *>(call.workspace) + 4;
  expectRefusal("workspace's address must be a multiple of 16");
}

TEST_P(CallTest, NamesTheMissingFlag) {
  prepare();
  call.partial_counts = integers({1});
  expectRefusal("--block-lists", ATTNC_UNSUPPORTED);
  call.cu_seqlens_q = call.cu_seqlens_kv = integers({0, 5});
  EXPECT_THAT(attnc_supports(module, &call), FailsWith(ATTNC_UNSUPPORTED, "--packed"));
}

TEST_P(CallTest, TakesStructsFromOlderAndNewerHeaders) {
  prepare();
  std::vector<char> expected = forward();
  call.struct_size = offsetof(attnc_call, stream);
  call.stream = &call; // past the end of an older caller's struct
  EXPECT_EQ(forward(), expected);

  struct {
    attnc_call call;
    int64_t later;
  } newer{call, 0};
  newer.call.struct_size = sizeof newer;
  newer.call.stream = nullptr;
  EXPECT_THAT(attnc_forward(module, &newer.call), IsOk());
  newer.later = 1;
  EXPECT_THAT(attnc_forward(module, &newer.call), FailsWith(ATTNC_UNSUPPORTED, "does not have"));
}

TEST_P(CallTest, SizesProblemsTooLargeToSimulate) {
  // The planner's own tiles would come with a second plan, for wide windows.
  load(kWindow, {.block_m = 128, .block_n = 128, .stages = 3});
  describe(65536, 32, 4);
  EXPECT_EQ(workspaceBytes(), 128 + 16 + 32) << "one table serves the whole batch";
  describe(1, 32, 1 << 20);
  EXPECT_EQ(workspaceBytes(), 128 + (size_t{1} << 24) + 20 * (size_t{1} << 13))
      << "two bits a tile";
  describe(1, 1, 1 << 28);
  EXPECT_THAT(attnc_supports(module, &call), FailsWith(ATTNC_UNSUPPORTED, "the limit is 1 GiB"));
  describe(1, 1, 1 << 30);
  EXPECT_THAT(attnc_supports(module, &call), FailsWith(ATTNC_INVALID_ARGUMENT, "below 2^30"));

  load("");
  describe(1, 1, 64);
  EXPECT_EQ(workspaceBytes(), 0);
  describe(65536, 32, 1 << 14);
  EXPECT_EQ(workspaceBytes(), 128) << "the ticket counter";
  describe((1 << 30) - 1, (1 << 30) - 1, (1 << 30) - 1);
  EXPECT_THAT(attnc_supports(module, &call), FailsWith(ATTNC_UNSUPPORTED, "tiles of queries"));
}

TEST_P(CallTest, AWorkspaceServesEverySmallerCall) {
  load("t: i32[n]\ndef mask(b, h, q, kv): return t[q + b] == t[kv + h]");
  auto below = [&](int64_t most) { return static_cast<int64_t>(random() % (most + 1)); };
  for (int round = 0; round < 300; ++round) {
    int64_t batch = below(9), heads = below(9), length = below(9000);
    describe(batch, heads, length);
    size_t larger = workspaceBytes();
    describe(below(batch), below(heads), below(length));
    ASSERT_LE(workspaceBytes(), larger);
  }
}

TEST_P(CallTest, BadOffsetsAreFaults) {
  load(kWindow, {.packed = 1});
  drawInputs({300, 2, 64});
  call.max_q_len = call.max_kv_len = 200;
  call.cu_seqlens_q = call.cu_seqlens_kv = integers({0, 100, 300});
  addWorkspace();
  EXPECT_THAT(nanRowsOf(forward()), testing::IsEmpty());
  EXPECT_EQ(takeFault().cause, nullptr);
  for (const std::vector<int32_t> &bad : {std::vector{-7, 100, INT32_MAX},
                                          {0, 100, 301},
                                          {250, 10, 200},
                                          {INT32_MAX, INT32_MIN, 5}}) {
    call.cu_seqlens_q = call.cu_seqlens_kv = integers(bad);
    EXPECT_THAT(nanRowsOf(forward()), testing::Contains(2 * 150));
    EXPECT_THAT(takeFault().cause, testing::HasSubstr("cu_seqlens"));
  }
}

TEST_P(CallTest, ThreadsShareAModule) {
  prepare();
  std::vector<char> expected = forward();
  std::array<attnc_tensor, 8> outputs{};
  std::vector<std::jthread> threads;
  for (attnc_tensor &own : outputs) {
    own = out;
    own.data = allocate(expected.size());
    addWorkspace();
    call.out = &own;
    threads.emplace_back(
        [this, mine = call] { EXPECT_THAT(attnc_forward(module, &mine), IsOk()); });
  }
  threads.clear();
  for (const attnc_tensor &own : outputs) {
    std::vector<char> bytes(expected.size());
    copy(bytes.data(), own.data, bytes.size());
    EXPECT_EQ(bytes, expected);
  }
}

using Contexts = CallTest;
INSTANTIATE_TEST_SUITE_P(Gpu, Contexts, testing::Values(true));

TEST_P(Contexts, AModuleServesASecondOne) {
  prepare();
  std::mt19937_64 sameInputs(1);
  std::vector<char> expected = forward();
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context = nullptr;
  auto create = reinterpret_cast<int (*)(void **, unsigned, int)>(dlsym(driver, "cuCtxCreate_v2"));
  auto pop = reinterpret_cast<int (*)(void **)>(dlsym(driver, "cuCtxPopCurrent_v2"));
  ASSERT_EQ(create(&context, 0, 0), 0);
  random = sameInputs;
  drawInputs({2, 2, 200, 64});
  addWorkspace();
  EXPECT_EQ(forward(), expected);
  EXPECT_EQ(pop(&context), 0);
}

} // namespace
} // namespace attnc::test
