// Limits differ too much among these architectures for favourites, so each choice gets an estimate.
#include "lowering/order/Order.h"
#include "lowering/planner/Search.h"
#include "lowering/schedule/backward/MmaBlock.h"
#include "runtime/Error.h"

namespace attnc {
namespace {

using attn::Axis;

/// What a kernel does with each tile. Here BLOCK_M counts the rows that it holds.
struct Work {
  Tiles tiles;
  /// With padding.
  int64_t rows;
  bool holdsInShared;
  int64_t slices;
  /// The columns that held rows are multiplied over, and those of the sums in registers.
  int64_t heldColumns, sumColumns;
  int64_t liveTiles;
  bool addsDq = false;
};

template <typename Config>
struct Choice {
  Config config;
  double cost = HUGE_VAL;

  bool exists() const { return cost < HUGE_VAL; }
  void offer(const Choice &other) {
    if (other.cost < cost)
      *this = other;
  }
};

class Planner {
public:
  explicit Planner(const Program &program)
      : program(program), target(program.target), isF32(program.dtype().isF32()),
        maskBlocks{maskBlock(program, Axis::Q), maskBlock(program, Axis::Kv)} {}

  ForwardConfig forward(const Tiles &wanted) const {
    if (Choice<ForwardConfig> best = searchForward(wanted); best.exists())
      return best.config;
    ForwardConfig least = forwardWith(leastOf(wanted), program.isQuantised(), kNarrowest);
    least.tiles.blockN = std::max(least.tiles.blockN, keyUnit(program));
    std::string message =
        needsOf(least.tiles, workOf(least), least.measure(program)).explain(target);
    for (const Tiles &kept : concessions(wanted))
      if (Choice<ForwardConfig> other = searchForward(kept); other.exists())
        fail(ATTNC_UNSUPPORTED, message,
             suggestion("--", other.config.tiles, other.config.measure(program)));
    fail(ATTNC_UNSUPPORTED, message);
  }

  ForwardConfig forShort(const ForwardConfig &general) const {
    if (general.tiles.blockM <= tile::kMmaRows)
      return general;
    Choice<ForwardConfig> best =
        searchForward({tile::kMmaRows, general.tiles.blockN, 0, tile::kWarpgroupWarps});
    return best.exists() ? best.config : general;
  }

  SmallVector<BackwardPass> backward(const Tiles &wanted) const {
    Choice<BackwardPass> overQueries;
    forEachTiles(Axis::Q, {}, true, [&](const Tiles &tiles) {
      overQueries.offer(fitBackward({Axis::Q, true, false, false, tiles}));
    });
    if (Passes best = searchBackward(wanted, overQueries); best.exists())
      return best.config;
    BackwardPass least = backwardWith(
        {Axis::Kv, true, false, false, oriented(Axis::Kv, leastOf(oriented(Axis::Kv, wanted)))},
        false, kNarrowest);
    std::string message =
        "the backward's " +
        needsOf(least.tiles, workOf(least), least.measure(program)).explain(target);
    for (const Tiles &kept : concessions(wanted))
      if (Passes other = searchBackward(kept, overQueries); other.exists())
        fail(ATTNC_UNSUPPORTED, message,
             suggestion("--bwd-", other.config[0].tiles, other.config[0].measure(program)));
    fail(ATTNC_UNSUPPORTED, message);
  }

private:
  static constexpr int32_t kNarrowest = 64;
  using Passes = Choice<SmallVector<BackwardPass>>;

  const Program &program;
  const Target &target;
  bool isF32;
  std::array<int64_t, 2> maskBlocks;

  //===-- Estimates ---------------------------------------------------------------------------===//

  /// Each of a multiprocessor's four quarters has its own registers.
  int64_t registerLimit(int64_t warps) const {
    return std::min<int64_t>(
        target.registers / 4 / tile::kWarpThreads / llvm::divideCeilSigned(warps, 4) / 8 * 8, 255);
  }

  int64_t registersOf(const Work &work) const {
    int64_t fromGlobal = work.holdsInShared ? 0 : isF32 ? 64 : 32;
    return work.rows * (work.sumColumns + work.liveTiles * work.tiles.blockN + fromGlobal) /
           (work.tiles.warps * tile::kWarpThreads);
  }

  int64_t comfortableReserve() const {
    bool isPlain = !program.score && !program.hasDropout();
    return (isPlain ? 56 : 62) + (isF32 ? 40 : 0) +
           (program.isQuantised() || program.widens(Role::V) ? 40 : 0) +
           (learnedReadsOf(program.score).empty() ? 0 : 16);
  }

  Needs needsOf(const Tiles &tiles, const Work &work, SharedUse shared) const {
    return {tiles, std::move(shared), registersOf(work) + kLeastReserve,
            registerLimit(tiles.warps)};
  }

