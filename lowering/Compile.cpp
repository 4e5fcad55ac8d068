#include "lowering/Compile.h"

#include "dialect/parser/Program.h"
#include "lowering/passes/Passes.h"
#include "lowering/ptx/Backend.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"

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
                  options.list_block_kv};
  if (problem.dtype != ATTNC_BF16 && problem.dtype != ATTNC_F16)
    fail(ATTNC_UNSUPPORTED, "this release computes in bf16 and fp16, not in ",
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
  attn::ProblemOp::create(b, problem.dtype == ATTNC_BF16 ? Type(b.getBF16Type()) : b.getF16Type(),
                          problem.headDim, problem.vHeadDim, problem.packed,
                          problem.listBlockQ
                              ? b.getDenseI64ArrayAttr({problem.listBlockQ, problem.listBlockKv})
                              : nullptr);
  return module;
}

Scheduled buildKernels(MLIRContext &context, const Bundle &bundle, int32_t arch,
                       const Tiles &wanted, bool audits) {
  OwningOpRef<ModuleOp> program = parse(context, bundle), audit;
  if (audits) {
    audit = program->clone();
    runPasses(*audit, addAuditPasses);
  }
  runPasses(*program, addPreparationPasses);
  Scheduled scheduled = schedule(*program, audit.get(), arch, wanted);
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
  OwningOpRef<ModuleOp> parsed = parse(*context, bundle);
  bundle.parameters = parametersOf(*parsed);
  Scheduled scheduled =
      buildKernels(*context, bundle, options.arch ? options.arch : 90,
                   {options.block_m, options.block_n, options.stages, options.warps}, false);
  Variant &variant = bundle.variants.emplace_back(std::move(scheduled.variant));

  if (options.emit == ATTNC_EMIT_ATTN || options.emit == ATTNC_EMIT_TILE) {
    result.output = textOf(options.emit == ATTNC_EMIT_ATTN ? *parsed : *scheduled.kernels);
    return result;
  }
  if (options.emit != ATTNC_EMIT_SIMULATOR_BUNDLE) {
    runPasses(*scheduled.kernels, addLoweringPasses);
    Backend backend(*scheduled.kernels, variant.arch);
    if (options.emit != ATTNC_EMIT_BUNDLE) {
      result.output = options.emit == ATTNC_EMIT_LLVM ? backend.llvmText() : backend.ptx();
      return result;
    }
    variant.ptx = backend.ptx();
    variant.cubin = assemble(variant.ptx, variant.arch);
  }
  result.output = bundle.serialize();
  return result;
}

} // namespace attnc
