// The kernels that copy Q, K and V. A block has 128 rows of one head, and as a rule the four
// threads of a row take its words in turn.
#include "lowering/schedule/operands/Quantisers.h"
#include "lowering/schedule/program/Pairs.h"
#include "lowering/schedule/work/Work.h"
#include "runtime/Dtype.h"

namespace attnc {
namespace {

using namespace quantising;
using tile::Combiner;

constexpr int64_t kRows = kWarpsPerBlock * tile::kWarpRows;
static_assert(kRows % keysOfBlock(true) == 0 && kRows % keysOfBlock(false) == 0);

class RowBlock {
public:
  RowBlock(KernelBuilder &b, const Quantisers &kernels, Role matrix, const Tiling::Tile &tile,
           const Expr &head)
      : b(b), kernels(kernels), quantised(kernels.quantised), program(kernels.program),
        matrix(matrix), sequence(tile.sequence), head(head),
        kvHead(matrix == Role::K ? head : head / b.arg32(groupSize(b.host))),
        firstRow(tile.firstRow), row(firstRow + b.rows(kRows)), isReal(b.rows(kRows) < tile.rows),
        quarter(Pairs::threadColumns(b) / 2), span(spanOf(depthOf(program))) {}

  void widen() const {
    forWords(Role::Q, {}, [&](const Expr &word, const Exprs &floats) {
      Exprs halves = map(floats, [&](ArrayRef<Expr> v) {
        auto rounded = [&](const Expr &x) { return x.to(program.dtype()).bitcast(b.getI16Type()); };
        return Exprs{Quantisers::joined(llvm::map_to_vector(v, rounded), b.getI64Type())};
      });
      b.store(halves[0], placeIn(quantised.queries) + (word * (2 * kWord)).i64(),
              isReal & (word < kernels.wordsOf(Role::Q)));
    });
  }

  void quantiseQueries() {
    if (!program.multipliesIntegers())
      return keepQueries();
    auto [range, meanTerm] = measure();
    store(quantised.queries, range);
    // Rotating has multiplied each product by the size of the Hadamard matrix.
    Expr scale =
        range / kLargestInt8 * (static_cast<double>(kQuarters) / static_cast<double>(span));
    // INT8 has no NaN, so the scale carries it.
    b.store(fma(meanTerm, 0, scale), placeIn(quantised.queryTerms), isReal);
    b.store(meanTerm, placeIn(quantised.queryTerms) + 4, isReal);
  }

  void quantiseKeys() {
    Expr shares = quantised.isSeen(b, sequence, kvHead, row, isReal);
    if (program.isFp8()) {
      Expr size = valueSize();
      b.store(size, quantised.valueSizes.at(b, sequence, head, row), isReal);
      transposeValues(share(select(shares, size, -size)));
      shares = shares & equal(size, 1);
    }
    if (!program.multipliesIntegers())
      return keepKeys(shares);
    auto [range, meanTerm] = measure();
    range = fma(meanTerm, 0, range);
    shares = shares & (range < HUGE_VAL);

    Expr ofBlock = rangesOfBlock(range, shares);
    Expr ofQuarter = select(equal(quarter, quarterOf(b.rows(kRows))),
                            b.reduceRows(Combiner::Max, ofBlock, kQuarters), 0);
    range = select(shares, b.reduceRows(Combiner::Max, ofQuarter), range);
    storeKeyScale(range / kLargestInt8, ofBlock);
    store(quantised.keys, range);
  }

private:
  KernelBuilder &b;
  const Quantisers &kernels;
  const Quantised &quantised;
  const Program &program;
  Role matrix;
  const Sequence &sequence;
  Expr head, kvHead, firstRow, row, isReal, quarter;
  int64_t span;
  /// A thread's part of the span that was rotated last.
  Exprs part;

  Expr placeIn(const Quantised::Copy &copy) const {
    return copy.rowAt(b, sequence, axisOf(matrix), head, row);
  }

