#include "lowering/schedule/statistics/CellSums.h"

#include "lowering/schedule/program/Matrices.h"
#include "lowering/schedule/program/Pairs.h"

namespace attnc {

using tile::kMmaRows;

/// Where a cell's width is a multiple of this, so many columns are first summed in registers.
constexpr int64_t kGrain = 16;
/// The columns of shared memory, which are too few for the widest tile so that three blocks fit.
/// After a chunk come one of -0 and one to write to, for threads that have no other; and one for
/// the part of a cell that the chunk before had. An odd pitch spreads the rows over the banks.
constexpr int64_t kChunk = 64, kZeros = kChunk, kSpare = kChunk + 1, kCarry = kChunk + 2,
                  kPitch = kChunk + 3;

Value CellSums::allocate(KernelBuilder &b) { return b.words("sums", kMmaRows * kPitch); }

Host CellSums::slotsOf(const Pooling &pooling, const SoloConfig &config) {
  const Host &width = pooling.keys.inTile;
  return select(width / kGrain * kGrain < width, 1, kChunk * kGrain / config.keys);
}

void CellSums::storeCell(const Cell &cell, const Expr &isReal, const Expr &sum,
                         bool isVisited) const {
  Expr first = span * b.arg32(pooling.keys.cells);
  Expr isInside = isReal & (cell.column < b.arg32(pooling.keys.allCells) - first);
  b.when(b.arg32(b.host[Role::Pooled].given()) > 0, {}, [&] {
    Expr row = band.firstCell + cell.slot * b.arg32(pooling.queries.cells) + cell.row;
    auto [address, hasRow] = Pooling::resultRow(b, Role::Pooled, band.sequence, band.run, row);
    b.store(sum + 0.0, address + bytesAlong(b, b.host[Role::Pooled], 3, first + cell.column),
            isInside & hasRow);
  });
  if (isVisited)
    b.when(b.arg32(b.host[Role::TopIndices].given()) > 0, {}, [&] {
      Expr row = pooling.scratchRow(b, number + cell.slot, cell.row);
      b.store(sum, row + first.i64() * 4 + cell.column.i64() * 4, isInside);
    });
}

void CellSums::forCells(const Expr &columns,
                        function_ref<void(const Cell &, const Expr &)> visit) const {
  Expr rows = b.arg32(pooling.queries.cells), count = bands * rows * columns;
  auto takeCells = [&](const Expr &first) {
    Expr index = first + b.lanes(b.threads()), own = min(index, count - 1);
    Expr row = own / columns, slot = row / rows;
    visit({slot, row - slot * rows, own - row * columns}, equal(index, own));
  };
  b.forRange(0, count, {}, takeCells, b.threads());
}

void CellSums::flag(bool isVisited) const {
  b.when(b.arg32(b.host[Role::TopIndices].given()) > 0, {}, [&] {
    Expr slot = b.lanes(b.threads());
    b.store(b.i32(isVisited), pooling.scratchFlag(b, number + slot, span), slot < bands);
  });
}

/// The result has the shape of `like`.
Expr CellSums::sumOf(const Expr &like, const Expr &count,
                     function_ref<Expr(const Expr &)> indexOf) const {
  constexpr int64_t kReadsInFlight = 8;
  Expr sum = map({like}, [&](ArrayRef<Expr>) { return Exprs{b.f32(-0.0)}; })[0];
  Expr whole = count & -kReadsInFlight;
  auto takeSeveral = [&](const Expr &step) {
    for (int64_t ahead = 0; ahead < kReadsInFlight; ++ahead)
      sum = sum + read(indexOf(step + ahead));
  };
  b.forRange(0, whole, {&sum}, takeSeveral, kReadsInFlight);
  b.forRange(whole, count, {&sum}, [&](const Expr &step) { sum = sum + read(indexOf(step)); });
  return sum;
}

/// Adds each cell's rows to its first.
void CellSums::sumDown(const Expr &columns) const {
  Expr height = b.arg32(pooling.queries.inTile), count = b.arg32(pooling.queries.cells) * kChunk;
  write(b.f32(-0.0), b.rows(kMmaRows) * kPitch + kZeros);
  b.syncGroup();
  b.when(height > 1, {}, [&] {
    auto takeColumns = [&](const Expr &first) {
      Expr index = first + b.lanes(b.threads()), column = index % kChunk;
      Expr isReal = (index < count) & (column < columns);
      Expr top = select(isReal, index / kChunk * height * kPitch + column, kZeros);
      write(sumOf(top, height, [&](const Expr &row) { return top + row * kPitch; }),
            select(isReal, top, kSpare));
    };
    b.forRange(0, count, {}, takeColumns, b.threads());
    b.syncGroup();
  });
}

void CellSums::storeByChunks(const Expr &sums) const {
  const int64_t chunk = std::min<int64_t>(kChunk, config.keys);
  Expr width = b.arg32(pooling.keys.inTile), cellPitch = b.arg32(pooling.queries.inTile) * kPitch;
  auto takeChunk = [&](const Expr &start) {
    for (int64_t first = 0; first < config.keys; first += chunk)
      b.when(equal(start, first), {}, [&] {
        write(b.slice(sums, first, chunk), b.rows(kMmaRows) * kPitch + b.columns(chunk));
      });
    sumDown(b.i32(chunk));
    Expr firstCell = start / width;
    Expr endCell = min((start + chunk + width - 1) / width, b.arg32(pooling.keys.cells));
    forCells(endCell - firstCell, [&](Cell cell, const Expr &isReal) {
      cell.column = cell.column + firstCell;
      Expr top = cell.row * cellPitch, left = cell.column * width - start;
      Expr from = max(left, 0), end = min(left + width, chunk), goesOn = left + width > chunk;
      Expr sum = sumOf(top, min(width, chunk), [&](const Expr &step) {
        return top + select(from + step < end, from + step, kZeros);
      });
      sum = sum + read(top + select(left < 0, b.i32(kCarry), kZeros));
      write(sum, top + select(goesOn & isReal, b.i32(kCarry), kSpare));
      storeCell(cell, isReal & ~goesOn, sum, true);
    });
    b.syncGroup();
  };
  b.forRange(0, config.keys, {}, takeChunk, chunk);
}

void CellSums::put(const Expr &slot, const Expr &sums, const Expr &zero) const {
  const int64_t grains = config.keys / kGrain;
  auto byGrains = [&] {
    Expr first = b.rows(kMmaRows) * kPitch + slot * grains;
    for (int64_t grain = 0; grain < grains; ++grain)
      write(b.reduceRows(tile::Combiner::Add, b.slice(sums, grain * kGrain, kGrain)) + zero,
            first + grain);
  };
  // A thread has a grain's worth of each four, so it can sum those without the others of its quad.
  auto byThreads = [&] {
    Expr first = b.rows(kMmaRows) * kPitch + slot * grains + Pairs::threadColumns(b) / 2;
    for (int64_t grain = 0; grain + 4 <= grains; grain += 4)
      write(b.reduceRows(tile::Combiner::Add, b.slice(sums, grain * kGrain, 4 * kGrain), 4) + zero,
            first + grain);
  };
  auto inRegisters = [&] {
    b.when(equal(b.arg32(pooling.keys.inTile) % (4 * kGrain), 0), {}, byThreads, byGrains);
  };
  // A few columns at a time, since each has an address and a condition.
  auto singly = [&] {
    for (int64_t first = 0; first < config.keys; first += kGrain)
      storeCell({slot, b.rows(kMmaRows), first + b.columns(kGrain)}, b.boolean(true),
                b.slice(sums, first, kGrain) + zero, true);
  };
  b.when(hasGrains(), {}, inRegisters, [&] {
    b.when(
        b.arg32(pooling.queries.inTile * pooling.keys.inTile) > 1, {},
        [&] { storeByChunks(sums + zero); }, singly);
  });
}

void CellSums::putNothing(const Expr &slot) const {
  const int64_t grains = config.keys / kGrain;
  Expr index = b.lanesFor(kMmaRows * grains) % (kMmaRows * grains);
  write(b.f32(-0.0), index / grains * kPitch + slot * grains + index % grains);
}

void CellSums::store() const {
  flag(true);
  b.when(hasGrains(), {}, [&] {
    const int64_t grains = config.keys / kGrain;
    Expr width = b.arg32(pooling.keys.inTile / kGrain);
    Expr cellPitch = b.arg32(pooling.queries.inTile) * kPitch;
    sumDown(bands * grains);
    forCells(b.arg32(pooling.keys.cells), [&](const Cell &cell, const Expr &isReal) {
      Expr first = cell.row * cellPitch + cell.slot * grains + cell.column * width;
      storeCell(cell, isReal, sumOf(first, width, [&](const Expr &step) { return first + step; }),
                true);
    });
    b.syncGroup();
  });
}

void CellSums::storeNothing() const {
  flag(false);
  b.when(b.arg32(b.host[Role::Pooled].given()) > 0, {}, [&] {
    forCells(b.arg32(pooling.keys.cells), [&](const Cell &cell, const Expr &isReal) {
      storeCell(cell, isReal, b.f32(0), false);
    });
  });
}

} // namespace attnc
