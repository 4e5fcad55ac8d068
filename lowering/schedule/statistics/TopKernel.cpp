// A warp finds the k largest of a row of sums by radix selection: four passes each fix a byte of
// the k-th largest, and a fifth writes the places of those that reach it. Ties go to the first.
#include "lowering/schedule/statistics/Statistics.h"

namespace attnc {
namespace {

using tile::Combiner;
using tile::kWarpThreads;

constexpr int64_t kBins = 256, kDigitBits = 8;
/// Of each lane, so that a pass seldom waits for memory.
constexpr int64_t kLoadsInFlight = 16;
/// The bits of -0, the sum of a cell without a visible pair.
constexpr int32_t kHidden = INT32_MIN;

class Selection {
public:
  Selection(KernelBuilder &b, const Expr &sums, const Expr &count, Value bins, const Expr &warp)
      : b(b), sums(sums), count(count), bins(bins), warp(warp) {}

  /// Finds the threshold. It is the lowest key if fewer than `k` cells are visible.
  void narrow(const Expr &k) {
    threshold = b.i32(0);
    ties = k;
    b.forRange(0, 32 / kDigitBits, {&threshold, &ties},
               [&](const Expr &pass) { fixDigit(32 - (pass + 1) * kDigitBits); });
  }

  /// Gives `store` the chosen cells with their ranks. Gives how many there are, or -1 for a NaN.
  Expr list(function_ref<void(const Expr &rank, const Expr &cell, const Expr &isChosen)> store) {
    constexpr int64_t kHalf = 16;
    Expr above = b.i32(0), level = b.i32(0), hasNan = b.lanes() < 0;
    forCells({&above, &level, &hasNan}, [&](const Expr &cell, const Expr &bits) {
      hasNan = hasNan | isNan(bits.bitcast(b.getF32Type()));
      Expr key = keyOf(bits), isVisible = unequal(bits, kHidden);
      Expr isAbove = isVisible & ((key ^ INT32_MIN) > (threshold ^ INT32_MIN));
      Expr isLevel = isVisible & equal(key, threshold);
      // One scan counts both kinds.
      Expr both = isAbove.i32() + (isLevel.i32() << kHalf);
      b.when(b.any(both > 0), {&above, &level}, [&] {
        Expr before = b.prefixSum(both), all = b.reduce(Combiner::Add, both);
        Expr tied = level + (before >> kHalf);
        store(above + (before & 0xFFFF) + min(tied, ties), cell,
              isAbove | (isLevel & (tied < ties)));
        above = above + (all & 0xFFFF);
        level = level + (all >> kHalf);
      });
    });
    return select(b.any(hasNan), -1, above + min(level, ties));
  }

private:
  KernelBuilder &b;
  Expr sums, count;
  Value bins;
  Expr warp;
  /// The digits that are fixed, and how many of the keys that start with them are to be chosen.
  Expr threshold, ties;

  /// As unsigned integers, these are ordered as the floats are.
  static Expr keyOf(const Expr &bits) { return bits ^ ((bits >> 31) | INT32_MIN); }

  void forCells(KernelBuilder::Carried carried,
                function_ref<void(const Expr &cell, const Expr &bits)> visit) {
    auto takeCells = [&](const Expr &first) {
      Exprs cells, loaded;
      for (int64_t step = 0; step < kLoadsInFlight; ++step) {
        Expr cell = cells.emplace_back(first + b.lanes() + step * kWarpThreads);
        loaded.push_back(b.load(sums + cell.i64() * 4, cell < count, b.i32(kHidden)));
      }
      for (auto [cell, bits] : llvm::zip(cells, loaded))
        visit(cell, bits);
    };
    b.forRange(0, count, carried, takeCells, kLoadsInFlight * kWarpThreads);
  }

  void fixDigit(const Expr &shift) {
    Expr first = warp * kBins;
    b.write(0, bins, first + b.lanes(kBins));
    b.syncGroup(warp);
    forCells({}, [&](const Expr &, const Expr &bits) {
      Expr key = keyOf(bits);
      Expr counts = unequal(bits, kHidden) & equal((key ^ threshold) & (-kBins << shift), 0);
      b.when(b.any(counts), {}, [&] {
        map({counts.i32(), first + ((key >> shift) & (kBins - 1))}, [&](ArrayRef<Expr> v) {
          tile::AddToWordOp::create(b, v[0], bins, v[1]);
          return Exprs();
        });
      });
    });
    b.syncGroup(warp);

    // From the highest digit down, to the first that has enough keys at or above it.
    Expr passed = b.i32(0), digit = b.i32(0);
    for (int64_t top = kBins - 1; top > 0; top -= kWarpThreads) {
      Expr bin = top - b.lanes(), found = b.read(bins, first + bin);
      Expr reaches = passed + b.prefixSum(found) + found >= ties;
      digit = max(digit, b.reduce(Combiner::Max, select(reaches, bin, 0)));
      passed = passed + b.reduce(Combiner::Add, found);
    }
    Expr bin = b.lanes(kBins);
    ties = ties - b.reduce(Combiner::Add, select(bin > digit, b.read(bins, first + bin), 0));
    threshold = threshold | (digit << shift);
    b.syncGroup(warp);
  }
};

} // namespace

Kernel buildTopKernel(ModuleOp module, const StatisticsWork &work, Formulas &host) {
  KernelBuilder b(module, "top", host);
  b.kernel.setResidents(kRoomyResidents);
  const Pooling &pooling = work.pooling;
  HostOperand indices = host[Role::TopIndices];
  Value bins = b.words("histograms", kWarpsPerBlock * kBins);
  Host rows = pooling.inRound * pooling.queries.cells * indices.given();
  addWarpRole(b, "row of cells", rows, [&](const Expr &unit, const Expr &warp) {
    Expr cells = b.arg32(pooling.queries.cells), number = unit / cells,
         k = b.arg32(indices.size(3));
    Pooling::Band band = pooling.locate(b, work.program, number);
    auto rowOf = [&](Role result) {
      return Pooling::resultRow(b, result, band.sequence, band.run, band.firstCell + unit % cells);
    };
    auto [list, hasList] = rowOf(Role::TopIndices);
    auto [count, hasCount] = rowOf(Role::TopCounts);
    auto store = [&](const Expr &rank, const Expr &cell, const Expr &isStored) {
      b.store(cell, list + bytesAlong(b, indices, 3, rank), isStored & hasList);
    };
    b.when(hasList | hasCount, {}, [&] {
      Selection selection(b, pooling.scratchRow(b, number, unit % cells),
                          b.arg32(pooling.keys.allCells), bins, warp);
      selection.narrow(k);
      Expr chosen = selection.list(store);
      b.syncGroup(warp);
      auto pad = [&](const Expr &first) {
        store(first + b.lanes(), b.i32(-1), first + b.lanes() < k);
      };
      b.forRange(max(chosen, 0), k, {}, pad, kWarpThreads);
      // Attention takes a count past the end of its list for a fault.
      b.store(select(chosen < 0, k + 1, chosen), count, hasCount);
    });
  });
  return b.finish(Kernel::Stage::Round, ceilDiv(rows, kWarpsPerBlock), true);
}

} // namespace attnc