  /// Puts an f32 for each row into shared memory.
  Value share(const Expr &ofRows) const {
    Value words;
    {
      OpBuilder::InsertionGuard guard(b);
      b.setInsertionPointToStart(b.kernel.getBody());
      words = b.words("rows", kRows);
    }
    b.write(ofRows.bitcast(b.getI32Type()), words, b.rows(kRows));
    b.syncGroup();
    return words;
  }

  /// For each row, those of all keys in its block: -1 for one that shares no scale.
  Expr rangesOfBlock(const Expr &range, const Expr &shares) const {
    Value ranges = share(select(isReal, select(shares, range, -1), 0));
    int64_t block = keysOfBlock(program.isFp8());
    Expr first = block == kRows ? 0 : b.rows(kRows) / block * block;
    return b.read(ranges, first + b.columns(block)).bitcast(b.getF32Type());
  }

  void storeKeyScale(const Expr &scale, const Expr &ofBlock) const {
    b.store(select(b.reduceRows(Combiner::Min, ofBlock) < 0, -scale, scale),
            quantised.keyScales.at(b, sequence, head, row), isReal);
  }

  /// The caller's scales of both Q and K go into Q.
  Expr givenScales() const {
    bool ofQueries = matrix == Role::Q;
    return b.f32(givenScale(b, program, Role::Q, sequence.index, head, ofQueries)) *
           givenScale(b, program, Role::K, sequence.index, kvHead, ofQueries);
  }

  /// Copies a row in E4M3, and flips these of its bits.
  void copyBytes(const Quantised::Copy &copy, const Expr &flipped) const {
    constexpr int64_t kBytes = 8;
    Expr source = kernels.addressOf(b, matrix, sequence, head, row, isReal);
    Exprs columns, words;
    for (int64_t first = 0; first < depthOf(program); first += kBytes * kQuarters) {
      const Expr &column = columns.emplace_back(quarter * kBytes + first);
      words.push_back(
          b.loadInput(source + column.i64(), isReal & (column < program.headDim()), b.i64(0)));
    }
    for (auto [column, word] : llvm::zip(columns, words))
      b.store(word ^ flipped, placeIn(copy) + column.i64(), isReal);
  }

  /// The softmax needs a positive scale, so the elements take its sign.
  void keepQueries() const {
    constexpr auto kSigns = static_cast<int64_t>(0x8080808080808080);
    Expr given = givenScales();
    copyBytes(quantised.queries, select(given < 0, b.i64(kSigns), 0));
    b.store(select(abs(given) < kLeastRange, kLeastRange, abs(given)),
            placeIn(quantised.queryTerms), isReal);
    b.store(b.f32(0), placeIn(quantised.queryTerms) + 4, isReal);
  }

  void keepKeys(const Expr &shares) const {
    copyBytes(quantised.keys, b.i64(0));
    storeKeyScale(b.f32(1), rangesOfBlock(b.f32(1), shares));
  }

  /// Visits the first word of each run of so many.
  void forRuns(int64_t words, int64_t run, KernelBuilder::Carried carried,
               function_ref<void(Expr first)> visit) const {
    if (words <= run)
      visit(0);
    else
      b.forRange(0, words, carried, visit, run);
  }

  using OnWord = function_ref<void(const Expr &word, const Exprs &floats)>;
  void forWordsOfRun(Role of, const Expr &first, int64_t run, OnWord visit) const {
    Expr address = kernels.addressOf(b, of, sequence, head, row, isReal);
    for (int64_t step = 0; step < run; step += kQuarters) {
      Expr word = quarter + first + step;
      visit(word, kernels.loadWord(b, of, address, word, isReal));
    }
  }

  void forWords(Role of, KernelBuilder::Carried carried, OnWord visit) const {
    int64_t run = std::min<int64_t>(kernels.wordsOf(of), 32);
    forRuns(kernels.wordsOf(of), run, carried,
            [&](const Expr &first) { forWordsOfRun(of, first, run, visit); });
  }

