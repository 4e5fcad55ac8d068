#include "simulator/Reference.h"

#include "dialect/attn/Dependence.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "simulator/ScalarOps.h"

#include <future>
#include <numeric>
#include <thread>

namespace attnc::sim {
namespace {

int64_t integerAt(int64_t address) { return loadAs<int32_t>(pointerTo(address)); }

struct Extent {
  int64_t start, length, offset, whole;
};

struct Sequence {
  Extent q, kv;
};

Extent extentOf(const Call &call, int64_t b, Role matrix, Role starts, Quantity longest,
                Role offset, Role whole) {
  RowSpan rows{0, call[longest]};
  if (call[starts].given)
    rows = RowSpan::between(integerAt(call[starts].at(b)), integerAt(call[starts].at(b + 1)),
                            call[matrix].sizes[2], call[longest]);
  auto position = [&](Role role, int64_t most) {
    const Operand &operand = call[role];
    return std::clamp<int64_t>(operand.address ? integerAt(operand.at(b)) : operand.number, 0,
                               most);
  };
  int64_t first = position(offset, kLengthLimit - 1 - rows.length);
  return {rows.start, rows.length, first,
          call[whole].given ? position(whole, kLengthLimit - 1) : first + rows.length};
}

Sequence sequenceOf(const Call &call, int64_t b) {
  Sequence sequence{
      extentOf(call, b, Role::Q, Role::QStarts, Quantity::QLen, Role::QOffset, Role::QWhole),
      extentOf(call, b, Role::K, Role::KvStarts, Quantity::KvLen, Role::KvOffset, Role::KvWhole)};
  if (call[Quantity::AlignEnd]) {
    sequence.q.whole = sequence.kv.whole;
    sequence.q.offset = sequence.kv.whole - sequence.q.length;
  }
  return sequence;
}

/// One of the program's functions, evaluated for a row of pairs at a time.
class Function {
public:
  Function(Operation *op, const Bundle &bundle, const Call &call, bool plain) : call(call) {
    Block &body = op->getRegion(0).front();
    DenseSet<Value> exact = attn::findExactValues(body);
    roundsScore = isa<attn::ScoreOp>(op) && exact.contains(body.getArgument(attn::kScore));
    DenseMap<Value, size_t> numbers;
    for (Value argument : body.getArguments())
      numbers.try_emplace(argument, numbers.size());
    Value returned = body.getTerminator()->getOperand(0);
    for (Operation *each : attn::sliceOf(body, returned)) {
      Value value = each->getResult(0);
      steps.push_back(
          {stepFor(each, bundle, !plain && !exact.contains(value)),
           llvm::map_to_vector(each->getOperands(), [&](Value v) { return numbers.at(v); })});
      numbers.try_emplace(value, numbers.size());
    }
    result = numbers.at(returned);
    lastUse.resize(numbers.size());
    for (auto [index, step] : llvm::enumerate(steps))
      for (size_t operand : step.operands)
        lastUse[operand] = index;
  }

  Array operator()(const Sequence &sequence, std::vector<Array> values) const {
    if (roundsScore)
      for (Cell &score : values[attn::kScore].cells)
        score = cellOf(roundTo(ATTNC_F32, real(score)));
    values.reserve(lastUse.size());
    for (auto [index, step] : llvm::enumerate(steps)) {
      step.run(sequence, values.emplace_back(),
               llvm::map_to_vector(step.operands,
                                   [&](size_t i) -> const Array * { return &values[i]; }));
      for (size_t operand : step.operands)
        if (lastUse[operand] == index)
          values[operand] = Array();
    }
    return std::move(values[result]);
  }

private:
  using Run = std::function<void(const Sequence &, Array &, Operands)>;
  struct Step {
    Run run;
    SmallVector<size_t> operands;
  };

  const Call &call;
  std::vector<Step> steps;
  std::vector<size_t> lastUse;
  size_t result;
  bool roundsScore;

