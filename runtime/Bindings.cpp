#include "runtime/Bindings.h"

#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "runtime/Rounding.h"

#include <bit>
#include <cmath>
#include <functional>

namespace attnc {
namespace {

using Purpose = Call::Purpose;

Operand number(const Parameter &parameter, double value) {
  const char *name = parameter.name.c_str();
  if (parameter.dtype == ATTNC_F64)
    return {name, true, ATTNC_F64, std::bit_cast<int64_t>(value)};
  if (parameter.dtype == ATTNC_F32) {
    requireOrdinaryRounding(name, ATTNC_F32, {&value, 1});
    return {name, true, ATTNC_F32, std::bit_cast<int32_t>(static_cast<float>(value))};
  }
  if (parameter.dtype == ATTNC_BOOL)
    require(value == 0 || value == 1, "'", name, "' is a bool, and cannot be ", value);
  require(value >= INT32_MIN && value <= INT32_MAX && value == std::floor(value), "'", name,
          "' is an i32, and cannot be ", value);
  return {name, true, parameter.dtype, static_cast<int64_t>(value)};
}

/// Holds values to their declarations. A named size is set by its first use.
class Binder {
public:
  Binder(const Call &call, const BindingRules &rules) : call(call), rules(rules) {}

  Operand bound(const Parameter &parameter, const attnc_value &value) {
    const char *name = parameter.name.c_str();
    bool isScalar = parameter.sizes.empty();
    if (!value.tensor) {
      require(isScalar, "'", name, "' is a tensor, but was given a number");
      return number(parameter, value.number);
    }
    auto rank = static_cast<int32_t>(parameter.sizes.size());
    Operand x = Operand::read(value.tensor, name, parameter.dtype, isScalar ? -1 : rank,
                              rules.purpose > Purpose::Sizes);
    require(!isScalar || std::ranges::count(x.sizes, 1) == 4, "'", name,
            "' is a scalar, but was given a tensor that does not have one element");
    for (size_t i = 0; i < parameter.sizes.size(); ++i)
      checkSize(parameter, i, x.sizes[i]);
    return x;
  }

private:
  const Call &call;
  const BindingRules &rules;
  std::vector<std::pair<std::string_view, int64_t>> namedSizes;

