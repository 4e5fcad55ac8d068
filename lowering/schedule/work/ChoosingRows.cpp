#include "lowering/schedule/work/ChoosingRows.h"

#include "lowering/schedule/program/CallerLists.h"

namespace attnc {

using tile::kWarpThreads;

constexpr int64_t kEnds = 0, kListed = 1, kFull = 3, kPlanes = 5;

ChoosingRows::ChoosingRows(KernelBuilder &b, const TileLists &lists, int64_t warps)
    : b(b), lists(lists), warps(warps), words(allocate(b, warps)) {}

Value ChoosingRows::allocate(KernelBuilder &b, int64_t warps) {
  return b.words("choosing rows", kPlanes * warps * kWarpThreads);
}

Host ChoosingRows::roundsOf(const TileLists &lists, int64_t warps, Formulas &host) {
  return ceilDiv(ceilDiv(host[Quantity::QLen], lists.queriesPerTile) * lists.tilesPerGroup,
                 warps * kWarpThreads);
}

Host ChoosingRows::rarity(const TileLists &lists, Formulas &host) {
  return host[Quantity::KvLen] / (lists.blockKeys * CallerList::totalLength(host));
}

Expr ChoosingRows::needsMask() const {
  return b.arg32(lists.appliesMask ? 0 : b.host[Role::PartialCounts].given()) > 0;
}

std::pair<Expr, Expr> ChoosingRows::originOf(const Expr &number) const {
  Expr parts = b.arg32(lists.tilesPerGroup), rowTile = number / parts;
  return {(number - rowTile * parts) * b.arg32(lists.headsPerTile),
          rowTile * b.arg32(lists.queriesPerTile)};
}

Expr ChoosingRows::read(int64_t plane, const Expr &thread) const {
  return b.read(words, thread + plane * warps * kWarpThreads);
}

Expr ChoosingRows::rowsOfWarp(int64_t warp) const {
  return read(kEnds, b.i32((warp + 1) * kWarpThreads - 1));
}

Expr ChoosingRows::search(const WorkItem &keys, const Expr &round) {
  constexpr int64_t kInFlight = 16;
  Expr thread = b.lanes(b.threads()), group = b.arg32(groupSize(b.host));
  firstList = round * b.threads();
  Expr firstHead = keys.kvHead * group, length = keys.sequence.q.length;
  auto [inGroup, firstQuery] = originOf(firstList + thread);
  Expr rowTile = lists.firstRowTile(b, keys.sequence) + firstQuery / b.arg32(lists.queriesPerTile);
  Expr list = lists.listOf(b, rowTile, firstHead + inGroup);
  auto [entry, isFound] = lists.find(b, list, keys.firstRow / lists.blockKeys, firstQuery < length);

  Expr listed = (thread * 0).i64(), full = listed;
  auto addRows = [&](const Expr &first) {
    for (int64_t step = 0; step < kInFlight; ++step) {
      Expr row = first + step, head = row >> b.arg32(lists.rowBits);
      Expr query = row & b.arg32(lists.queriesPerTile - 1);
      Expr kind = lists.classOf(b, list, lists.memberOf(b, head, query), entry,
                                isFound & (inGroup + head < group) & (firstQuery + query < length));
      listed = listed | (kind > int{kUnlistedBlock}).i64() << row.i64();
      full = full | equal(kind, int{kFullBlock}).i64() << row.i64();
    }
  };
  b.forRange(0, select(b.any(isFound), b.i32(tile::kMmaRows), 0), {&listed, &full}, addRows,
             kInFlight);

  Expr own = emit<math::CtPopOp>(listed).i32();
  for (auto [plane, value] :
       llvm::enumerate(Exprs{b.prefixSum(own) + own, listed.i32(), (listed >> 32).i32(), full.i32(),
                             (full >> 32).i32()}))
    b.write(value, words, thread + plane * b.threads());
  b.syncGroup();
  count = b.i32(0);
  for (int64_t warp = 0; warp < warps; ++warp)
    count = count + rowsOfWarp(warp);
  return count;
}

ChoosingRows::Row ChoosingRows::rowAt(const WorkItem &keys, const Expr &index) const {
  Expr left = index, thread = index * 0, isPast = index >= 0;
  for (int64_t warp = 0; warp + 1 < warps; ++warp) {
    isPast = isPast & (left >= rowsOfWarp(warp));
    left = left - select(isPast, rowsOfWarp(warp), 0);
    thread = thread + select(isPast, b.i32(kWarpThreads), 0);
  }
  Expr before = index * 0;
  for (int64_t step = kWarpThreads / 2; step > 0; step /= 2) {
    Expr end = read(kEnds, thread + (step - 1));
    thread = select(end <= left, thread + step, thread);
    before = select(end <= left, end, before);
  }
  left = left - before;

  // The set bit that has `left` others below it.
  Expr row = index * 0, bits = read(kListed, thread);
  for (int64_t step = 32; step > 0; step /= 2) {
    Expr below = emit<math::CtPopOp>(step == 32 ? bits : bits & ((1 << step) - 1));
    Expr isAbove = below <= left;
    bits = select(isAbove, step == 32 ? read(kListed + 1, thread) : bits >> step, bits);
    row = select(isAbove, row + step, row);
    left = select(isAbove, left - below, left);
  }

  auto [inGroup, firstQuery] = originOf(firstList + thread);
  Expr isReal = index < count;
  Expr isFull = (select(row < 32, read(kFull, thread), read(kFull + 1, thread)) >> row % 32) & 1;
  return {keys.kvHead * b.arg32(groupSize(b.host)) +
              select(isReal, inGroup + (row >> b.arg32(lists.rowBits)), 0),
          select(isReal, firstQuery + (row & b.arg32(lists.queriesPerTile - 1)),
                 keys.sequence.q.length),
          isFull + int{kPartialBlock}};
}

} // namespace attnc
