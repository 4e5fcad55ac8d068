// Compares a call's results with the references.
#ifndef ATTNC_SIMULATOR_JUDGE_H
#define ATTNC_SIMULATOR_JUDGE_H

#include "simulator/Findings.h"
#include "simulator/Reference.h"

namespace attnc::sim {

/// attnc/simulator.h describes its steps. They throw Error.
class Judge {
public:
  /// `program` is as parsed, and differentiated if the bundle has a backward pass.
  Judge(mlir::ModuleOp program, const Bundle &bundle, const attnc_judge_options &options);

  void expect(const attnc_call *raw);
  void add(const attnc_call *raw);
  Findings finish() { return std::exchange(findings, {}); }

private:
  /// For each attnc_reference_kind.
  template <typename T>
  using ByKind = std::vector<T>;
  struct Rows {
    std::vector<RowPlace> places;
    ByKind<std::vector<RowResult>> results;
  };

  mlir::ModuleOp program;
  const Bundle &bundle;
  attnc_judge_options options;
  Rows sample;
  /// The rows outside the sample, and their truth if it was affordable.
  std::vector<RowPlace> others;
  std::vector<RowResult> truthOfOthers;
  /// dQ, dK, dV and those of the learned parameters, in C order.
  ByKind<std::vector<std::vector<double>>> gradients;
  /// The sizes of all the results that are expected.
  std::vector<std::array<int64_t, 4>> shapes;
  Findings findings;

  Rows compute(const Call &call, std::vector<RowPlace> places) const;
  Findings::Result &resultNamed(const std::string &name,
                                const std::array<const char *, 4> &dimensions, double factor);
  void record(Findings::Result &result, double value, const Errors::Index &index, bool isExact,
              llvm::function_ref<double(int32_t kind)> reference) const;
  void addRows(const Call &call, const Rows &rows);
  /// The attnc_reference_kind that the verdict measures against.
  int32_t truthKind() const;
  void addRowsThatAreNotFinite(const Call &call);
  void searchOthers(const Call &call);
  void addGrossRows(const Call &call, llvm::ArrayRef<RowPlace> places,
                    llvm::ArrayRef<RowResult> truths);
  void addGradients(Call &call);
};

} // namespace attnc::sim

#endif
