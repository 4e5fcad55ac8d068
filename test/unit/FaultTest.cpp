// Bad data on the device, as a C caller meets it.
#include "test/unit/Harness.h"

namespace attnc::test {
namespace {

constexpr int64_t kRows = 40;

class FaultTest : public OnDevice {
protected:
  std::array<attnc_value, 2> bindings{{{sizeof(attnc_value), "t"}, {sizeof(attnc_value), "at"}}};

  void SetUp() override {
    OnDevice::SetUp();
    if (IsSkipped())
      return;
    load("t: i32[n]\nat: i32[batch]\ndef mask(b, h, q, kv): return kv <= t[at[b] + q]");
    drawInputs({2, 1, kRows, 64});
    bindings[0].tensor = integers(std::vector<int32_t>(kRows, 9));
    call.bindings = bindings.data();
    call.binding_count = bindings.size();
  }

  /// Counted through both sequences.
  std::vector<int64_t> nanRowsFor(const std::vector<int32_t> &at) {
    bindings[1].tensor = integers(at);
    addWorkspace();
    return nanRowsOf(forward());
  }
};
ATTNC_ON_BOTH_DEVICES(FaultTest);

TEST_P(FaultTest, ItsRowsAreNanAndItsCauseIsToldOnce) {
  EXPECT_THAT(nanRowsFor({0, 0}), testing::IsEmpty());
  EXPECT_EQ(takeFault().cause, nullptr);

  EXPECT_THAT(nanRowsFor({0, 2}), testing::ElementsAre(78, 79));
  // A good call neither suffers from a fault nor clears it.
  EXPECT_THAT(nanRowsFor({0, 0}), testing::IsEmpty());
  attnc_fault fault = takeFault();
  EXPECT_THAT(fault.cause, testing::HasSubstr(":3:37: an index is outside dimension 0 of 't'"));
  EXPECT_EQ(fault.sequence, 1);
  EXPECT_EQ(takeFault().cause, nullptr);
}

TEST_P(FaultTest, ARefusedQuestionLosesNothing) {
  nanRowsFor({1, 0});
  attnc_fault unsized{};
  EXPECT_THAT(attnc_take_fault(module, nullptr, &unsized),
              FailsWith(ATTNC_INVALID_ARGUMENT, "struct_size"));
  EXPECT_THAT(attnc_take_fault(module, nullptr, nullptr),
              FailsWith(ATTNC_INVALID_ARGUMENT, "fault is NULL"));
  EXPECT_NE(takeFault().cause, nullptr);
}

TEST_P(FaultTest, AModuleWithoutChecksHasNone) {
  load("");
  EXPECT_EQ(takeFault().cause, nullptr);
}

} // namespace
} // namespace attnc::test
