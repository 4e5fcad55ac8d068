#include "lowering/schedule/program/Program.h"

namespace attnc {

template <typename Op>
static Block *bodyOf(ModuleOp module) {
  auto function = findOp<Op>(module);
  return function ? function.getBody() : nullptr;
}

Program::Program(ModuleOp module, const Target &target)
    : module(module), target(target), problem(findOp<attn::ProblemOp>(module)),
      mask(bodyOf<attn::MaskOp>(module)), score(bodyOf<attn::ScoreOp>(module)),
      sink(bodyOf<attn::SinkOp>(module)), maskBounds(bodyOf<attn::MaskBoundsOp>(module)),
      scoreBounds(bodyOf<attn::ScoreBoundsOp>(module)), faults(bodyOf<attn::FaultsOp>(module)) {
  for (Operation &op : module.getOps()) {
    auto tensor = dyn_cast<attn::TensorOp>(op);
    if (tensor ? !tensor.getInternal() : isa<attn::ScalarOp>(op))
      parameters.push_back(&op);
    if (op.hasAttr(attn::kOfPositionsAttr))
      positionBounds = cast<attn::MaskBoundsOp>(op).getBody();
  }
}

Block *Program::summary(attn::Axis axis) const {
  for (attn::SummaryOp op : ModuleOp(module).getOps<attn::SummaryOp>())
    if (op.getAxis() == axis)
      return op.getBody();
  return nullptr;
}

int64_t Program::parameterIndex(StringRef name) const {
  auto isNamed = [&](Operation *op) { return SymbolTable::getSymbolName(op) == name; };
  return llvm::find_if(parameters, isNamed) - parameters.begin();
}

SmallVector<attn::FetchOp> Program::scoreLoads(attn::Access access) const {
  SmallVector<attn::FetchOp> found;
  if (score)
    llvm::copy_if(score->getOps<attn::FetchOp>(), std::back_inserter(found),
                  [&](attn::FetchOp fetch) { return fetch.getAccess() == access; });
  return found;
}

attn::FetchOp Program::diagonalLoad() const {
  if (score)
    for (attn::FetchOp fetch : score->getOps<attn::FetchOp>())
      if (fetch.getDiagonal())
        return fetch;
  return nullptr;
}

std::optional<double> Program::constantSlope() const {
  if (!score)
    return 1;
  APFloat slope(0.0F);
  if (!matchPattern(resultsOf(score)[attn::kSlope], m_ConstantFloat(&slope)) || !slope.isFinite())
    return std::nullopt;
  return slope.convertToDouble();
}

SmallVector<Operation *> learnedReadsOf(Block *function) {
  SmallVector<Operation *> reads;
  if (function)
    llvm::copy_if(llvm::make_pointer_range(*function), std::back_inserter(reads),
                  [](Operation *op) { return attn::slopeOf(op).has_value(); });
  return reads;
}

bool readsPairs(Block *function) {
  using attn::Dependence;
  return function && llvm::any_of(function->getOps<attn::FetchOp>(), [&](attn::FetchOp fetch) {
           return Dependence(*function).all(fetch, Dependence::OnQuery | Dependence::OnKey) &&
                  !fetch.getDiagonal() && fetch.getAccess() != attn::Access::Table &&
                  !declarationOf(fetch).getInternal();
         });
}

Inliner::Inliner(KernelBuilder &b, const Program &program, Block *function, Site site,
                 ArrayRef<Expr> arguments)
    : b(b), program(program), function(function), site(std::move(site)) {
  for (auto [parameter, argument] : llvm::zip(function->getArguments(), arguments))
    if (!argument.isNull())
      assume(parameter, argument);
}

Exprs Inliner::values(ValueRange roots) { return valuesIn(*function, roots); }

Exprs Inliner::valuesIn(Block &block, ValueRange roots) {
  for (Operation *op : attn::sliceOf(block, roots, [&](Value v) { return mapping.contains(v); })) {
    if (auto loop = dyn_cast<scf::ForOp>(op))
      copyLoop(loop);
    else if (isa<attn::AttnDialect>(op->getDialect()))
      assume(op->getResult(0), translate(op));
    else
      b.clone(*op, mapping);
  }
  return wrap(b, llvm::map_to_vector(roots, [&](Value root) { return mapping.lookup(root); }));
}

void Inliner::copyLoop(scf::ForOp loop) {
  SmallVector<Value> v =
      llvm::map_to_vector(loop->getOperands(), [&](Value x) { return mapping.lookup(x); });
  auto copy =
      scf::ForOp::create(b, v[0], v[1], v[2], ArrayRef(v).drop_front(loop.getNumControlOperands()),
                         [](OpBuilder &, Location, Value, ValueRange) {});
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToEnd(copy.getBody());
  // The body's copies must not be known outside it.
  Inliner inner = *this;
  inner.mapping.map(loop.getBody()->getArguments(), copy.getBody()->getArguments());
  scf::YieldOp::create(b, unwrap(inner.valuesIn(*loop.getBody(), loop.getYieldedValues())));
  mapping.map(loop.getResults(), copy.getResults());
}

Expr Inliner::translate(Operation *op) {
  Exprs v =
      wrap(b, llvm::map_to_vector(op->getOperands(), [&](Value x) { return mapping.lookup(x); }));
  return llvm::TypeSwitch<Operation *, Expr>(op)
      .Case([&](attn::BuiltinOp op) { return builtin(op.getWhich()); })
      .Case([&](attn::ReadOp op) { return scalar(op); })
      .Case([&](attn::SizeOp op) { return size(op); })
      .Case([&](attn::AtStepOp) { return v[0]; })
      .Case([&](attn::BitsOp bits) {
        auto of = [&](const Expr &x) {
          return (x >> bits.getFirst()) & ((1 << bits.getCount()) - 1);
        };
        attn::Argument column = site.rowAxis == attn::Axis::Q ? attn::kKey : attn::kQuery;
        bool isColumn =
            !site.columnOrigin.isNull() && bits.getRow() == function->getArgument(column);
        return isColumn ? of(site.columnOrigin) + of(site.columnStep) : of(v[0]);
      })
      .Case([&](attn::DistanceOp) {
        if (site.columnOrigin.isNull())
          return (v[0] - v[1]).f32();
        return site.rowAxis == attn::Axis::Q
                   ? (site.columnOrigin - v[1]).f32() + site.columnStep.f32()
                   : (v[0] - site.columnOrigin).f32() - site.columnStep.f32();
      })
      .Case([&](attn::FetchOp fetch) {
        Expr special = site.fetch ? site.fetch(fetch, v) : Expr();
        if (special.isNull() && declarationOf(fetch).getInternal() && site.blockTable->search)
          return site.blockTable->search(b, site, v[1].i32(), v[2].i32(), v[0]).to(fetch.getType());
        return special.isNull() ? load(fetch, v[0], ArrayRef(v).drop_front()) : special;
      })
      .DefaultUnreachable("the program has been expanded");
}

Expr Inliner::builtin(attn::Builtin which) {
  const Sequence &sequence = site.sequence;
  switch (which) {
  case attn::Builtin::Batch:
    return b.arg32(b.host[Quantity::Batch]);
  case attn::Builtin::Heads:
    return b.arg32(b.host[Quantity::Heads]);
  case attn::Builtin::KvHeads:
    return b.arg32(b.host[Quantity::KvHeads]);
  case attn::Builtin::QLen:
    return sequence.q.whole;
  case attn::Builtin::KvLen:
    return sequence.kv.whole;
  case attn::Builtin::QStart:
    return sequence.q.start;
  case attn::Builtin::KvStart:
    return sequence.kv.start;
  case attn::Builtin::QOffset:
    return b.host.order ? sequence.q.firstToken : sequence.q.offset;
  case attn::Builtin::KvOffset:
    return b.host.order ? sequence.kv.firstToken : sequence.kv.offset;
  case attn::Builtin::QBefore:
    return sequence.q.before;
  case attn::Builtin::KvBefore:
    return sequence.kv.before;
  case attn::Builtin::QFirstFrame:
    return sequence.q.firstFrame;
  case attn::Builtin::KvFirstFrame:
    return sequence.kv.firstFrame;
  case attn::Builtin::QFrames:
    return sequence.q.frames;
  case attn::Builtin::KvFrames:
    return sequence.kv.frames;
  case attn::Builtin::InGrids:
    return b.i32(site.isInGrids ? 1 : 0);
  }
  llvm_unreachable("all built-ins are handled");
}

Expr Inliner::scalar(attn::ReadOp read) {
  HostOperand bound = operand(read.getScalar());
  Expr address = b.arg64(bound.address()),
       number = read.getType().isF64() ? b.arg64(bound.number()) : b.arg32(bound.number());
  if (read.getType().isInteger(1))
    return unequal(b.loadInput(address, unequal(address, 0), number.to(b.getI8Type())), 0);
  return b.loadInput(address, unequal(address, 0), number).bitcast(read.getType());
}

Expr Inliner::size(attn::SizeOp size) {
  auto dimension = static_cast<int64_t>(size.getDimension());
  if (declarationOf(size).getInternal())
    return b.arg64(dimension == 0 ? site.blockTable->rows : site.blockTable->columns);
  return b.arg64(operand(size.getTensor()).size(dimension));
}

Expr Inliner::address(attn::FetchOp fetch, ArrayRef<Expr> indices) {
  if (declarationOf(fetch).getInternal()) {
    const BlockTable &table = *site.blockTable;
    Expr sequence = min(site.sequence.index, b.arg32(table.sequences - 1));
    Expr which = sequence * b.arg32(table.heads) + min(site.head, b.arg32(table.heads - 1));
    Expr row = which.i64() * b.arg64(table.rows) + indices[0];
    return b.arg64(table.address) + row * b.arg64(table.rowBytes()) + indices[1];
  }
  HostOperand tensor = operand(fetch.getTensor());
  Expr result = b.arg64(tensor.address());
  for (auto [dimension, index] : llvm::enumerate(indices))
    result = result + index * b.arg64(tensor.stride(static_cast<int64_t>(dimension)));
  return result;
}

Expr Inliner::loadStored(attn::FetchOp fetch, const Expr &inside, ArrayRef<Expr> indices) {
  attn::TensorOp tensor = declarationOf(fetch);
  Type type = tensor.getType();
  Expr zero = Expr(0).materialized(b, type.isInteger(1) ? b.getI8Type()
                                      : type.isF64()    ? b.getI64Type()
                                                        : type);
  // Kernels read the block table only after a wait that its address depends on, or in a launch of
  // their own, so it may be treated as an input too.
  Expr stored = b.loadInput(address(fetch, indices), inside, zero);
  return type.isF64() ? stored.bitcast(type) : stored;
}

Expr Inliner::load(attn::FetchOp fetch, const Expr &inside, ArrayRef<Expr> indices) {
  Expr stored = loadStored(fetch, inside, indices);
  return fetch.getType().isInteger(1) ? unequal(stored, 0) : stored.to(fetch.getType());
}

static void forStepsAmong(KernelBuilder &b, Inliner &function, ArrayRef<Operation *> ops,
                          double steps, function_ref<void(Inliner &, double steps)> body,
                          KernelBuilder::Carried carried) {
  ops = ops.drop_until(llvm::IsaPred<attn::StepOp>);
  if (ops.empty()) {
    body(function, steps);
    return;
  }
  auto step = cast<attn::StepOp>(ops.front());
  b.forRange(0, step.getCount(), carried, [&](const Expr &counter) {
    Inliner atStep = function;
    atStep.assume(step, counter);
    forStepsAmong(b, atStep, ops.drop_front(), steps * step.getCount(), body, carried);
  });
}

void forEachStep(KernelBuilder &b, Inliner &function, Operation *read,
                 function_ref<void(Inliner &, double steps)> body, KernelBuilder::Carried carried) {
  forStepsAmong(b, function, attn::sliceOfTerm(read), 1, body, carried);
}

} // namespace attnc
