// The top level of a file: its parameters, and its hooks.
#include "dialect/parser/Program.h"

#include "dialect/parser/Emitter.h"
#include "dialect/parser/Floats.h"
#include "dialect/parser/Grid.h"
#include "dialect/parser/Hooks.h"
#include "dialect/parser/Operators.h"
#include "llvm/ADT/StringSwitch.h"

#include <set>

namespace attnc {
namespace {

using namespace syntax;

class ProgramBuilder {
public:
  ProgramBuilder(ModuleOp module, const Suite &file, StringAttr fileName)
      : module(module), file(file), fileName(fileName),
        top(ImplicitLocOpBuilder::atBlockEnd(module.getLoc(), module.getBody())) {}

  void build(bool hasWeightHooks) {
    // The first run of the top level declares the parameters and finds the functions.
    auto scratch = attn::SinkOp::create(top);
    Scope globals;
    {
      int64_t scratchOps = 0;
      Emitter emitter(fileName, &scratch.getCode().emplaceBlock(), scratchOps);
      runTopLevel(emitter);
      globals = emitter.globals;
    }
    declareGrid(module, file, globals);
    if (const Statement *mask = hookNamed(globals, "mask", "(b, h, q, kv)", {4}))
      addMask(*mask);
    auto ofPairs = [&](std::string_view name) {
      bool isHook = name == "score" || (hasWeightHooks && standsAlone(file, name));
      return isHook ? hookNamed(globals, name, "(s, b, h, q, kv)", {5}) : nullptr;
    };
    const Statement *score = ofPairs("score"), *weight = ofPairs("weight"), *gate = ofPairs("gate");
    if (score && weight)
      throw SourceError(weight->token.at,
                        "'weight' takes the place of 'score' and its softmax; keep one of them, "
                        "and give a helper another name");
    attn::Weighing weighing = !weight ? (gate ? attn::Weighing::Gated : attn::Weighing::Softmax)
                              : normalizes(globals, *weight) ? attn::Weighing::Normalized
                                                             : attn::Weighing::Unnormalized;
    if (score || weight || gate)
      addScore(weighing, weight ? weight : score, gate);
    if (const Statement *sink = hookNamed(globals, "sink", "(b, h) or (b, h, q)", {2, 3})) {
      if (weighing == attn::Weighing::Unnormalized)
        throw SourceError(sink->token.at, "a sink adds to a row's sum, by which these weights are "
                                          "not divided; write 'normalize = True', or delete it");
      addFunction<attn::SinkOp>(*sink, sink->expressions.size(), [&](auto call, ArrayRef<Object>) {
        return Exprs{call(*sink, "sink").f32()};
      });
    }
    scratch.erase();
  }

private:
  ModuleOp module;
  const Suite &file;
  StringAttr fileName;
  ImplicitLocOpBuilder top;
  std::map<const Statement *, Operation *> declarations;
  int64_t opCount = 0;

  /// Functions are isolated, so each gets its own copy of the file's constants.
  void runTopLevel(Emitter &emitter) {
    std::set<std::string_view> parameters;
    for (const Statement &statement : file) {
      if (statement.kind == Statement::Declare) {
        bind(emitter, statement, parameters);
        continue;
      }
      auto refuseParameter = [&](const Token &name) {
        if (parameters.contains(name.text))
          throw SourceError(name.at, quoted(name.text) + " is a parameter and cannot be redefined");
      };
      std::function<void(const Expression &)> checkTarget = [&](const Expression &target) {
        refuseParameter(target.token);
        llvm::for_each(target.operands, checkTarget);
      };
      if (statement.kind == Statement::Define)
        refuseParameter(statement.token);
      else if (statement.kind <= Statement::Update)
        llvm::for_each(ArrayRef(statement.expressions).drop_back(), checkTarget);
      emitter.execute(statement);
    }
  }

