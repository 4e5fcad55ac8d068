#include "lowering/Compile.h"

#include "dialect/parser/Program.h"
#include "lowering/KernelCache.h"
#include "lowering/Tuning.h"
#include "lowering/passes/Passes.h"
#include "lowering/ptx/Backend.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"
#include "runtime/Dtype.h"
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

int32_t dtypeOf(Type type) {
  if (type.isInteger())
    return type.isInteger(1) ? ATTNC_BOOL : type.isInteger(32) ? ATTNC_I32 : ATTNC_I64;
  return type.isBF16() ? ATTNC_BF16 : type.isF16() ? ATTNC_F16 : ATTNC_F32;
}

std::vector<Parameter> parametersOf(ModuleOp module) {
  DenseSet<Attribute> readByMask;
  if (auto mask = findOp<attn::MaskOp>(module))
    for (Operation &op : mask.getOps())
      op.getAttrDictionary().walk(
          [&](FlatSymbolRefAttr name) { readByMask.insert(name.getAttr()); });

  std::vector<Parameter> parameters;
  for (Operation &op : module.getOps()) {
    if (!isa<attn::ScalarOp, attn::TensorOp>(op))
      continue;
    StringAttr name = SymbolTable::getSymbolName(&op);
    Parameter &parameter = parameters.emplace_back(name.str());
    parameter.inMask = readByMask.contains(name);
    if (auto scalar = dyn_cast<attn::ScalarOp>(op)) {
      parameter.dtype = dtypeOf(scalar.getType());
      parameter.hasDefault = scalar.getFallback().has_value();
      parameter.fallback = scalar.getFallback().value_or(APFloat(0.0)).convertToDouble();
      continue;
    }
    auto tensor = cast<attn::TensorOp>(op);
    parameter.dtype = dtypeOf(tensor.getType());
    for (Attribute size : tensor.getSizes())
      parameter.sizes.push_back(isa<StringAttr>(size)
                                    ? Parameter::Size{cast<StringAttr>(size).str()}
                                    : Parameter::Size{"", cast<IntegerAttr>(size).getInt()});
  }
  return parameters;
}

Problem problemOf(const attnc_compile_options &options) {
  Problem problem{options.dtype ? options.dtype : ATTNC_BF16,
                  options.head_dim,
                  options.v_head_dim ? options.v_head_dim : options.head_dim,
                  options.packed != 0,
                  options.list_block_q,
                  options.list_block_kv,
                  options.dropout != 0,
                  options.backward != 0 || options.learned_count > 0,
                  options.deterministic != 0,
                  options.paged != 0,
                  options.decode != 0};
  if (problem.paged && problem.backward)
    fail(ATTNC_UNSUPPORTED, "a paged cache has no gradients; --paged excludes --backward");
  if (problem.dtype < ATTNC_BF16 || problem.dtype > ATTNC_F32)
    fail(ATTNC_UNSUPPORTED, "attnc computes in bf16, fp16 and fp32, not in ",
         dtypeName(problem.dtype));
  require(problem.headDim >= 1 && problem.headDim <= 576, "head size ", problem.headDim,
          " is outside the limit of 1 to 512 (576 for queries and keys)");
  require(problem.vHeadDim >= 1 && problem.vHeadDim <= 512, "the values' head size ",
          problem.vHeadDim, " is outside the limit of 1 to 512");
  require((problem.listBlockQ == 0 && problem.listBlockKv == 0) ||
              (problem.listBlockQ > 0 && problem.listBlockKv > 0),
          "block lists need a positive block size for both queries and keys");
  return problem;
}

void markLearned(std::vector<Parameter> &parameters, const attnc_compile_options &options) {
  require(options.learned || options.learned_count == 0, "learned is NULL");
  for (const char *name : ArrayRef(options.learned, options.learned_count)) {
    auto found =
        std::ranges::find(parameters, &given(name, "a learned parameter's name"), &Parameter::name);
    if (found == parameters.end())
      fail(ATTNC_INVALID_ARGUMENT, noSuchParameter(parameters, name));
    require(found->dtype <= ATTNC_F32, "'", name, "' is ", dtypeName(found->dtype),
            ", and only floats have gradients");
    found->learned = true;
  }
}

