#include "test/unit/Harness.h"

#include <filesystem>
#include <fstream>
#include <unistd.h>

namespace attnc::test {
namespace {

class TuningTest : public testing::Test {
protected:
  std::filesystem::path folder = testing::TempDir() + "attnc-tuning-" + std::to_string(getpid());

  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs yet.
  void SetUp() override { setenv("ATTNC_TUNING_DIR", folder.c_str(), 1); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  static attnc_bundle_info planned(attnc_compile_options options = {},
                                   std::string_view source = kWindow) {
    options.emit = ATTNC_EMIT_SIMULATOR_BUNDLE;
    attnc_bundle_info info{sizeof info};
    EXPECT_THAT(attnc_bundle_get_info(attnc_output_bundle(compile(source, options).get()), &info),
                IsOk());
    return info;
  }

  static attnc_status remember(attnc_compile_options options, const char **path = nullptr) {
    options.emit = ATTNC_EMIT_SIMULATOR_BUNDLE;
    return attnc_remember_tiles(attnc_output_bundle(compile(kWindow, options).get()),
                                options.backward, path);
  }
};

TEST_F(TuningTest, OnlyTheSameProblemWithOpenTilesFindsAResult) {
  ASSERT_THAT(remember({.block_n = 48}), IsOk());
  EXPECT_EQ(planned().block_n, 48);
  EXPECT_NE(planned({.ignore_tuning = 1}).block_n, 48);
  EXPECT_NE(planned({.stages = 2}).block_n, 48);
  EXPECT_NE(planned({.head_dim = 128}).block_n, 48);
  EXPECT_NE(planned({.arch = 80}).block_n, 48);
  EXPECT_NE(planned({}, "def mask(b, h, q, kv): return kv <= q").block_n, 48);
}

TEST_F(TuningTest, TheKernelCacheFollowsANewResult) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs yet.
  setenv("ATTNC_CACHE_DIR", (folder / "kernels").c_str(), 1);
  auto blockNAndWasCached = [] {
    Owned<attnc_output> output = compile(kWindow, {.use_cache = 1});
    attnc_bundle_info info{sizeof info};
    EXPECT_THAT(attnc_bundle_get_info(attnc_output_bundle(output.get()), &info), IsOk());
    return std::pair(info.block_n, attnc_output_was_cached(output.get()));
  };
  EXPECT_EQ(blockNAndWasCached(), std::pair(planned().block_n, 0));
  ASSERT_THAT(remember({.block_n = 48}), IsOk());
  EXPECT_EQ(blockNAndWasCached(), std::pair(48, 0));
  EXPECT_EQ(blockNAndWasCached(), std::pair(48, 1));
}

TEST_F(TuningTest, EachPassHasItsOwnResult) {
  ASSERT_THAT(remember({.block_n = 48, .backward = 1, .bwd_block_m = 32}), IsOk());
  EXPECT_EQ(planned({.backward = 1}).bwd_block_m, 32);
  EXPECT_NE(planned({.backward = 1}).block_n, 48);
}

TEST_F(TuningTest, AFileOfVersion1IsFound) {
  std::filesystem::create_directories(folder);
  std::ofstream(folder / "d312130245a0560c.json")
      << R"({"version": 1, "key": "source=7f3f9881bca4fe2f sm_90 bf16 64/64",
             "block_m": 64, "block_n": 48, "stages": 3, "warps": 4})";
  attnc_bundle_info info = planned();
  EXPECT_THAT((std::array{info.block_m, info.block_n, info.stages, info.warps}),
              testing::ElementsAre(64, 48, 3, 4));
}

TEST_F(TuningTest, AFileThatCannotBeUsedIsIgnored) {
  int32_t untuned = planned().block_n;
  const char *path = nullptr;
  ASSERT_THAT(remember({.block_n = 48}, &path), IsOk());
  std::string name = path, text;
  std::getline(std::ifstream(name), text);
  for (const std::string &damaged : {text.substr(0, 30), std::string(100000, '['),
                                     std::string(text).replace(text.find(":48"), 3, ":47")}) {
    std::ofstream(name) << damaged;
    EXPECT_EQ(planned().block_n, untuned);
  }
}

TEST_F(TuningTest, AFolderThatCannotBeWrittenIsNamed) {
  std::ofstream(folder) << "a file";
  EXPECT_THAT(remember({}), FailsWith(ATTNC_INVALID_ARGUMENT, folder.string()));
}

} // namespace
} // namespace attnc::test
