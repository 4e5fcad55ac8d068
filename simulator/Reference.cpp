#include "simulator/Reference.h"

#include "dialect/attn/Dependence.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "simulator/Interruption.h"
#include "simulator/Quantiser.h"

#include <mutex>
#include <numeric>

namespace attnc::sim {
namespace {

void addScaled(double *sums, double factor, const float *row, int64_t size) {
  for (int64_t i = 0; i < size; ++i)
    sums[i] += factor * row[i];
}

double &doubleAt(int64_t address) { return *reinterpret_cast<double *>(pointerTo(address)); }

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

/// A score or a sink, with the slopes by its learned reads.
struct Logit {
  Logit(Block &body, const Bundle &bundle, const Call &call, bool plain) {
    ValueRange results = body.back().getOperands();
    bool isScore = body.getNumArguments() > attn::kScore;
    function = std::make_unique<RowFunction>(
        body, results.take_front(isScore ? attn::kSlope + 1 : 1), bundle, call, plain);
    // Reads outside loops share one evaluation. One in a loop is evaluated for each step.
    SmallVector<Operation *> outsideLoops;
    auto addGroup = [&](ArrayRef<Operation *> ops) {
      SmallVector<Value> roots;
      std::vector<Read> reads;
      for (Operation *op : ops) {
        auto parameter = std::ranges::find(bundle.parameters, attn::parameterOf(op).getValue(),
                                           &Parameter::name);
        reads.push_back({&call.gradients[parameter - bundle.parameters.begin()], roots.size(),
                         op->getNumOperands()});
        roots.push_back(results[attn::slopeOf(op).value_or(0)]);
        llvm::append_range(roots, op->getOperands());
      }
      groups.push_back({reads, RowFunction(body, roots, bundle, call, plain)});
    };
    for (Operation &op : body) {
      if (!attn::slopeOf(&op))
        continue;
      if (llvm::any_of(attn::sliceOfTerm(&op), llvm::IsaPred<attn::StepOp>))
        addGroup(&op);
      else
        outsideLoops.push_back(&op);
    }
    if (!outsideLoops.empty())
      addGroup(outsideLoops);
  }

  /// `gradients` are those of the logits.
  void addGradients(const Row &row, const Array &scores, ArrayRef<double> gradients) const {
    for (const Group &group : groups) {
      group.function.forEachStep(row, scores, [&](const std::vector<Array> &values) {
        for (const Read &read : group.reads) {
          SmallVector<const Array *> indices(
              llvm::make_pointer_range(ArrayRef(values).slice(read.slope + 1, read.rank)));
          for (int64_t i = 0; i < std::ssize(gradients); ++i)
            if (int64_t address = elementAddress(*read.gradient, indices, i);
                address && gradients[i] != 0)
              doubleAt(address) += gradients[i] * real(values[read.slope].at(0, i));
        }
      });
    }
  }

  struct Read {
    const Operand *gradient;
    /// Among its group's values, where its indices follow.
    size_t slope, rank;
  };
  struct Group {
    std::vector<Read> reads;
    RowFunction function;
  };
  std::vector<Group> groups;
  std::unique_ptr<RowFunction> function;
};

class Attention : Matrices {
public:
  Attention(ModuleOp program, const Bundle &bundle, const Call &call, int32_t kind)
      : Matrices(bundle.problem, call,
                 kind & ATTNC_REFERENCE_PLAIN ? bundle.problem.dtype : ATTNC_F64),
        problem(bundle.problem), call(call),
        dtype(kind & ATTNC_REFERENCE_PLAIN ? problem.dtype : ATTNC_F64),
        hasE4m3Weights(kind == ATTNC_REFERENCE_QUANTIZED_PLAIN &&
                       problem.quantize == ATTNC_QUANTIZE_FP8),
        visibility(program, bundle, call), checkScore(program, attn::kOfScore, bundle, call),
        checkSink(program, attn::kOfSink, bundle, call) {
    if (kind & ATTNC_REFERENCE_QUANTIZED && problem.quantize)
      quantise(*this, program, bundle, call);
    bool plain = dtype != ATTNC_F64;
    if (auto op = findOp<attn::ScoreOp>(program))
      score.emplace(*op.getBody(), bundle, call, plain);
    if (auto op = findOp<attn::SinkOp>(program); op && !call[Quantity::OmitSink])
      sink.emplace(*op.getBody(), bundle, call, plain);
  }

