// What each op of the `tile` dialect does.
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "simulator/Bytecode.h"
#include "simulator/ScalarOps.h"

namespace attnc::sim {
namespace {

/// An action that never waits.
template <typename Body>
Action always(Body body) {
  return [body](Team &team, Array &result, Operands v) {
    body(team, result, v);
    return true;
  };
}

/// Visits each element of the broadcast operands. `element` gets their cells and gives the
/// result's.
template <typename Element>
Action perElement(Element element) {
  return always([element](Team &team, Array &result, Operands v) {
    result.reshapeToHold(v);
    result.fill([&](int64_t row, int64_t column) {
      std::array<Cell, 3> cells{};
      for (size_t i = 0; i < v.size(); ++i)
        cells[i] = v[i]->at(row, column);
      return element(team, cells);
    });
  });
}

Allocation &allocationOf(Team &team, Cell index) { return team.block.allocations[index]; }

float *stageOf(Allocation &buffer, int64_t stage) {
  return &buffer.elements[stage * (buffer.elements.size() / buffer.histories.size())];
}

std::vector<float> floatsOf(const Array &tile, int64_t rows, int64_t columns) {
  std::vector<float> floats(rows * columns);
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; column < columns; ++column)
      floats[row * columns + column] = static_cast<float>(real(tile.at(row, column)));
  return floats;
}

GlobalMemory &memoryOf(Team &team, bool sharedWithPrevious) {
  if (sharedWithPrevious && team.block.grid.overlapsPrevious && !team.block.hasAwaitedPrevious)
    fail(ATTNC_DEVICE_ERROR, "uses global memory before waiting for the previous kernel");
  return team.block.grid.memory;
}

//===-- Copies --------------------------------------------------------------------------------===//

size_t rankOf(const TensorMap &map) { return map.sizes[4] ? 5 : 4; }

void landCopy(GlobalMemory &memory, const TensorMap &map, const std::array<int64_t, 5> &origin,
              tile::BufferType type, float *stage) {
  auto decode = type.getElement().isBF16() ? bf16ToFloat : f16ToFloat;
  int64_t columns = std::min(type.getColumns(), map.sizes[0]);
  std::fill_n(stage, type.getRows() * type.getColumns(), 0);
  for (int64_t row = 0; row < type.getRows(); ++row) {
    std::array<int64_t, 5> at = {0, origin[1] + row % map.box[1], origin[2] + row / map.box[1],
                                 origin[3], origin[4]};
    uint64_t address = map.address;
    bool inside = true;
    for (size_t i = 1; i < rankOf(map); ++i) {
      inside &= at[i] >= 0 && at[i] < map.sizes[i];
      address += static_cast<uint64_t>(at[i]) * map.strides[i - 1];
    }
    if (!inside)
      continue;
    const char *source = memory.read(static_cast<int64_t>(address), 2 * columns, 16);
    for (int64_t column = 0; column < columns; ++column)
      stage[row * type.getColumns() + column] = decode(loadAs<uint16_t>(source + 2 * column));
  }
}

/// The rules of cuTensorMapEncodeTiled, and that the box is one panel of the stage.
void checkTensorMap(const TensorMap &map, tile::BufferType type) {
  bool valid = map.address > 0 && map.address % 16 == 0 && map.box[0] == type.getPanelColumns() &&
               map.box[1] * map.box[2] == type.getRows() && map.box[3] == 1;
  for (int64_t size : ArrayRef(map.sizes).take_front(rankOf(map)))
    valid &= size > 0 && size <= int64_t{1} << 32;
  for (int64_t stride : map.strides)
    valid &= stride >= 0 && stride < int64_t{1} << 40 && stride % 16 == 0;
  if (!valid)
    fail(ATTNC_DEVICE_ERROR, "copies through a tensor map that a GPU would refuse");
}

Action copy(tile::CopyOp op) {
  return always(
      [type = op.getBuffer().getType(), fifth = op.getFifth()](Team &team, Array &, Operands v) {
        Grid &grid = team.block.grid;
        const TensorMap &map = grid.tensorMaps[v[0]->scalar()];
        checkTensorMap(map, type);
        if (fifth.has_value() != (rankOf(map) == 5))
          fail(ATTNC_DEVICE_ERROR, "copies with the wrong number of coordinates");
        // A GPU may touch the map's own address for rows that are outside.
        grid.memory.read(map.address, 1, 16);
        std::array<int64_t, 5> origin = {0, v[1]->scalar(), v[2]->scalar(), v[3]->scalar(),
                                         fifth.value_or(0)};
        Allocation &buffer = allocationOf(team, v[4]->scalar()),
                   &barriers = allocationOf(team, v[6]->scalar());
        History &history = team.write(buffer, v[5]->scalar());
        float *stage = stageOf(buffer, v[5]->scalar());
        ThreadBlock::arrive(team, barriers, v[7]->scalar(), 1,
                            [=, &grid] { landCopy(grid.memory, map, origin, type, stage); });
        // The write belongs to the barrier's phase, so only a wait for that orders a read after it.
        const Barrier &barrier = barriers.barriers[v[7]->scalar()];
        history.writer = barrier.actor;
        history.written = barrier.completed + 1;
      });
}

Action loadOperand(tile::LoadOperandOp op) {
  return always([type = op.getType()](Team &team, Array &result, Operands v) {
    Allocation &buffer = allocationOf(team, v[0]->scalar());
    team.read(buffer, v[1]->scalar());
    const float *stage = stageOf(buffer, v[1]->scalar());
    result.reshape(type.getRows(), type.getColumns());
    std::transform(stage, stage + result.cells.size(), result.cells.begin(),
                   [](double x) { return cellOf(x); });
  });
}

Action storeOperand(tile::StoreOperandOp op) {
  return always([type = op.getTile().getType()](Team &team, Array &, Operands v) {
    Allocation &buffer = allocationOf(team, v[1]->scalar());
    team.write(buffer, v[2]->scalar());
    llvm::copy(floatsOf(*v[0], type.getRows(), type.getColumns()), stageOf(buffer, v[2]->scalar()));
  });
}

Action loadRows(tile::LoadRowsOp op) {
  return always([type = op.getType()](Team &team, Array &result, Operands v) {
    int64_t bytes = bytesOf(type.getElement());
    result.reshape(type.getRows(), type.getColumns());
    const char *source = nullptr;
    result.fill([&](int64_t row, int64_t column) {
      if (!v[1]->at(row, 0))
        return Cell{0};
      if (column == 0)
        source = memoryOf(team, false).read(v[0]->at(row, 0), result.columns * bytes, 2 * bytes);
      return loadCell(type.getElement(), source + column * bytes);
    });
  });
}

Action storeRows(tile::StoreRowsOp op) {
  return always([type = op.getTile().getType(),
                 columns = static_cast<int64_t>(op.getColumns())](Team &team, Array &, Operands v) {
    for (int64_t row = 0; row < type.getRows(); ++row) {
      if (!v[2]->at(row, 0))
        continue;
      char *target = memoryOf(team, true).write(v[1]->at(row, 0), 2 * columns, 16);
      for (int64_t column = 0; column < columns; ++column)
        storeCell(type.getElement(), target + 2 * column, v[0]->at(row, column));
    }
  });
}

/// Offers each element of a tile its place in memory. A block is simply kept row by row.
template <typename Visit>
void forEachSum(Team &team, tile::RegType type, int64_t address, Visit visit) {
  using tile::kSumsBlock;
  int64_t rows = type.getRows(), columns = type.getColumns();
  int64_t blocks = llvm::divideCeilSigned(columns, kSumsBlock);
  char *memory =
      memoryOf(team, true).write(address, rows / kSumsBlock * blocks * tile::kSumsBlockBytes, 16);
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; column < columns; ++column)
      visit(row, column,
            memory + (row / kSumsBlock * blocks + column / kSumsBlock) * tile::kSumsBlockBytes +
                (row % kSumsBlock * kSumsBlock + column % kSumsBlock) * sizeof(float));
}