/// With the tiles that the options ask for.
std::vector<Variant> wantedVariants(const Problem &problem, const attnc_compile_options &options) {
  require(options.more_archs || options.more_arch_count == 0, "more_archs is NULL");
  SetVector<int32_t> archs;
  archs.insert(options.arch ? options.arch : 90);
  archs.insert_range(ArrayRef(options.more_archs, options.more_arch_count));
  require(archs.size() == 1 || options.emit <= ATTNC_EMIT_SIMULATOR_BUNDLE,
          "text shows one architecture at a time");
  std::vector<Variant> variants;
  for (int32_t arch : archs) {
    variants.push_back({arch,
                        Direction::Forward,
                        {options.block_m, options.block_n, options.stages, options.warps}});
    if (problem.backward)
      variants.push_back(
          {arch,
           Direction::Backward,
           {options.bwd_block_m, options.bwd_block_n, options.bwd_stages, options.bwd_warps}});
    if (problem.decode)
      variants.push_back({arch, Direction::Merge});
  }
  return variants;
}

/// The tiles that tuning stored for each variant, or zeros.
std::vector<Tiles> tunedTiles(const Bundle &bundle, const attnc_compile_options &options) {
  std::vector<Tiles> all(bundle.variants.size());
  for (auto [tiles, wanted] : llvm::zip(all, bundle.variants))
    if (!options.ignore_tuning && wanted.tiles == Tiles() && wanted.direction != Direction::Merge)
      tiles = recallTiles(bundle, wanted).value_or(Tiles());
  return all;
}

/// A bundle without code states all that decides the code, but for tuning.
std::string requestFor(const Bundle &wanted, ArrayRef<Tiles> tuned) {
  std::string request = wanted.serialize();
  for (auto [blockM, blockN, stages, warps] : tuned)
    request += concat(" ", blockM, " ", blockN, " ", stages, " ", warps);
  return request;
}

Scheduled buildTuned(MLIRContext &context, const Bundle &bundle, const Variant &wanted,
                     const Tiles &tuned) {
  if (tuned == Tiles())
    return buildKernels(context, bundle, wanted, false);
  try {
    return buildKernels(context, bundle, {wanted.arch, wanted.direction, tuned}, false);
  } catch (const Error &error) {
    // Another release may have stored tiles that this one refuses.
    if (error.status != ATTNC_UNSUPPORTED)
      throw;
    return buildKernels(context, bundle, wanted, false);
  }
}

/// Variants share nothing, so each has a thread and a context of its own.
std::vector<Variant> generateCode(const Bundle &wanted, ArrayRef<Tiles> tuned) {
  auto generate = [&](size_t index) {
    std::unique_ptr<MLIRContext> context = makeContext();
    Scheduled scheduled = buildTuned(*context, wanted, wanted.variants[index], tuned[index]);
    Variant variant = std::move(scheduled.variant);
    runPasses(*scheduled.kernels, addLoweringPasses);
    variant.ptx = Backend(*scheduled.kernels, variant.isPortable).ptx();
    variant.cubin = assemble(variant.ptx, variant.arch, variant.isPortable);
    return variant;
  };
  std::vector<std::future<Variant>> pending;
  pending.reserve(tuned.size());
  for (size_t index = 0; index < tuned.size(); ++index)
    pending.push_back(std::async(generate, index));
  std::vector<Variant> variants(pending.size());
  llvm::transform(pending, variants.begin(), [](auto &future) { return future.get(); });
  return variants;
}

} // namespace

