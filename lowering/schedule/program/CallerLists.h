// The caller's block lists, as kernels read them.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_CALLERLISTS_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_CALLERLISTS_H

#include "lowering/passes/Passes.h"
#include "lowering/schedule/program/Matrices.h"

namespace attnc {

struct CallerList {
  Role counts, indices;
  BlockClass kind;
  const char *name;

  /// Of either tensor, at a query head and a block of the sequence's queries.
  static Expr addressOf(KernelBuilder &b, Role tensor, const Sequence &sequence, const Expr &head,
                        const Expr &block) {
    HostOperand list = b.host[tensor];
    // The number of a list is 1 if it is packed as the queries are.
    return b.arg64(list.address()) + bytesAlong(b, list, 0, sequence.index) +
           bytesAlong(b, list, 1, head / b.arg32(max(b.host[Quantity::Heads] / list.size(1), 1))) +
           bytesAlong(b, list, 2, block + sequence.q.start * b.arg32(list.number()));
  }
  /// As the caller gave it, and 0 without this list.
  Expr loadCount(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &block,
                 const Expr &isReal) const {
    return b.loadInput(addressOf(b, counts, sequence, head, block),
                       isReal & (block < b.arg32(b.host[counts].size(2))), b.i32(0));
  }
  Host length(Formulas &host) const { return host[indices].size(3); }
};

constexpr std::array kCallerLists = {
    CallerList{Role::PartialCounts, Role::PartialIndices, kPartialBlock, "partial"},
    CallerList{Role::FullCounts, Role::FullIndices, kFullBlock, "full"}};

} // namespace attnc

#endif
