#include "lowering/planner/Search.h"
#include "lowering/schedule/backward/BiasTiles.h"
#include "lowering/schedule/backward/StoredBackward.h"
#include "runtime/Error.h"

namespace attnc {
namespace {

using attn::Axis;
using tile::kMmaRows;

/// Whether a pair's score needs no loop, no f64, and no load of its own.
bool hasLightScore(const Program &program) {
  using attn::Dependence;
  Dependence dependence(*program.score);
  auto isHeavy = [&](Value value) {
    Operation *op = value.getDefiningOp();
    if (isa<attn::FetchOp>(op) &&
        llvm::is_contained({ReadShape::Pair, ReadShape::Other}, shapeOf(program, op)))
      return true;
    return (op->getNumRegions() > 0 || value.getType().isF64()) &&
           dependence.any(value, Dependence::OnQuery | Dependence::OnKey | Dependence::OnScore);
  };
  return program.isSoftmax() && !program.hasDropout() &&
         llvm::none_of(*program.score,
                       [&](Operation &op) { return llvm::any_of(op.getResults(), isHeavy); });
}

class Planner {
public:
  explicit Planner(const Program &program)
      : program(program), target(program.target), depth(depthOf(program.headDim())),
        vDepth(depthOf(program.vHeadDim())),
        learns(!LearnedRoute::onWgmma(program).inGeneral.empty()) {}

  SmallVector<BackwardPass> plan(const Tiles &wanted) const {
    if (SmallVector<BackwardPass> wide = planWide(wanted); !wide.empty())
      return wide;
    SmallVector<BackwardPass> passes = {firstPass(wanted)};
    if (!passes[0].givesSecond) {
      // The search has made sure that this fits.
      passes.push_back(fit(dvBeside(passes[0]), kLeastReserve).value_or(passes[0]));
    }
    if (passes[0].addsDq)
      return passes;

    for (int64_t reserve : {comfortableReserve(), kLeastReserve}) {
      if (std::optional<BackwardPass> pass = search({{Axis::Q, true, false}}, {}, reserve)) {
        passes.push_back(*pass);
        return passes;
      }
    }
    fail(ATTNC_UNSUPPORTED, "no tiles fit the backward pass over queries");
  }

private:
  const Program &program;
  const Target &target;
  int64_t depth, vDepth;
  bool learns;

  RegisterBudget budgetOf(const BackwardPass &pass) const { return pass.registers(program); }

  int64_t comfortableReserve() const { return learns ? 64 : 48; }

  /// A score with a slope of its own needs registers for many pairs at once.
  int32_t widestColumns() const { return slopeVariesInHead(program) ? 64 : 128; }

  /// For MainLoopWide.cpp: a pass that adds to dQ, and one for dV unless the first has room for it.
  /// Gives none if the program cannot have those.
  SmallVector<BackwardPass> planWide(const Tiles &wanted) const {
    if (depth <= 128 || depth + vDepth <= 256 || !learnedReadsOf(program.score).empty() ||
        !kindsOverKeys(program, kWgmmaBackward).front().addsDq ||
        maskBlock(program, Axis::Kv) % 128 != 0)
      return {};
    bool givesDv = depth <= 192 && depth + vDepth <= 320 && !program.score && !program.hasDropout();
    BackwardPass pass{Axis::Kv, true, givesDv, true, {kMmaRows, 128, 2, 8}};
    pass.schedule = &kWgmmaBackward;
    pass.isWide = true;
    std::optional<BackwardPass> forDv =
        givesDv ? std::nullopt : fit(dvBeside(pass), comfortableReserve());
    for (auto choice :
         {std::tuple(2, 2, true), {2, 1, true}, {1, 2, true}, {1, 1, true}, {1, 1, false}}) {
      std::tie(pass.tiles.stages, pass.dsStages, pass.stagesDq) = choice;
      std::optional<BackwardPass> fitted =
          fit(pass, givesDv ? kLeastReserve : comfortableReserve());
      if (!fitted || !allows(wanted, pass.tiles))
        continue;
      if (givesDv)
        return {*fitted};
      if (forDv)
        return {*fitted, *forDv};
    }
    return {};
  }

