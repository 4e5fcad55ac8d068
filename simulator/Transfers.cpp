// The ops that move whole tiles.
#include "runtime/ScaledRow.h"
#include "simulator/Actions.h"
#include "simulator/Operands.h"

namespace attnc::sim {
namespace {

size_t rankOf(const TensorMap &map) { return map.sizes[4] ? 5 : 4; }

/// Into a stage, which holds any element as a float.
void decode(Type element, const char *source, int64_t count, float *stage) {
  if (element.isInteger()) {
    std::copy_n(reinterpret_cast<const int8_t *>(source), count, stage);
    return;
  }
  int32_t dtype = floatDtype(element);
  for (int64_t i = 0, bytes = dtypeBytes(dtype); i < count; ++i)
    stage[i] = static_cast<float>(loadFloat(dtype, source + i * bytes));
}

void landCopy(GlobalMemory &memory, const TensorMap &map, const std::array<int64_t, 5> &origin,
              tile::BufferType type, float *stage) {
  int64_t plane = map.box[1] * map.box[2], rows = plane * map.box[3],
          bytes = type.getElementBytes();
  int64_t columns = std::min(type.getColumns(), map.sizes[0] - origin[0]);
  std::fill_n(stage, rows * type.getColumns(), 0);
  for (int64_t row = 0; row < rows; ++row) {
    std::array<int64_t, 5> at = {0, origin[1] + row % map.box[1],
                                 origin[2] + row % plane / map.box[1], origin[3] + row / plane,
                                 origin[4]};
    uint64_t address = map.address + bytes * origin[0];
    bool inside = columns > 0;
    for (size_t i = 1; i < rankOf(map); ++i) {
      inside &= at[i] >= 0 && at[i] < map.sizes[i];
      address += static_cast<uint64_t>(at[i]) * map.strides[i - 1];
    }
    if (inside)
      decode(type.getElement(), memory.read(static_cast<int64_t>(address), bytes * columns, 16),
             columns, stage + row * type.getColumns());
  }
}

/// The rules of cuTensorMapEncodeTiled, and that the box is `rows` of one panel of the stage.
void checkTensorMap(Grid &grid, const TensorMap &map, tile::BufferType type, int64_t rows) {
  bool valid = map.address > 0 && map.address % 16 == 0 &&
               map.elementBytes == type.getElementBytes() && map.box[0] == type.getPanelColumns() &&
               map.box[1] * map.box[2] * map.box[3] == rows && rows > 0 && rows % 8 == 0 &&
               type.getRows() % rows == 0;
  for (int64_t size : ArrayRef(map.sizes).take_front(rankOf(map)))
    valid &= size > 0 && size <= int64_t{1} << 32;
  for (int64_t stride : map.strides)
    valid &= stride >= 0 && stride < int64_t{1} << 40 && stride % 16 == 0;
  if (!valid)
    fail(ATTNC_DEVICE_ERROR, "copies through a tensor map that a GPU would refuse");
  // A GPU may touch the map's own address for rows that are outside.
  grid.memory.read(map.address, 1, 16);
}

/// The write belongs to the barrier's phase, so only a wait for that orders a read after it.
void landOnBarrier(WarpGroup &group, History &history, Allocation &barriers, Cell index,
                   std::function<void()> land) {
  ThreadBlock::arrive(group, barriers, index, group.warps, std::move(land));
  const Barrier &barrier = barriers.barriers[index];
  history.writer = barrier.actor;
  history.written = barrier.completed + 1;
}

void landOnAwait(WarpGroup &group, History &history, const std::function<void()> &land) {
  history.writtenAt = INT64_MAX;
  group.copies.emplace_back([&group, &history, land] {
    land();
    history.writtenAt = group.syncs;
    history.written = group.clock[group.actor];
  });
}

/// A row whose address is 0 gives zeros.
void landRows(WarpGroup &group, tile::BufferType type, float *stage, int64_t columns, Type stored,
              function_ref<int64_t(int64_t row)> addressOf) {
  int64_t width = std::min(columns, type.getColumns());
  std::fill_n(stage, type.getRows() * type.getColumns(), 0);
  for (int64_t row = 0; row < type.getRows() && width > 0; ++row)
    if (int64_t address = addressOf(row))
      decode(stored,
             memoryOf(group, false)
                 .read(address, width * bytesOf(stored), bytesOf(stored) == 1 ? 8 : 16),
             width, stage + row * type.getColumns());
}

Action copy(tile::CopyOp op) {
  return always([type = op.getBuffer().getType(), fifth = op.getFifth(),
                 hasColumn = op.getColumn() != nullptr,
                 hasOffset = op.getOffset() != nullptr](WarpGroup &group, Array &, Operands v) {
    Grid &grid = group.block.grid;
    const TensorMap &map = grid.tensorMaps[v[0]->scalar()];
    checkTensorMap(grid, map, type, type.getRows());
    if ((fifth || hasOffset) != (rankOf(map) == 5))
      fail(ATTNC_DEVICE_ERROR, "copies with the wrong number of coordinates");
    std::array<int64_t, 5> origin = {hasColumn ? v[8]->scalar() : 0, v[1]->scalar(), v[2]->scalar(),
                                     v[3]->scalar(),
                                     hasOffset ? v.back()->scalar() : fifth.value_or(0)};
    Allocation &buffer = allocationOf(group, v[4]->scalar()),
               &barriers = allocationOf(group, v[6]->scalar());
    History &history = group.write(buffer, v[5]->scalar());
    float *stage = stageOf(buffer, v[5]->scalar());
    landOnBarrier(group, history, barriers, v[7]->scalar(),
                  [=, &grid] { landCopy(grid.memory, map, origin, type, stage); });
  });
}

Action copyRuns(tile::CopyRunsOp op) {
  return always([type = op.getBuffer().getType()](WarpGroup &group, Array &, Operands v) {
    Grid &grid = group.block.grid;
    const TensorMap &map = grid.tensorMaps[v[0]->scalar()];
    int64_t run = v[9]->scalar();
    checkTensorMap(grid, map, type, run);
    std::vector<std::array<int64_t, 5>> origins(type.getRows() / run);
    for (int64_t lane = 0; lane < std::ssize(origins); ++lane)
      origins[lane] = {v[8]->scalar(), v[1]->at(0, lane), v[2]->scalar(), v[3]->at(0, lane)};
    Allocation &buffer = allocationOf(group, v[4]->scalar());
    History &history = group.write(buffer, v[5]->scalar());
    landOnBarrier(group, history, allocationOf(group, v[6]->scalar()), v[7]->scalar(),
                  [=, &grid, stage = stageOf(buffer, v[5]->scalar())] {
                    for (auto [index, origin] : llvm::enumerate(origins))
                      landCopy(grid.memory, map, origin, type,
                               stage + index * run * type.getColumns());
                  });
  });
}

Action copyRows(tile::CopyRowsOp op) {
  return always([type = op.getBuffer().getType()](WarpGroup &group, Array &, Operands v) {
    std::array<Cell, 9> cells{};
    llvm::transform(v, cells.begin(), [](const Array *x) { return x->scalar(); });
    Allocation &buffer = allocationOf(group, cells[7]);
    History &history = group.writeTogether(buffer, cells[8]);
    landOnAwait(group, history, [cells, type, &group, stage = stageOf(buffer, cells[8])] {
      landRows(group, type, stage, cells[3], type.getElement(), [&](int64_t row) {
        auto [address, rowBytes, rows, columns, bits, matrixBytes, matrices, allocation, index] =
            cells;
        int64_t matrix = row >> bits, within = row - (matrix << bits);
        return within < rows && matrix < matrices
                   ? address + within * rowBytes + matrix * matrixBytes
                   : 0;
      });
    });
  });
}

void scaleRows(tile::BufferType type, float *stage, int64_t groups,
               function_ref<double(int64_t row, int64_t group)> scaleOf) {
  int32_t dtype = floatDtype(type.getElement());
  int64_t width = type.getColumns() / groups;
  for (int64_t run = 0; run < type.getRows() * groups; ++run) {
    auto scale = static_cast<float>(scaleOf(run / groups, run % groups));
    for (float &x : MutableArrayRef(stage + run * width, width))
      x = static_cast<float>(roundTo(dtype, x * scale));
  }
}

/// `addressOf` a row points at its column `first`.
void landScaledRows(WarpGroup &group, tile::BufferType type, float *stage, int64_t first,
                    int64_t end, function_ref<int64_t(int64_t row)> addressOf) {
  for (int64_t row = 0; row < type.getRows(); ++row) {
    int64_t address = addressOf(row);
    const char *source =
        address ? memoryOf(group, false).read(address - first, ScaledRow::kBytes, 16) : nullptr;
    for (int64_t column = first; column < first + type.getColumns(); ++column)
      *stage++ =
          source && column < end ? decodeScaled(source, column, floatDtype(type.getElement())) : 0;
  }
}

Action gatherRows(tile::GatherRowsOp op) {
  tile::BufferType type = op.getBuffer().getType();
  return always([type, stored = op.getFormat().value_or(type.getElement()),
                 signals = op.getBarriers() != nullptr,
                 end = static_cast<int64_t>(op.getScaledColumns()),
                 isScaled = op.getScales() != nullptr](WarpGroup &group, Array &, Operands v) {
    Allocation &buffer = allocationOf(group, v[2]->scalar());
    History &history = group.writeTogether(buffer, v[3]->scalar());
    auto land = [=, &group, addresses = *v[0], columns = v[1]->scalar(),
                 scales = isScaled ? *v.back() : Array(), stage = stageOf(buffer, v[3]->scalar())] {
      tile::GatherLayout layout(type.getRows(), group.warps);
      auto addressOf = [&](int64_t row) { return addresses.at(0, layout.entryOf(row)); };
      if (end > 0)
        landScaledRows(group, type, stage, end - columns, end, addressOf);
      else
        landRows(group, type, stage, columns, stored, addressOf);
      if (isScaled)
        scaleRows(type, stage, 1,
                  [&](int64_t row, int64_t) { return real(scales.at(0, layout.entryOf(row))); });
    };
    if (signals) {
      history.needsFence = true;
      landOnBarrier(group, history, allocationOf(group, v[4]->scalar()), v[5]->scalar(), land);
      return;
    }
    // A group that awaits its own rows can make the fence for others too.
    history.isUnfenced = true;
    landOnAwait(group, history, [land, &group, &history] {
      land();
      group.oweFence(history);
    });
  });
}

Action widen(tile::WidenOp op) {
  return always([type = op.getBuffer().getType(), groups = static_cast<int64_t>(op.getGroups())](
                    WarpGroup &group, Array &, Operands v) {
    Allocation &bytes = allocationOf(group, v[0]->scalar()),
               &buffer = allocationOf(group, v[2]->scalar());
    group.read(bytes, v[1]->scalar());
    group.oweFence(group.write(buffer, v[3]->scalar()));
    float *stage = stageOf(buffer, v[3]->scalar());
    std::copy_n(stageOf(bytes, v[1]->scalar()), type.getRows() * type.getColumns(), stage);
    if (v.size() < 5)
      return;
    Allocation &scales = allocationOf(group, v[4]->scalar());
    scaleRows(type, stage, groups, [&](int64_t row, int64_t part) {
      int64_t word = (v[1]->scalar() * groups + part) * type.getRows() + row;
      group.read(scales, word);
      return std::bit_cast<float>(scales.words[word]);
    });
  });
}

Action awaitCopies(tile::AwaitCopiesOp op) {
  return always([later = op.getLater()](WarpGroup &group, Array &, Operands) {
    for (; group.copies.size() > later; group.copies.pop_front())
      group.copies.front()();
  });
}

Action loadOperand(tile::LoadOperandOp op) {
  return always([type = op.getType(), stored = op.getBuffer().getType(),
                 isTransposed = op.getTransposed()](WarpGroup &group, Array &result, Operands v) {
    Allocation &buffer = allocationOf(group, v[0]->scalar());
    Cell first = v[1]->scalar();
    std::vector<float> cells;
    for (Cell index = first; std::ssize(cells) < type.getRows() * type.getColumns();
         index = std::min(index + 1, stored.getStages() - 1)) {
      group.read(buffer, index);
      llvm::append_range(cells,
                         ArrayRef(stageOf(buffer, index), stored.getRows() * stored.getColumns()));
    }
    result.reshape(type.getRows(), type.getColumns());
    result.fill([&](int64_t row, int64_t column) {
      return cellOf(double{
          cells[isTransposed ? column * type.getRows() + row : row * type.getColumns() + column]});
    });
  });
}

Action storeOperand(tile::StoreOperandOp op) {
  return always([type = op.getTile().getType()](WarpGroup &group, Array &, Operands v) {
    Allocation &buffer = allocationOf(group, v[1]->scalar());
    group.oweFence(group.writeTogether(buffer, v[2]->scalar()));
    llvm::copy(floatsOf(*v[0], type.getRows(), type.getColumns()), stageOf(buffer, v[2]->scalar()));
  });
}

Action loadRows(tile::LoadRowsOp op) {
  return always([type = op.getType()](WarpGroup &group, Array &result, Operands v) {
    int64_t bytes = bytesOf(type.getElement());
    result.reshape(type.getRows(), type.getColumns());
    const char *source = nullptr;
    int64_t width = v.size() > 2 ? std::min(v[2]->scalar(), result.columns) : result.columns;
    result.fill([&](int64_t row, int64_t column) {
      if (!v[1]->at(row, 0) || column >= width)
        return Cell{0};
      if (column == 0)
        source = memoryOf(group, false).read(v[0]->at(row, 0), width * bytes, 2 * bytes);
      return loadCell(type.getElement(), source + column * bytes);
    });
  });
}

Action storeRows(tile::StoreRowsOp op) {
  return always([type = op.getTile().getType(), columns = static_cast<int64_t>(op.getColumns()),
                 adds = op.getAdds()](WarpGroup &group, Array &, Operands v) {
    for (int64_t row = 0; row < type.getRows(); ++row) {
      if (!v[2]->at(row, 0))
        continue;
      int64_t bytes = bytesOf(type.getElement());
      char *target = memoryOf(group, true).write(v[1]->at(row, 0), bytes * columns, 16);
      for (int64_t column = 0; column < columns; ++column) {
        char *place = target + bytes * column;
        Cell cell = v[0]->at(row, column);
        storeCell(type.getElement(), place,
                  adds ? cellOf(real(cell) + loadAs<float>(place)) : cell);
      }
    }
  });
}

/// Offers each element of a tile its place in memory. A block is simply kept row by row.
template <typename Visit>
void forEachSum(WarpGroup &group, tile::RegType type, int64_t address, int64_t bandBytes,
                Visit visit) {
  using tile::kSumsBlock;
  for (int64_t row = 0; row < type.getRows(); ++row) {
    for (int64_t first = 0; first < type.getColumns(); first += kSumsBlock) {
      int64_t rowBytes = tile::sumsBlockBytes(type.getColumns()) / kSumsBlock;
      int64_t offset = row / kSumsBlock * bandBytes + first / kSumsBlock * tile::kSumsBlockBytes +
                       row % kSumsBlock * rowBytes;
      char *memory = memoryOf(group, true).write(address + offset, rowBytes, 16);
      for (int64_t column = first; column < std::min(first + kSumsBlock, type.getColumns());
           ++column)
        visit(row, column, memory + (column - first) * sizeof(float));
    }
  }
}

Action storeSums(tile::StoreSumsOp op) {
  return always([type = op.getTile().getType(), bandBytes = static_cast<int64_t>(op.getBandBytes()),
                 adds = op.getAdds()](WarpGroup &group, Array &, Operands v) {
    forEachSum(group, type, v[1]->scalar(), bandBytes, [&](int64_t row, int64_t column, char *sum) {
      storeAs(sum,
              static_cast<float>(real(v[0]->at(row, column))) + (adds ? loadAs<float>(sum) : 0));
    });
  });
}

/// The history of a block's first word stands for all of it.
Action stageSums(tile::StageSumsOp op) {
  return always(
      [columns = op.getTile().getType().getColumns()](WarpGroup &group, Array &, Operands v) {
        Allocation &staging = allocationOf(group, v[1]->scalar());
        int64_t first = group.index * tile::kSumsBlock * columns;
        group.oweFence(group.write(staging, first));
        llvm::transform(floatsOf(*v[0], tile::kSumsBlock, columns), &staging.words[first],
                        std::bit_cast<int32_t, float>);
      });
}

Action sendSums(tile::SendSumsOp op) {
  return always([bytes = op.getBlockBytes()](WarpGroup &group, Array &, Operands v) {
    if (!v[3]->scalar())
      return;
    Allocation &staging = allocationOf(group, v[0]->scalar());
    int64_t count = bytes / 4, first = group.index * count;
    if (group.read(staging, first).isUnfenced)
      fail(ATTNC_DEVICE_ERROR, "sends ", staging.name(first), " without a fence");
    char *sum = memoryOf(group, true).write(v[2]->scalar(), bytes, 16);
    int64_t columns = v[1]->scalar(), width = count / tile::kSumsBlock;
    if (columns <= 0 || columns > width || columns % 8 != 0)
      fail(ATTNC_DEVICE_ERROR, "sends ", columns, " of the ", width, " columns of its sums");
    for (int64_t index = 0; index < count; ++index, sum += sizeof(float))
      if (index % width < columns)
        storeAs(sum, loadAs<float>(sum) + std::bit_cast<float>(staging.words[first + index]));
  });
}

Action loadSums(tile::LoadSumsOp op) {
  return always([type = op.getType()](WarpGroup &group, Array &result, Operands v) {
    result.reshape(type.getRows(), type.getColumns());
    forEachSum(group, type, v[0]->scalar(), 0, [&](int64_t row, int64_t column, const char *sum) {
      result.cells[row * result.columns + column] = cellOf(double{loadAs<float>(sum)});
    });
  });
}

} // namespace

Action transferInstruction(Operation *op) {
  return llvm::TypeSwitch<Operation *, Action>(op)
      .Case(copy)
      .Case(copyRuns)
      .Case(copyRows)
      .Case(gatherRows)
      .Case(widen)
      .Case(awaitCopies)
      .Case(loadOperand)
      .Case(storeOperand)
      .Case(storeSums)
      .Case(stageSums)
      .Case(sendSums)
      .Case(loadSums)
      .Case(loadRows)
      .Case(storeRows)
      .Default(nullptr);
}

} // namespace attnc::sim
