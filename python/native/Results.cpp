// The second half of a call: its results, its plan and its launch.
#include "python/native/Call.h"

#include "runtime/Dtype.h"

namespace attnc::python {
namespace {

/// Dimensions as they lie in memory, outermost first.
using Nesting = std::array<int32_t, 4>;
constexpr Nesting kRowMajor = {0, 1, 2, 3};

/// The head size stays innermost, and a dimension that is broadcast keeps its place.
Nesting nestingOf(const attnc_tensor &view) {
  Nesting nesting = kRowMajor;
  for (auto [outer, inner] : {std::pair(0, 1), {0, 2}, {1, 2}})
    if (int64_t stride = view.strides[nesting[outer]];
        0 < stride && stride < view.strides[nesting[inner]])
      std::swap(nesting[outer], nesting[inner]);
  return nesting;
}

attnc_tensor dense(Sizes shape, int32_t dtype, const Nesting &nesting = kRowMajor) {
  attnc_tensor view{sizeof view, nullptr, dtype, static_cast<int32_t>(shape.size())};
  std::ranges::copy(shape, view.shape);
  int64_t step = 1;
  for (int32_t place = view.rank - 1; place >= 0; --place) {
    int32_t i = nesting[place];
    view.strides[i] = step;
    require(!__builtin_mul_overflow(step, shape[i], &step), "a result would be too large to hold");
  }
  return view;
}

} // namespace

/// attnc._results.layout_of tells PyTorch's compiler the same layout from symbolic shapes.
Object Call::allocateMatrix(const attnc_tensor *&field, size_t rowsOf, size_t columnsOf,
                            bool exact) {
  attnc_tensor like = givenViews[rowsOf];
  int64_t width = shapeOf(givenViews[columnsOf]).back();
  Nesting nesting = like.rank == 4 && !options.isBshd ? nestingOf(like) : kRowMajor;
  auto denseOf = [&](int64_t columns) {
    like.shape[like.rank - 1] = columns;
    return dense(shapeOf(like), exact ? ATTNC_F64 : options.dtype, nesting);
  };
  attnc_tensor view = denseOf(padded(width));
  Object array = arrays.allocate(view);
  field = keep(array, view, Order::of(options, false).isSwapped);
  if (width == padded(width))
    return array;
  Object columns(PySlice_New(nullptr, integer(width), nullptr));
  Object written(PyObject_GetItem(array, tuple(Py_Ellipsis, columns)));
  if (exact)
    return written;
  view = denseOf(width);
  return unpadded.emplace_back(arrays.allocate(view), written).first;
}

Object Call::allocateDense(const attnc_tensor *&field, Sizes shape, int32_t dtype) {
  attnc_tensor view = dense(shape, dtype);
  Object array = arrays.allocate(view);
  field = keep(array, view);
  return array;
}

void *Call::allocateBytes(size_t count) {
  const attnc_tensor *memory = nullptr;
  allocateDense(memory, std::array{static_cast<int64_t>((count + 7) / 8)}, ATTNC_I64);
  return memory->data;
}

Object Call::allocateResults(bool withLse, bool exact) {
  Object results(PyDict_New());
  store(results, "out"_py,
        options.out ? Object::borrow(arrayOf(options.out))
                    : allocateMatrix(options.out, 0, 2, exact));
  if (!withLse)
    return results;
  std::vector<int64_t> shape = lseShapeOf(options, shapeOf(givenViews[0]));
  bool hasMaxScores = static_cast<attnc_compile_options &>(options).max_scores;
  if (hasMaxScores)
    shape.push_back(2);
  Object array = allocateDense(options.lse, shape, exact ? ATTNC_F64 : ATTNC_F32);
  store(results, "lse"_py, array);
  if (hasMaxScores) {
    attnc_tensor column = *options.lse;
    --column.rank;
    options.lse = keep(array, column);
    column.data = pointerTo(addressOf(column.data) + dtypeBytes(column.dtype));
    options.call().max_scores = keep(array, column);
  }
  return results;
}

Object Call::allocateTangents(bool exact) {
  Object results = allocateResults(true, exact);
  store(results, "dout"_py, allocateMatrix(options.dout, 0, 2, exact));
  store(results, "dlse"_py, allocateDense(options.dlse, shapeOf(*options.lse), options.lse->dtype));
  return results;
}

Object Call::allocateGradients(PyObject *learned, PyObject *places, bool exact, PyObject *rounded) {
  Object results(PyDict_New());
  std::array names = {"dq"_py, "dk"_py, "dv"_py};
  std::array fields = {&options.dq, &options.dk, &options.dv};
  for (size_t i = 0; i < names.size(); ++i) {
    if (PyObject *place = places == Py_None ? nullptr : find(places, names[i]))
      *fields[i] = keep(Object::borrow(place), arrays.describe(place, toText(names[i])),
                        Order::of(options, false).isSwapped);
    else
      store(results, names[i], allocateMatrix(*fields[i], i, i, exact));
  }
  learnedNames = Object::borrow(learned);
  for (Py_ssize_t i = 0; i < checked(PyTuple_Size(learned)); ++i) {
    std::string_view name = toText(item(learned, i));
    auto bound = std::ranges::find(bindings, name, &attnc_value::name);
    Sizes shape = bound != bindings.end() && bound->tensor ? shapeOf(*bound->tensor) : Sizes();
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): a NUL follows
    attnc_value &gradient = gradients.emplace_back(attnc_value{sizeof gradient, name.data()});
    Object key(PyUnicode_Concat("grad."_py, item(learned, i)));
    bool isRounded = !shape.empty() && checked(PySequence_Contains(rounded, item(learned, i))) > 0;
    store(results, key,
          allocateDense(gradient.tensor, shape,
                        exact       ? ATTNC_F64
                        : isRounded ? bound->tensor->dtype
                                    : ATTNC_F32));
  }
  options.gradients = gradients.data();
  options.gradient_count = gradients.size();
  return results;
}

