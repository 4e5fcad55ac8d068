#include "lowering/Request.h"

#include "dialect/parser/Program.h"
#include "lowering/passes/Passes.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"

namespace attnc {
namespace {

int32_t dtypeOf(Type type) {
  if (type.isInteger())
    return type.isInteger(1) ? ATTNC_BOOL : type.isInteger(32) ? ATTNC_I32 : ATTNC_I64;
  if (type.isF64())
    return ATTNC_F64;
  return type.isBF16() ? ATTNC_BF16 : type.isF16() ? ATTNC_F16 : ATTNC_F32;
}

std::vector<Parameter> parametersOf(ModuleOp module) {
  DenseSet<Attribute> readByMask;
  if (auto mask = findOp<attn::MaskOp>(module))
    mask.walk([&](Operation *op) {
      op->getAttrDictionary().walk(
          [&](FlatSymbolRefAttr name) { readByMask.insert(name.getAttr()); });
    });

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

void addEightBits(Problem &problem, const attnc_compile_options &options) {
  problem.quantize = options.quantize;
  problem.qDtype = options.q_dtype ? options.q_dtype : problem.dtype;
  problem.kvDtype = options.kv_dtype ? options.kv_dtype : problem.dtype;
  require(problem.quantize >= ATTNC_QUANTIZE_NONE && problem.quantize <= ATTNC_QUANTIZE_FP8,
          "quantize is ", problem.quantize, ", which is no attnc_quantize");
  for (int32_t dtype : {problem.qDtype, problem.kvDtype})
    require(dtype == problem.dtype || dtype == ATTNC_E4M3, "q, k and v must be in ",
            dtypeName(problem.dtype), " or e4m3, not ", dtypeName(dtype));
  if (!problem.quantize && problem.qDtype != ATTNC_E4M3 && problem.kvDtype != ATTNC_E4M3)
    return;
  if (problem.backward)
    fail(ATTNC_UNSUPPORTED, "8-bit attention is forward only, and has no gradients");
  if (problem.dtype == ATTNC_F32)
    fail(ATTNC_UNSUPPORTED, "8-bit attention goes with bf16 or fp16, not with fp32");
  if (problem.quantize && (problem.paged || problem.decode))
    fail(ATTNC_UNSUPPORTED,
         "--quantize rewrites all keys at each call, so it excludes --paged and "
         "--decode\nnote: --kv-dtype e4m3 reads a cache that is in 8 bits already");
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
  addEightBits(problem, options);
  return problem;
}

void markLearned(std::vector<Parameter> &parameters, const attnc_compile_options &options) {
  require(options.learned || options.learned_count == 0, "learned is NULL");
  for (const char *name : ArrayRef(options.learned, options.learned_count)) {
    auto found =
        std::ranges::find(parameters, &given(name, "a learned parameter's name"), &Parameter::name);
    if (found == parameters.end())
      fail(ATTNC_INVALID_ARGUMENT, noSuchParameter(parameters, name));
    require(found->dtype <= ATTNC_F32 || found->dtype == ATTNC_F64, "'", name, "' is ",
            dtypeName(found->dtype), ", and only floats have gradients");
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
      problem.dropout, problem.backward, problem.deterministic, problem.paged, problem.decode,
      problem.quantize != ATTNC_QUANTIZE_NONE, problem.quantize == ATTNC_QUANTIZE_FP8,
      problem.qDtype == ATTNC_E4M3, problem.kvDtype == ATTNC_E4M3);
  for (const Parameter &parameter : bundle.parameters)
    if (Operation *declaration = module->lookupSymbol(parameter.name);
        declaration && parameter.learned)
      declaration->setAttr("learned", b.getUnitAttr());
  return module;
}

Bundle readRequest(MLIRContext &context, std::string_view source,
                   const attnc_compile_options &options) {
  Bundle bundle;
  bundle.source = source;
  bundle.fileName = options.file_name ? options.file_name : "<source>";
  bundle.problem = problemOf(options);
  bundle.parameters = parametersOf(*parse(context, bundle));
  try {
    lintProgram(bundle.source, bundle.fileName);
  } catch (const ProgramError &error) {
    fail(ATTNC_INVALID_PROGRAM, error.what());
  }
  markLearned(bundle.parameters, options);
  bundle.variants = wantedVariants(bundle.problem, options);
  return bundle;
}

} // namespace attnc
