// Lets a caller stop long work on the CPU.
#ifndef ATTNC_SIMULATOR_INTERRUPTION_H
#define ATTNC_SIMULATOR_INTERRUPTION_H

#include <cstdint>
#include <functional>

namespace attnc::sim {

/// As attnc_set_interrupt_check.
void setInterruptCheck(int32_t (*shouldStop)(void *user), void *user);

/// Throws an Error if the work is to stop. It is cheap enough to call for each tile or row.
void checkInterrupt();

/// Runs a part on each core. If the caller is interrupted, they stop at their next
/// `checkInterrupt`.
void inParallel(const std::function<void(int64_t part, int64_t parts)> &body);

} // namespace attnc::sim

#endif