  void forward() const {
    // That is also what rows outside every sequence get.
    update(call[Role::Out], [](double) { return 0; });
    update(call[Role::Lse], [](double) { return -HUGE_VAL; });
    forKeyHeads([&](const Sequence &sequence, int64_t, const ForRows &forRows) {
      forRows([&](const Row &row, const Softmax &softmax) {
        int64_t at = sequence.q.start + row.query;
        for (int64_t j = 0; j < problem.vHeadDim; ++j)
          doubleAt(call[Role::Out].at(sequence.index, row.head, at, j)) = softmax.output[j];
        if (call[Role::Lse].given)
          doubleAt(call[Role::Lse].at(sequence.index, row.head, at)) = softmax.lse;
      });
    });
  }

  std::vector<RowResult> forward(ArrayRef<RowPlace> places) const {
    std::vector<RowResult> results(places.size(), {std::vector<double>(problem.vHeadDim)});
    inParallel([&](int64_t part, int64_t parts) {
      for (int64_t i = part; i < std::ssize(places); i += parts) {
        auto [index, head, row] = places[i];
        if (index == call[Quantity::Batch])
          continue;
        Sequence sequence(call, index);
        Softmax softmax = softmaxOf(
            visibility.rowOf(sequence, head, row - sequence.q.start, 0, sequence.kv.length));
        softmax.probabilities.push_back(0);
        results[i] = {std::move(softmax.output), softmax.lse, softmax.largestScore,
                      std::ranges::max(softmax.probabilities)};
      }
    });
    return results;
  }

  void backward() const {
    std::vector<Operand> gradients = call.gradients;
    gradients.insert(gradients.end(), {call[Role::DQ], call[Role::DK], call[Role::DV]});
    for (const Operand &gradient : gradients)
      update(gradient, [](double) { return 0; });
    Matrix dOut(call[Role::DOut]);
    std::mutex adding;
    forKeyHeads([&](const Sequence &sequence, int64_t kvHead, const ForRows &forRows) {
      std::vector<double> dK(sequence.kv.length * problem.headDim),
          dV(sequence.kv.length * problem.vHeadDim);
      forRows([&](const Row &row, const Softmax &softmax) {
        differentiate(row, softmax, dOut, dK, dV, adding);
      });
      std::scoped_lock lock(adding);
      for (auto [role, sums] : {std::pair(Role::DK, &dK), {Role::DV, &dV}})
        for (int64_t i = 0, width = call[role].sizes[3]; i < std::ssize(*sums); ++i)
          doubleAt(call[role].at(sequence.index, kvHead, sequence.kv.start + i / width,
                                 i % width)) += (*sums)[i];
    });
    for (const Operand &gradient : gradients)
      update(gradient, [&](double x) { return roundOrKeep(x); });
  }

private:
  const Problem &problem;
  const Call &call;
  /// To which plain attention rounds.
  int32_t dtype;
  bool hasE4m3Weights;
  Visibility visibility;
  FaultCheck checkScore, checkSink;
  std::optional<Logit> score, sink;

  struct Softmax {
    std::vector<Array> ofScore, ofSink;
    std::vector<double> probabilities, dropout, output;
    /// The probabilities as the product with V takes them.
    std::vector<double> weights;
    double sinkProbability = 0, lse = 0, largestScore = 0;
    /// What the score function is given.
    Array scores;
  };

