#include "test/unit/Harness.h"

namespace attnc::test {
namespace {

class PlanTest : public OnDevice {
protected:
  attnc_plan plan{};

  /// Gives the output without the plan.
  std::vector<char> prepare(std::string_view source = kWindow) {
    load(source, {.block_m = 128, .block_n = 128});
    drawInputs({2, 2, 400, 64});
    addWorkspace();
    std::vector<char> output = forward();
    plan = filledPlan();
    call.plan = &plan;
    return output;
  }

  size_t planBytes(int64_t heads, int64_t queries, int64_t keys) {
    q = {sizeof q, nullptr, ATTNC_BF16, 4, {1, heads, queries, 64}};
    k = v = {sizeof k, nullptr, ATTNC_BF16, 4, {1, heads, keys, 64}};
    size_t bytes = 0;
    EXPECT_THAT(attnc_plan_size(module, &call, &bytes), IsOk());
    return bytes;
  }

  void expectRefusal(const char *text) {
    EXPECT_THAT(attnc_forward(module, &call), FailsWith(ATTNC_INVALID_ARGUMENT, text));
  }
};
ATTNC_ON_BOTH_DEVICES(PlanTest);

TEST_P(PlanTest, ServesManyCallsWithASmallerWorkspace) {
  std::vector<char> expected = prepare();
  size_t withOwnPlan = call.workspace_bytes;
  addWorkspace();
  EXPECT_EQ(call.workspace_bytes, withOwnPlan - plan.bytes);
  EXPECT_EQ(forward(), expected);
  EXPECT_EQ(forward(), expected);
}

TEST_P(PlanTest, ServesAnotherProgramWithTheSameMask) {
  std::vector<char> expected = prepare();
  load("unused: f32 = 0\n" + std::string(kWindow) + "\ndef sink(b, h): return -inf",
       {.block_m = 128, .block_n = 128});
  EXPECT_EQ(forward(), expected);
}

TEST_P(PlanTest, IsRefusedForAnythingElseThatTheHostSees) {
  prepare();
  attnc_value window{sizeof window, "window", 101};
  call.bindings = &window;
  call.binding_count = 1;
  expectRefusal("other values of the mask's parameters");
  call.binding_count = 0;

  k.shape[2] = v.shape[2] = 399;
  expectRefusal("other lengths");
  k.shape[2] = v.shape[2] = 400;

  plan.bytes = 8;
  expectRefusal("the plan has 8 bytes");
  load(kWindow, {.block_m = 128, .block_n = 64});
  expectRefusal("tiles other than 128 x 64");
  load("def mask(b, h, q, kv): return kv <= q", {.block_m = 128, .block_n = 128});
  expectRefusal("another mask");
  plan = {sizeof plan};
  expectRefusal("has not been filled");
}

TEST_P(PlanTest, ReportsItsTiles) {
  prepare();
  std::array<uint8_t, 16> classes{};
  attnc_tile_report report{
      .struct_size = sizeof report, .classes = classes.data(), .class_capacity = classes.size()};
  ASSERT_THAT(attnc_plan_report(module, &call, &report), IsOk());
  EXPECT_THAT(classes, testing::ElementsAre(3, 0, 0, 0, 3, 3, 0, 0, 0, 3, 3, 0, 0, 0, 3, 3));
  EXPECT_EQ(std::tuple(report.full, report.partial, report.empty), std::tuple(0, 4 * 7, 4 * 9));
  report.class_capacity = 15;
  EXPECT_THAT(attnc_plan_report(module, &call, &report),
              FailsWith(ATTNC_INVALID_ARGUMENT, "room for 16"));
}

TEST_P(PlanTest, OrdersTheLongestRowsFirst) {
  prepare("def mask(b, h, q, kv): return kv // 128 <= (2, 0, 3, 0)[q // 128]");
  // A word of classes for each row, then (row, tiles, first word, last word, rank).
  std::array<int32_t, 4 + 4 * 5> words{};
  copy(words.data(), plan.memory, sizeof words);
  EXPECT_THAT(std::vector(words.begin() + 4, words.end()),
              testing::ElementsAre(2, 4, 0, 0, 1, 0, 3, 0, 0, 2, 1, 1, 0, 0, 0, 3, 1, 0, 0, 3));
}

TEST_P(PlanTest, GarbageNeverHangsOrReadsOutside) {
  // The second descends, and the third has bits.
  for (const std::string &source :
       {std::string(kWindow), std::string(kWindow) + "\ndef score(s, b, h, q, kv): return s * s",
        std::string(
            "def mask(b, h, q, kv): return (q % 7 * kv + q // 5) % 11 < abs(kv % 9 - 4)")}) {
    call.plan = nullptr;
    std::vector<char> expected = prepare(source);
    for (int round = 0; round < 12; ++round) {
      copy(plan.memory, junk(plan.bytes / 4).data(), plan.bytes);
      // Not on an output of NaN, whose unwritten rows would all take the slow path.
      EXPECT_THAT(attnc_forward(module, &call), IsOk());
    }
    ASSERT_THAT(attnc_plan_fill(module, &call, &plan), IsOk());
    EXPECT_EQ(forward(), expected);
  }
}

TEST_P(PlanTest, GrowsLinearlyInLongCalls) {
  load(kWindow, {.block_m = 128, .block_n = 128});
  for (int64_t length : {2'000'000, 10'000'000, 100'000'000})
    EXPECT_LT(planBytes(1, length, length), 17 * length);
}

TEST_P(PlanTest, HasRoomForEverySmallerCall) {
  load("def mask(b, h, q, kv): return 0 <= q - kv < h", {.block_m = 128, .block_n = 128});
  // On both sides of each length at which rows change their form or their room.
  std::vector<int64_t> lengths = {1};
  for (int64_t tiles : {256, 2048, 4096, 8192, 65'536, 70'000, 262'144})
    lengths.insert(lengths.end(), {tiles * 128, tiles * 128 + 1});
  for (int64_t heads : {1, 3}) {
    for (size_t i = 1; i < lengths.size(); ++i) {
      for (int64_t other : lengths) {
        EXPECT_LE(planBytes(heads, lengths[i - 1], other), planBytes(heads, lengths[i], other));
        EXPECT_LE(planBytes(heads, other, lengths[i - 1]), planBytes(heads, other, lengths[i]));
      }
    }
  }
}

TEST_P(PlanTest, GarbageInRunsNeverHangsOrReadsOutside) {
  constexpr int32_t kKeys = 8200 * 16;
  for (const char *more : {"", "\ndef score(s, b, h, q, kv): return s * s"}) {
    load(std::string(kWindow) + more, {.head_dim = 8, .packed = 1, .block_m = 64, .block_n = 16});
    q = upload(HostTensor::random(ATTNC_BF16, {70, 1, 8}, random));
    out = upload(HostTensor::random(ATTNC_BF16, {70, 1, 8}, random));
    k = v = upload(HostTensor::random(ATTNC_BF16, {kKeys, 1, 8}, random));
    // Empty sequences give it enough rows for runs, and the short one bounds the work.
    std::vector<int32_t> queries(300, 70), keys(300, kKeys);
    queries[0] = keys[0] = 0;
    keys[1] = 200;
    call.cu_seqlens_q = integers(queries);
    call.cu_seqlens_kv = integers(keys);
    call.plan = nullptr;
    addWorkspace();
    std::vector<char> expected = forward();
    plan = filledPlan();
    call.plan = &plan;
    ASSERT_LT(plan.bytes, 301 * (8200 / 4 + 20));
    for (int round = 0; round < 8; ++round) {
      std::vector<int32_t> words = junk(plan.bytes / 4);
      // Every rank names a row that has queries.
      for (size_t rank = 0; rank < 301; ++rank)
        words[size_t{301} * 512 + 5 * rank] = static_cast<int32_t>(rank % 2);
      copy(plan.memory, words.data(), plan.bytes);
      EXPECT_THAT(attnc_forward(module, &call), IsOk());
      attnc_tile_report report{sizeof report};
      ASSERT_THAT(attnc_plan_report(module, &call, &report), IsOk());
      EXPECT_GE(report.empty, 0);
      EXPECT_EQ(report.empty + report.partial + report.full, 2 * 13);
    }
    ASSERT_THAT(attnc_plan_fill(module, &call, &plan), IsOk());
    EXPECT_EQ(forward(), expected);
  }
}

} // namespace
} // namespace attnc::test
