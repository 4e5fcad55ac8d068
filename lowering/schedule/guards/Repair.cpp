#include "lowering/schedule/guards/Repair.h"

#include "lowering/schedule/work/QueryTiles.h"
#include "lowering/schedule/work/Work.h"

namespace attnc {

/// They take a tile's rows in turn, and each looks only at its own.
constexpr int64_t kWarpsPerTile = 4;
/// Of cu_seqlens, for one warp.
constexpr int64_t kEntriesPerWarp = 128;

//===-- cu_seqlens ----------------------------------------------------------------------------===//

/// Those along which some kernel searches cu_seqlens for a tile's sequence.
SmallVector<attn::Axis, 2> Repair::searchedAxes() const {
  SmallVector<attn::Axis, 2> axes;
  if (program.isPacked())
    axes.push_back(attn::Axis::Q);
  bool hasSummary =
      program.summary(attn::Axis::Kv) || (faults.audit && faults.audit->summary(attn::Axis::Kv));
  if (program.storage().packs(attn::Axis::Kv) &&
      (sides.size() > 1 || hasSummary || program.isQuantised()))
    axes.push_back(attn::Axis::Kv);
  return axes;
}

/// Among a warp's share of the entries.
Expr Repair::startsFall(attn::Axis axis, const Expr &first) const {
  Role starts = AxisRoles::of(axis).starts;
  Expr index = first + b.lanes(kEntriesPerWarp), isReal = index < b.arg32(b.host[Quantity::Batch]);
  return b.any(loadEntry(b, starts, index + 1, isReal, b.i32(0)) <
               loadEntry(b, starts, index, isReal, b.i32(0)));
}

Expr Repair::orFallingStarts(Expr cause) const {
  for (attn::Axis axis : searchedAxes())
    b.forRange(
        0, b.arg32(b.host[Quantity::Batch]), {&cause},
        [&](const Expr &first) {
          cause = select(startsFall(axis, first), faults.ofStarts(axis), cause);
        },
        kEntriesPerWarp);
  return cause;
}

/// No tile has the rows before the first sequence, and a table that falls anywhere misleads the
/// search for every tile's sequence.
void Repair::checkStartsFrom(attn::Axis axis, const Expr &first) const {
  Expr falls = startsFall(axis, first);
  Expr skipped = loadEntry(b, AxisRoles::of(axis).starts, b.i32(0), equal(first, 0), b.i32(0));
  for (const RepairedResults &side : sides) {
    Role result = side.results.front();
    Expr rows = min(select(falls, INT32_MAX, axisOf(result) == axis ? skipped : b.i32(0)),
                    b.arg32(b.host[result].size(2)));
    b.when(rows > 0, {}, [&] {
      tile::AwaitPreviousKernelOp::create(b);
      Faults::record(b, b.i32(faults.ofStarts(axis)), b.i32(-1));
      Sequence whole{b.i32(0), {b.i32(0)}, {b.i32(0)}};
      b.forRange(0, b.arg32(b.host[result].size(1)), {}, [&](const Expr &head) {
        b.forRange(0, rows, {},
                   [&](const Expr &row) { faults.poison(b, side.results, whole, head, row); });
      });
    });
  }
}

void Repair::checkStarts(const Expr &warp, const Expr &warps) const {
  for (attn::Axis axis : searchedAxes()) {
    Expr unit = warp;
    b.whileLoop(
        {&unit}, [&] { return unit < b.arg32(b.host[Quantity::Batch] / kEntriesPerWarp + 1); },
        [&] {
          checkStartsFrom(axis, unit * kEntriesPerWarp);
          unit = unit + warps;
        });
  }
}

//===-- Rows ----------------------------------------------------------------------------------===//

Repair::Findings Repair::findingsOf(const Sequence &sequence) const {
  Expr cause = faults.ofSequence(b, sequence), isIncomplete = b.boolean(false);
  if (program.isPacked() || program.isPaged())
    isIncomplete = sequence.exceedsBounds(b);
  // The bounds size the table of block lists, and the copies of quantised matrices.
  if (program.hasBlockLists() || program.isQuantised() || program.isE4m3(Role::Q))
    cause = Faults::either(cause, select(isIncomplete, b.i32(faults.ofBounds()), 0));
  return {cause, isIncomplete};
}

Expr Repair::isSpoilt(const RepairedResults &side, const Sequence &sequence, const Expr &head,
                      const Expr &row) const {
  Expr found = b.boolean(false);
  for (Role result : side.results)
    if (!isRowValue(result))
      found =
          found | ~RowVector::load(b, program, result, rowAddress(b, result, sequence, head, row))
                       .isFinite();
  return found;
}

void Repair::repairRow(const RepairedResults &side, const RepairedRow &row, Expr cause) const {
  Expr isSequence = row.sequence.index < b.arg32(b.host[Quantity::Batch]);
  if (checksLists(side))
    cause = Faults::either(cause, faults.ofLists(b, row.sequence, row.head, row.row, isSequence));
  Faults::record(b, cause, select(isSequence, row.sequence.index, -1));
  b.when(
      unequal(cause, 0), {},
      [&] { faults.poison(b, side.results, row.sequence, row.head, row.row); },
      [&] {
        b.when(isSequence & (row.isIncomplete | isSpoilt(side, row.sequence, row.head, row.row)),
               {}, [&] { side.recompute(b, row); });
      });
}

//===-- Tiles ---------------------------------------------------------------------------------===//

HeadTiles Repair::tilesOf(const RepairedResults &side) const {
  return {{axisOf(side.results.front()), side.tileRows, program.storage().unbounded()}};
}

Host Repair::warpsPerTile(const RepairedResults &side) const {
  return min(b.host[lengthAlong(axisOf(side.results.front()))], kWarpsPerTile);
}

Host Repair::unitsOf(const RepairedResults &side) const {
  if (side.sharedTile)
    return QueryTiles{side.sharedTile->queries, program.storage().unbounded()}.count(b.host) *
           b.host[Quantity::KvHeads] * ceilDiv(groupSize(b.host), side.sharedTile->heads);
  return tilesOf(side).count(b.host) * warpsPerTile(side);
}

/// Whether each row's first element is not finite.
Expr Repair::startsSpoilt(const RepairedResults &side, const Sequence &sequence, const Expr &head,
                          const Expr &row, const Expr &isReal) const {
  return isNotFinite(
      b.load(rowAddress(b, side.results.front(), sequence, head, row),
             unlessPadding(b, sequence.along(axisOf(side.results.front())), row, isReal),
             Expr(0).materialized(b, program.dtype()))
          .f32());
}

/// Reads the warp's first `row`, and perhaps the first element of all its `rows`.
Expr Repair::looksSpoilt(const RepairedResults &side, const HeadTiles::Tile &tile, const Expr &row,
                         const Expr &rows) const {
  const Sequence &sequence = tile.sequence;
  Expr found = b.boolean(false);
  if (side.spoilsSingleRows)
    found = b.any(startsSpoilt(side, sequence, tile.head, rows, rows < tile.firstRow + tile.rows));
  return found | isSpoilt(side, sequence, tile.head, row);
}

/// A warp has a whole tile, and reads only its first row unless something is wrong.
void Repair::repairShared(const RepairedResults &side, const RepairedResults::SharedTile &shared,
                          const Expr &unit) const {
  QueryTiles tiles{shared.queries, program.storage().unbounded()};
  Expr group = b.arg32(groupSize(b.host)), count = b.arg32(tiles.count(b.host));
  Expr perGroup = b.arg32(ceilDiv(groupSize(b.host), shared.heads)), column = unit / count;
  Expr inGroup = column % perGroup * b.arg32(shared.heads);
  Expr firstHead = column / perGroup * group + inGroup;
  Tiling::Tile tile = tiles.locate(b, unit % count);
  const Sequence &sequence = tile.sequence;
  Expr end = firstHead + min(group - inGroup, b.arg32(shared.heads));
  auto [cause, isIncomplete] = findingsOf(sequence);
  tile::AwaitPreviousKernelOp::create(b);

  b.when((tile.rows > 0) & (sequence.index < b.arg32(b.host[Quantity::Batch])), {}, [&] {
    Expr lane = b.lanesFor(side.tileRows), inTile = lane / tile.rows;
    Expr heads = firstHead + inTile, rows = tile.firstRow + (lane - inTile * tile.rows);
    Expr isWrong = faults.ofLists(b, sequence, heads, rows, heads < end) > 0;
    if (side.spoilsSingleRows)
      isWrong = isWrong | startsSpoilt(side, sequence, heads, rows, heads < end);
    if (side.isFlagged)
      isWrong = isWrong | side.isFlagged(b, sequence, heads, rows, heads < end);
    b.when(unequal(cause, 0) | b.any(isWrong) | isSpoilt(side, sequence, firstHead, tile.firstRow),
           {}, [&] {
             cause = orFallingStarts(cause);
             b.forRange(0, (end - firstHead) * tile.rows, {}, [&](const Expr &row) {
               repairRow(side,
                         {sequence, firstHead + row / tile.rows, tile.firstRow + row % tile.rows,
                          isIncomplete},
                         cause);
             });
           });
  });
}

void Repair::repair(const RepairedResults &side, const Expr &unit,
                    function_ref<void(KernelBuilder &, const Sequence &)> onIncomplete) const {
  if (side.sharedTile) {
    repairShared(side, *side.sharedTile, unit);
    return;
  }
  Expr warps = b.arg32(warpsPerTile(side));
  HeadTiles::Tile tile = tilesOf(side).locate(b, unit / warps);
  const Sequence &sequence = tile.sequence;
  Expr row = tile.firstRow + unit % warps, end = tile.firstRow + tile.rows;
  auto [cause, isIncomplete] = findingsOf(sequence);
  tile::AwaitPreviousKernelOp::create(b);

  // If a warp's first row is an order's padding, so are all its others.
  const Extent &extent = sequence.along(axisOf(side.results.front()));
  Expr hasRows = unlessPadding(b, extent, row, row < end);
  b.when(hasRows & (sequence.index < b.arg32(b.host[Quantity::Batch])), {}, [&] {
    Expr isSuspect = unequal(cause, 0) | isIncomplete;
    Expr rows = row + b.lanesFor(side.tileRows / kWarpsPerTile) * warps;
    if (checksLists(side))
      isSuspect = isSuspect | b.any(faults.ofLists(b, sequence, tile.head, rows, rows < end) > 0);
    isSuspect = isSuspect | looksSpoilt(side, tile, row, rows);
    b.when(isSuspect, {}, [&] {
      cause = orFallingStarts(cause);
      if (onIncomplete)
        b.when(isIncomplete, {}, [&] { onIncomplete(b, sequence); });
      b.whileLoop(
          {&row}, [&] { return row < end; },
          [&] {
            auto mend = [&] { repairRow(side, {sequence, tile.head, row, isIncomplete}, cause); };
            b.host.order ? b.when(tokenAt(b, extent, row).isReal, {}, mend) : mend();
            row = row + warps;
          });
    });
  });
}

bool needsRepair(const Program &program) {
  return program.mask || program.score || program.sink || program.hasDropout() ||
         program.isPacked() || program.isPaged();
}

Host mayNeedRepair(const Program &program, const Faults &faults, Formulas &host) {
  if (program.isPacked() || program.isPaged() || program.hasBlockLists())
    return 1;
  Host isNeeded = host[Quantity::MayHideRows];
  if (faults.dependOnScores())
    isNeeded = max(isNeeded, 0 < host[Quantity::CheckedSequences]);
  return max(isNeeded, hasPositionsOnDevice(host));
}

Kernel buildRepairKernel(ModuleOp module, StringRef name, const Program &program,
                         const Faults &faults, ArrayRef<RepairedResults> sides,
                         const Host &isWanted,
                         function_ref<void(KernelBuilder &, const Sequence &)> onIncomplete,
                         Formulas &host) {
  KernelBuilder b(module, name, host);
  b.kernel.setResidents(2);
  Repair repair(b, program, faults, sides);
  Host units = 0;
  for (const RepairedResults &side : sides)
    units = units + repair.unitsOf(side);
  b.role("rows of a tile", kWarpsPerBlock, 1, std::nullopt, [&](const Expr &warp) {
    tile::StartNextKernelOp::create(b);
    Expr unit = b.blockId() * kWarpsPerBlock + warp;
    repair.checkStarts(unit, b.arg32(units));
    for (const RepairedResults &side : sides) {
      Expr count = b.arg32(repair.unitsOf(side));
      b.when(within(unit, count), {}, [&] { repair.repair(side, unit, onIncomplete); });
      unit = unit - count;
    }
  });

  Host isNeeded = mayNeedRepair(program, faults, host);
  return b.finish(Kernel::Stage::Attention, ceilDiv(units * isNeeded * isWanted, kWarpsPerBlock),
                  true);
}

} // namespace attnc