Action storeSums(tile::StoreSumsOp op) {
  return always([type = op.getTile().getType(),
                 adds = op.getStaging() != nullptr](Team &team, Array &, Operands v) {
    forEachSum(team, type, v[1]->scalar(), [&](int64_t row, int64_t column, char *sum) {
      storeAs(sum,
              static_cast<float>(real(v[0]->at(row, column))) + (adds ? loadAs<float>(sum) : 0));
    });
  });
}

Action loadSums(tile::LoadSumsOp op) {
  return always([type = op.getType()](Team &team, Array &result, Operands v) {
    result.reshape(type.getRows(), type.getColumns());
    forEachSum(team, type, v[0]->scalar(), [&](int64_t row, int64_t column, const char *sum) {
      result.cells[row * result.columns + column] = cellOf(double{loadAs<float>(sum)});
    });
  });
}

//===-- Products ------------------------------------------------------------------------------===//

/// sums += lhs x rhs, all row by row.
#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void multiply(const float *__restrict lhs, const float *__restrict rhs, float *__restrict sums,
              int64_t rows, int64_t depth, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, lhs += depth, sums += columns) {
    for (int64_t k = 0; k < depth; k += 4) {
      const float *b = rhs + k * columns;
      for (int64_t j = 0; j < columns; ++j)
        sums[j] += (lhs[k] * b[j] + lhs[k + 1] * b[columns + j]) +
                   (lhs[k + 2] * b[2 * columns + j] + lhs[k + 3] * b[3 * columns + j]);
    }
  }
}

