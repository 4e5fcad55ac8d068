#include "lowering/routes/MaskSurvey.h"

#include "lowering/schedule/program/Matrices.h"
#include "lowering/schedule/program/RowLoads.h"
#include "lowering/schedule/program/RowProducts.h"

namespace attnc {
namespace {

using tile::Combiner;
using tile::kWarpRows;
using tile::kWarpThreads;

/// Each is an f32 that is not negative, so its bits have its order.
enum Finding : uint8_t { kAllowedScore, kQuerySquares, kKeySquares, kFindings };

/// Scores are taken to be below this without measuring.
constexpr double kVast = 0x1p100;

Expr bitsOf(const Expr &x) { return x.bitcast(x.builder().getI32Type()); }
Expr floatOf(const Expr &bits) { return bits.bitcast(bits.builder().getF32Type()); }

Expr nanAsInfinity(const Expr &x) { return select(isNan(x), HUGE_VAL, x); }

/// Turns a float's bits into an integer with the same order, and back.
Expr flipNegative(const Expr &bits) { return bits ^ ((bits >> 31) & INT32_MAX); }

/// After the survey they are as good as inputs.
Expr load(const Expr &findings, Finding which, bool isFinal = false) {
  ImplicitLocOpBuilder &b = findings.builder();
  return {b, tile::LoadOp::create(b, findings + 4 * which, unequal(findings, 0),
                                  Expr(0).materialized(b, b.getF32Type()), isFinal)};
}

/// The largest score under which an entry of `next` has the weight 0 beside one of `peak`.
Expr allowedByGap(const Expr &peak, const Expr &next) {
  constexpr double kUnderflow = 128;
  return select(equal(next, -HUGE_VAL), HUGE_VAL, (peak - next - kUnderflow) * 0.49);
}

/// The largest score that rounds away beside `peak`. So must the logarithm of a row's length.
Expr allowedByPeak(const Expr &peak) {
  return select(equal(peak, 0), HUGE_VAL, select(peak < -0x1p29, peak * -0x1p-26, 0));
}

constexpr int64_t kKeysAtOnce = 32 * kWarpThreads;

/// What the score adds in one query's row, and -inf for hidden keys.
struct RowEntries {
  KernelBuilder &b;
  const Program &program;
  const Site &site;
  Expr query;

  /// Of kKeysAtOnce keys, in a few tiles. Where it can, a lane loads 8 bytes of them at once.
  Exprs from(const Expr &first) const {
    SmallVector<attn::FetchOp> fetches = program.scoreLoads(attn::Access::Rows);
    if (fetches.empty())
      return oneByOne(first, 1);
    attn::FetchOp fetch = fetches.front();
    Type stored = declarationOf(fetch).getType();
    int64_t bits = stored.getIntOrFloatBitWidth(), perWord = 64 / bits;
    Expr firstKey = site.sequence.kv.offset + first;
    auto [address, isWhole] = locateRun(
        b, program, fetch, site, site.head, query,
        {firstKey, clampPosition(firstKey + (kKeysAtOnce - 1)), kKeysAtOnce, /*alignment=*/8});
    auto byWords = [&] {
      Expr lane = b.lanes(kKeysAtOnce / perWord);
      Expr words = b.loadInput(address + (lane * 8).i64(), true, b.i64(0));
      return map({firstKey + lane * perWord, words}, [&](ArrayRef<Expr> v) {
        Exprs entries;
        for (int64_t i = 0; i < perWord; ++i) {
          Expr element = (v[1] >> i * bits).to(b.getIntegerType(bits)).bitcast(stored);
          entries.push_back(entryOf(v[0] + i, fetch, element.to(fetch.getType())));
        }
        return entries;
      });
    };
    return b.choose(isWhole & (first + kKeysAtOnce <= site.sequence.kv.length), byWords,
                    [&] { return oneByOne(first, perWord); });
  }

private:
  /// Spare lanes repeat the last key.
  Exprs oneByOne(const Expr &first, int64_t tiles) const {
    const Extent &keys = site.sequence.kv;
    int64_t count = kKeysAtOnce / tiles;
    return map({first + b.lanes(count)}, [&](ArrayRef<Expr> v) {
      Exprs entries;
      for (int64_t i = 0; i < tiles; ++i)
        entries.push_back(entryOf(keys.offset + min(v[0] + i * count, keys.length - 1)));
      return entries;
    });
  }

