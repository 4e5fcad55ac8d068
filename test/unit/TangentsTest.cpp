#include "test/unit/Harness.h"

namespace attnc::test {
namespace {

class TangentsTest : public OnDevice {
protected:
  attnc_tensor zeros{}, dout{};

  /// Only V moves, and along itself.
  void prepare() {
    load(kWindow, {.tangents = 1});
    drawInputs({1, 2, 150, 64});
    zeros = upload(HostTensor(ATTNC_BF16, {1, 2, 150, 64}));
    dout = upload(HostTensor(ATTNC_BF16, {1, 2, 150, 64}));
    call.dq = call.dk = &zeros;
    call.dv = &v;
    call.dout = &dout;
    ASSERT_THAT(attnc_tangents_workspace_size(module, &call, &call.workspace_bytes), IsOk());
    call.workspace = allocate(call.workspace_bytes);
  }

  void expectRefusal(attnc_status status, const char *text) {
    EXPECT_THAT(attnc_tangents(module, &call), FailsWith(status, text));
  }
};
ATTNC_ON_BOTH_DEVICES(TangentsTest);

TEST_P(TangentsTest, AttentionIsLinearInV) {
  prepare();
  ASSERT_THAT(attnc_tangents(module, &call), IsOk());
  EXPECT_EQ(download<uint16_t>(dout), download<uint16_t>(out));
}

TEST_P(TangentsTest, NamesWhatIsWrong) {
  prepare();
  call.workspace_bytes -= 1;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "the workspace has");
  call.dk = nullptr;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "dk is NULL");
  dout.strides[1] = 0;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "dout is written, so no stride may be 0");
  load(kWindow);
  expectRefusal(ATTNC_UNSUPPORTED, "compiled with --tangents");
}

} // namespace
} // namespace attnc::test
