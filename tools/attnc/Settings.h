// The command line, and the commands that act on it.
#ifndef ATTNC_TOOLS_ATTNC_SETTINGS_H
#define ATTNC_TOOLS_ATTNC_SETTINGS_H

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace attnc::driver {

/// Exits with status 2, where an Error exits with 1.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr std::array kTileFlags = {"--block-m",     "--block-n",     "--stages",     "--warps",
                                   "--bwd-block-m", "--bwd-block-n", "--bwd-stages", "--bwd-warps"};

constexpr std::array kMatrixScaleFlags = {"--q-scale", "--k-scale", "--v-scale"};

/// Empty strings and absent values were not given.
struct Settings {
  std::string file, output;
  bool json = false;

  // What is compiled.
  std::vector<std::string> archs;
  std::string dtype, qDtype, kvDtype, quantize, emit = "bundle";
  std::optional<int32_t> headDim, vHeadDim;
  /// In the order of kTileFlags.
  std::array<std::optional<int32_t>, 8> tiles;
  bool ignoresTuning = false, packed = false, backward = false, deterministic = false,
       hasDropout = false, paged = false, decode = false, ignoresCache = false;
  std::vector<std::string> learned;
  std::vector<int32_t> listBlock;

  // What it runs on.
  std::string device = "auto", layout = "bhsd", align = "start";
  std::string q, k, v, lse, qStarts, kvStarts;
  std::vector<int64_t> shape;
  std::optional<int64_t> kvHeads;
  uint64_t seed = 0;
  std::optional<double> scale;
  std::vector<std::string> bindings;
  /// Offsets, then whole lengths; queries before keys.
  std::array<std::string, 4> positions;
  /// Partial, then full; counts before indices.
  std::array<std::string, 4> lists;
  std::array<std::string, 3> matrixScales;

  // For show, and for check.
  int32_t sequence = 0, head = 0;
  std::string against;
  int64_t checkedRows = 0;

  // Inference.
  std::string pageTable, kvLens, pageLayout = "nhd";
  /// Of random inputs.
  int64_t pageSize = 0;
  int64_t splitSize = 0;
  bool omitsSink = false;

  // Training.
  std::string dOut, dLse, gradientFolder;
  std::optional<double> dropout;
  uint64_t dropoutSeed = 0, dropoutOffset = 0;
  int32_t splits = 0;
  int64_t storedTileCap = 0;

  bool wantsGradients() const { return backward || !learned.empty() || !dOut.empty(); }
};

// Each gives the exit status.
int compileCommand(const Settings &settings);
int runCommand(const Settings &settings);
int checkCommand(const Settings &settings);
int benchCommand(const Settings &settings);
int tuneCommand(const Settings &settings);
int showCommand(const Settings &settings);

} // namespace attnc::driver

#endif
