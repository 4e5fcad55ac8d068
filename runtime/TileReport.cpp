// Reads a plan's tile classes back from the device.
#include "runtime/Arrangement.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "runtime/Module.h"

#include <set>
#include <span>
#include <utility>

namespace attnc {
namespace {

std::vector<char> download(Device &device, int64_t address, int64_t bytes, void *stream) {
  std::vector<char> copy(bytes);
  if (bytes > 0)
    device.copy(copy.data(), pointerTo(address), bytes, stream);
  return copy;
}

std::vector<int32_t> downloadIntegers(Device &device, const Operand &list, void *stream) {
  std::vector<int32_t> entries(list.sizes[0]);
  if (entries.empty())
    return entries;
  int64_t last = list.at(list.sizes[0] - 1), low = std::min(list.address, last);
  std::vector<char> copy = download(device, low, std::abs(last - list.address) + 4, stream);
  for (int64_t i = 0; i < list.sizes[0]; ++i)
    entries[i] = loadAs<int32_t>(&copy[list.at(i) - low]);
  return entries;
}

/// The call's bounds on their lengths do not cut them.
std::vector<RowSpan> sequencesOf(Device &device, const Call &call, Role matrix, Role starts) {
  int64_t total = call[matrix].sizes[2];
  std::vector<RowSpan> spans(call[Quantity::Batch], {0, total});
  bool isPaged = matrix == Role::K && call[Role::KvLens].given;
  std::vector<int32_t> entries =
      downloadIntegers(device, call[isPaged ? Role::KvLens : starts], call.stream);
  for (size_t b = 0; b < spans.size() && !entries.empty(); ++b)
    spans[b] = isPaged ? RowSpan{0, std::max(entries[b], 0)}
                       : RowSpan::between(entries[b], entries[b + 1], total, total);
  return spans;
}

/// The caller's lists for each query, on the host.
class ListCopies {
public:
  ListCopies(Device &device, const Call &call) : call(call) {
    for (auto [copy, role] : {std::pair(tensors.data(), Role::PartialCounts),
                              {&tensors[1], Role::PartialIndices},
                              {&tensors[2], Role::FullCounts},
                              {&tensors[3], Role::FullIndices}}) {
      Operand &x = copy->first = call[role];
      if (x.isEmpty())
        continue;
      int64_t low = x.address, high = x.address + 4;
      for (size_t i = 0; i < x.sizes.size(); ++i)
        (x.strides[i] < 0 ? low : high) += (x.sizes[i] - 1) * x.strides[i];
      copy->second = download(device, low, high - low, call.stream);
      x.address += addressOf(copy->second.data()) - low;
    }
  }

