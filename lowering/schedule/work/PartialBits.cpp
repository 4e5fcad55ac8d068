#include "lowering/schedule/work/Plan.h"

namespace attnc {

using tile::Combiner;
using tile::kMmaRows;

/// A word for each of the four threads that hold a row.
constexpr int64_t kWordBytes = 16;

bool PartialBits::areWorthwhile(const Program &program) {
  return (!Logits::unrollsMask(program) || program.maskReadsTensors()) &&
         !program.maskReads(attn::kHead) && !program.hasBlockLists() &&
         (!program.isPaged() || program.hasRaggedOrder());
}

PartialBits::PartialBits(const Plan &plan, Formulas &host, Regions &memory)
    : rows(plan.outer.block),
      words(llvm::divideCeilSigned(plan.inner.block, Pairs::kColumnsPerWord)) {
  // Most tiles of an order are partial, and each packed sequence has its own.
  int64_t mostBytes = host.order ? 256 << 20 : 16 << 20, mostSlots = host.order ? 128 : 64;
  // Shorter queries of several heads may share a tile.
  Host wanted = (kMmaRows < host[Quantity::QLen]) * min(plan.inner.ofLongest(host), mostSlots);
  Host slotBytes = plan.tables() * plan.rows * (rows * words * kWordBytes);
  slots = min(wanted, mostBytes / slotBytes);
  address = memory.reserve(min(wanted * slotBytes, mostBytes));
}

Expr PartialBits::entryOf(KernelBuilder &b, const Expr &planRow, const Expr &earlier) const {
  return select(earlier < b.arg32(slots), planRow * b.arg32(slots) + earlier, -1);
}

Expr PartialBits::addressOf(KernelBuilder &b, const Pairs &pairs, const Expr &entry,
                            const Expr &firstRow) const {
  Expr inRow = b.iota(tile::Index::ThreadColumn, 8, b.mmaLayout()) * 2;
  Expr inTile = (firstRow + b.rows(pairs.rows.count())) * (words * kWordBytes) + inRow;
  Expr offset = entry * (rows * words * kWordBytes) + b.reduceRows(Combiner::Or, inTile, 4);
  return b.arg64(address) + offset.i64();
}

void PartialBits::store(KernelBuilder &b, const Pairs &pairs, const Pairs::Bits &bits,
                        const Expr &entry, const Expr &firstRow) const {
  Expr first = addressOf(b, pairs, entry, firstRow);
  for (auto [index, word] : llvm::enumerate(bits))
    b.store(word, first + index * kWordBytes, true);
}

void PartialBits::load(KernelBuilder &b, Logits::Tile &tile, const Expr &entry,
                       const Expr &firstRow) const {
  Expr first = addressOf(b, tile, entry, firstRow);
  tile.hasBits = entry >= 0;
  for (int64_t index = 0; index < words; ++index)
    tile.visibleBits.push_back(b.load(first + index * kWordBytes, tile.hasBits, b.i32(0)));
}

static Expr findPartialInWords(KernelBuilder &b, const Plan &plan, const Expr &row, Expr earlier) {
  Expr first = b.i32(0), found = b.i32(-1), words = b.arg32(plan.rowWords);
  b.whileLoop(
      {&first, &found, &earlier}, [&] { return (first < words) & (found < 0); },
      [&] {
        Expr word = first + b.lanes();
        Expr partial = (b.load(plan.classWord(b, row, word), word < words, b.i32(0)) >> 1) &
                       Plan::kVisitedBits;
        Expr count = emit<math::CtPopOp>(partial), inWord = earlier - b.prefixSum(count);
        Expr column = word * 0;
        for (int64_t tile = 1; tile < Plan::kTilesPerWord; ++tile)
          column = column + (emit<math::CtPopOp>(partial & ((1 << 2 * tile) - 1)) <= inWord).i32();
        found = b.reduce(Combiner::Max,
                         select(within(inWord, count), word * Plan::kTilesPerWord + column, -1));
        earlier = earlier - b.reduce(Combiner::Add, count);
        first = first + tile::kWarpThreads;
      });
  return found;
}

/// The index of the partial tile that has `earlier` ones in its row, or -1.
static Expr findPartial(KernelBuilder &b, const Plan &plan, const Expr &row, const Expr &earlier) {
  Expr found = b.i32(-1);
  auto inRuns = [&](const TileRuns &runs) {
    Expr left = earlier;
    runs.forEach(b, row, {&found, &left}, [&](const TileRuns::Run &run) {
      Expr count = select(run.isPartial, run.count, 0);
      found = select(within(left, count), run.first + left, found);
      left = left - count;
    });
  };
  plan.byForm(b, {&found}, inRuns, [&] { found = findPartialInWords(b, plan, row, earlier); });
  return found;
}

Kernel buildPartialBitsKernel(ModuleOp module, StringRef name, const Program &program,
                              const Plan &plan, const PartialBits &bits, Formulas &host) {
  KernelBuilder b(module, name, host);
  b.kernel.setResidents(host.order ? 2 : kRoomyResidents);
  // A warp takes a band of a row's tiles, or only some of them if that is needed to fill the GPU.
  int64_t bands = plan.outer.block / tile::kWarpRows;
  Host allBands = plan.tables() * plan.rows * bands;
  Host ways = min(max(residentWarps(host) / 2 / allBands, 1), bits.slots);
  addWarpRole(b, "band of tiles", allBands * ways, [&](const Expr &unit, const Expr &) {
    Expr band = unit / b.arg32(ways), earlier = unit % b.arg32(ways);
    Expr row = band / bands, firstRow = band % bands * tile::kWarpRows;
    Tiling::Tile located = plan.outer.locate(b, row / b.arg32(plan.rows), row % b.arg32(plan.rows));
    Pairs pairs{&b,
                Rows::of(b, {}, plan.siteOf(located.sequence, b.i32(0)),
                         located.firstRow + firstRow, tile::kWarpRows),
                {},
                plan.inner.block};
    Expr column = b.i32(0);
    auto hasTile = [&] {
      column = findPartial(b, plan, row, earlier);
      return (column >= 0) & (earlier < b.arg32(bits.slots));
    };
    b.whileLoop({&column, &earlier}, hasTile, [&] {
      pairs.firstColumn = column * plan.inner.block;
      auto isVisible = [&](const Pairs::Element &element) {
        return Inliner(b, program, program.mask, element.site,
                       element.site.pair(element.head, element.row, clampPosition(element.column)))
            .result();
      };
      bits.store(b, pairs, pairs.findVisible({}, pairs.usualStep(), isVisible),
                 bits.entryOf(b, row, earlier), firstRow);
      earlier = earlier + b.arg32(ways);
    });
  });
  Host isNeeded = plan.bits ? 1 : Plan::isKept(host);
  return b.finish(Kernel::Stage::Plan, ceilDiv(allBands * ways, kWarpsPerBlock) * isNeeded, true);
}

} // namespace attnc
