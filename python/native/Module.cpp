// The module attnc._native. python/attnc/_native.pyi describes it.
#include "python/native/Call.h"
#include "python/native/Keywords.h"
#include "python/native/Writer.h"
#include "runtime/Dtype.h"

#include <memory>
#include <tuple>

namespace attnc::python {
namespace {

using Arguments = PyObject *const *;

PyObject *errorType = nullptr, *callType = nullptr;

/// Runs the body of a function that Python calls.
template <typename Body>
PyObject *entered(Body &&body) {
  try {
    return body().release();
  } catch (const Raised &) {
    return nullptr;
  } catch (const std::bad_alloc &) {
    return PyErr_NoMemory();
  } catch (const std::exception &error) {
    return PyErr_Format(errorType, "%s", error.what()); // which replaces what is not UTF-8
  }
}

/// A function or a method of exactly `Count` positional arguments.
template <Py_ssize_t Count, Object (*Body)(PyObject *, Arguments)>
PyMethodDef define(const char *name) {
  auto *function = +[](PyObject *self, Arguments arguments, Py_ssize_t count) {
    if (count != Count)
      return PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", Count, count);
    return entered([&] { return Body(self, arguments); });
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL};
}

struct CallObject {
  PyObject header;
  Call *call;
};

Call &callOf(PyObject *self) { return *reinterpret_cast<CallObject *>(self)->call; }

template <typename T>
T fromPython(PyObject *value) {
  if constexpr (std::is_same_v<T, bool>)
    return isTrue(value);
  else if constexpr (std::is_integral_v<T>)
    return toInteger(value);
  else
    return value;
}

Object toPython(Object value) { return value; }
Object toPython(bool value) { return boolean(value); }
Object toPython(size_t value) { return Object(PyLong_FromSize_t(value)); }

/// A method of Call as one of Python's.
template <auto Member, typename = decltype(Member)>
struct Method;

template <auto Member, typename Result, typename... Parameters>
struct Method<Member, Result (Call::*)(Parameters...)> {
  static PyMethodDef named(const char *name) { return define<sizeof...(Parameters), body>(name); }

