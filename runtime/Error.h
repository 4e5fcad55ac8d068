// Errors inside the libraries, and their translation at the C boundary.
#ifndef ATTNC_RUNTIME_ERROR_H
#define ATTNC_RUNTIME_ERROR_H

#include "attnc/runtime.h"

#include <algorithm>
#include <cstring>
#include <sstream>
#include <stdexcept>

namespace attnc {

struct Error : std::runtime_error {
  Error(attnc_status status, const std::string &message)
      : std::runtime_error(message), status(status) {}
  attnc_status status;
};

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(12);
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void fail(attnc_status status, const Parts &...parts) {
  throw Error(status, concat(parts...));
}

template <typename... Parts>
void require(bool holds, const Parts &...parts) {
  if (!holds)
    fail(ATTNC_INVALID_ARGUMENT, parts...);
}

/// 101376 as "101,376".
inline std::string withCommas(int64_t number) {
  std::string text = std::to_string(number);
  for (auto at = static_cast<int>(text.size()) - 3; at > (number < 0 ? 1 : 0); at -= 3)
    text.insert(at, 1, ',');
  return text;
}

/// Runs the body of a C function.
template <typename Body>
attnc_status guarded(Body &&body) noexcept {
  try {
    body();
    return ATTNC_OK;
  } catch (const Error &error) {
    attnc_set_last_error(error.what());
    return error.status;
  } catch (const std::bad_alloc &) {
    attnc_set_last_error("out of host memory");
    return ATTNC_OUT_OF_MEMORY;
  } catch (const std::exception &error) {
    attnc_set_last_error(error.what());
    return ATTNC_INTERNAL_ERROR;
  }
}

template <typename T>
T &given(T *pointer, const char *name) {
  require(pointer != nullptr, name, " is NULL");
  return *pointer;
}

/// Copies a caller's struct, which may come from an older or a newer header.
template <typename T>
T readStruct(const T *from, const char *name) {
  constexpr size_t kImplausible = 4096;
  size_t size = given(from, name).struct_size;
  require(size > sizeof(size_t) && size < kImplausible, name, ": struct_size is not set");
  const auto *bytes = reinterpret_cast<const char *>(from);
  if (std::any_of(bytes + std::min(size, sizeof(T)), bytes + size, [](char c) { return c != 0; }))
    fail(ATTNC_UNSUPPORTED, name, " uses fields that this release of attnc does not have");
  T copy{};
  std::memcpy(&copy, from, std::min(size, sizeof(T)));
  return copy;
}

/// Fills as much of a caller's struct as it has.
template <typename T>
void writeStruct(T *to, T value, const char *name) {
  value.struct_size = given(to, name).struct_size;
  require(value.struct_size > sizeof(size_t), name, ": struct_size is not set");
  std::memcpy(to, &value, std::min(value.struct_size, sizeof(T)));
}

} // namespace attnc

#endif
