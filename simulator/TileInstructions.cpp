// The `tile` ops that synchronise, or work on registers and scalars.
#include "simulator/Actions.h"

namespace attnc::sim {
namespace {

/// Visits each element of the broadcast operands. `element` gets their cells and gives the
/// result's.
template <typename Element>
Action perElement(Element element) {
  return always([element](WarpGroup &group, Array &result, Operands v) {
    result.reshapeToHold(v);
    result.fill([&](int64_t row, int64_t column) {
      std::array<Cell, 4> cells{};
      for (size_t i = 0; i < v.size(); ++i)
        cells[i] = v[i]->at(row, column);
      return element(group, cells);
    });
  });
}

//===-- Register tiles ------------------------------------------------------------------------===//

Action iota(tile::IotaOp op) {
  return always([type = op.getType(), index = op.getIndex()](WarpGroup &, Array &result, Operands) {
    result.reshape(type.getRows(), type.getColumns());
    result.fill([&](int64_t row, int64_t column) {
      int64_t ofThread = type.getLayout().threadColumn(column);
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

Cell combineIntegers(tile::Combiner combiner, Cell x, Cell y) {
  if (combiner == tile::Combiner::Add)
    return static_cast<Cell>(static_cast<uint64_t>(x) + static_cast<uint64_t>(y));
  return combiner == tile::Combiner::Or    ? x | y
         : combiner == tile::Combiner::Max ? std::max(x, y)
                                           : std::min(x, y);
}

Action reduceRows(tile::ReduceRowsOp op) {
  return always([type = op.getTile().getType(), outputs = op.getType().getColumns(),
                 combiner = op.getCombiner()](WarpGroup &, Array &result, Operands v) {
    bool compares = combiner == tile::Combiner::Max || combiner == tile::Combiner::Min;
    bool isFloat = type.getElement().isF32();
    auto combined = [&](Cell x, Cell y) {
      if (!isFloat)
        return combineIntegers(combiner, x, y);
      if (!compares)
        return cellOf(roundTo(ATTNC_F32, real(x) + real(y)));
      bool better = combiner == tile::Combiner::Max ? real(y) > real(x) : real(y) < real(x);
      return better || std::isnan(real(x)) ? y : x;
    };
    result.reshape(type.getRows(), outputs);
    for (int64_t row = 0; row < type.getRows(); ++row) {
      std::array<Cell, 4> quad{};
      quad.fill(isFloat ? cellOf(compares ? std::nan("") : -0.0) : compares ? INT32_MIN : 0);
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
  return always([type = op.getType()](WarpGroup &, Array &result, Operands v) {
    result.reshape(type.getRows(), type.getColumns());
    result.fill(
        [&](int64_t row, int64_t column) { return v[0]->at(row, laneOf(column, result.columns)); });
  });
}

Action slice(tile::SliceOp op) {
  return always([type = op.getType(), first = static_cast<int64_t>(op.getFirst())](
                    WarpGroup &, Array &result, Operands v) {
    result.reshape(type.getRows(), type.getColumns());
    result.fill([&](int64_t row, int64_t column) { return v[0]->at(row, first + column); });
  });
}

Action join(tile::JoinOp op) {
  SmallVector<std::pair<size_t, int64_t>> sources;
  for (auto [index, type] : llvm::enumerate(op.getTiles().getTypes()))
    for (int64_t column = 0; column < cast<tile::RegType>(type).getColumns(); ++column)
      sources.emplace_back(index, column);
  return always([type = op.getType(), sources](WarpGroup &, Array &result, Operands v) {
    result.reshape(type.getRows(), type.getColumns());
    result.fill([&](int64_t row, int64_t column) {
      return v[sources[column].first]->at(row, sources[column].second);
    });
  });
}

Cell sumOfFloats(const Array &tile, tile::RegType type) {
  double total = 0;
  for (int64_t row = 0; row < type.getRows(); ++row)
    for (int64_t column = 0; column < type.getColumns(); ++column)
      total += real(tile.at(row, column));
  return cellOf(roundTo(ATTNC_F32, total));
}

Action reduce(tile::ReduceOp op) {
  if (op.getType().isF32())
    return always([type = op.getTile().getType()](WarpGroup &, Array &result, Operands v) {
      result.set(sumOfFloats(*v[0], type));
    });
  return always([combiner = op.getCombiner(),
                 type = op.getTile().getType()](WarpGroup &, Array &result, Operands v) {
    Cell total = combiner == tile::Combiner::Add ? 0 : v[0]->scalar();
    for (int64_t row = 0; row < type.getRows(); ++row)
      for (int64_t column = 0; column < type.getColumns(); ++column)
        total = combineIntegers(combiner, total, v[0]->at(row, column));
    result.set(llvm::SignExtend64(total, type.getElement().getIntOrFloatBitWidth()));
  });
}

void prefixSum(WarpGroup &group, Array &result, Operands v) {
  result.reshape(1, group.warps * tile::kWarpThreads);
  result.fill([&](int64_t, int64_t column) -> Cell {
    bool isFirst = column % tile::kWarpThreads == 0;
    return isFirst ? 0 : static_cast<int32_t>(result.cells[column - 1] + v[0]->at(0, column - 1));
  });
}

//===-- Scalars in memory ---------------------------------------------------------------------===//

using Cells = const std::array<Cell, 4> &;

Action load(tile::LoadOp op) {
  return perElement([type = op.getType(), bytes = bytesOf(op.getType()),
                     constant = op.getConstant()](WarpGroup &group, Cells v) {
    return v[1] ? loadCell(type, memoryOf(group, !constant).read(v[0], bytes, bytes)) : v[2];
  });
}

Action store(tile::StoreOp op) {
  return perElement([type = op.getValue().getType()](WarpGroup &group, Cells v) {
    if (v[2])
      storeCell(type, memoryOf(group, true).write(v[1], bytesOf(type), bytesOf(type)), v[0]);
    return 0;
  });
}

Action atomic(tile::AtomicOp op) {
  return perElement(
      [type = op.getValue().getType(), combiner = op.getCombiner()](WarpGroup &group, Cells v) {
        if (v[2]) {
          char *target = memoryOf(group, true).write(v[1], bytesOf(type), bytesOf(type));
          storeCell(type, target, combineIntegers(combiner, loadCell(type, target), v[0]));
        }
        return 0;
      });
}

Cell takeTicket(WarpGroup &group, Cells v) {
  char *counter = memoryOf(group, true).write(v[0], sizeof(int32_t), sizeof(int32_t));
  auto ticket = loadAs<int32_t>(counter);
  storeAs(counter, static_cast<uint32_t>(ticket) + 1);
  return ticket;
}

Cell compareAndSwap(WarpGroup &group, Cells v) {
  if (!v[3])
    return v[1];
  char *word = memoryOf(group, true).write(v[0], sizeof(Cell), sizeof(Cell));
  auto old = loadAs<Cell>(word);
  storeAs(word, old == v[1] ? v[2] : old);
  return old;
}

Cell increment(WarpGroup &group, Cells v) {
  if (!v[1])
    return 0;
  char *word = memoryOf(group, true).write(v[0], sizeof(Cell), sizeof(Cell));
  auto old = loadAs<Cell>(word);
  storeAs(word, static_cast<uint64_t>(old) + 1);
  return old;
}

Cell readWord(WarpGroup &group, Cells v) {
  group.read(allocationOf(group, v[0]), v[1]);
  return allocationOf(group, v[0]).words[v[1]];
}

Cell writeWord(WarpGroup &group, Cells v) {
  group.write(allocationOf(group, v[1]), v[2]);
  return allocationOf(group, v[1]).words[v[2]] = static_cast<int32_t>(v[0]);
}

Cell addToWord(WarpGroup &group, Cells v) {
  Cell old = readWord(group, {v[1], v[2]});
  writeWord(group, {old + v[0], v[1], v[2]});
  return old;
}

/// Where the old value is not used, the order of several groups' additions does not matter.
Cell addUnseen(WarpGroup &group, Cells v) {
  group.update(allocationOf(group, v[1]), v[2]);
  auto &word = allocationOf(group, v[1]).words[v[2]];
  return word = static_cast<int32_t>(word + v[0]);
}

Cell setBits(WarpGroup &group, Cells v) {
  group.update(allocationOf(group, v[1]), v[2]);
  return allocationOf(group, v[1]).words[v[2]] |= static_cast<int32_t>(v[0]);
}

} // namespace

Action tileInstruction(Operation *op) {
  for (auto find : {transferInstruction, mmaInstruction})
    if (Action action = find(op))
      return action;
  return llvm::TypeSwitch<Operation *, Action>(op)
      .Case([](tile::BlockIdOp) {
        return perElement([](WarpGroup &group, Cells) { return group.block.id; });
      })
      .Case([](tile::ArriveOp) {
        return always([](WarpGroup &group, Array &, Operands v) {
          if (v[2]->scalar())
            ThreadBlock::arrive(group, allocationOf(group, v[0]->scalar()), v[1]->scalar(),
                                group.warps);
        });
      })
      .Case([](tile::AwaitOp) {
        return [](WarpGroup &group, Array &, Operands v) {
          return ThreadBlock::await(group, allocationOf(group, v[0]->scalar()), v[1]->scalar(),
                                    v[2]->scalar());
        };
      })
      .Case([](tile::SyncOp op) {
        return [warps = static_cast<int64_t>(op.getWarps()),
                passing = op.getPassing()](WarpGroup &group, Array &, Operands v) {
          return group.block.sync(group, v[0]->scalar(), warps, passing);
        };
      })
      .Case([](tile::AwaitPreviousKernelOp) {
        return always([](WarpGroup &group, Array &, Operands) {
          group.block.hasAwaitedPrevious = group.block.grid.hasAwaitedPrevious = true;
        });
      })
      .Case<tile::StartNextKernelOp, tile::PrefetchOp, tile::PinOp>(
          [](auto) { return always([](auto &&...) {}); })
      .Case(iota)
      .Case(reduceRows)
      .Case(spread)
      .Case(slice)
      .Case(join)
      .Case(reduce)
      .Case([](tile::PrefixSumOp) { return always(prefixSum); })
      .Case([](tile::FenceProxyOp) {
        return always([](WarpGroup &group, Array &, Operands) { group.fence(); });
      })
      .Case(load)
      .Case(store)
      .Case(atomic)
      .Case([](tile::AddToWordOp add) {
        return add->use_empty() ? perElement(addUnseen) : perElement(addToWord);
      })
      .Case([](tile::SetBitsOp) { return perElement(setBits); })
      .Case([](tile::TakeTicketOp) { return perElement(takeTicket); })
      .Case([](tile::CompareAndSwapOp) { return perElement(compareAndSwap); })
      .Case([](tile::IncrementOp) { return perElement(increment); })
      .Case([](tile::ReadOp) { return perElement(readWord); })
      .Case([](tile::WriteOp) { return perElement(writeWord); })
      .Case([](tile::FaultWordOp) {
        return perElement(
            [](WarpGroup &group, Cells) { return addressOf(&group.block.grid.fault); });
      })
      .Case([](tile::NanRowOp) { return perElement([](WarpGroup &, Cells) { return nanRow(); }); })
      .DefaultUnreachable("every op that can stand in a role is handled");
}

} // namespace attnc::sim
