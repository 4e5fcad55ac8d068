// The plan: each tile's class, and the order of work. Small kernels write it before attention runs.
#ifndef ATTNC_LOWERING_SCHEDULE_WORK_PLAN_H
#define ATTNC_LOWERING_SCHEDULE_WORK_PLAN_H

#include "lowering/schedule/work/PartialBits.h"
#include "lowering/schedule/work/RowSpans.h"
#include "lowering/schedule/work/TileRuns.h"

namespace attnc {

/// Where things lie in a plan. A table has a row for each tile along `outer`.
struct Plan {
  /// Takes its place in `memory`. `takesBits` says whether its kernels can use PartialBits.
  Plan(const Program &program, attn::Axis rowAxis, const Tiles &tiles, bool takesBits,
       Formulas &host, Regions &memory);
  /// Only the tiling, with one table and no memory.
  Plan(const Program &program, attn::Axis rowAxis, const Tiles &tiles, Formulas &host);
  void reserveSummaries(const Program &program, Formulas &host, Regions &memory);

  /// Two bits for each tile, as in attnc_tile_class.
  static constexpr int64_t kTilesPerWord = 16;
  static constexpr int64_t kVisitedBits = 0x55555555;
  /// A table's rows, longest first, each as these words. The last is instead the rank of row i.
  /// In a row of runs, the first and last "words" are the indices of those runs.
  enum OrderField : uint8_t { kRow, kVisitedTiles, kFirstWord, kLastWord, kRank, kOrderFields };

  /// Without a mask, a batch of equal lengths has only full tiles.
  bool isNeeded;
  Tiling outer, inner;
  Host headTables = 1, batchTables = 1, rows, rowWords;
  /// Addresses. A summary is an i64 minimum and maximum for each value and slot.
  Host classes, order;
  std::array<Host, 2> summaries;
  /// Along `inner`, long rows also have summaries for ranges of so many tiles.
  static constexpr std::array<int64_t, 2> kRangeTiles = {32, 1024};
  std::array<Host, kRangeTiles.size()> rangeSummaries;
  /// Absent where no call's rows hold runs. Only plans that are read by columns have `spans`.
  std::optional<TileRuns> runs;
  std::optional<RowSpans> spans;
  BlockTable blockTable;
  /// For a mask over a paged cache: a bit for each key of a tile that is partial in any row, set if
  /// a query sees the key. Others are not read, since their page may be free and hold NaN.
  std::optional<Host> seenKeys;
  /// What a plan holds depends only on the mask and the tiles, since any such program may be given
  /// it. So it has `allBits` even where this one's kernels take no `bits`.
  std::optional<PartialBits> allBits, bits;
  /// Whether kernels visit a row's tiles from the last. Under a causal mask a bias tends to favour
  /// that tile, and the softmax is cheapest once it has met its running maximum.
  bool descends = false;
  /// 1 if work should take all sequences of a head before the next head. Absent if it never should.
  std::optional<Host> goesByHeads;

  /// 1 while a plan that the caller keeps is filled, else 0.
  static Host isKept(Formulas &host) { return host[Quantity::WorkspaceAddress] < 1; }

  Host tables() const { return headTables * batchTables; }
  const Tiling &along(attn::Axis axis) const { return axis == outer.axis ? outer : inner; }
  /// 1 if the call's rows hold runs.
  Host usesRuns() const { return runs ? runs->areUsed : 0; }
  /// 1 if they are long enough for that, which also holds for every larger call.
  Host hasLongRows(Formulas &host) const {
    return TileRuns::kFewestWords * kTilesPerWord < inner.ofLongest(host);
  }
  /// For TileBounds: its tiles are this one's ranges of one size.
  Plan ofRanges(size_t size) const;
  /// Emits the code for each form that its rows may have.
  void byForm(KernelBuilder &b, KernelBuilder::Carried carried,
              function_ref<void(const TileRuns &)> ofRuns, function_ref<void()> ofWords = {}) const;

  /// Of a tile that a row lists, and within the sequence even if the plan is stale.
  Expr firstColumnOf(const Sequence &sequence, const Expr &tile) const {
    return min(tile, (sequence.along(inner.axis).length - 1) / inner.block) * inner.block;
  }
  Expr tableOf(KernelBuilder &b, const Expr &sequence, const Expr &head) const;
  /// Of a sequence and a head, counted through all tables.
  Expr firstRowOf(KernelBuilder &b, const Sequence &sequence, const Expr &head) const;
  /// `row` counts through all tables.
  Expr classWord(KernelBuilder &b, const Expr &row, const Expr &word) const;
  Expr orderField(KernelBuilder &b, const Expr &row, OrderField field) const;
  Expr classOf(KernelBuilder &b, const Expr &row, const Expr &tile, const Expr &isReal) const;
  /// Passes over rows of a sequence that visit none of these tiles, if there may be many. Gives a
  /// row from `row` on, perhaps past the last.
  Expr nextRowNear(KernelBuilder &b, const Sequence &sequence, const Expr &head, Expr row,
                   const Expr &firstTile, const Expr &lastTile) const;
  Host keyTiles(Formulas &host) const { return inner.ofLongest(host); }
  int64_t seenWordsPerTile() const { return llvm::divideCeilSigned(inner.block, 32); }
  Expr seenWord(KernelBuilder &b, const Expr &sequence, const Expr &head, const Expr &tile,
                const Expr &word) const;

  Site siteOf(const Sequence &sequence, const Expr &head) const {
    return {sequence, head, &blockTable, outer.axis};
  }
};

/// What the runtime needs to size and match a variant's plans, and to read the first.
PlanShape describePlans(const Program &program, ArrayRef<Plan> plans, const Regions &memory,
                        Formulas &host);

/// What is read of a plan. A WorkList needs the lengths of its rows, but not their order.
enum class PlanUse : uint8_t { Order, Lengths, Classes };
/// Appends the kernels that fill the plan. Their names start with `prefix`. Unless only classes are
/// used, the last also zeroes the workspace's ticket counter.
void addPlanKernels(ModuleOp module, StringRef prefix, const Program &program, const Plan &plan,
                    Formulas &host, std::vector<Kernel> &kernels, PlanUse use = PlanUse::Order);

/// Sets `seenKeys` from the classes: by one warp for one tile, and by a kernel for all.
void findSeenKeys(KernelBuilder &b, const Program &program, const Plan &plan, const Site &site,
                  const Expr &tile);
Kernel buildSeenKeysKernel(ModuleOp module, const Program &program, const Plan &plan,
                           const Host &isNeeded, Formulas &host);

constexpr llvm::StringLiteral kResetKernel = "reset_tickets";
/// Zeroes the ticket counter, in calls where `isNeeded` is 1.
Kernel buildResetKernel(ModuleOp module, const Host &isNeeded, Formulas &host);

} // namespace attnc

#endif
