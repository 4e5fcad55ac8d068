#include "runtime/Bundle.h"
#include "runtime/Architecture.h"
#include "runtime/Error.h"
#include "test/unit/Harness.h"

namespace attnc::test {
namespace {

constexpr size_t kHeaderBytes = 32, kVersionAt = 8, kChecksumAt = 24;

std::string bundleBytes(std::string_view source = kWindow) {
  Owned<attnc_output> output = compile(source, {.emit = ATTNC_EMIT_SIMULATOR_BUNDLE});
  size_t size = 0;
  const void *data = attnc_output_data(output.get(), &size);
  return {static_cast<const char *>(data), size};
}

attnc_status tryLoad(std::string_view bytes) {
  attnc_bundle *bundle = nullptr;
  attnc_status status = attnc_bundle_load(bytes.data(), bytes.size(), &bundle);
  EXPECT_EQ(bundle != nullptr, status == ATTNC_OK);
  attnc_bundle_free(bundle);
  return status;
}

attnc_status tryModule(const attnc_simulator_options &options) {
  attnc_device *device = nullptr;
  attnc_module *module = nullptr;
  EXPECT_THAT(attnc_device_open_simulator(&options, &device), IsOk());
  Owned<attnc_output> output =
      compile(kWindow, {.emit = ATTNC_EMIT_SIMULATOR_BUNDLE, .head_dim = 128});
  attnc_status status = attnc_module_load(device, attnc_output_bundle(output.get()), &module);
  attnc_module_free(module);
  attnc_device_free(device);
  return status;
}

TEST(Bundle, RoundTrips) {
  std::string bytes = bundleBytes();
  EXPECT_EQ(Bundle::deserialize(bytes).serialize(), bytes);
  EXPECT_EQ(Bundle::deserialize(bytes).source, kWindow);
  EXPECT_EQ(bundleBytes(), bytes) << "compiling is repeatable";
}

TEST(Bundle, ListsItsParameters) {
  Owned<attnc_output> output =
      compile("t: f16[heads, 7]\nx: f32 = 1.5\ndef mask(b, h, q, kv): return t[h, 0] > 0",
              {.emit = ATTNC_EMIT_SIMULATOR_BUNDLE});
  const attnc_bundle *bundle = attnc_output_bundle(output.get());
  attnc_parameter tensor{sizeof tensor}, scalar{sizeof scalar};
  ASSERT_THAT(attnc_bundle_get_parameter(bundle, 0, &tensor), IsOk());
  ASSERT_THAT(attnc_bundle_get_parameter(bundle, 1, &scalar), IsOk());
  EXPECT_STREQ(tensor.size_names[0], "heads");
  EXPECT_EQ(std::tuple(tensor.dtype, tensor.rank, tensor.sizes[1], tensor.in_mask),
            std::tuple(int{ATTNC_F16}, 2, 7, 1));
  EXPECT_EQ(std::tuple(scalar.rank, scalar.default_value, scalar.in_mask), std::tuple(0, 1.5, 0));
  EXPECT_THAT(attnc_bundle_get_parameter(bundle, 2, &scalar),
              FailsWith(ATTNC_INVALID_ARGUMENT, "no parameter 2"));
}

TEST(Bundle, EveryCutIsRefused) {
  std::string bytes = bundleBytes("");
  for (size_t size = 1; size < bytes.size(); ++size)
    ASSERT_THAT(tryLoad(std::string_view(bytes).substr(0, size)),
                FailsWith(ATTNC_INVALID_BUNDLE, "cut short"));
  EXPECT_THAT(tryLoad("def mask(b, h, q, kv): ..."),
              FailsWith(ATTNC_INVALID_BUNDLE, "not an attnc bundle"));
}

TEST(Bundle, AFlippedBitIsRefused) {
  std::string bytes = bundleBytes();
  bytes[bytes.size() / 2] ^= 4;
  EXPECT_THAT(tryLoad(bytes), FailsWith(ATTNC_INVALID_BUNDLE, "checksum"));
}

TEST(Bundle, ANewerFormatIsNamed) {
  std::string bytes = bundleBytes();
  bytes[kVersionAt] = kBundleVersion + 1;
  EXPECT_THAT(tryLoad(bytes), FailsWith(ATTNC_UNSUPPORTED, "use a newer attnc"));
}

TEST(Bundle, DamageBehindAValidChecksumIsRefusedOrHarmless) {
  const std::string original = bundleBytes();
  std::mt19937_64 random(1);
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string bytes = original;
    bytes[kHeaderBytes + random() % (bytes.size() - kHeaderBytes)] = static_cast<char>(random());
    storeAs(&bytes[kChecksumAt], hashBytes(std::string_view(bytes).substr(kHeaderBytes)));
    attnc_status status = tryLoad(bytes);
    ASSERT_THAT(status, testing::AnyOf(ATTNC_OK, ATTNC_INVALID_BUNDLE));
    refused += status == ATTNC_OK ? 0 : 1;
  }
  EXPECT_GT(refused, 1000);
}

TEST(Module, IsCheckedAgainstTheDevice) {
  constexpr size_t kSize = sizeof(attnc_simulator_options);
  EXPECT_THAT(tryModule({kSize}), IsOk());
  EXPECT_THAT(tryModule({kSize, 89}),
              FailsWith(ATTNC_UNSUPPORTED, "for sm_90, but the simulator is sm_89"));
  EXPECT_THAT(tryModule({.struct_size = kSize, .shared_limit = 101376}),
              FailsWith(ATTNC_UNSUPPORTED, "bytes of shared memory; the simulator allows 101,376"));
}

TEST(Architecture, HasCudasLimits) {
  EXPECT_EQ(Architecture::numbered(80).sharedLimit, 166912);
  EXPECT_EQ(Architecture::numbered(89).sharedLimit, 101376);
  EXPECT_EQ(Architecture::numbered(90).sharedLimit, 232448);
  EXPECT_EQ(Architecture::numbered(90).sharedLimitFor(2), 115712);
  EXPECT_THROW(Architecture::numbered(75), Error);
}

TEST(Formula, Saturates) {
  using Kind = Formula::Kind;
  EXPECT_EQ(combine(Kind::Multiply, int64_t{1} << 40, int64_t{1} << 40), INT64_MAX);
  EXPECT_EQ(combine(Kind::Subtract, INT64_MIN, 1), INT64_MIN);
  EXPECT_EQ(combine(Kind::Divide, INT64_MIN, -1), INT64_MAX);
  EXPECT_EQ(combine(Kind::Divide, 5, 0), 0);
  EXPECT_EQ(combine(Kind::ShiftLeft, 3, 200), INT64_MAX);
  EXPECT_EQ(combine(Kind::CeilLog2, 33, 0), 6);
}

TEST(Dtype, EverySixteenBitValueRoundTripsAndTiesGoToEven) {
  for (int32_t dtype : {ATTNC_BF16, ATTNC_F16}) {
    auto valueOf = [&](uint16_t bits) { return loadFloat(dtype, &bits); };
    for (uint16_t bits = 0; std::isfinite(valueOf(bits + 1)); ++bits) {
      ASSERT_EQ(toHalfBits(dtype, valueOf(bits)), bits);
      ASSERT_EQ(toHalfBits(dtype, -(valueOf(bits) + valueOf(bits + 1)) / 2),
                0x8000 | (bits + bits % 2));
    }
  }
  EXPECT_EQ(roundTo(ATTNC_F16, 65519.9), 65504);
  EXPECT_EQ(roundTo(ATTNC_F16, 65520), HUGE_VAL);
}

} // namespace
} // namespace attnc::test
