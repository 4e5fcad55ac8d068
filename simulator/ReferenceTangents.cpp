#include "simulator/Reference.h"
#include "simulator/RowAttention.h"

namespace attnc::sim {
namespace {

class Tangents : RowAttention {
public:
  using RowAttention::RowAttention;

  void compute() const {
    // That is also what rows outside every sequence get.
    for (Role result : {Role::Out, Role::DOut, Role::DLse})
      update(call[result], [](double) { return 0; });
    update(call[Role::Lse], [](double) { return -HUGE_VAL; });
    forEachRow([&](const Row &row, const Weighed &weighed) {
      store(Role::Out, row, weighed.output);
      store(Role::Lse, row, weighed.lse);
      if (weighed.lse != -HUGE_VAL)
        differentiate(row, weighed);
    });
  }

private:
  Matrix dQ{call[Role::DQ]}, dK{call[Role::DK]}, dV{call[Role::DV]};

  /// Of the score's first result, or of its last.
  std::vector<double> tangentsOf(const Row &row, const Weighed &weighed, bool ofLast) const {
    int64_t count = std::ssize(row.keys);
    std::vector<double> tangents(count);
    for (int64_t i = 0; i < count; ++i)
      tangents[i] = roundOrKeep((dot(ofQuery(dQ, row), ofKey(keys, row, i), problem.headDim) +
                                 dot(ofQuery(queries, row), ofKey(dK, row, i), problem.headDim)) *
                                call.scale);
    if (!score || count == 0)
      return tangents;
    std::vector<Array> seeds;
    for (size_t result = 0; result < 2 && weighing != attn::Weighing::Softmax; ++result)
      seeds.emplace_back().set(cellOf(ofLast == (result == 1) ? 1.0 : 0.0));
    Array slopes = score->slope(row, weighed.scores, seeds);
    for (int64_t i = 0; i < count; ++i)
      tangents[i] *= tangents[i] == 0 ? 0 : real(slopes.at(0, i));
    score->addTangents(row, weighed.scores, seeds, tangents);
    return tangents;
  }

  void differentiate(const Row &row, const Weighed &weighed) const {
    std::vector<double> dFirst = tangentsOf(row, weighed, false),
                        dLast = tangentsOf(row, weighed, true);
    // These are the tangents of the weights as if the row's total stood still.
    std::vector<double> dWeights(row.keys.size()), dOut(problem.vHeadDim);
    double dLse = 0, reciprocal = std::exp(-weighed.lse);
    if (sink && weighed.sinkShare != 0) {
      sink->addTangents(row, {}, {}, dLse);
      dLse *= weighed.sinkShare;
    }
    for (size_t i = 0; i < dWeights.size(); ++i) {
      if (weighed.isHidden[i])
        continue;
      dLse += (takesSoftmax() ? weighed.shares[i] : reciprocal) * dFirst[i];
      dWeights[i] = takesSoftmax() ? weighed.weights[i] * dFirst[i] : reciprocal * dLast[i];
      if (weighing == attn::Weighing::Gated)
        dWeights[i] += weighed.shares[i] * dLast[i];
    }
    for (int64_t i = 0; i < std::ssize(dWeights); ++i) {
      if (weighed.isHidden[i])
        continue;
      addScaled(dOut.data(),
                roundOrKeep(dWeights[i] - dLse * weighed.weights[i]) * weighed.dropout[i],
                ofKey(values, row, i), problem.vHeadDim);
      addScaled(dOut.data(), weighed.rounded[i] * weighed.dropout[i], ofKey(dV, row, i),
                problem.vHeadDim);
    }
    for (double &x : dOut)
      x = roundOrKeep(x);
    store(Role::DOut, row, dOut);
    store(Role::DLse, row, dLse);
  }
};

} // namespace

void computeTangents(ModuleOp program, const Bundle &bundle, const Call &call, int32_t kind) {
  Tangents(program, bundle, call, kind).compute();
}

} // namespace attnc::sim
