#include "lowering/schedule/guards/IndexChecks.h"

#include "lowering/schedule/work/TileSearch.h"

namespace attnc {
namespace {

using tile::Combiner;

/// A warp evaluates an undecided tile in a few steps of some rows.
constexpr Tiles kTiles{32, 128};
constexpr int64_t kRowsPerStep = 4;

class IndexChecks {
public:
  IndexChecks(KernelBuilder &b, const Faults &faults, const Plan &plan)
      : b(b), faults(faults), audit(*faults.audit), plan(plan), bounds{audit, plan} {}

  /// `count` tiles of a row of them, from `firstTile` on.
  void check(const Expr &row, const Expr &firstTile, const Expr &count) const {
    inRow(row, [&](const TilePlace &place, const Expr &tiles) {
      Expr column = firstTile + b.lanes(), live = (b.lanes() < count) & (column < tiles);
      Expr mayFail = live & bounds.of(b, place, row, column, live)[1];
      Expr left = b.ballot(mayFail);
      b.whileLoop(
          {&left}, [&] { return unequal(left, 0); },
          [&] {
            checkTile(place, (firstTile + emit<math::CountTrailingZerosOp>(left)) * kTiles.blockN);
            left = left & (left - 1);
          });
    });
  }

  /// The same for many tiles, in whole ranges.
  void search(const TileSearch &ranges, const Expr &row, const Expr &firstTile,
              const Expr &count) const {
    inRow(row, [&](const TilePlace &place, const Expr &tiles) {
      auto undecided = [&](const Expr &tile) { checkTile(place, tile * kTiles.blockN); };
      ranges.search(b, place, row, firstTile, min(firstTile + count, tiles), {{}, undecided});
    });
  }

private:
  KernelBuilder &b;
  const Faults &faults;
  const Program &audit;
  const Plan &plan;
  TileBounds bounds;

  void inRow(const Expr &row, function_ref<void(const TilePlace &, const Expr &tiles)> body) const {
    TilePlace place = bounds.locate(b, plan.outer, row);
    const Sequence &sequence = place.tile.sequence;
    Expr isChecked = (place.tile.rows > 0) & (sequence.index < b.arg32(b.host[Quantity::Batch]));
    // The slow path has checked such a sequence.
    if (audit.isPacked() || audit.isPaged())
      isChecked = isChecked &
                  ~Sequence::load(b, sequence.index, audit.storage().unbounded()).exceedsBounds(b);
    b.when(isChecked, {}, [&] { body(place, ceilDiv(sequence.kv.length, kTiles.blockN)); });
  }

  void checkTile(const TilePlace &place, const Expr &firstKey) const {
    const Site &site = place.site;
    const Sequence &sequence = site.sequence;
    Expr keys = positionsAcross(sequence.kv.offset + firstKey, b.lanes(kTiles.blockN),
                                sequence.kv.length - firstKey);
    auto checkRows = [&](const Expr &first) {
      Expr steps = b.iota(tile::Index::Row, kRowsPerStep, b.lanesLayout());
      Expr rows = positionsAcross(place.tile.firstRow, first + steps, place.tile.rows);
      Expr causes = faults.ofPairs(b, site, sequence.q.offset + rows, keys);
      b.when(b.any(causes > 0), {}, [&] {
        b.forRange(0, kRowsPerStep, {}, [&](const Expr &step) {
          Expr cause = b.reduce(Combiner::Max, select(equal(steps, step), causes, 0));
          Expr row = positionsAcross(place.tile.firstRow, first + step, place.tile.rows);
          Faults::record(b, cause, sequence.index);
          b.when(cause > 0, {}, [&] { poison(site, row); });
        });
      });
    };
    b.forRange(0, place.tile.rows, {}, checkRows, kRowsPerStep);
  }

