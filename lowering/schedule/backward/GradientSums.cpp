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

void GradientSums::clear(KernelBuilder &b, const Expr &band) const {
  b.when(b.arg32(isUsed) > 0, {},
         [&] { store(b, b.splat(b.f32(0), kSumsBlock, panels() * panelColumns()), band); });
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
  Rounding(const GradientSums &sums, Formulas &host)
      : sums(sums), columns(sums.slices.columns, kSumsBlock),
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
      Expr total = load(0);
      b.forRange(1, b.arg32(sums.parts), {&total},
                 [&](const Expr &part) { total = total + load(part); });
      storeGradient(b, program, sums.gradient, tile.sequence, tile.head, firstRow, columns, block,
                    total, staging);
    };
    Expr first = number % b.arg32(shares);
    b.when(skipped < tile.rows, {},
           [&] { b.forRange(first, first + b.arg32(columns.count / shares), {}, round); });
  }

private:
  const GradientSums &sums;
  Slices columns;
  int64_t bands;
  Host shares, units;
};

} // namespace

Kernel buildRoundingKernel(ModuleOp module, const Program &program, ArrayRef<GradientSums> all,
                           Formulas &host) {
  std::string name = "round";
  for (const GradientSums &sums : all)
    name += sums.gradient == Role::DQ ? "_dq" : sums.gradient == Role::DK ? "_dk" : "_dv";
  KernelBuilder b(module, name, host);
  b.kernel.setResidents(kStreamingResidents);
  Value staging = b.words("output", tile::kWarpgroupWarps * 128);
  Host blocks = 0;
  b.role("band of rows", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
    b.joinChain();
    for (const GradientSums &sums : all) {
      Rounding rounding(sums, host);
      Expr unit = b.blockId() - b.arg32(blocks);
      b.when(within(unit, b.arg32(rounding.count())), {},
             [&] { rounding.run(b, program, unit, staging); });
      blocks = blocks + rounding.count();
    }
  });
  return b.finish(Kernel::Stage::Attention, blocks, true);
}

} // namespace attnc