/// The 64 columns of a panel. Those past the stage's own are zeros, as a copy leaves them.
std::vector<float> panelOf(const float *stage, tile::BufferType type, int64_t panel) {
  int64_t width = type.getPanelColumns(), first = panel * width;
  if (panel < 0 || panel >= type.getPanels())
    fail(ATTNC_DEVICE_ERROR, "multiplies panel ", panel, ", which is outside its stage");
  std::vector<float> part(type.getRows() * width);
  for (int64_t row = 0; row < type.getRows(); ++row)
    std::copy_n(stage + row * type.getColumns() + first, std::min(width, type.getColumns() - first),
                &part[row * width]);
  return part;
}

std::vector<float> transposed(const float *matrix, int64_t rows, int64_t columns) {
  std::vector<float> flipped(rows * columns);
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; column < columns; ++column)
      flipped[column * rows + row] = matrix[row * columns + column];
  return flipped;
}

Action matmul(tile::MatmulOp op) {
  int64_t rows = op.getType().getTile().getRows(), columns = op.getType().getTile().getColumns();
  return always([=, depth = op.getDepth(), staged = op.getLhsStage() != nullptr,
                 lhsPanel = op.getLhsPanel() != nullptr, rhsPanel = op.getRhsPanel() != nullptr,
                 flipsRhs = op.getTransposeRhs()](Team &team, Array &result, Operands v) {
    Team::Product product{++team.products};
    auto takeStage = [&](bool hasPanel) {
      Allocation &buffer = allocationOf(team, v.consume_front()->scalar());
      auto type = cast<tile::BufferType>(buffer.op.getType());
      Cell index = v.consume_front()->scalar();
      ++product.operands.emplace_back(&team.read(buffer, index))->readsInFlight;
      const float *stage = stageOf(buffer, index);
      return hasPanel ? panelOf(stage, type, v.consume_front()->scalar())
                      : std::vector(stage, stage + type.getRows() * type.getColumns());
    };
    std::vector<float> lhs =
        staged ? takeStage(lhsPanel) : floatsOf(*v.consume_front(), rows, depth);
    std::vector<float> rhs = takeStage(rhsPanel);
    if (lhsPanel)
      lhs = transposed(lhs.data(), depth, rows);
    if (flipsRhs)
      rhs = transposed(rhs.data(), columns, depth);
    std::vector<float> sums = floatsOf(v.empty() ? Array() : *v[0], rows, columns);
    multiply(lhs.data(), rhs.data(), sums.data(), rows, depth, columns);
    result.reshape(rows, columns);
    llvm::transform(sums, result.cells.begin(), [](double x) { return cellOf(x); });
    result.product = product.number;
    team.inFlight.push_back(product);
  });
}

