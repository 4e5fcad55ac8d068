#include "lowering/planner/Planner.h"

#include "lowering/planner/Search.h"
#include "lowering/planner/WgmmaWide.h"
#include "lowering/schedule/forward/ByBlocks.h"
#include "runtime/Error.h"

namespace attnc {
namespace {

using tile::kMmaRows;
using tile::kWarpgroupWarps;

constexpr int32_t kMostWarps = 16, kMostWgmmaKeys = 192;
constexpr size_t kMostLearnedReads = 256;

void checkHeadSizes(const Program &program) {
  for (int64_t size : {program.headDim(), program.vHeadDim()})
    if (size % 8 != 0)
      fail(ATTNC_UNSUPPORTED, "head size ", size, " is not a multiple of 8; pad the tensors to ",
           llvm::alignTo(size, 8), " with zeros, as `attnc run` and the Python package do");
}

/// `whose` starts a message, and `prefix` a flag. Each warp takes some of the `rows`.
void checkRanges(const Tiles &tiles, const char *whose, const char *prefix, bool rowsAreKeys) {
  auto check = [&](int32_t value, const char *name, bool isPossible, const char *rule) {
    if (value != 0 && (value < 0 || !isPossible))
      fail(ATTNC_UNSUPPORTED, whose, name, "=", value, " is not possible: it must be ", rule);
  };
  for (auto [value, name] : {std::pair(tiles.blockM, "BLOCK_M"), {tiles.blockN, "BLOCK_N"}})
    check(value, name, value <= kMostRows && value % kColumnUnit == 0,
          "a multiple of 16 from 16 to 256");
  if (rowsAreKeys)
    check(tiles.blockN, "BLOCK_N", tiles.blockN <= 32 || tiles.blockN % kMmaRows == 0,
          "16, 32 or a multiple of 64");
  check(tiles.stages, "stages", tiles.stages <= 8, "from 1 to 8");
  check(tiles.warps, "warps",
        tiles.warps <= 2 || (tiles.warps <= kMostWarps && tiles.warps % kWarpgroupWarps == 0),
        "1, 2, 4, 8, 12 or 16");

  int32_t rows = rowsAreKeys ? tiles.blockN : tiles.blockM;
  if (rows == 0 || tiles.warps == 0 || rows % (tiles.warps * kRowsPerWarp) == 0 ||
      (!rowsAreKeys && rows < tiles.warps * kRowsPerWarp))
    return;
  int32_t warps = rows % kMmaRows == 0 ? rows / kRowsPerWarp : rows % 32 == 0 ? 2 : 1;
  fail(ATTNC_UNSUPPORTED, whose, rowsAreKeys ? "BLOCK_N=" : "BLOCK_M=", rows,
       " does not divide among ", tiles.warps,
       " warps: each takes a multiple of 16 rows\nnote: ", prefix,
       rowsAreKeys ? "block-n " : "block-m ", rows, " ", prefix, "warps ", warps, " does");
}

/// Whether each four warps can take whole blocks of 64 rows.
bool suitsWgmma(const Program &program, int32_t rows, int32_t warps) {
  return !program.dtype().isF32() && warps % kWarpgroupWarps == 0 &&
         rows % (std::max<int32_t>(warps, kWarpgroupWarps) * kRowsPerWarp) == 0;
}

bool isWide(const Program &program) {
  return std::max(program.headDim(), program.vHeadDim()) > 256;
}

bool suitsWgmmaForward(const Program &program, const Tiles &wanted) {
  return suitsWgmma(program, wanted.blockM, wanted.warps);
}

bool suitsWgmmaBackward(const Program &program, const Tiles &wanted) {
  int32_t keys = std::max(wanted.blockN, wanted.warps * kRowsPerWarp);
  return suitsWgmma(program, wanted.blockN, wanted.warps) && !isWide(program) &&
         keys <= kMostWgmmaKeys && (wanted.warps == 0 || keys == wanted.warps * kRowsPerWarp);
}

bool suitsStoredTiles(const Program &program, const Tiles &wanted) {
  return suitsWgmma(program, wanted.blockN, wanted.warps) &&
         learnedReadsOf(program.score).empty() && allows(wanted, BackwardConfig::kStoredTiles);
}

bool suitsAll(const Program &, const Tiles &) { return true; }

/// Storing P and dS beats computing them three times. Narrower heads keep their passes, for calls
/// whose tiles would not fit the workspace.
BackwardConfig planWithStoredTiles(const Program &program, const Tiles &wanted) {
  if (isWide(program))
    return {{}, planStoredTiles(program)};
  BackwardConfig open = planWgmmaBackward(program, {});
  if (!open.passes.front().givesSecond)
    return {open.passes, planStoredTiles(program)};
  return wanted == Tiles() ? open : planWgmmaBackward(program, wanted);
}

template <auto PlanGeneral, auto PlanShort>
ForwardConfigs withShort(const Program &program, const Tiles &wanted) {
  ForwardConfigs configs{PlanGeneral(program, wanted)};
  if (program.decodes() && !program.listsKeys)
    configs.forShort = PlanShort(program, configs.general);
  return configs;
}

struct ForwardEntry {
  const ForwardSchedule &schedule;
  bool (*applies)(const Program &, const Tiles &wanted);
  ForwardConfigs (*plan)(const Program &, const Tiles &wanted);
};

struct BackwardEntry {
  const BackwardSchedule &schedule;
  bool (*applies)(const Program &, const Tiles &wanted);
  BackwardConfig (*plan)(const Program &, const Tiles &wanted);
};

// Fastest first. The last of each list needs nothing and always applies.
constexpr std::array kForwardSchedules = {
    ForwardEntry{kWgmmaWideForward, suitsWgmmaWide, planWgmmaWide},
    ForwardEntry{kWgmmaForward, suitsWgmmaForward, withShort<planWgmmaForward, planWgmmaShort>},
    ForwardEntry{kMmaSyncForward, suitsAll, withShort<planMmaForward, planMmaShort>},
};
constexpr std::array kBackwardSchedules = {
    BackwardEntry{kWgmmaBackward, suitsStoredTiles, planWithStoredTiles},
    BackwardEntry{kWgmmaBackward, suitsWgmmaBackward, planWgmmaBackward},
    BackwardEntry{kMmaSyncBackward, suitsAll, planMmaBackward},
};

const auto &firstThatApplies(const auto &entries, const Program &program, const Tiles &wanted) {
  return *llvm::find_if(entries, [&](const auto &entry) {
    return program.target.has(entry.schedule.needs) && entry.applies(program, wanted);
  });
}

} // namespace

ForwardConfigs planForward(const Program &program, const Tiles &wanted) {
  checkHeadSizes(program);
  checkRanges(wanted, "", "--", false);
  if (program.isFp8() && !program.target.has(Instructions::E4m3))
    fail(ATTNC_UNSUPPORTED, "--quantize fp8 needs sm_", kFirstE4m3Arch, " or later, not sm_",
         program.target.number, "\nnote: --quantize int8 runs on it");
  if (wanted.blockN % keyUnit(program) != 0)
    fail(ATTNC_UNSUPPORTED, "BLOCK_N=", wanted.blockN,
         " is not possible: with --quantize fp8 it must be a multiple of ", keyUnit(program));
  auto planFor = [&](const Tiles &tiles) {
    return firstThatApplies(kForwardSchedules, program, tiles).plan(program, tiles);
  };
  ForwardConfigs configs = planFor(wanted);
  // Other tiles than the planner's own are used in every call.
  if (program.listsKeys && !isWide(program) &&
      (wanted == Tiles() || wanted == planFor({}).general.tiles)) {
    if (configs.general.schedule == &kWgmmaForward)
      configs.forDense = planWgmmaDense(program);
    configs.pieceKeys = ByBlocks::planPiece(program);
  }
  return configs;
}

BackwardConfig planBackward(const Program &program, const Tiles &wanted) {
  checkHeadSizes(program);
  checkRanges(wanted, "the backward's ", "--bwd-", true);
  if (size_t reads = learnedReadsOf(program.score).size(); reads > kMostLearnedReads)
    fail(ATTNC_UNSUPPORTED, "the score reads learned parameters in ", reads,
         " places; the limit is ", kMostLearnedReads);
  return firstThatApplies(kBackwardSchedules, program, wanted).plan(program, wanted);
}

} // namespace attnc
