#include "lowering/schedule/backward/LearnedPairs.h"

#include "lowering/schedule/backward/BiasTiles.h"
#include "lowering/schedule/backward/LearnedSums.h"

namespace attnc {

/// Wider tiles load less for each pair, where shared memory and the registers have room for them.
static int64_t columnsFor(const Program &program, attn::FetchOp read) {
  bool isLight = !declarationOf(read).getType().isF32() && program.constantSlope();
  return isLight && std::max(program.headDim(), program.vHeadDim()) <= 64 ? 128 : 64;
}

PairTiles::PairTiles(const Program &program, attn::FetchOp read, Regions &scratch, Formulas &host)
    : read(read), columns(columnsFor(program, read)), program(program), host(host),
      tensor(host.parameter(program.parameterIndex(read.getTensor()))),
      gradient(host.gradient(tensor.index)), leading(std::ssize(read.getIndices()) - 2) {
  count = ceilDiv(tensor.size(leading), kRows) * ceilDiv(tensor.size(leading + 1), columns);
  for (int64_t dimension = 0; dimension < leading; ++dimension)
    count = count * tensor.size(dimension);

  isShared = {tensor.size(leading) < 2, tensor.size(leading + 1) < 2};
  ranges = {host[Quantity::Batch], host[Quantity::Heads],
            select(isShared[0], ceilDiv(host[Quantity::QLen], kRows), 1 + host[Quantity::AlignEnd]),
            select(isShared[1], ceilDiv(host[Quantity::KvLen], columns), 1)};
  for (attn::Argument argument : {attn::kBatch, attn::kHead})
    if (std::optional<int64_t> dimension = dimensionOf(argument))
      ranges[argument] = select(1 < tensor.size(*dimension), 1, ranges[argument]);
  steps = ranges[0] * ranges[1] * ranges[2] * ranges[3];

  // More waves even out the last one, but a part must be long enough to pay for its sums.
  constexpr int64_t kMostWaves = 8, kFewestSteps = 32;
  Host multiprocessors = host[Quantity::Multiprocessors], all = count * steps;
  Host waves = max(min(all / (multiprocessors * kFewestSteps), kMostWaves), 1);
  Host tickets = min(waves * multiprocessors, all);
  parts = max(tickets / max(count, 1), 1);
  Host anyShared = max(isShared[0], isShared[1]);
  isJoined = max(1 < parts, anyShared);
  // Enough for every smaller call too.
  partials = scratch.reserve(max(tickets, anyShared * count) * (kRows * columns * 4));
}

std::optional<int64_t> PairTiles::dimensionOf(attn::Argument argument) const {
  for (int64_t dimension = 0; dimension < leading; ++dimension)
    if (indexesBy(read, dimension, argument))
      return dimension;
  return std::nullopt;
}

/// Takes the fastest digit off a number.
static Expr takeDigit(KernelBuilder &b, Expr &number, const Host &base) {
  Expr size = b.arg32(max(base, 1)), rest = number / size, digit = number - rest * size;
  number = rest;
  return digit;
}

PairTiles::Tile PairTiles::locate(KernelBuilder &b, const Expr &number) const {
  Expr rest = number;
  Tile tile{Exprs(leading)};
  tile.firstColumn = takeDigit(b, rest, ceilDiv(tensor.size(leading + 1), columns)) * columns;
  tile.firstRow = takeDigit(b, rest, ceilDiv(tensor.size(leading), kRows)) * kRows;
  for (int64_t dimension = leading - 1; dimension >= 0; --dimension)
    tile.indices[dimension] = dimension > 0 ? takeDigit(b, rest, tensor.size(dimension)) : rest;
  return tile;
}

PairTiles::Step PairTiles::stepOf(KernelBuilder &b, const Tile &tile, const Expr &step) const {
  Expr rest = step, keyTile = takeDigit(b, rest, ranges[3]),
       queryTile = takeDigit(b, rest, ranges[2]), head = takeDigit(b, rest, ranges[1]);
  std::array own = {rest, head};
  for (attn::Argument argument : {attn::kBatch, attn::kHead})
    if (std::optional<int64_t> dimension = dimensionOf(argument))
      own[argument] = own[argument] + tile.indices[*dimension];
  Expr counts = (step < b.arg32(steps)) & (own[0] < b.arg32(host[Quantity::Batch])) &
                (own[1] < b.arg32(host[Quantity::Heads]));
  for (Expr &index : own)
    index = select(counts, index, 0);

  Exprs readsTile = map(own, [&](ArrayRef<Expr> v) {
    Inliner score(b, program, program.score, {Sequence::load(b, v[0], {}), v[1]}, v);
    Expr all = b.boolean(true);
    for (int64_t dimension = 0; dimension < leading; ++dimension)
      all = all & (equal(b.arg64(tensor.size(dimension)), 1) |
                   equal(score.value(attn::FetchOp(read).getIndices()[dimension]),
                         tile.indices[dimension].i64()));
    return Exprs{all};
  });
  Sequence sequence = Sequence::load(b, own[0], {});
  // Queries before the first key have negative positions, and read a row for a second time.
  Expr position = tile.firstRow - queryTile * b.arg32(tensor.size(leading));
  Expr query = select(b.arg32(isShared[0]) > 0, queryTile * kRows, position - sequence.q.offset);
  Expr key =
      select(b.arg32(isShared[1]) > 0, keyTile * columns, tile.firstColumn - sequence.kv.offset);
  auto overlaps = [](const Expr &first, int64_t size, const Extent &extent) {
    return max(first, 0) < min(first + size, extent.length);
  };
  return {sequence, own[1], query, key,
          counts & readsTile[0] & overlaps(query, kRows, sequence.q) &
              overlaps(key, columns, sequence.kv)};
}

Expr PairTiles::rowAddressOf(KernelBuilder &b, const Tile &tile, const Expr &row) const {
  Expr address = b.arg64(gradient.address());
  for (int64_t dimension = 0; dimension < leading; ++dimension)
    address = address + bytesAlong(b, gradient, dimension, tile.indices[dimension]);
  return address + bytesAlong(b, gradient, leading + 1, tile.firstColumn) +
         bytesAlong(b, gradient, leading, tile.firstRow + row);
}

Expr PairTiles::partialRow(KernelBuilder &b, const Expr &ticket, const Expr &row) const {
  return b.arg64(partials) + ticket.i64() * (kRows * columns * 4) + (row * (columns * 4)).i64();
}

static int64_t bytesIn(Type type) { return type.getIntOrFloatBitWidth() / 8; }

void PairTiles::store(KernelBuilder &b, const Expr &ticket, const Expr &row, int64_t column,
                      const Expr &sums, Value staging) const {
  int64_t width = sums.tileType().getColumns();
  auto storeVectors = [&](Type type, const Expr &addresses, const Expr &valid) {
    tile::StoreRowsOp::create(b, sums.to(type), addresses + column * bytesIn(type), valid, staging,
                              width);
  };
  auto storeGradient = [&] {
    Tile tile = locate(b, ticket);
    Expr addresses = rowAddressOf(b, tile, row),
         valid = tile.firstRow + row < b.arg32(tensor.size(leading));
    Expr left = b.arg32(tensor.size(leading + 1)) - tile.firstColumn;
    inGradientType(b, program, gradient.index, [&](Type type) {
      Expr isAligned = b.arg32(hasAlignedRows(gradient, leading + 2, bytesIn(type))) > 0;
      b.when(
          isAligned & (left >= column + width), {}, [&] { storeVectors(type, addresses, valid); },
          [&] {
            Expr own = b.columns(width) + column;
            b.store(sums.to(type), addresses + bytesAlong(b, gradient, leading + 1, own),
                    valid & (own < left));
          });
    });
  };
  b.when(
      b.arg32(isJoined) > 0, {},
      [&] { storeVectors(b.getF32Type(), partialRow(b, ticket, row), row >= 0); }, storeGradient);
}

Kernel PairTiles::buildJoiningKernel(ModuleOp module) const {
  KernelBuilder b(module, "join_learned_pairs", host);
  Host units = count * kRows;
  addWarpRole(b, "row", units, [&](const Expr &unit, const Expr &) {
    Expr number = unit / kRows, row = unit % kRows, column = b.lanes(columns);
    Tile tile = locate(b, number);
    b.when(tile.firstRow + row < b.arg32(tensor.size(leading)), {}, [&] {
      Expr total = (column * 0).f32();
      b.forRange(row, row + b.arg32(select(isShared[0], kRows, 1)), {&total}, [&](const Expr &own) {
        b.forRange(0, b.arg32(parts), {&total}, [&](const Expr &part) {
          Expr first = partialRow(b, part * b.arg32(count) + number, own);
          total = total + b.load(first + (column * 4).i64(), true, b.f32(0));
        });
      });
      total = select(b.arg32(isShared[1]) > 0, b.reduce(tile::Combiner::Add, total), total);
      inGradientType(b, program, gradient.index, [&](Type type) {
        b.store(total.to(type),
                rowAddressOf(b, tile, row) + bytesAlong(b, gradient, leading + 1, column),
                tile.firstColumn + column < b.arg32(tensor.size(leading + 1)));
      });
    });
  });
  return b.finish(Kernel::Stage::Attention, isJoined * ceilDiv(units, kWarpsPerBlock), true);
}

} // namespace attnc
