#include "lowering/schedule/GradientSums.h"

#include "lowering/schedule/Dropout.h"
#include "lowering/schedule/Logits.h"

namespace attnc {

using tile::kSumsBlock;

HeadTiles::Tile HeadTiles::locate(KernelBuilder &b, const Expr &number) const {
  Expr slots = b.arg32(tiling.slots(b.host)), count = b.arg32(heads(b.host)),
       column = number / slots;
  return {tiling.locate(b, column / count, number % slots), column % count};
}

Expr HeadTiles::firstOf(KernelBuilder &b, const Sequence &sequence, const Expr &head) const {
  Expr column = tiling.packed ? head : sequence.index * b.arg32(heads(b.host)) + head;
  return column * b.arg32(tiling.slots(b.host)) + tiling.firstSlot(sequence);
}

static int64_t columnsOf(const Program &program, Role gradient) {
  return gradient == Role::DV ? program.vHeadDim() : program.headDim();
}

GradientSums::GradientSums(const Program &program, Role gradient, const Tiling &tiling)
    : gradient(gradient), tiles{tiling}, columns(columnsOf(program, gradient)) {}

Expr GradientSums::addressOf(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                             const Expr &row, const Expr &part) const {
  Expr tile = b.i32(part) * b.arg32(tiles.count(b.host)) + tiles.firstOf(b, sequence, head);
  return b.arg64(address) + tile.i64() * tileBytes() + (row / kSumsBlock).i64() * bandBytes();
}

/// All the constants that the products leave out.
static Expr factorOf(KernelBuilder &b, const Program &program, Role gradient) {
  if (gradient == Role::DV)
    return Dropout::factor(b, program);
  double constant = program.constantSlope().value_or(1);
  if (auto score = findOp<attn::ScoreOp>(program.module))
    constant *=
        score.getInputFactor().convertToDouble() * score.getOutputFactor().convertToDouble();
  return scaleOf(b) * constant;
}

void storeGradient(KernelBuilder &b, const Program &program, Role gradient,
                   const Sequence &sequence, const Expr &head, const Expr &row, const Expr &sums,
                   int64_t first, Value staging) {
  int64_t columns = std::min(sums.tileType().getColumns(), columnsOf(program, gradient) - first);
  tile::StoreRowsOp::create(b, (sums * factorOf(b, program, gradient)).to(program.dtype()),
                            rowAddress(b, gradient, sequence, head, row) + 2 * first,
                            row < sequence.along(axisOf(gradient)).length, staging, columns);
}

Kernel buildRoundingKernel(ModuleOp module, const Program &program, const GradientSums &sums,
                           const Host &isNeeded, Formulas &host) {
  const char *name = sums.gradient == Role::DQ   ? "round_dq"
                     : sums.gradient == Role::DK ? "round_dk"
                                                 : "round_dv";
  KernelBuilder b(module, name, host);
  int64_t teams = sums.tiles.tiling.block / kSumsBlock;
  Value staging = b.words("output", teams * tile::kWarpgroupWarps * 128);
  b.role("band of rows", teams, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &team) {
    b.joinChain();
    // Backwards, since the last sums to be written are still in L2.
    HeadTiles::Tile tile = sums.tiles.locate(b, b.arg32(sums.tiles.count(host) - 1) - b.blockId());
    Expr firstRow = tile.firstRow + team * kSumsBlock;
    b.when(team * kSumsBlock < tile.rows, {}, [&] {
      constexpr int64_t kAtOnce = kSumsBlock;
      for (int64_t first = 0; first < sums.columns; first += kAtOnce) {
        auto load = [&](const Expr &part) {
          Type type = b.getType<tile::RegType>(kSumsBlock, std::min(kAtOnce, sums.columns - first),
                                               b.getF32Type(), tile::Layout::Mma);
          Expr band = sums.addressOf(b, tile.sequence, tile.head, firstRow, part);
          return Expr(b, tile::LoadSumsOp::create(
                             b, type, band + first / kSumsBlock * tile::kSumsBlockBytes));
        };
        Expr total = load(0);
        b.forRange(1, b.arg32(sums.parts), {&total},
                   [&](const Expr &part) { total = total + load(part); });
        storeGradient(b, program, sums.gradient, tile.sequence, tile.head,
                      firstRow + b.iota(tile::Index::Row, kSumsBlock, tile::Layout::Mma), total,
                      first, staging);
      }
    });
  });
  return b.finish(Kernel::Stage::Attention, isNeeded * sums.tiles.count(host), true);
}

} // namespace attnc