  void checkSize(const Parameter &parameter, size_t dimension, int64_t size) {
    const auto &[name, constant] = parameter.sizes[dimension];
    bool atLeast = name == "batch" || name == "q_len" || name == "kv_len";
    int64_t wanted = constant;
    if (atLeast) {
      wanted = name == "batch"   ? call[Quantity::Batch]
               : name == "q_len" ? rules.wholeQ
                                 : rules.wholeKv;
    } else if (name == "heads" || name == "kv_heads") {
      wanted = call[name == "heads" ? Quantity::Heads : Quantity::KvHeads];
    } else if (!name.empty()) {
      auto known =
          std::ranges::find_if(namedSizes, [&](auto &entry) { return entry.first == name; });
      wanted =
          known == namedSizes.end() ? namedSizes.emplace_back(name, size).second : known->second;
    }
    require(atLeast ? size >= wanted : size == wanted, "dimension ", dimension, " of '",
            parameter.name, "' has size ", size, ", but must be ", atLeast ? "at least " : "", name,
            name.empty() ? "" : " = ", wanted);
  }
};

/// Fills the slot of the parameter that each of a list of values names.
void readNamed(const std::vector<Parameter> &declared, const attnc_value *next, size_t count,
               const char *what, std::vector<Operand> &slots,
               const std::function<Operand(size_t, const attnc_value &)> &read) {
  for (size_t i = 0; i < count; ++i) {
    attnc_value value = readStruct(next, what);
    next = reinterpret_cast<const attnc_value *>(pointerTo(addressOf(next)) + value.struct_size);
    require(value.name != nullptr, what, "'s name is NULL");
    auto found = std::ranges::find(declared, value.name, &Parameter::name);
    if (found == declared.end())
      fail(ATTNC_INVALID_ARGUMENT, noSuchParameter(declared, value.name));
    size_t index = found - declared.begin();
    require(!slots[index].given, "'", value.name, "' is bound twice");
    slots[index] = read(index, value);
  }
}

/// Kernels that can round a gradient to its parameter's type ask which type the call has.
bool roundsGradient(const Bundle &bundle, size_t parameter) {
  Formula ofType{Formula::Kind::Gradient, static_cast<int64_t>(parameter),
                 static_cast<int64_t>(Field::Dtype)};
  return std::ranges::all_of(bundle.variants, [&](const Variant &variant) {
    return variant.direction != Direction::Backward ||
           std::ranges::find(variant.formulas, ofType) != variant.formulas.end();
  });
}

Operand derivativeOf(const Parameter &parameter, const Operand &bound, const attnc_value &value,
                     int32_t dtype, bool isGradient) {
  const char *name = parameter.name.c_str(),
             *what = isGradient ? "the gradient of '" : "the tangent of '";
  if (!parameter.learned)
    fail(ATTNC_UNSUPPORTED, what, name, "' needs a bundle compiled with --grad ", name);
  try {
    Operand x = Operand::read(value.tensor, "it", dtype, -1, true);
    std::array<int64_t, 4> wanted = {1, 1, 1, 1};
    std::copy_n(bound.sizes.begin(), parameter.sizes.size(), wanted.begin());
    require(x.sizes == wanted, "it must have the shape ",
            ShapeText{{wanted.data(), parameter.sizes.size()}});
    x = isGradient ? x.written() : x;
    x.name = name;
    return x;
  } catch (const Error &error) {
    fail(error.status, what, name, "': ", error.what());
  }
}

} // namespace

void readBindings(Call &call, const std::vector<Parameter> &declared, const attnc_call &raw,
                  const BindingRules &rules) {
  Binder binder(call, rules);
  call.parameters.resize(declared.size());
  readNamed(
      declared, raw.bindings, raw.binding_count, "a binding", call.parameters,
      [&](size_t index, const attnc_value &value) { return binder.bound(declared[index], value); });
  for (size_t i = 0; i < declared.size(); ++i) {
    const Parameter &parameter = declared[i];
    if (!call.parameters[i].given && parameter.hasDefault)
      call.parameters[i] = number(parameter, parameter.fallback);
    bool sizesWorkspace = rules.isBackward && parameter.learned && !parameter.sizes.empty();
    bool needed = rules.purpose >= Purpose::Reference ||
                  (rules.purpose == Purpose::Plan && parameter.inMask) ||
                  (rules.purpose == Purpose::Sizes && sizesWorkspace);
    require(call.parameters[i].given || !needed, parameter.sizes.empty() ? "scalar '" : "tensor '",
            parameter.name, "' is not bound");
  }
}

void readLearnedDerivatives(Call &call, const Bundle &bundle, const attnc_call &raw, int32_t dtype,
                            bool areGradients) {
  const std::vector<Parameter> &declared = bundle.parameters;
  readNamed(declared, raw.gradients, raw.gradient_count, "a gradient", call.gradients,
            [&](size_t index, const attnc_value &value) {
              int32_t own = declared[index].dtype;
              bool isRounded = areGradients && dtype == ATTNC_F32 && own != dtype && value.tensor &&
                               readStruct(value.tensor, "a gradient").dtype == own &&
                               roundsGradient(bundle, index);
              return derivativeOf(declared[index], call.parameters[index], value,
                                  isRounded ? own : dtype, areGradients);
            });
  for (size_t i = 0; i < declared.size(); ++i)
    require(call.gradients[i].given || !declared[i].learned, "'", declared[i].name,
            "' is learned, but the call has no tensor for its ",
            areGradients ? "gradient" : "tangent");
}

} // namespace attnc
