#include "runtime/Error.h"
#include "simulator/Reference.h"
#include "simulator/RowAttention.h"

#include <mutex>

namespace attnc::sim {
namespace {

class Statistics : RowAttention {
public:
  using RowAttention::RowAttention;

  void compute() const {
    const Operand &pooled = call[Role::Pooled];
    for (Role result : {Role::Entropy, Role::Pooled})
      update(call[result], [](double) { return 0; });
    std::mutex adding;
    forEachRow([&](const Row &row, const Weighed &weighed) {
      const Sequence &sequence = row.sequence;
      require(sequence.q.length <= call[Quantity::QLen] &&
                  sequence.kv.length <= call[Quantity::KvLen],
              "sequence ", sequence.index, " is longer than max_q_len or max_kv_len");
      auto termOf = [](double share) { return share == 0 ? 0 : -share * std::log(share); };
      double entropy = termOf(weighed.sinkShare);
      for (double share : weighed.shares)
        entropy += termOf(share);
      store(Role::Entropy, row, entropy);
      if (!pooled.given)
        return;

      int64_t run = row.head / (call[Quantity::Heads] / call[Quantity::PooledHeads]);
      int64_t cell = row.query / call[Quantity::PoolQ] + pooled.number * sequence.q.start;
      std::scoped_lock lock(adding);
      for (auto [key, weight] : llvm::zip(row.keys, weighed.weights))
        doubleAt(pooled.at(sequence.index, run, cell, key / call[Quantity::PoolKv])) += weight;
    });
  }
};

} // namespace

void computeStatistics(ModuleOp program, const Bundle &bundle, const Call &call, int32_t kind) {
  if (call[Role::TopIndices].given)
    fail(ATTNC_UNSUPPORTED, "the reference chooses no keys, since sums that are nearly equal may "
                            "fall either way; ask it for the weights");
  Statistics(program, bundle, call, kind & ATTNC_REFERENCE_PLAIN).compute();
}

} // namespace attnc::sim