  /// Roughly, cycles for 256 pairs. Also sets the blocks that fit a multiprocessor.
  double estimate(Axis axis, const Work &work, int32_t &residents,
                  function_ref<SharedUse()> measure) const {
    const Tiles &tiles = work.tiles;
    int64_t registers = registersOf(work);
    if (registers + kLeastReserve > registerLimit(tiles.warps))
      return HUGE_VAL;
    int64_t bytes = totalOf(measure());
    if (bytes > target.sharedLimit)
      return HUGE_VAL;
    auto fits = [&](int32_t blocks) {
      return registers + comfortableReserve() <= registerLimit(int64_t{blocks} * tiles.warps) &&
             bytes <= target.sharedLimitFor(blocks);
    };
    residents = 1;
    while (residents * tiles.warps < 8 && fits(residents + 1))
      ++residents;

    auto rows = static_cast<double>(work.rows), held = static_cast<double>(work.heldColumns);
    double columns = held + static_cast<double>(work.sumColumns),
           perWarp = rows / (tiles.warps * kRowsPerWarp);
    double mmas =
        columns * (0.19 + 0.25 / perWarp) + (work.addsDq ? held / 2 * (0.5 + 24 / rows) : 0);
    double loads =
        columns * 12 / rows + (held * (work.holdsInShared ? 4 : 24) + 400) / tiles.blockN;
    double cost =
        (mmas * (isF32 ? 4 : 1) + loads) * static_cast<double>(work.slices) * rows / tiles.blockM;
    cost /= std::pow(std::min(residents * tiles.warps / 8.0, 1.0), 0.7);
    cost *= tiles.stages > 1 ? 1 : residents > 1 ? 1.02 : 1.15;
    bool straddles = maskBlocks[static_cast<size_t>(axis)] % tiles.blockM != 0 ||
                     maskBlocks[static_cast<size_t>(across(axis))] % tiles.blockN != 0;
    if (straddles && isOrdered(program.module))
      return HUGE_VAL;
    return cost * (fits(1) ? 1 : 4) * (straddles ? 2 : 1);
  }

  //===-- Candidates --------------------------------------------------------------------------===//

  /// Only the forward pass can pad its rows.
  static void forEachTiles(Axis axis, const Tiles &given, bool isBackward,
                           function_ref<void(const Tiles &)> visit) {
    Tiles wanted = oriented(axis, given);
    auto either = [](int32_t value, ArrayRef<int32_t> open) {
      return value ? SmallVector<int32_t>{value} : SmallVector<int32_t>(open);
    };
    for (int32_t warps : either(wanted.warps, {4, 8, 2, 1, 12, 16}))
      for (int32_t rows : either(wanted.blockM, {2 * warps * kRowsPerWarp, warps * kRowsPerWarp}))
        for (int32_t columns : either(wanted.blockN, {128, 64, 32, 16}))
          for (int32_t stages : either(wanted.stages, {2, 1})) {
            bool isPadded = !isBackward && wanted.warps && rows < warps * kRowsPerWarp;
            if ((isPadded || rows % (warps * kRowsPerWarp) == 0) &&
                (rows <= 128 || wanted.blockM || rows == wanted.warps * kRowsPerWarp))
              visit(oriented(axis, {rows, columns, stages, warps}));
          }
  }

  /// The user's choice, with the least of whatever was left open. BLOCK_M counts rows.
  static Tiles leastOf(const Tiles &wanted) {
    int32_t rows = wanted.blockM ? wanted.blockM : std::max(wanted.warps, 1) * kRowsPerWarp;
    int32_t warps = rows % tile::kMmaRows == 0 ? rows / kRowsPerWarp : rows % 32 == 0 ? 2 : 1;
    return {rows, std::max(wanted.blockN, kColumnUnit), std::max(wanted.stages, 1),
            wanted.warps ? wanted.warps : warps};
  }

  /// In order, giving up more and more of the user's choice.
  static SmallVector<Tiles> concessions(const Tiles &wanted) {
    return {{wanted.blockM, 0, wanted.stages, wanted.warps},
            {wanted.blockM, wanted.blockN},
            {wanted.blockM},
            {}};
  }

  //===-- Forward -----------------------------------------------------------------------------===//

  static ForwardConfig forwardWith(const Tiles &tiles, bool holdsInShared, int32_t widestSlice) {
    return {&kMmaSyncForward, tiles, 1, holdsInShared ? 1 : 0, false, 256, widestSlice};
  }

