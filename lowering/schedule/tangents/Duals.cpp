#include "lowering/schedule/tangents/Duals.h"

#include "lowering/schedule/program/Matrices.h"

#include <numbers>

namespace attnc {

/// What stands still adds nothing, even with an infinite slope.
static Expr termOf(const Expr &slope, const Expr &tangent) {
  if (std::isfinite(slope.asConstantFloat().value_or(HUGE_VAL)))
    return slope * tangent;
  return select(equal(tangent, 0), 0, slope * tangent);
}

static Expr loadTangent(KernelBuilder &b, const Program &program, Operation *read,
                        ArrayRef<Expr> operands) {
  HostOperand tensor = b.host.gradient(program.parameterIndex(attn::parameterOf(read).getValue()));
  Expr address = b.arg64(tensor.address());
  Expr isInside = operands.empty() ? b.boolean(true) : operands.consume_front();
  for (auto [dimension, index] : llvm::enumerate(operands))
    address = address + index * b.arg64(tensor.stride(static_cast<int64_t>(dimension)));
  return b.loadInput(address, isInside, b.f32(0));
}

/// `sum`, and the terms of the function's learned reads.
static Expr withLearned(KernelBuilder &b, const Program &program, Block *body, Inliner &function,
                        Expr sum) {
  for (Operation *read : learnedReadsOf(body)) {
    auto add = [&](Inliner &atStep, double) {
      sum = sum + termOf(atStep.result(attn::slopeOf(read).value_or(0)),
                         loadTangent(b, program, read, atStep.values(read->getOperands())));
    };
    forEachStep(b, function, read, add, {&sum});
  }
  return sum;
}

Exprs Duals::ofScore(KernelBuilder &b, const Program &program, Inliner &score,
                     const Expr &dProduct) {
  Expr first = score.result(), last = score.lastResult();
  Expr dScore = dProduct * inputScaleOf(b, program);
  auto tangentOf = [&](double ofFirst, double ofLast) {
    Inliner seeded = score;
    seeded.assumeCotangents({b.f32(ofFirst), b.f32(ofLast)});
    return withLearned(b, program, program.score, seeded,
                       termOf(seeded.result(attn::kSlope), dScore));
  };
  Expr dLast = tangentOf(0, 1);
  return {first, last, program.hasTwoResults() ? tangentOf(1, 0) : dLast, dLast};
}

TangentRows::TangentRows(KernelBuilder &b, const Program &program, const Site &site,
                         const Expr &row, const Expr &total, const Expr &moment,
                         const Expr &largest) {
  const Sequence &sequence = site.sequence;
  Expr sink = Logits::sink(b, program, site, site.head, row);
  // The rows after a packed batch's last sequence have no sink.
  if (!sink.isNull())
    sink = select(sequence.index < b.arg32(b.host[Quantity::Batch]), sink, -HUGE_VAL);
  Softmax::Result result = Softmax::ofRowSums(b, total, largest, sink);
  normaliser = result.normaliser;
  lse = result.lse;
  dLse = moment * normaliser;
  if (learnedReadsOf(program.sink).empty())
    return;
  Exprs dSink = map({sequence.index, site.head, clampPosition(sequence.q.offset + row)},
                    [&](ArrayRef<Expr> v) {
                      Inliner function(b, program, program.sink, site, v);
                      return Exprs{withLearned(b, program, program.sink, function, b.f32(0))};
                    });
  Expr share = approximate<math::Exp2Op>(min(sink - lse, 0) * std::numbers::log2e);
  dLse = dLse + select(equal(sink, -HUGE_VAL), 0, share * dSink[0]);
}

void TangentRows::storeLse(KernelBuilder &b, const Site &site, const Expr &row,
                           const Expr &isReal) const {
  for (auto [result, value] : {std::pair(Role::Lse, lse), {Role::DLse, dLse}})
    b.store(value, rowAddress(b, result, site.sequence, site.head, row),
            isReal & (b.arg32(b.host[result].given()) > 0));
}

} // namespace attnc
