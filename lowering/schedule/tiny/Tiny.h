// Both passes for sequences that fit shared memory whole. A block takes one head of one sequence,
// so these need no plan, and no sum crosses blocks but those of learned parameters.
#ifndef ATTNC_LOWERING_SCHEDULE_TINY_TINY_H
#define ATTNC_LOWERING_SCHEDULE_TINY_TINY_H

#include "lowering/schedule/builder/Budget.h"
#include "lowering/schedule/program/Program.h"

namespace attnc {

struct TinyConfig {
  /// The rows that each matrix has room for, a multiple of 16.
  int64_t length;
  /// A group is one warp on mma.sync, and four on wgmma. Groups take tiles of rows in turn.
  bool takesWgmma;
  int64_t groups;
  /// The most columns of scores that a group has at once, and while it holds keys.
  int64_t columns, keyColumns = columns;
  /// Blocks on one multiprocessor, and those of a backward pass whose query heads share keys.
  int64_t residents = 1, gqaResidents = 1;
  /// With a second, a block that has several sequences loads the next while it computes.
  int64_t slots = 1;
  /// Whether a group keeps its rows of K and V in registers, or loads them for each tile.
  bool keepsKeys = false;

  int64_t groupWarps() const { return takesWgmma ? tile::kWarpgroupWarps : 1; }
  int64_t warps() const { return groups * groupWarps(); }
  /// Of a tile.
  int64_t rows() const { return groupWarps() * tile::kWarpRows; }
  /// Whether a group has one tile, and all of its scores in registers.
  bool hasWholeRows() const { return columns == length; }
  Tiles tiles() const {
    return {static_cast<int32_t>(rows()), static_cast<int32_t>(columns),
            static_cast<int32_t>(slots), static_cast<int32_t>(warps())};
  }
};

/// Whether a block is to take several sequences, which share a bias, a mask or a learned gradient.
bool takesRuns(const Program &program, const TinyConfig &config, Direction direction);
SharedUse measureTiny(const Program &program, const TinyConfig &config, Direction direction);

/// Each appends a variant's kernels, and gives the bytes of workspace. `audit` is as in Faults.
Host addTinyForward(ModuleOp module, const Program &program, const Program *audit,
                    const TinyConfig &config, Formulas &host, Variant &variant);
Host addTinyBackward(ModuleOp module, const Program &program, const TinyConfig &config,
                     Formulas &host, Variant &variant);

} // namespace attnc

#endif