Action wait(tile::WaitOp op) {
  return always([later = op.getLater()](Team &team, Array &result, Operands v) {
    for (; team.inFlight.size() > later; team.inFlight.pop_front()) {
      for (History *operand : team.inFlight.front().operands) {
        --operand->readsInFlight;
        team.finishRead(*operand);
      }
    }
    if (!team.inFlight.empty() && team.inFlight.front().number <= v[0]->product)
      fail(ATTNC_DEVICE_ERROR, "reads an accumulator whose product is still in flight");
    result = *v[0];
  });
}

//===-- Register tiles ------------------------------------------------------------------------===//

Action iota(tile::IotaOp op) {
  return always([type = op.getType(), index = op.getIndex()](Team &team, Array &result, Operands) {
    result.reshape(type.getRows(), type.getColumns());
    result.fill([&](int64_t row, int64_t column) {
      int64_t ofThread = type.getLayout() == tile::Layout::Mma
                             ? column & 6
                             : column % (team.warps * tile::kWarpThreads);
      return index == tile::Index::Row            ? row
             : index == tile::Index::ThreadColumn ? ofThread
                                                  : column - ofThread;
    });
  });
}

/// Which lane of a quad holds a column of an `mma` tile.
int64_t laneOf(int64_t column, int64_t columns) {
  return (columns == 4 ? column : column >> 1) & 3;
}

Action reduceRows(tile::ReduceRowsOp op) {
  return always([type = op.getTile().getType(), outputs = op.getType().getColumns(),
                 combiner = op.getCombiner()](Team &, Array &result, Operands v) {
    bool compares = combiner == tile::Combiner::Max || combiner == tile::Combiner::Min;
    auto combined = [&](Cell x, Cell y) {
      if (!compares)
        return combiner == tile::Combiner::Or ? x | y
                                              : cellOf(roundTo(ATTNC_F32, real(x) + real(y)));
      bool better = combiner == tile::Combiner::Max ? real(y) > real(x) : real(y) < real(x);
      return better || std::isnan(real(x)) ? y : x;
    };
    result.reshape(type.getRows(), outputs);
    for (int64_t row = 0; row < type.getRows(); ++row) {
      std::array<Cell, 4> quad{};
      quad.fill(compares ? cellOf(std::nan("")) : 0);
      for (int64_t column = 0; column < type.getColumns(); ++column) {
        Cell &lane = quad[laneOf(column, type.getColumns())];
        lane = combined(lane, v[0]->at(row, column));
      }
      if (outputs == 1)
        quad[0] = combined(combined(quad[0], quad[1]), combined(quad[2], quad[3]));
      std::copy_n(quad.begin(), outputs, &result.cells[row * outputs]);
    }
  });
}

Action spread(tile::SpreadOp op) {
  return always([type = op.getType()](Team &, Array &result, Operands v) {
    result.reshape(type.getRows(), type.getColumns());
    result.fill(
        [&](int64_t row, int64_t column) { return v[0]->at(row, laneOf(column, result.columns)); });
  });
}

Cell combineIntegers(tile::Combiner combiner, Cell x, Cell y) {
  if (combiner == tile::Combiner::Add)
    return static_cast<Cell>(static_cast<uint64_t>(x) + static_cast<uint64_t>(y));
  return combiner == tile::Combiner::Or    ? x | y
         : combiner == tile::Combiner::Max ? std::max(x, y)
                                           : std::min(x, y);
}

Action reduce(tile::ReduceOp op) {
  return always([combiner = op.getCombiner(), type = op.getTile().getType()](Team &, Array &result,
                                                                             Operands v) {
    Cell total = combiner == tile::Combiner::Add ? 0 : v[0]->scalar();
    for (int64_t row = 0; row < type.getRows(); ++row)
      for (int64_t column = 0; column < type.getColumns(); ++column)
        total = combineIntegers(combiner, total, v[0]->at(row, column));
    result.set(llvm::SignExtend64(total, type.getElement().getIntOrFloatBitWidth()));
  });
}

//===-- Scalars in memory ---------------------------------------------------------------------===//

using Cells = const std::array<Cell, 3> &;

