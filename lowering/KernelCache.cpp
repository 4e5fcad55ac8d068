#include "lowering/KernelCache.h"

#include "lowering/UserFiles.h"
#include "lowering/ptx/Backend.h"
#include "runtime/File.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/SHA256.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>

/// The linker puts this at the start of the library's own image.
extern "C" const Elf64_Ehdr kOwnImage __asm__("__ehdr_start") __attribute__((visibility("hidden")));

namespace attnc {
namespace {

namespace fs = llvm::sys::fs;

constexpr size_t kDigestLength = 64;

/// The notes of the code that is running, among them the linker's hash of all of it.
std::string compilerIdentity() {
  const char *image = reinterpret_cast<const char *>(&kOwnImage);
  const auto *segments = reinterpret_cast<const Elf64_Phdr *>(image + kOwnImage.e_phoff);
  std::string notes;
  for (const Elf64_Phdr &segment : llvm::ArrayRef(segments, kOwnImage.e_phnum))
    if (segment.p_type == PT_NOTE)
      notes.append(image + segment.p_offset, segment.p_filesz);
  return notes;
}

std::string assemblerIdentity() {
  std::string path = findPtxas();
  fs::file_status status;
  if (fs::status(path, status))
    return "none";
  // One that is too old is passed over only if the search found it.
  return concat(llvm::sys::Process::GetEnv("ATTNC_PTXAS") ? "named " : "", path, " ",
                status.getSize(), " ", status.getLastModificationTime().time_since_epoch().count());
}

uint64_t sizeLimit() {
  uint64_t bytes = uint64_t{1} << 30;
  if (std::optional<std::string> text = llvm::sys::Process::GetEnv("ATTNC_CACHE_BYTES"))
    require(llvm::to_integer(*text, bytes, 10),
            "ATTNC_CACHE_BYTES must be a number of bytes, not '", *text, "'");
  return bytes;
}

/// An entry, or what a killed writer left of one. Other files are the user's.
bool belongsToCache(llvm::StringRef name) {
  return llvm::all_of(name.take_front(kDigestLength), llvm::isHexDigit) &&
         name.substr(kDigestLength).starts_with(".kernel");
}

void prune(const std::string &folder, uint64_t limit) {
  std::vector<std::tuple<llvm::sys::TimePoint<>, uint64_t, std::string>> files;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error))
    if (auto status = file->status();
        status && belongsToCache(llvm::sys::path::filename(file->path())))
      files.emplace_back(status->getLastModificationTime(), status->getSize(), file->path());
  std::ranges::sort(files, std::greater());
  uint64_t total = 0;
  for (const auto &[used, bytes, path] : files) {
    total += bytes;
    if (total > limit)
      std::ignore = fs::remove(path);
  }
}

} // namespace

CacheEntry::CacheEntry(std::string_view request)
    : folder(userFolder("ATTNC_CACHE_DIR", "kernels")), limit(sizeLimit()) {
  llvm::SHA256 hash;
  for (const std::string &part : {compilerIdentity(), assemblerIdentity(), std::string(request)})
    hash.update(concat(part.size(), ":", part));
  digest = llvm::toHex(hash.final(), /*LowerCase=*/true);
}

std::optional<Bundle> CacheEntry::find() const {
  if (folder.empty() || !fs::is_regular_file(path()))
    return std::nullopt;
  try {
    // An entry starts with its own name, and the bundle after that has a checksum.
    std::string bytes = readFile(path(), limit);
    if (!bytes.starts_with(digest))
      return std::nullopt;
    utimensat(AT_FDCWD, path().c_str(), nullptr, 0);
    return Bundle::deserialize(std::string_view(bytes).substr(kDigestLength));
  } catch (const Error &) {
    return std::nullopt;
  }
}

void CacheEntry::store(std::string_view bundle) const {
  if (folder.empty())
    return;
  if (kDigestLength + bundle.size() <= limit)
    std::ignore = writeAtomically(path(), concat(digest, bundle));
  prune(folder, limit);
}

} // namespace attnc
