#include "lowering/Tuning.h"

#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"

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
  if (variant.direction == Direction::Forward)
    return key;
  key += problem.deterministic ? " backward deterministic" : " backward";
  for (const Parameter &parameter : bundle.parameters)
    key += parameter.learned ? " grad=" + parameter.name : "";
  return key;
}

/// Empty if there is no folder for it.
std::string pathOf(const std::string &key) {
  llvm::SmallString<256> path;
  if (std::optional<std::string> chosen = llvm::sys::Process::GetEnv("ATTNC_TUNING_DIR"))
    path = *chosen;
  else if (llvm::sys::path::cache_directory(path))
    llvm::sys::path::append(path, "attnc", "tuning");
  if (!path.empty())
    llvm::sys::path::append(path, llvm::utohexstr(hashBytes(key), true) + ".json");
  return std::string(path);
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
  std::error_code made = llvm::sys::fs::create_directories(llvm::sys::path::parent_path(path));
  // This writes a temporary file and renames it, so a reader never sees half of one.
  llvm::Error written =
      made ? llvm::errorCodeToError(made) : llvm::writeToOutput(path, [&](llvm::raw_ostream &out) {
        out << llvm::json::Value(std::move(stored)) << "\n";
        return llvm::Error::success();
      });
  if (written)
    fail(ATTNC_INVALID_ARGUMENT, "cannot write ", path, ": ", llvm::toString(std::move(written)));
  return path;
}

} // namespace attnc
