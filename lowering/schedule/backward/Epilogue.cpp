#include "lowering/schedule/backward/Epilogue.h"

namespace attnc {

void storeGradients(KernelBuilder &b, const BackwardWork &work, const WorkItem &item,
                    const Expr &firstRow, const Expr &slice, const std::array<Expr, 2> &sums,
                    Value staging) {
  Expr head = headOf(item, work.pass.axis);
  auto sumsOf = [&](const GradientSums &of) { return sums[of.gradient == Role::DV ? 1 : 0]; };
  auto storeParts = [&] {
    for (const GradientSums &of : work.parts)
      of.store(b, sumsOf(of),
               of.addressOf(b, item.sequence, head, firstRow, item.part) +
                   (slice * (of.slices.width / tile::kSumsBlock * tile::kSumsBlockBytes)).i64());
  };
  b.when(b.arg32(work.splits.count) > 1, {}, storeParts, [&] {
    for (const GradientSums &of : work.parts)
      storeGradient(b, work.program, of.gradient, item.sequence, head, firstRow, of.slices, slice,
                    sumsOf(of), staging);
  });
}

} // namespace attnc
