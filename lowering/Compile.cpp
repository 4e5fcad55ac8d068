#include "lowering/Compile.h"

#include "dialect/ForkGuard.h"
#include "lowering/KernelCache.h"
#include "lowering/Terms.h"
#include "lowering/Tuning.h"
#include "lowering/order/Order.h"
#include "lowering/passes/Passes.h"
#include "lowering/ptx/Backend.h"
#include "lowering/routes/Routes.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"
#include "runtime/Error.h"

#include <future>

namespace attnc {
namespace {

/// A pass that fails on the compiler's own IR is a bug, not a fault of the input.
void runPasses(ModuleOp module, function_ref<void(OpPassManager &)> add) {
  std::string diagnostics;
  ScopedDiagnosticHandler handler(module.getContext(),
                                  [&](Diagnostic &d) { diagnostics += "\n" + d.str(); });
  PassManager passes(module.getContext());
  passes.enableVerifier(false);
  add(passes);
  if (failed(verify(module)) || failed(passes.run(module)))
    fail(ATTNC_INTERNAL_ERROR, "internal compiler error:", diagnostics);
}

std::string textOf(ModuleOp module) {
  std::string text;
  llvm::raw_string_ostream out(text);
  module.print(out);
  return text;
}

/// The tiles that tuning stored for each variant, or zeros.
std::vector<Tiles> tunedTiles(const Bundle &bundle, const attnc_compile_options &options) {
  std::vector<Tiles> all(bundle.variants.size());
  for (auto [tiles, wanted] : llvm::zip(all, bundle.variants))
    if (!options.ignore_tuning && wanted.tiles == Tiles() && wanted.attends())
      tiles = recallTiles(bundle, wanted).value_or(Tiles());
  return all;
}

std::string cacheKeyOf(const Request &wanted, ArrayRef<Tiles> tuned) {
  std::string request = wanted.key;
  for (auto [blockM, blockN, stages, warps] : tuned)
    request += concat(" ", blockM, " ", blockN, " ", stages, " ", warps);
  return request;
}

/// Whether each tile lies within one brick. A size of 0 is left to the planner.
bool suitsBricks(const Tiles &tiles) {
  return llvm::all_of(std::array{tiles.blockM, tiles.blockN, tiles.warps}, [](int32_t size) {
    return size == 0 || (size > 0 && TokenOrder::kBrickRows % size == 0);
  });
}

/// Whether kernels read the caller's own tensors, and tiles follow from the mask.
bool admitsOrder(const Problem &problem) {
  return !problem.listBlockQ && problem.qDtype == problem.dtype &&
         problem.kvDtype == problem.dtype && std::max(problem.headDim, problem.vHeadDim) <= 256;
}

/// Puts a variant with an order of tokens before each pass, if the program has one.
void addOrderedVariants(MLIRContext &context, Bundle &bundle, std::vector<Tiles> &tuned) {
  if (!admitsOrder(bundle.problem) ||
      !llvm::all_of(bundle.variants, [](const Variant &x) { return suitsBricks(x.tiles); }))
    return;
  OwningOpRef<ModuleOp> program = parse(context, bundle);
  // An order's padding relies on the softmax, and a sink has no place for the order's rows.
  if (Program asked(*program, Target(80)); !asked.isSoftmax() || asked.sinkReadsQuery())
    return;
  runPasses(*program, addSimplificationPasses);
  TokenOrder order = chooseOrder(*program);
  if (!order.exists())
    return;
  for (auto index = std::ssize(tuned); index-- > 0;) {
    Variant ordered = bundle.variants[index];
    if (!ordered.attends())
      continue;
    ordered.order = order;
    bundle.variants.insert(bundle.variants.begin() + index, ordered);
    tuned.insert(tuned.begin() + index, suitsBricks(tuned[index]) ? tuned[index] : Tiles());
  }
}

/// Puts a variant for tiny sequences before all others of each pass, if the request has a length.
void addTinyVariants(Request &request, std::vector<Tiles> &tuned) {
  std::vector<Variant> &variants = request.bundle.variants;
  for (auto index = std::ssize(tuned); request.tinyLen && index-- > 0;) {
    Variant tiny{variants[index].arch, variants[index].direction};
    if (!tiny.attends() ||
        (index > 0 && variants[index - 1].order.exists() && !variants[index].order.exists()))
      continue;
    tiny.tinyLen = request.tinyLen;
    variants.insert(variants.begin() + index, tiny);
    tuned.insert(tuned.begin() + index, Tiles());
  }
}

/// Runs `build` for a variant. One with an order or for tiny sequences may be refused, and is then
/// left without kernels.
void buildUnlessRefused(const Variant &wanted, function_ref<void()> build) {
  try {
    build();
  } catch (const Error &error) {
    if (error.status != ATTNC_UNSUPPORTED || !(wanted.order.exists() || wanted.tinyLen))
      throw;
  }
}

/// Both passes share a plan, so where one was refused its order, neither has it.
void dropRefused(std::vector<Variant> &variants) {
  llvm::erase_if(variants, [](const Variant &x) { return x.tinyLen && x.kernels.empty(); });
  DenseSet<int32_t> archs;
  for (const Variant &variant : variants)
    if (variant.kernels.empty())
      archs.insert(variant.arch);
  llvm::erase_if(variants,
                 [&](const Variant &x) { return x.order.exists() && archs.contains(x.arch); });
}

/// Profilers then tell them from the other variant's, and text can show both.
void prefixNames(Scheduled &scheduled, const std::string &prefix) {
  for (auto [op, kernel] :
       llvm::zip_equal(scheduled.kernels->getOps<tile::KernelOp>(), scheduled.variant.kernels))
    op.setSymName(kernel.name = prefix + kernel.name);
}

/// Gives an ordered program the bounds of its mask on positions, which decide many bricks at once.
/// The plan has no summaries for those, so a mask that needs any goes without.
void addBoundsOfPositions(ModuleOp ordered, ModuleOp plain) {
  auto bounds = findOp<attn::MaskBoundsOp>(plain);
  if (!bounds || findOp<attn::SummaryOp>(plain))
    return;
  Operation *copy = bounds->clone();
  copy->setAttr(attn::kOfPositionsAttr, UnitAttr::get(ordered.getContext()));
  ordered.push_back(copy);
}

/// Expands a simplified program, and gives its audit if it `hasFaults`.
OwningOpRef<ModuleOp> expand(ModuleOp program, bool hasFaults) {
  OwningOpRef<ModuleOp> audit;
  if (hasFaults) {
    audit = program.clone();
    findOp<attn::FaultsOp>(program).erase();
    runPasses(*audit, [](OpPassManager &passes) {
      passes.addPass(createIsolateFaults());
      addExpansionPasses(passes);
    });
  }
  runPasses(program, addExpansionPasses);
  return audit;
}

OwningOpRef<ModuleOp> expandInOrder(ModuleOp program, bool hasFaults, const TokenOrder &order) {
  OwningOpRef<ModuleOp> plain = program.clone(), plainAudit = expand(*plain, hasFaults);
  // It serves only long queries, which need no splits.
  findOp<attn::ProblemOp>(program).setDecode(false);
  reorder(program, order);
  OwningOpRef<ModuleOp> audit = expand(program, hasFaults);
  addBoundsOfPositions(program, *plain);
  if (audit)
    addBoundsOfPositions(*audit, *plainAudit);
  return audit;
}

/// Leaves what the kernels for statistics or for tangents use of a problem. Both always have a
/// score, which spares them a second way to apply the scale.
void narrowTo(Direction direction, ModuleOp program) {
  bool isTangents = direction == Direction::Tangents;
  auto problem = findOp<attn::ProblemOp>(program);
  problem.setBackward(isTangents);
  problem.setDropout(isTangents && problem.getDropout());
  problem.setInt8(false);
  problem.setFp8(false);
  problem.setMaxScores(false);
  if (findOp<attn::ScoreOp>(program))
    return;
  ImplicitLocOpBuilder b(program.getLoc(), program.getContext());
  Block &body = *addFunction<attn::ScoreOp>(b, program, attn::kScore).getBody();
  attn::YieldOp::create(b, body.addArgument(b.getF32Type(), b.getLoc()));
}

Scheduled buildTuned(MLIRContext &context, const Bundle &bundle, const Variant &wanted,
                     const Tiles &tuned) {
  if (tuned == Tiles())
    return buildKernels(context, bundle, wanted);
  try {
    Variant withTiles = wanted;
    withTiles.tiles = tuned;
    return buildKernels(context, bundle, withTiles);
  } catch (const Error &error) {
    // Another release may have stored tiles that this one refuses.
    if (error.status != ATTNC_UNSUPPORTED)
      throw;
    return buildKernels(context, bundle, wanted);
  }
}

void lower(ModuleOp kernels, const Request &request) {
  runPasses(kernels, request.lineInfo ? addLoweringPassesWithLines : addLoweringPasses);
}

Variant generatePtx(const Request &request, const Variant &wanted, const Tiles &tuned) {
  ForkGuard guard;
  std::unique_ptr<MLIRContext> context = makeContext();
  Scheduled scheduled = buildTuned(*context, request.bundle, wanted, tuned);
  Variant variant = std::move(scheduled.variant);
  lower(*scheduled.kernels, request);
  variant.ptx = Backend(*scheduled.kernels, scheduled.ptxTarget).ptx();
  return variant;
}

/// Variants share nothing, so each has a thread and a context of its own.
std::vector<Variant> generateCode(const Request &request, ArrayRef<Tiles> tuned) {
  auto generate = [&](size_t index) {
    Variant variant = request.bundle.variants[index];
    buildUnlessRefused(variant, [&] { variant = generatePtx(request, variant, tuned[index]); });
    if (!variant.kernels.empty())
      variant.cubin = assemble(variant);
    return variant;
  };
  std::vector<std::future<Variant>> pending;
  pending.reserve(tuned.size());
  for (size_t index = 0; index < tuned.size(); ++index)
    pending.push_back(std::async(generate, index));
  std::vector<Variant> variants(pending.size());
  llvm::transform(pending, variants.begin(), [](auto &future) { return future.get(); });
  dropRefused(variants);
  return variants;
}

} // namespace

OwningOpRef<ModuleOp> parseForReference(MLIRContext &context, const Bundle &bundle,
                                        bool differentiates) {
  OwningOpRef<ModuleOp> program = parse(context, bundle);
  findOp<attn::ProblemOp>(*program).setBackward(differentiates);
  runPasses(*program, [&](OpPassManager &passes) {
    passes.addPass(createFindFaults());
    passes.addPass(createDropChecks());
    if (differentiates)
      passes.addPass(createDifferentiate());
  });
  return program;
}

Scheduled buildKernels(MLIRContext &context, const Bundle &bundle, const Variant &wanted) {
  OwningOpRef<ModuleOp> program = parse(context, bundle);
  // Quantised copies have neither an order of tokens nor lists for each query, and both gain far
  // more than 8 bits do.
  if (wanted.order.exists() ||
      (bundle.problem.listBlockQ == 1 && bundle.problem.qDtype != ATTNC_E4M3)) {
    auto problem = findOp<attn::ProblemOp>(*program);
    problem.setInt8(false);
    problem.setFp8(false);
  }
  if (wanted.direction >= Direction::Statistics)
    narrowTo(wanted.direction, *program);
  runPasses(*program, addSimplificationPasses);
  SmallVector<FaultSite> sites;
  if (wanted.checksIndices())
    sites = findFaults(*program);
  ProgramTerms terms = termsOf({*program, Target(wanted.arch)}, sites);
  bool takesSideRoutes = wanted.attends() && !wanted.order.exists() && !wanted.tinyLen;
  OwningOpRef<ModuleOp> boolean = takesSideRoutes ? withBooleanMask(*program) : nullptr;
  OwningOpRef<ModuleOp> audit = wanted.order.exists()
                                    ? expandInOrder(*program, !sites.empty(), wanted.order)
                                    : expand(*program, !sites.empty());
  Scheduled scheduled = schedule(*program, audit.get(), wanted);
  scheduled.variant.program = std::move(terms);
  if (boolean) {
    runPasses(*boolean, addExpansionPasses);
    addBooleanRoute(scheduled, *program, *boolean);
  } else if (takesSideRoutes) {
    addTallRoute(scheduled, *program, wanted.tiles);
  }
  if (wanted.order.exists()) {
    if (!suitsBricks(scheduled.variant.tiles))
      fail(ATTNC_UNSUPPORTED, "the tiles of an order of tokens must divide its bricks");
    prefixNames(scheduled, "ordered_");
  }
  if (wanted.tinyLen)
    prefixNames(scheduled, "tiny_");
  if (wanted.direction >= Direction::Statistics)
    prefixNames(scheduled, wanted.direction == Direction::Tangents ? "tangents_" : "statistics_");
  runPasses(*scheduled.kernels, [](OpPassManager &passes) {
    passes.addPass(createCSEPass());
    passes.addPass(createCountWaits());
  });
  return scheduled;
}

Compiled compile(std::string_view source, const attnc_compile_options &options) {
  require(options.emit >= ATTNC_EMIT_BUNDLE && options.emit <= ATTNC_EMIT_PTX, "emit is ",
          options.emit, ", which is no attnc_emit");
  std::optional<ForkGuard> guard(std::in_place);
  std::unique_ptr<MLIRContext> context = makeContext();
  Request request = readRequest(*context, source, options);
  Compiled result{request.bundle};
  Bundle &bundle = result.bundle;
  std::vector<Tiles> tuned = tunedTiles(bundle, options);

  if (options.emit == ATTNC_EMIT_BUNDLE) {
    guard.reset(); // each variant's thread has its own
    std::optional<CacheEntry> entry;
    if (options.use_cache)
      if (std::optional<Bundle> found = entry.emplace(cacheKeyOf(request, tuned)).find())
        return {*found, found->serialize(), true};
    guard.emplace();
    addOrderedVariants(*context, request.bundle, tuned);
    guard.reset();
    addTinyVariants(request, tuned);
    bundle.variants = generateCode(request, tuned);
    result.output = bundle.serialize();
    if (entry)
      entry->store(result.output);
    return result;
  }

  // Text shows all kernels as one module.
  OwningOpRef<ModuleOp> shown = ModuleOp::create(UnknownLoc::get(context.get()));
  SmallVector<PtxTarget> targets;
  addOrderedVariants(*context, request.bundle, tuned);
  addTinyVariants(request, tuned);
  bundle.variants = request.bundle.variants;
  for (auto [variant, tiles] : llvm::zip(bundle.variants, tuned)) {
    buildUnlessRefused(variant, [&] {
      Scheduled scheduled = buildTuned(*context, bundle, variant, tiles);
      variant = std::move(scheduled.variant);
      targets.push_back(scheduled.ptxTarget);
      shown->getBody()->getOperations().splice(shown->end(),
                                               scheduled.kernels->getBody()->getOperations());
    });
  }
  dropRefused(bundle.variants);
  if (options.emit == ATTNC_EMIT_SIMULATOR_BUNDLE) {
    result.output = bundle.serialize();
  } else if (options.emit == ATTNC_EMIT_ATTN || options.emit == ATTNC_EMIT_TILE) {
    result.output = textOf(options.emit == ATTNC_EMIT_ATTN ? *parse(*context, bundle) : *shown);
  } else {
    PtxTarget target = std::ranges::max(targets, {}, &PtxTarget::arch);
    target.admit(*shown);
    lower(*shown, request);
    Backend backend(*shown, target);
    result.output = options.emit == ATTNC_EMIT_LLVM ? backend.llvmText() : backend.ptx();
  }
  return result;
}

} // namespace attnc
