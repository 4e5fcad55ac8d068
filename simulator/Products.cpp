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
      History &history = *product.operands.emplace_back(&team.read(buffer, index));
      if (history.needsFence && team.fenced[history.writer] < history.written)
        fail(ATTNC_DEVICE_ERROR, "multiplies ", buffer.name(index), " without a fence");
      ++history.readsInFlight;
      const float *stage = stageOf(buffer, index);
      return hasPanel ? columnsOf(stage, type, v.consume_front()->scalar() * type.getPanelColumns(),
                                  type.getPanelColumns())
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

Action mma(tile::MmaOp op) {
  int64_t rows = op.getType().getRows(), columns = op.getType().getColumns();
  return always([=, depth = static_cast<int64_t>(op.getDepth()),
                 staged = op.getLhsStage() != nullptr, flipsLhs = op.transposesLhs(),
                 flipsRhs = op.getTransposeRhs()](Team &team, Array &result, Operands v) {
    // An operand in shared memory is three values: its buffer, stage and column.
    auto take = [&](Operands operand, int64_t row, int64_t width, bool flips) {
      Allocation &buffer = allocationOf(team, operand[0]->scalar());
      auto type = cast<tile::BufferType>(buffer.op.getType());
      team.readTogether(buffer, operand[1]->scalar());
      std::vector<float> part =
          columnsOf(stageOf(buffer, operand[1]->scalar()), type, operand[2]->at(row, 0), width);
      return flips ? transposed(part.data(), type.getRows(), width) : part;
    };
    std::vector<float> sums = floatsOf(*v.consume_front(), rows, columns);
    int64_t together = flipsLhs ? tile::kWarpRows : rows;
    for (int64_t row = 0; row < rows; row += together) {
      std::vector<float> lhs = staged ? take(v, row, flipsLhs ? together : depth, flipsLhs)
                                      : floatsOf(*v[0], rows, depth);
      std::vector<float> rhs = take(v.take_back(3), row, flipsRhs ? depth : columns, flipsRhs);
      multiply(lhs.data(), rhs.data(), &sums[row * columns], together, depth, columns);
    }
    result.reshape(rows, columns);
    llvm::transform(sums, result.cells.begin(), [](double x) { return cellOf(x); });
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

} // namespace

Action productInstruction(Operation *op) {
  return llvm::TypeSwitch<Operation *, Action>(op).Case(matmul).Case(mma).Case(wait).Default(
      nullptr);
}

} // namespace attnc::sim
