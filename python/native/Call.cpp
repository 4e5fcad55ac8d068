#include "python/native/Call.h"

#include "python/native/Keywords.h"
#include "runtime/Dtype.h"
#include "runtime/Operand.h"

namespace attnc::python {
namespace {

// NOLINTBEGIN(bugprone-throwing-static-initialization): the table has these names.
const Option &kSeed = optionNamed("dropout_seed"), &kOffset = optionNamed("dropout_offset"),
             &kDeterministic = optionNamed("deterministic"),
             &kAlwaysQuantize = optionNamed("always_quantize"), &kMaxQ = optionNamed("max_q_len"),
             &kMaxKv = optionNamed("max_kv_len"), &kTail = optionNamed("q_tail");
// NOLINTEND(bugprone-throwing-static-initialization)

constexpr std::array kMatrixNames = {"q", "k", "v"};

/// Whether kernels can read a matrix where it is.
bool isAligned(const attnc_tensor &view) {
  int64_t bytes = dtypeBytes(view.dtype), unit = std::min<int64_t>(8 * bytes, 16);
  int32_t last = view.rank - 1;
  for (int32_t i = 0; i < last; ++i)
    if (view.shape[i] > 1 && (view.strides[i] < 0 || view.strides[i] * bytes % unit != 0))
      return false;
  return addressOf(view.data) % unit == 0 && view.strides[last] == 1 &&
         view.shape[last] == padded(view.shape[last]);
}

/// The address of the first byte, and that after the last.
std::pair<int64_t, int64_t> extentOf(const attnc_tensor &view) {
  // A matrix that is converted may have any dtype.
  int64_t bytes = view.dtype ? dtypeBytes(view.dtype) : 16;
  int64_t first = addressOf(view.data), end = first + bytes;
  for (int32_t i = 0; i < view.rank; ++i) {
    if (view.shape[i] == 0)
      return {first, first};
    (view.strides[i] < 0 ? first : end) += (view.shape[i] - 1) * view.strides[i] * bytes;
  }
  return {first, end};
}

/// Whether each stride steps over all the smaller ones, so that no two elements share an address.
bool isNested(const attnc_tensor &view) {
  std::array<std::pair<int64_t, int64_t>, 4> steps{};
  for (int32_t i = 0; i < view.rank; ++i)
    steps[i] = {view.strides[i], view.shape[i]};
  std::ranges::sort(steps);
  int64_t reach = 0;
  for (auto [stride, size] : steps) {
    if (size > 1 && stride <= reach)
      return false;
    reach += size > 1 ? (size - 1) * stride : 0;
  }
  return true;
}

} // namespace

Call::Call(PyObject *ofProgram, PyObject *ofArrays, std::array<PyObject *, 3> matrices,
           PyObject *arguments, PyObject *learned)
    : program(Object::borrow(ofProgram)), arrays(ofArrays) {
  kept.reserve(16);
  PyObject *keyword = nullptr, *value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(arguments, &at, &keyword, &value);)
    readKeyword(keyword, Object::borrow(value));
  options.checkTogether(Spelling::Keyword);
  require(options.call().dropout == 0 || options.has(kSeed) || options.dropout_state,
          "give dropout the dropout_seed that the forward pass had");
  options.bindings = bindings.data();
  options.binding_count = bindings.size();
  countWholeLists();

  std::array<bool, 3> areInPlace = readMatrices(matrices);
  boundLengths();
  queryShape = givenViews[0];
  if (queryTail)
    readQueryTail();
  chooseKernel(learned);
  std::array fields = {&options.q, &options.k, &options.v};
  for (size_t i = 0; i < fields.size(); ++i) {
    int32_t dtype = i == 0 ? options.q_dtype : options.kv_dtype;
    auto [array, view] = areInPlace[i] && givenViews[i].dtype == dtype
                             ? std::pair(Object::borrow(matrices[i]), givenViews[i])
                             : activation(matrices[i], dtype, kMatrixNames[i]);
    *fields[i] = matrix(std::move(array), view, Order::of(options, i > 0));
  }
  for (attnc_value &value : values)
    if ((&value == options.k_scale || &value == options.v_scale) && isForEachToken(&value))
      value.tensor = keep(Object::borrow(arrayOf(value.tensor)), *value.tensor,
                          Order::of(options, true).isSwapped);
  options.scale = &values.emplace_front(
      attnc_value{sizeof(attnc_value), nullptr, scaleOf(options, shapeOf(queryShape).back())});
  options.stream = pointerTo(toInteger(callMethod(arrays.self, "stream"_py)));
  geometry = describeGeometry();
}

