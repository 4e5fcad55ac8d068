#include "lowering/schedule/operands/MmaOperands.h"

namespace attnc {

MmaStream::MmaStream(KernelBuilder &b, const Program &program, Role matrix, int64_t stages,
                     int64_t rows, int64_t columns)
    : buffer(allocateTiles(b, program, matrix, stages, rows, columns)), b(b), program(program),
      matrix(matrix), stages(stages) {}

Value MmaStream::copy(const Expr &use, const Sequence &sequence, const Expr &head,
                      const Expr &firstRow, const Expr &rows, const Expr &firstColumn,
                      const Heads &heads) const {
  HostOperand tensor = b.host[matrix];
  Expr column = b.i32(firstColumn);
  if (b.host.order) {
    // Its sequences are too long for heads to share a tile.
    Expr row = b.gatheredRows(buffer);
    Expr addresses = tokenAddress(b, matrix, sequence, head,
                                  tokenAt(b, sequence.along(axisOf(matrix)), firstRow, row));
    int64_t count = cast<tile::BufferType>(buffer.getType()).getRows();
    addresses = select((row < min(b.i32(rows), count)) & unequal(addresses, 0),
                       addresses + (column * program.elementBytes()).i64(), 0);
    return tile::GatherRowsOp::create(b, addresses, columnsOf(program, matrix) - column, buffer,
                                      stage(use), nullptr, nullptr, nullptr, nullptr);
  }
  Expr address =
      rowAddress(b, matrix, sequence, head, firstRow) + (column * program.elementBytes()).i64();
  return tile::CopyRowsOp::create(
      b, address, b.arg64(tensor.stride(2)), rows, columnsOf(program, matrix) - column,
      b.i32(heads.rowBits), b.arg64(tensor.stride(1)), b.i32(heads.count), buffer, stage(use));
}

Value MmaStream::gather(const Expr &use, const PagedTile &tile, const Expr &firstColumn) const {
  return tile::GatherRowsOp::create(b, tile.addresses(b, matrix, buffer, firstColumn),
                                    columnsOf(program, matrix) - b.i32(firstColumn), buffer,
                                    stage(use), nullptr, nullptr, program.widenedFormat(matrix),
                                    tile.scales(b, matrix, buffer),
                                    scaledColumnsOf(program, matrix));
}

Value MmaStream::copyTransposed(const Expr &use, const Quantised &quantised, const PagedTile &tile,
                                const Expr &firstChannel) const {
  Expr number = quantised.tileOf(b, tile.item.sequence, tile.item.kvHead, tile.firstKey);
  Expr first = b.i32(firstChannel), keys = b.i32(quantised.plan.inner.block);
  return tile::CopyRowsOp::create(b, quantised.valuesAt(b, number, first), keys.i64(),
                                  select(tile.keys > 0, program.vHeadDim() - first, 0), keys,
                                  b.i32(HeadPacking::kAllRows), b.i64(0), b.i32(1), buffer,
                                  stage(use));
}

Expr MmaStream::addWeighted(const Expr &sums, const Expr &weights, const Expr &use,
                            const Expr &firstColumn) const {
  auto addTo = [&](const Expr &start) {
    return Expr(b, tile::MmaOp::create(b, start, weights.to(program.elementOf(Role::V)), nullptr,
                                       nullptr, buffer, stage(use), b.i32(firstColumn),
                                       program.isFp8(), weights.tileType().getColumns()));
  };
  if (!program.isFp8())
    return addTo(sums);
  // Tensor cores sum E4M3 in fewer bits than f32 has, so each tile's sum starts afresh.
  return sums + addTo(b.splat(b.f32(0), sums.tileType().getRows(), sums.tileType().getColumns()));
}

MmaHeld::MmaHeld(KernelBuilder &b, const Program &program, Role matrix, int64_t rows,
                 bool isInShared)
    : depth(program, columnsOf(program, matrix), isInShared), b(b), program(program),
      matrix(matrix) {
  if (isInShared)
    staged.emplace(b, program, matrix, 1, rows, depth.all);
}

Expr MmaHeld::multiply(const Sequence &sequence, const Expr &head, const Expr &row,
                       const Expr &isReal, const MmaStream &stream, const Expr &use) const {
  int64_t rows = row.tileType().getRows();
  Expr sums = b.splat(program.multipliesIntegers() ? b.i32(0) : b.f32(0), rows,
                      cast<tile::BufferType>(stream.buffer.getType()).getRows());
  auto addStep = [&](const Expr &column) {
    Value lhs = buffer();
    if (!staged) {
      Expr addresses =
          rowAddress(b, matrix, sequence, head, row) + (column * program.elementBytes()).i64();
      lhs = tile::LoadRowsOp::create(
          b, sums.tileType().with(rows, depth.step).with(program.dtype()), addresses,
          unlessPadding(b, sequence.along(axisOf(matrix)), row, isReal),
          columnsOf(program, matrix) - column);
    }
    Expr stage = staged ? b.i32(0) : Expr();
    sums = {b, tile::MmaOp::create(b, sums, lhs, stage, staged ? column : Expr(), stream.buffer,
                                   stream.stage(use), column, true, depth.step)};
  };
  if (depth.step == depth.all)
    addStep(b.i32(0));
  else
    b.forRange(0, depth.all, {&sums}, addStep, depth.step);
  return sums;
}

TileQueue::TileQueue(KernelBuilder &b, const Plan &plan, const WorkItem &item, int64_t length)
    : b(b), plan(plan), item(item), cursor(b, plan, item) {
  if (!item.skipped.isNull())
    cursor.skip(item.skipped);
  for (int64_t step = 0; step < length; ++step)
    words.push_back(take(b.i32(step)));
}

Expr TileQueue::take(const Expr &step) {
  Expr word = b.i32(-1);
  SmallVector<Expr *> carried = cursor.state();
  carried.push_back(&word);
  b.when(step < item.tiles, carried, [&] {
    TileCursor::Tile next = cursor.next(item.skipped.isNull() ? step : item.skipped + step);
    word = plan.firstColumnOf(item.sequence, next.index) + next.isPartial.i32();
  });
  return word;
}

TileQueue::Tile TileQueue::operator[](int64_t ahead) const {
  Expr word = words[ahead], first = max(word, 0) & ~1;
  return {first, select(word < 0, 0, item.sequence.along(plan.inner.axis).length - first),
          unequal(word & 1, 0)};
}

void TileQueue::advance(const Expr &step) {
  std::ranges::rotate(words, words.begin() + 1);
  words.back() = take(step + std::ssize(words));
}

SmallVector<Expr *> TileQueue::state() {
  SmallVector<Expr *> fields = cursor.state();
  llvm::append_range(fields, llvm::make_pointer_range(words));
  return fields;
}

} // namespace attnc
