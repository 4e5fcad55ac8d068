// The arithmetic before each rounding is in f32, as in the kernels, so that ties go the same way.
#include "simulator/Quantiser.h"

#include "dialect/attn/Dependence.h"
#include "runtime/Dtype.h"
#include "runtime/Quantising.h"
#include "simulator/Interruption.h"

#include "llvm/ADT/bit.h"

namespace attnc::sim {
namespace {

using namespace quantising;

/// Finds the keys that some query sees.
class SeenKeys {
public:
  SeenKeys(ModuleOp program, const Bundle &bundle, const Call &call)
      : visibility(program, bundle, call), differByHead(bundle.problem.listBlockQ != 0),
        differByQuery(differByHead) {
    auto note = [&](Block &function) {
      differByHead |= !function.getArgument(attn::kHead).use_empty();
      differByQuery |= !function.getArgument(attn::kQuery).use_empty();
      hidesKeys = true;
    };
    if (auto op = findOp<attn::MaskOp>(program))
      note(*op.getBody());
    if (auto op = findOp<attn::ScoreOp>(program)) {
      note(*op.getBody());
      score.emplace(*op.getBody(), op.getBody()->back().getOperand(attn::kLogit), bundle, call,
                    false);
    }
  }

  /// The heads of a sequence must come in order.
  const std::vector<bool> &of(const Sequence &sequence, int64_t firstHead, int64_t heads) {
    if (firstHead > 0 && !differByHead)
      return seen;
    seen.assign(sequence.kv.length, true);
    if (!hidesKeys && !differByHead)
      return seen;
    std::vector<int64_t> left(seen.size());
    std::iota(left.begin(), left.end(), 0);
    // Ever closer together, so that a few of them see most keys.
    auto queries = static_cast<uint32_t>(differByQuery ? sequence.q.length
                                                       : std::min<int64_t>(sequence.q.length, 1));
    for (int64_t head = firstHead; head < firstHead + (differByHead ? heads : 1); ++head)
      for (uint32_t step = llvm::bit_ceil(queries); step > 0; step /= 2)
        for (uint32_t count = step; count <= queries && !left.empty(); count += 2 * step)
          removeSeen(left, {sequence, head, queries - count, left});
    for (int64_t key : left)
      seen[key] = false;
    return seen;
  }

private:
  Visibility visibility;
  std::optional<RowFunction> score;
  bool differByHead, differByQuery, hidesKeys = false;
  std::vector<bool> seen;

  void removeSeen(std::vector<int64_t> &left, Row row) const {
    checkInterrupt();
    visibility.hide(row);
    if (score && !row.keys.empty())
      row.keepWhere([logits = (*score)(row, {1, 1, {cellOf(0.0)}}).front()](int64_t i) {
        return !(real(logits.at(0, i)) <= kHiddenLogit);
      });
    std::erase_if(left, [&](int64_t key) { return std::ranges::binary_search(row.keys, key); });
  }
};

float finiteOrZero(float x) { return std::isfinite(x) ? x : 0; }

double unitOf(float largest) {
  return largest < 0x1p-126 ? 0 : std::exp2(std::logb(largest)) / kTopValue;
}

/// Gives the row's largest magnitude, or NaN if it is not finite.
float rotate(MutableArrayRef<float> row) {
  int64_t span = spanOf(std::ssize(row));
  float range = kLeastRange, poison = 0;
  SmallVector<float, 32> part(span / kQuarters);
  for (int64_t first = 0; first < std::ssize(row); first += span) {
    for (int64_t quarter = 0; quarter < kQuarters; ++quarter) {
      auto at = [&](int64_t i) -> float & {
        return row[first + (i / kWord * kQuarters + quarter) * kWord + i % kWord];
      };
      for (int64_t i = 0; i < std::ssize(part); ++i)
        part[i] = isNegated(i) ? -at(i) : at(i);
      hadamard(part);
      for (int64_t i = 0; i < std::ssize(part); ++i) {
        range = std::fmax(range, std::abs(at(i) = part[i]));
        poison += part[i] * 0;
      }
    }
  }
  return range + poison;
}

void roundToInt8(MutableArrayRef<float> row, float range, float factor = 1) {
  constexpr float kLargest = kLargestInt8;
  for (float &x : row)
    x = static_cast<float>(std::nearbyint(double{x} * (kLargest / range))) *
        (range / kLargest * factor);
}

std::vector<int64_t> sampleOf(const std::vector<bool> &seen) {
  std::vector<int64_t> keys;
  int64_t run = std::clamp<int64_t>(std::ssize(seen) / kSampledKeys, 1, kLongestRun);
  for (int64_t key = std::ssize(seen) - 1; key >= 0; --key)
    if (seen[key] && (keys.empty() || keys.back() / run != key / run))
      keys.push_back(key);
  return keys;
}

/// One key head of one sequence.
struct KeyHead {
  Matrices &matrices;
  const Sequence &sequence;
  int64_t kvHead;
  const std::vector<bool> &seen;
  std::vector<int64_t> sample = sampleOf(seen);

  MutableArrayRef<float> rowOf(Matrix &matrix, int64_t key) const {
    return matrix.changeRow(sequence.index, kvHead, sequence.kv.start + key);
  }
  float &valueSize(int64_t key) const {
    return matrices
        .valueSizes[matrices.values.indexOf(sequence.index, kvHead, sequence.kv.start + key)];
  }

  /// Of each column, over the finite elements of the sample.
  std::vector<double> totalsOf(Matrix &matrix, function_ref<double(double, double)> combine) const {
    std::vector<double> totals(matrix.columns());
    for (int64_t key : sample)
      for (auto [total, x] : llvm::zip(totals, rowOf(matrix, key)))
        total = combine(total, finiteOrZero(x));
    return totals;
  }

