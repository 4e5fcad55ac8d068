#include "lowering/schedule/backward/GradientSums.h"

#include "lowering/schedule/program/Dropout.h"
#include "lowering/schedule/program/Logits.h"

namespace attnc {

using tile::kSumsBlock;

GradientSums::GradientSums(Role gradient, Tiling tiling, const Slices &slices)
    : gradient(gradient), tiles{tiling}, slices(slices) {
  tiles.tiling.block = std::max(tiling.block, kSumsBlock);
}

Expr GradientSums::addressOf(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                             const Expr &row, const Expr &part) const {
  Expr tile = b.i32(part) * b.arg32(tiles.count(b.host)) + tiles.firstOf(b, sequence, head);
  return b.arg64(address) + tile.i64() * tileBytes() + (row / kSumsBlock).i64() * bandBytes() +
         (row % kSumsBlock / tile::kWarpRows * (blockBytes() / tile::kWarpgroupWarps)).i64();
}

Expr GradientSums::columnsIn(KernelBuilder &b, const Expr &panel) const {
  int64_t last = slices.count * slices.width - (panels() - 1) * kSumsBlock;
  return last == panelColumns() ? b.i32(last)
                                : select(panel < panels() - 1, b.i32(kSumsBlock), last);
}

void GradientSums::clear(KernelBuilder &b, const Expr &band) const {
  b.when(b.arg32(isUsed) > 0, {},
         [&] { store(b, b.splat(b.f32(0), kSumsBlock, slices.count * slices.width), band); });
}

Expr factorOf(KernelBuilder &b, const Program &program, Role gradient) {
  if (gradient == Role::DV)
    return Dropout::factor(b, program);
  double constant = program.constantSlope().value_or(1);
  if (auto score = findOp<attn::ScoreOp>(program.module))
    constant *=
        score.getInputFactor().convertToDouble() * score.getOutputFactor().convertToDouble();
  return scaleOf(b) * constant;
}

void storeGradient(KernelBuilder &b, const Program &program, Role gradient,
                   const Sequence &sequence, const Expr &head, const Expr &firstRow,
                   const Slices &slices, const Expr &slice, const Expr &sums, Value staging) {
  Expr row = firstRow + b.rows(sums.tileType().getRows());
  slices.store(b, program.dtype(), slice, sums * factorOf(b, program, gradient),
               rowAddress(b, gradient, sequence, head, row),
               row < sequence.along(axisOf(gradient)).length, staging);
}

namespace {

/// A thread block rounds a band of 64 rows. Where there are parts to add, the bands are few, so it
/// takes only 64 of the columns.
class Rounding {
public:
  Rounding(const GradientSums &sums, int64_t partsAtOnce, Formulas &host)
      : sums(sums), partsAtOnce(partsAtOnce), columns(sums.slices.columns, kSumsBlock),
        bands(sums.tiles.tiling.block / kSumsBlock),
        shares(select(1 < sums.parts, columns.count, 1)),
        units(sums.isUsed * sums.tiles.count(host) * bands * shares) {}

  const Host &count() const { return units; }

  void run(KernelBuilder &b, const Program &program, const Expr &unit, Value staging) const {
    // Backwards, since the last sums to be written are still in L2.
    Expr number = b.arg32(units - 1) - unit, band = number / b.arg32(shares);
    HeadTiles::Tile tile = sums.tiles.locate(b, band / bands);
    Expr skipped = band % bands * kSumsBlock, firstRow = tile.firstRow + skipped;
    auto round = [&](const Expr &block) {
      auto load = [&](const Expr &part) {
        Type type =
            b.getType<tile::RegType>(kSumsBlock, columns.width, b.getF32Type(), b.mmaLayout());
        Expr first = sums.addressOf(b, tile.sequence, tile.head, firstRow, part);
        return Expr(
            b, tile::LoadSumsOp::create(b, type, first + (block * tile::kSumsBlockBytes).i64()));
      };
      Expr total = load(0), done = b.i32(1);
      auto addParts = [&](int64_t count) {
        b.whileLoop(
            {&total, &done}, [&] { return done + count <= b.arg32(sums.parts); },
            [&] {
              Exprs parts;
              for (int64_t index = 0; index < count; ++index)
                parts.push_back(load(done + index));
              for (const Expr &part : parts)
                total = total + part;
              done = done + count;
            });
      };
      if (partsAtOnce > 1)
        addParts(partsAtOnce);
      addParts(1);
      storeGradient(b, program, sums.gradient, tile.sequence, tile.head, firstRow, columns, block,
                    total, staging);
    };
    // In a branch of its own, ptxas drops the loads of the last block's padding.
    auto roundAny = [&](const Expr &block) {
      if (columns.count == 1 || columns.columns % kSumsBlock == 0)
        return round(block);
      b.when(
          block < columns.count - 1, {}, [&] { round(block); },
          [&] { round(b.i32(columns.count - 1)); });
    };
    Expr first = number % b.arg32(shares);
    b.when(skipped < tile.rows, {},
           [&] { b.forRange(first, first + b.arg32(columns.count / shares), {}, roundAny); });
  }

private:
  const GradientSums &sums;
  int64_t partsAtOnce;
  Slices columns;
  int64_t bands;
  Host shares, units;
};

} // namespace

Kernel buildRoundingKernel(ModuleOp module, const Program &program, ArrayRef<GradientSums> all,
                           Formulas &host, bool hasManyParts) {
  std::string name = hasManyParts ? "join" : "round";
  for (const GradientSums &sums : all)
    name += sums.gradient == Role::DQ ? "_dq" : sums.gradient == Role::DK ? "_dk" : "_dv";
  KernelBuilder b(module, name, host);
  b.kernel.setResidents(hasManyParts ? 3 : kStreamingResidents);
  Value staging = b.words("output", tile::kWarpgroupWarps * 128);
  Host blocks = 0;
  b.role("band of rows", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
    b.joinChain();
    for (const GradientSums &sums : all) {
      Rounding rounding(sums, hasManyParts ? kPartsAtOnce : 1, host);
      Expr unit = b.blockId() - b.arg32(blocks);
      b.when(within(unit, b.arg32(rounding.count())), {},
             [&] { rounding.run(b, program, unit, staging); });
      blocks = blocks + rounding.count();
    }
  });
  return b.finish(Kernel::Stage::Attention, blocks, true);
}

} // namespace attnc
