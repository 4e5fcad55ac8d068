// The last kernel of a call for statistics. A warp looks at some rows of one head, and overwrites
// all that a row with a fault went into.
#include "lowering/schedule/guards/Repair.h"
#include "lowering/schedule/statistics/Statistics.h"

namespace attnc {
namespace {

using tile::kWarpThreads;

struct FaultyRows {
  KernelBuilder &b;
  const StatisticsWork &work;
  /// It was loaded without the bounds.
  const Sequence &sequence;
  Expr head;

  /// With NaN and a count past its list, or else as for a row that sees no key.
  void overwrite(const Expr &row, const Expr &isFault) const {
    Expr value = select(isFault, std::nan(""), b.f32(0));
    b.store(value, rowAddress(b, Role::Entropy, sequence, head, row),
            b.arg32(b.host[Role::Entropy].given()) > 0);
    Expr run = head / b.arg32(max(work.pooling.heads, 1));
    auto rowOf = [&](Role result) {
      HostOperand tensor = b.host[result];
      // The rows past a bound, or before the first sequence, may have no cell of their own.
      Expr cell =
          select(b.arg32(tensor.number()) > 0, row,
                 min(max(row, 0) / b.arg32(b.host[Quantity::PoolQ]), b.arg32(tensor.size(2) - 1)));
      return Pooling::resultRow(b, result, sequence, run, cell);
    };
    Expr k = b.arg32(b.host[Role::TopIndices].size(3));
    auto [count, hasCount] = rowOf(Role::TopCounts);
    b.store(select(isFault, k + 1, 0), count, hasCount);
    for (auto [result, element] : {std::pair(Role::Pooled, value), {Role::TopIndices, b.i32(-1)}}) {
      auto [address, hasRow] = rowOf(result);
      Expr columns = select(hasRow, b.arg32(b.host[result].size(3)), 0);
      auto fill = [&](const Expr &first) {
        Expr column = first + b.lanes();
        b.store(element, address + bytesAlong(b, b.host[result], 3, column), column < columns);
      };
      b.forRange(0, columns, {}, fill, kWarpThreads);
    }
  }

  /// The sequence's fault, if it has one.
  Expr causeOfSequence() const {
    Repair repair(b, work.program, work.faults, {});
    auto [cause, isIncomplete] = repair.findingsOf(sequence);
    // The bounds size the results.
    cause = Faults::either(cause, select(isIncomplete, b.i32(work.faults.ofBounds()), 0));
    return repair.orFallingStarts(cause);
  }

  /// One of so many `shares` of the rows.
  void check(const Expr &share, const Expr &shares) const {
    const Faults &faults = work.faults;
    Expr isSequence = sequence.index < b.arg32(b.host[Quantity::Batch]);
    Expr ofSequence = causeOfSequence();
    Expr first = select(equal(sequence.index, 0), -sequence.q.start, 0) + share * kWarpThreads;
    auto takeRows = [&] {
      Expr row = first + b.lanes(), isReal = row < sequence.q.length, cause = ofSequence + row * 0;
      if (work.program.isPacked())
        cause = select(row < 0, faults.ofStarts(attn::Axis::Q), cause);
      Expr isComputed = isReal & isSequence & equal(cause, 0);
      if (work.program.hasBlockLists())
        cause = Faults::either(cause, faults.ofLists(b, sequence, head, max(row, 0), isComputed));
      cause = select(isReal, cause, 0);
      Faults::record(b, cause, select(isSequence, sequence.index, -1));
      Expr base = b.load(rowAddress(b, Role::RowBases, sequence, head, row), isComputed, b.f32(0));
      Expr isFault = unequal(cause, 0) | isNan(base);
      forLanes(b, isFault | (isReal & ~isSequence), {},
               [&](const Lane &lane) { overwrite(first + lane.index, lane(isFault.i32()) > 0); });
      first = first + shares * kWarpThreads;
    };
    b.whileLoop({&first}, [&] { return first < sequence.q.length; }, takeRows);
  }
};

} // namespace

Kernel buildFaultKernel(ModuleOp module, const StatisticsWork &work, Formulas &host) {
  constexpr int64_t kRowsPerWarp = 256;
  KernelBuilder b(module, "faults", host);
  const Program &program = work.program;
  Host shares = max(ceilDiv(host[Quantity::QLen], kRowsPerWarp), 1), heads = host[Quantity::Heads];
  Host units = (host[Quantity::Batch] + (program.isPacked() ? 1 : 0)) * heads * shares;
  addWarpRole(b, "rows of a head", units, [&](const Expr &unit, const Expr &) {
    Expr column = unit / b.arg32(shares);
    Sequence sequence = Sequence::load(b, column / b.arg32(heads), program.storage().unbounded());
    FaultyRows{b, work, sequence, column % b.arg32(heads)}.check(unit % b.arg32(shares),
                                                                 b.arg32(shares));
  });
  return b.finish(Kernel::Stage::Attention, ceilDiv(units, kWarpsPerBlock), true);
}

} // namespace attnc