  /// Up to head size 64, two warpgroups can share the MMA for dQ only in tiles of 128 queries.
  /// Where those would spill, two blocks of one warpgroup still beat a second pass.
  std::optional<BackwardPass> forSmallHeads() const {
    BackwardPass fused = kindsOverKeys(program).front();
    if (!fused.addsDq || std::max(depth, vDepth) > 64 || !(program.score || program.hasDropout()))
      return std::nullopt;
    if (!program.hasDropout() && maskBlock(program, Axis::Kv) % 128 == 0)
      if (std::optional<BackwardPass> pass = search(fused, {0, 128, 2, 8}, comfortableReserve()))
        return pass;
    fused.dropsByFactors = !program.score;
    return search(fused, {64, 64, 2, 4}, comfortableReserve());
  }

  BackwardPass firstPass(const Tiles &wanted) const {
    if (std::optional<BackwardPass> pass = wanted == Tiles() ? forSmallHeads() : std::nullopt)
      return *pass;
    for (int64_t reserve : {comfortableReserve(), kLeastReserve})
      if (std::optional<BackwardPass> pass =
              search(kindsOverKeys(program, kWgmmaBackward), wanted, reserve))
        return *pass;
    refuse(wanted);
  }

  int64_t tileRegisters(const BackwardPass &pass) const {
    return ((pass.givesFirst ? depth : 0) + (pass.givesSecond ? vDepth : 0) +
            liveTiles(program, pass) * pass.columns()) /
           2;
  }

  int64_t mmaRegisters(const BackwardPass &pass) const {
    return registersForMma(std::max({depth, vDepth, pass.columns()}));
  }

  bool suits(const BackwardPass &pass) const {
    // With most score functions beside both gradients, wider tiles spill.
    if (program.score && pass.givesFirst && pass.givesSecond && pass.columns() > 96 &&
        !(pass.addsDq && (BiasTiles::isAllOfScore(program) || hasLightScore(program))))
      return false;
    // So do the widest ones with a long score beside the sums of learned gradients.
    constexpr size_t kLongScore = 64;
    if (pass.columns() > 112 && !pass.holdsKeys() &&
        LearnedRoute::onWgmma(program).startsWithQueries() &&
        program.score->getOperations().size() > kLongScore)
      return false;
    if (pass.addsDq) {
      int64_t blocks = pass.columns() / kMmaRows * llvm::divideCeilSigned(depth, tile::kSumsBlock);
      return pass.columns() % kMmaRows == 0 && blocks % pass.warpgroups() == 0;
    }
    // Narrower MMAs are slower than computing the scores once more.
    return !(pass.givesFirst && pass.givesSecond) || pass.columns() >= 32;
  }

  /// The best way to run exactly these tiles.
  std::optional<BackwardPass> fit(BackwardPass pass, int64_t reserve) const {
    int32_t stages = pass.tiles.stages;
    // Where dO or V only makes dP, it is free again early, and one stage less costs little.
    int32_t fewer = pass.givesSecond ? stages : std::max(stages - 1, 1);
    // A lone warpgroup needs a second block to fill the tensor cores between its MMAs.
    for (pass.residents = pass.warpgroups() == 1 ? 2 : 1; pass.residents > 0; --pass.residents) {
      if (tileRegisters(pass) + reserve > budgetOf(pass).computing() ||
          mmaRegisters(pass) > budgetOf(pass).starting())
        continue;
      for (auto choice : {std::tuple(2, stages, 512),
                          {1, stages, 512},
                          {1, stages, 256},
                          {1, fewer, 512},
                          {1, fewer, 256}}) {
        std::tie(pass.heldStages, pass.secondStages, pass.stagingBytes) = choice;
        if (totalOf(pass.measure(program)) <= target.sharedLimitFor(pass.residents))
          return pass;
      }
    }
    return std::nullopt;
  }

