#include "simulator/RowFunction.h"

#include "dialect/attn/Dependence.h"
#include "runtime/Dtype.h"
#include "simulator/ScalarOps.h"

#include <numeric>

namespace attnc::sim {
namespace {

int64_t integerAt(int64_t address) { return loadAs<int32_t>(pointerTo(address)); }

Extent extentOf(const Call &call, int64_t b, Role matrix, Role starts, Quantity longest,
                Role offset, Role whole) {
  RowSpan rows{0, call[longest]};
  if (call[starts].given)
    rows = RowSpan::between(integerAt(call[starts].at(b)), integerAt(call[starts].at(b + 1)),
                            call[matrix].sizes[2], call[longest]);
  if (matrix == Role::K && call[Role::KvLens].given)
    rows.length = std::clamp<int64_t>(integerAt(call[Role::KvLens].at(b)), 0, rows.length);
  auto position = [&](Role role, int64_t most) {
    const Operand &operand = call[role];
    return std::clamp<int64_t>(operand.address ? integerAt(operand.at(b)) : operand.number, 0,
                               most);
  };
  int64_t first = position(offset, kLengthLimit - 1 - rows.length);
  return {rows.start, rows.length, first,
          call[whole].given ? position(whole, kLengthLimit - 1) : first + rows.length};
}

auto fixed(Cell value) {
  return [value](const Sequence &, Array &result, Operands) { result.set(value); };
}

auto load(const Operand &tensor, Type element) {
  return [&tensor, element](const Sequence &, Array &result, Operands indices) {
    result.reshapeToHold(indices);
    result.fill([&](int64_t, int64_t column) {
      int64_t address = elementAddress(tensor, indices, column);
      return address ? loadCell(element, pointerTo(address)) : 0;
    });
  };
}

} // namespace

Sequence::Sequence(const Call &call, int64_t index)
    : index(index),
      q(extentOf(call, index, Role::Q, Role::QStarts, Quantity::QLen, Role::QOffset, Role::QWhole)),
      kv(extentOf(call, index, Role::K, Role::KvStarts, Quantity::KvLen, Role::KvOffset,
                  Role::KvWhole)) {
  if (call[Quantity::AlignEnd]) {
    q.whole = kv.whole;
    q.offset = kv.whole - q.length;
  }
}

int64_t elementAddress(const Operand &tensor, Operands indices, int64_t column) {
  int64_t address = tensor.address;
  for (auto [dimension, each] : llvm::enumerate(indices)) {
    int64_t index = each->at(0, column), size = tensor.sizes[dimension];
    if (index < -size || index >= size)
      return 0;
    address += (index < 0 ? index + size : index) * tensor.strides[dimension];
  }
  return address;
}

RowFunction::RowFunction(Block &function, ValueRange roots, const Bundle &bundle, const Call &call,
                         bool plain)
    : call(call), arguments(function.getNumArguments()) {
  DenseSet<Value> exact = attn::findExactValues(function);
  roundsScore = arguments > attn::kScore && exact.contains(function.getArgument(attn::kScore));
  DenseMap<Value, size_t> numbers;
  for (Value argument : function.getArguments())
    numbers.try_emplace(argument, numbers.size());
  for (Operation *op : attn::sliceOf(function, roots)) {
    Value value = op->getResult(0);
    steps.push_back(
        {stepFor(op, bundle, !plain && !exact.contains(value)),
         llvm::map_to_vector(op->getOperands(), [&](Value v) { return numbers.at(v); })});
    numbers.try_emplace(value, numbers.size());
  }
  lastUse.resize(numbers.size());
  for (auto [index, step] : llvm::enumerate(steps))
    for (size_t operand : step.operands)
      lastUse[operand] = index;
  for (Value root : roots)
    lastUse[results.emplace_back(numbers.at(root))] = steps.size();
}

std::vector<Array> RowFunction::operator()(const Row &row, const Array &scores) const {
  const Sequence &sequence = row.sequence;
  std::vector<Array> values = {{1, 1, {sequence.index}},
                               {1, 1, {row.head}},
                               {1, 1, {sequence.q.offset + row.query}},
                               {1, std::ssize(row.keys), row.keys},
                               scores};
  for (Cell &position : values[attn::kKey].cells)
    position += sequence.kv.offset;
  if (roundsScore)
    for (Cell &score : values[attn::kScore].cells)
      score = cellOf(roundTo(ATTNC_F32, real(score)));
  values.resize(arguments);
  values.reserve(lastUse.size());
  for (auto [index, step] : llvm::enumerate(steps)) {
    step.run(
        sequence, values.emplace_back(),
        llvm::map_to_vector(step.operands, [&](size_t i) -> const Array * { return &values[i]; }));
    for (size_t operand : step.operands)
      if (lastUse[operand] == index)
        values[operand] = Array();
  }
  std::vector<Array> found(results.size());
  llvm::transform(results, found.begin(), [&](size_t index) { return values[index]; });
  return found;
}

RowFunction::Run RowFunction::stepFor(Operation *op, const Bundle &bundle,
                                      bool keepsDoubles) const {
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
      .Case([&](attn::SizeOp op) { return fixed(bound(op.getTensor()).sizes[op.getDimension()]); })
      .Case(
          [&](attn::LoadOp op) { return load(bound(op.getTensor()), declarationOf(op).getType()); })
      .Default([&](Operation *) {
        return [function = scalarOp(op, keepsDoubles)](const Sequence &, Array &result,
                                                       Operands v) { function(result, v); };
      });
}

Visibility::Visibility(ModuleOp program, const Bundle &bundle, const Call &call)
    : problem(bundle.problem), call(call) {
  if (auto op = findOp<attn::MaskOp>(program))
    mask.emplace(*op.getBody(), op.getBody()->back().getOperands(), bundle, call, false);
}

Row Visibility::rowOf(const Sequence &sequence, int64_t head, int64_t query, int64_t first,
                      int64_t count) const {
  Row row{sequence, head, query, std::vector<int64_t>(count)};
  std::iota(row.keys.begin(), row.keys.end(), first);
  Array holds = mask && count > 0 ? (*mask)(row).front() : Array{1, 1, {cellOf(true)}};
  if (problem.listBlockQ == 0) {
    std::erase_if(row.keys, [&](int64_t key) { return !holds.at(0, key - first); });
    return row;
  }
  std::vector<bool> partial = listedBlocks(Role::PartialCounts, Role::PartialIndices, row);
  std::vector<bool> full = listedBlocks(Role::FullCounts, Role::FullIndices, row);
  std::erase_if(row.keys, [&](int64_t key) {
    int64_t block = key / problem.listBlockKv;
    return !full[block] && !(partial[block] && holds.at(0, key - first));
  });
  return row;
}

std::vector<bool> Visibility::listedBlocks(Role counts, Role indices, const Row &row) const {
  std::vector<bool> listed(call[Quantity::KvLen] / problem.listBlockKv + 1);
  int64_t b = row.sequence.index, block = row.query / problem.listBlockQ;
  int64_t count = call[counts].given ? integerAt(call[counts].at(b, row.head, block)) : 0;
  for (int64_t i = 0; i < std::min(count, call[indices].sizes[3]); ++i)
    if (int64_t entry = integerAt(call[indices].at(b, row.head, block, i));
        entry >= 0 && entry < std::ssize(listed))
      listed[entry] = true;
  return listed;
}

} // namespace attnc::sim
