#include "test/unit/Harness.h"

namespace attnc::test {
namespace {

constexpr std::array kLearned = {"t"};
constexpr std::string_view kBiased = "t: f32[heads, 64]\n"
                                     "def mask(b, h, q, kv): return kv <= q + h\n"
                                     "def score(s, b, h, q, kv): return s + t[h, (q - kv) % 64]";

class BackwardTest : public OnDevice {
protected:
  int32_t headDim = 64;
  attnc_tensor lse{}, dout{}, dq{}, dk{}, dv{}, table{}, dTable{};
  attnc_value binding{sizeof binding, "t", 0, &table}, gradient{sizeof gradient, "t", 0, &dTable};

  /// Up to and including the forward pass.
  void prepare(const attnc_compile_options &options = {.learned = kLearned.data(),
                                                       .learned_count = 1}) {
    load(kBiased, options);
    headDim = options.head_dim ? options.head_dim : 64;
    drawInputs({2, 2, 300, headDim});
    for (attnc_tensor *tensor : {&dout, &dq, &dk, &dv})
      *tensor = upload(HostTensor::random(ATTNC_BF16, {2, 2, 300, headDim}, random));
    for (attnc_tensor *tensor : {&table, &dTable})
      *tensor = upload(HostTensor::random(ATTNC_F32, {2, 64}, random));
    lse = upload(HostTensor(ATTNC_F32, {2, 2, 300}));
    call.lse = &lse;
    call.bindings = &binding;
    call.binding_count = 1;
    addWorkspace();
    forward();
    call.dout = &dout;
    call.dq = &dq;
    call.dk = &dk;
    call.dv = &dv;
    call.gradients = &gradient;
    call.gradient_count = options.learned_count;
    call.workspace = allocate(call.workspace_bytes = backwardBytes());
  }

  size_t backwardBytes() {
    size_t bytes = 0;
    EXPECT_THAT(attnc_backward_workspace_size(module, &call, &bytes), IsOk());
    return bytes;
  }

  size_t bytesFor(int64_t batch, int64_t heads, int64_t kvHeads, int64_t qLen, int64_t kvLen) {
    q = {sizeof q, nullptr, ATTNC_BF16, 4, {batch, heads, qLen, headDim}};
    k = v = {sizeof k, nullptr, ATTNC_BF16, 4, {batch, kvHeads, kvLen, headDim}};
    return backwardBytes();
  }

  /// Runs the call, and gives the bytes of dK.
  std::vector<char> backward() {
    std::vector<char> bytes(2 * command::elementsOf({dk.shape, dk.shape + dk.rank}), '\xFF');
    copy(dk.data, bytes.data(), bytes.size());
    EXPECT_THAT(attnc_backward(module, &call), IsOk());
    copy(bytes.data(), dk.data, bytes.size());
    return bytes;
  }

  void expectRefusal(attnc_status status, const char *text) {
    EXPECT_THAT(attnc_backward(module, &call), FailsWith(status, text));
  }
};
TEST_P(BackwardTest, TheWorkspaceOfWideHeadsFollowsItsCap) {
  constexpr int64_t kMiB = 1 << 20;
  load(kWindow, {.head_dim = 512, .backward = 1});
  q = {sizeof q, nullptr, ATTNC_BF16, 4, {1, 32, 16384, 512}};
  k = v = {sizeof k, nullptr, ATTNC_BF16, 4, {1, 4, 16384, 512}};
  EXPECT_LT(backwardBytes(), 2048 * kMiB);
  size_t byDefault = backwardBytes();
  call.stored_tile_cap = 256 * kMiB;
  EXPECT_LE(backwardBytes(), byDefault - 700 * kMiB);
  q.shape[2] = k.shape[2] = v.shape[2] = 1024;
  call.stored_tile_cap = 1024 * kMiB;
  EXPECT_GT(backwardBytes(), 128 * kMiB) << "a cap that is given may pass the default's bound";
  call.stored_tile_cap = -1;
  EXPECT_THAT(attnc_backward_workspace_size(module, &call, &byDefault),
              FailsWith(ATTNC_INVALID_ARGUMENT, "stored_tile_cap"));
}

ATTNC_ON_BOTH_DEVICES(BackwardTest);

TEST_P(BackwardTest, WritesALearnedGradientWithAnyStrides) {
  prepare();
  std::array<float, 128> byRows{}, byColumns{};
  backward();
  copy(byRows.data(), dTable.data, sizeof byRows);
  dTable.strides[0] = 1;
  dTable.strides[1] = 2;
  backward();
  copy(byColumns.data(), dTable.data, sizeof byColumns);
  for (size_t i = 0; i < byRows.size(); ++i) {
    EXPECT_NE(byRows[i], 0);
    EXPECT_EQ(byRows[i], byColumns[i % 64 * 2 + i / 64]);
  }
}

TEST_P(BackwardTest, NamesWhatIsMissing) {
  prepare();
  call.gradient_count = 0;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "'t' is learned, but the call has no tensor");
  call.gradient_count = 1;
  dTable.shape[1] = 63;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "the gradient of 't': it must have the shape [2, 64]");
  dTable.shape[1] = 64;
  call.workspace_bytes -= 1;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "the workspace has");
  dk.strides[0] = 0;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "dk is written, so no stride may be 0");
  call.dropout = 0.5;
  expectRefusal(ATTNC_UNSUPPORTED, "compiled with --dropout");
  call.lse = nullptr;
  expectRefusal(ATTNC_INVALID_ARGUMENT, "lse is NULL");
}

