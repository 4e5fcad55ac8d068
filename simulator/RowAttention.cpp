#include "simulator/RowAttention.h"

#include "attnc/simulator.h"
#include "simulator/Interruption.h"
#include "simulator/Quantiser.h"

namespace attnc::sim {
namespace {

constexpr uint32_t kPhiloxMultiplier = 0xD256D193;

/// Philox-2x32 on a counter whose low half is the first word.
uint64_t philox(uint64_t counter, uint32_t key, int rounds) {
  for (int round = 0; round < rounds; ++round, key += 0x9E3779B9) {
    uint64_t product = (counter & UINT32_MAX) * kPhiloxMultiplier;
    counter = (product << 32) | ((product ^ counter) >> 32 ^ key);
  }
  return counter;
}

/// For each of a row's keys: 0 if it is dropped, else 1 / (1 - p).
std::vector<double> dropoutOf(const Call &call, const Row &row) {
  std::vector<double> factors(row.keys.size(), 1 / (1 - call.dropout));
  const Operand &state = call[Role::DropoutState];
  auto word = [&](int64_t index, Quantity byValue) {
    return state.given ? loadAs<uint64_t>(pointerTo(state.at(index)))
                       : static_cast<uint64_t>(call[byValue]);
  };
  uint64_t seeded = philox(word(0, Quantity::DropoutSeed), row.sequence.index, 10);
  uint64_t stream = philox(seeded ^ word(1, Quantity::DropoutOffset), row.head, 10);
  auto q = static_cast<uint32_t>(row.sequence.q.offset + row.query);
  for (size_t i = 0; i < factors.size() && call.dropout > 0; ++i) {
    uint64_t kv = row.sequence.kv.offset + row.keys[i];
    uint64_t draw = philox(((kv & ~9U) ^ stream >> 32) << 32 | (q & ~9U), stream, 7);
    auto number = static_cast<uint32_t>(draw);
    for (uint64_t exponent = (q & 9) + 2 * (kv & 9); exponent > 0; --exponent)
      number *= kPhiloxMultiplier;
    if (static_cast<uint32_t>(number + (draw >> 32)) < call[Quantity::DropoutThreshold])
      factors[i] = 0;
  }
  return factors;
}

} // namespace

Array arrayOf(int64_t columns, function_ref<double(int64_t)> element) {
  Array array;
  array.reshape(1, columns);
  array.fill([&](int64_t, int64_t i) { return cellOf(element(i)); });
  return array;
}

RowAttention::RowAttention(ModuleOp program, const Bundle &bundle, const Call &call, int32_t kind)
    : Matrices(bundle.problem, call,
               kind & ATTNC_REFERENCE_PLAIN ? bundle.problem.dtype : ATTNC_F64),
      problem(bundle.problem), call(call),
      dtype(kind & ATTNC_REFERENCE_PLAIN ? problem.dtype : ATTNC_F64),
      visibility(program, bundle, call), hasE4m3Weights(kind == ATTNC_REFERENCE_QUANTIZED_PLAIN &&
                                                        problem.quantize == ATTNC_QUANTIZE_FP8),
      checkScore(program, attn::kOfScore, bundle, call),
      checkSink(program, attn::kOfSink, bundle, call) {
  if (kind & ATTNC_REFERENCE_QUANTIZED && problem.quantize)
    quantise(*this, program, bundle, call);
  bool plain = dtype != ATTNC_F64;
  if (auto op = findOp<attn::ScoreOp>(program)) {
    score.emplace(*op.getBody(), bundle, call, plain);
    weighing = op.getWeighing();
  }
  if (auto op = findOp<attn::SinkOp>(program); op && !call[Quantity::OmitSink])
    sink.emplace(*op.getBody(), bundle, call, plain);
}

double RowAttention::roundOrKeep(double x) const {
  double rounded = roundTo(dtype, x);
  return std::isinf(rounded) ? roundTo(ATTNC_F32, x) : rounded;
}

void RowAttention::store(Role result, const Row &row, ArrayRef<double> numbers) const {
  for (int64_t j = 0; j < std::ssize(numbers) && call[result].given; ++j)
    resultAt(result, row, j) = numbers[j];
}

void RowAttention::update(const Operand &tensor, function_ref<double(double)> change) {
  auto [n0, n1, n2, n3] = tensor.sizes;
  for (int64_t i = 0; i < n0 * n1 * n2; ++i) {
    for (int64_t j = 0; j < n3; ++j) {
      double &element = doubleAt(tensor.at(i / (n1 * n2), i / n2 % n1, i % n2, j));
      element = change(element);
    }
  }
}

void RowAttention::forKeyHeads(
    function_ref<void(const Sequence &, int64_t kvHead, const ForRows &)> visit) const {
  inParallel([&](int64_t part, int64_t parts) {
    for (int64_t b = 0; b < call[Quantity::Batch]; ++b) {
      Sequence sequence(call, b);
      for (int64_t kvHead = 0, length = sequence.q.length; kvHead < call[Quantity::KvHeads];
           ++kvHead) {
        visit(sequence, kvHead, [&](auto onRow) {
          for (int64_t i = part; i < group * length; i += parts) {
            Row row = visibility.rowOf(sequence, kvHead * group + i / length, i % length, 0,
                                       sequence.kv.length);
            onRow(row, weigh(row));
          }
        });
      }
    }
  });
}

void RowAttention::forEachRow(function_ref<void(const Row &, const Weighed &)> visit) const {
  forKeyHeads([&](const Sequence &, int64_t, const ForRows &forRows) { forRows(visit); });
}

double RowAttention::exponentiate(const Row &row, double ofSink, Weighed &result) const {
  int64_t count = std::ssize(row.keys);
  auto logitOf = [&](int64_t i) {
    double first = real(result.first.at(0, i));
    return takesSoftmax() ? first : std::log(first);
  };
  for (int64_t i = 0; i < count; ++i)
    result.largestLogit = std::fmax(result.largestLogit, logitOf(i));
  double base = std::fmax(result.largestLogit, ofSink);
  base = base == -HUGE_VAL || weighing == attn::Weighing::Unnormalized ? 0 : base;
  for (int64_t i = 0; i < count; ++i) {
    double first = real(result.first.at(0, i)), last = real(result.last.at(0, i));
    bool isHidden = takesSoftmax() && first == -HUGE_VAL;
    double share = takesSoftmax() ? std::exp(first - base) : first * std::exp(-base);
    result.isHidden.push_back(isHidden);
    result.shares.push_back(weighing == attn::Weighing::Unnormalized ? 0 : share);
    result.weights.push_back(!takesSoftmax() ? last * std::exp(-base)
                             : weighing == attn::Weighing::Gated && !isHidden ? share * last
                                                                              : share);
  }
  return base;
}

Weighed RowAttention::weigh(const Row &row) const {
  checkInterrupt();
  int64_t count = std::ssize(row.keys);
  Weighed result{.dropout = dropoutOf(call, row), .output = std::vector<double>(problem.vHeadDim)};
  result.first = result.last = result.scores = arrayOf(count, [&, all = products(row)](int64_t i) {
    result.largestScore = std::max(result.largestScore, std::abs(all[i] * call.scale));
    return roundOrKeep(all[i] * call.scale);
  });
  checkScore(row, result.scores);
  if (sink)
    checkSink({row.sequence, row.head, row.query, {0}});
  if (score && count > 0) {
    std::vector<Array> results = score->results(row, result.scores);
    result.first = results.front();
    result.last = results.back();
  }
  double ofSink = sink ? real(sink->results(row).front().scalar()) : -HUGE_VAL;

  double base = exponentiate(row, ofSink, result);
  double total = weighing == attn::Weighing::Unnormalized ? 1 : std::exp(ofSink - base);
  for (double share : result.shares)
    total += share;
  result.rounded = result.weights;
  if (hasE4m3Weights)
    roundWeights(*this, row, result.rounded);
  for (int64_t i = 0; i < count && total != 0; ++i) {
    result.shares[i] /= total;
    result.weights[i] /= total;
    double &weight = result.rounded[i];
    weight = hasE4m3Weights ? weight / total : roundOrKeep(weight / total);
    if (!result.isHidden[i] && call[Role::V].given)
      addScaled(result.output.data(), weight * result.dropout[i], ofKey(values, row, i),
                problem.vHeadDim);
  }
  for (double &x : result.output)
    x = roundTo(dtype, x * valueScale(row));
  result.sinkShare = total != 0 ? std::exp(ofSink - base) / total : 0;
  result.lse = roundTo(dtype == ATTNC_F64 ? dtype : ATTNC_F32, base + std::log(total));
  result.largestLogit += total * 0;
  return result;
}

} // namespace attnc::sim
