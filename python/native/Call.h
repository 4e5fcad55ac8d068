// One call from Python as an attnc_call. Every call makes its own.
#ifndef ATTNC_PYTHON_NATIVE_CALL_H
#define ATTNC_PYTHON_NATIVE_CALL_H

#include "python/native/Arrays.h"

#include "options/Choice.h"

#include <forward_list>

namespace attnc::python {

/// It keeps alive every array that the attnc_call points to. python/attnc/_native.pyi describes the
/// methods. They throw Error or Raised.
class Call {
public:
  Call(PyObject *program, PyObject *ofArrays, std::array<PyObject *, 3> matrices,
       PyObject *arguments, PyObject *learned);
  Call(const Call &) = delete;
  Call &operator=(const Call &) = delete;

  const attnc_call &raw() const { return options; }
  Object kernel, maskInputs{PyDict_New()};

  /// Equal for two calls only if their kernel, stream, shapes and numbers are.
  Object geometry;

  bool mayKeepPlan() const { return options.keepsPlan && PyDict_Size(maskInputs) == 0; }
  Object sizes();
  void addGradientsOfResults(PyObject *dOut, PyObject *dLse);
  void addForwardResults(PyObject *out, PyObject *lse);
  void addTangents(PyObject *dQ, PyObject *dK, PyObject *dV, PyObject *learned);
  void addStatistics(PyObject *lse, int64_t poolQ, int64_t poolKv, PyObject *results);
  Object cacheAddresses() const;
  bool mayRead(int64_t address, int64_t count);
  bool writeIn(PyObject *out, bool isApart);
  void workIn(int64_t address, int64_t count);
  Object allocateResults(bool withLse, bool exact);
  Object allocateGradients(PyObject *learned, PyObject *places, bool exact, PyObject *rounded);
  Object allocateTangents(bool exact);
  size_t planBytes();
  size_t workspaceBytes();
  Object fillPlan(PyObject *address);
  bool usePlan(PyObject *filled);
  void launch(int64_t spareAddress, int64_t spareBytes);

private:
  Object program;
  Arrays arrays;
  Options options;
  /// Q, K and V as the caller gave them, before any conversion or padding.
  std::array<attnc_tensor, 3> givenViews{};
  /// That of Q, with the columns of its tail.
  attnc_tensor queryShape{};
  Object queryTail;
  /// Null unless the program is a bundle.
  const attnc_bundle_info *bundle = nullptr;
  /// The runtime's two functions for the pass that the call has become.
  struct Pass {
    decltype(&attnc_workspace_size) workspaceSize = attnc_workspace_size;
    decltype(&attnc_forward) run = attnc_forward;
  } pass;
  attnc_plan plan{};
  const attnc_module *loaded = nullptr;
  bool knowsWorkspace = false;
  /// The address and the bytes of the caller's own.
  std::optional<std::pair<int64_t, int64_t>> workspace;

  /// An array for each of `tensors`, which is in the reverse order.
  std::vector<Object> kept;
  /// Results without gaps, each with the padded array from which `launch` copies it.
  std::vector<std::pair<Object, Object>> unpadded;
  Object learnedNames;
  std::forward_list<attnc_tensor> tensors;
  std::forward_list<attnc_value> values;
  std::vector<attnc_value> bindings, gradients;

  // Call.cpp reads the inputs.
  void readKeyword(PyObject *keyword, PyObject *value);
  void bind(PyObject *keyword, PyObject *value);
  attnc_value operand(PyObject *value, int32_t dtype, std::string_view name, bool saturates);
  const attnc_tensor *table(PyObject *value, int32_t dtype, std::string_view name);
  void countWholeLists();
  std::array<bool, 3> readMatrices(std::array<PyObject *, 3> matrices);
  void readQueryTail();
  void boundLengths();
  bool insistsOnQuantising() const;
  void chooseKernel(PyObject *learned);
  Object describeGeometry() const;
  std::pair<Object, attnc_tensor> activation(PyObject *value, int32_t dtype, const char *name);
  const attnc_tensor *matrix(Object array, attnc_tensor view, const Order &order);
  const attnc_tensor *likeOutput(PyObject *value, const char *name);
  const attnc_tensor *rowValues(PyObject *value, const char *name);
  const attnc_tensor *keep(Object array, attnc_tensor view, bool swaps = false);
  /// The array that a view of this call describes.
  PyObject *arrayOf(const attnc_tensor *view) const;

  // Results.cpp allocates and launches.
  Object allocateMatrix(const attnc_tensor *&field, size_t rowsOf, size_t columnsOf, bool exact);
  Object allocateDense(const attnc_tensor *&field, Sizes shape, int32_t dtype);
  void *allocateBytes(size_t count);
  const attnc_module *module();
  Object workspaceKey() const;
  bool recallWorkspace(PyObject *key);
};

} // namespace attnc::python

#endif
