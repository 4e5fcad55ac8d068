#include "python/native/Keywords.h"

namespace attnc::python {
namespace {

/// From each keyword to its option's place in the table.
PyObject *places = nullptr;

/// Empty if Python does not take the option. attnc._options.flatten spreads out the block lists.
std::string keywordOf(const Option &option) {
  constexpr std::string_view kPrefix = "list_";
  if (option.users & Option::Lists)
    return concat("lists.",
                  option.name.substr(option.name.starts_with(kPrefix) ? kPrefix.size() : 0));
  if (option.users & Option::Wanted)
    return concat("wants.", option.name);
  return std::string(option.users & Option::Python ? option.name : "");
}

/// Says what the option takes, in place of Python's own complaint about a conversion.
[[noreturn]] void refuse(const Option &option, PyObject *value) {
  if (PyErr_Occurred()) {
    auto isRaised = [](PyObject *kind) { return PyErr_ExceptionMatches(kind) != 0; };
    if (std::ranges::none_of(std::array{PyExc_TypeError, PyExc_ValueError, PyExc_OverflowError},
                             isRaised))
      throw Raised();
    PyErr_Clear();
  }
  option.refuse(Spelling::Keyword, toText(Object(PyObject_Repr(value))));
}

__int128 readInteger(const Option &option, PyObject *value) {
  PyObject *index = PyNumber_Index(value);
  if (!index)
    refuse(option, value);
  // No option is negative.
  uint64_t result = PyLong_AsUnsignedLongLong(Object(index));
  if ((result == UINT64_MAX && PyErr_Occurred()) || !option.accepts(result))
    refuse(option, value);
  return result;
}

} // namespace

void indexKeywords() {
  places = Object(PyDict_New()).release();
  for (const Option &option : allOptions())
    if (std::string keyword = keywordOf(option); !keyword.empty())
      store(places, Object(PyUnicode_InternFromString(keyword.c_str())),
            integer(static_cast<int64_t>(option.index())));
}

const Option *optionOf(PyObject *keyword) {
  PyObject *place = find(places, keyword);
  return place ? &allOptions()[toInteger(place)] : nullptr;
}

void readOption(const Option &option, PyObject *value, Options &options) {
  if (option.kind == Option::Kind::Flag) {
    int truth = PyObject_IsTrue(value);
    if (truth < 0)
      refuse(option, value);
    option.setInteger(options, truth);
  } else if (option.kind == Option::Kind::Choice) {
    std::optional<int32_t> choice =
        PyUnicode_Check(value) ? option.choose(toText(value)) : std::nullopt;
    if (!choice)
      refuse(option, value);
    option.setInteger(options, *choice);
  } else if (option.kind == Option::Kind::Real) {
    double number = PyFloat_AsDouble(value);
    if (number == -1 && PyErr_Occurred())
      refuse(option, value);
    option.setReal(options, number);
  } else {
    option.setInteger(options, readInteger(option, value));
  }
}

Object describeOptions() {
  Object all(PyList_New(0));
  for (const Option &option : allOptions()) {
    Object entry(PyDict_New()), commands(PyList_New(0));
    for (auto [user, name] :
         {std::pair{Option::Compile, "compile"}, {Option::Run, "run"}, {Option::Show, "show"}})
      if (option.users & user || !option.ownFlag.empty())
        checked(PyList_Append(commands, string(name)));
    store(entry, "name"_py, string(option.name));
    store(entry, "keyword"_py, string(keywordOf(option)));
    store(entry, "flag"_py, string(option.spelled(Spelling::Flag)));
    store(entry, "commands"_py, commands);
    store(entry, "values"_py, string(option.values()));
    store(entry, "help"_py, string(option.help));
    store(entry, "page"_py, string(option.page));
    store(entry, "selects_kernel"_py, boolean(option.selectsKernel()));
    checked(PyList_Append(all, entry));
  }
  return Object(PyList_AsTuple(all));
}

} // namespace attnc::python