  Expr entryOf(const Expr &key, Value fetch = {}, const Expr &fetched = {}) const {
    Exprs arguments = site.pair(site.head, query, key);
    Expr isVisible = program.mask ? Inliner(b, program, program.mask, site, arguments).result()
                                  : b.boolean(true);
    // Adding this also turns -0 into 0.
    arguments.push_back(b.f32(0));
    Inliner score(b, program, program.score, site, arguments);
    if (fetch)
      score.assume(fetch, fetched);
    return select(isVisible, score.result(), -HUGE_VAL);
  }
};

} // namespace

MaskSurvey::MaskSurvey(const Program &program, Direction direction, Formulas &host,
                       Regions &workspace)
    : program(program), direction(direction) {
  auto variesWith = [&](attn::Argument argument) {
    return program.maskReads(argument) || !program.score->getArgument(argument).use_empty();
  };
  sequences = variesWith(attn::kBatch) ? host[Quantity::Batch] : 1;
  queries = variesWith(attn::kQuery) ? host[Quantity::QLen] : 1;
  findings = workspace.reserve(int64_t{4} * kFindings);
  peaks = workspace.reserve(sequences * queries * 4);
}

Expr MaskSurvey::findsMask(const Expr &findings, const Expr &scaleBits) {
  auto norm = [&](Finding squares) {
    return approximate<math::SqrtOp>(load(findings, squares, true));
  };
  Expr allowed = load(findings, kAllowedScore, true);
  return (allowed >= kVast) |
         (norm(kQuerySquares) * norm(kKeySquares) * abs(floatOf(scaleBits)) * 1.01 < allowed);
}

/// A backward pass may be given the LSE of more keys, beside which a low row has no weight at all.
Expr MaskSurvey::isLseAtPeak(KernelBuilder &b, const Expr &unit, const Expr &peak) const {
  Formulas &host = b.host;
  // The row stands for all of those that are alike.
  Expr alike = b.arg32(host[Quantity::QLen] / queries), heads = b.arg32(host[Quantity::Heads]);
  Expr first = unit / b.arg32(queries), differs = b.boolean(false);
  b.forRange(first, first + b.arg32(host[Quantity::Batch] / sequences), {&differs},
             [&](const Expr &index) {
               Sequence sequence = Sequence::load(b, index, {});
               auto compare = [&](const Expr &done) {
                 Expr place = done + b.lanes(8 * kWarpThreads);
                 Expr address = rowAddress(b, Role::Lse, sequence, place / alike,
                                           unit % b.arg32(queries) + place % alike);
                 differs = differs |
                           b.any(unequal(b.loadInput(address, place < alike * heads, peak), peak));
               };
               b.forRange(0, alike * heads, {&differs}, compare, 8 * kWarpThreads);
             });
  return ~differs;
}

void MaskSurvey::surveyRow(KernelBuilder &b, const Expr &unit) const {
  Site site{Sequence::load(b, unit / b.arg32(queries), {}), b.i32(0)};
  const Extent &keys = site.sequence.kv;
  Expr query = site.sequence.q.offset + unit % b.arg32(queries), found = b.arg64(findings);

  // The two largest distinct entries, as ordered integers.
  Expr lowest = flipNegative(bitsOf(b.f32(-HUGE_VAL))), top = lowest, next = lowest;
  auto valueOf = [](const Expr &ordered) { return floatOf(flipNegative(ordered)); };
  Expr first = b.i32(0), allowed = load(found, kAllowedScore);
  // A dense bias ends the search at once.
  auto goesOn = [&] {
    return (first < keys.length) & (min(allowed, allowedByGap(valueOf(top), valueOf(next))) > 0);
  };
  b.whileLoop({&first, &top, &next}, goesOn, [&] {
    Exprs entries = RowEntries{b, program, site, query}.from(first);
    auto largest = [&](function_ref<Expr(const Expr &)> of) {
      Expr all = of(entries[0]);
      for (const Expr &entry : llvm::drop_begin(entries))
        all = emit<arith::MaximumFOp>(all, of(entry));
      return b.reduce(Combiner::Max, flipNegative(bitsOf(nanAsInfinity(all))));
    };
    Expr previous = std::exchange(top, max(top, largest(std::identity())));
    auto belowTop = [&](const Expr &x) { return select(x < valueOf(top), x, -HUGE_VAL); };
    next = max(max(next, select(previous < top, previous, lowest)), largest(belowTop));
    first = first + kKeysAtOnce;
  });

  // No entry of a row that is all -inf equals 0.
  Expr peak = select(equal(top, lowest), 0, valueOf(top));
  b.store(peak, b.arg64(peaks) + unit.i64() * 4, true);
  Expr own = max(min(allowedByGap(valueOf(top), valueOf(next)), allowedByPeak(peak)), 0);
  if (direction == Direction::Backward)
    b.when(unequal(peak, 0) & (own > 0), {&own},
           [&] { own = select(isLseAtPeak(b, unit, peak), own, 0); });
  b.when(own < allowed, {}, [&] {
    b.atomic(Combiner::Min, bitsOf(own), found + 4 * kAllowedScore,
             own < load(found, kAllowedScore));
  });
}

/// The largest sum of squares in a row.
void MaskSurvey::measure(KernelBuilder &b, Role matrix, const Expr &warp, const Expr &warps) const {
  HostOperand tensor = b.host[matrix];
  Host bands = ceilDiv(tensor.size(2), kWarpRows);
  Expr unit = warp, largest = b.i32(0);
  auto addBand = [&] {
    Expr column = unit / b.arg32(bands), heads = b.arg32(tensor.size(1));
    Expr row = unit % b.arg32(bands) * kWarpRows + b.rows(kWarpRows);
    Expr rows = rowAddress(b, matrix, Sequence::load(b, column / heads, {}), column % heads, row);
    Expr sums =
        dotRows(b, program, program.headDim(), rows, row < b.arg32(tensor.size(2)), {0}).front();
    largest = max(largest, b.reduce(Combiner::Max, bitsOf(nanAsInfinity(sums))));
    unit = unit + warps;
  };
  b.whileLoop(
      {&unit, &largest}, [&] { return unit < b.arg32(tensor.size(0) * tensor.size(1) * bands); },
      addBand);
  Finding which = matrix == Role::Q ? kQuerySquares : kKeySquares;
  b.atomic(Combiner::Max, largest, b.arg64(findings) + 4 * which,
           floatOf(largest) > load(b.arg64(findings), which));
}

std::vector<Kernel> MaskSurvey::addKernels(ModuleOp module, const Host &isTaken,
                                           Formulas &host) const {
  std::string prefix = direction == Direction::Forward ? "survey" : "backward_survey";
  KernelBuilder start(module, prefix + "_start", host);
  start.role("findings", 1, 1, std::nullopt, [&](const Expr &) {
    tile::StartNextKernelOp::create(start);
    start.store(start.i32(0), start.arg64(host[Quantity::WorkspaceAddress]), true);
    // The least sum of squares covers what may underflow.
    for (Finding which : {kAllowedScore, kQuerySquares, kKeySquares})
      start.store(start.f32(which == kAllowedScore ? kVast : 0x1p-100),
                  start.arg64(findings) + 4 * which, true);
  });

  KernelBuilder rows(module, prefix + "_rows", host);
  rows.kernel.setResidents(kRoomyResidents);
  addWarpRole(rows, "row of the tensor", sequences * queries,
              [&](const Expr &unit, const Expr &) { surveyRow(rows, unit); });

  KernelBuilder norms(module, prefix + "_norms", host);
  norms.kernel.setResidents(3);
  Host warps = host[Quantity::Multiprocessors] * (3 * kWarpsPerBlock);
  addWarpRole(norms, "rows of Q and K", warps, [&](const Expr &warp, const Expr &) {
    Expr allowed = load(norms.arg64(findings), kAllowedScore);
    norms.when((allowed > 0) & (allowed < kVast), {}, [&] {
      for (Role matrix : {Role::Q, Role::K})
        measure(norms, matrix, warp, norms.arg32(warps));
    });
  });

  // It overlaps nothing, so the kernels after it can read the findings without waiting.
  KernelBuilder end(module, prefix + "_end", host);
  end.role("nothing", 1, 1, std::nullopt,
           [&](const Expr &) { tile::StartNextKernelOp::create(end); });

  constexpr auto kStage = Kernel::Stage::List;
  return {start.finish(kStage, isTaken, false),
          rows.finish(kStage, ceilDiv(sequences * queries, kWarpsPerBlock) * isTaken, true),
          norms.finish(kStage, warps / kWarpsPerBlock * isTaken, true),
          end.finish(kStage, isTaken, false)};
}

} // namespace attnc