  /// Sets `part`, and gives each thread's share of the span's product with the keys' mean.
  Expr rotate(const Expr &first) {
    bool ofKeys = matrix == Role::K;
    Expr given = givenScales(), terms = b.f32(0);
    part.clear();
    forWordsOfRun(matrix, first, span / kWord, [&](const Expr &word, const Exprs &floats) {
      for (auto [stored, mean] :
           llvm::zip(floats, Quantisers::loadColumns(b, quantised.means, sequence, kvHead, word))) {
        Expr x = ofKeys ? stored - mean : stored * given;
        // Of a key, it only matters whether that is finite.
        terms = fma(x, ofKeys ? 0 : mean, terms);
        part.push_back(isNegated(std::ssize(part)) ? -x : x);
      }
    });
    part = map(part, [](ArrayRef<Expr> v) {
      Exprs rotated(v);
      hadamard(rotated);
      return rotated;
    });
    return terms;
  }

  /// Each rotated row's largest magnitude, and its product with the keys' mean.
  std::pair<Expr, Expr> measure() {
    Expr range = b.splat(b.f32(kLeastRange), kRows, kQuarters);
    Expr terms = b.splat(b.f32(0), kRows, kQuarters);
    forRuns(depthOf(program) / kWord, span / kWord, {&range, &terms}, [&](const Expr &first) {
      terms = terms + rotate(first);
      for (const Expr &x : part)
        range = max(range, abs(x));
    });
    return {b.reduceRows(Combiner::Max, range), b.reduceRows(Combiner::Add, terms)};
  }

  void store(const Quantised::Copy &copy, const Expr &range) {
    Expr inverse = kLargestInt8 / range, target = placeIn(copy);
    forRuns(depthOf(program) / kWord, span / kWord, {}, [&](const Expr &first) {
      if (span < depthOf(program))
        rotate(first);
      // Q and K may have their columns in any one order. In this, a row's threads fill a sector.
      constexpr int64_t kBytes = 8;
      for (int64_t i = 0; i < std::ssize(part); i += kBytes) {
        // The sum's last bits are the rounded integer.
        auto bytes = llvm::map_to_vector(ArrayRef(part).slice(i, kBytes), [&](const Expr &x) {
          return fma(x, inverse, 0x1.8p23).bitcast(b.getI32Type()).to(b.getI8Type());
        });
        Expr column = (quarter * (kBytes / kWord) + first) * kWord + i * kQuarters;
        b.store(Quantisers::joined(bytes, b.getI64Type()), target + column.i64(), isReal);
      }
    });
  }

  Expr valueSize() const {
    Expr largest = b.splat(b.f32(0), kRows, kQuarters);
    forWords(Role::V, {&largest}, [&](const Expr &word, const Exprs &floats) {
      for (auto [x, unit] :
           llvm::zip(floats, Quantisers::loadColumns(b, quantised.units, sequence, kvHead, word)))
        largest = max(largest, abs(Quantisers::finiteOrZero(x)) * Quantisers::inverseOf(unit));
    });
    largest = b.reduceRows(Combiner::Max, largest);
    return select((largest >= kSmallValue) & (largest <= kLargestE4m3), 1,
                  clamp(Quantisers::unitOf(largest), kLeastSize, kLargestSize));
  }