  void quantiseValues() const {
    std::vector<double> units = totalsOf(
        matrices.values, [](double largest, double x) { return std::max(largest, std::abs(x)); });
    for (double &unit : units)
      unit = unit > 0 ? unitOf(static_cast<float>(std::max(unit, kLeastRange))) : 1;
    for (int64_t key = 0; key < sequence.kv.length; ++key) {
      MutableArrayRef<float> row = rowOf(matrices.values, key);
      float largest = 0;
      for (auto [x, unit] : llvm::zip(row, units))
        largest = std::max(largest, static_cast<float>(std::abs(finiteOrZero(x)) / unit));
      double size = largest >= kSmallValue && largest <= kLargestE4m3
                        ? 1
                        : std::clamp(unitOf(largest), kLeastSize, kLargestSize);
      valueSize(key) = static_cast<float>(size);
      for (auto [x, unit] : llvm::zip(row, units))
        if (std::isfinite(x))
          x = static_cast<float>(roundTo(ATTNC_E4M3, x / unit / size) * unit * size);
    }
  }

  /// Gives the mean that they have lost.
  std::vector<float> quantiseKeys(bool isFp8) const {
    auto count = static_cast<double>(std::max<int64_t>(std::ssize(sample), 1));
    std::vector<float> mean;
    for (double sum : totalsOf(matrices.keys, std::plus()))
      mean.push_back(static_cast<float>(sum / count));

    for (int64_t first = 0; first < sequence.kv.length; first += keysOfBlock(isFp8)) {
      auto block = llvm::seq(first, std::min(first + keysOfBlock(isFp8), sequence.kv.length));
      std::vector<float> own;
      std::array<float, kQuarters> shared{};
      auto shares = [&](int64_t key) {
        return seen[key] && !std::isnan(own[key - first]) && (!isFp8 || valueSize(key) == 1);
      };
      for (int64_t key : block) {
        MutableArrayRef<float> row = rowOf(matrices.keys, key);
        std::ranges::transform(row, mean, row.begin(), std::minus());
        own.push_back(rotate(row));
        if (shares(key))
          shared[quarterOf(key)] = std::max(shared[quarterOf(key)], own.back());
      }
      for (int64_t key : block)
        roundToInt8(rowOf(matrices.keys, key),
                    shares(key) ? shared[quarterOf(key)] : own[key - first]);
    }
    return mean;
  }

  void quantiseQueries(ArrayRef<float> mean) const {
    Matrix &queries = matrices.queries;
    float unrotated = static_cast<float>(kQuarters) / static_cast<float>(spanOf(queries.columns()));
    for (int64_t head = kvHead * matrices.group; head < (kvHead + 1) * matrices.group; ++head) {
      float given = matrices.scaleOf(Role::QScale, sequence, head) *
                    matrices.scaleOf(Role::KScale, sequence, kvHead);
      for (int64_t i = sequence.q.start; i < sequence.q.start + sequence.q.length; ++i) {
        MutableArrayRef<float> query = queries.changeRow(sequence.index, head, i);
        for (float &x : query)
          x *= given;
        matrices.meanTerms[queries.indexOf(sequence.index, head, i)] =
            dot(query.data(), mean.data(), queries.columns());
        roundToInt8(query, rotate(query), unrotated);
      }
    }
  }
};

} // namespace

void quantise(Matrices &matrices, ModuleOp program, const Bundle &bundle, const Call &call) {
  bool isFp8 = bundle.problem.quantize == ATTNC_QUANTIZE_FP8;
  if (bundle.problem.paged)
    for (Matrix *matrix : {&matrices.keys, &matrices.values})
      matrix->gather(call);
  for (Matrix *matrix : {&matrices.queries, &matrices.keys})
    matrix->pad(llvm::divideCeilSigned(matrix->columns(), 32) * 32);
  bool roundsScores =
      !isFp8 || bundle.problem.qDtype != ATTNC_E4M3 || bundle.problem.kvDtype != ATTNC_E4M3;
  matrices.meanTerms.resize(roundsScores ? matrices.queries.rows() : 0);
  matrices.valueSizes.resize(isFp8 ? matrices.values.rows() : 0);
  SeenKeys seenKeys(program, bundle, call);
  for (int64_t b = 0; b < call[Quantity::Batch]; ++b) {
    Sequence sequence(call, b);
    for (int64_t kvHead = 0; kvHead < call[Quantity::KvHeads]; ++kvHead) {
      KeyHead head{matrices, sequence, kvHead,
                   seenKeys.of(sequence, kvHead * matrices.group, matrices.group)};
      if (isFp8)
        head.quantiseValues();
      if (roundsScores)
        head.quantiseQueries(head.quantiseKeys(isFp8));
    }
  }
}

// Each run of weights has a power of 2 for its scale.
void roundWeights(const Matrices &matrices, const Row &row, MutableArrayRef<double> weights) {
  constexpr size_t kLongestTile = 256;
  const float *sizes =
      matrices.valueSizes.data() +
      matrices.values.indexOf(row.sequence.index, row.head / matrices.group, row.sequence.kv.start);
  for (size_t first = 0; first < weights.size(); first += kLongestTile) {
    auto run = llvm::seq(first, std::min(first + kLongestTile, weights.size()));
    double largest = 0x1p-200;
    for (size_t i : run)
      largest = std::fmax(largest, weights[i] * sizes[row.keys[i]]);
    for (size_t i : run) {
      double scale =
          std::exp2(kE4m3WeightBits - std::ceil(std::log2(largest))) * sizes[row.keys[i]];
      weights[i] = roundTo(ATTNC_E4M3, weights[i] * scale) / scale;
    }
  }
}

} // namespace attnc::sim
