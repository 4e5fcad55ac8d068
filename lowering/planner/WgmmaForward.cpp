#include "lowering/planner/Search.h"
#include "lowering/schedule/program/Logits.h"
#include "runtime/Error.h"
#include "runtime/Quantising.h"

namespace attnc {
namespace {

using tile::kWarpgroupWarps;

class Planner {
public:
  explicit Planner(const Program &program)
      : program(program), target(program.target), headDim(program.headDim()),
        valueParts(program.isFp8() && program.vHeadDim() > 128 && program.vHeadDim() % 16 == 0 ? 2
                                                                                               : 1),
        vHeadDim(ForwardConfig{.schedule = &kWgmmaForward, .valueParts = valueParts}.valueColumns(
            program)) {}

  ForwardConfig plan(const Tiles &wanted) {
    // Wideners take registers and shared memory, which the user's tiles may need.
    if (program.widens(Role::V) && !program.hasScaledRows()) {
      mostByteStages = 2;
      if (std::optional<ForwardConfig> config = search(wanted, comfortableReserve()))
        return *config;
      mostByteStages = 0;
    }
    for (int64_t reserve : {comfortableReserve(), kLeastReserve})
      if (std::optional<ForwardConfig> config = search(wanted, reserve))
        return *config;
    refuse(wanted);
  }

  std::optional<ForwardConfig> planDense() {
    mostByteStages = program.widens(Role::V) ? 2 : 0;
    for (int32_t keys : {128, 64})
      if (std::optional<ForwardConfig> config = search({128, keys, 0, 8}, comfortableReserve());
          config && config->tiles.stages > 1)
        return config;
    return std::nullopt;
  }

  /// Memory bounds it, so one warpgroup is enough, and all shared memory goes to stages.
  ForwardConfig planShort(const ForwardConfig &general) const {
    constexpr int32_t kMostStages = 6;
    // A row's slices are in different blocks, so neither could repair it.
    auto withStages = [&](int32_t stages, int32_t queryStages, int32_t byteStages) {
      ForwardConfig config{&kWgmmaForward,
                           {tile::kMmaRows, general.tiles.blockN, stages, kWarpgroupWarps},
                           1,
                           queryStages};
      config.finishes = config.slices(program).count == 1;
      config.byteStages = byteStages;
      return config;
    };
    bool hasWideners = general.byteStages > 0;
    for (int32_t stages = kMostStages; stages >= (hasWideners ? 1 : general.tiles.stages);
         --stages) {
      for (int32_t queryStages : {2, 1}) {
        // What is on its way from memory is then bytes.
        ForwardConfig config =
            hasWideners ? withStages(std::min(general.tiles.stages, 2), queryStages, stages)
                        : withStages(stages, queryStages, 0);
        if (fitsShared(config))
          return config;
      }
    }
    return general;
  }

private:
  const Program &program;
  const Target &target;
  int64_t headDim;
  int32_t valueParts;
  /// Of a slice.
  int64_t vHeadDim;
  int32_t mostByteStages = 0;

  RegisterBudget budgetOf(const ForwardConfig &config) const { return config.registers(program); }

  bool isPlain() const { return !program.score && !program.hasDropout(); }
  int64_t comfortableReserve() const {
    if (program.isFp8())
      return 32;
    // A tile of INT8 that is weighed again keeps its products meanwhile.
    if (program.isQuantised() && (vHeadDim > 128 || program.widens(Role::V)))
      return 56;
    return isPlain() ? 32 : 44;
  }

  /// Whether no tile's work depends on a tensor, or on how the keys are stored.
  bool isRegular() const {
    return isPlain() && !program.maskReadsTensors() && !program.gathers() && !program.decodes() &&
           !program.isFp8() && maskBlock(program, attn::Axis::Q) == 0;
  }
  bool suitsTallTiles() const { return isRegular() && hasOneEdge(program) && !program.isPacked(); }
  /// Three blocks of one warpgroup are as fast as one of two, and waste less at each edge.
  bool suitsSmallBlocks() const {
    return isRegular() && !suitsTallTiles() && std::max(headDim, vHeadDim) <= 64 &&
           Logits::unrollsMask(program) && !program.isQuantised() && !program.widens(Role::V);
  }

