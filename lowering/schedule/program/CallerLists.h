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
  /// -1 outside the list, and from its count on.
  Expr loadEntry(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &block,
                 const Expr &place, const Expr &isReal) const {
    Expr entry = b.loadInput(addressOf(b, indices, sequence, head, block) +
                                 bytesAlong(b, b.host[indices], 3, place),
                             isReal & within(place, b.arg32(length(b.host))), b.i32(-1));
    return select(place < loadCount(b, sequence, head, block, isReal), entry, -1);
  }
  Host length(Formulas &host) const { return host[indices].size(3); }

  /// Of both lists together.
  static Host totalLength(Formulas &host) {
    return host[Role::PartialIndices].size(3) + host[Role::FullIndices].size(3);
  }
  /// The heads that have lists of their own.
  static Host distinctHeads(Formulas &host) {
    Host heads = 1;
    for (Role role :
         {Role::PartialCounts, Role::PartialIndices, Role::FullCounts, Role::FullIndices}) {
      Host stride = host[role].stride(1);
      heads = max(heads, ((stride < 0) + (0 < stride)) * host[role].size(1));
    }
    return heads;
  }
};

constexpr std::array kCallerLists = {
    CallerList{Role::PartialCounts, Role::PartialIndices, kPartialBlock, "partial"},
    CallerList{Role::FullCounts, Role::FullIndices, kFullBlock, "full"}};

} // namespace attnc

#endif
