#include "simulator/Logit.h"

#include "dialect/attn/Dependence.h"

namespace attnc::sim {

Logit::Logit(Block &body, const Bundle &bundle, const Call &call, bool plain)
    : primal(body, attn::primalResultsOf(body), bundle, call, plain) {
  ValueRange results = body.back().getOperands();
  if (body.getNumArguments() > attn::kScore && results.size() > attn::primalResultsOf(body).size())
    byScore = std::make_unique<RowFunction>(body, results[attn::kSlope], bundle, call, plain);
  // Reads outside loops share one evaluation. One in a loop is evaluated for each step.
  SmallVector<Operation *> outsideLoops;
  auto addGroup = [&](ArrayRef<Operation *> ops) {
    SmallVector<Value> roots;
    std::vector<Read> reads;
    for (Operation *op : ops) {
      auto parameter =
          std::ranges::find(bundle.parameters, attn::parameterOf(op).getValue(), &Parameter::name);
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

void Logit::forEachTerm(const Row &row, const Array &scores, ArrayRef<Array> cotangents,
                        int64_t pairs, function_ref<void(int64_t, double, int64_t)> visit) const {
  for (const Group &group : groups) {
    group.function.forEachStep(row, scores, cotangents, [&](const std::vector<Array> &values) {
      for (const Read &read : group.reads) {
        SmallVector<const Array *> indices(
            llvm::make_pointer_range(ArrayRef(values).slice(read.slope + 1, read.rank)));
        for (int64_t i = 0; i < pairs; ++i)
          if (int64_t address = elementAddress(*read.derivative, indices, i))
            visit(i, real(values[read.slope].at(0, i)), address);
      }
    });
  }
}

void Logit::addGradients(const Row &row, const Array &scores, ArrayRef<Array> cotangents,
                         ArrayRef<double> factors) const {
  forEachTerm(row, scores, cotangents, std::ssize(factors),
              [&](int64_t i, double slope, int64_t address) {
                if (factors[i] != 0)
                  doubleAt(address) += factors[i] * slope;
              });
}

void Logit::addTangents(const Row &row, const Array &scores, ArrayRef<Array> cotangents,
                        MutableArrayRef<double> sums) const {
  forEachTerm(row, scores, cotangents, std::ssize(sums),
              [&](int64_t i, double slope, int64_t address) {
                if (auto tangent = loadAs<float>(pointerTo(address)); tangent != 0)
                  sums[i] += tangent * slope;
              });
}

} // namespace attnc::sim
