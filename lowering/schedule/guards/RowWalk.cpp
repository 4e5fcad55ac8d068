#include "lowering/schedule/guards/RowWalk.h"

#include "lowering/schedule/operands/Pages.h"
#include "lowering/schedule/operands/Quantised.h"
#include "lowering/schedule/program/Dropout.h"
#include "lowering/schedule/program/RowPeaks.h"
#include "runtime/ScaledRow.h"

#include <numbers>

namespace attnc {
namespace {

using tile::Combiner;

constexpr int64_t kRunColumns = 4;

int64_t elementBytes(const Program &program, Role matrix) {
  // Unless Q is quantised, every kernel reads its widened copy.
  bool isGiven =
      matrix == Role::K || matrix == Role::V || (matrix == Role::Q && program.isQuantised());
  return isGiven && program.is8Bit(matrix) ? 1 : program.elementBytes();
}

/// A run of elements of so many `bytes`, in f32. Its `scale` may be null.
Exprs loadElements(KernelBuilder &b, const Program &program, Role matrix, int64_t bytes,
                   const Expr &first, const Expr &isRead, const Expr &scale) {
  int64_t wordBytes = bytes == 1 ? 4 : 8;
  Expr word;
  Exprs elements;
  for (int64_t offset = 0; offset < kRunColumns * bytes; offset += bytes) {
    if (offset % wordBytes == 0)
      word = b.load(first + offset, isRead, bytes == 1 ? b.i32(0) : b.i64(0));
    Expr bits = word >> (offset % wordBytes * 8);
    elements.push_back(bytes == 1
                           ? fromFloat8(bits, program.storedType(matrix))
                           : bits.to(b.getIntegerType(8 * bytes)).bitcast(program.dtype()).f32());
    if (!scale.isNull())
      elements.back() = (elements.back() * scale).to(program.dtype()).f32();
  }
  return elements;
}

/// A run of columns of the row at `address`.
Exprs loadRun(KernelBuilder &b, const Program &program, Role matrix, const Expr &address,
              const Expr &run, const Expr &isRead, const Expr &scale) {
  int64_t bytes = elementBytes(program, matrix);
  Expr first = address + (run * (kRunColumns * bytes)).i64();
  if (bytes > 1 || !program.hasScaledRows())
    return loadElements(b, program, matrix, bytes, first, isRead, scale);
  Expr column = run * kRunColumns, isValue = column < ScaledRow::kValues;
  Expr own = b.load(address + ScaledRow::scaleAt(column).i64(), isRead & isValue, b.f32(0));
  Exprs elements = loadElements(b, program, matrix, 1, first, isRead & isValue, own);
  Exprs tail = loadElements(b, program, matrix, 2, address + ScaledRow::tailAt(column).i64(),
                            isRead & ~isValue, {});
  for (auto [element, other] : llvm::zip(elements, tail))
    element = select(isValue, element, other);
  return elements;
}

} // namespace

RowVector::RowVector(KernelBuilder &b, const Program &program, Role matrix)
    : b(b), program(program), matrix(matrix),
      run(b.lanesFor(columnsOf(program, matrix) / kRunColumns)),
      elements(kRunColumns, (run * 0).f32()) {}

Expr RowVector::isReal() const { return run < columnsOf(program, matrix) / kRunColumns; }

RowVector RowVector::load(KernelBuilder &b, const Program &program, Role matrix,
                          const Expr &address, const Expr &scale) {
  RowVector row(b, program, matrix);
  row.elements = loadRun(b, program, matrix, address, row.run, row.isReal(), scale);
  return row;
}

void RowVector::store(const Expr &address) const {
  for (auto [index, element] : llvm::enumerate(elements))
    b.store(element.to(program.dtype()),
            address + ((run * kRunColumns + index) * program.elementBytes()).i64(), isReal());
}

void RowVector::scale(const Expr &factor) {
  for (Expr &element : elements)
    element = element * factor;
}

void RowVector::addScaled(const RowVector &other, const Expr &factor) {
  for (auto [element, added] : llvm::zip(elements, other.elements))
    element = fma(added, factor, element);
}

Expr RowVector::isFinite() const {
  Expr found = isNotFinite(elements[0]);
  for (const Expr &element : llvm::drop_begin(elements))
    found = found | isNotFinite(element);
  return ~b.any(found);
}

RowWalk::RowWalk(KernelBuilder &b, const Program &program, const Faults &faults, Site site,
                 const Expr &row)
    : cause(b.i32(0)), b(b), program(program), faults(faults), site(std::move(site)), row(row) {}

Expr RowWalk::kvHead() const { return site.head / b.arg32(groupSize(b.host)); }

std::array<Expr, 2> RowWalk::positionsOf(const Run &run) const {
  return {clampPosition(site.sequence.q.offset + run.query),
          clampPosition(site.sequence.kv.offset + run.key)};
}

Exprs RowWalk::onPairs(const Run &run, Block *function, const Expr &scores, ArrayRef<Expr> extras,
                       Logits::OnScore body) const {
  auto [q, kv] = positionsOf(run);
  Exprs inputs = {site.sequence.index, site.head, q, kv};
  if (!scores.isNull())
    inputs.push_back(scores);
  llvm::append_range(inputs, extras);
  return map(inputs, [&](ArrayRef<Expr> v) {
    Inliner inliner(b, program, function, site, v.drop_back(extras.size()));
    return body(inliner, v.take_back(extras.size()));
  });
}

void RowWalk::fail(const Expr &causes, const Expr &condition) {
  cause = Faults::either(cause, b.reduce(Combiner::Max, select(condition, b.i32(causes), 0)));
}

void RowWalk::forRuns(KernelBuilder::Carried carried, Expr &stops,
                      function_ref<void(const Run &)> visit) {
  const Expr &length = site.columns().length;
  Expr first = b.i32(0);
  SmallVector<Expr *> state(carried);
  state.append({&stops, &cause, &first});
  auto takeRun = [&] {
    Expr column = first + b.lanes();
    Exprs indices = site.ordered(row, column);
    Run run{first, indices[0], indices[1], column < length};
    if (faults.audit) {
      auto [q, kv] = positionsOf(run);
      fail(faults.ofPairs(b, site, q, kv), column < length);
    }
    if (program.mask)
      run.isVisible =
          run.isVisible & onPairs(run, program.mask, {}, {}, [](Inliner &mask, ArrayRef<Expr>) {
            return Exprs{mask.result()};
          })[0];
    if (program.isPaged()) {
      Expr page = locateKey(b, site.sequence, run.key, run.isVisible).first;
      fail(faults.ofPages(), run.isVisible & ~isInCache(b, page));
    }
    b.when(b.any(run.isVisible) & equal(cause, 0), state, [&] { visit(run); });
    first = first + tile::kWarpThreads;
  };
  b.whileLoop(state, [&] { return (first < length) & ~stops & equal(cause, 0); }, takeRun);
}

Expr RowWalk::addressOf(Role matrix, const Expr &index, const Expr &isRead) const {
  if (axisOf(matrix) == attn::Axis::Q)
    return rowAddress(b, matrix, site.sequence, site.head, index);
  if (!program.isPaged())
    return rowAddress(b, matrix, site.sequence, kvHead(), index);
  auto [page, inPage] = locateKey(b, site.sequence, index, isRead);
  return addressInPage(b, matrix, page, kvHead(), inPage);
}

Expr RowWalk::tokenScale(Role matrix, const Expr &key, const Expr &isRead) const {
  if (!program.hasTokenScales())
    return {};
  return b.loadInput(addressOf(scaleRole(matrix), key, isRead), isRead, b.f32(0));
}

Expr RowWalk::dot(const Run &run, Role ofQueries, Role ofKeys) const {
  Expr query = addressOf(ofQueries, run.query, run.isVisible),
       key = addressOf(ofKeys, run.key, run.isVisible), sum = (b.lanes() * 0).f32();
  Expr scale = tokenScale(ofKeys, run.key, run.isVisible);
  int64_t columns = ofKeys == Role::V ? program.vHeadDim() : program.headDim();
  b.forRange(0, columns / kRunColumns, {&sum}, [&](const Expr &index) {
    if (ofQueries == Role::Q && program.readsQueryTail)
      query = select(index < program.vHeadDim() / kRunColumns, query,
                     addressOf(Role::QTail, run.query, run.isVisible) -
                         program.vHeadDim() * program.elementBytes());
    auto load = [&](Role matrix, const Expr &address) {
      return loadRun(b, program, matrix, address, index,
                     address.tileType() ? run.isVisible : b.boolean(true),
                     matrix == ofKeys ? scale : Expr());
    };
    for (auto [x, y] : llvm::zip(load(ofQueries, query), load(ofKeys, key)))
      sum = fma(x, y, sum);
  });
  return sum;
}

Expr RowWalk::products(const Run &run) const {
  Expr qk = dot(run, Role::Q, Role::K);
  for (auto [matrix, head] : {std::pair(Role::Q, site.head), {Role::K, kvHead()}})
    if (program.hasHeadScale(matrix))
      qk = qk * givenScale(b, program, matrix, site.sequence.index, head, true);
  return qk;
}

void RowWalk::checkScores(const Run &run, const Expr &scores) {
  if (!faults.dependOnScores())
    return;
  auto [q, kv] = positionsOf(run);
  fail(faults.ofPairs(b, site, q, kv, scores), run.isVisible);
}

Exprs RowWalk::logits(const Run &run, bool withSlope) {
  Expr scale = scaleOf(b), qk = products(run);
  Exprs results = {qk * scale, scale};
  if (RowPeaks::exist(program))
    results[0] = results[0] + RowPeaks::load(b, program, site.sequence, run.query);
  checkScores(run, results[0]);
  if (program.score) {
    scale = inputScaleOf(b, program);
    Expr factor = Logits::factorOf(b, program);
    results = onPairs(run, program.score, qk * scale, {}, [&](Inliner &score, ArrayRef<Expr>) {
      return Exprs{score.result() * factor,
                   withSlope ? score.result(attn::kSlope) * (scale * factor) : scale};
    });
  }
  return {select(run.isVisible, results[0], -HUGE_VAL), results[1]};
}

Exprs RowWalk::onScores(const Run &run, ArrayRef<Expr> extras, Logits::OnScore body) {
  Expr qk = products(run);
  checkScores(run, qk * scaleOf(b));
  return onPairs(run, program.score, qk * inputScaleOf(b, program), extras, body);
}

Exprs RowWalk::logitsAndGates(const Run &run) {
  Exprs both = onScores(run, {}, [&](Inliner &score, ArrayRef<Expr>) -> Exprs {
    Expr first = score.result(), last = score.lastResult();
    if (program.weighing() == attn::Weighing::Normalized)
      return {approximate<math::Log2Op>(first) * std::numbers::ln2, last / first};
    if (program.isUnnormalized())
      return {b.f32(0), last};
    return {first, last};
  });
  return {select(run.isVisible, both[0], -HUGE_VAL), both[1]};
}

Expr RowWalk::dropout(const Run &run) const {
  if (!program.hasDropout())
    return b.f32(1);
  auto [q, kv] = positionsOf(run);
  return select(Dropout::keeps(b, site, q, kv), Dropout::factor(b, program), 0);
}

void RowWalk::forColumns(const Run &run, const Expr &count, ArrayRef<Expr> values,
                         KernelBuilder::Carried carried,
                         function_ref<void(const Expr &, ArrayRef<Expr>)> visit) const {
  Expr left = b.ballot(count);
  SmallVector<Expr *> state(carried);
  state.push_back(&left);
  auto takeColumn = [&] {
    Expr lane = emit<math::CountTrailingZerosOp>(left);
    auto ofLane = [&](const Expr &value) {
      Expr bits = select(equal(b.lanes(), lane), value.bitcast(b.getI32Type()), 0);
      return b.reduce(Combiner::Or, bits).bitcast(b.getF32Type());
    };
    visit(run.first + lane, llvm::map_to_vector(values, ofLane));
    left = left & (left - 1);
  };
  b.whileLoop(state, [&] { return unequal(left, 0); }, takeColumn);
}

RowVector RowWalk::load(Role matrix, const Expr &column) const {
  return RowVector::load(b, program, matrix, addressOf(matrix, column, b.boolean(true)),
                         tokenScale(matrix, column, b.boolean(true)));
}

} // namespace attnc
