// What the planners of both directions share.
#ifndef ATTNC_LOWERING_PLANNER_SEARCH_H
#define ATTNC_LOWERING_PLANNER_SEARCH_H

#include "lowering/schedule/Budget.h"
#include "lowering/schedule/Program.h"
#include "runtime/Architecture.h"

namespace attnc {

constexpr int32_t kMostRows = 256, kMostStages = 8, kColumnUnit = 16;
constexpr int32_t kRowsPerWarp = tile::kMmaRows / tile::kWarpgroupWarps;
/// Registers for everything but tiles. With so few, a user's choice runs but may spill.
constexpr int64_t kLeastReserve = 16;

/// Refuses a program that has no schedule there.
const Architecture &architectureFor(const Program &program, int32_t arch);
void checkRange(int32_t value, const char *name, int32_t unit, int32_t most);

/// The largest number that divides every block size by which the mask divides a position; 0 if
/// there is none. Tiles that straddle such blocks would be partial.
int64_t maskBlock(const Program &program, attn::Argument position);

/// `wanted` if given; otherwise the favourite and the smaller values.
SmallVector<int32_t> candidates(int32_t wanted, int32_t favourite, int32_t unit);

/// ptxas wants each instruction to fit the registers that the block starts with.
inline int64_t registersForProduct(int64_t columns) { return columns / 2 + 30; }

/// What a kernel needs.
struct Needs {
  Tiles tiles;
  RegisterBudget budget;
  int64_t registers, productRegisters;
  SharedUse shared;

  /// Says which limit that exceeds.
  std::string explain(const Architecture &arch) const;
};
/// A note with the flags for a choice. `prefix` starts each flag.
std::string suggestion(const char *prefix, const Tiles &tiles, const SharedUse &shared);

} // namespace attnc

#endif