  std::optional<BackwardPass> search(ArrayRef<BackwardPass> kinds, const Tiles &tiles,
                                     int64_t reserve) const {
    Axis axis = kinds.front().axis;
    Tiles wanted = oriented(axis, tiles);
    int32_t rows = wanted.warps ? wanted.warps * kRowsPerWarp : wanted.blockM;
    int64_t columnBlock = wanted.blockN ? 0 : maskBlock(program, across(axis));
    bool hasRoomForThree = std::max(depth, vDepth) <= 64 && !kinds.front().addsDq;
    // There a tile's gradients lag by a step, which holds its stage for longer.
    if (axis == Axis::Kv && !kinds.front().addsDq && gradientsLag(program, axis))
      hasRoomForThree = std::max(depth, vDepth) <= 128;
    // One stage and one warpgroup are last resorts.
    for (int32_t stages : candidates(wanted.stages, hasRoomForThree ? 3 : 2, 1))
      for (int32_t held :
           candidates(rows, maskBlock(program, axis) % 128 == 0 ? 128 : 64, kMmaRows))
        for (BackwardPass pass : kinds)
          for (int32_t columns : candidates(wanted.blockN, widestColumns(), kColumnUnit)) {
            pass.schedule = &kWgmmaBackward;
            pass.tiles = oriented(axis, {held, columns, stages, held / kRowsPerWarp});
            if (columnBlock % columns != 0 || !suits(pass))
              continue;
            std::optional<BackwardPass> fitted = fit(pass, reserve);
            if (fitted && (axis == Axis::Q || pass.givesSecond || fit(dvBeside(pass), reserve)))
              return fitted;
          }
    return std::nullopt;
  }

  [[noreturn]] void refuse(const Tiles &wanted) const {
    // The user's choice, with the least of whatever was left open.
    auto keys = std::max<int32_t>({wanted.blockN, wanted.warps * kRowsPerWarp, kMmaRows});
    Tiles tiles{std::max(wanted.blockM, kColumnUnit), keys, std::max(wanted.stages, 1),
                keys / kRowsPerWarp};
    BackwardPass least{Axis::Kv, true, false, false, tiles, 1, 1, std::max(tiles.stages - 1, 1),
                       256};
    least.schedule = &kWgmmaBackward;
    if (fit(least, kLeastReserve)) {
      least = dvBeside(least);
      least.secondStages = tiles.stages;
      least.stagingBytes = 256;
    }
    std::string message =
        "the backward's " + Needs::of(tiles, least.measure(program), budgetOf(least),
                                      tileRegisters(least) + kLeastReserve, mmaRegisters(least))
                                .explain(target);
    for (Tiles kept : {Tiles{0, keys, wanted.stages}, Tiles{wanted.blockM}, Tiles{}}) {
      if (std::optional<BackwardPass> pass =
              search(kindsOverKeys(program, kWgmmaBackward), kept, comfortableReserve())) {
        message += suggestion("--bwd-", pass->tiles, pass->measure(program));
        break;
      }
    }
    fail(ATTNC_UNSUPPORTED, message);
  }
};

} // namespace

BackwardConfig planWgmmaBackward(const Program &program, const Tiles &wanted) {
  return {Planner(program).plan(wanted)};
}

StoredConfig planStoredTiles(const Program &program) {
  constexpr int64_t kFewest = StoredConfig::kFewestStages;
  for (StoredConfig config : {StoredConfig{true, kFewest + 1}, {true, kFewest}})
    if (totalOf(measureStoredTiles(program, config)) <= program.target.sharedLimit)
      return config;
  return {false, kFewest + 1};
}

} // namespace attnc