  static Object body(PyObject *self, Arguments x) {
    // Braces convert the arguments in their order.
    std::tuple<Call &, Parameters...> all{callOf(self), fromPython<Parameters>(*x++)...};
    if constexpr (std::is_void_v<Result>) {
      std::apply(Member, all);
      return none();
    } else {
      return toPython(std::apply(Member, all));
    }
  }
};

template <Object (*Body)(Call &)>
PyGetSetDef property(const char *name) {
  return {name, [](PyObject *self, void *) { return entered([&] { return Body(callOf(self)); }); }};
}

void destroy(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  delete &callOf(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

Object makeCallType() {
  static std::array methods = {
      Method<&Call::sizes>::named("sizes"),
      Method<&Call::addForwardResults>::named("add_forward_results"),
      Method<&Call::addGradientsOfResults>::named("add_gradients_of_results"),
      Method<&Call::addTangents>::named("add_tangents"),
      Method<&Call::addStatistics>::named("add_statistics"),
      Method<&Call::allocateTangents>::named("allocate_tangents"),
      Method<&Call::mayRead>::named("may_read"),
      Method<&Call::writeIn>::named("write_in"),
      Method<&Call::workIn>::named("work_in"),
      Method<&Call::allocateResults>::named("allocate_results"),
      Method<&Call::allocateGradients>::named("allocate_gradients"),
      Method<&Call::planBytes>::named("plan_bytes"),
      Method<&Call::workspaceBytes>::named("workspace_bytes"),
      Method<&Call::fillPlan>::named("fill_plan"),
      Method<&Call::usePlan>::named("use_plan"),
      Method<&Call::launch>::named("launch"),
      PyMethodDef{}};
  static std::array properties = {
      property<[](Call &call) { return call.kernel; }>("kernel"),
      property<[](Call &call) { return call.geometry; }>("geometry"),
      property<[](Call &call) { return boolean(call.mayKeepPlan()); }>("may_keep_plan"),
      property<[](Call &call) { return call.maskInputs; }>("mask_inputs"),
      property<[](Call &call) { return call.cacheAddresses(); }>("cache_addresses"),
      property<[](Call &call) { return integer(addressOf(call.raw().stream)); }>("stream"),
      property<[](Call &call) { return integer(addressOf(&call.raw())); }>("address"),
      PyGetSetDef{}};
  std::array<PyType_Slot, 4> slots = {{{Py_tp_dealloc, reinterpret_cast<void *>(destroy)},
                                       {Py_tp_methods, methods.data()},
                                       {Py_tp_getset, properties.data()}}};
  PyType_Spec spec = {"attnc._native.Call", sizeof(CallObject), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  return Object(PyType_FromSpec(&spec));
}

Object prepare(PyObject *, Arguments x) {
  require(PyDict_Check(x[5]), "a call's arguments must be a dictionary");
  auto call = std::make_unique<Call>(x[0], x[1], std::array{x[2], x[3], x[4]}, x[5], x[6]);
  Object self(PyType_GenericAlloc(reinterpret_cast<PyTypeObject *>(callType), 0));
  reinterpret_cast<CallObject *>(static_cast<PyObject *>(self))->call = call.release();
  return self;
}

Object checkOptions(PyObject *, Arguments x) {
  Options options;
  PyObject *keyword = nullptr, *value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(x[0], &at, &keyword, &value);) {
    const Option *option = value == Py_None ? nullptr : optionOf(keyword);
    if (option && takesArrays(*option))
      options.markGiven(*option);
    else if (option)
      readOption(*option, Object::borrow(value), options);
  }
  options.checkTogether(Spelling::Keyword);
  return none();
}

Object greatestDemand(PyObject *, Arguments x) {
  Demand demand = std::max({demandOf(x[0]), demandOf(x[1]), demandOf(x[2])});
  PyObject *value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(x[3], &at, nullptr, &value);)
    demand = std::max(demand, demandOf(value));
  return integer(static_cast<int64_t>(demand));
}

/// Gives the address of an attnc_output.
Object compile(PyObject *, Arguments x) {
  attnc_compile_options options{sizeof options};
  char *source = nullptr, *fileName = nullptr;
  Py_ssize_t size = 0;
  checked(PyBytes_AsStringAndSize(x[0], &source, &size));
  checked(PyBytes_AsStringAndSize(x[1], &fileName, nullptr));
  auto fieldOf = [&](PyObject *name) { return attribute(x[2], name); };
  for (const Option &option : allOptions())
    if (option.selectsKernel())
      option.in(options) = static_cast<int32_t>(toInteger(fieldOf(string(option.name))));
  Object learned = fieldOf("learned"_py);
  std::vector<const char *> names(checked(PyTuple_Size(learned)));
  for (Py_ssize_t i = 0; i < std::ssize(names); ++i)
    names[i] = toText(item(learned, i)).data(); // NOLINT(bugprone-suspicious-stringview-data-usage)
  options.file_name = fileName;
  options.emit = static_cast<int32_t>(toInteger(fieldOf("emit"_py)));
  options.learned = names.data();
  options.learned_count = names.size();
  options.use_cache = 1;

  attnc_output *output = nullptr;
  PyThreadState *thread = PyEval_SaveThread();
  attnc_status status = attnc_compile(source, size, &options, &output);
  PyEval_RestoreThread(thread);
  check(status);
  return integer(addressOf(output));
}

Object write(PyObject *, Arguments x) {
  writeCache(x[0], x[1], x[2]);
  return none();
}

Object registerType(PyObject *, Arguments x) {
  readThroughDlpack(x[0]);
  return none();
}

Object makeModule() {
  static std::array functions = {define<7, prepare>("prepare"),
                                 define<1, checkOptions>("check_options"),
                                 define<4, greatestDemand>("greatest_demand"),
                                 define<3, compile>("compile"),
                                 define<3, write>("write_cache"),
                                 define<1, registerType>("read_through_dlpack"),
                                 PyMethodDef{}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "attnc._native", nullptr, -1,
                                   functions.data()};
  Object module(PyModule_Create(&definition)), dtypes(PyDict_New());
  errorType = Object(PyErr_NewExceptionWithDoc(
                         "attnc.Error", "An input that attnc refuses, or a failure of the device.",
                         PyExc_ValueError, nullptr))
                  .release();
  callType = makeCallType().release();
  indexKeywords();
  for (int32_t dtype = ATTNC_BF16; isDtype(dtype); ++dtype)
    store(dtypes, string(dtypeName(dtype)), integer(dtype));
  checked(PyModule_AddObjectRef(module, "Error", errorType));
  checked(PyModule_AddObjectRef(module, "Call", callType));
  checked(PyModule_AddObjectRef(module, "DTYPES", dtypes));
  checked(PyModule_AddObjectRef(module, "OPTIONS", describeOptions()));
  return module;
}

} // namespace
} // namespace attnc::python

// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier): Python names it.
PyMODINIT_FUNC PyInit__native() { return attnc::python::entered(attnc::python::makeModule); }