TEST_P(BackwardTest, NamesTheFlagThatABundleLacks) {
  prepare({.backward = 1});
  call.gradient_count = 1;
  expectRefusal(ATTNC_UNSUPPORTED, "compiled with --grad t");
  load(kBiased);
  expectRefusal(ATTNC_UNSUPPORTED, "compiled with --backward");
  EXPECT_THAT(attnc_supports(module, &call), FailsWith(ATTNC_UNSUPPORTED, "--backward"));
}

TEST_P(BackwardTest, APlanServesBothPassesIfItsModuleHadBoth) {
  prepare({.backward = 1});
  std::vector<char> output = forward(), expected = backward();
  attnc_plan both = filledPlan();
  load(kBiased);
  attnc_plan forwardOnly = filledPlan();
  call.plan = &both;
  EXPECT_EQ(forward(), output);
  load(kBiased, {.backward = 1});
  EXPECT_EQ(backward(), expected);
  call.plan = &forwardOnly;
  EXPECT_EQ(forward(), output);
  expectRefusal(ATTNC_INVALID_ARGUMENT, "without a backward pass");
  call.plan = &both;
  load(kBiased, {.backward = 1, .bwd_block_m = 32});
  expectRefusal(ATTNC_INVALID_ARGUMENT, "for tiles other than");
}

TEST_P(BackwardTest, AGarbagePlanNeverHangsOrReachesOutside) {
  // One pass, two passes, and stored tiles.
  for (auto [size, deterministic, splits] : {std::array{64, 0, 2}, {64, 1, 2}, {192, 0, 0}}) {
    call = {sizeof call, &q, &k, &v, &out};
    prepare({.head_dim = size, .backward = 1, .deterministic = deterministic});
    k.shape[1] = v.shape[1] = dk.shape[1] = dv.shape[1] = 1;
    call.splits = splits;
    call.workspace = allocate(call.workspace_bytes = backwardBytes());
    attnc_plan plan = filledPlan();
    call.plan = &plan;
    std::vector<int32_t> words(plan.bytes / 4);
    // Few rounds, as every row that such a plan leaves unwritten takes the slow path.
    for (int round = 0; round < 2; ++round) {
      for (int32_t &word : words)
        word = static_cast<int32_t>(random()) >> (random() % 32);
      copy(plan.memory, words.data(), plan.bytes);
      backward();
    }
  }
}

TEST_P(BackwardTest, TheWorkspaceGrowsLinearlyWithLength) {
  for (int32_t deterministic : {0, 1}) {
    load("", {.backward = 1, .deterministic = deterministic});
    size_t base = bytesFor(1, 16, 16, 1 << 16, 1 << 16),
           step = bytesFor(1, 16, 16, 2 << 16, 2 << 16) - base;
    EXPECT_EQ(bytesFor(1, 16, 16, 65 << 16, 65 << 16), base + 64 * step);
    EXPECT_EQ(step, (size_t{16} << 16) / 64 * (64 * (deterministic ? 8 : 8 + 4 * 64) + 4))
        << "a delta, a correction of the LSE, dQ in fp32, and a mark for each 64 rows";
  }
}

TEST_P(BackwardTest, TheWorkspaceIsAtMostFourTimesQOr128MiB) {
  for (int32_t size : {32, 128, 192, 256, 512}) {
    load(kWindow, {.head_dim = headDim = size, .backward = 1});
    for (auto [batch, heads, kvHeads, length] : {std::array<int64_t, 4>{1, 8, 8, 8192},
                                                 {1, 32, 8, 4096},
                                                 {1, 8, 1, 2048},
                                                 {1, 16, 2, 32768},
                                                 {384, 4, 4, 384},
                                                 {128, 16, 16, 257}})
      EXPECT_LE(bytesFor(batch, heads, kvHeads, length, length),
                std::max<size_t>(4 * batch * heads * length * size * 2, 128 << 20))
          << size << ": " << batch << " x " << heads << " x " << length;
  }
  load(kWindow, {.head_dim = headDim = 72, .backward = 1});
  EXPECT_LE(bytesFor(32, 16, 16, 729, 729), 4 * 32 * 16 * 729 * 72 * 2) << "with padded sums";
}

TEST_P(BackwardTest, AWorkspaceServesEverySmallerCall) {
  auto upTo = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  // The second has bits in its plan, and stores its tiles up to some length.
  for (auto [source, size] :
       {std::pair<std::string_view, int32_t>(kWindow, 64),
        {"def mask(b, h, q, kv): return (q % 7 * kv + q // 5) % 11 < abs(kv % 9 - b)", 256}}) {
    load(source, {.head_dim = headDim = size, .backward = 1});
    for (int round = 0; round < 300; ++round) {
      int64_t batch = upTo(4), heads = 2 * upTo(4), qLen = upTo(int64_t{140} * size),
              kvLen = upTo(int64_t{140} * size);
      EXPECT_LE(bytesFor(upTo(batch), heads, upTo(2), upTo(qLen), upTo(kvLen)),
                bytesFor(batch, heads, 2, qLen, kvLen));
    }
  }
}

} // namespace
} // namespace attnc::test