  void bind(Emitter &emitter, const Statement &statement, std::set<std::string_view> &parameters) {
    const Token &name = statement.expressions[0].token;
    if (emitter.globals.contains(name.text))
      throw SourceError(name.at, quoted(name.text) + " is already defined");
    const Expression &type = statement.expressions[1];
    Operation *&declaration = declarations[&statement];
    if (!declaration) {
      top.setLoc(FileLineColLoc::get(fileName, name.at.line, name.at.column));
      declaration = type.kind == Expression::Subscript ? declareTensor(emitter, statement)
                                                       : declareScalar(emitter, statement);
    }
    parameters.insert(name.text);

    ImplicitLocOpBuilder &b = emitter.b;
    if (auto scalar = dyn_cast<attn::ScalarOp>(declaration)) {
      Expr value(b, attn::ReadOp::create(b, scalar.getType(), scalar.getSymName(), nullptr));
      emitter.globals[name.text] = value.type().isInteger(32) ? value.i64() : value;
      return;
    }
    auto tensor = cast<attn::TensorOp>(declaration);
    emitter.globals[name.text] = Tensor{tensor};
    for (auto [dimension, size] : llvm::enumerate(sizesOf(type))) {
      if (!size.isName() || builtinNamed(size.token.text) || tensor.getConstantSize(dimension))
        continue;
      if (parameters.insert(size.token.text).second)
        emitter.globals[size.token.text] =
            Expr(b, attn::SizeOp::create(b, tensor.getSymName(), dimension));
    }
  }

  static ArrayRef<Expression> sizesOf(const Expression &type) {
    const Expression &sizes = type.operands[1];
    return sizes.kind == Expression::Tuple ? ArrayRef(sizes.operands) : ArrayRef(sizes);
  }

  Type typeNamed(const Expression &name) {
    return llvm::StringSwitch<Type>(name.isName() ? name.token.text : "")
        .Case("bool", top.getI1Type())
        .Case("i32", top.getI32Type())
        .Case("i64", top.getI64Type())
        .Case("f16", top.getF16Type())
        .Case("bf16", top.getBF16Type())
        .Case("f32", top.getF32Type())
        .Case("f64", top.getF64Type())
        .Default({});
  }

  template <typename Op>
  void checkCount(const Token &name, size_t limit, const std::string &what) {
    if (static_cast<size_t>(llvm::range_size(module.getOps<Op>())) == limit)
      throw SourceError(name.at,
                        "the program exceeds the limit of " + std::to_string(limit) + what);
  }

  Operation *declareScalar(Emitter &emitter, const Statement &statement) {
    const Token &name = statement.expressions[0].token;
    checkCount<attn::ScalarOp>(name, kMaxScalars, " scalars");
    Type type = typeNamed(statement.expressions[1]);
    if (!type || !(type.isInteger(1) || type.isInteger(32) || type.isF32() || type.isF64()))
      throw SourceError(statement.expressions[1].token.at,
                        "a scalar's type is i32, f32, f64 or bool; a constant has no annotation");
    FloatAttr fallback;
    if (statement.expressions.size() == 3) {
      Position at = statement.expressions[2].token.at;
      Expr value = emitter.number(statement.expressions[2]);
      std::optional<int64_t> integer = value.asConstantInt();
      std::optional<double> real = widened(value).asConstantFloat();
      if (!real)
        throw SourceError(at, "a default must be a constant");
      if (type.isInteger(32) && (!integer || !llvm::isInt<32>(*integer)))
        throw SourceError(at, "the default of an i32 must be an integer that fits 32 bits");
      if (type.isInteger(1) && (!integer || !llvm::isUInt<1>(*integer)))
        throw SourceError(at, "the default of a bool must be True or False");
      fallback = top.getF64FloatAttr(
          type.isF32() ? narrowed(value, top.getF32Type()).asConstantFloat().value_or(0) : *real);
    }
    return attn::ScalarOp::create(top, StringRef(name.text), type, fallback);
  }

