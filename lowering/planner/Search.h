// The searches for each schedule's tiles, and what they share.
#ifndef ATTNC_LOWERING_PLANNER_SEARCH_H
#define ATTNC_LOWERING_PLANNER_SEARCH_H

#include "lowering/planner/Planner.h"

namespace attnc {

constexpr int32_t kMostRows = 256, kColumnUnit = 16;
constexpr int32_t kRowsPerWarp = tile::kWarpRows;
/// Registers for everything but tiles. With so few, a user's choice runs but may spill.
constexpr int64_t kLeastReserve = 16;

/// What the forward pass's BLOCK_N must be a multiple of.
inline int32_t keyUnit(const Program &program) { return program.isFp8() ? 32 : kColumnUnit; }

// Each takes tiles whose values are possible for its schedule.
ForwardConfig planWgmmaForward(const Program &program, const Tiles &wanted);
ForwardConfig planMmaForward(const Program &program, const Tiles &wanted);
ForwardConfig planWgmmaShort(const Program &program, const ForwardConfig &general);
/// For the dense route of TileLists, if that serves the program.
std::optional<ForwardConfig> planWgmmaDense(Program program);
ForwardConfig planMmaShort(const Program &program, const ForwardConfig &general);
BackwardConfig planWgmmaBackward(const Program &program, const Tiles &wanted);
StoredConfig planStoredTiles(const Program &program);
BackwardConfig planMmaBackward(const Program &program, const Tiles &wanted);

/// Whether `tiles` has each value that `wanted` states.
bool allows(const Tiles &wanted, const Tiles &tiles);
/// Queries and keys as what a backward pass holds and streams, or back.
Tiles oriented(attn::Axis axis, Tiles tiles);
/// The passes that give dK, from five MMAs for each tile to eight.
SmallVector<BackwardPass> kindsOverKeys(const Program &program,
                                        const BackwardSchedule &schedule = kMmaSyncBackward);
/// The pass for dV, on the tiles and so with the plan of one that leaves it out.
inline BackwardPass dvBeside(const BackwardPass &pass) {
  return {.axis = attn::Axis::Kv,
          .givesFirst = false,
          .givesSecond = true,
          .tiles = pass.tiles,
          .schedule = pass.schedule};
}
/// The tiles of pairs that a thread has in registers at once.
int64_t liveTiles(const Program &program, const BackwardPass &pass);

/// The largest number that divides every block size by which the mask divides a position; 0 if
/// there is none. Tiles that straddle such blocks would be partial.
int64_t maskBlock(const Program &program, attn::Axis axis);
/// Whether the mask, if any, compares positions of both axes only once and linearly. Others may
/// leave just a narrow band.
bool hasOneEdge(const Program &program);

/// `wanted` if given; otherwise the favourite and the smaller values.
SmallVector<int32_t> candidates(int32_t wanted, int32_t favourite, int32_t unit);

/// ptxas wants each instruction to fit the registers that the block starts with.
inline int64_t registersForMma(int64_t columns) { return columns / 2 + 30; }

/// What a kernel needs.
struct Needs {
  Tiles tiles;
  SharedUse shared;
  int64_t registers, registerLimit;

  /// On wgmma.
  static Needs of(const Tiles &tiles, SharedUse shared, const RegisterBudget &budget,
                  int64_t registers, int64_t mmaRegisters) {
    return registers > budget.computing()
               ? Needs{tiles, std::move(shared), registers, budget.computing()}
               : Needs{tiles, std::move(shared), mmaRegisters, budget.starting()};
  }
  /// Says which limit that exceeds.
  std::string explain(const Target &target) const;
};
/// A note with the flags for a choice. `prefix` starts each flag.
std::string suggestion(const char *prefix, const Tiles &tiles, const SharedUse &shared);

} // namespace attnc

#endif