  static void update(const Operand &tensor, function_ref<double(double)> change) {
    auto [n0, n1, n2, n3] = tensor.sizes;
    for (int64_t i = 0; i < n0 * n1 * n2; ++i) {
      for (int64_t j = 0; j < n3; ++j) {
        double &element = doubleAt(tensor.at(i / (n1 * n2), i / n2 % n1, i % n2, j));
        element = change(element);
      }
    }
  }

  using ForRows = std::function<void(function_ref<void(const Row &, const Softmax &)>)>;
  /// Each thread visits every key head of every sequence, with its share of the queries.
  void
  forKeyHeads(function_ref<void(const Sequence &, int64_t kvHead, const ForRows &)> visit) const {
    inParallel([&](int64_t part, int64_t parts) {
      for (int64_t b = 0; b < call[Quantity::Batch]; ++b) {
        Sequence sequence(call, b);
        for (int64_t kvHead = 0, length = sequence.q.length; kvHead < call[Quantity::KvHeads];
             ++kvHead) {
          visit(sequence, kvHead, [&](auto onRow) {
            for (int64_t i = part; i < group * length; i += parts) {
              Row row = visibility.rowOf(sequence, kvHead * group + i / length, i % length, 0,
                                         sequence.kv.length);
              onRow(row, softmaxOf(row));
            }
          });
        }
      }
    });
  }

  /// What would overflow stays in fp32.
  double roundOrKeep(double x) const {
    double rounded = roundTo(dtype, x);
    return std::isinf(rounded) ? roundTo(ATTNC_F32, x) : rounded;
  }

  Softmax softmaxOf(const Row &row) const {
    checkInterrupt();
    int64_t count = std::ssize(row.keys);
    Softmax result{{},
                   {},
                   std::vector<double>(count),
                   dropoutOf(call, row),
                   std::vector<double>(problem.vHeadDim)};
    Array logits;
    logits.reshape(1, count);
    logits.fill([&, all = products(row)](int64_t, int64_t i) {
      result.largestScore = std::max(result.largestScore, std::abs(all[i] * call.scale));
      return cellOf(roundOrKeep(all[i] * call.scale));
    });
    checkScore(row, logits);
    if (sink)
      checkSink({row.sequence, row.head, row.query, {0}});
    if (score && count > 0)
      logits = (result.ofScore = (*score->function)(row, result.scores = logits))[attn::kLogit];
    double extra =
        sink ? real((result.ofSink = (*sink->function)(row))[attn::kLogit].scalar()) : -HUGE_VAL;

    double rowMax = extra;
    for (int64_t i = 0; i < count; ++i)
      rowMax = std::fmax(rowMax, real(logits.at(0, i)));
    rowMax = rowMax == -HUGE_VAL ? 0 : rowMax;
    double total = std::exp(extra - rowMax);
    for (int64_t i = 0; i < count; ++i)
      total += result.probabilities[i] = std::exp(real(logits.at(0, i)) - rowMax);
    result.weights = result.probabilities;
    if (hasE4m3Weights)
      roundWeights(*this, row, result.weights);
    for (int64_t i = 0; i < count && total != 0; ++i) {
      result.probabilities[i] /= total;
      double &weight = result.weights[i];
      weight = hasE4m3Weights ? weight / total : roundTo(dtype, weight / total);
      if (real(logits.at(0, i)) != -HUGE_VAL)
        addScaled(result.output.data(), weight * result.dropout[i], ofKey(values, row, i),
                  problem.vHeadDim);
    }
    for (double &x : result.output)
      x = roundTo(dtype, x * valueScale(row));
    result.sinkProbability = total != 0 ? std::exp(extra - rowMax) / total : 0;
    result.lse = dtype == ATTNC_F64 ? rowMax + std::log(total)
                                    : roundTo(ATTNC_F32, rowMax + std::log(total));
    return result;
  }

