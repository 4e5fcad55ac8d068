// The ops that multiply tiles.
#include "simulator/Actions.h"

namespace attnc::sim {
namespace {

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

/// `width` columns of a stage. Those past its own are zeros, as a copy leaves them.
std::vector<float> columnsOf(const float *stage, tile::BufferType type, int64_t first,
                             int64_t width) {
  if (first < 0 || first + width > type.getPanels() * type.getPanelColumns())
    fail(ATTNC_DEVICE_ERROR, "multiplies columns from ", first,
         " on, which are outside their stage");
  std::vector<float> part(type.getRows() * width);
  for (int64_t row = 0; row < type.getRows() && first < type.getColumns(); ++row)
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

/// A left operand in registers, with its columns as the other operand's stage has them.
std::vector<float> operandOf(const Array &tile, int64_t rows, int64_t depth, bool hasBytes) {
  std::vector<float> floats = floatsOf(tile, rows, depth);
  for (int64_t i = 0; i < std::ssize(floats) && hasBytes; ++i)
    floats[i] = static_cast<float>(real(tile.at(i / depth, tile::permutedColumn(i % depth))));
  return floats;
}

/// Sums of i8 terms stay below 2^24, so floats hold them exactly.
std::vector<float> sumsOf(const Array &tile, tile::RegType type) {
  if (type.getElement().isF32())
    return floatsOf(tile, type.getRows(), type.getColumns());
  std::vector<float> sums(type.getRows() * type.getColumns());
  for (int64_t i = 0; i < std::ssize(sums); ++i)
    sums[i] = static_cast<float>(tile.at(i / type.getColumns(), i % type.getColumns()));
  return sums;
}

void setSums(Array &result, ArrayRef<float> sums, tile::RegType type) {
  result.reshape(type.getRows(), type.getColumns());
  llvm::transform(sums, result.cells.begin(), [isF32 = type.getElement().isF32()](double x) {
    // A stage that nothing has filled holds NaN.
    return isF32 || std::isnan(x) ? cellOf(x) : static_cast<Cell>(x);
  });
}

Action matmul(tile::MatmulOp op) {
  tile::RegType sumsType = op.getType().getTile();
  int64_t rows = sumsType.getRows(), columns = sumsType.getColumns();
  bool hasBytes = op.getRhs().getType().getElementBytes() == 1;
  return always([=, depth = op.getDepth(), staged = op.getLhsStage() != nullptr,
                 lhsPanel = op.getLhsPanel() != nullptr, rhsPanel = op.getRhsPanel() != nullptr,
                 flipsRhs = op.getTransposeRhs()](WarpGroup &group, Array &result, Operands v) {
    WarpGroup::Mma issued{++group.mmas};
    auto takeRows = [&](int64_t height, bool hasPanel) {
      Allocation &buffer = allocationOf(group, v.consume_front()->scalar());
      auto type = cast<tile::BufferType>(buffer.op.getType());
      Cell first = v.consume_front()->scalar();
      int64_t width = hasPanel ? type.getPanelColumns() : type.getColumns();
      int64_t column = hasPanel ? v.consume_front()->scalar() * width : 0;
      std::vector<float> part;
      for (Cell index = first; std::ssize(part) < height * width; ++index) {
        History &history = *issued.operands.emplace_back(&group.read(buffer, index));
        if (history.isUnfenced ||
            (history.needsFence && group.fenced[history.writer] < history.written))
          fail(ATTNC_DEVICE_ERROR, "multiplies ", buffer.name(index), " without a fence");
        ++history.readsInFlight;
        llvm::append_range(part, columnsOf(stageOf(buffer, index), type, column, width));
      }
      return part;
    };
    std::vector<float> lhs = staged ? takeRows(lhsPanel ? depth : rows, lhsPanel)
                                    : operandOf(*v.consume_front(), rows, depth, hasBytes);
    std::vector<float> rhs = takeRows(flipsRhs ? columns : depth, rhsPanel);
    if (lhsPanel)
      lhs = transposed(lhs.data(), depth, rows);
    if (flipsRhs)
      rhs = transposed(rhs.data(), columns, depth);
    std::vector<float> sums = sumsOf(v.empty() ? Array() : *v[0], sumsType);
    multiply(lhs.data(), rhs.data(), sums.data(), rows, depth, columns);
    setSums(result, sums, sumsType);
    result.mma = issued.number;
    group.inFlight.push_back(issued);
  });
}

Action mma(tile::MmaOp op) {
  tile::RegType sumsType = op.getType();
  int64_t rows = sumsType.getRows(), columns = sumsType.getColumns();
  bool hasBytes = op.getRhs().getType().getElementBytes() == 1;
  return always([=, depth = static_cast<int64_t>(op.getDepth()),
                 staged = op.getLhsStage() != nullptr, flipsLhs = op.transposesLhs(),
                 flipsRhs = op.getTransposeRhs()](WarpGroup &group, Array &result, Operands v) {
    // An operand in shared memory is three values: its buffer, stage and column.
    auto take = [&](Operands operand, int64_t row, int64_t height, int64_t width, bool flips) {
      Allocation &buffer = allocationOf(group, operand[0]->scalar());
      auto type = cast<tile::BufferType>(buffer.op.getType());
      if (flips)
        std::swap(height, width);
      std::vector<float> part;
      for (Cell stage = operand[1]->scalar(); std::ssize(part) < height * width; ++stage) {
        group.readTogether(buffer, stage);
        llvm::append_range(part,
                           columnsOf(stageOf(buffer, stage), type, operand[2]->at(row, 0), width));
      }
      return flips ? transposed(part.data(), height, width) : part;
    };
    std::vector<float> sums = sumsOf(*v.consume_front(), sumsType);
    int64_t together = flipsLhs ? tile::kWarpRows : rows;
    for (int64_t row = 0; row < rows; row += together) {
      std::vector<float> lhs = staged ? take(v, row, together, depth, flipsLhs)
                                      : operandOf(*v[0], rows, depth, hasBytes);
      std::vector<float> rhs = take(v.take_back(3), row, depth, columns, flipsRhs);
      multiply(lhs.data(), rhs.data(), &sums[row * columns], together, depth, columns);
    }
    setSums(result, sums, sumsType);
  });
}

void finishMmas(WarpGroup &group, uint64_t later) {
  for (; group.inFlight.size() > later; group.inFlight.pop_front()) {
    for (History *operand : group.inFlight.front().operands) {
      --operand->readsInFlight;
      group.finishRead(*operand);
    }
  }
}

Action awaitMma(tile::AwaitMmaOp op) {
  return always(
      [later = op.getLater()](WarpGroup &group, Array &, Operands) { finishMmas(group, later); });
}

Action wait(tile::WaitOp op) {
  return always([later = op.getLater()](WarpGroup &group, Array &result, Operands v) {
    finishMmas(group, later);
    if (!group.inFlight.empty() && group.inFlight.front().number <= v[0]->mma)
      fail(ATTNC_DEVICE_ERROR, "reads an accumulator whose MMA is still in flight");
    result = *v[0];
  });
}

} // namespace

Action mmaInstruction(Operation *op) {
  return llvm::TypeSwitch<Operation *, Action>(op)
      .Case(matmul)
      .Case(mma)
      .Case(awaitMma)
      .Case(wait)
      .Default(nullptr);
}

} // namespace attnc::sim
