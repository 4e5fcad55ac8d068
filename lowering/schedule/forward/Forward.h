// The forward kernel, on either kind of tensor core.
#ifndef ATTNC_LOWERING_SCHEDULE_FORWARD_FORWARD_H
#define ATTNC_LOWERING_SCHEDULE_FORWARD_FORWARD_H

#include "lowering/schedule/builder/Schedule.h"
#include "lowering/schedule/guards/Faults.h"
#include "lowering/schedule/operands/Quantised.h"
#include "lowering/schedule/operands/TileSource.h"
#include "lowering/schedule/work/TileLists.h"

namespace attnc {

struct ForwardConfig;
struct ForwardWork;
using ForwardSchedule = ScheduleOf<ForwardConfig, ForwardWork>;
extern const ForwardSchedule kWgmmaForward, kWgmmaWideForward, kMmaSyncForward;

/// The planner's choice. All but `tiles` follows from the tiles, the program and the architecture.
struct ForwardConfig {
  const ForwardSchedule *schedule;
  Tiles tiles;
  /// Blocks on one multiprocessor.
  int32_t residents = 1;
  /// Tiles of queries in shared memory. With a second, the next item's load starts early; with
  /// none, mma.sync reads them from global memory for each tile.
  int32_t queryStages = 1;
  bool queriesInRegisters = false;
  /// For each computing warp, to regroup the output.
  int32_t stagingBytes = 512;
  int32_t widestSlice = 256;
  /// Whether the kernel merges and repairs its own results, as in Finisher.h.
  bool finishes = false;
  /// Stages in which 8-bit tiles wait for a warpgroup to widen them. With none, the loading warps
  /// do it, which is slower. For wide heads, the computing warpgroups are the wideners.
  int32_t byteStages = 0;
  /// For wide heads: whether V is the first columns of K, so that one tile serves both.
  bool isLatent = false;
  /// In E4M3 a tile's MMA with V takes as many registers as its output. It may go in two parts.
  int32_t valueParts = 1;

  /// Whether two warpgroups share the rows, and each has a slice of the output. See WideLoop.h.
  bool isWide() const { return schedule == &kWgmmaWideForward; }
  /// Those that compute scores.
  int64_t warps() const { return isWide() ? tile::kWarpgroupWarps : tiles.warps; }
  int64_t warpgroups() const { return schedule->warpgroups(tiles); }
  /// Warps that a small tile leaves without rows compute padding.
  int64_t warpgroupRows() const {
    return std::max<int64_t>(tiles.blockM, warps() * tile::kWarpRows) / warpgroups();
  }
  WarpgroupShape shape() const {
    return {warpgroups(), warps() / warpgroups(), warpgroupRows(), tiles.blockN};
  }
  SharedUse measure(const Program &program) const { return schedule->measure(program, *this); }
  Slices slices(const Program &program) const {
    return {program.vHeadDim(),
            program.isFp8() ? std::min(widestSlice, 128 * valueParts) : widestSlice};
  }
  /// The work items for one tile of rows.
  int64_t itemsPerTile(const Program &program) const {
    return isWide() ? 1 : slices(program).count;
  }
  /// Of a slice of V on wgmma, which takes any multiple of 8.
  int64_t valueColumns(const Program &program) const {
    return std::min(slices(program).width, program.vHeadDim());
  }
  RegisterBudget registers(const Program &program) const {
    return {program.target.registers,
            warpgroups(),
            residents,
            program.gathers() || program.decodes() || (program.listsKeys && warpgroups() > 1),
            finishes,
            byteStages > 0};
  }
};

struct ForwardConfigs {
  ForwardConfig general;
  /// Each of these takes some of the calls. They keep the keys of a tile, so that all kernels share
  /// a plan and round alike. One is for a decode program's short queries.
  std::optional<ForwardConfig> forShort, forLatent;
  /// With lists for each query: for the dense route of TileLists, and the keys of a piece in
  /// ByBlocks.
  std::optional<ForwardConfig> forDense;
  std::optional<int64_t> pieceKeys;
};

struct ForwardWork {
  StringRef name;
  const Program &program;
  const ForwardConfig &config;
  const Plan &plan;
  const HeadPacking &packing;
  const WorkOrder &order;
  const Quantised &quantised;
  const Faults &faults;
  /// In a decode program, it replaces the order.
  const WorkList *list;
  /// With lists for each query, these replace both, and the plan's tables.
  const TileLists *tileLists;
  /// 1 if a call runs this kernel, else 0.
  Host isChosen;
  /// Whether all the queries that read a key are, as a rule, in one tile.
  bool readsKeysOnce;

  Host mostItems() const { return (list ? list->mostItems : unlistedItems()) * isChosen; }
  Expr items(KernelBuilder &b) const;
  Tickets tickets(const Host &blocks, Formulas &host) const;
  /// Without a WorkList.
  Host unlistedItems() const { return tileLists ? tileLists->items : order.items; }
  WorkItem itemOf(KernelBuilder &b, const Expr &ticket) const {
    return tileLists ? tileLists->itemOf(b, ticket) : packing.item(b, order, ticket);
  }

  Site siteOf(KernelBuilder &b, const WorkItem &item) const;
  /// Whether its tiles hide pairs by TileClasses.
  bool loadsClasses() const { return tileLists && !config.isWide() && tileLists->hasTileClasses(); }
  /// Those of Logits, after the address of the rows' classes if it loads those.
  Exprs rowTermsOf(KernelBuilder &b, const Logits &logits, const WorkItem &item,
                   const Rows &rows) const;
  /// For TileLists: where the keys are whose slots start at `first`, with so many `slots` left.
  TileSource::Tile listedTile(KernelBuilder &b, const WorkItem &item, const Expr &first,
                              const Expr &slots) const;
};

/// Appends the kernels of the plan and of attention, and gives the bytes of workspace. `audit` is
/// as in Faults.
Host addForwardKernels(ModuleOp module, const Program &program, const Program *audit,
                       const ForwardConfigs &configs, Formulas &host, Variant &variant);

} // namespace attnc

#endif
