#ifndef ATTNC_RUNTIME_FILE_H
#define ATTNC_RUNTIME_FILE_H

#include "runtime/Error.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

namespace attnc {

/// The file's bytes, or just over `limit` of them if it has more. Throws an Error.
inline std::string readFile(const std::string &path, size_t limit = SIZE_MAX) {
  std::unique_ptr<FILE, int (*)(FILE *)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  std::string bytes;
  std::array<char, 1 << 14> chunk{};
  while (file && !std::feof(file.get()) && !std::ferror(file.get()) && bytes.size() <= limit)
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
  if (!file || std::ferror(file.get()))
    fail(ATTNC_INVALID_ARGUMENT, "cannot read ", path, ": ",
         std::generic_category().message(errno));
  return bytes;
}

} // namespace attnc

#endif
