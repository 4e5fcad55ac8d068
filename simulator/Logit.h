// A score or a sink for the reference, with the derivatives by its learned reads.
#ifndef ATTNC_SIMULATOR_LOGIT_H
#define ATTNC_SIMULATOR_LOGIT_H

#include "runtime/Dtype.h"
#include "simulator/RowFunction.h"

namespace attnc::sim {

/// `cotangents` are for a score whose weighing is not the softmax, and otherwise empty.
class Logit {
public:
  Logit(Block &body, const Bundle &bundle, const Call &call, bool plain);

  /// As attn::primalResultsOf.
  std::vector<Array> results(const Row &row, const Array &scores = {}) const {
    return primal(row, scores);
  }
  /// By the score, once it is differentiated.
  Array slope(const Row &row, const Array &scores, ArrayRef<Array> cotangents) const {
    return (*byScore)(row, scores, cotangents).front();
  }
  /// Adds each slope, times its pair's factor, to the call's gradients.
  void addGradients(const Row &row, const Array &scores, ArrayRef<Array> cotangents,
                    ArrayRef<double> factors) const;
  /// Adds each slope, times the tangent of what was read, to its pair's sum.
  void addTangents(const Row &row, const Array &scores, ArrayRef<Array> cotangents,
                   MutableArrayRef<double> sums) const;

private:
  struct Read {
    const Operand *derivative;
    /// Among its group's values, where its indices follow.
    size_t slope, rank;
  };
  struct Group {
    std::vector<Read> reads;
    RowFunction function;
  };
  RowFunction primal;
  std::unique_ptr<RowFunction> byScore;
  std::vector<Group> groups;

  /// `address` is that of the element's gradient or tangent.
  void forEachTerm(const Row &row, const Array &scores, ArrayRef<Array> cotangents, int64_t pairs,
                   function_ref<void(int64_t pair, double slope, int64_t address)> visit) const;
};

inline double &doubleAt(int64_t address) { return *reinterpret_cast<double *>(pointerTo(address)); }

} // namespace attnc::sim

#endif