  /// In all the sequences and heads that the table stands for.
  void poison(const Site &site, const Expr &row) const {
    Host sequences = audit.isPacked() ? 1 : b.host[Quantity::Batch] / plan.batchTables;
    Sequence sequence = site.sequence;
    b.forRange(0, b.arg32(sequences), {}, [&](const Expr &step) {
      sequence.index = site.sequence.index + step;
      b.forRange(
          site.head, site.head + b.arg32(b.host[Quantity::Heads] / plan.headTables), {},
          [&](const Expr &head) { faults.poison(b, faults.checkedResults, sequence, head, row); });
    });
  }
};

Kernel buildTileChecks(ModuleOp module, const Faults &faults, const Plan &plan,
                       const Host &isNeeded, Formulas &host) {
  KernelBuilder b(module, "check_indices", host);
  b.kernel.setResidents(2);
  Host rows = plan.tables() * plan.rows, tiles = plan.keyTiles(host);
  Host share = max(min(rows * tiles / residentWarps(host), tile::kWarpThreads), 1);
  Host shares = ceilDiv(tiles, share);
  addWarpRole(b, "tiles of a row", rows * shares, [&](const Expr &unit, const Expr &) {
    IndexChecks(b, faults, plan)
        .check(unit / b.arg32(shares), unit % b.arg32(shares) * b.arg32(share), b.arg32(share));
  });
  return b.finish(Kernel::Stage::Attention, ceilDiv(rows * shares * isNeeded, kWarpsPerBlock),
                  true);
}

void addLongRowChecks(ModuleOp module, const Faults &faults, const Plan &plan, const Host &isNeeded,
                      Formulas &host, std::vector<Kernel> &kernels) {
  TileSearch ranges(*faults.audit, plan);
  ranges.addSummaryKernel(module, "check_ranges", Kernel::Stage::Attention, isNeeded, host,
                          kernels);
  KernelBuilder b(module, "check_long_rows", host);
  // A warp takes a whole row, unless that would leave the GPU partly idle.
  Host rows = plan.tables() * plan.rows, tiles = plan.keyTiles(host);
  Host share = roundUp(ceilDiv(tiles, ceilDiv(residentWarps(host), rows)), TileSearch::kWidest);
  Host shares = ceilDiv(tiles, share);
  auto search = [&](const Expr &unit, const Expr &) {
    IndexChecks(b, faults, plan)
        .search(ranges, unit / b.arg32(shares), unit % b.arg32(shares) * b.arg32(share),
                b.arg32(share));
  };
  Host blocks = TileSearch::addRole(b, "ranges of a row", rows * shares, search);
  kernels.push_back(b.finish(Kernel::Stage::Attention, blocks * isNeeded, true));
}

} // namespace

void addIndexChecks(ModuleOp module, const Faults &faults, const BlockTable &blockTable,
                    Formulas &host, Regions &workspace, std::vector<Kernel> &kernels) {
  const Program &audit = *faults.audit;
  Plan plan(audit, attn::Axis::Q, kTiles, host);
  // Workspaces are sized before the host has proved anything.
  plan.headTables = host[Quantity::Heads];
  plan.batchTables = audit.isPacked() ? 1 : host[Quantity::Batch];
  plan.reserveSummaries(audit, host, workspace);
  plan.headTables = host[Quantity::CheckedHeads];
  plan.batchTables = min(plan.batchTables, host[Quantity::CheckedSequences]);
  plan.blockTable = blockTable;

  if (TileBounds bounds{audit, plan}; bounds.needsSummaries()) {
    KernelBuilder b(module, "check_summaries", host);
    Host blocks = bounds.addSummaryRoles(b);
    kernels.push_back(b.finish(Kernel::Stage::Attention, blocks, true));
  }

  Host isLong = plan.hasLongRows(host) * (TileRuns::kFewRows < plan.tables() * plan.rows);
  kernels.push_back(buildTileChecks(module, faults, plan, 1 - isLong, host));
  addLongRowChecks(module, faults, plan, isLong, host, kernels);
}

} // namespace attnc