  Operation *declareTensor(Emitter &emitter, const Statement &statement) {
    const Token &name = statement.expressions[0].token;
    const Expression &type = statement.expressions[1];
    checkCount<attn::TensorOp>(name, kMaxTensors, " captured tensors");
    Type element = typeNamed(type.operands[0]);
    if (!element)
      throw SourceError(type.token.at, "a tensor holds bool, i32, i64, f16, bf16, f32 or f64");
    if (statement.expressions.size() == 3)
      throw SourceError(statement.expressions[2].token.at, "a tensor cannot have a default");
    if (type.operands.size() != 2 || sizesOf(type).empty() || sizesOf(type).size() > 4)
      throw SourceError(type.token.at, "a tensor has 1 to 4 sizes, as in f32[heads, 257]");
    SmallVector<Attribute> sizes;
    for (const Expression &size : sizesOf(type)) {
      if (size.isName() && size.token.text == name.text)
        throw SourceError(size.token.at, quoted(name.text) + " is already defined");
      sizes.push_back(sizeAttribute(emitter, size));
    }
    return attn::TensorOp::create(top, StringRef(name.text), element, top.getArrayAttr(sizes));
  }

  Attribute sizeAttribute(Emitter &emitter, const Expression &size) {
    std::string_view text = size.token.text;
    if (size.isName() && !emitter.globals.contains(text) && text != "q_start" && text != "kv_start")
      return top.getStringAttr(text);
    Expr value = emitter.number(size);
    if (auto earlier = Value(value).getDefiningOp<attn::SizeOp>())
      return module.lookupSymbol<attn::TensorOp>(earlier.getTensor())
          .getSizes()[earlier.getDimension()];
    std::optional<int64_t> constant = value.asConstantInt();
    if (!constant || *constant < 0)
      throw SourceError(size.token.at, "a size is a constant integer that is not negative, one of "
                                       "batch, heads, kv_heads, q_len and kv_len, or a new name");
    return top.getI64IntegerAttr(*constant);
  }

  /// Null if the name is no function's.
  static const Statement *hookNamed(const Scope &globals, std::string_view name,
                                    const char *signature, ArrayRef<size_t> arities) {
    auto found = globals.find(name);
    if (found == globals.end() || !found->second.as<Helper>())
      return nullptr;
    const Statement *definition = found->second.as<Helper>()->definition;
    if (!llvm::is_contained(arities, definition->expressions.size()))
      throw SourceError(definition->token.at, quoted(name) + " must take " + signature);
    return definition;
  }

  static bool normalizes(const Scope &globals, const Statement &weight) {
    auto found = globals.find("normalize");
    if (found == globals.end() || found->second.as<Helper>())
      return false;
    const auto *value = found->second.as<Expr>();
    std::optional<int64_t> constant =
        value && value->type().isInteger(1) ? value->asConstantInt() : std::nullopt;
    if (!constant)
      throw SourceError(weight.token.at,
                        "beside 'weight', 'normalize' must be the constant True or False");
    return *constant != 0;
  }

  void addMask(const Statement &mask) {
    addFunction<attn::MaskOp>(mask, 4, [&](auto call, ArrayRef<Object>) {
      Expr result = call(mask, "mask");
      if (result.isFloat())
        throw SourceError(mask.token.at,
                          "'mask' must return a bool, not a float; a bias belongs in 'score'");
      return Exprs{truthOf(result)};
    });
  }

  /// `first` is the score or the weight. Either it or the gate may be null.
  void addScore(attn::Weighing weighing, const Statement *first, const Statement *gate) {
    using enum attn::Weighing;
    auto results = [&](auto call, ArrayRef<Object> arguments) -> Exprs {
      Expr value = first ? call(*first, weighing <= Gated ? "score" : "weight").f32()
                         : *arguments.front().as<Expr>();
      if (weighing == Softmax)
        return {value};
      if (weighing == Gated)
        return {value, call(*gate, "gate").f32()};
      Expr gated = gate ? value * call(*gate, "gate").f32() : value;
      return weighing == Normalized ? Exprs{abs(value), gated} : Exprs{gated};
    };
    auto score = addFunction<attn::ScoreOp>(first ? *first : *gate, 5, results);
    if (weighing != Softmax)
      score.setWeighing(weighing);
  }