  void forEachBlock(int64_t sequence, const RowSpan &queries, int64_t head, int64_t query,
                    auto visit) const {
    auto entryOf = [&](const Operand &x, int64_t place) -> int64_t {
      return loadAs<int32_t>(pointerTo(x.at(sequence, head * x.sizes[1] / call[Quantity::Heads],
                                            query + x.number * queries.start, place)));
    };
    for (size_t list : {0, 2}) {
      const Operand &counts = tensors[list].first, &indices = tensors[list + 1].first;
      int64_t count = counts.given ? std::min(entryOf(counts, 0), indices.sizes[3]) : 0;
      for (int64_t place = 0; place < count; ++place)
        visit(entryOf(indices, place));
    }
  }

private:
  const Call &call;
  std::array<std::pair<Operand, std::vector<char>>, 4> tensors;
};

/// Visits a row's tiles in runs of one class, perhaps without the empty ones. A row that is too
/// short for two bits a tile holds runs already, as lowering/schedule/work/TileRuns.h lays out.
void forEachRun(std::span<const char> row, bool holdsRuns, int64_t tiles, auto visit) {
  if (!holdsRuns) {
    for (int64_t tile = 0; tile < tiles; ++tile)
      visit(tile, 1, row[tile / 4] >> (tile % 4 * 2) & 3);
    return;
  }
  auto word = [&](int64_t index) -> int64_t { return loadAs<int32_t>(&row[4 * index]); };
  // The caller's plan may be stale.
  int64_t end = 0, pairs = std::ssize(row) / 8;
  for (int64_t run = 1; run < pairs && run <= word(0); ++run) {
    int64_t first = std::clamp(word(2 * run) >> 1, end, tiles);
    end = std::clamp(first + word(2 * run + 1), first, tiles);
    visit(first, end - first, word(2 * run) & 1 ? ATTNC_TILE_PARTIAL : ATTNC_TILE_FULL);
  }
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
  // A plan of lists for each query has no tables, so the lists themselves are read.
  std::optional<ListCopies> lists;
  if (headTables == 0 && bundle->problem.listBlockQ == 1) {
    lists.emplace(*device, call);
    headTables = heads;
    planned = false;
  }
  int64_t batchTables = prepared.values[shape.batchTables];
  int64_t rows = prepared.values[shape.rows], rowBytes = prepared.values[shape.rowBytes];
  int64_t classBytes = planned ? 1 : 0;
  for (int64_t factor : {headTables, batchTables, rows, rowBytes})
    classBytes = combine(Formula::Kind::Multiply, classBytes, factor);
  if (classBytes < 0 || classBytes > prepared.planBytes())
    fail(ATTNC_INVALID_BUNDLE, "the bundle is damaged: its classes do not fit its plan");
  std::vector<char> classes =
      download(*device, call[Quantity::PlanAddress], classBytes, call.stream);
  auto allQueries = sequencesOf(*device, call, Role::Q, Role::QStarts);
  auto allKeys = sequencesOf(*device, call, Role::K, Role::KvStarts);

  auto [blockM, blockN, stages, warps] = prepared.variant.tiles;
  bool holdsRuns = rowBytes < (call[Quantity::KvLen] + 4 * int64_t{blockN} - 1) / blockN / 4;
  std::array<int64_t, 4> counts{};
  report = {.struct_size = report.struct_size,
            .classes = report.classes,
            .class_capacity = report.class_capacity,
            .sequence = report.sequence,
            .head = report.head,
            .block_m = blockM,
            .block_n = blockN};
  for (int64_t b = 0; b < batch; ++b) {
    ArrangedSequence sequence(call, prepared.variant.order, b, allQueries[b], allKeys[b]);
    const RowSpan &queries = sequence.queries, &keys = sequence.keys;
    if (b == report.sequence)
      sequence.describe(report);
    int64_t qTiles = (queries.length + blockM - 1) / blockM;
    int64_t kvTiles = (keys.length + blockN - 1) / blockN;
    int64_t firstRow = bundle->problem.packed ? queries.start / blockM + b
                                              : b % std::max<int64_t>(batchTables, 1) * rows;
    for (int64_t table = 0; table < headTables; ++table) {
      bool wanted = report.classes && b == report.sequence && table == report.head % headTables;
      require(!wanted || std::cmp_greater_equal(report.class_capacity, qTiles * kvTiles),
              "classes needs room for ", qTiles * kvTiles, " tiles");
      if (wanted)
        std::fill_n(report.classes, qTiles * kvTiles, ATTNC_TILE_EMPTY);
      counts[ATTNC_TILE_EMPTY] += qTiles * kvTiles * (heads / headTables);
      for (int64_t row = 0; row < qTiles; ++row) {
        auto add = [&](int64_t first, int64_t count, int kind) {
          counts[ATTNC_TILE_EMPTY] -= count * (heads / headTables);
          counts[kind] += count * (heads / headTables);
          if (wanted)
            std::fill_n(report.classes + row * kvTiles + first, count, kind);
        };
        if (lists) {
          int64_t size = bundle->problem.listBlockKv;
          std::set<int64_t> tiles;
          auto addBlock = [&](int64_t block) {
            if (block < 0 || block * size >= keys.length)
              return;
            for (int64_t tile = block * size / blockN;
                 tile * blockN < std::min((block + 1) * size, keys.length); ++tile)
              if (tiles.insert(tile).second)
                add(tile, 1, ATTNC_TILE_PARTIAL);
          };
          for (int64_t query = row * blockM; query < std::min((row + 1) * blockM, queries.length);
               ++query)
            lists->forEachBlock(b, queries, table, query, addBlock);
          continue;
        }
        if (!planned) {
          add(0, kvTiles, ATTNC_TILE_FULL);
          continue;
        }
        int64_t offset = (table * batchTables * rows + firstRow + row) * rowBytes;
        if (offset < 0 || rowBytes < 0 || offset + rowBytes > classBytes)
          fail(ATTNC_INVALID_BUNDLE, "the bundle is damaged: its plan has too few rows");
        forEachRun(std::span(classes).subspan(offset, rowBytes), holdsRuns, kvTiles, add);
      }
    }
  }
  report.empty = counts[ATTNC_TILE_EMPTY];
  report.full = counts[ATTNC_TILE_FULL];
  report.partial = counts[ATTNC_TILE_PARTIAL];
  writeStruct(result, report, "report");
}

} // namespace attnc