Object Call::describeGeometry() const {
  std::string text;
  text.reserve(512);
  auto add = [&](const auto &...fields) {
    (text.append(reinterpret_cast<const char *>(&fields), sizeof fields), ...);
  };
  auto addTensor = [&](const attnc_tensor *tensor) {
    add(tensor ? tensor->rank : -1);
    for (int32_t i = 0; tensor && i < tensor->rank; ++i)
      add(tensor->shape[i], tensor->strides[i]);
  };
  auto addValue = [&](const attnc_value *value) {
    add(value->number);
    addTensor(value->tensor);
  };
  add(toInteger(attribute(kernel, "number"_py)), addressOf(options.stream), bindings.size());
  for (const attnc_tensor *matrix : {options.q, options.k, options.v})
    addTensor(matrix);
  for (const attnc_value &binding : bindings) {
    text.append(binding.name).push_back('\0');
    addValue(&binding);
  }
  // A seed is new at each call, and changes neither a plan nor a size.
  std::span<const Option> all = allOptions();
  for (size_t index = 0; index < all.size(); ++index) {
    const Option *option = &all[index];
    if (!options.given[index] || option == &kSeed || option == &kOffset)
      continue;
    add(index);
    std::visit(
        [&](auto member) {
          using Type = std::decay_t<decltype(options.*member)>;
          if constexpr (std::is_same_v<Type, const attnc_tensor *>)
            addTensor(options.*member);
          else if constexpr (std::is_same_v<Type, const attnc_value *>)
            addValue(options.*member);
          else
            add(options.*member);
        },
        option->field);
  }
  return bytes(text);
}

//===-- Keywords ------------------------------------------------------------------------------===//

void Call::readKeyword(PyObject *keyword, PyObject *value) {
  const Option *option = optionOf(keyword);
  if (!option) {
    bind(keyword, value);
  } else if (value == Py_None) {
    return;
  } else if (option == &kTail) {
    queryTail = Object::borrow(value);
  } else if (!takesArrays(*option)) {
    readOption(*option, value, options);
  } else if (option->kind == Option::Kind::Tensor) {
    option->setTensor(options, table(value, option->dtype, option->name));
    if (option->inMask)
      store(maskInputs, keyword, value);
  } else {
    attnc_value &read = values.emplace_front(operand(value, option->dtype, option->name, true));
    option->setValue(options, &read);
    if (option->inMask && read.tensor)
      store(maskInputs, keyword, value);
  }
}

void Call::bind(PyObject *keyword, PyObject *value) {
  PyObject *declared = find(attribute(program, "declared"_py), keyword);
  if (!declared)
    fail(ATTNC_INVALID_ARGUMENT, toText(callMethod(program, "no_such_parameter"_py, keyword)));
  std::string_view name = toText(item(declared, 0));
  attnc_value &bound = bindings.emplace_back(
      operand(value, static_cast<int32_t>(toInteger(item(declared, 1))), name, false));
  bound.name = name.data(); // NOLINT(bugprone-suspicious-stringview-data-usage): a NUL follows
  if (bound.tensor && isTrue(item(declared, 2)))
    store(maskInputs, item(declared, 0), value);
}

attnc_value Call::operand(PyObject *value, int32_t dtype, std::string_view name, bool saturates) {
  attnc_value result{sizeof result};
  int overflow = 0;
  if (PyFloat_CheckExact(value)) {
    result.number = PyFloat_AsDouble(value);
    return result;
  }
  if (PyLong_Check(value)) {
    result.number = static_cast<double>(PyLong_AsLongLongAndOverflow(value, &overflow));
    if (!overflow)
      return result;
  }
  // A tensor of no dimensions in host memory counts as a number.
  std::optional<attnc_tensor> view = arrays.inPlace(value);
  if (view && view->dtype == dtype && (view->rank > 0 || arrays.gpu != Py_None)) {
    result.tensor = keep(Object::borrow(value), *view);
    return result;
  }
  Object converted = callMethod(arrays.self, "operand"_py, value, string(dtypeName(dtype)),
                                string(name), boolean(saturates));
  if (PyFloat_CheckExact(converted)) {
    result.number = PyFloat_AsDouble(converted);
    return result;
  }
  view = arrays.describe(converted, name);
  view->dtype = dtype;
  result.tensor = keep(std::move(converted), *view);
  return result;
}