/// The kernel keeps it alive.
const attnc_module *Call::module() {
  if (!loaded) {
    PyObject *known = find(attribute(kernel, "modules"_py), arrays.gpu);
    Object handle = known ? Object::borrow(known) : callMethod(kernel, "module"_py, arrays.gpu);
    loaded = reinterpret_cast<const attnc_module *>(
        pointerTo(toInteger(attribute(handle, "address"_py))));
  }
  return loaded;
}

size_t Call::planBytes() {
  size_t count = 0;
  options.plan = nullptr;
  knowsWorkspace = false;
  check(attnc_plan_size(module(), &options, &count));
  return count;
}

size_t Call::workspaceBytes() {
  size_t count = 0;
  check(attnc_workspace_size(module(), &options, &count));
  return count;
}

Object Call::fillPlan(PyObject *address) {
  plan = {.struct_size = sizeof plan, .bytes = planBytes()};
  plan.memory = address == Py_None ? allocateBytes(plan.bytes) : pointerTo(toInteger(address));
  Object memory = address == Py_None ? kept.back() : none();
  PyThreadState *thread = PyEval_SaveThread();
  attnc_status status = attnc_plan_fill(loaded, &options, &plan);
  PyEval_RestoreThread(thread);
  check(status);
  options.plan = &plan;
  return tuple(bytes({reinterpret_cast<const char *>(&plan), sizeof plan}), memory);
}

/// All on which it depends whether the plan fits, and how large the workspace is.
Object Call::workspaceKey() const {
  attnc_plan anywhere = options.plan ? plan : attnc_plan{};
  anywhere.memory = nullptr;
  return tuple(geometry, arrays.gpu, boolean(options.dout != nullptr),
               bytes({reinterpret_cast<const char *>(&anywhere), sizeof anywhere}));
}

/// Whether a call like this has been launched. The runtime checks the plan and the workspace again
/// at each launch, so what is remembered can only save time.
bool Call::recallWorkspace(PyObject *key) {
  PyObject *known = find(attribute(kernel, "workspaces"_py), key);
  if (known)
    options.workspace_bytes = toInteger(known);
  return knowsWorkspace = known != nullptr;
}

bool Call::usePlan(PyObject *filled) {
  require(checked(PyBytes_Size(filled)) == sizeof plan, "that is no plan from fill_plan");
  std::memcpy(&plan, PyBytes_AsString(filled), sizeof plan);
  options.plan = &plan;
  if (recallWorkspace(workspaceKey()))
    return true;
  // A call that is wrong in itself is refused again, with its cause, when its plan is filled.
  if (attnc_supports(module(), &options) != ATTNC_OK)
    options.plan = nullptr;
  return options.plan != nullptr;
}

void Call::launch(int64_t spareAddress, int64_t spareBytes) {
  const attnc_module *target = module();
  // The key says nothing of the blocks and results of statistics.
  bool isRemembered = pass.run != attnc_statistics;
  Object key = knowsWorkspace ? Object() : workspaceKey();
  if (!knowsWorkspace && !(isRemembered && recallWorkspace(key)))
    check(pass.workspaceSize(target, &options, &options.workspace_bytes));
  if (workspace) {
    spareAddress = workspace->first;
    spareBytes = workspace->second;
    if (std::cmp_greater(options.workspace_bytes, spareBytes))
      fail(ATTNC_INVALID_ARGUMENT, "the workspace has ", withCommas(spareBytes),
           " bytes, but this call needs ",
           withCommas(static_cast<int64_t>(options.workspace_bytes)),
           "; workspace_size gives a size that is enough");
  }
  options.workspace = std::cmp_greater(options.workspace_bytes, spareBytes)
                          ? allocateBytes(options.workspace_bytes)
                          : pointerTo(spareAddress);

  // A launch waits if the CUDA driver's queue is full, and the simulator may take hours.
  PyThreadState *thread = PyEval_SaveThread();
  attnc_status status = pass.run(target, &options);
  PyEval_RestoreThread(thread);
  check(status);
  for (const auto &[result, written] : unpadded)
    checked(PyObject_SetItem(result, Py_Ellipsis, written));
  if (!knowsWorkspace && isRemembered) {
    Object workspaces = attribute(kernel, "workspaces"_py);
    constexpr Py_ssize_t kMostRemembered = 256;
    if (PyDict_Size(workspaces) >= kMostRemembered)
      PyDict_Clear(workspaces);
    store(workspaces, key, integer(static_cast<int64_t>(options.workspace_bytes)));
  }
}

} // namespace attnc::python
