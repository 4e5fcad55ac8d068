#include "lowering/schedule/statistics/Selection.h"

namespace attnc {

using tile::Combiner;
using tile::kWarpThreads;

constexpr int64_t kBins = 256, kDigitBits = 8, kPasses = 32 / kDigitBits, kNotes = 3;

/// As unsigned integers, these are ordered as the floats are.
static Expr keyOf(const Expr &bits) { return bits ^ ((bits >> 31) | INT32_MIN); }

static void addToWords(const Expr &values, Value words, const Expr &indices) {
  map({values, indices}, [&](ArrayRef<Expr> v) {
    tile::AddToWordOp::create(indices.builder(), v[0], words, v[1]);
    return Exprs();
  });
}

// Each histogram is followed by a bin for the keys that do not count.
Selection::Teams::Teams(KernelBuilder &b, bool isOneTeam)
    : warps(isOneTeam ? kWarpsPerBlock : 1),
      bins(b.words("histograms", kWarpsPerBlock * (kBins + 1))) {
  if (!isOneTeam)
    return;
  totals = b.words("totals", kPasses * kBins);
  notes = b.words("notes", kNotes * warps);
}

Selection::Selection(KernelBuilder &b, const Teams &teams, const Expr &warp, const Expr &sums,
                     const Expr &first, const Expr &end)
    : member(warp % teams.warps), b(b), teams(teams), warp(warp), sums(sums) {
  Expr stretch = ceilDiv(end - first, teams.warps * kWarpThreads) * kWarpThreads;
  this->first = min(first + member * stretch, end);
  this->end = min(this->first + stretch, end);
}

void Selection::sync() const { teams.warps > 1 ? b.sync(1, teams.warps) : b.syncGroup(warp); }

void Selection::forCells(KernelBuilder::Carried carried,
                         function_ref<void(const Expr &, const Expr &)> visit) const {
  // Of each lane, so that a pass seldom waits for memory.
  constexpr int64_t kLoadsInFlight = 8;
  auto takeCells = [&](const Expr &start) {
    Expr cell = start + b.lanes(), address = sums + cell.i64() * 4, left = end - cell;
    Exprs loaded;
    for (int64_t ahead = 0; ahead < kLoadsInFlight * kWarpThreads; ahead += kWarpThreads)
      loaded.push_back(b.load(address + ahead * 4, left > ahead, b.i32(kHidden)));
    for (auto [step, bits] : llvm::enumerate(loaded))
      visit(cell + step * kWarpThreads, bits);
  };
  b.forRange(first, end, carried, takeCells, kLoadsInFlight * kWarpThreads);
}

void Selection::fixDigit(const Expr &pass) {
  Expr own = warp * (kBins + 1), shift = 32 - (pass + 1) * kDigitBits;
  b.write(0, teams.bins, own + min(b.lanes(kBins + kWarpThreads), kBins));
  sync();
  forCells({}, [&](const Expr &, const Expr &bits) {
    Expr key = keyOf(bits), counts = unequal(bits, kHidden) & equal(key & fixed, threshold);
    addToWords(b.i32(1), teams.bins, own + select(counts, (key >> shift) & (kBins - 1), kBins));
  });
  sync();
  Expr bins = b.lanes(kBins), ownCounts = b.read(teams.bins, own + bins);
  if (teams.totals) {
    addToWords(ownCounts, teams.totals, pass * kBins + bins);
    sync();
  }
  auto totalOf = [&](const Expr &bin) {
    return teams.totals ? b.read(teams.totals, pass * kBins + bin) : b.read(teams.bins, own + bin);
  };

  // The digit is the highest with enough keys at or above it. Each lane has a run of bins.
  constexpr int64_t kRun = kBins / kWarpThreads;
  Expr top = kBins - 1 - b.lanes() * kRun, digit = top * 0, ofRun = digit;
  Exprs reached;
  for (int64_t step = 0; step < kRun; ++step)
    reached.push_back(ofRun = ofRun + totalOf(top - step));
  Expr wanted = ties - b.prefixSum(ofRun);
  for (int64_t step = kRun - 1; step >= 0; --step)
    digit = select(reached[step] >= wanted, top - step, digit);
  digit = b.reduce(Combiner::Max, digit);

  auto sumOf = [&](const Expr &isTaken, const Expr &counts) {
    return b.reduce(Combiner::Add, select(isTaken, counts, 0));
  };
  ties = ties - sumOf(bins > digit, totalOf(bins));
  above = above + sumOf(bins > digit, ownCounts);
  level = sumOf(equal(bins, digit), ownCounts);
  allLevel = totalOf(digit);
  threshold = threshold | (digit << shift);
  fixed = -1 << shift;
  if (!teams.totals)
    sync();
}

std::pair<Expr, Expr> Selection::share(int64_t note, const Expr &value) const {
  if (teams.warps == 1) {
    sync();
    return {b.i32(0), value};
  }
  b.write(value, teams.notes, note * teams.warps + member);
  sync();
  Expr values = b.read(teams.notes, note * teams.warps + b.lanes() % teams.warps);
  auto sumBefore = [&](const Expr &end) {
    return b.reduce(Combiner::Add, select(b.lanes() < end, values, 0));
  };
  return {sumBefore(member), sumBefore(teams.warps)};
}

Expr Selection::choose(const Expr &k, Store store) {
  if (teams.totals)
    b.when(member < kPasses, {},
           [&] { b.write(0, teams.totals, member * kBins + b.lanes(kBins)); });
  Expr pass = fixed = threshold = above = level = b.i32(0);
  ties = k;
  allLevel = b.i32(INT32_MAX);
  b.whileLoop(
      {&pass, &fixed, &threshold, &ties, &above, &level, &allLevel},
      [&] { return (pass < kPasses) & (allLevel > ties); },
      [&] {
        fixDigit(pass);
        pass = pass + 1;
      });

  Expr tiesLeft = max(ties - share(0, level).first, 0);
  auto [rank, chosen] = share(1, above + min(level, tiesLeft));
  Expr hasNan = b.lanes() < 0, earlierLanes = (1 << b.lanes()) - 1;
  auto count = [](const Expr &bits) { return emit<math::CtPopOp>(bits); };
  auto list = [&](bool breaksTies) {
    forCells({&rank, &tiesLeft, &hasNan}, [&](const Expr &cell, const Expr &bits) {
      hasNan = hasNan | isNan(bits.bitcast(b.getF32Type()));
      Expr key = keyOf(bits), isVisible = unequal(bits, kHidden);
      Expr isChosen = isVisible & ((key ^ INT32_MIN) >= (threshold ^ INT32_MIN));
      if (breaksTies) {
        Expr isLevel = isVisible & equal(key, threshold), tied = b.ballot(isLevel);
        isChosen = isChosen & (~isLevel | (count(tied & earlierLanes) < tiesLeft));
        tiesLeft = tiesLeft - count(tied);
      }
      Expr taken = b.ballot(isChosen);
      store(rank + count(taken & earlierLanes), cell, isChosen);
      rank = rank + count(taken);
    });
  };
  b.when(allLevel > ties, {&rank, &tiesLeft, &hasNan}, [&] { list(true); }, [&] { list(false); });
  return select(share(2, b.any(hasNan).i32()).second > 0, -1, chosen);
}

} // namespace attnc
