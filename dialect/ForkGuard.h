#ifndef ATTNC_DIALECT_FORKGUARD_H
#define ATTNC_DIALECT_FORKGUARD_H

namespace attnc {

/// Makes another thread's `fork` wait while it lives. MLIR and LLVM take process-wide locks when
/// they make a context or run passes, and a child would inherit those with no thread to release
/// them. Its holder must not make a second one, wait for a thread that does, or call the user's
/// code.
class ForkGuard {
public:
  ForkGuard();
  ~ForkGuard();
  ForkGuard(const ForkGuard &) = delete;
  ForkGuard &operator=(const ForkGuard &) = delete;
};

} // namespace attnc

#endif
