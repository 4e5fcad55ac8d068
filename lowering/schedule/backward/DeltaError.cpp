#include "lowering/schedule/backward/DeltaError.h"

#include "lowering/schedule/backward/RowStats.h"
#include "lowering/schedule/program/Dropout.h"
#include "lowering/schedule/program/Logits.h"
#include "lowering/schedule/work/Work.h"

#include <numbers>

namespace attnc {
namespace {

using tile::kMmaRows;
using tile::kWarpThreads;

/// Words of each matrix. Four of them make a sector, and each sector comes from another row.
constexpr int64_t kWords = 128, kWordBytes = 8, kWordsPerRow = 4, kRows = kWords / kWordsPerRow;
/// Neighbouring keys of real text are alike, and distant ones may be of different documents.
constexpr int64_t kKeyGap = 16;
constexpr int64_t kMoments = 10;

/// Means over the sample's elements. A spread is a variance between rows.
struct Moments {
  Expr q, k, kSpread, v, vSpread, out, outSpread;
  /// The square of O's distance from the mean of V.
  Expr outDistance;
  Expr lse;
  /// The share of rows that see a key. The others have an output of 0, and no error.
  Expr seen;

  std::array<Expr *, kMoments> all() {
    return {&q, &k, &kSpread, &v, &vSpread, &out, &outSpread, &outDistance, &lse, &seen};
  }
};

Expr finiteOrZero(const Expr &x) { return select(abs(x) < HUGE_VAL, x, 0); }

/// For each of some words.
Moments momentsOf(KernelBuilder &b, const Program &program, const Sequence &sequence,
                  const Expr &head, const Expr &firstRow, const Expr &word) {
  Expr pick = word / kWordsPerRow;
  // A short last tile borrows rows from the one before.
  Expr rows = min(sequence.q.length, kMmaRows), first = min(firstRow, sequence.q.length - rows);
  Expr row = first + pick * (rows / 2) / kRows, otherRow = row + rows / 2;
  if (b.host.order)
    for (Expr *own : {&row, &otherRow})
      *own = select(tokenAt(b, sequence.q, *own).isReal, *own, firstRow);
  Expr keys = sequence.kv.tokens(), gap = min(keys / 2, kKeyGap);
  Expr key = (((pick * 2 + 1).i64() * (keys - gap).i64()) / (2 * kRows)).i32();
  Expr kvHead = head / b.arg32(groupSize(b.host));

  int64_t perWord = kWordBytes / program.elementBytes(), bits = 8 * program.elementBytes();
  auto load = [&](Role matrix, const Expr &ofHead, const Expr &ofRow) {
    Expr column = word % (columnsOf(program, matrix) / perWord) * kWordBytes;
    Expr address = b.host.order && axisOf(matrix) == attn::Axis::Kv
                       ? tokenAddress(b, matrix, sequence, ofHead, {ofRow, b.boolean(true)})
                       : rowAddress(b, matrix, sequence, ofHead, ofRow);
    Expr loaded = b.loadInput(address + column.i64(), keys > 0, b.i64(0));
    Exprs elements;
    for (int64_t index = 0; index < perWord; ++index)
      elements.push_back(
          (loaded >> (bits * index)).to(b.getIntegerType(bits)).bitcast(program.dtype()).f32());
    return elements;
  };
  Exprs q = load(Role::Q, head, row);
  std::array out{load(Role::Out, head, row), load(Role::Out, head, otherRow)},
      k{load(Role::K, kvHead, key), load(Role::K, kvHead, key + gap)},
      v{load(Role::V, kvHead, key), load(Role::V, kvHead, key + gap)};
  Expr lse = Deltas::loadLse(b, {sequence, head, b.i32(0), row});

  auto mean = [&](function_ref<Expr(int64_t)> term) {
    Expr sum = term(0);
    for (int64_t index = 1; index < perWord; ++index)
      sum = sum + term(index);
    return sum * (1.0 / static_cast<double>(perWord));
  };
  auto square = [&](const std::array<Exprs, 2> &x) {
    return mean([&](int64_t i) { return fma(x[0][i], x[0][i], x[1][i] * x[1][i]); }) * 0.5;
  };
  auto spread = [&](const std::array<Exprs, 2> &x) {
    return mean([&](int64_t i) { return (x[0][i] - x[1][i]) * (x[0][i] - x[1][i]); }) * 0.5;
  };
  Expr distance = b.f32(0), seen = b.f32(0);
  for (const Exprs &ofRow : out) {
    Expr weight = select(mean([&](int64_t i) { return abs(ofRow[i]); }) > 0, b.f32(0.5), 0);
    // Two different rows of V, so that their own noise cancels.
    distance = distance + weight * mean([&](int64_t i) {
                            return (ofRow[i] - v[0][i]) * (ofRow[i] - v[1][i]);
                          });
    seen = seen + weight;
  }
  return {mean([&](int64_t i) { return q[i] * q[i]; }),
          square(k),
          spread(k),
          square(v),
          spread(v),
          square(out),
          spread(out),
          distance,
          lse,
          seen};
}

/// For the first warp, from each thread's moments.
Moments meansOf(KernelBuilder &b, Value words, const Expr &first) {
  Moments means;
  for (auto [index, mean] : llvm::enumerate(means.all())) {
    Expr sum = b.f32(0);
    for (int64_t done = 0; done < kWords; done += kWarpThreads)
      sum = sum +
            b.read(words, first + b.warpLanes() + (index * kWords + done)).bitcast(b.getF32Type());
    *mean = b.reduce(tile::Combiner::Add, select(b.lanes(kWords) < kWarpThreads, sum, 0)) *
            (1.0 / kWords);
  }
  for (Expr *ofOutput : {&means.out, &means.outSpread, &means.outDistance})
    *ofOutput = *ofOutput * approximateReciprocal(max(means.seen, 0.5 / kWords));
  return means;
}

Expr ratio(const Expr &x, const Expr &y) { return x * approximateReciprocal(y); }

/// The constants fit measured errors on GPT-2, SmolLM2 and BERT, trained and untrained, and on the
/// families of test_row_sums.py.
Expr isRough(KernelBuilder &b, const Program &program, const Sequence &sequence, const Moments &m,
             bool learnsPairs) {
  // The shares of |K|^2 and |V|^2 that are not an offset.
  Expr kShare = min(ratio(m.kSpread, m.k), 1), vShare = min(ratio(m.vSpread, m.v), 1);
  // The keys' weighted mean leans towards the query by this share of their spread.
  Expr tilt = m.q * m.kSpread * scaleOf(b) * scaleOf(b);
  Expr logitSpread = tilt * static_cast<double>(program.headDim());
  // The weight that ordinary keys would have. The rest lies on a few, such as a sink.
  Expr keys = sequence.kv.tokens().f32();
  Expr ordinary =
      min(keys * approximate<math::Exp2Op>((logitSpread * 0.5 - m.lse) * std::numbers::log2e), 1);

  // Two estimates of the sum of P^2: over all keys, and over those whose rounding averages out.
  Expr peak = ratio(m.outDistance, m.vSpread);
  Expr noise = max(ratio(m.outSpread, m.vSpread), ratio(ordinary * ordinary, keys));

  // Squared errors of dQ. Unfused attention rounds dP, dS and S.
  Expr lean = min(max(peak, (1 - ordinary) * (1 - ordinary)) + tilt, 1);
  Expr ours = ratio(m.out, m.v) * (1 - kShare + kShare * lean);
  Expr unfused = noise * (kShare + vShare + kShare * vShare * (1 + logitSpread * 0.25));
  // Widely spread logits make rows peak too, but then rounding S costs unfused attention more.
  Expr isOneHot = (peak > 0.6) & (logitSpread < 36);
  // A few rows give too noisy a peak, but an output that is nearly as large as V still shows.
  Expr mayBeOneHot = (m.seen * min(sequence.q.length, kMmaRows).f32() < 16) & (m.out > m.v * 0.2);
  Expr spoilsDq = (ours > unfused * 4) | isOneHot | mayBeOneHot;
  // Two or three keys peak too little for that. With mild logits and no bias, LSE counts them.
  if (!program.score)
    spoilsDq = spoilsDq | ((m.seen > 0) & (logitSpread < 4) &
                           (abs(m.lse - logitSpread * 0.5) < std::log(3.5)));
  if (!learnsPairs)
    return spoilsDq;
  // The gradient of a pair bias is dS itself. Its error is in proportion to |O|, and unfused
  // attention's to |V|, but a row's sum of those averages out. Few rows make too poor a sample.
  return spoilsDq | (m.out > m.v * min(noise * 6, 0.2)) |
         (min(sequence.q.length, sequence.kv.tokens()) < kMmaRows);
}

/// The output of a row that sees one key is exact, unless dropout scales it. No sample would find
/// such a row, so this looks at the squares of all. Beside rows with a few keys, as at the start of
/// a causal mask, unfused attention has errors as large.
Expr hasLoneRow(KernelBuilder &b, const Program &program, const Moments &m, Value words,
                const Expr &first) {
  Expr factor = Dropout::factor(b, program), ofOneKey = m.v * factor * factor;
  Expr row = b.warpLanes(), withOne = row * 0, withFew = withOne;
  for (int64_t done = 0; done < kMmaRows; done += kWarpThreads) {
    Expr squares = b.read(words, first + row + done).bitcast(b.getF32Type());
    Expr peak = ratio(squares, ofOneKey * static_cast<double>(program.vHeadDim()));
    withOne = withOne + (peak > 0.5).i32();
    withFew = withFew + ((peak > 0.125) & (peak <= 0.5)).i32();
  }
  auto total = [&](const Expr &counts) {
    return b.reduce(tile::Combiner::Add, select(b.lanes(kWords) < kWarpThreads, counts, 0));
  };
  return (total(withOne) > 0) & (total(withFew) < 2) & (m.out < ofOneKey * 0.25);
}

/// Of one warpgroup. The rows' squares come last.
int64_t wordsOf(const Program &program) {
  return kMoments * kWords + (program.hasDropout() ? kMmaRows : 0);
}

} // namespace

Value SampleMemory::allocate(KernelBuilder &b, const Program &program, int64_t warpgroups) {
  return b.words("sample", warpgroups * wordsOf(program));
}

Expr wouldDeltaErrorShow(KernelBuilder &b, const Program &program, const SampleMemory &memory,
                         const Sequence &sequence, const Expr &head, const Expr &firstRow,
                         bool learnsPairs) {
  // Each thread takes one word, so that the sample waits for memory only once.
  Expr word = b.lanes(kWords), first = memory.warpgroup * wordsOf(program);
  Moments moments = momentsOf(b, program, sequence, head, firstRow, word);
  // Hidden keys may hold anything.
  for (auto [index, moment] : llvm::enumerate(moments.all()))
    b.write(finiteOrZero(*moment).bitcast(b.getI32Type()), memory.words,
            first + word + index * kWords);
  Expr ofRows = first + kMoments * kWords;
  if (program.hasDropout())
    b.write(memory.squares.bitcast(b.getI32Type()), memory.words, ofRows + b.rows(kMmaRows));
  b.syncGroup(memory.warpgroup);
  Expr answer = b.boolean(false);
  b.when(b.any(word < kWarpThreads), {&answer}, [&] {
    Moments means = meansOf(b, memory.words, first);
    answer = isRough(b, program, sequence, means, learnsPairs);
    if (program.hasDropout())
      answer = answer | hasLoneRow(b, program, means, memory.words, ofRows);
  });
  return answer;
}

} // namespace attnc
