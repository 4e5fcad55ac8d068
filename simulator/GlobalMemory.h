// The memory that a kernel may touch: the elements of the call's tensors, and nothing between them.
#ifndef ATTNC_SIMULATOR_GLOBALMEMORY_H
#define ATTNC_SIMULATOR_GLOBALMEMORY_H

#include "runtime/Call.h"

namespace attnc::sim {

/// What `tile.nan_row` gives.
int64_t nanRow();

class GlobalMemory {
public:
  GlobalMemory() = default;
  explicit GlobalMemory(const Call &call);

  /// While set, what the plan's kernels write is out of bounds: the plan, and the ticket counter.
  bool isPlanPending = false;

  void allow(const Operand &tensor, bool writable);
  void allow(const char *name, int64_t address, int64_t bytes);

  /// Each gives the pointer, or throws an Error that says where the access went.
  const char *read(int64_t address, int64_t bytes, int64_t alignment) {
    return access(address, bytes, alignment, false);
  }
  char *write(int64_t address, int64_t bytes, int64_t alignment) {
    return access(address, bytes, alignment, true);
  }

private:
  struct View {
    const char *name;
    bool writable;
    int64_t first, end;
    /// Strides and sizes from the outermost in, down to `runBytes` of adjacent elements. Empty if
    /// dimensions interleave, when everything from `first` to `end` counts.
    std::vector<std::pair<int64_t, int64_t>> dimensions;
    int64_t runBytes;

    bool holds(int64_t address, int64_t bytes) const;
  };
  std::vector<View> views;
  size_t recent = 0;
  int64_t plan = 0, planBytes = 0, counter = 0;

  char *access(int64_t address, int64_t bytes, int64_t alignment, bool writes);
};

} // namespace attnc::sim

#endif
