#include "lowering/UserFiles.h"

#include "llvm/ADT/SmallString.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"

#include <unistd.h>

namespace attnc {

namespace fs = llvm::sys::fs;

std::string userFolder(const char *variable, const char *name) {
  if (std::optional<std::string> chosen = llvm::sys::Process::GetEnv(variable))
    return *chosen;
  llvm::SmallString<256> path;
  if (llvm::sys::path::cache_directory(path))
    llvm::sys::path::append(path, "attnc", name);
  return std::string(path);
}

// LLVM's own writeToOutput would install signal handlers in the caller's process.
std::error_code writeAtomically(const std::string &path, std::string_view bytes) {
  if (std::error_code error =
          fs::create_directories(llvm::sys::path::parent_path(path), true, fs::owner_all))
    return error;
  std::string temporary = path + ".XXXXXX";
  int descriptor = mkstemp(temporary.data());
  if (descriptor < 0)
    return {errno, std::generic_category()};
  llvm::FileRemover remover(temporary);
  llvm::raw_fd_ostream out(descriptor, /*shouldClose=*/true);
  out << bytes;
  out.close();
  std::error_code error = out.error();
  out.clear_error();
  return error ? error : fs::rename(temporary, path);
}

} // namespace attnc
