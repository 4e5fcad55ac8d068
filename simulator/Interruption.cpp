#include "simulator/Interruption.h"

#include "runtime/Error.h"

#include <future>
#include <thread>
#include <vector>

namespace attnc::sim {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kInterval{50};

struct Check {
  int32_t (*shouldStop)(void *) = nullptr;
  void *user = nullptr;
  Clock::duration next{};
};
thread_local Check check;

} // namespace

void setInterruptCheck(int32_t (*shouldStop)(void *), void *user) { check = {shouldStop, user}; }

void checkInterrupt() {
  if (!check.shouldStop || Clock::now().time_since_epoch() < check.next)
    return;
  // The callback may call attnc, and must not be entered again.
  check.next = Clock::duration::max();
  bool stops = check.shouldStop(check.user) != 0;
  check.next = Clock::now().time_since_epoch() + kInterval;
  if (stops)
    fail(ATTNC_DEVICE_ERROR, "interrupted by the caller");
}

void inParallel(const std::function<void(int64_t part, int64_t parts)> &body) {
  int64_t parts = std::max(std::thread::hardware_concurrency(), 1U);
  std::atomic<bool> stopped = false;
  auto run = [&](int64_t part) {
    setInterruptCheck([](void *flag) -> int32_t { return *static_cast<std::atomic<bool> *>(flag); },
                      &stopped);
    body(part, parts);
  };
  std::vector<std::future<void>> running;
  running.reserve(parts);
  try {
    for (int64_t part = 0; part < parts; ++part)
      running.push_back(std::async(std::launch::async, run, part));
    for (std::future<void> &part : running) {
      while (part.wait_for(kInterval) == std::future_status::timeout)
        checkInterrupt();
      part.get();
    }
  } catch (...) {
    stopped = true;
    throw;
  }
}

} // namespace attnc::sim
