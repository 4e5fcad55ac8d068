// One thread block: its groups, barriers and shared memory, and what has been ordered before what.
//
// Races are found with vector clocks, so a missing wait is reported whichever order the groups
// happen to run in. Everything here throws an Error for a fault of the kernel.
#ifndef ATTNC_SIMULATOR_BLOCK_H
#define ATTNC_SIMULATOR_BLOCK_H

#include "dialect/Dialects.h"
#include "runtime/Device.h"
#include "simulator/Array.h"
#include "simulator/GlobalMemory.h"

#include <deque>

namespace attnc::sim {

/// For each group and each barrier, the last of its steps that is known to have happened.
struct Clock {
  std::vector<uint32_t> steps;

  uint32_t operator[](size_t actor) const { return actor < steps.size() ? steps[actor] : 0; }
  void raise(size_t actor, uint32_t step);
  void join(const Clock &other);
  bool follows(const Clock &other) const;
};

/// The accesses so far to one stage of a buffer, or to one word.
struct History {
  size_t writer = 0;
  /// 0 if it has never been written.
  uint32_t written = 0;
  /// Atomic updates need no order among themselves.
  Clock reads, updates;
  int readsInFlight = 0;
  /// A group's warps are ordered only by meeting. These count the group's syncs before its last
  /// read and write of a stage that they share.
  int64_t readAt = -1, writtenAt = -1;
  /// Whether an MMA can see the last write only through a fence.
  bool needsFence = false;
  /// Whether its writer has yet to make that fence itself.
  bool isUnfenced = false;
};

struct Barrier {
  /// Its index in clocks.
  size_t actor = 0;
  uint32_t completed = 0;
  int64_t arrived = 0;
  Clock arrivals, published;
  /// They land only when someone waits for them: as late as they may.
  std::vector<std::function<void()>> copies;
};

struct Allocation {
  tile::AllocOp op;
  /// A buffer's stages, row by row; or the words; or the barriers.
  std::vector<float> elements;
  std::vector<int32_t> words;
  std::vector<Barrier> barriers;
  std::vector<History> histories;

  std::string name(int64_t index) const;
  void checkIndex(int64_t index) const;
};

/// What all blocks of a launch share.
struct Grid {
  GlobalMemory memory;
  /// An integer, or an index into `tensorMaps`.
  std::vector<Cell> arguments;
  std::vector<TensorMap> tensorMaps;
  /// As in Launch.
  bool overlapsPrevious = false, followsOnlyPlan = false;
  /// Whether any block has waited for the previous kernel.
  bool hasAwaitedPrevious = false;
  /// What `tile.fault_word` points to.
  uint64_t fault = 0;
};

class ThreadBlock;
struct RoleCode;

/// Runs a role's code until it must wait, like a coroutine.
struct WarpGroup {
  ThreadBlock &block;
  const RoleCode &code;
  int64_t index, warps;
  size_t actor, next = 0;
  std::vector<Array> slots;
  /// Now, and at its last `tile.fence_proxy`.
  Clock clock, fenced;
  /// Set while it waits: for what, and which round of a named barrier.
  std::function<std::string()> waitsFor;
  std::optional<uint32_t> syncRound;

  struct Mma {
    uint64_t number;
    SmallVector<History *, 2> operands;
  };
  std::deque<Mma> inFlight;
  uint64_t mmas = 0;
  /// Each lands a `tile.copy_rows`, or a `tile.gather_rows` without a barrier.
  std::deque<std::function<void()>> copies;
  int64_t syncs = 0;
  /// What it has written for MMAs and copies since its last fence.
  SmallVector<History *> unfenced;

  History &read(Allocation &allocation, int64_t index);
  void finishRead(History &history) const { history.reads.raise(actor, clock[actor]); }
  /// Checks that nothing else can still be using the place.
  History &write(Allocation &allocation, int64_t index);
  /// The same, for a stage that all the group's warps use.
  void readTogether(Allocation &allocation, int64_t index);
  History &writeTogether(Allocation &allocation, int64_t index);
  void update(Allocation &allocation, int64_t index);
  void oweFence(History &history) {
    history.isUnfenced = true;
    if (!llvm::is_contained(unfenced, &history))
      unfenced.push_back(&history);
  }
  void fence() {
    fenced = clock;
    for (History *history : std::exchange(unfenced, {}))
      history->isUnfenced = false;
  }
};

class ThreadBlock {
public:
  ThreadBlock(tile::KernelOp kernel, ArrayRef<RoleCode> roles, Grid &grid, int64_t id);

  Grid &grid;
  int64_t id;
  std::vector<Allocation> allocations;
  std::deque<WarpGroup> groups;
  bool hasAwaitedPrevious;

  static void arrive(WarpGroup &group, Allocation &barriers, int64_t index, int64_t count,
                     std::function<void()> copy = nullptr);
  /// Each tells whether the group may go on.
  static bool await(WarpGroup &group, Allocation &barriers, int64_t index, int64_t parity);
  bool sync(WarpGroup &group, int64_t name, int64_t warps, bool passing);

  void checkNothingInFlight() const;

private:
  std::array<Barrier, 16> named;
};

} // namespace attnc::sim

#endif
