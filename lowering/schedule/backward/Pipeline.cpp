#include "lowering/schedule/backward/Pipeline.h"

namespace attnc {

using tile::kMmaRows;

static int64_t headerSlots(const BackwardPass &pass) { return std::max(pass.tiles.stages, 2); }

TileHeaders::TileHeaders(KernelBuilder &b, const Program &program, const BackwardPass &pass)
    : Ring(b, "tile", headerSlots(pass), pass.tiles.warps,
           Logits::columnLoad(program, pass.axis) ? 2 : 1),
      columnLoad(Logits::columnLoad(program, pass.axis)), b(b), columns(pass.columns()),
      size(kStats + (pass.holdsKeys() ? ColumnStats::wordsFor(columns) : 0) +
           (columnLoad ? ColumnStats::planeWords(columns) : 0)),
      words(b.words("tiles", headerSlots(pass) * size)) {}

BackwardPipeline::BackwardPipeline(KernelBuilder &b, const Program &program,
                                   const BackwardPass &pass)
    : queue(b, {.slots = WorkQueue::slotsFor(program),
                .consumerWarps = pass.tiles.warps + 3,
                .isPaced = true}),
      headers(b, program, pass),
      ofProgram(b, program, pass.axis, pass.shape(), queue.slots, LearnedRoute::onWgmma(program)) {
  int64_t warps = pass.tiles.warps, warpgroups = pass.warpgroups();
  auto add = [&](auto &rings, Role matrix, int64_t slots, int64_t parts, int64_t rows) {
    rings.emplace_back(b, program, matrix,
                       TileRing::Shape{slots, parts, rows, depthOf(columnsOf(program, matrix))},
                       warps);
  };
  add(held, pass.held()[0], pass.heldStages, warpgroups, kMmaRows);
  if (pass.givesFirst)
    add(held, pass.held()[1], pass.heldStages, warpgroups, kMmaRows);
  add(streams, pass.streamed()[0], pass.tiles.stages, 1, pass.columns());
  add(streams, pass.streamed()[1], pass.secondStages, 1, pass.columns());
  if (pass.addsDq) {
    // The tiles of a bias take the room of the second slot.
    int64_t slots = BiasTiles::loadOf(program) ? 1 : pass.dsStages;
    exchanged = std::make_unique<Ring>(b, "dS", slots, warps, warps);
    dScores = b.allocate("dS", b.getType<tile::BufferType>(slots * warpgroups, kMmaRows,
                                                           pass.columns(), program.dtype()));
    if (pass.stagesDq)
      dqStaging = b.words("dQ", warpgroups * tile::sumsBlockBytes(held[0].type().getColumns()) / 4);
  }
  if (pass.holdsKeys() && BiasTiles::loadOf(program))
    bias.emplace(b, program, pass.shape());
  if (pass.holdsKeys() && pass.givesFirst && LearnedRoute::onWgmma(program).sumsDiagonals())
    skewed.emplace(b, pass.shape());
  staging = b.words("output", warps * pass.stagingBytes / 4);
}

} // namespace attnc
