#include "lowering/schedule/backward/ScatteredSums.h"

namespace attnc {

using tile::Combiner;
using tile::kSumsBlock;
using tile::kSumsBlockBytes;

ScatteredSums::ScatteredSums(const Program &program, Role gradient,
                             const std::optional<Host> &mostTerms, Formulas &host,
                             Regions &workspace)
    : memory(gradient, {axisOf(gradient), kSumsBlock, program.storage()},
             {columnsOf(program, gradient), columnsOf(program, gradient)}),
      program(program), isExact(mostTerms) {
  memory.slices.width = std::max(memory.slices.width, kSumsBlock);
  Host tiles = memory.tiles.count(host);
  memory.address = workspace.reserve(tiles * (memory.tileBytes() / 4 * elementBytes()));
  if (!mostTerms)
    return;
  headroom = ceilLog2(*mostTerms + 1);
  largest = workspace.reserve(tiles * (kSumsBlock * 4), kSumsBlockBytes);
}

Expr ScatteredSums::rowOf(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                          const Expr &row) const {
  return memory.tiles.firstOf(b, sequence, head).i64() * kSumsBlock + row.i64();
}

Expr ScatteredSums::addressOf(KernelBuilder &b, const Place &place) const {
  return b.arg64(memory.address) +
         place.rows * (memory.bandBytes() / kSumsBlock / 4 * elementBytes()) +
         (b.i32(place.column) * elementBytes()).i64();
}

Expr ScatteredSums::loadLargest(KernelBuilder &b, const Place &place) const {
  return b.load(b.arg64(largest) + place.rows * 4, place.areReal, b.i32(0));
}

Expr ScatteredSums::unitsFor(KernelBuilder &b, const Expr &largestBits) const {
  constexpr int64_t kSumBits = 60, kShift = 23, kBias = 127, kWidest = 126;
  Expr exponent = kSumBits + kBias - b.arg32(headroom) - (largestBits >> kShift);
  return ((clamp(exponent, -kWidest, kWidest) + kBias) << kShift).bitcast(b.getF32Type());
}

void ScatteredSums::measure(KernelBuilder &b, const Expr &terms, const Place &place) const {
  // A sum keeps NaN where a maximum would not. Floats without a sign are ordered as their bits.
  Expr bits = b.reduceRows(Combiner::Add, abs(terms), 4).bitcast(b.getI32Type()) & INT32_MAX;
  b.atomic(Combiner::Max, bits, b.arg64(largest) + place.rows * 4, place.areReal);
}

void ScatteredSums::add(KernelBuilder &b, const Expr &terms, const Place &place,
                        Value staging) const {
  if (!isExact) {
    tile::StoreRowsOp::create(b, terms, addressOf(b, place), place.areReal, staging, kSumsBlock,
                              /*adds=*/true);
    return;
  }
  Expr bits = loadLargest(b, place), isFinite = bits.bitcast(b.getF32Type()) < HUGE_VAL;
  b.atomic(Combiner::Add, select(isFinite, terms * unitsFor(b, bits), 0).i64(),
           addressOf(b, place) + (b.columns(kSumsBlock) * 8).i64(), place.areReal);
}

Expr ScatteredSums::load(KernelBuilder &b, const Place &place) const {
  if (!isExact) {
    Type type = b.getType<tile::RegType>(kSumsBlock, kSumsBlock, b.getF32Type(), b.mmaLayout());
    return {b, tile::LoadRowsOp::create(b, type, addressOf(b, place), place.areReal, nullptr)};
  }
  Expr bits = loadLargest(b, place);
  Expr units =
      b.load(addressOf(b, place) + (b.columns(kSumsBlock) * 8).i64(), place.areReal, b.i64(0));
  // The slow path looks at a row that had a term that is not finite.
  return select(bits.bitcast(b.getF32Type()) < HUGE_VAL, units.f32() * (1 / unitsFor(b, bits)),
                std::nan(""));
}

Kernel ScatteredSums::buildRoundingKernel(ModuleOp module, Role like, Formulas &host) const {
  Role gradient = memory.gradient;
  KernelBuilder b(module,
                  gradient == Role::DQ   ? "round_dq"
                  : gradient == Role::DK ? "round_dk"
                                         : "round_dv",
                  host);
  Value staging = b.words("output", tile::kWarpgroupWarps * 128);
  Slices blocks(memory.slices.columns, kSumsBlock);
  blocks.width = kSumsBlock;
  b.role("band of rows", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
    Expr block = b.blockId() % blocks.count;
    HeadTiles::Tile tile = memory.tiles.locate(b, b.blockId() / blocks.count);
    b.when(tile.rows > 0, {}, [&] {
      Expr row = tile.firstRow + b.rows(kSumsBlock), isReal = b.rows(kSumsBlock) < tile.rows;
      Expr total = load(b, {rowOf(b, tile.sequence, tile.head, row), isReal, block * kSumsBlock});
      blocks.store(b, program.dtype(), block, total * factorOf(b, program, like),
                   rowAddress(b, gradient, tile.sequence, tile.head, row), isReal, staging);
    });
  });
  // It reads the sums as inputs, so it must not start early.
  return b.finish(Kernel::Stage::Attention, memory.tiles.count(host) * blocks.count, false);
}

Kernel buildClearingKernel(ModuleOp module, const Regions &sums, Formulas &host) {
  KernelBuilder b(module, "clear_dk_dv", host);
  b.role("block of sums", 1, tile::kWarpgroupWarps, std::nullopt, [&](const Expr &) {
    b.joinChain();
    tile::StoreSumsOp::create(b, b.splat(b.f32(0), kSumsBlock, kSumsBlock),
                              b.arg64(sums.address) + b.blockId().i64() * kSumsBlockBytes,
                              kSumsBlockBytes, false);
  });
  return b.finish(Kernel::Stage::Attention, sums.bytes / kSumsBlockBytes, true);
}

} // namespace attnc
