#include "simulator/Reference.h"

#include "runtime/Error.h"
#include "simulator/Interruption.h"
#include "simulator/RowAttention.h"

#include <mutex>
#include <numeric>

namespace attnc::sim {
namespace {

class Attention : RowAttention {
public:
  using RowAttention::RowAttention;

  void forward() const {
    // That is also what rows outside every sequence get.
    update(call[Role::Out], [](double) { return 0; });
    for (Role result : {Role::Lse, Role::MaxScores})
      update(call[result], [](double) { return -HUGE_VAL; });
    forEachRow([&](const Row &row, const Weighed &weighed) {
      store(Role::Out, row, weighed.output);
      store(Role::Lse, row, weighed.lse);
      store(Role::MaxScores, row, weighed.largestLogit);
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
        Weighed weighed =
            weigh(visibility.rowOf(sequence, head, row - sequence.q.start, 0, sequence.kv.length));
        results[i] = {std::move(weighed.output), weighed.lse, weighed.largestScore};
        for (double weight : weighed.weights)
          results[i].largestWeight = std::max(results[i].largestWeight, std::abs(weight));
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
      forRows([&](const Row &row, const Weighed &weighed) {
        differentiate(row, weighed, dOut, dK, dV, adding);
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
  /// For a score whose weighing is not the softmax: the gradients of its results.
  std::vector<Array> cotangentsOf(const Weighed &weighed, ArrayRef<double> dP, double delta) const {
    if (weighing == attn::Weighing::Softmax)
      return {};
    bool isGated = weighing == attn::Weighing::Gated;
    auto partOf = [&](int64_t i) { return isGated ? weighed.shares[i] : std::exp(-weighed.lse); };
    return {arrayOf(std::ssize(dP),
                    [&](int64_t i) {
                      return (isGated ? weighed.weights[i] * dP[i] : 0) - partOf(i) * delta;
                    }),
            arrayOf(std::ssize(dP), [&](int64_t i) { return partOf(i) * dP[i]; })};
  }

  void differentiate(const Row &row, const Weighed &weighed, const Matrix &dOuts,
                     std::vector<double> &dK, std::vector<double> &dV, std::mutex &adding) const {
    if (weighed.lse == -HUGE_VAL)
      return;
    int64_t count = std::ssize(row.keys);
    const float *dOut = ofQuery(dOuts, row);
    // As autograd does it: the softmax keeps its unrounded result, and takes delta from dP.
    std::vector<double> dP(count), dQ(problem.headDim);
    for (int64_t i = 0; i < count; ++i)
      if (!weighed.isHidden[i])
        dP[i] =
            roundOrKeep(dot(dOut, ofKey(values, row, i), problem.vHeadDim)) * weighed.dropout[i];
    double delta = std::inner_product(dP.begin(), dP.end(), weighed.weights.begin(), 0.0);
    if (call[Role::DLse].given)
      delta -= loadAs<float>(pointerTo(
          call[Role::DLse].at(row.sequence.index, row.head, row.sequence.q.start + row.query)));

    // What multiplies each pair's slopes. With cotangents, those are whole gradients already.
    std::vector<Array> cotangents = cotangentsOf(weighed, dP, delta);
    std::vector<double> factors(count);
    Array slopes = score && count > 0 ? score->slope(row, weighed.scores, cotangents) : Array();
    for (int64_t i = 0; i < count; ++i) {
      if (weighed.isHidden[i])
        continue;
      addScaled(&dV[row.keys[i] * problem.vHeadDim], weighed.rounded[i] * weighed.dropout[i], dOut,
                problem.vHeadDim);
      factors[i] = cotangents.empty() ? weighed.shares[i] * (dP[i] - delta) : 1;
      double slope = score && factors[i] != 0 ? real(slopes.at(0, i)) : 1;
      double dScore = roundOrKeep(factors[i] * slope) * call.scale;
      addScaled(dQ.data(), dScore, ofKey(keys, row, i), problem.headDim);
      addScaled(&dK[row.keys[i] * problem.headDim], dScore, ofQuery(queries, row), problem.headDim);
    }
    store(Role::DQ, row, dQ);

    std::scoped_lock lock(adding);
    if (score && count > 0)
      score->addGradients(row, weighed.scores, cotangents, factors);
    if (sink)
      sink->addGradients(row, {}, {}, -weighed.sinkShare * delta);
  }
};

} // namespace

void computeReference(ModuleOp program, const Bundle &bundle, const Call &call, Direction direction,
                      int32_t kind) {
  if (direction == Direction::Statistics)
    computeStatistics(program, bundle, call, kind);
  else if (direction == Direction::Tangents)
    computeTangents(program, bundle, call, kind);
  else if (direction == Direction::Backward)
    Attention(program, bundle, call, kind).backward();
  else
    Attention(program, bundle, call, kind).forward();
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