const attnc_tensor *Call::table(PyObject *value, int32_t dtype, std::string_view name) {
  if (std::optional<attnc_tensor> view = arrays.inPlace(value); view && view->dtype == dtype)
    return keep(Object::borrow(value), *view);
  // An index that saturates is still outside its tensor, and so is found as a fault.
  Object array = callMethod(arrays.self, "convert"_py, value, string(dtypeName(dtype)),
                            string(name), boolean(dtype == ATTNC_I32));
  return keep(array, arrays.describe(array, name));
}

void Call::countWholeLists() {
  for (auto [counts, indices] : {std::pair(&options.partial_counts, options.partial_indices),
                                 std::pair(&options.full_counts, options.full_indices)})
    if (indices && !*counts)
      *counts =
          table(callMethod(arrays.self, "whole_counts"_py, arrayOf(indices)), ATTNC_I32, "counts");
}

//===-- Q, K and V ----------------------------------------------------------------------------===//

/// Settles the dtypes, and tells which matrices are in place.
std::array<bool, 3> Call::readMatrices(std::array<PyObject *, 3> matrices) {
  std::array<bool, 3> areInPlace{};
  size_t kinds = options.dtype;
  for (size_t i = 0; i < matrices.size(); ++i) {
    std::optional<attnc_tensor> view = arrays.inPlace(matrices[i]);
    areInPlace[i] = view.has_value();
    givenViews[i] = view.value_or(attnc_tensor{});
    kinds = kinds << 4 | givenViews[i].dtype;
  }
  // Python has the rule. For matrices in place its answer follows from the dtypes, and is kept.
  static std::array<uint8_t, 1 << 16> answers{};
  int32_t dtype = answers[kinds];
  if (dtype == 0) {
    dtype = static_cast<int32_t>(
        toInteger(callMethod(arrays.self, "computed_in"_py, matrices[0], matrices[1], matrices[2],
                             options.dtype ? string(dtypeName(options.dtype)) : none())));
    if (areInPlace == std::array{true, true, true})
      answers[kinds] = dtype;
  }
  for (size_t i = 0; i < matrices.size(); ++i) {
    if (!areInPlace[i])
      givenViews[i] = arrays.describe(matrices[i], kMatrixNames[i]);
    Order::of(options, i > 0).check(kMatrixNames[i], shapeOf(givenViews[i]));
  }

  auto ofMatrix = [&](size_t i) {
    return isFloat8(givenViews[i].dtype) ? givenViews[i].dtype : dtype;
  };
  require(options.kv_dtype || ofMatrix(1) == ofMatrix(2),
          "k and v must both be in e4m3, both in e5m2, or in neither");
  options.dtype = dtype;
  options.q_dtype = options.q_dtype ? options.q_dtype : ofMatrix(0);
  options.kv_dtype = options.kv_dtype ? options.kv_dtype : ofMatrix(1);
  return areInPlace;
}

void Call::readQueryTail() {
  auto [array, view] = activation(queryTail, options.q_dtype, "q_tail");
  Order order = Order::of(options, false);
  order.check("q_tail", shapeOf(view));
  int64_t &columns = queryShape.shape[queryShape.rank - 1], more = shapeOf(view).back();
  require(columns == shapeOf(givenViews[2]).back() && columns == padded(columns) &&
              more == padded(more),
          "with q_tail, q must have v's head size, and both parts multiples of 8 columns, not ",
          columns, " and ", more);
  columns += more;
  kTail.setTensor(options, matrix(std::move(array), view, order));
}

/// Reading a table of lengths on a GPU would wait for it, so that is done only where a size
/// depends on a bound that the call lacks.
void Call::boundLengths() {
  if (!isPacked(options) && !isPaged(options))
    return;
  bool checksAll = isTrue(attribute(arrays.self, "checks_tables"_py));
  bool sizedByQ = isTrue(attribute(program, "is_sized_by_q_len"_py));
  bool sizedByKv = isTrue(attribute(program, "is_sized_by_kv_len"_py));
  auto bound = [&](const Option &option, int64_t &longest, bool isNeeded, auto &&read) {
    if (checksAll || (isNeeded && !options.has(option)))
      if (Object seen = read(); seen != Py_None && !options.has(option))
        option.setInteger(options, toInteger(seen));
    // To the runtime, 0 means that there is no bound.
    longest = options.has(option) ? std::max<int64_t>(longest, 1) : 0;
  };
  auto ofStarts = [&](const attnc_tensor *starts, PyObject *name, const attnc_tensor &matrix) {
    return callMethod(arrays.self, "longest_packed"_py, arrayOf(starts), name,
                      integer(matrix.shape[0]));
  };
  if (isPacked(options))
    bound(kMaxQ, options.max_q_len, sizedByQ || options.list_block_q,
          [&] { return ofStarts(options.cu_seqlens_q, "cu_seqlens_q"_py, givenViews[0]); });
  bound(kMaxKv, options.max_kv_len, sizedByKv || (sizedByQ && options.align_end), [&] {
    if (!isPaged(options))
      return ofStarts(options.cu_seqlens_kv, "cu_seqlens_kv"_py, givenViews[1]);
    return callMethod(arrays.self, "longest_paged"_py, arrayOf(options.kv_lens),
                      arrayOf(options.page_table),
                      integer(givenViews[1].shape[Order::of(options, true).rows]));
  });
}

