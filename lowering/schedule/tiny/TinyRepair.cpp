#include "lowering/schedule/tiny/TinyRepair.h"

#include "lowering/schedule/forward/Epilogue.h"

namespace attnc {

using tile::kWarpRows;

TinyRepair::TinyRepair(const Program &program, const TinyConfig &config, const Faults &faults,
                       Host heads, Formulas &host, Regions &workspace)
    : program(program), config(config), faults(faults), host(host), heads(heads),
      units(host[Quantity::Batch] * heads * config.warps()),
      blocks(max(ceilDiv(units, kWarpsPerBlock * tile::kWarpThreads),
                 host[Quantity::Multiprocessors])) {
  if (needsRepair(program))
    words = workspace.reserve(units * 4);
}

Expr TinyRepair::inspect(KernelBuilder &b, const Expr &isSpoilt, const Expr &results,
                         const Expr &isReal) const {
  if (!needsRepair(program))
    return isSpoilt;
  return isSpoilt | b.any(isReal & isNotFinite(b.reduceRows(tile::Combiner::Add, results, 4)));
}

void TinyRepair::report(KernelBuilder &b, const TinyBlock &block, const Expr &isSpoilt) const {
  if (!needsRepair(program))
    return;
  Expr first = (block.sequence.index * b.arg32(heads) + block.head) * config.warps() +
               block.group * config.groupWarps();
  Expr thread = b.lanes(b.threads());
  b.store(isSpoilt.i32(), b.arg64(words) + (first + thread / tile::kWarpThreads).i64() * 4,
          equal(thread % tile::kWarpThreads, 0));
}

TinyRepair::Unit TinyRepair::unitOf(KernelBuilder &b, const Expr &number) const {
  Expr item = number / config.warps();
  return {Sequence::load(b, item / b.arg32(heads), program.storage().unbounded()),
          item % b.arg32(heads), number % config.warps()};
}

void TinyRepair::forUnits(KernelBuilder &b, const Expr &warp,
                          function_ref<Expr(const Unit &, const Expr &)> test,
                          function_ref<void(const Unit &)> visit) const {
  // Neighbours tend to be wrong together, so they go to different warps.
  Expr numbers = warp + b.lanes() * b.arg32(blocks * kWarpsPerBlock);
  Expr isReal = numbers < b.arg32(units), own = select(isReal, numbers, 0);
  b.when(warp < b.arg32(units), {}, [&] {
    forLanes(b, isReal & test(unitOf(b, own), own), {},
             [&](const Lane &lane) { visit(unitOf(b, lane(numbers))); });
  });
}

void TinyRepair::forRows(KernelBuilder &b, const Unit &unit, attn::Axis axis,
                         function_ref<void(const Expr &, const Expr &)> visit) const {
  const Expr &length = unit.sequence.along(axis).length;
  Expr group = b.arg32(HeadTiles{{axis}}.heads(host) / heads);
  b.forRange(unit.head * group, (unit.head + 1) * group, {}, [&](const Expr &head) {
    auto visitTile = [&](const Expr &first) {
      b.forRange(first, min(first + kWarpRows, length), {},
                 [&](const Expr &row) { visit(head, row); });
    };
    b.forRange(unit.warp * kWarpRows, length, {}, visitTile, config.warps() * kWarpRows);
  });
}

Kernel
TinyRepair::buildForIncomplete(ModuleOp module, StringRef name,
                               function_ref<void(KernelBuilder &, const Unit &)> visit) const {
  KernelBuilder b(module, name, host);
  b.kernel.setResidents(2);
  addWarpRole(b, "units", blocks * kWarpsPerBlock, [&](const Expr &warp, const Expr &) {
    forUnits(
        b, warp, [&](const Unit &unit, const Expr &) { return unit.sequence.exceedsBounds(b); },
        [&](const Unit &unit) { visit(b, unit); });
  });
  return b.finish(Kernel::Stage::Attention, blocks, true);
}

void TinyRepair::clearSpareRows(KernelBuilder &b, const Repair &repair, const RepairedResults &side,
                                const Expr &warp) const {
  attn::Axis axis = axisOf(side.results.front());
  Sequence spare =
      Sequence::load(b, b.arg32(host[Quantity::Batch]), program.storage().unbounded(), axis);
  Expr row = warp;
  auto hasRow = [&] { return row < spare.along(axis).length; };
  auto clear = [&] {
    b.forRange(0, b.arg32(HeadTiles{{axis}}.heads(host)), {}, [&](const Expr &head) {
      for (Role result : side.results) {
        if (result == Role::Lse)
          storeLse(b, spare, head, row, b.boolean(true), b.f32(-HUGE_VAL));
        else
          RowVector(b, program, result).store(rowAddress(b, result, spare, head, row));
      }
    });
    row = row + b.arg32(blocks * kWarpsPerBlock);
  };
  b.when(hasRow(), {}, [&] {
    b.when(equal(repair.orFallingStarts(b.i32(0)), 0), {},
           [&] { b.whileLoop({&row}, hasRow, clear); });
  });
}

Kernel TinyRepair::build(ModuleOp module, StringRef name, ArrayRef<RepairedResults> sides,
                         function_ref<void(KernelBuilder &, const Sequence &)> onIncomplete) const {
  KernelBuilder b(module, name, host);
  b.kernel.setResidents(2);
  Repair repair(b, program, faults, sides);
  auto isSuspect = [&](const Unit &unit, const Expr &number) {
    auto [cause, isIncomplete] = repair.findingsOf(unit.sequence);
    return unequal(b.load(b.arg64(words) + number.i64() * 4, true, b.i32(0)) | cause, 0) |
           isIncomplete;
  };
  auto mend = [&](const Unit &unit) {
    Repair::Findings found = repair.findingsOf(unit.sequence);
    Expr cause = repair.orFallingStarts(found.cause);
    if (onIncomplete)
      b.when(found.isIncomplete, {}, [&] { onIncomplete(b, unit.sequence); });
    for (const RepairedResults &side : sides)
      forRows(b, unit, axisOf(side.results.front()), [&](const Expr &head, const Expr &row) {
        repair.repairRow(side, {unit.sequence, head, row, found.isIncomplete}, cause);
      });
  };
  addWarpRole(b, "units", blocks * kWarpsPerBlock, [&](const Expr &warp, const Expr &) {
    repair.checkStarts(warp, b.arg32(blocks * kWarpsPerBlock));
    forUnits(b, warp, isSuspect, mend);
    if (program.isPacked())
      for (const RepairedResults &side : sides)
        clearSpareRows(b, repair, side, warp);
  });
  return b.finish(Kernel::Stage::Attention, blocks * mayNeedRepair(program, faults, host), true);
}

} // namespace attnc