  /// The output, one tile's scores and the previous tile's weights.
  int64_t tileRegisters(const ForwardConfig &config) const {
    int64_t columns = config.tiles.blockN, perRow = vHeadDim + columns + columns / 2;
    // In E4M3 the weights gradually replace the scores, whose registers then take P x V.
    if (program.isFp8())
      perRow = vHeadDim + std::max(columns + columns / 8, vHeadDim / valueParts + columns / 4);
    if (!program.scoreLoads(attn::Access::Rows).empty())
      perRow += Logits::columnLoad(program, attn::Axis::Q) ? columns / 2 : columns;
    if (program.hasTwoResults())
      perRow += columns;
    if (config.queriesInRegisters)
      perRow += llvm::divideCeilSigned(headDim, 16) * 8;
    return config.warpgroupRows() * perRow / (kWarpgroupWarps * tile::kWarpThreads);
  }

  int64_t mmaRegisters(const ForwardConfig &config) const {
    // Beside wideners, the MMA with V is issued in halves if it must be.
    int64_t columns =
        config.byteStages > 0 && config.warpgroups() > 1 && vHeadDim > 192 ? 128 : vHeadDim;
    return registersForMma(std::max<int64_t>(columns, config.tiles.blockN));
  }

  bool fitsShared(const ForwardConfig &config) const {
    return totalOf(config.measure(program)) <= target.sharedLimitFor(config.residents);
  }

  /// The best way to run exactly these tiles.
  std::optional<ForwardConfig> fit(const Tiles &tiles, int64_t reserve) const {
    // A lone warpgroup needs a second block to fill the tensor cores during its softmax.
    int32_t most = tiles.warps > kWarpgroupWarps ? 1 : suitsSmallBlocks() ? 3 : 2;
    for (int32_t residents = most; residents > 0; --residents) {
      for (auto [queryStages, inRegisters, stagingBytes] :
           {std::tuple(1, true, 512), {2, false, 512}, {1, false, 512}, {1, false, 256}}) {
        ForwardConfig config{&kWgmmaForward, tiles,       residents,
                             queryStages,    inRegisters, stagingBytes};
        // Beyond small tiles, that is slower than reading them from shared memory.
        if (config.queriesInRegisters &&
            (headDim > 64 || tiles.blockN > 128 || program.isQuantised()))
          continue;
        config.valueParts = valueParts;
        config.byteStages = mostByteStages;
        while (config.byteStages > 1 && !fitsShared(config))
          --config.byteStages;
        // A second stage of bytes is worth more than one of Q, or than wider stores.
        if (config.byteStages < mostByteStages && stagingBytes > 256)
          continue;
        int64_t spare = config.queriesInRegisters ? comfortableReserve() : reserve;
        if (tileRegisters(config) + spare <= budgetOf(config).computing() &&
            mmaRegisters(config) <= budgetOf(config).starting() && fitsShared(config))
          return config;
      }
    }
    return std::nullopt;
  }

  /// Measured on an H200.
  Tiles favourite(const Tiles &wanted) const {
    int64_t size = std::max(headDim, vHeadDim);
    // Each further query in a tile brings its own keys, which all rows must then visit.
    if (program.listsKeys)
      return {64, 64, size <= 64 ? 4 : 2};
    Tiles tiles{128, vHeadDim > 192 ? 64 : 128, program.isQuantised() || size <= 64 ? 4 : 2};
    // A tile in E4M3 has much work that does not grow with its keys.
    if (program.isFp8()) {
      bool loads = program.maskReadsTensors() || !program.scoreLoads(attn::Access::Table).empty();
      tiles = {128, size <= 128 && !loads ? 256 : 128, 2};
    }
    // More warpgroups hide more of the softmax and load fewer keys for each query. They have few
    // registers, though, and waste more along a mask's edges and at a sequence's end.
    auto prefer = [&](const Tiles &other) {
      if (allows({wanted.blockM, wanted.blockN, 0, wanted.warps}, other))
        tiles = other;
    };
    if (suitsSmallBlocks())
      prefer({64, 64, 3, 4});
    else if (suitsTallTiles() && !program.isQuantised() && size <= 96)
      prefer(size <= 64 ? Tiles{256, 64, 4, 16} : Tiles{192, 96, 2, 12});
    else if (suitsTallTiles() && (!program.mask || program.isQuantised()) && size <= 128)
      prefer({192, program.isQuantised() ? 80 : 64, 4, 12});
    if (int64_t block = maskBlock(program, attn::Axis::Q); block % tiles.blockM != 0)
      tiles.blockM = block % 128 == 0 ? 128 : 64;
    return tiles;
  }

