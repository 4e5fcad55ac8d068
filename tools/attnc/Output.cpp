#include "tools/attnc/Output.h"

#include "runtime/Dtype.h"
#include "runtime/Error.h"

#include <filesystem>
#include <fstream>
#include <iostream>
#include <unistd.h>

namespace attnc::command {

namespace fs = std::filesystem;

static void write(const fs::path &path, const OutputFile &file) {
  std::ofstream out(path, std::ios::binary);
  out << file.bytes;
  out.close();
  require(!out.fail(), "cannot write ", file.path, ": ", std::generic_category().message(errno));
}

void writeFiles(const std::vector<OutputFile> &files, const std::string &folder) {
  struct Temporaries : std::vector<std::pair<fs::path, fs::path>> {
    ~Temporaries() {
      std::error_code ignored;
      for (auto &[temporary, target] : *this)
        fs::remove(temporary, ignored);
      // These go only if they are still empty.
      for (const fs::path &made : folders)
        fs::remove(made, ignored);
    }
    std::vector<fs::path> folders;
  } written;

  if (!folder.empty()) {
    std::error_code error;
    for (fs::path path = folder; !path.empty() && !fs::exists(fs::symlink_status(path, error));
         path = path.parent_path())
      written.folders.push_back(path);
    fs::create_directories(folder, error);
    require(!error, "cannot make the folder ", folder, ": ", error.message());
  }

  for (const OutputFile &file : files) {
    std::error_code error;
    // A device or a pipe must not be replaced, and a folder gives its own error.
    if (fs::exists(file.path, error) && !fs::is_regular_file(file.path, error)) {
      write(file.path, file);
      continue;
    }
    fs::path target = fs::weakly_canonical(fs::absolute(file.path, error), error);
    require(!error, "cannot write ", file.path, ": ", error.message());
    for (auto &[temporary, earlier] : written)
      require(earlier != target, "two results would both be written to ", file.path);
    written.emplace_back(target.parent_path() / concat(".attnc-", getpid(), "-", written.size()),
                         target);
    write(written.back().first, file);
  }
  for (auto &[temporary, target] : written) {
    std::error_code error;
    fs::rename(temporary, target, error);
    require(!error, "cannot write ", target.string(), ": ", error.message());
  }
}

static const char *scheduleOf(int32_t portable) { return portable ? "mma.sync" : "wgmma"; }

void Report::addKernel(const attnc_bundle_info &info) {
  std::string arch = concat("sm_", info.arch), dtype = info.dtype == ATTNC_F16 ? "fp16"
                                                       : info.dtype == ATTNC_F32
                                                           ? "fp32"
                                                           : dtypeName(info.dtype);
  fields.update({{"arch", arch},
                 {"dtype", dtype},
                 {"head_dim", info.head_dim},
                 {"v_head_dim", info.v_head_dim},
                 {"schedule", scheduleOf(info.portable)}});
  if (info.quantize) {
    fields["quantize"] = info.quantize == ATTNC_QUANTIZE_INT8 ? "int8" : "fp8";
    dtype += " as " + fields["quantize"].get<std::string>();
  }
  for (auto [name, given] : {std::pair("q", info.q_dtype), {"kv", info.kv_dtype}}) {
    if (given == info.dtype)
      continue;
    fields[concat(name, "_dtype")] = dtypeName(given);
    dtype += concat(", ", name, " in ", dtypeName(given));
  }
  if (info.token_scales) {
    fields["token_scales"] = true;
    dtype += " with a scale for each token";
  }
  if (info.scaled_rows) {
    fields["scaled_rows"] = true;
    dtype += " in rows that hold their scales";
  }
  auto describe = [&](nlohmann::ordered_json &into, int32_t blockM, int32_t blockN, int32_t stages,
                      int32_t warps, int32_t bytes) {
    into.update({{"block_m", blockM},
                 {"block_n", blockN},
                 {"stages", stages},
                 {"warps", warps},
                 {"shared_bytes", bytes},
                 {"shared_limit", info.shared_limit}});
    return concat("BLOCK_M=", blockM, " BLOCK_N=", blockN, " stages=", stages, " warps=", warps,
                  "\nshared   ", withCommas(bytes), " of ", withCommas(info.shared_limit),
                  " bytes\n");
  };
  text += concat(
      "kernel   ", arch, ", ", dtype, ", ", scheduleOf(info.portable), ", ",
      describe(fields, info.block_m, info.block_n, info.stages, info.warps, info.shared_bytes));
  if (info.decode)
    text += "decode   " + describe(fields["decode"], info.decode_block_m, info.block_n,
                                   info.decode_stages, info.decode_warps, info.decode_shared_bytes);
  if (!info.backward)
    return;
  fields["backward"]["schedule"] = scheduleOf(info.bwd_portable);
  text += concat("backward ", scheduleOf(info.bwd_portable), ", ") +
          describe(fields["backward"], info.bwd_block_m, info.bwd_block_n, info.bwd_stages,
                   info.bwd_warps, info.bwd_shared_bytes);
}

void Report::addTiles(const attnc_tile_report &tiles) {
  if (tiles.grid_rank > 0) {
    std::vector grid(tiles.grid, tiles.grid + tiles.grid_rank),
        brick(tiles.brick, tiles.brick + tiles.grid_rank);
    fields["order"] = {{"grid", grid},
                       {"grid_start", tiles.grid_start},
                       {"brick", brick},
                       {"block_m", tiles.block_m},
                       {"block_n", tiles.block_n}};
    auto product = [](const std::vector<int32_t> &sizes) {
      std::string all;
      for (int32_t size : sizes)
        all += concat(all.empty() ? "" : " x ", size);
      return all;
    };
    text +=
        concat("order    grid ", product(grid),
               tiles.grid_start ? concat(" from token ", tiles.grid_start) : "", " in bricks of ",
               product(brick), ", BLOCK_M=", tiles.block_m, " BLOCK_N=", tiles.block_n, "\n");
  }
  fields["tiles"] = {{"full", tiles.full}, {"partial", tiles.partial}, {"empty", tiles.empty}};
  text += concat("tiles    ", withCommas(tiles.full), " full, ", withCommas(tiles.partial),
                 " partial, ", withCommas(tiles.empty), " empty\n");
}

void Report::print(bool asJson) const {
  std::cout << (asJson
                    ? fields.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n"
                    : text);
  require(!std::cout.flush().fail(), "cannot write to standard output");
}

} // namespace attnc::command
