#include "lowering/schedule/forward/Pipeline.h"

#include "lowering/schedule/forward/Scales.h"
#include "runtime/Quantising.h"

namespace attnc {

static bool hasWidener(const Program &program, const ForwardConfig &config, Role matrix,
                       int64_t firstColumn = 0) {
  return config.byteStages > 0 && program.widens(matrix) &&
         (!program.hasScaledRows() || firstColumn < program.vHeadDim());
}

using Pieces = ForwardPipeline::Pieces;

/// A wide head's first two pieces are the slices of V. K may have a third.
static int64_t piecesOf(const Program &program, const ForwardConfig &config, int64_t columns) {
  return config.isWide()
             ? std::min<int64_t>(llvm::divideCeilSigned(columns, config.slices(program).width), 3)
             : 1;
}

static Pieces piecesOf(KernelBuilder &b, const Program &program, const ForwardConfig &config,
                       Role matrix, TileRing::Shape shape, int64_t consumerWarps) {
  Pieces pieces;
  int64_t end = shape.columns;
  for (int64_t left = piecesOf(program, config, end); left > 0; --left) {
    shape.columns = left > 1 ? config.slices(program).width : end - shape.firstColumn;
    pieces.emplace_back(
        b, program, matrix, shape, consumerWarps,
        hasWidener(program, config, matrix, shape.firstColumn) ? tile::kWarpgroupWarps : 1);
    shape.firstColumn += shape.columns;
  }
  return pieces;
}

static Pieces streamOf(KernelBuilder &b, const Program &program, const ForwardConfig &config,
                       Role matrix, int64_t columns) {
  if (matrix == Role::V && config.isLatent)
    return {};
  // A lone warpgroup is done with K early in a step, so a second stage is better spent on bytes.
  bool isSingle = matrix == Role::K && config.finishes && hasWidener(program, config, matrix);
  int64_t parts = matrix == Role::V ? config.valueParts : 1;
  return piecesOf(b, program, config, matrix,
                  {isSingle ? 1 : config.tiles.stages, parts, config.tiles.blockN, columns / parts},
                  config.warps());
}

/// All warps but the scheduler, and the one that is idle or prefetches.
static int64_t takingWarps(const Program &program, const ForwardConfig &config) {
  if (config.isWide())
    return config.tiles.warps + std::max<int64_t>(piecesOf(program, config, depthOf(program)), 2);
  return config.registers(program).allWarpgroups() * tile::kWarpgroupWarps - 2;
}

ForwardPipeline::ForwardPipeline(KernelBuilder &b, const Program &program,
                                 const ForwardConfig &config)
    : queue(b, {.slots = WorkQueue::slotsFor(program),
                .consumerWarps = takingWarps(program, config),
                .isPaced = true,
                .isListed = program.decodes()}),
      queries(piecesOf(
          b, program, config, Role::Q,
          {config.warpgroups() * config.queryStages, 1, config.warpgroupRows(), depthOf(program)},
          tile::kWarpgroupWarps)),
      keys(streamOf(b, program, config, Role::K, depthOf(program))),
      values(streamOf(b, program, config, Role::V,
                      config.isWide() ? program.vHeadDim() : config.valueColumns(program))),
      tables(b, program, queue.slots), diagonals(b, program, config.shape()),
      headerSlots(config.tiles.stages +
                  (hasWidener(program, config, Role::K) ? config.byteStages : 0)),
      headers(b.words("key tiles", 2 * headerSlots)),
      keysPerScale(Scales::keysPerScale(program, config.tiles.blockN)),
      scalesPerSlot(
          llvm::divideCeilSigned(config.tiles.blockN / keysPerScale * quantising::kQuarters,
                                 tile::kWarpThreads) *
          tile::kWarpThreads),
      staging(b.words("output", config.warps() * config.stagingBytes / 4)) {
  for (auto [wide, bytes] : {std::pair(&keys, &keyBytes), {&values, &valueBytes}})
    for (const TileRing &piece : *wide)
      if (hasWidener(program, config, piece.matrix, piece.firstColumn))
        bytes->emplace_back(b, program, piece, config.byteStages);
  if (program.isQuantised())
    keyScales = b.words("key scales", config.tiles.stages * scalesPerSlot);
  if (config.finishes) {
    stored.emplace(b, "results", queue.slots, 1, 1, config.tiles.warps);
    spoilt = b.words("spoilt rows", queue.slots * tile::kMmaRows);
  }
  if (config.isWide()) {
    handedOver.emplace(b, "weights", 1, tile::kWarpgroupWarps, 1, tile::kWarpgroupWarps);
    weights = b.allocate("weights", b.getType<tile::BufferType>(
                                        1, tile::kMmaRows, config.tiles.blockN, program.dtype()));
    rowValues = b.words("row values", tile::kMmaRows);
    secondStaging = b.allocate("output", staging.getType());
  }
}

SmallVector<SmallVector<const TileRing *, 2>, 3> ForwardPipeline::loads() const {
  if (!handedOver)
    return {{&loaded(Role::K)}, {&loaded(Role::V)}};
  SmallVector<SmallVector<const TileRing *, 2>, 3> warps(std::max(keys.size(), values.size()));
  for (const Pieces *pieces : {&keys, &values})
    for (auto [warp, piece] : llvm::zip(warps, *pieces))
      warp.push_back(&piece);
  for (auto [warp, bytes] : llvm::zip(warps, keyBytes))
    warp.front() = &bytes;
  return warps;
}

Rows ForwardRole::rowsOf(const Expr &number, const Expr &warpgroup) const {
  WorkItem item = queue[number];
  return work.packing.rowsOf(b, warpgroup, work.siteOf(b, item), item,
                             warpgroup * config.warpgroupRows(), config.warpgroupRows());
}

Expr ForwardRole::rowOf(const WorkItem &item, const Expr &warpgroup) const {
  int64_t rows = config.warpgroupRows();
  return work.packing.splitRow(b, item, warpgroup * rows + b.rows(rows)).second;
}

Logits::Tile ForwardRole::pairsOf(const Expr &number, const Expr &warpgroup, const Expr &step,
                                  ArrayRef<Expr> rowTerms) const {
  Expr at = shared.headerOf(step), header = b.read(shared.headers, at);
  auto rows = [this, number, warpgroup] { return rowsOf(number, warpgroup); };
  Logits::Tile tile{{&b, rows(), header / int{Logits::kFlagsEnd}, config.tiles.blockN},
                    Exprs(rowTerms),
                    queue.slot(number),
                    header % int{Logits::kFlagsEnd},
                    rows};
  if (plan.bits)
    plan.bits->load(b, tile, b.read(shared.headers, at + 1), warpgroup * config.warpgroupRows());
  if (work.loadsClasses())
    work.tileLists->loadClasses(b, rowTerms.front(), tile);
  return tile;
}

} // namespace attnc
