// Compiled bundles on disk. Nothing is locked, and no fault of the disk fails a compilation.
#ifndef ATTNC_LOWERING_KERNELCACHE_H
#define ATTNC_LOWERING_KERNELCACHE_H

#include "runtime/Bundle.h"

#include <optional>

namespace attnc {

class CacheEntry {
public:
  /// `request` holds all that the caller asked for. Throws an Error for a malformed size limit or
  /// ATTNC_PTXAS.
  explicit CacheEntry(std::string_view request);

  std::optional<Bundle> find() const;
  /// Then removes the entries used least recently, until the cache is within its size.
  void store(std::string_view bundle) const;

private:
  /// The folder is empty if there is no cache.
  std::string folder, digest;
  uint64_t limit;

  std::string path() const { return folder + "/" + digest + ".kernel"; }
};

} // namespace attnc

#endif
