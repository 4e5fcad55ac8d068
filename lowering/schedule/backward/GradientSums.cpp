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
         (row % kSumsBlock / tile::kWarpRows * tile::kSumsRunBytes).i64();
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

Kernel buildRoundingKernel(ModuleOp module, const Program &program, const GradientSums &sums,
                           const Host &isNeeded, Formulas &host) {
  const char *name = sums.gradient == Role::DQ   ? "round_dq"
                     : sums.gradient == Role::DK ? "round_dk"
                                                 : "round_dv";
  KernelBuilder b(module, name, host);
  int64_t warpgroups = sums.tiles.tiling.block / kSumsBlock;
  Value staging = b.words("output", warpgroups * tile::kWarpgroupWarps * 128);
  b.role(
      "band of rows", warpgroups, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &warpgroup) {
        b.joinChain();
        // Backwards, since the last sums to be written are still in L2.
        HeadTiles::Tile tile =
            sums.tiles.locate(b, b.arg32(sums.tiles.count(host) - 1) - b.blockId());
        Expr firstRow = tile.firstRow + warpgroup * kSumsBlock;
        b.when(warpgroup * kSumsBlock < tile.rows, {}, [&] {
          Slices blocks(sums.slices.columns, kSumsBlock);
          b.forRange(0, blocks.count, {}, [&](const Expr &block) {
            auto load = [&](const Expr &part) {
              Type type =
                  b.getType<tile::RegType>(kSumsBlock, blocks.width, b.getF32Type(), b.mmaLayout());
              Expr band = sums.addressOf(b, tile.sequence, tile.head, firstRow, part);
              return Expr(b, tile::LoadSumsOp::create(
                                 b, type, band + (block * tile::kSumsBlockBytes).i64()));
            };
            Expr total = load(0);
            b.forRange(1, b.arg32(sums.parts), {&total},
                       [&](const Expr &part) { total = total + load(part); });
            storeGradient(b, program, sums.gradient, tile.sequence, tile.head, firstRow, blocks,
                          block, total, staging);
          });
        });
      });
  return b.finish(Kernel::Stage::Attention, isNeeded * sums.tiles.count(host), true);
}

} // namespace attnc
