// The kernels that find K's means and V's units, from a sample of the keys that are seen.
//
// Warps total parts of a sequence, and a second kernel the parts, so that the order is fixed. Sums
// in f64 are all but exact, so their means do not depend on the parts either.
#include "lowering/schedule/operands/Quantisers.h"
#include "runtime/Dtype.h"

namespace attnc {
namespace {

using quantising::kWord;
using tile::kWarpThreads;

constexpr int64_t kMostParts = 64, kFewestRows = 64, kInFlight = 8;

class Totals {
public:
  explicit Totals(const Quantisers &kernels)
      : kernels(kernels), quantised(kernels.quantised), program(kernels.program),
        batch(kernels.host[Quantity::Batch]), kvHeads(kernels.host[Quantity::KvHeads]),
        countColumn(quantised.means.width + quantised.units.width),
        chunks(llvm::divideCeilSigned(widest() / kWord, kWarpThreads)),
        groups(llvm::divideCeilSigned(widest(), kWarpThreads)) {
    Host runs = quantised.keySequences * quantised.keyRows / kFewestRows;
    parts = min(runs / batch + 1, kMostParts);
    partials = kernels.workspace.reserve(min(runs + batch, batch * kMostParts) * kvHeads *
                                         (8 * (countColumn + 1)));
    if (program.isFp8())
      matrices.push_back(Role::V);
  }

  Host partUnits() const { return batch * kvHeads * parts * chunks; }
  void totalPart(KernelBuilder &b, Expr unit) const {
    Expr word = Quantisers::take(unit, chunks) * kWarpThreads + b.lanes();
    Expr kvHead = Quantisers::take(unit, b.arg32(kvHeads));
    Expr part = Quantisers::take(unit, b.arg32(parts)), head = unit * b.arg32(kvHeads) + kvHead;
    Sequence sequence = Sequence::load(b, unit, program.storage());
    Expr run = clamp(sequence.kv.length / quantising::kSampledKeys, 1, quantising::kLongestRun);
    Expr runs = (sequence.kv.length + run - 1) / run, each = runs / b.arg32(parts) + 1;
    Expr end = min((part + 1) * each, runs), count = b.i32(0);
    Exprs totals(kWord, (word * 0).f64());
    totals.resize(kWord * matrices.size(), (word * 0).f32());

    auto addRuns = [&](const Expr &first) {
      Exprs keys;
      for (int64_t i = 0; i < kInFlight; ++i)
        keys.push_back(keyOf(b, sequence, kvHead, (first + i + 1) * run - 1, run, first + i < end));
      for (const Expr &key : keys) {
        count = count + (key >= 0).i32();
        for (auto [index, matrix] : llvm::enumerate(matrices)) {
          Expr row = kernels.addressOf(b, matrix, sequence, kvHead, max(key, 0), key >= 0);
          for (auto [total, x] : llvm::zip(llvm::drop_begin(totals, index * kWord),
                                           kernels.loadWord(b, matrix, row, word, key >= 0)))
            total = combined(matrix, total, Quantisers::finiteOrZero(x).to(total.element()));
        }
      }
    };
    auto carried = llvm::to_vector(llvm::make_pointer_range(totals));
    carried.push_back(&count);
    b.forRange(part * each, end, carried, addRuns, kInFlight);

    auto store = [&](const Expr &total, const Expr &column, const Expr &isReal) {
      b.store(total.f64().bitcast(b.getI64Type()), partialAt(b, head, part, column), isReal);
    };
    for (auto [index, total] : llvm::enumerate(totals)) {
      Role matrix = matrices[index / kWord];
      store(total, word * kWord + (firstColumnOf(matrix) + index % kWord),
            word < kernels.wordsOf(matrix));
    }
    store(count, word + countColumn, equal(word, 0));
  }

  Host headUnits() const { return batch * kvHeads * groups; }
  void totalHead(KernelBuilder &b, Expr head) const {
    Expr column = Quantisers::take(head, groups) * kWarpThreads + b.lanes(), count = b.i32(0).f64();
    Exprs totals(matrices.size(), (column * 0).f64());
    auto addParts = [&](const Expr &first) {
      for (int64_t i = 0; i < kInFlight; ++i) {
        auto load = [&](const Expr &at, const Expr &isReal) {
          return b
              .load(partialAt(b, head, first + i, at), isReal & (first + i < b.arg32(parts)),
                    b.i64(0))
              .bitcast(b.getF64Type());
        };
        count = count + load(countColumn, true);
        for (auto [matrix, total] : llvm::zip(matrices, totals))
          total = combined(matrix, total,
                           load(column + firstColumnOf(matrix), column < resultOf(matrix).width));
      }
    };
    auto carried = llvm::to_vector(llvm::make_pointer_range(totals));
    carried.push_back(&count);
    b.forRange(0, b.arg32(parts), carried, addParts, kInFlight);

    Expr kvHead = Quantisers::take(head, b.arg32(kvHeads));
    for (auto [matrix, total] : llvm::zip(matrices, totals)) {
      // The sizes of the keys' values make up for any unit, so a channel of zeros may have 1.
      Expr result = matrix == Role::K
                        ? (total / max(count, 1)).f32()
                        : select(total > 0, Quantisers::unitOf(max(total.f32(), kLeastRange)), 1);
      b.store(result, resultOf(matrix).at(b, head, kvHead) + (column * 4).i64(),
              column < resultOf(matrix).width);
    }
  }

private:
  const Quantisers &kernels;
  const Quantised &quantised;
  const Program &program;
  Host batch, kvHeads, parts, partials;
  SmallVector<Role, 2> matrices = {Role::K};
  /// A part has an f64 for each column of K and V, and then the number of its keys.
  int64_t countColumn;
  /// The warps of a part, and of a head.
  int64_t chunks, groups;

  int64_t widest() const { return std::max(quantised.means.width, quantised.units.width); }
  int64_t firstColumnOf(Role matrix) const { return matrix == Role::K ? 0 : quantised.means.width; }
  const Quantised::Columns &resultOf(Role matrix) const {
    return matrix == Role::K ? quantised.means : quantised.units;
  }
  static Expr combined(Role matrix, const Expr &total, const Expr &x) {
    return matrix == Role::K ? total + x : max(total, abs(x));
  }
  Expr partialAt(KernelBuilder &b, const Expr &head, const Expr &part, const Expr &column) const {
    return b.arg64(partials) +
           ((head * b.arg32(parts) + part).i64() * (countColumn + 1) + b.i32(column).i64()) * 8;
  }

  /// The last key of a run that is seen, or -1.
  Expr keyOf(KernelBuilder &b, const Sequence &sequence, const Expr &kvHead, const Expr &last,
             const Expr &run, const Expr &isReal) const {
    if (quantised.seen.rowBytes == 0)
      return select(isReal, min(last, sequence.kv.length - 1), -1);
    Expr key = last - b.lanes(), isInRun = isReal & (b.lanes() < run) & (key < sequence.kv.length);
    return b.reduce(tile::Combiner::Max,
                    select(quantised.isSeen(b, sequence, kvHead, key, isInRun), key, -1));
  }
};

} // namespace

void Quantisers::addColumnTotals() {
  Totals totals(*this);
  addKernel("sample_parts", totals.partUnits(), std::bind_front(&Totals::totalPart, &totals));
  addKernel("sample_totals", totals.headUnits(), std::bind_front(&Totals::totalHead, &totals));
}

} // namespace attnc
