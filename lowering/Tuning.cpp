#include "lowering/Tuning.h"

#include "lowering/UserFiles.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"

namespace attnc {
namespace {

constexpr int64_t kTuningVersion = 1;
constexpr std::array kFields = {
    std::pair("block_m", &Tiles::blockM), std::pair("block_n", &Tiles::blockN),
    std::pair("stages", &Tiles::stages), std::pair("warps", &Tiles::warps)};

/// Stored results are found by this text, so it must never change for a problem that exists today.
std::string keyOf(const Bundle &bundle, const Variant &variant) {
  const Problem &problem = bundle.problem;
  std::string key =
      concat("source=", llvm::utohexstr(hashBytes(bundle.source), true), " sm_", variant.arch, " ",
             dtypeName(problem.dtype), " ", problem.headDim, "/", problem.vHeadDim,
             problem.packed ? " packed" : "", problem.dropout ? " dropout" : "");
  if (problem.listBlockQ)
    key += concat(" lists=", problem.listBlockQ, ",", problem.listBlockKv);
  if (problem.quantize)
    key += concat(" quantize=", problem.quantize);
  if (problem.qDtype != problem.dtype || problem.kvDtype != problem.dtype)
    key += concat(" from=", dtypeName(problem.qDtype), ",", dtypeName(problem.kvDtype));
  if (problem.tokenScales)
    key += " token_scales";
  if (problem.scaledRows)
    key += " scaled_rows";
  if (variant.direction == Direction::Forward)
    return concat(key, problem.paged ? " paged" : "", problem.decode ? " decode" : "");
  key += problem.deterministic ? " backward deterministic" : " backward";
  for (const Parameter &parameter : bundle.parameters)
    key += parameter.learned ? " grad=" + parameter.name : "";
  return key;
}

/// Empty if there is no folder for it.
std::string pathOf(const std::string &key) {
  std::string folder = userFolder("ATTNC_TUNING_DIR", "tuning");
  return folder.empty() ? "" : concat(folder, "/", llvm::utohexstr(hashBytes(key), true), ".json");
}

} // namespace

std::optional<Tiles> recallTiles(const Bundle &bundle, const Variant &variant) {
  constexpr size_t kImplausible = 1 << 16;
  std::string key = keyOf(bundle, variant), path = pathOf(key);
  if (!llvm::sys::fs::is_regular_file(path))
    return std::nullopt;
  auto file = llvm::MemoryBuffer::getFile(path);
  // The parser recurses into brackets, and the format has none inside.
  if (!file || (*file)->getBufferSize() > kImplausible ||
      (*file)->getBuffer().count('{') + (*file)->getBuffer().count('[') > 8)
    return std::nullopt;
  std::optional<llvm::json::Value> parsed =
      llvm::expectedToOptional(llvm::json::parse((*file)->getBuffer()));
  const llvm::json::Object *stored = parsed ? parsed->getAsObject() : nullptr;
  if (!stored || stored->getInteger("version") != kTuningVersion || stored->getString("key") != key)
    return std::nullopt;
  Tiles tiles;
  for (auto [name, field] : kFields)
    tiles.*field = static_cast<int32_t>(
        std::clamp<int64_t>(stored->getInteger(name).value_or(0), 0, INT32_MAX));
  return tiles;
}

std::string rememberTiles(const Bundle &bundle, const Variant &variant) {
  std::string key = keyOf(bundle, variant), path = pathOf(key);
  require(!path.empty(), "there is no folder for tuning results; set ATTNC_TUNING_DIR");
  llvm::json::Object stored{{"version", kTuningVersion}, {"key", key}};
  for (auto [name, field] : kFields)
    stored[name] = variant.tiles.*field;
  std::string text = llvm::formatv("{0}\n", llvm::json::Value(std::move(stored)));
  if (std::error_code error = writeAtomically(path, text))
    fail(ATTNC_INVALID_ARGUMENT, "cannot write ", path, ": ", error.message());
  return path;
}

} // namespace attnc
