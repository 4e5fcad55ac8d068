#include "lowering/schedule/operands/Quantised.h"

namespace attnc {

Quantised::Quantised(const Program &program, const Plan &plan, Formulas &host, Regions &workspace)
    : program(program), plan(plan),
      keySequences(program.isPaged() ? host[Quantity::Batch] : host[Role::K].size(0)),
      keyRows(program.isPaged() ? host[Quantity::KvLen] : host[Role::K].size(2)) {
  auto copyOf = [&](Role matrix, int64_t rowBytes, bool isByHead = true) {
    HostOperand given = host[matrix];
    Host headBytes = (matrix == Role::K ? keyRows : given.size(2)) * rowBytes;
    Host sequenceBytes = isByHead ? given.size(1) * headBytes : headBytes;
    bool isPacked = program.storage().packs(axisOf(matrix));
    return Copy{
        workspace.reserve((matrix == Role::K ? keySequences : given.size(0)) * sequenceBytes),
        rowBytes,
        {isPacked ? 0 : sequenceBytes, isByHead ? headBytes : 0, rowBytes}};
  };
  if (!program.isQuantised()) {
    if (program.isE4m3(Role::Q))
      queries = copyOf(Role::Q, program.headDim() * program.elementBytes());
    return;
  }
  queries = copyOf(Role::Q, depthOf(program));
  keys = copyOf(Role::K, depthOf(program));
  queryTerms = copyOf(Role::Q, 8);
  auto keyNumbers = [&] {
    return KeyNumbers{copyOf(Role::K, 4).address, keyRows, program.storage().packs(attn::Axis::Kv)};
  };
  keyScales = keyNumbers();
  if (program.mask || program.score)
    seen = copyOf(Role::K, 8, seesByHead());

  Host kvHeads = host[Quantity::KvHeads];
  auto columns = [&](int64_t width) {
    return Columns{workspace.reserve(host[Quantity::Batch] * kvHeads * (4 * width)), width};
  };
  means = columns(program.headDim());
  if (!program.isFp8())
    return;
  units = columns(program.vHeadDim());
  valueSizes = keyNumbers();
  keyTiles = host[Role::Q].size(0) * kvHeads * plan.inner.slots(host);
  values = workspace.reserve(keyTiles * (program.vHeadDim() * plan.inner.block));
}

Expr Quantised::Copy::rowAt(KernelBuilder &b, const Sequence &sequence, attn::Axis axis,
                            const Expr &head, const Expr &row) const {
  return b.arg64(address) + sequence.index.i64() * b.arg64(strides[0]) +
         head.i64() * b.arg64(strides[1]) + (sequence.along(axis).start + row).i64() * rowBytes;
}

Expr Quantised::KeyNumbers::at(KernelBuilder &b, const Sequence &sequence, const Expr &kvHead,
                               const Expr &key) const {
  Expr head = isPacked ? kvHead : sequence.index * b.arg32(b.host[Quantity::KvHeads]) + kvHead;
  return b.arg64(address) + (head * b.arg32(rows) + sequence.kv.start + key).i64() * 4;
}

Expr Quantised::KeyNumbers::load(KernelBuilder &b, const Sequence &sequence, const Expr &kvHead,
                                 const Expr &key, const Expr &step) const {
  return b.load(at(b, sequence, kvHead, key) + (b.i32(step) * 4).i64(),
                step < sequence.kv.length - key, b.f32(1));
}

bool Quantised::seesByHead() const {
  return program.maskReads(attn::kHead) ||
         (program.score && !program.score->getArgument(attn::kHead).use_empty());
}

Expr Quantised::isSeen(KernelBuilder &b, const Sequence &sequence, const Expr &kvHead,
                       const Expr &key, const Expr &isReal) const {
  if (seen.rowBytes == 0)
    return isReal;
  return unequal(b.load(seen.rowAt(b, sequence, attn::Axis::Kv, kvHead, key), isReal, b.i64(0)), 0);
}

Expr Quantised::Columns::at(KernelBuilder &b, const Expr &sequence, const Expr &kvHead) const {
  return b.arg64(address) +
         (sequence.i64() * b.arg64(b.host[Quantity::KvHeads]) + kvHead.i64()) * (4 * width);
}

Expr Quantised::tileOf(KernelBuilder &b, const Sequence &sequence, const Expr &kvHead,
                       const Expr &firstKey) const {
  Expr head =
      program.isPacked() ? kvHead : sequence.index * b.arg32(b.host[Quantity::KvHeads]) + kvHead;
  // A stale plan may name a tile past the end.
  return head * b.arg32(plan.inner.slots(b.host)) + plan.inner.firstSlot(b, sequence) +
         max(min(firstKey, sequence.kv.length - 1), 0) / plan.inner.block;
}

Value Quantised::valueMap(KernelBuilder &b, Value buffer) const {
  Host address = select(0 < keyTiles, values, b.host[Quantity::WorkspaceAddress]);
  auto stage = cast<tile::BufferType>(buffer.getType());
  return b.tensorMap({address,
                      {plan.inner.block, program.vHeadDim(), max(keyTiles, 1), 1},
                      {stage.getPanelColumns(), stage.getRows(), 1, 1, 1},
                      {plan.inner.block, program.vHeadDim() * plan.inner.block, 0},
                      /*elementBytes=*/1});
}

void Quantised::replaceInputs(Formulas &host) {
  for (auto [matrix, copy] : {std::pair(Role::Q, &queries), {Role::K, &keys}}) {
    if (copy->rowBytes == 0)
      continue;
    auto replace = [&](Field field, int64_t dimension, const Host &value) {
      replaced.emplace_back(matrix, field, dimension, host[matrix].field(field, dimension));
      host.replace(matrix, field, dimension, value);
    };
    replace(Field::Address, 0, copy->address);
    replace(Field::Size, 3, columnsOf(program, matrix));
    for (int64_t dimension = 0; dimension < 3; ++dimension)
      replace(Field::Stride, dimension, copy->strides[dimension]);
  }
}

void Quantised::restoreInputs(Formulas &host) const {
  for (const auto &[matrix, field, dimension, value] : replaced)
    host.replace(matrix, field, dimension, value);
}

Expr fromFloat8(const Expr &bits, Type format) {
  ImplicitLocOpBuilder &b = bits.builder();
  if (isa<Float8E5M2Type>(format))
    return (bits << 8).to(b.getI16Type()).bitcast(b.getF16Type()).f32();
  Expr small = ((bits & 0x80) << 24 | (bits & 0x7F) << 20).bitcast(b.getF32Type());
  return select(equal(bits & 0x7F, 0x7F), double{NAN}, small * 0x1p120);
}

Expr givenScale(KernelBuilder &b, const Program &program, Role matrix, const Expr &sequence,
                const Expr &head, const Expr &isReal) {
  if (!program.hasHeadScale(matrix))
    return 1;
  HostOperand scale = b.host[scaleRole(matrix)];
  Expr first = b.arg64(scale.address());
  return b.loadInput(first + bytesAlong(b, scale, 0, sequence) + bytesAlong(b, scale, 1, head),
                     isReal & (unequal(first, 0) & (sequence < b.arg32(b.host[Quantity::Batch]))),
                     b.arg32(scale.number()).bitcast(b.getF32Type()));
}

} // namespace attnc