  /// Inlines a hook, on the arguments of the function that is being built.
  using CallHook = function_ref<Expr(const Statement &definition, std::string_view name)>;

  template <typename Op>
  Op addFunction(const Statement &place, size_t arity,
                 function_ref<Exprs(CallHook, ArrayRef<Object> arguments)> results) {
    top.setLoc(FileLineColLoc::get(fileName, place.token.at.line, place.token.at.column));
    auto function = Op::create(top, TypeRange(), ValueRange());
    Block &body = function.getCode().emplaceBlock();
    Emitter emitter(fileName, &body, opCount);
    runTopLevel(emitter);
    ImplicitLocOpBuilder &b = emitter.b;
    std::vector<Object> arguments;
    while (arguments.size() < std::min<size_t>(arity, attn::kScore))
      arguments.emplace_back(Expr(b, body.addArgument(b.getI32Type(), top.getLoc())).i64());
    if (arity > attn::kScore)
      arguments.insert(arguments.begin(), Expr(b, body.addArgument(b.getF32Type(), top.getLoc())));

    auto call = [&](const Statement &definition, std::string_view name) {
      Object result = emitter.call(definition, arguments, definition.token);
      if (!result.as<Expr>())
        throw SourceError(definition.token.at,
                          quoted(name) + " must return a number or a bool, not " + result.kind());
      return *result.as<Expr>();
    };
    attn::YieldOp::create(b, unwrap(results(call, arguments)));
    body.walk([](arith::ConstantOp constant) { constant->removeAttr(kWideValue); });
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
      if (isOpTriviallyDead(&op))
        op.erase();
    return function;
  }
};

std::string_view lineOf(std::string_view source, unsigned line) {
  if (source.starts_with("\xEF\xBB\xBF"))
    source.remove_prefix(3);
  for (;; --line) {
    size_t end = std::min(source.find_first_of("\r\n"), source.size());
    if (line <= 1 || end == source.size())
      return line <= 1 ? source.substr(0, end) : "";
    source.remove_prefix(end + (source.substr(end).starts_with("\r\n") ? 2 : 1));
  }
}

} // namespace

std::string locatedMessage(std::string_view source, std::string_view fileName, unsigned line,
                           unsigned column, std::string_view severity, std::string_view message) {
  // Only this many characters on each side of the caret are shown.
  constexpr unsigned kContext = 120;
  std::string shown, caret;
  unsigned at = 0;
  for (char c : lineOf(source, line)) {
    bool startsCharacter = (c & 0xC0) != 0x80;
    at += startsCharacter ? 1 : 0;
    if (at + kContext < column || at > column + kContext)
      continue;
    shown += c == '\t' || static_cast<unsigned char>(c) >= ' ' ? c : '?';
    if (startsCharacter && at < column)
      caret += c == '\t' ? '\t' : ' ';
  }
  return (Twine(fileName) + ":" + Twine(line) + ":" + Twine(column) + ": " + severity + ": " +
          message + "\n" + shown + "\n" + caret + "^")
      .str();
}

OwningOpRef<ModuleOp> parseProgram(MLIRContext &context, std::string_view source,
                                   std::string_view fileName, bool hasWeightHooks) {
  auto name = StringAttr::get(&context, fileName);
  OwningOpRef<ModuleOp> module = ModuleOp::create(FileLineColLoc::get(name, 1, 1));
  try {
    if (source.size() > kMaxSourceBytes)
      throw SourceError({}, "the source exceeds the limit of 1 MiB");
    Suite file = parse(source);
    ProgramBuilder(*module, file, name).build(hasWeightHooks);
  } catch (const SourceError &error) {
    throw ProgramError(
        locatedMessage(source, fileName, error.at.line, error.at.column, "error", error.what()));
  }
  return module;
}

void lintProgram(std::string_view source, std::string_view fileName) {
  try {
    checkHooks(parse(source));
  } catch (const SourceError &error) {
    throw ProgramError(
        locatedMessage(source, fileName, error.at.line, error.at.column, "error", error.what()));
  }
}

} // namespace attnc
