#include "runtime/File.h"
#include "tools/attnc/Coverage.h"
#include "tools/attnc/Npy.h"
#include "tools/attnc/OrderView.h"

#include <iomanip>

#include <png.h>

namespace attnc::command {
namespace {

/// One head of 1,024 tokens, or the sizes that the bound tensors have.
Shape defaultShape(const Settings &settings) {
  Program program(settings);
  int64_t headDim = program.isBundle() ? program.info().head_dim : 128;
  Options options = program.options();
  setHeadSizes(options, headDim, headDim);
  program.compile(options, archOf(settings), ATTNC_EMIT_SIMULATOR_BUNDLE);
  constexpr std::array<std::string_view, 4> kNames = {"batch", "heads", "q_len", "kv_len"};
  Shape shape = {settings.sequence + int64_t{1}, settings.head + int64_t{1}, 0, 0, headDim};
  for (const attnc_parameter &parameter : program.parameters()) {
    std::string prefix = concat(parameter.name, '=');
    for (const std::string &binding : settings.bindings) {
      if (!binding.starts_with(prefix) || !binding.ends_with(".npy"))
        continue;
      std::string path = binding.substr(prefix.size());
      Shape sizes = decodeNpy(readFile(path), parameter.dtype, path).shape;
      for (size_t i = 0; i < std::min<size_t>(sizes.size(), parameter.rank); ++i)
        if (const auto *name =
                std::ranges::find(kNames, parameter.size_names[i] ? parameter.size_names[i] : "");
            name != kNames.end())
          shape[name - kNames.begin()] = sizes[i];
    }
  }
  int64_t known = std::max(shape[2], shape[3]);
  for (size_t side : {2, 3})
    shape[side] = shape[side] ? shape[side] : known ? known : 1024;
  return shape;
}

std::string asText(const Coverage &coverage) {
  std::string text = "\n";
  for (int64_t row = 0; row < coverage.rows; ++row) {
    for (int64_t column = 0; column < coverage.columns; ++column) {
      auto [pairs, visible, isPartial] = coverage.at(row, column);
      text += visible == 0      ? (isPartial ? "░" : "·")
              : visible < pairs ? "▒"
              : isPartial       ? "▓"
                                : "█";
    }
    text += '\n';
  }
  return text + "\n█ full tile   · empty tile   partial tile: ▓ visible  ▒ mixed  ░ hidden\n";
}

std::string asPng(const Coverage &coverage, int64_t side) {
  using Colour = std::array<double, 3>;
  constexpr Colour kEmpty = {255, 255, 255}, kFull = {37, 99, 175};
  constexpr Colour kHidden = {253, 230, 196}, kVisible = {217, 119, 6};
  require(!coverage.cells.empty(), "there is nothing to draw: the sequence has no pairs");
  int64_t zoom = side / std::max(coverage.rows, coverage.columns);
  int64_t height = coverage.rows * zoom, width = coverage.columns * zoom;
  // A line marks each tile's edge, where tiles are large enough to leave room.
  auto onEdge = [&](int64_t pixel, int64_t pairsPerCell, int64_t block) {
    return block * zoom >= 8 * pairsPerCell && pixel * pairsPerCell % (block * zoom) < pairsPerCell;
  };

  std::vector<uint8_t> pixels;
  for (int64_t y = 0; y < height; ++y) {
    for (int64_t x = 0; x < width; ++x) {
      auto [pairs, visible, isPartial] = coverage.at(y / zoom, x / zoom);
      double share = static_cast<double>(visible) / static_cast<double>(pairs);
      bool isLine = onEdge(y, coverage.cellRows, coverage.tiles.block_m) ||
                    onEdge(x, coverage.cellColumns, coverage.tiles.block_n);
      for (size_t channel = 0; channel < kEmpty.size(); ++channel)
        pixels.push_back(static_cast<uint8_t>(
            (isLine ? 0.85 : 1) * std::lerp((isPartial ? kHidden : kEmpty)[channel],
                                            (isPartial ? kVisible : kFull)[channel], share)));
    }
  }
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(width),
                  .height = static_cast<png_uint_32>(height),
                  .format = PNG_FORMAT_RGB};
  std::string png(PNG_IMAGE_PNG_SIZE_MAX(image), '\0');
  png_alloc_size_t size = png.size();
  if (!png_image_write_to_memory(&image, png.data(), &size, 0, pixels.data(), 0, nullptr))
    throw std::bad_alloc();
  return png.substr(0, size);
}

} // namespace

int showCommand(const Settings &given) {
  constexpr int64_t kLines = 32, kCharacters = 64, kPixels = 512;
  Settings settings = given;
  if (settings.q.empty() && settings.shape.empty())
    settings.shape = defaultShape(settings);
  Job job(settings, false);
  bool draws = !settings.output.empty();
  Coverage coverage(job, settings.sequence, settings.head, draws ? kPixels : kLines,
                    draws ? kPixels : kCharacters);
  if (draws)
    writeFiles({{settings.output, asPng(coverage, kPixels)}});

  auto count = [&](attnc_tile_class kind) { return std::ranges::count(coverage.classes, kind); };
  int64_t pairs = coverage.queries * coverage.keys;
  double density =
      static_cast<double>(coverage.visible) / static_cast<double>(std::max<int64_t>(pairs, 1));
  Report report = job.report();
  attnc_tile_report tiles = coverage.tiles;
  tiles.full = count(ATTNC_TILE_FULL);
  tiles.partial = count(ATTNC_TILE_PARTIAL);
  tiles.empty = count(ATTNC_TILE_EMPTY);
  report.addTiles(tiles);
  report.fields.update({{"q_len", coverage.queries},
                        {"kv_len", coverage.keys},
                        {"visible_pairs", coverage.visible},
                        {"density", density}});
  report.text += concat("density  ", std::setprecision(3), 100 * density, "% of ",
                        withCommas(coverage.queries), " x ", withCommas(coverage.keys), " pairs\n");
  if (!draws && tiles.grid_rank > 0)
    report.text += drawBricks(layoutOf(tiles, coverage.queries, tiles.q_first));
  if (!draws)
    report.text += asText(coverage);
  report.print(settings.json);
  return 0;
}

} // namespace attnc::command
