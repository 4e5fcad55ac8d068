#include "dialect/ForkGuard.h"

#include <atomic>
#include <mutex>
#include <pthread.h>
#include <thread>

namespace attnc {
namespace {

// A shared mutex would let busy threads starve the fork, and glibc's cannot be unlocked in a child.
std::mutex entrance;
std::atomic<int> guards = 0;

void beforeFork() {
  entrance.lock();
  while (guards > 0)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void afterFork() { entrance.unlock(); }

[[maybe_unused]] const int kRegistered = pthread_atfork(beforeFork, afterFork, afterFork);

} // namespace

ForkGuard::ForkGuard() {
  std::scoped_lock lock(entrance);
  ++guards;
}

ForkGuard::~ForkGuard() { --guards; }

} // namespace attnc