  static Run fixed(Cell value) {
    return [value](const Sequence &, Array &result, Operands) { result.set(value); };
  }

  static Run load(const Operand &tensor, Type element) {
    return [&tensor, element](const Sequence &, Array &result, Operands indices) {
      result.reshapeToHold(indices);
      result.fill([&](int64_t row, int64_t column) {
        int64_t address = tensor.address;
        for (auto [dimension, each] : llvm::enumerate(indices)) {
          int64_t index = each->at(row, column), size = tensor.sizes[dimension];
          if (index < -size || index >= size)
            return Cell{0};
          address += (index < 0 ? index + size : index) * tensor.strides[dimension];
        }
        return loadCell(element, pointerTo(address));
      });
    };
  }

  Run stepFor(Operation *op, const Bundle &bundle, bool keepsDoubles) const {
    auto bound = [&](StringRef name) -> const Operand & {
      return call.parameters[std::ranges::find(bundle.parameters, name, &Parameter::name) -
                             bundle.parameters.begin()];
    };
    return llvm::TypeSwitch<Operation *, Run>(op)
        .Case([&](attn::BuiltinOp op) {
          return [&call = call, which = op.getWhich()](const Sequence &s, Array &result, Operands) {
            std::array values = {call[Quantity::Batch],
                                 call[Quantity::Heads],
                                 call[Quantity::KvHeads],
                                 s.q.whole,
                                 s.kv.whole,
                                 s.q.start,
                                 s.kv.start};
            result.set(values.at(static_cast<size_t>(which)));
          };
        })
        .Case([&](attn::ReadOp op) {
          const Operand &scalar = bound(op.getScalar());
          return fixed(loadCell(op.getType(), scalar.address
                                                  ? pointerTo(scalar.address)
                                                  : static_cast<const void *>(&scalar.number)));
        })
        .Case(
            [&](attn::SizeOp op) { return fixed(bound(op.getTensor()).sizes[op.getDimension()]); })
        .Case([&](attn::LoadOp op) {
          return load(bound(op.getTensor()), declarationOf(op).getType());
        })
        .Default([&](Operation *) {
          return [function = scalarOp(op, keepsDoubles)](const Sequence &, Array &result,
                                                         Operands v) { function(result, v); };
        });
  }
};

std::vector<Array> arguments(const Sequence &sequence, int64_t b, int64_t h, int64_t row,
                             const std::vector<int64_t> &columns) {
  Array kv{1, std::ssize(columns), columns};
  for (Cell &position : kv.cells)
    position += sequence.kv.offset;
  return {{1, 1, {b}}, {1, 1, {h}}, {1, 1, {sequence.q.offset + row}}, kv};
}

/// The program's mask, and the call's block lists.
class Visibility {
public:
  Visibility(ModuleOp program, const Bundle &bundle, const Call &call)
      : problem(bundle.problem), call(call) {
    if (auto op = findOp<attn::MaskOp>(program))
      mask.emplace(op, bundle, call, false);
  }

  std::vector<int64_t> visibleColumns(const Sequence &sequence, int64_t b, int64_t h, int64_t row,
                                      int64_t first, int64_t count) const {
    std::vector<int64_t> columns(count);
    std::iota(columns.begin(), columns.end(), first);
    Array holds{1, 1, {cellOf(true)}};
    if (mask && !columns.empty())
      holds = (*mask)(sequence, arguments(sequence, b, h, row, columns));
    if (problem.listBlockQ == 0) {
      std::erase_if(columns, [&](int64_t column) { return !holds.at(0, column - first); });
      return columns;
    }
    std::vector<bool> partial = listedBlocks(Role::PartialCounts, Role::PartialIndices, b, h, row);
    std::vector<bool> full = listedBlocks(Role::FullCounts, Role::FullIndices, b, h, row);
    std::erase_if(columns, [&](int64_t column) {
      int64_t block = column / problem.listBlockKv;
      return !full[block] && !(partial[block] && holds.at(0, column - first));
    });
    return columns;
  }

private:
  const Problem &problem;
  const Call &call;
  std::optional<Function> mask;