  void differentiate(const Row &row, const Softmax &softmax, const Matrix &dOuts,
                     std::vector<double> &dK, std::vector<double> &dV, std::mutex &adding) const {
    if (softmax.lse == -HUGE_VAL)
      return;
    int64_t b = row.sequence.index, at = row.sequence.q.start + row.query;
    const float *dOut = ofQuery(dOuts, row);
    // As autograd does it: the softmax keeps its unrounded result, and takes delta from dP.
    std::vector<double> dLogits(row.keys.size()), dQ(problem.headDim);
    auto counts = [&](int64_t i) {
      return !score || real(softmax.ofScore[attn::kLogit].at(0, i)) != -HUGE_VAL;
    };
    for (int64_t i = 0; i < std::ssize(dLogits); ++i)
      if (counts(i))
        dLogits[i] =
            roundOrKeep(dot(dOut, ofKey(values, row, i), problem.vHeadDim)) * softmax.dropout[i];
    double delta =
        std::inner_product(dLogits.begin(), dLogits.end(), softmax.probabilities.begin(), 0.0);
    if (call[Role::DLse].given)
      delta -= loadAs<float>(pointerTo(call[Role::DLse].at(b, row.head, at)));

    for (int64_t i = 0; i < std::ssize(dLogits); ++i) {
      if (!counts(i))
        continue;
      addScaled(&dV[row.keys[i] * problem.vHeadDim], softmax.weights[i] * softmax.dropout[i], dOut,
                problem.vHeadDim);
      dLogits[i] = softmax.probabilities[i] * (dLogits[i] - delta);
      double slope = score && dLogits[i] != 0 ? real(softmax.ofScore[attn::kSlope].at(0, i)) : 1;
      double dScore = roundOrKeep(dLogits[i] * slope) * call.scale;
      addScaled(dQ.data(), dScore, ofKey(keys, row, i), problem.headDim);
      addScaled(&dK[row.keys[i] * problem.headDim], dScore, ofQuery(queries, row), problem.headDim);
    }
    for (int64_t j = 0; j < problem.headDim; ++j)
      doubleAt(call[Role::DQ].at(b, row.head, at, j)) = dQ[j];

    std::scoped_lock lock(adding);
    if (score && !dLogits.empty())
      score->addGradients(row, softmax.scores, dLogits);
    if (sink)
      sink->addGradients(row, {}, -softmax.sinkProbability * delta);
  }
};

} // namespace

void computeReference(ModuleOp program, const Bundle &bundle, const Call &call, Direction direction,
                      int32_t kind) {
  Attention attention(program, bundle, call, kind);
  if (direction == Direction::Forward)
    attention.forward();
  else
    attention.backward();
}

std::vector<RowResult> referenceRows(ModuleOp program, const Bundle &bundle, const Call &call,
                                     int32_t kind, ArrayRef<RowPlace> places) {
  return Attention(program, bundle, call, kind).forward(places);
}

void evaluateMask(ModuleOp program, const Bundle &bundle, const Call &call,
                  const attnc_mask_window &window, uint8_t *visible) {
  auto holds = [](int64_t size, int64_t first, int64_t count) {
    return first >= 0 && count >= 0 && first <= size - count;
  };
  require(holds(call[Quantity::Batch], window.sequence, 1) &&
              holds(call[Quantity::Heads], window.head, 1),
          "the call has no sequence ", window.sequence, " with a head ", window.head);
  Sequence sequence(call, window.sequence);
  require(holds(sequence.q.length, window.first_row, window.rows) &&
              holds(sequence.kv.length, window.first_column, window.columns),
          "the window reaches outside the sequence");
  Visibility visibility(program, bundle, call);
  std::fill_n(visible, window.rows * window.columns, 0);
  for (int64_t row = 0; row < window.rows; ++row)
    for (int64_t key : visibility
                           .rowOf(sequence, window.head, window.first_row + row,
                                  window.first_column, window.columns)
                           .keys)
      visible[row * window.columns + key - window.first_column] = 1;
}

} // namespace attnc::sim