bool Call::insistsOnQuantising() const {
  return options.decides(kAlwaysQuantize) ? options.alwaysQuantises != 0 : arrays.gpu == Py_None;
}

void Call::chooseKernel(PyObject *learned) {
  options.backward = learned != Py_None && !options.tangents;
  if (options.backward && !options.decides(kDeterministic))
    options.deterministic = isTrue(callMethod(arrays.self, "wants_determinism"_py));
  attnc_compile_options request = attnc::chooseKernel(
      options, shapeOf(queryShape), shapeOf(givenViews[1]), shapeOf(givenViews[2]));

  if (Object info = attribute(program, "bundle_info"_py); info != Py_None) {
    require(options.arch == 0, "arch is for source: a bundle's architectures are fixed");
    bundle = reinterpret_cast<const attnc_bundle_info *>(pointerTo(toInteger(info)));
    // Inputs may require gradients that nobody takes, so only the backward pass asks for those.
    options.backward = 0;
    checkBundle(options, *bundle, "the bundle", Spelling::Keyword);
  }
  if (!bundle && request.quantize && !insistsOnQuantising()) {
    attnc_compile_options onDevice = request;
    onDevice.arch =
        request.arch
            ? request.arch
            : static_cast<int32_t>(toInteger(callMethod(program, "arch_of"_py, arrays.gpu)));
    // What `quantize` refuses is refused at any shape.
    if (!quantisingPays(options, completed(onDevice), shapeOf(queryShape), shapeOf(givenViews[1]),
                        isTrue(attribute(program, "mask_has_parameters"_py))))
      request.quantize = 0;
  }
  Object chosen = attribute(program, "chosen"_py);
  Object key = tuple(bytes(kernelKey(request)), learned, arrays.gpu);
  if (PyObject *known = find(chosen, key)) {
    kernel = Object::borrow(known);
    return;
  }
  Object fields(PyDict_New());
  for (const Option &option : allOptions())
    if (option.selectsKernel() && option.in(request) != 0)
      store(fields, string(option.name), integer(option.in(request)));
  kernel = callMethod(program, "choose"_py, fields, learned, arrays.gpu);
  store(chosen, key, kernel);
}

std::pair<Object, attnc_tensor> Call::activation(PyObject *value, int32_t dtype, const char *name) {
  if (std::optional<attnc_tensor> view = arrays.inPlace(value); view && view->dtype == dtype)
    return {Object::borrow(value), *view};
  Object array =
      callMethod(arrays.self, "activation"_py, value, string(dtypeName(dtype)), string(name));
  attnc_tensor view = arrays.describe(array, name);
  view.dtype = dtype;
  return {std::move(array), view};
}

const attnc_tensor *Call::matrix(Object array, attnc_tensor view, const Order &order) {
  if (!isAligned(view)) {
    int32_t dtype = view.dtype;
    array = callMethod(arrays.self, "padded_copy"_py, array, integer(padded(shapeOf(view).back())));
    view = arrays.describe(array, "a copy");
    view.dtype = dtype;
  }
  return keep(std::move(array), view, order.isSwapped);
}

const attnc_tensor *Call::keep(Object array, attnc_tensor view, bool swaps) {
  if (swaps) {
    std::swap(view.shape[1], view.shape[2]);
    std::swap(view.strides[1], view.strides[2]);
  }
  kept.push_back(std::move(array));
  return &tensors.emplace_front(view);
}

PyObject *Call::arrayOf(const attnc_tensor *view) const {
  auto found = std::ranges::find_if(tensors, [&](const attnc_tensor &x) { return &x == view; });
  return kept[std::distance(found, tensors.end()) - 1];
}

Object Call::sizes() {
  auto rowsOf = [&](size_t i) { return givenViews[i].shape[Order::of(options, i > 0).rows]; };
  int64_t pages = isPaged(options) ? options.page_table->shape[1] : 1;
  return integers(std::array{shapeOf(givenViews[0]).back(), shapeOf(givenViews[2]).back(),
                             rowsOf(0), pages * rowsOf(1)});
}

