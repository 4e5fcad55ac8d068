#include "test/unit/Harness.h"

#include <span>

namespace attnc::test {
namespace {

class StatisticsTest : public OnDevice {
protected:
  attnc_tensor weights{}, indices{}, counts{};

  /// A pair weighs its key's position, so that every sum is known exactly.
  void prepare() {
    load("def mask(b, h, q, kv): return kv <= q\n"
         "def weight(s, b, h, q, kv): return kv",
         {.statistics = 1});
    drawInputs({1, 2, 100, 64});
    call.v = call.out = nullptr;
    call.pool_kv = 10;
    weights = upload(HostTensor(ATTNC_F32, {1, 1, 100, 10}));
    indices = upload(HostTensor(ATTNC_I32, {1, 1, 100, 3}));
    counts = upload(HostTensor(ATTNC_I32, {1, 1, 100}));
    call.weights = &weights;
    call.top_indices = &indices;
    call.top_counts = &counts;
    ASSERT_THAT(attnc_statistics_workspace_size(module, &call, &call.workspace_bytes), IsOk());
    call.workspace = allocate(call.workspace_bytes);
  }

  void expectRefusal(attnc_status status, const char *text) {
    EXPECT_THAT(attnc_statistics(module, &call), FailsWith(status, text));
  }
};
ATTNC_ON_BOTH_DEVICES(StatisticsTest);

TEST_P(StatisticsTest, OneCallGivesTheSumsAndTheLargestOfThem) {
  prepare();
  ASSERT_THAT(attnc_statistics(module, &call), IsOk());
  std::vector<float> expected(1000);
  for (size_t row = 0; row < 100; ++row)
    for (size_t key = 0; key <= row; ++key)
      expected[10 * row + key / 10] += static_cast<float>(2 * key);
  EXPECT_EQ(download<float>(weights), expected);
  std::vector<int32_t> lists = download<int32_t>(indices), sizes = download<int32_t>(counts);
  auto listOf = [&](size_t row) { return std::span(lists).subspan(3 * row, 3); };
  EXPECT_THAT(listOf(12), testing::ElementsAre(0, 1, -1));
  EXPECT_THAT(listOf(90), testing::ElementsAre(6, 7, 8));
  EXPECT_THAT(listOf(99), testing::ElementsAre(7, 8, 9));
  EXPECT_EQ(sizes[12], 2);
  EXPECT_EQ(sizes[99], 3);
}

TEST_P(StatisticsTest, NamesWhatIsWrong) {
  prepare();
  call.workspace_bytes -= 1;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "the workspace has");
  weights.shape[3] = 9;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "[1, 1, 100, 10]");
  weights.shape[1] = 3;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "3 heads, which do not divide q's 2");
  call.top_counts = nullptr;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "go together");
  call.weights = call.top_indices = nullptr;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "asks for none");
  call.pool_q = -1;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "cannot be negative");
  call.entropy = &weights;
  expectRefusal(ATTNC_UNSUPPORTED, "have no entropy");
  load(kWindow);
  expectRefusal(ATTNC_UNSUPPORTED, "compiled with --statistics");
}

} // namespace
} // namespace attnc::test