  std::vector<bool> listedBlocks(Role counts, Role indices, int64_t b, int64_t h,
                                 int64_t row) const {
    std::vector<bool> listed(call[Quantity::KvLen] / problem.listBlockKv + 1);
    int64_t block = row / problem.listBlockQ;
    int64_t count = call[counts].given ? integerAt(call[counts].at(b, h, block)) : 0;
    for (int64_t i = 0; i < std::min(count, call[indices].sizes[3]); ++i)
      if (int64_t entry = integerAt(call[indices].at(b, h, block, i));
          entry >= 0 && entry < std::ssize(listed))
        listed[entry] = true;
    return listed;
  }
};

double dot(const float *x, const float *y, int64_t size) {
  // Head sizes are multiples of 8, and separate sums can be computed side by side.
  std::array<double, 8> sums{};
  for (int64_t i = 0; i < size; i += 8)
    for (int64_t lane = 0; lane < 8; ++lane)
      sums[lane] += double{x[i + lane]} * y[i + lane];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

/// A copy of Q, K or V as floats, which hold its elements exactly.
class Matrix {
public:
  explicit Matrix(const Operand &tensor) : sizes(tensor.sizes) {
    elements.reserve(sizes[0] * sizes[1] * sizes[2] * sizes[3]);
    for (int64_t b = 0; b < sizes[0]; ++b)
      for (int64_t h = 0; h < sizes[1]; ++h)
        for (int64_t row = 0; row < sizes[2]; ++row)
          for (int64_t i = 0; i < sizes[3]; ++i)
            elements.push_back(
                static_cast<float>(loadFloat(tensor.dtype, pointerTo(tensor.at(b, h, row, i)))));
  }

  const float *row(int64_t b, int64_t h, int64_t row) const {
    return &elements[((std::min(b, sizes[0] - 1) * sizes[1] + h) * sizes[2] + row) * sizes[3]];
  }

private:
  std::array<int64_t, 4> sizes;
  std::vector<float> elements;
};

class Reference {
public:
  Reference(ModuleOp program, const Bundle &bundle, const Call &call, bool plain)
      : problem(bundle.problem), call(call), dtype(plain ? problem.dtype : ATTNC_F64),
        queries(call[Role::Q]), keys(call[Role::K]), values(call[Role::V]),
        visibility(program, bundle, call) {
    if (auto op = findOp<attn::ScoreOp>(program))
      score.emplace(op, bundle, call, plain);
    if (auto op = findOp<attn::SinkOp>(program))
      sink.emplace(op, bundle, call, plain);
  }

  /// Computes every `parts`-th row.
  void computePart(int64_t part, int64_t parts) const {
    int64_t end = 0;
    for (int64_t b = 0; b < call[Quantity::Batch]; ++b) {
      Sequence sequence = sequenceOf(call, b);
      end = sequence.q.start + sequence.q.length;
      for (int64_t i = part; i < call[Quantity::Heads] * sequence.q.length; i += parts)
        computeRow(sequence, b, i / sequence.q.length, i % sequence.q.length);
    }
    if (part == 0 && problem.packed)
      for (int64_t h = 0; h < call[Quantity::Heads]; ++h)
        for (int64_t row = end; row < call[Role::Q].sizes[2]; ++row)
          storeRow(0, h, row, std::vector<double>(problem.vHeadDim), -HUGE_VAL);
  }

private:
  const Problem &problem;
  const Call &call;
  /// To which S, P and O are rounded.
  int32_t dtype;
  Matrix queries, keys, values;
  Visibility visibility;
  std::optional<Function> score, sink;

  double roundScore(double s) const {
    double rounded = roundTo(dtype, s);
    return std::isinf(rounded) ? roundTo(ATTNC_F32, s) : rounded;
  }

  void computeRow(const Sequence &sequence, int64_t b, int64_t h, int64_t row) const {
    int64_t kvHead = h / (call[Quantity::Heads] / call[Quantity::KvHeads]);
    std::vector<int64_t> columns =
        visibility.visibleColumns(sequence, b, h, row, 0, sequence.kv.length);
    int64_t count = std::ssize(columns);
    const float *query = queries.row(b, h, sequence.q.start + row);
    Array logits;
    logits.reshape(1, count);
    logits.fill([&](int64_t, int64_t i) {
      const float *key = keys.row(b, kvHead, sequence.kv.start + columns[i]);
      return cellOf(roundScore(dot(query, key, problem.headDim) * call.scale));
    });
    if (score && count > 0) {
      std::vector<Array> inputs = arguments(sequence, b, h, row, columns);
      inputs.push_back(logits);
      logits = (*score)(sequence, std::move(inputs));
    }

    double extra = sink ? real((*sink)(sequence, {{1, 1, {b}}, {1, 1, {h}}}).scalar()) : -HUGE_VAL;
    double top = extra;
    for (int64_t i = 0; i < count; ++i)
      top = std::fmax(top, real(logits.at(0, i)));
    top = top == -HUGE_VAL ? 0 : top;
    std::vector<double> weights(count), output(problem.vHeadDim);
    double total = std::exp(extra - top);
    for (int64_t i = 0; i < count; ++i)
      total += weights[i] = std::exp(real(logits.at(0, i)) - top);
    for (int64_t i = 0; i < count && total != 0; ++i) {
      double probability = roundTo(dtype, weights[i] / total);
      const float *value = values.row(b, kvHead, sequence.kv.start + columns[i]);
      for (size_t j = 0; j < output.size(); ++j)
        output[j] += probability * value[j];
    }
    storeRow(b, h, sequence.q.start + row, output, top + std::log(total));
  }

  void storeRow(int64_t b, int64_t h, int64_t row, const std::vector<double> &output,
                double lse) const {
    for (int64_t j = 0; j < std::ssize(output); ++j)
      storeAs(pointerTo(call[Role::Out].at(b, h, row, j)), roundTo(dtype, output[j]));
    if (call[Role::Lse].given)
      storeAs(pointerTo(call[Role::Lse].at(b, h, row)),
              dtype == ATTNC_F64 ? lse : roundTo(ATTNC_F32, lse));
  }
};

} // namespace

void computeReference(ModuleOp program, const Bundle &bundle, const Call &call, bool plain) {
  Reference reference(program, bundle, call, plain);
  int64_t parts = std::max(std::thread::hardware_concurrency(), 1U);
  std::vector<std::future<void>> running;
  running.reserve(parts);
  for (int64_t part = 0; part < parts; ++part)
    running.push_back(std::async([&, part] { reference.computePart(part, parts); }));
  for (std::future<void> &part : running)
    part.get();
}

void evaluateMask(ModuleOp program, const Bundle &bundle, const Call &call,
                  const attnc_mask_window &window, uint8_t *visible) {
  auto holds = [](int64_t size, int64_t first, int64_t count) {
    return first >= 0 && count >= 0 && first <= size - count;
  };
  require(holds(call[Quantity::Batch], window.sequence, 1) &&
              holds(call[Quantity::Heads], window.head, 1),
          "the call has no sequence ", window.sequence, " with a head ", window.head);
  Sequence sequence = sequenceOf(call, window.sequence);
  require(holds(sequence.q.length, window.first_row, window.rows) &&
              holds(sequence.kv.length, window.first_column, window.columns),
          "the window reaches outside the sequence");
  Visibility visibility(program, bundle, call);
  std::fill_n(visible, window.rows * window.columns, 0);
  for (int64_t row = 0; row < window.rows; ++row)
    for (int64_t column :
         visibility.visibleColumns(sequence, window.sequence, window.head, window.first_row + row,
                                   window.first_column, window.columns))
      visible[row * window.columns + column - window.first_column] = 1;
}

} // namespace attnc::sim
