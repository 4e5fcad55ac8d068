#include "simulator/RowFunction.h"

#include "dialect/attn/Dependence.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "simulator/ScalarOps.h"

#include <numeric>

namespace attnc::sim {
namespace {

int64_t integerAt(int64_t address) { return loadAs<int32_t>(pointerTo(address)); }

/// Clamps what is impossible, as kernels do, and then sets `culprit` to the operand's name.
Extent extentOf(const Call &call, int64_t b, Role matrix, Role starts, Role offset, Role whole,
                const char *&culprit) {
  auto within = [&](Role role, int64_t index, int64_t least, int64_t most) {
    const Operand &operand = call[role];
    int64_t value = operand.address ? integerAt(operand.at(index)) : operand.number;
    if (value < least || value > most)
      culprit = operand.name;
    return std::clamp(value, least, most);
  };
  int64_t start = 0, length = call[matrix].sizes[2];
  if (call[starts].given) {
    start = within(starts, b, 0, length);
    length = within(starts, b + 1, start, length) - start;
  } else if (matrix == Role::K && call[Role::KvLens].given) {
    length = within(Role::KvLens, b, 0,
                    std::min(call[Role::PageTable].sizes[1] * length, kLengthLimit - 1));
  }
  int64_t first = within(offset, b, 0, kLengthLimit - 1 - length);
  return {start, length, first,
          call[whole].given ? within(whole, b, 0, kLengthLimit - 1) : first + length};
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
      q(extentOf(call, index, Role::Q, Role::QStarts, Role::QOffset, Role::QWhole, culprit)),
      kv(extentOf(call, index, Role::K, Role::KvStarts, Role::KvOffset, Role::KvWhole, culprit)) {
  if (call[Quantity::AlignEnd]) {
    q.whole = kv.whole;
    q.offset = kv.whole - q.length;
  }
}

int64_t elementAddress(const Operand &tensor, Operands indices, int64_t column) {
  int64_t address = tensor.address;
  for (auto [dimension, each] : llvm::enumerate(indices)) {
    int64_t index = each->at(0, column), size = tensor.sizes[dimension];
    if (size != 1 && (index < -size || index >= size))
      return 0;
    address += (size == 1 ? 0 : index < 0 ? index + size : index) * tensor.strides[dimension];
  }
  return address;
}

RowFunction::RowFunction(Block &function, ValueRange roots, const Bundle &bundle, const Call &call,
                         bool plain)
    : bundle(bundle), call(call), plain(plain), exact(attn::findExactValues(function)),
      slotCount(attn::kOfLastResult + 1) {
  roundsScore = function.getNumArguments() > attn::kScore &&
                exact.contains(function.getArgument(attn::kScore));
  for (BlockArgument argument : function.getArguments())
    slots[argument] = argument.getArgNumber();
  SmallVector<Operation *> ops = attn::sliceOf(function, roots);
  for (Operation *op : ops)
    instructions.push_back(translate(op));
  results = slotsOf(roots);

  // What follows a step runs again, and needs its inputs again.
  if (llvm::any_of(ops, llvm::IsaPred<attn::StepOp>))
    return;
  DenseSet<Value> usedLater(roots.begin(), roots.end());
  for (auto [op, instruction] : llvm::zip(llvm::reverse(ops), llvm::reverse(instructions)))
    for (Value input : attn::inputsOf(op))
      if (usedLater.insert(input).second)
        instruction.freed.push_back(slots.at(input));
}

SmallVector<size_t> RowFunction::slotsOf(ValueRange values) const {
  return llvm::map_to_vector(values, [&](Value value) { return slots.at(value); });
}

RowFunction::Instruction RowFunction::translate(Operation *op) {
  Instruction instruction{.operands = slotsOf(op->getOperands()), .result = slotCount++};
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    slots[loop.getInductionVar()] = instruction.result;
    for (auto [carried, result] : llvm::zip(loop.getRegionIterArgs(), loop.getResults())) {
      slots[carried] = slotCount;
      slots[result] = slotCount++;
    }
    for (Operation *inner : attn::sliceOf(*loop.getBody(), loop.getYieldedValues()))
      instruction.body.push_back(translate(inner));
    instruction.yielded = slotsOf(loop.getYieldedValues());
    return instruction;
  }
  slots[op->getResult(0)] = instruction.result;
  if (auto step = dyn_cast<attn::StepOp>(op))
    instruction.steps = step.getCount();
  else
    instruction.run = runFor(op);
  return instruction;
}

void RowFunction::execute(ArrayRef<Instruction> code, const Sequence &sequence,
                          std::vector<Array> &values, function_ref<void()> done) {
  while (!code.empty()) {
    const Instruction &next = code.consume_front();
    Array &result = values[next.result];
    if (next.steps > 0) {
      for (int64_t step = 0; step < next.steps; ++step) {
        result.set(step);
        execute(code, sequence, values, done);
      }
      return;
    }
    SmallVector<const Array *> v =
        llvm::map_to_vector(next.operands, [&](size_t i) -> const Array * { return &values[i]; });
    if (next.run) {
      next.run(sequence, result, v);
    } else {
      // All at once, since one carried value may become another.
      auto carry = [&](ArrayRef<size_t> sources) {
        auto copies = llvm::map_to_vector<4>(sources, [&](size_t i) { return values[i]; });
        llvm::move(copies, &result + 1);
      };
      carry(ArrayRef(next.operands).take_back(next.yielded.size()));
      for (int64_t counter = v[0]->scalar(); counter < v[1]->scalar(); ++counter) {
        result.set(counter);
        execute(next.body, sequence, values, [&] { carry(next.yielded); });
      }
    }
    for (size_t slot : next.freed)
      values[slot] = Array();
  }
  done();
}

void RowFunction::forEachStep(const Row &row, const Array &scores, ArrayRef<Array> cotangents,
                              Visit visit) const {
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
  llvm::append_range(values, cotangents);
  values.resize(slotCount);
  execute(instructions, sequence, values, [&] {
    std::vector<Array> found(results.size());
    llvm::transform(results, found.begin(), [&](size_t slot) { return values[slot]; });
    visit(std::move(found));
  });
}

std::vector<Array> RowFunction::operator()(const Row &row, const Array &scores,
                                           ArrayRef<Array> cotangents) const {
  std::vector<Array> found;
  forEachStep(row, scores, cotangents, [&](std::vector<Array> roots) { found = std::move(roots); });
  return found;
}

RowFunction::Run RowFunction::runFor(Operation *op) const {
  // A function that narrows a float means the rounding.
  bool keepsDoubles = !plain && !exact.contains(op->getResult(0)) && !isa<arith::TruncFOp>(op);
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

FaultCheck::FaultCheck(ModuleOp program, attn::FaultsResult which, const Bundle &bundle,
                       const Call &call)
    : faults(findOp<attn::FaultsOp>(program)) {
  if (!faults)
    return;
  Value cause = faults.getBody()->back().getOperand(which);
  if (!matchPattern(cause, m_Zero()))
    causes.emplace(*faults.getBody(), cause, bundle, call, false);
}

void FaultCheck::operator()(const Row &row, const Array &scores) const {
  if (!causes || row.keys.empty())
    return;
  Array found = (*causes)(row, scores).front();
  for (int64_t i = 0; i < std::ssize(row.keys); ++i)
    if (Cell cause = found.at(0, i))
      fail(ATTNC_INVALID_ARGUMENT,
           cast<StringAttr>(attn::FaultsOp(faults).getMessages()[cause - 1]).str(),
           ", for b=", row.sequence.index, ", h=", row.head,
           ", q=", row.sequence.q.offset + row.query,
           ", kv=", row.sequence.kv.offset + row.keys[i]);
}

Visibility::Visibility(ModuleOp program, const Bundle &bundle, const Call &call)
    : problem(bundle.problem), call(call), checkMask(program, attn::kOfMask, bundle, call) {
  if (auto op = findOp<attn::MaskOp>(program))
    mask.emplace(*op.getBody(), op.getBody()->back().getOperands(), bundle, call, false);
}

Row Visibility::rowOf(const Sequence &sequence, int64_t head, int64_t query, int64_t first,
                      int64_t count) const {
  Row row{sequence, head, query, std::vector<int64_t>(count)};
  std::iota(row.keys.begin(), row.keys.end(), first);
  hide(row);
  return row;
}

void Visibility::hide(Row &row) const {
  const Sequence &sequence = row.sequence;
  require(!sequence.culprit, sequence.culprit, " is out of range for sequence ", sequence.index);
  auto applyMask = [&](Row &masked) {
    checkMask(masked);
    if (mask && !masked.keys.empty())
      masked.keepWhere(
          [holds = (*mask)(masked).front()](int64_t i) { return holds.at(0, i) != 0; });
  };
  if (problem.listBlockQ == 0) {
    applyMask(row);
    return;
  }
  require(sequence.q.length <= call[Quantity::QLen] && sequence.kv.length <= call[Quantity::KvLen],
          "sequence ", sequence.index, " is longer than max_q_len or max_kv_len");
  std::vector<bool> partial = listedBlocks(Role::PartialCounts, Role::PartialIndices, row);
  std::vector<bool> full = listedBlocks(Role::FullCounts, Role::FullIndices, row);
  auto isFull = [&](int64_t key) -> bool { return full[key / problem.listBlockKv]; };
  std::erase_if(row.keys,
                [&](int64_t key) { return !isFull(key) && !partial[key / problem.listBlockKv]; });
  Row masked = row;
  std::erase_if(masked.keys, isFull);
  applyMask(masked);
  std::erase_if(row.keys, [&](int64_t key) {
    return !isFull(key) && !std::ranges::binary_search(masked.keys, key);
  });
}

std::vector<bool> Visibility::listedBlocks(Role counts, Role indices, const Row &row) const {
  std::vector<bool> listed(call[Quantity::KvLen] / problem.listBlockKv + 1);
  auto entryOf = [&](const Operand &list, int64_t place) {
    return integerAt(list.at(row.sequence.index, row.head * list.sizes[1] / call[Quantity::Heads],
                             row.query / problem.listBlockQ + list.number * row.sequence.q.start,
                             place));
  };
  int64_t count = call[counts].given ? entryOf(call[counts], 0) : 0;
  require(count <= call[indices].sizes[3], call[counts].name, " exceeds the length of ",
          call[indices].name);
  for (int64_t i = 0; i < count; ++i)
    if (int64_t entry = entryOf(call[indices], i); entry >= 0 && entry < std::ssize(listed))
      listed[entry] = true;
  return listed;
}

} // namespace attnc::sim
