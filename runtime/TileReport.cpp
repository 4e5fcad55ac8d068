// Reads a plan's tile classes back from the device.
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "runtime/Module.h"

#include <utility>

namespace attnc {
namespace {

std::vector<char> download(Device &device, int64_t address, int64_t bytes, void *stream) {
  std::vector<char> copy(bytes);
  if (bytes > 0)
    device.copy(copy.data(), pointerTo(address), bytes, stream);
  return copy;
}

std::vector<RowSpan> sequencesOf(Device &device, const Call &call, Role matrix, Role starts,
                                 Quantity longest) {
  int64_t batch = call[Quantity::Batch];
  std::vector<RowSpan> spans(batch, {0, call[longest]});
  const Operand &table = call[starts];
  if (!table.given)
    return spans;
  int64_t low = std::min(table.at(0), table.at(batch));
  std::vector<char> copy =
      download(device, low, std::abs(batch * table.strides[0]) + 4, call.stream);
  auto entry = [&](int64_t b) { return loadAs<int32_t>(&copy[table.at(b) - low]); };
  for (int64_t b = 0; b < batch; ++b)
    spans[b] = RowSpan::between(entry(b), entry(b + 1), call[matrix].sizes[2], call[longest]);
  return spans;
}

} // namespace

void Module::reportTiles(const attnc_call *raw, attnc_tile_report *result) const {
  attnc_tile_report report = readStruct(result, "report");
  Prepared prepared = prepare(raw, Call::Purpose::Plan);
  const Call &call = prepared.call;
  const PlanShape &shape = prepared.variant.plan;
  bool planned = prepared.planBytes() > 0;
  require(call.plan || !planned, "the call has no plan");
  checkPlan(prepared);
  int64_t batch = call[Quantity::Batch], heads = call[Quantity::Heads];
  require(!report.classes || (report.sequence >= 0 && report.sequence < batch && report.head >= 0 &&
                              report.head < heads),
          "the call has no sequence ", report.sequence, " with a head ", report.head);

  int64_t headTables = planned ? prepared.values[shape.headTables] : 1;
  int64_t batchTables = prepared.values[shape.batchTables];
  int64_t rows = prepared.values[shape.rows], rowBytes = prepared.values[shape.rowBytes];
  std::vector<char> classes =
      download(*device, call[Quantity::PlanAddress],
               planned ? headTables * batchTables * rows * rowBytes : 0, call.stream);
  auto queries = sequencesOf(*device, call, Role::Q, Role::QStarts, Quantity::QLen);
  auto keys = sequencesOf(*device, call, Role::K, Role::KvStarts, Quantity::KvLen);

  auto [blockM, blockN, stages, warps] = prepared.variant.tiles;
  std::array<int64_t, 4> counts{};
  for (int64_t b = 0; b < batch; ++b) {
    int64_t qTiles = (queries[b].length + blockM - 1) / blockM;
    int64_t kvTiles = (keys[b].length + blockN - 1) / blockN;
    int64_t firstRow = bundle->problem.packed ? queries[b].start / blockM + b
                                              : b % std::max<int64_t>(batchTables, 1) * rows;
    for (int64_t table = 0; table < headTables; ++table) {
      bool wanted = report.classes && b == report.sequence && table == report.head % headTables;
      require(!wanted || std::cmp_greater_equal(report.class_capacity, qTiles * kvTiles),
              "classes needs room for ", qTiles * kvTiles, " tiles");
      for (int64_t tile = 0; tile < qTiles * kvTiles; ++tile) {
        int64_t row = table * batchTables * rows + firstRow + tile / kvTiles,
                column = tile % kvTiles;
        int bits = planned ? classes.at(row * rowBytes + column / 4) >> (column % 4 * 2) & 3
                           : ATTNC_TILE_FULL;
        counts[bits] += heads / headTables;
        if (wanted)
          report.classes[tile] = bits;
      }
    }
  }
  report.empty = counts[ATTNC_TILE_EMPTY];
  report.full = counts[ATTNC_TILE_FULL];
  report.partial = counts[ATTNC_TILE_PARTIAL];
  writeStruct(result, report, "report");
}

} // namespace attnc