Action load(tile::LoadOp op) {
  return perElement([type = op.getType(), bytes = bytesOf(op.getType()),
                     constant = op.getConstant()](Team &team, Cells v) {
    return v[1] ? loadCell(type, memoryOf(team, !constant).read(v[0], bytes, bytes)) : v[2];
  });
}

Action store(tile::StoreOp op) {
  return perElement([type = op.getValue().getType()](Team &team, Cells v) {
    if (v[2])
      storeCell(type, memoryOf(team, true).write(v[1], bytesOf(type), bytesOf(type)), v[0]);
    return 0;
  });
}

Action atomic(tile::AtomicOp op) {
  return perElement(
      [type = op.getValue().getType(), combiner = op.getCombiner()](Team &team, Cells v) {
        if (v[2]) {
          char *target = memoryOf(team, true).write(v[1], bytesOf(type), bytesOf(type));
          storeCell(type, target, combineIntegers(combiner, loadCell(type, target), v[0]));
        }
        return 0;
      });
}

Cell takeTicket(Team &team, Cells v) {
  char *counter = memoryOf(team, true).write(v[0], sizeof(int32_t), sizeof(int32_t));
  auto ticket = loadAs<int32_t>(counter);
  storeAs(counter, static_cast<uint32_t>(ticket) + 1);
  return ticket;
}

Cell readWord(Team &team, Cells v) {
  team.read(allocationOf(team, v[0]), v[1]);
  return allocationOf(team, v[0]).words[v[1]];
}

Cell writeWord(Team &team, Cells v) {
  team.write(allocationOf(team, v[1]), v[2]);
  return allocationOf(team, v[1]).words[v[2]] = static_cast<int32_t>(v[0]);
}

Cell addToWord(Team &team, Cells v) {
  Cell old = readWord(team, {v[1], v[2]});
  writeWord(team, {old + v[0], v[1], v[2]});
  return old;
}

} // namespace

Action tileInstruction(Operation *op) {
  return llvm::TypeSwitch<Operation *, Action>(op)
      .Case([](tile::BlockIdOp) {
        return perElement([](Team &team, Cells) { return team.block.id; });
      })
      .Case([](tile::ArriveOp) {
        return always([](Team &team, Array &, Operands v) {
          if (v[2]->scalar())
            ThreadBlock::arrive(team, allocationOf(team, v[0]->scalar()), v[1]->scalar(),
                                team.warps);
        });
      })
      .Case([](tile::AwaitOp) {
        return [](Team &team, Array &, Operands v) {
          return ThreadBlock::await(team, allocationOf(team, v[0]->scalar()), v[1]->scalar(),
                                    v[2]->scalar());
        };
      })
      .Case([](tile::MeetOp op) {
        return [warps = static_cast<int64_t>(op.getWarps()),
                passing = op.getPassing()](Team &team, Array &, Operands v) {
          return team.block.meet(team, v[0]->scalar(), warps, passing);
        };
      })
      .Case([](tile::AwaitPreviousKernelOp) {
        return always([](Team &team, Array &, Operands) { team.block.hasAwaitedPrevious = true; });
      })
      .Case<tile::StartNextKernelOp, tile::PrefetchOp>(
          [](auto) { return always([](auto &&...) {}); })
      .Case(copy)
      .Case(loadOperand)
      .Case(storeOperand)
      .Case(storeSums)
      .Case(loadSums)
      .Case(loadRows)
      .Case(storeRows)
      .Case(matmul)
      .Case(wait)
      .Case(iota)
      .Case(reduceRows)
      .Case(spread)
      .Case(reduce)
      .Case(load)
      .Case(store)
      .Case(atomic)
      .Case([](tile::AddToWordOp) { return perElement(addToWord); })
      .Case([](tile::TakeTicketOp) { return perElement(takeTicket); })
      .Case([](tile::ReadOp) { return perElement(readWord); })
      .Case([](tile::WriteOp) { return perElement(writeWord); })
      .Case([](tile::WarnOp op) {
        return always([op](Team &team, Array &, Operands v) {
          if (team.block.grid.warn && llvm::any_of(v[0]->cells, [](Cell x) { return x != 0; }))
            team.block.grid.warn(op);
        });
      })
      .DefaultUnreachable("every op that can stand in a role is handled");
}

} // namespace attnc::sim
