#include "simulator/Block.h"

#include "runtime/Error.h"
#include "simulator/Bytecode.h"
#include "simulator/Interruption.h"

namespace attnc::sim {

void Clock::raise(size_t actor, uint32_t step) {
  steps.resize(std::max(steps.size(), actor + 1));
  steps[actor] = std::max(steps[actor], step);
}

void Clock::join(const Clock &other) {
  for (size_t actor = other.steps.size(); actor-- > 0;)
    raise(actor, other.steps[actor]);
}

std::string Allocation::name(int64_t index) const {
  return concat("'", tile::AllocOp(op).getTitle().str(), "'[", index, "]");
}

void Allocation::checkIndex(int64_t index) const {
  if (index < 0 || index >= std::max(std::ssize(histories), std::ssize(barriers)))
    fail(ATTNC_DEVICE_ERROR, "uses ", name(index), ", which is outside the allocation");
}

bool Clock::follows(const Clock &other) const {
  return llvm::all_of(llvm::enumerate(other.steps),
                      [&](auto step) { return (*this)[step.index()] >= step.value(); });
}

History &WarpGroup::read(Allocation &allocation, int64_t index) {
  allocation.checkIndex(index);
  History &history = allocation.histories[index];
  if (history.written == 0 || clock[history.writer] < history.written ||
      !clock.follows(history.updates))
    fail(ATTNC_DEVICE_ERROR, "reads ", allocation.name(index),
         " before the barrier that says it is filled");
  finishRead(history);
  return history;
}

History &WarpGroup::write(Allocation &allocation, int64_t index) {
  allocation.checkIndex(index);
  History &history = allocation.histories[index];
  if (history.readsInFlight > 0 || clock[history.writer] < history.written ||
      !clock.follows(history.reads) || !clock.follows(history.updates))
    fail(ATTNC_DEVICE_ERROR, "overwrites ", allocation.name(index), " while it is in use");
  history.needsFence = false;
  history.writer = actor;
  history.written = clock[actor];
  return history;
}

void WarpGroup::update(Allocation &allocation, int64_t index) {
  allocation.checkIndex(index);
  History &history = allocation.histories[index];
  if (history.written == 0 || clock[history.writer] < history.written ||
      !clock.follows(history.reads))
    fail(ATTNC_DEVICE_ERROR, "updates ", allocation.name(index), " while it is in use");
  history.updates.raise(actor, clock[actor]);
}

void WarpGroup::readTogether(Allocation &allocation, int64_t index) {
  History &history = read(allocation, index);
  // Between groups the clocks tell all, once a copy has landed.
  bool isOfAnotherGroup = history.writer != actor;
  if (isOfAnotherGroup ? history.writtenAt == INT64_MAX : history.writtenAt >= syncs)
    fail(ATTNC_DEVICE_ERROR, "reads ", allocation.name(index),
         " before all its warps have filled it");
  if (!isOfAnotherGroup)
    history.readAt = syncs;
}

History &WarpGroup::writeTogether(Allocation &allocation, int64_t index) {
  History &history = write(allocation, index);
  if (history.readAt >= syncs || history.writtenAt > syncs)
    fail(ATTNC_DEVICE_ERROR, "overwrites ", allocation.name(index), " while it is in use");
  history.writtenAt = syncs;
  return history;
}

ThreadBlock::ThreadBlock(tile::KernelOp kernel, ArrayRef<RoleCode> roles, Grid &grid, int64_t id)
    : grid(grid), id(id), hasAwaitedPrevious(kernel.getAwaitsCaller()) {
  checkInterrupt();
  grid.hasAwaitedPrevious |= hasAwaitedPrevious;
  size_t actors = 0;
  for (const RoleCode &code : roles) {
    tile::RoleOp role = code.role;
    for (int64_t index = 0; std::cmp_less(index, role.getGroups()); ++index) {
      groups.push_back({*this, code, index, static_cast<int64_t>(role.getWarps()), actors++});
      groups.back().slots.resize(code.slots);
      groups.back().clock.raise(groups.back().actor, 1);
    }
  }
  for (tile::AllocOp op : kernel.getOps<tile::AllocOp>()) {
    allocations.push_back({op});
    Allocation &allocation = allocations.back();
    if (auto buffer = dyn_cast<tile::BufferType>(op.getType())) {
      allocation.elements.assign(buffer.getStages() * buffer.getRows() * buffer.getColumns(), NAN);
      allocation.histories.resize(buffer.getStages());
    } else if (auto words = dyn_cast<tile::WordsType>(op.getType())) {
      allocation.words.assign(words.getCount(), -1);
      allocation.histories.resize(words.getCount());
    } else {
      while (std::ssize(allocation.barriers) < cast<tile::BarriersType>(op.getType()).getCount())
        allocation.barriers.push_back({actors++});
    }
  }
}

static void join(WarpGroup &group, Barrier &barrier, int64_t count) {
  checkInterrupt();
  barrier.arrived += count;
  barrier.arrivals.join(group.clock);
  group.clock.raise(group.actor, group.clock[group.actor] + 1);
}

static void complete(Barrier &barrier) {
  for (auto &land : std::exchange(barrier.copies, {}))
    land();
  barrier.arrived = 0;
  barrier.published = barrier.arrivals;
  ++barrier.completed;
}

static bool hasAllArrivals(Allocation &barriers, int64_t index) {
  barriers.checkIndex(index);
  return barriers.barriers[index].arrived >=
         cast<tile::BarriersType>(barriers.op.getType()).getArrivals();
}

void ThreadBlock::arrive(WarpGroup &group, Allocation &barriers, int64_t index, int64_t count,
                         std::function<void()> copy) {
  if (hasAllArrivals(barriers, index))
    fail(ATTNC_DEVICE_ERROR, "arrives on ", barriers.name(index),
         " before its last phase has ended");
  Barrier &barrier = barriers.barriers[index];
  join(group, barrier, count);
  barrier.arrivals.raise(barrier.actor, barrier.completed + 1);
  if (copy)
    barrier.copies.push_back(std::move(copy));
  if (hasAllArrivals(barriers, index) && barrier.copies.empty())
    complete(barrier);
}

bool ThreadBlock::await(WarpGroup &group, Allocation &barriers, int64_t index, int64_t parity) {
  bool canComplete = hasAllArrivals(barriers, index);
  Barrier &barrier = barriers.barriers[index];
  if (std::cmp_equal(barrier.completed % 2, parity)) {
    if (!canComplete) {
      group.waitsFor = [&barriers, index] { return barriers.name(index); };
      return false;
    }
    complete(barrier);
  }
  group.clock.join(barrier.published);
  return true;
}

bool ThreadBlock::sync(WarpGroup &group, int64_t name, int64_t warps, bool passing) {
  if (name < 0 || name >= std::ssize(named))
    fail(ATTNC_DEVICE_ERROR, "uses named barrier ", name, "; there are 16");
  Barrier &barrier = named[name];
  uint32_t round = group.syncRound.value_or(barrier.completed);
  if (!group.syncRound) {
    join(group, barrier, group.warps);
    if (barrier.arrived >= warps)
      complete(barrier);
  }
  group.syncRound.reset();
  if (passing)
    return true;
  if (barrier.completed == round) {
    group.syncRound = round;
    group.waitsFor = [name] { return concat("named barrier ", name); };
    return false;
  }
  group.clock.join(barrier.published);
  ++group.syncs;
  return true;
}

void ThreadBlock::checkNothingInFlight() const {
  for (const Allocation &allocation : allocations)
    for (auto [index, barrier] : llvm::enumerate(allocation.barriers))
      if (!barrier.copies.empty())
        fail(ATTNC_DEVICE_ERROR, "ends while a copy that signals ",
             allocation.name(static_cast<int64_t>(index)), " is in flight");
  for (const WarpGroup &group : groups)
    if (!group.inFlight.empty() || !group.copies.empty())
      fail(ATTNC_DEVICE_ERROR, "ends while ", group.copies.empty() ? "an MMA" : "a copy",
           " is in flight");
}

} // namespace attnc::sim
