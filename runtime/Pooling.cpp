#include "runtime/Pooling.h"

#include "runtime/Error.h"

namespace attnc {
namespace {

class PoolingReader {
public:
  PoolingReader(Call &call, bool isPacked) : call(call), isPacked(isPacked) {}

  /// `last` is the size of a fourth dimension, or -1 for any.
  Operand result(const attnc_tensor *from, const char *name, int32_t dtype,
                 std::optional<int64_t> last) const {
    int32_t rank = last ? 4 : 3;
    bool hasPackedRows =
        isPacked && call[Quantity::PoolQ] == 1 && from && readStruct(from, name).rank == rank - 1;
    rank -= hasPackedRows ? 1 : 0;
    Operand x = Operand::read(from, name, dtype, rank, call.purpose >= Call::Purpose::Reference);

    int64_t &heads = call[Quantity::PooledHeads];
    heads = heads ? heads : x.sizes[1];
    require(heads > 0 ? call[Quantity::Heads] % heads == 0 : call[Quantity::Heads] == 0, name,
            " has ", heads, " heads, which do not divide q's ", call[Quantity::Heads]);
    std::vector<int64_t> wanted = {call[Quantity::Batch], heads,
                                   blocks(Quantity::QLen, Quantity::PoolQ)};
    if (hasPackedRows)
      wanted = {call[Role::Q].sizes[2], heads};
    if (last)
      wanted.push_back(*last < 0 ? x.sizes[rank - 1] : *last);
    x.requireShape(wanted);
    if (hasPackedRows) {
      x.sizes = {1, x.sizes[1], x.sizes[0], x.sizes[2]};
      x.strides = {0, x.strides[1], x.strides[0], x.strides[2]};
      x.number = 1;
    }
    return call.purpose >= Call::Purpose::Reference ? x.written() : x;
  }

  int64_t blocks(Quantity length, Quantity block) const {
    return (call[length] + call[block] - 1) / call[block];
  }

private:
  Call &call;
  bool isPacked;
};

} // namespace

void readPooling(Call &call, const attnc_call &raw, bool isPacked) {
  require(raw.pool_q >= 0 && raw.pool_kv >= 0, "pool_q and pool_kv cannot be negative");
  require(!raw.top_indices == !raw.top_counts, "top_indices and top_counts go together");
  require(raw.entropy || raw.weights || raw.top_indices,
          "the call asks for none of entropy, weights and top_indices");
  call[Quantity::PoolQ] = std::clamp<int64_t>(raw.pool_q, 1, kLengthLimit);
  call[Quantity::PoolKv] = std::clamp<int64_t>(raw.pool_kv, 1, kLengthLimit);

  PoolingReader reader(call, isPacked);
  if (raw.weights)
    call[Role::Pooled] = reader.result(
        raw.weights, "weights", call.purpose == Call::Purpose::Reference ? ATTNC_F64 : ATTNC_F32,
        reader.blocks(Quantity::KvLen, Quantity::PoolKv));
  if (!raw.top_indices)
    return;
  const Operand &indices = call[Role::TopIndices] =
      reader.result(raw.top_indices, "top_indices", ATTNC_I32, -1);
  require(indices.sizes[3] < kLengthLimit, "top_indices has lists of ", indices.sizes[3],
          " blocks; the limit is below 2^30");
  call[Role::TopCounts] = reader.result(raw.top_counts, "top_counts", ATTNC_I32, std::nullopt);
}

} // namespace attnc
