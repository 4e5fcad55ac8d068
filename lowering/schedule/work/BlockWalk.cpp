#include "lowering/schedule/work/BlockWalk.h"

namespace attnc {

using tile::Combiner;
using tile::kWarpThreads;

BlockWalk::BlockWalk(KernelBuilder &b, const Program &program, const InvertedLists &lists)
    : b(b), program(program), lists(lists), ends(b.words("ends of chunks", kWarpThreads)),
      shifts(b.words("shifts of chunks", kWarpThreads)),
      firstQueries(b.words("first queries", kWarpThreads)) {}

BlockWalk::Tile BlockWalk::tileOf(const WorkItem &keys, const Expr &first, const Expr &end) const {
  Expr index = first + b.lanes(kTileRows), lane = index * 0;
  for (int64_t step = kWarpThreads / 2; step > 0; step /= 2)
    lane = select(b.read(ends, lane + (step - 1)) <= index, lane + step, lane);
  Expr chunk = lists.firstChunkOfRound(b) + lane, isReal = index < end;
  InvertedLists::Entry entry = lists.loadEntry(b, chunk, index + b.read(shifts, lane), isReal);
  Expr query = b.read(firstQueries, lane) + entry.query;
  isReal = isReal & (query < keys.sequence.q.length);
  Expr piece = keys.firstRow / lists.pieceKeys % lists.pieces;
  return {keys,
          {},
          isReal,
          keys.kvHead * b.arg32(groupSize(b.host)) + select(isReal, entry.head, 0),
          select(isReal, query, 0),
          select(isReal, entry.isFull, 1),
          select(isReal, lists.partialOf(b, chunk, entry, entry.rank * lists.pieces + piece), -1)};
}

/// A run is the chunks of one sequence and key head. The stretch counts from the run's start.
void BlockWalk::walkRun(const Expr &isInRun, WorkItem keys, const Expr &keyTiles, const Expr &low,
                        const Expr &high, KernelBuilder::Carried carried,
                        function_ref<void(const Tile &)> visit) const {
  struct Piece {
    /// Of each chunk.
    Expr firstRows, rows;
    Expr allRows, start;
  };
  auto pieceAt = [&](const Expr &number) {
    Expr chunk = lists.firstChunkOfRound(b) + b.lanes(), block = number / lists.pieces;
    Expr first = lists.rowsBefore(b, chunk, block, isInRun);
    Expr rows = max(lists.rowsBefore(b, chunk, block + 1, isInRun) - first, 0);
    Expr all = b.reduce(Combiner::Add, rows);
    return Piece{first, rows, all,
                 b.reduce(Combiner::Add, first) * lists.pieces + number % lists.pieces * all +
                     number * kRowsPerPiece};
  };

  // Each step waits for memory, so it tries several at once.
  constexpr int64_t kWays = 4;
  Expr number = b.i32(0), width = select(low > 0, keyTiles, 1);
  b.whileLoop(
      {&number, &width}, [&] { return width > 1; },
      [&] {
        width = ceilDiv(width, kWays);
        Expr base = number;
        for (int64_t way = 1; way < kWays; ++way) {
          Expr tried = min(base + way * width, keyTiles - 1);
          number = select(pieceAt(tried).start <= low, tried, number);
        }
      });

  Expr goesOn = b.boolean(true);
  SmallVector<Expr *> state(carried);
  state.append({&number, &goesOn});
  auto takePiece = [&] {
    Piece piece = pieceAt(number);
    // Neighbouring workers agree on a border, which leaves only a piece's last tile short.
    auto rowAt = [&](const Expr &point) {
      Expr row = clamp(point - piece.start - kRowsPerPiece, 0, piece.allRows);
      return min(ceilDiv(row, kTileRows) * kTileRows, piece.allRows);
    };
    Expr first = rowAt(low), end = rowAt(high), before = b.prefixSum(piece.rows);
    b.syncGroup(1);
    b.write(before + piece.rows, ends, b.lanes());
    b.write(piece.firstRows - before, shifts, b.lanes());
    b.syncGroup(1);
    keys.firstRow = number * lists.pieceKeys;
    keys.rows = keys.sequence.kv.length - keys.firstRow;
    auto takeTile = [&](const Expr &row) {
      Tile tile = tileOf(keys, row, end);
      tile.hasNewKeys = equal(row, first);
      visit(tile);
    };
    b.forRange(first, end, carried, takeTile, kTileRows);
    goesOn = piece.start + kRowsPerPiece + piece.allRows < high;
    number = number + 1;
  };
  b.whileLoop(state, [&] { return goesOn & (number < keyTiles); }, takePiece);
}

void BlockWalk::forTiles(const Expr &worker, const Host &workers, KernelBuilder::Carried carried,
                         function_ref<void(const Tile &)> visit) {
  Expr lane = b.lanes(), number = lists.firstChunkOfRound(b) + lane;
  Expr isReal = (lane < b.arg32(lists.chunksPerRound)) & (number < b.arg32(lists.chunks));
  InvertedLists::Chunk chunk = lists.loadChunk(b, number, isReal);
  b.write(chunk.firstQuery, firstQueries, lane);
  Expr startsRun = equal(lane, 0) | equal(chunk.firstQuery, 0);
  Expr run = b.prefixSum(startsRun.i32()) + startsRun.i32();
  Expr weight = lists.allRows(b, number, isReal) * lists.pieces +
                select(startsRun, chunk.keyTiles * kRowsPerPiece, 0);
  Expr stretch = b.reduce(Combiner::Add, weight) / b.arg32(workers) + 1;
  Expr low = worker * stretch, high = low + stretch, starts = b.prefixSum(weight);

  Expr firstRun = b.reduce(Combiner::Max, select(starts <= low, run, 0));
  forLanes(b, startsRun & (run >= firstRun) & (starts < high) & (chunk.keyTiles > 0), carried,
           [&](const Lane &first) {
             WorkItem keys;
             keys.sequence = Sequence::load(b, first(chunk.sequence), program.storage());
             keys.kvHead = first(chunk.kvHead);
             Expr keyTiles =
                 min(first(chunk.keyTiles), ceilDiv(keys.sequence.kv.length, lists.pieceKeys));
             walkRun(isReal & equal(run, first(run)), keys, keyTiles, low - first(starts),
                     high - first(starts), carried, visit);
           });
}

} // namespace attnc