  Work workOf(const ForwardConfig &config) const {
    Slices slices = config.slices(program);
    return {config.tiles,
            config.warpgroupRows(),
            config.queryStages > 0,
            slices.count,
            depthOf(program.headDim()),
            slices.width * (program.isFp8() ? 2 : 1),
            (program.hasTwoResults() ? 2 : 1) + std::ssize(program.scoreLoads(attn::Access::Rows))};
  }

  Choice<ForwardConfig> searchForward(const Tiles &wanted) const {
    Choice<ForwardConfig> best;
    forEachTiles(Axis::Q, wanted, false, [&](const Tiles &tiles) {
      for (bool holdsInShared : {true, false}) {
        if ((program.isQuantised() && !holdsInShared) || tiles.blockN % keyUnit(program) != 0)
          continue;
        for (int32_t widest : {256, 128, kNarrowest}) {
          ForwardConfig config = forwardWith(tiles, holdsInShared, widest);
          double cost = estimate(Axis::Q, workOf(config), config.residents,
                                 [&] { return config.measure(program); });
          best.offer({config, cost});
        }
      }
    });
    return best;
  }

  //===-- Backward ----------------------------------------------------------------------------===//

  static BackwardPass backwardWith(BackwardPass pass, bool holdsInShared, int32_t widestSlice) {
    pass.heldStages = holdsInShared ? 1 : 0;
    pass.stagingBytes = 256;
    pass.schedule = &kMmaSyncBackward;
    pass.widestSlice = widestSlice;
    return pass;
  }

  Work workOf(const BackwardPass &pass) const {
    return {oriented(pass.axis, pass.tiles),
            pass.rows(),
            pass.heldStages > 0,
            pass.sliceCount(program),
            depthOf(program.headDim()) + (pass.givesFirst ? depthOf(program.vHeadDim()) : 0),
            (pass.givesFirst ? pass.slices(program, 0).width : 0) +
                (pass.givesSecond ? pass.slices(program, 1).width : 0),
            liveTiles(program, pass),
            pass.addsDq};
  }

  bool suits(const BackwardPass &pass) const {
    if (pass.givesFirst && pass.givesSecond &&
        std::max(program.headDim(), program.vHeadDim()) > pass.widestSlice)
      return false;
    int64_t dqRows = pass.columns() * llvm::divideCeilSigned(program.headDim(), tile::kSumsBlock);
    return !pass.addsDq || (pass.heldStages > 0 && pass.columns() % tile::kSumsBlock == 0 &&
                            pass.tiles.warps % tile::kWarpgroupWarps == 0 &&
                            dqRows % (pass.tiles.warps * tile::kWarpRows) == 0);
  }

  Choice<BackwardPass> fitBackward(const BackwardPass &kind) const {
    Choice<BackwardPass> best;
    for (bool holdsInShared : {true, false}) {
      for (int32_t widest : {256, 128, kNarrowest}) {
        BackwardPass pass = backwardWith(kind, holdsInShared, widest);
        if (!suits(pass))
          continue;
        double cost = estimate(pass.axis, workOf(pass), pass.residents,
                               [&] { return pass.measure(program); });
        best.offer({pass, cost});
      }
    }
    return best;
  }

  Passes searchBackward(const Tiles &wanted, const Choice<BackwardPass> &overQueries) const {
    Passes best;
    forEachTiles(Axis::Kv, wanted, true, [&](const Tiles &tiles) {
      for (BackwardPass kind : kindsOverKeys(program)) {
        kind.tiles = tiles;
        Passes all{{}, 0};
        auto add = [&](const Choice<BackwardPass> &choice) {
          all.config.push_back(choice.config);
          all.cost += choice.cost;
        };
        add(fitBackward(kind));
        if (!kind.givesSecond && all.exists())
          add(fitBackward(dvBeside(kind)));
        if (!kind.addsDq)
          add(overQueries);
        best.offer(all);
      }
    });
    return best;
  }
};

} // namespace

ForwardConfig planMmaForward(const Program &program, const Tiles &wanted) {
  return Planner(program).forward(wanted);
}

ForwardConfig planMmaShort(const Program &program, const ForwardConfig &general) {
  return Planner(program).forShort(general);
}

BackwardConfig planMmaBackward(const Program &program, const Tiles &wanted) {
  BackwardPass paired = kindsOverKeys(program).front();
  paired.tiles = {wanted.blockM ? wanted.blockM : 64, 128, wanted.stages ? wanted.stages : 3, 8};
  paired.stagingBytes = 256;
  paired.schedule = &kMmaPairedBackward;
  if (paired.addsDq && allows(wanted, paired.tiles) && maskBlock(program, Axis::Kv) % 128 == 0 &&
      suitsMmaPaired(program, paired))
    return {{paired}};
  return {Planner(program).backward(wanted)};
}

} // namespace attnc
