#include "lowering/schedule/backward/LearnedSums.h"

#include "lowering/schedule/program/Logits.h"

namespace attnc {

using tile::Combiner;

/// What a warp of the small kernels takes at once.
constexpr int64_t kPerWarp = 256;
constexpr int64_t kExponentShift = 23, kExponentBias = 127;

void inGradientType(KernelBuilder &b, const Program &program, int64_t parameter,
                    function_ref<void(Type)> store) {
  auto tensor = dyn_cast<attn::TensorOp>(program.parameters[parameter]);
  if (!tensor || tensor.getType().getIntOrFloatBitWidth() != 16)
    return store(b.getF32Type());
  b.when(
      equal(b.arg32(b.host.gradient(parameter).dtype()), int{ATTNC_F32}), {},
      [&] { store(b.getF32Type()); }, [&] { store(tensor.getType()); });
}

LearnedSums::LearnedSums(const Program &program, LearnedRoute route, const Host &measurements,
                         Formulas &host, Regions &workspace)
    : route(std::move(route)), program(program), host(host), headroom(ceilLog2(measurements + 1)),
      memory{workspace.address + workspace.bytes} {
  for (auto [index, declaration] : llvm::enumerate(program.parameters)) {
    auto readsIt = [&](attn::FetchOp read) { return declarationOf(read) == declaration; };
    if (!declaration->hasAttr("learned") || llvm::any_of(this->route.pairs, readsIt))
      continue;
    Sums sums{static_cast<int64_t>(index)};
    if (auto tensor = dyn_cast<attn::TensorOp>(declaration))
      for (int64_t dimension = 0; dimension < std::ssize(tensor.getSizes()); ++dimension)
        sums.elements =
            sums.elements * sums.sizes.emplace_back(host.parameter(sums.parameter).size(dimension));
    sums.largest = memory.reserve(4);
    sums.address = memory.reserve(sums.elements * 8);
    all[FlatSymbolRefAttr::get(declaration)] = sums;
  }
  workspace.reserve(memory.bytes);
}

void LearnedSums::measure(KernelBuilder &b, Attribute parameter, const Expr &magnitudes) const {
  if (!all.contains(parameter))
    return;
  // Floats without a sign are ordered as their bits, and NaN comes last.
  Expr bits = magnitudes.bitcast(b.getI32Type()) & INT32_MAX;
  b.atomic(Combiner::Max, bits, b.arg64(of(parameter).largest), bits > largestOf(b, of(parameter)));
}

Expr LearnedSums::largestIn(KernelBuilder &b, const Expr &terms) {
  return b.reduce(Combiner::Max, terms.bitcast(b.getI32Type()) & INT32_MAX).bitcast(b.getF32Type());
}

Expr LearnedSums::unitsOf(KernelBuilder &b, Attribute parameter) const {
  // The terms are computed again, with other roundings, so a few bits stay spare.
  constexpr int64_t kSumBits = 59;
  Expr exponent = kSumBits + kExponentBias - b.arg32(headroom) -
                  (largestOf(b, of(parameter)) >> kExponentShift);
  return ((clamp(exponent, -100, 100) + kExponentBias) << kExponentShift).bitcast(b.getF32Type());
}

Expr LearnedSums::placeOf(KernelBuilder &b, Operation *read, ArrayRef<Expr> indices) const {
  const Sums &sums = of(attn::parameterOf(read));
  Expr element = b.i64(0);
  // A dimension of size 1 takes any index.
  for (auto [size, index] : llvm::zip(sums.sizes, indices))
    element = element * b.arg64(size) + (index & b.arg64(0 - (1 < size)));
  return b.arg64(sums.address) + element * 8;
}

void LearnedSums::add(KernelBuilder &b, Operation *read, ArrayRef<Expr> operands,
                      const Expr &units) const {
  Expr matters = unequal(units, 0);
  if (!operands.empty())
    matters = matters & operands.consume_front();
  b.atomic(Combiner::Add, units, placeOf(b, read, operands), matters);
}

Expr LearnedSums::addressOf(KernelBuilder &b, Operation *read, ArrayRef<Expr> operands) const {
  return select(operands[0], placeOf(b, read, operands.drop_front()), 0);
}

void LearnedSums::addAt(KernelBuilder &b, const Expr &address, const Expr &units) {
  b.atomic(Combiner::Add, units, address, unequal(units, 0) & unequal(address, 0));
}

/// A kernel that visits `count` elements, and passes their numbers as i64.
static Kernel forElements(ModuleOp module, StringRef name, const Host &count, Formulas &host,
                          function_ref<void(KernelBuilder &, Expr element, Expr isReal)> body) {
  KernelBuilder b(module, name, host);
  Host units = ceilDiv(count, kPerWarp);
  addWarpRole(b, "elements", units, [&](const Expr &unit, const Expr &) {
    Expr element = unit.i64() * kPerWarp + b.lanes(kPerWarp).i64();
    body(b, element, element < b.arg64(count));
  });
  return b.finish(Kernel::Stage::Attention, ceilDiv(units, kWarpsPerBlock), true);
}

void LearnedSums::addClearingKernel(ModuleOp module, std::vector<Kernel> &kernels) const {
  if (all.empty())
    return;
  kernels.push_back(forElements(module, "clear_learned", memory.bytes / 8, host,
                                [&](KernelBuilder &b, const Expr &word, const Expr &isReal) {
                                  b.store(b.i64(0), b.arg64(memory.address) + word * 8, isReal);
                                }));
}

/// A sink has no value, so its dP is 0.
static Expr gradientOfSink(KernelBuilder &b, const Deltas &deltas, const Deltas::Queries &queries,
                           const Expr &lse, const Expr &sink) {
  Expr probability = deltas.weightOf(b, queries, lse, sink);
  return select(equal(lse, -HUGE_VAL), 0, -probability * deltas.loadDelta(b, queries));
}

void LearnedSums::takeSinksOfRows(KernelBuilder &b, const Deltas &deltas,
                                  const Deltas::Queries &queries, bool measures) const {
  Site site{queries.sequence, queries.head};
  Expr row = queries.first + queries.steps, lse = Deltas::loadLse(b, queries);
  Expr gradient =
      gradientOfSink(b, deltas, queries, lse, Logits::sink(b, program, site, site.head, row));
  map({clampPosition(site.sequence.q.offset + row), gradient}, [&](ArrayRef<Expr> v) {
    Inliner sink(b, program, program.sink, site, {site.sequence.index, site.head, v[0]});
    for (Operation *read : learnedReadsOf(program.sink)) {
      Attribute parameter = attn::parameterOf(read);
      forEachStep(b, sink, read, [&](Inliner &atStep, double steps) {
        Expr term =
            select(equal(v[1], 0), 0, v[1] * atStep.result(attn::slopeOf(read).value_or(0)));
        if (measures)
          measure(b, parameter, term * steps);
        else
          add(b, read, atStep.values(read->getOperands()), (term * unitsOf(b, parameter)).i64());
      });
    }
    return Exprs();
  });
}

void LearnedSums::addSinkKernel(ModuleOp module, const Deltas &deltas, bool measures,
                                std::vector<Kernel> &kernels) const {
  SmallVector<Operation *> reads = learnedReadsOf(program.sink);
  if (reads.empty())
    return;
  KernelBuilder b(module, measures ? "measure_sink" : "add_sink", host);
  HeadTiles tiles{{attn::Axis::Q, kPerWarp, program.storage()}};
  addWarpRole(b, "tile of rows", tiles.count(host), [&](const Expr &unit, const Expr &) {
    HeadTiles::Tile tile = tiles.locate(b, unit);
    const Sequence &sequence = tile.sequence;
    b.when((tile.rows > 0) & (sequence.index < b.arg32(host[Quantity::Batch])), {}, [&] {
      Deltas::Queries queries{sequence, tile.head, tile.firstRow, b.lanes(kPerWarp)};
      if (program.sinkReadsQuery())
        return takeSinksOfRows(b, deltas, queries, measures);
      Inliner sink(b, program, program.sink, {sequence, tile.head}, {sequence.index, tile.head});
      Expr lse = Deltas::loadLse(b, queries);
      Expr gradient = gradientOfSink(b, deltas, queries, lse, sink.result());
      for (Operation *read : reads) {
        Attribute parameter = attn::parameterOf(read);
        forEachStep(b, sink, read, [&](Inliner &atStep, double steps) {
          Expr terms = select(equal(gradient, 0), 0,
                              gradient * atStep.result(attn::slopeOf(read).value_or(0)));
          if (measures)
            measure(b, parameter, largestIn(b, terms) * steps);
          else
            add(b, read, atStep.values(read->getOperands()),
                b.reduce(Combiner::Add, (terms * unitsOf(b, parameter)).i64()));
        });
      }
    });
  });
  kernels.push_back(
      b.finish(Kernel::Stage::Attention, ceilDiv(tiles.count(host), kWarpsPerBlock), true));
}

void LearnedSums::addStoringKernels(ModuleOp module, std::vector<Kernel> &kernels) const {
  for (const auto &[parameter, sums] : all) {
    auto store = [&](KernelBuilder &b, Expr element, const Expr &isReal) {
      Expr total = b.load(b.arg64(sums.address) + element * 8, isReal, b.i64(0)).f32() *
                   (1 / unitsOf(b, parameter));
      HostOperand gradient = host.gradient(sums.parameter);
      Expr address = b.arg64(gradient.address());
      for (int64_t dimension = std::ssize(sums.sizes) - 1; dimension >= 0; --dimension) {
        Expr size = b.arg64(sums.sizes[dimension]),
             rest = dimension > 0 ? element / size : b.i64(0);
        address = address + (element - rest * size) * b.arg64(gradient.stride(dimension));
        element = rest;
      }
      // A term that is not finite must show, as loss scaling relies on that.
      Expr isFinite = largestOf(b, sums).bitcast(b.getF32Type()) < HUGE_VAL;
      inGradientType(b, program, sums.parameter, [&](Type type) {
        b.store(select(isFinite, total, std::nan("")).to(type), address, isReal);
      });
    };
    kernels.push_back(forElements(module, "store_learned_" + std::to_string(sums.parameter),
                                  sums.elements, host, store));
  }
}

} // namespace attnc
