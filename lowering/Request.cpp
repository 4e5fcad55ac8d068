#include "lowering/Request.h"

#include "dialect/parser/Program.h"
#include "lowering/passes/Passes.h"
#include "options/Choice.h"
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

Problem problemOf(const attnc_compile_options &options) {
  return {.dtype = options.dtype,
          .headDim = options.head_dim,
          .vHeadDim = options.v_head_dim,
          .packed = options.packed != 0,
          .listBlockQ = options.list_block_q,
          .listBlockKv = options.list_block_kv,
          .dropout = options.dropout != 0,
          .backward = options.backward != 0,
          .deterministic = options.deterministic != 0,
          .paged = options.paged != 0,
          .decode = options.decode != 0,
          .quantize = options.quantize,
          .qDtype = options.q_dtype,
          .kvDtype = options.kv_dtype,
          .tokenScales = options.token_scales != 0,
          .writer = options.writer != 0,
          .scaledRows = options.scaled_rows != 0,
          .maxScores = options.max_scores != 0,
          .statistics = options.statistics != 0,
          .tangents = options.tangents != 0};
}

void readWeighing(attn::Weighing weighing, Problem &problem) {
  problem.unnormalized = weighing == attn::Weighing::Unnormalized;
  if (problem.quantize && weighing != attn::Weighing::Softmax)
    fail(ATTNC_UNSUPPORTED, "quantize is for the plain softmax, without 'weight' or 'gate'");
  if (problem.maxScores && problem.unnormalized)
    fail(ATTNC_UNSUPPORTED, "weights that are not normalised have no logits, and so no max_scores");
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
  archs.insert(options.arch);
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
    if (problem.statistics)
      variants.push_back({arch, Direction::Statistics});
    if (problem.tangents)
      variants.push_back({arch, Direction::Tangents});
    if (problem.decode && !problem.unnormalized)
      variants.push_back({arch, Direction::Merge});
    if (problem.writer)
      variants.push_back({arch, Direction::Write});
  }
  return variants;
}

} // namespace

OwningOpRef<ModuleOp> parse(MLIRContext &context, const Bundle &bundle) {
  OwningOpRef<ModuleOp> module;
  try {
    module = parseProgram(context, bundle.source, bundle.fileName, bundle.version > 1);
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
      problem.qDtype == ATTNC_E4M3, problem.kvDtype == ATTNC_E4M3, problem.kvDtype == ATTNC_E5M2,
      problem.tokenScales, problem.scaledRows, problem.maxScores);
  for (const Parameter &parameter : bundle.parameters)
    if (Operation *declaration = module->lookupSymbol(parameter.name);
        declaration && parameter.learned)
      declaration->setAttr("learned", b.getUnitAttr());
  return module;
}

Request readRequest(MLIRContext &context, std::string_view source,
                    const attnc_compile_options &given) {
  attnc_compile_options options = completed(given);
  Bundle bundle;
  bundle.source = source;
  bundle.fileName = options.file_name ? options.file_name : "<source>";
  bundle.problem = problemOf(options);
  OwningOpRef<ModuleOp> program = parse(context, bundle);
  bundle.parameters = parametersOf(*program);
  if (auto score = findOp<attn::ScoreOp>(*program))
    readWeighing(score.getWeighing(), bundle.problem);
  try {
    lintProgram(bundle.source, bundle.fileName);
  } catch (const ProgramError &error) {
    fail(ATTNC_INVALID_PROGRAM, error.what());
  }
  markLearned(bundle.parameters, options);
  bundle.variants = wantedVariants(bundle.problem, options);
  std::string key = kernelKey(options) + bundle.serialize();
  return {std::move(bundle), std::move(key), options.line_info != 0, options.tiny_len};
}

} // namespace attnc