OwningOpRef<ModuleOp> parse(MLIRContext &context, const Bundle &bundle) {
  OwningOpRef<ModuleOp> module;
  try {
    module = parseProgram(context, bundle.source, bundle.fileName);
  } catch (const ProgramError &error) {
    fail(ATTNC_INVALID_PROGRAM, error.what());
  }
  const Problem &problem = bundle.problem;
  auto b = ImplicitLocOpBuilder::atBlockBegin(module->getLoc(), module->getBody());
  attn::ProblemOp::create(
      b,
      problem.dtype == ATTNC_BF16  ? Type(b.getBF16Type())
      : problem.dtype == ATTNC_F16 ? Type(b.getF16Type())
                                   : b.getF32Type(),
      problem.headDim, problem.vHeadDim, problem.packed,
      problem.listBlockQ ? b.getDenseI64ArrayAttr({problem.listBlockQ, problem.listBlockKv})
                         : nullptr,
      problem.dropout, problem.backward, problem.deterministic, problem.paged, problem.decode);
  for (const Parameter &parameter : bundle.parameters)
    if (Operation *declaration = module->lookupSymbol(parameter.name);
        declaration && parameter.learned)
      declaration->setAttr("learned", b.getUnitAttr());
  return module;
}

void differentiate(ModuleOp program) {
  runPasses(program, [](OpPassManager &passes) { passes.addPass(createDifferentiate()); });
}

Scheduled buildKernels(MLIRContext &context, const Bundle &bundle, const Variant &wanted,
                       bool audits) {
  OwningOpRef<ModuleOp> program = parse(context, bundle), audit;
  if (audits && wanted.direction == Direction::Forward) {
    audit = program->clone();
    runPasses(*audit, addAuditPasses);
  }
  runPasses(*program, addPreparationPasses);
  Scheduled scheduled = schedule(*program, audit.get(), wanted);
  runPasses(*scheduled.kernels, [](OpPassManager &passes) { passes.addPass(createCSEPass()); });
  return scheduled;
}

Compiled compile(std::string_view source, const attnc_compile_options &options) {
  require(options.emit >= ATTNC_EMIT_BUNDLE && options.emit <= ATTNC_EMIT_PTX, "emit is ",
          options.emit, ", which is no attnc_emit");
  Compiled result;
  Bundle &bundle = result.bundle;
  bundle.source = source;
  bundle.fileName = options.file_name ? options.file_name : "<source>";
  bundle.problem = problemOf(options);

  std::unique_ptr<MLIRContext> context = makeContext();
  bundle.parameters = parametersOf(*parse(*context, bundle));
  markLearned(bundle.parameters, options);
  bundle.variants = wantedVariants(bundle.problem, options);
  std::vector<Tiles> tuned = tunedTiles(bundle, options);

  if (options.emit == ATTNC_EMIT_BUNDLE) {
    std::optional<CacheEntry> entry;
    if (options.use_cache)
      if (std::optional<Bundle> found = entry.emplace(requestFor(bundle, tuned)).find())
        return {*found, found->serialize(), true};
    bundle.variants = generateCode(bundle, tuned);
    result.output = bundle.serialize();
    if (entry)
      entry->store(result.output);
    return result;
  }

  // Text shows all kernels as one module.
  OwningOpRef<ModuleOp> shown = ModuleOp::create(UnknownLoc::get(context.get()));
  for (auto [variant, tiles] : llvm::zip(bundle.variants, tuned)) {
    Scheduled scheduled = buildTuned(*context, bundle, variant, tiles);
    variant = std::move(scheduled.variant);
    shown->getBody()->getOperations().splice(shown->end(),
                                             scheduled.kernels->getBody()->getOperations());
  }
  if (options.emit == ATTNC_EMIT_SIMULATOR_BUNDLE) {
    result.output = bundle.serialize();
  } else if (options.emit == ATTNC_EMIT_ATTN || options.emit == ATTNC_EMIT_TILE) {
    result.output = textOf(options.emit == ATTNC_EMIT_ATTN ? *parse(*context, bundle) : *shown);
  } else {
    runPasses(*shown, addLoweringPasses);
    Backend backend(*shown, llvm::all_of(bundle.variants, [](const Variant &variant) {
      return variant.isPortable;
    }));
    result.output = options.emit == ATTNC_EMIT_LLVM ? backend.llvmText() : backend.ptx();
  }
  return result;
}

} // namespace attnc