  std::optional<ForwardConfig> search(const Tiles &wanted, int64_t reserve) const {
    Tiles best = favourite(wanted);
    int32_t rowUnit = std::max<int32_t>(wanted.warps, kWarpgroupWarps) * kRowsPerWarp;
    int64_t keyBlock = wanted.blockN ? 0 : maskBlock(program, attn::Axis::Kv);
    // One stage and narrow tiles are last resorts.
    for (auto [fewestStages, fewestColumns] :
         {std::pair(2, headDim > 256 ? 32 : 48), {2, 0}, {1, 0}}) {
      for (int32_t blockM :
           candidates(wanted.blockM, wanted.warps ? rowUnit : best.blockM, rowUnit)) {
        for (int32_t blockN : candidates(wanted.blockN, best.blockN, keyUnit(program))) {
          // Whole blocks of INT8 keys have fewer scales.
          bool cutsBlocks = program.isQuantised() && fewestColumns > 0 && blockN != best.blockN &&
                            blockN % quantising::keysOfBlock(false) != 0;
          if (!wanted.blockN && (blockN < fewestColumns || cutsBlocks || keyBlock % blockN != 0))
            continue;
          for (int32_t stages : candidates(wanted.stages, best.stages, 1)) {
            if (!wanted.stages && stages < fewestStages)
              continue;
            for (int32_t warps : candidates(wanted.warps, blockM / kRowsPerWarp, kWarpgroupWarps)) {
              if (blockM % (warps * kRowsPerWarp) != 0)
                continue;
              Tiles tiles{blockM, blockN, stages, warps};
              if (std::optional<ForwardConfig> config = fit(tiles, reserve))
                return config;
            }
          }
        }
      }
    }
    return std::nullopt;
  }

  [[noreturn]] void refuse(const Tiles &wanted) const {
    // The user's choice, with the least of whatever was left open.
    ForwardConfig least{&kWgmmaForward, wanted, 1, 1, false, 256};
    Tiles &tiles = least.tiles;
    tiles.blockM = wanted.blockM ? wanted.blockM
                                 : std::max<int32_t>(wanted.warps, kWarpgroupWarps) * kRowsPerWarp;
    tiles.warps = wanted.warps ? wanted.warps : tiles.blockM / kRowsPerWarp;
    tiles.blockN = std::max(wanted.blockN, keyUnit(program));
    tiles.stages = std::max(wanted.stages, 1);
    std::string message = Needs::of(tiles, least.measure(program), budgetOf(least),
                                    tileRegisters(least) + kLeastReserve, mmaRegisters(least))
                              .explain(target);

    // Give up as little of the user's choice as possible.
    for (Tiles kept : {Tiles{wanted.blockM, 0, wanted.stages, wanted.warps},
                       Tiles{wanted.blockM, wanted.blockN, 0, 0}, Tiles{wanted.blockM}, Tiles{}}) {
      std::optional<ForwardConfig> config = search(kept, comfortableReserve());
      if (!config)
        continue;
      message += suggestion("--", config->tiles, config->measure(program));
      break;
    }
    fail(ATTNC_UNSUPPORTED, message);
  }
};

} // namespace

ForwardConfig planWgmmaForward(const Program &program, const Tiles &wanted) {
  return Planner(program).plan(wanted);
}

std::optional<ForwardConfig> planWgmmaDense(Program program) {
  program.gathersKeys = false;
  return Planner(program).planDense();
}

ForwardConfig planWgmmaShort(const Program &program, const ForwardConfig &general) {
  return Planner(program).planShort(general);
}

} // namespace attnc
