#include "lowering/ptx/InlinePtx.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/ADT/StringExtras.h"

namespace attnc {

static std::string constraintFor(Type type) {
  if (type.isF32())
    return "f";
  if (type.isInteger(1))
    return "b";
  return type.isInteger(16) ? "h" : type.isInteger(32) ? "r" : "l";
}

Ptx &Ptx::append(StringRef piece) {
  text += piece;
  return *this;
}

Ptx &Ptx::operator<<(const Expr &input) {
  references.push_back({text.size(), false, inputs.size()});
  inputs.push_back(input);
  inputConstraints.push_back(constraintFor(input.type()));
  return *this;
}

Ptx &Ptx::operator<<(const Vector &vector) {
  append("{");
  llvm::interleave(vector.values, [&](const Expr &x) { *this << x; }, [&] { append(", "); });
  return append("}");
}

Ptx &Ptx::lastOutputs(size_t count, bool braced) {
  append(braced ? "{" : "");
  for (size_t index = outputs.size() - count; index < outputs.size(); ++index) {
    references.push_back({text.size(), true, index});
    append(index + 1 < outputs.size() ? ", " : "");
  }
  return append(braced ? "}" : "");
}

Ptx &Ptx::operator<<(const Out &out) {
  outputs.append(out.count, out.type);
  return lastOutputs(out.count, out.braced);
}

Ptx &Ptx::operator<<(const InOut &registers) {
  return holding(registers.values).lastOutputs(registers.values.size(), registers.braced);
}

Ptx &Ptx::holding(ArrayRef<Expr> values) {
  for (const Expr &value : values) {
    inputs.push_back(value);
    inputConstraints.push_back(std::to_string(outputs.size()));
    outputs.push_back(value.type());
  }
  return *this;
}

Ptx &Ptx::onlyIf(const Expr &condition) {
  return condition.asConstantInt() == 1 ? *this : *this << "@" << condition << " ";
}

Exprs Ptx::emit(bool hasEffects, bool touchesMemory) {
  std::string numbered;
  size_t copied = 0;
  for (auto [at, isOutput, index] : references) {
    numbered.append(text, copied, at - copied);
    numbered += "$" + std::to_string(isOutput ? index : outputs.size() + index);
    copied = at;
  }
  numbered.append(text, copied);

  SmallVector<std::string> constraints;
  for (Type type : outputs)
    constraints.push_back("=" + constraintFor(type));
  constraints.append(inputConstraints);
  if (touchesMemory)
    constraints.push_back("~{memory}");

  Type result = outputs.size() > 1 ? LLVM::LLVMStructType::getLiteral(b.getContext(), outputs)
                : outputs.empty()  ? Type()
                                   : outputs[0];
  auto op =
      LLVM::InlineAsmOp::create(b, result, inputs, numbered, llvm::join(constraints, ","),
                                hasEffects, false, LLVM::TailCallKind::None, nullptr, nullptr);
  if (outputs.size() <= 1)
    return wrap(b, op->getResults());
  Exprs results;
  for (int64_t index = 0; index < std::ssize(outputs); ++index)
    results.emplace_back(b, LLVM::ExtractValueOp::create(b, op.getRes(), index));
  return results;
}

} // namespace attnc
