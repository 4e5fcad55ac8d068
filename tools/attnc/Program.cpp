#include "tools/attnc/Program.h"

#include "runtime/File.h"

#include <charconv>

namespace attnc::driver {

int32_t archOf(const Settings &settings, size_t index) {
  if (index >= settings.archs.size())
    return 0;
  std::string_view name = settings.archs[index];
  name.remove_suffix(name.ends_with('a') ? 1 : 0);
  int32_t number = 0;
  bool valid = name.starts_with("sm_") &&
               std::from_chars(name.begin() + 3, name.end(), number).ptr == name.end();
  require(valid && number > 0, "unknown architecture '", settings.archs[index],
          "'; name one like sm_90");
  return number;
}

Program::Program(const Settings &settings)
    : settings(settings), contents(readFile(settings.file, size_t{1} << 28)) {
  require(!contents.empty(), settings.file, " has 0 bytes, so it is neither a program nor a bundle",
          "\nnote: for attention with no mask or score, put a comment in the file");
  // No UTF-8 text starts as a bundle does.
  if (!contents.starts_with('\x89'))
    return;
  attnc_bundle *bundle = nullptr;
  if (attnc_status status = attnc_bundle_load(contents.data(), contents.size(), &bundle))
    fail(status, settings.file, ": ", attnc_last_error());
  loaded.reset(bundle);
}

Dtypes Program::dtypes() const {
  auto named = [](const std::string &name, int32_t otherwise) {
    return name.empty()     ? otherwise
           : name == "bf16" ? ATTNC_BF16
           : name == "fp16" ? ATTNC_F16
           : name == "fp32" ? ATTNC_F32
                            : ATTNC_E4M3;
  };
  attnc_bundle_info fixed = isBundle() ? info() : attnc_bundle_info{.dtype = ATTNC_BF16};
  int32_t dtype = named(settings.dtype, fixed.dtype);
  auto ofInput = [&](const std::string &name, int32_t ofBundle) {
    return named(name, ofBundle == ATTNC_E4M3 ? ofBundle : dtype);
  };
  return {dtype, ofInput(settings.qDtype, fixed.q_dtype),
          ofInput(settings.kvDtype, fixed.kv_dtype)};
}

void Program::compile(const Form &form, int32_t arch, attnc_emit emit) {
  std::array<int32_t, kTileFlags.size()> tiles{};
  for (size_t i = 0; i < tiles.size(); ++i) {
    tiles[i] = settings.tiles[i].value_or(0);
    require(!settings.tiles[i] || tiles[i] > 0, kTileFlags[i], " must be positive, not ", tiles[i]);
  }
  std::vector<const char *> learned(settings.learned.size());
  std::ranges::transform(settings.learned, learned.begin(),
                         [](auto &name) { return name.c_str(); });
  std::vector<int32_t> moreArchs;
  for (size_t i = 1; i < settings.archs.size(); ++i)
    moreArchs.push_back(archOf(settings, i));
  auto headSize = [](int64_t size, int64_t limit) {
    require(size >= 1 && size <= limit, "head size ", size,
            " is outside the limit of 1 to 512 (576 for queries and keys)");
    return static_cast<int32_t>(padded(size));
  };
  attnc_compile_options options{sizeof options,
                                settings.file.c_str(),
                                emit,
                                arch,
                                dtypes().results,
                                headSize(form.headDim, 576),
                                headSize(form.vHeadDim, 512),
                                form.packed,
                                settings.listBlock.empty() ? 0 : settings.listBlock.front(),
                                settings.listBlock.empty() ? 0 : settings.listBlock.back(),
                                tiles[0],
                                tiles[1],
                                tiles[2],
                                tiles[3],
                                settings.hasDropout || settings.dropout,
                                settings.wantsGradients(),
                                settings.deterministic,
                                learned.data(),
                                learned.size(),
                                tiles[4],
                                tiles[5],
                                tiles[6],
                                tiles[7],
                                moreArchs.data(),
                                moreArchs.size(),
                                settings.ignoresTuning,
                                form.paged,
                                form.decode,
                                !settings.ignoresCache,
                                settings.quantize.empty()     ? ATTNC_QUANTIZE_NONE
                                : settings.quantize == "int8" ? ATTNC_QUANTIZE_INT8
                                                              : ATTNC_QUANTIZE_FP8,
                                dtypes().q,
                                dtypes().kv};
  if (!isBundle()) {
    attnc_output *result = nullptr;
    check(attnc_compile(contents.data(), contents.size(), &options, &result));
    compiled.reset(result);
    return;
  }
  attnc_bundle_info fixed = info();
  auto match = [&](const char *flag, int32_t wanted, int32_t has) {
    require(wanted == 0 || wanted == has, settings.file, " was compiled with ", flag, " ", has,
            ", not ", wanted);
  };
  auto has = [&](bool holds, const auto &...flag) {
    require(holds, settings.file, " was compiled without ", flag...);
  };
  has(fixed.backward || !options.backward, "--backward");
  has(fixed.quantize == options.quantize || !options.quantize, "--quantize ", settings.quantize);
  has(fixed.decode || !settings.decode, "--decode");
  has(fixed.deterministic || !options.deterministic || !options.backward, "--deterministic");
  std::vector<attnc_parameter> all = parameters();
  for (const std::string &name : settings.learned)
    has(std::ranges::any_of(all, [&](auto &each) { return each.learned && each.name == name; }),
        "--grad ", name);
  std::array fixedTiles = {fixed.block_m,     fixed.block_n,     fixed.stages,     fixed.warps,
                           fixed.bwd_block_m, fixed.bwd_block_n, fixed.bwd_stages, fixed.bwd_warps};
  for (size_t i = 0; i < tiles.size(); ++i)
    match(kTileFlags[i], tiles[i], fixedTiles[i]);
  match("--block-lists", options.list_block_q, fixed.list_block_q);
  match("--block-lists", options.list_block_kv, fixed.list_block_kv);
}

const attnc_bundle *Program::bundle() const {
  return isBundle() ? loaded.get() : attnc_output_bundle(compiled.get());
}

attnc_bundle_info Program::info(int32_t index) const {
  attnc_bundle_info result{sizeof result};
  check(attnc_bundle_get_arch_info(bundle(), index, &result));
  return result;
}

std::vector<attnc_parameter> Program::parameters() const {
  std::vector<attnc_parameter> all(info().parameter_count, {sizeof(attnc_parameter)});
  for (size_t i = 0; i < all.size(); ++i)
    check(attnc_bundle_get_parameter(bundle(), static_cast<int32_t>(i), &all[i]));
  return all;
}

std::string Program::output() const {
  size_t size = 0;
  const void *data = attnc_output_data(compiled.get(), &size);
  return {static_cast<const char *>(data), size};
}

} // namespace attnc::driver