Object Call::cacheAddresses() const {
  return integers(std::array{addressOf(givenViews[1].data),
                             options.page_table ? addressOf(options.page_table->data) : 0});
}

//===-- The caller's buffers ------------------------------------------------------------------===//

bool Call::mayRead(int64_t address, int64_t count) {
  auto meets = [&](const attnc_tensor &view) {
    auto [first, end] = extentOf(view);
    return std::max(first, address) < std::min(end, address + count);
  };
  return std::ranges::any_of(givenViews, meets) || std::ranges::any_of(tensors, meets);
}

bool Call::writeIn(PyObject *out, bool isApart) {
  std::optional<attnc_tensor> view = arrays.inPlace(out);
  attnc_tensor wanted = givenViews[0];
  wanted.shape[wanted.rank - 1] = shapeOf(givenViews[2]).back();
  if (!view || view->dtype != options.dtype ||
      !std::ranges::equal(shapeOf(*view), shapeOf(wanted)) || !isAligned(*view))
    return false;
  if (auto [first, end] = extentOf(*view);
      !isApart && (!isNested(*view) || mayRead(first, end - first)))
    return false;
  options.out = keep(Object::borrow(out), *view, Order::of(options, false).isSwapped);
  return true;
}

void Call::workIn(int64_t address, int64_t count) { workspace = {address, count}; }

//===-- The inputs of the other passes --------------------------------------------------------===//

const attnc_tensor *Call::likeOutput(PyObject *value, const char *name) {
  auto [array, view] = activation(value, options.dtype, name);
  Order order = Order::of(options, false);
  order.check(name, shapeOf(view));
  require(shapeOf(view).back() == shapeOf(givenViews[2]).back(), name, "'s head size is ",
          shapeOf(view).back(), ", but v's is ", shapeOf(givenViews[2]).back());
  return matrix(std::move(array), view, order);
}

const attnc_tensor *Call::rowValues(PyObject *value, const char *name) {
  auto [array, view] = activation(value, ATTNC_F32, name);
  return keep(std::move(array), view);
}

void Call::addForwardResults(PyObject *out, PyObject *lse) {
  if (bundle && bundle->backward) {
    options.backward = 1;
    checkBundle(options, *bundle, "the bundle", Spelling::Keyword);
  }
  options.out = likeOutput(out, "out");
  options.lse = rowValues(lse, "lse");
}

void Call::addGradientsOfResults(PyObject *dOut, PyObject *dLse) {
  options.dout = likeOutput(dOut, "dout");
  options.dlse = dLse == Py_None ? nullptr : rowValues(dLse, "dlse");
  pass = {attnc_backward_workspace_size, attnc_backward};
}

void Call::addTangents(PyObject *dQ, PyObject *dK, PyObject *dV, PyObject *learned) {
  std::array fields = {&options.dq, &options.dk, &options.dv};
  std::array given = {dQ, dK, dV};
  for (size_t i = 0; i < fields.size(); ++i) {
    std::string name = concat("d", kMatrixNames[i]);
    auto [array, view] = activation(given[i], options.dtype, name.c_str());
    require(std::ranges::equal(shapeOf(view), shapeOf(givenViews[i])), name, " has the shape ",
            ShapeText{shapeOf(view)}, ", but ", kMatrixNames[i], " has ",
            ShapeText{shapeOf(givenViews[i])});
    *fields[i] = matrix(std::move(array), view, Order::of(options, false));
  }
  learnedNames = Object::borrow(learned);
  PyObject *name = nullptr, *value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(learned, &at, &name, &value);) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): a NUL follows
    const char *text = toText(name).data();
    gradients.push_back({sizeof(attnc_value), text, 0, table(value, ATTNC_F32, text)});
  }
  options.gradients = gradients.data();
  options.gradient_count = gradients.size();
  pass = {attnc_tangents_workspace_size, attnc_tangents};
}

void Call::addStatistics(PyObject *lse, int64_t poolQ, int64_t poolKv, PyObject *results) {
  options.lse = lse == Py_None ? nullptr : rowValues(lse, "lse");
  options.pool_q = poolQ;
  options.pool_kv = poolKv;
  for (auto [name, field] : {std::pair("entropy"_py, &options.entropy),
                             {"weights"_py, &options.weights},
                             {"top_indices"_py, &options.top_indices},
                             {"top_counts"_py, &options.top_counts}})
    if (PyObject *result = find(results, name))
      *field = keep(Object::borrow(result), arrays.describe(result, toText(name)));
  pass = {attnc_statistics_workspace_size, attnc_statistics};
}

} // namespace attnc::python