  /// A thread turns a word of 8 keys into 8 bytes of each of its four channels, so that a warp
  /// reads and writes whole sectors. The `sizes` of keys that are not seen are negative.
  void transposeValues(Value sizes) const {
    constexpr int64_t kKeys = 8, kWordsOfWarp = 8, kThreadsOfWord = kRows / kKeys;
    int64_t tileKeys = quantised.plan.inner.block;
    Expr thread = b.lanes(b.threads()), inBlock = thread / kWordsOfWarp % kThreadsOfWord * kKeys;
    Expr ownWord = thread % kWordsOfWarp + thread / (kWordsOfWarp * kThreadsOfWord) * kWordsOfWarp;
    // The last block also fills the rest of its tile.
    const Expr &length = sequence.kv.length;
    Expr end =
        select(firstRow + kRows < length, firstRow + kRows, ceilDiv(length, tileKeys) * tileKeys);
    auto copyBlock = [&](const Expr &start) {
      Exprs keys, addresses;
      for (int64_t i = 0; i < kKeys; ++i) {
        const Expr &key = keys.emplace_back(tile::permutedColumn(inBlock + i));
        addresses.push_back(
            kernels.addressOf(b, Role::V, sequence, head, start + key, start + key < length));
      }
      Expr first = start + inBlock, number = quantised.tileOf(b, sequence, head, first);
      forRuns(kernels.wordsOf(Role::V), b.threads() / kThreadsOfWord, {}, [&](const Expr &step) {
        Expr word = ownWord + step;
        Exprs units = Quantisers::loadColumns(b, quantised.units, sequence, head, word);
        std::array<Exprs, kWord> channels;
        for (auto [key, address] : llvm::zip(keys, addresses)) {
          Expr size = b.read(sizes, key).bitcast(b.getF32Type());
          for (auto [bytes, x, unit] :
               llvm::zip(channels,
                         kernels.loadWord(b, Role::V, address, word, start + key < length), units))
            bytes.push_back(byteOf(x, unit, size));
        }
        for (auto [index, bytes] : llvm::enumerate(channels))
          b.store(Quantisers::joined(bytes, b.getI64Type()),
                  quantised.valuesAt(b, number, word * kWord + index) + (first % tileKeys).i64(),
                  (word < kernels.wordsOf(Role::V)) & (first < end));
      });
    };
    b.forRange(firstRow, end, {}, copyBlock, kRows);
  }

  /// E4M3 has no infinity. In a key that is not seen, NaN would only send rows to the slow path.
  Expr byteOf(const Expr &value, const Expr &unit, const Expr &size) const {
    return map({value, Quantisers::inverseOf(unit), size},
               [&](ArrayRef<Expr> v) {
                 Expr x =
                     select(abs(v[0]) < HUGE_VAL, v[0] * v[1] * Quantisers::inverseOf(abs(v[2])),
                            select(v[2] > 0, b.f32(double{NAN}), 0));
                 return Exprs{x.to(program.elementOf(Role::V)).bitcast(b.getI8Type())};
               })
        .front();
  }
};

void addRowKernel(Quantisers &kernels, StringRef name, Role matrix,
                  function_ref<void(RowBlock &)> body) {
  Formulas &host = kernels.host;
  Tiling tiling{axisOf(matrix), kRows, kernels.program.storage()};
  Host heads = host[matrix].size(1), slots = tiling.slots(host);
  auto takeBlock = [&](KernelBuilder &b, Expr unit) {
    Expr head = Quantisers::take(unit, b.arg32(heads)),
         slot = Quantisers::take(unit, b.arg32(slots));
    Tiling::Tile tile = tiling.locate(b, unit, slot);
    b.when((tile.rows > 0) & (tile.sequence.index < b.arg32(host[Quantity::Batch])), {}, [&] {
      RowBlock block(b, kernels, matrix, tile, head);
      body(block);
    });
  };
  kernels.addKernel(name, host[Role::Q].size(0) * slots * heads, takeBlock, /*isByWarps=*/false);
}

} // namespace

void Quantisers::addWidenedQueries() {
  addRowKernel(*this, "widen_queries", Role::Q, [](RowBlock &block) { block.widen(); });
}

void Quantisers::addRows(Role matrix) {
  if (matrix == Role::K)
    addRowKernel(*this, "quantise_keys", matrix, [](RowBlock &block) { block.quantiseKeys(); });
  else
    addRowKernel(*this, "quantise_queries", matrix,
                 [](RowBlock &block) { block.quantiseQueries(); });
}

} // namespace attnc
