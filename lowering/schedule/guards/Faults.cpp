#include "lowering/schedule/guards/Faults.h"

#include "lowering/schedule/program/CallerLists.h"
#include "runtime/Error.h"

namespace attnc {

Faults::Faults(const Program &program, const Program *audit, Variant &variant)
    : audit(audit), program(program), causes(variant.causes) {
  // These come first, since the audit has numbered them.
  if (audit)
    for (Attribute message : findOp<attn::FaultsOp>(audit->module).getMessages())
      causes.push_back(cast<StringAttr>(message).str());
}

bool Faults::dependOnScores() const {
  return audit && attn::Dependence(*audit->faults)
                      .any(resultsOf(audit->faults)[attn::kOfScore], attn::Dependence::OnScore);
}

Expr Faults::ofPairs(KernelBuilder &b, const Site &site, const Expr &q, const Expr &kv,
                     const Expr &scores) const {
  Exprs inputs = {site.sequence.index, site.head, q, kv};
  SmallVector<size_t> results = {attn::kOfMask, attn::kOfSink};
  if (!scores.isNull()) {
    inputs.push_back(scores);
    results = {attn::kOfScore};
  } else if (!dependOnScores()) {
    results.push_back(attn::kOfScore);
  }
  return map(inputs,
             [&](ArrayRef<Expr> v) {
               Inliner function(b, *audit, audit->faults, site, v);
               Expr cause = b.i32(0);
               for (size_t result : results)
                 cause = max(cause, function.result(result));
               return Exprs{cause};
             })
      .front();
}

int64_t Faults::causeOf(const std::string &message) const {
  int64_t index = llvm::find(causes, message) - causes.begin();
  if (index == std::ssize(causes))
    causes.push_back(message);
  return index + 1;
}

int64_t Faults::ofStarts(attn::Axis axis) const {
  return causeOf(
      ("cu_seqlens_" + stringifyAxis(axis) + " must rise from 0 to at most the number of rows")
          .str());
}

Expr Faults::ofSequence(KernelBuilder &b, const Sequence &sequence) const {
  Expr cause = b.i32(0), isReal = sequence.index < b.arg32(b.host[Quantity::Batch]);
  auto check = [&](const Expr &fails, int64_t which) { cause = select(fails, which, cause); };
  for (attn::Axis axis : {attn::Axis::Q, attn::Axis::Kv}) {
    AxisRoles roles = AxisRoles::of(axis);
    const Extent &extent = sequence.along(axis);
    auto entry = [&](Role vector, int64_t step) {
      return loadEntry(b, vector, sequence.index + step, isReal, b.i32(0));
    };
    if (program.storage().packs(axis))
      check(unequal(entry(roles.starts, 0), extent.start) |
                unequal(entry(roles.starts, 1), extent.start + extent.tokens()),
            ofStarts(axis));
    else if (axis == attn::Axis::Kv && program.isPaged())
      check(unequal(entry(Role::KvLens, 0), extent.tokens()),
            causeOf("kv_lens must be from 0 to the number of keys that page_table has room for"));

    std::string name = stringifyAxis(axis).str();
    check(~within(loadPosition(b, roles.offset, sequence.index),
                  attn::kPositionLimit - extent.tokens()),
          causeOf(name + "_offset must not be negative, and with the length must stay below 2^30"));
    check(~within(loadPosition(b, roles.whole, sequence.index), attn::kPositionLimit),
          causeOf(name + "_whole_len must be from 0 to below 2^30"));
  }
  return select(isReal, cause, 0);
}

Expr Faults::ofLists(KernelBuilder &b, const Sequence &sequence, const Expr &head, const Expr &row,
                     const Expr &isReal) const {
  Expr cause = b.i32(0), block = row / attn::ProblemOp(program.problem).getListBlockAttr()[0];
  for (const CallerList &list : kCallerLists)
    cause = select(
        list.loadCount(b, sequence, head, block, isReal) > b.arg32(list.length(b.host)),
        causeOf(concat(list.name, "_counts exceeds the length of ", list.name, "_indices")), cause);
  return cause;
}

void Faults::record(KernelBuilder &b, const Expr &cause, const Expr &sequence) {
  b.store(cause.i64() << 32 | (sequence.i64() & UINT32_MAX), {b, tile::FaultWordOp::create(b)},
          unequal(cause, 0));
}

void Faults::poison(KernelBuilder &b, ArrayRef<Role> results, const Sequence &sequence,
                    const Expr &head, const Expr &row) const {
  SmallVector<Role> all(results);
  if (program.givesMaxScores() && llvm::is_contained(results, Role::Lse))
    all.push_back(Role::MaxScores);
  for (Role result : all) {
    Expr address = rowAddress(b, result, sequence, head, row);
    if (isRowValue(result)) {
      b.store(b.f32(std::nan("")), address, b.arg32(b.host[result].given()) > 0);
      continue;
    }
    // All ones are NaN in every float type.
    int64_t words = columnsOf(program, result) * program.elementBytes() / 8;
    Expr word = b.lanesFor(words);
    b.store(b.i64(-1), address + (word * 8).i64(), word < words);
  }
}

} // namespace attnc
