// Attention as its definition has it, for one row at a time. All the references start from this.
#ifndef ATTNC_SIMULATOR_ROWATTENTION_H
#define ATTNC_SIMULATOR_ROWATTENTION_H

#include "simulator/Logit.h"
#include "simulator/Operands.h"

namespace attnc::sim {

/// The vectors of one row have an element for each visible key, but for the output.
struct Weighed {
  /// What the score function is given, and its first and last result.
  Array scores, first, last;
  /// Each pair's part of the row's sum, and that after a gate or with a sign.
  std::vector<double> shares, weights;
  /// The weights as the product with V takes them, and dropout's factors.
  std::vector<double> rounded, dropout;
  /// Whether a logit of -inf has hidden the pair.
  std::vector<bool> isHidden;
  std::vector<double> output;
  double sinkShare = 0, lse = 0, largestLogit = -HUGE_VAL, largestScore = 0;
};

class RowAttention : protected Matrices {
public:
  RowAttention(ModuleOp program, const Bundle &bundle, const Call &call, int32_t kind);

protected:
  const Problem &problem;
  const Call &call;
  /// To which plain attention rounds.
  int32_t dtype;
  attn::Weighing weighing = attn::Weighing::Softmax;
  Visibility visibility;
  std::optional<Logit> score, sink;

  bool takesSoftmax() const { return weighing <= attn::Weighing::Gated; }
  /// A call without V gets no output.
  Weighed weigh(const Row &row) const;
  /// What would overflow stays in fp32.
  double roundOrKeep(double x) const;
  /// Of one of the call's results that have a number, or a row, for each query.
  double &resultAt(Role result, const Row &row, int64_t column = 0) const {
    return doubleAt(
        call[result].at(row.sequence.index, row.head, row.sequence.q.start + row.query, column));
  }
  /// Stores a number or a row, if the call has that result.
  void store(Role result, const Row &row, ArrayRef<double> values) const;
  static void update(const Operand &tensor, function_ref<double(double)> change);

  using ForRows = std::function<void(function_ref<void(const Row &, const Weighed &)>)>;
  /// Each thread visits every key head of every sequence, with its share of the queries.
  void
  forKeyHeads(function_ref<void(const Sequence &, int64_t kvHead, const ForRows &)> visit) const;
  /// On several threads.
  void forEachRow(function_ref<void(const Row &, const Weighed &)> visit) const;

private:
  bool hasE4m3Weights;
  FaultCheck checkScore, checkSink;

  /// Sets `shares` and `weights` before they are divided, and gives the logit that stands for 1.
  double exponentiate(const Row &row, double ofSink, Weighed &result) const;
};

inline void addScaled(double *sums, double factor, const float *row, int64_t size) {
  for (int64_t i = 0; i < size; ++i)
    sums[i] += factor * row[i];
}

/// An array of one row.
Array arrayOf(int64_t columns, function_ref<double(int64_t)> element);

} // namespace attnc::sim

#endif
