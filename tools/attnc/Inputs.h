// A call's inputs, read from files or drawn at random.
#ifndef ATTNC_TOOLS_ATTNC_INPUTS_H
#define ATTNC_TOOLS_ATTNC_INPUTS_H

#include "tools/attnc/HostTensor.h"
#include "tools/attnc/Program.h"

namespace attnc::driver {

struct Inputs {
  /// Without `needsData`, random Q, K and V get shapes only.
  Inputs(const Settings &settings, const Dtypes &dtypes, bool needsData);
  /// Reads --bind, now that the program's parameters are known.
  void bind(const std::vector<attnc_parameter> &parameters);
  /// New random Q, K and V, and dO if gradients are wanted.
  void redraw();

  /// A number, or a tensor if that has a dtype.
  struct Value {
    std::string name;
    double number = 0;
    HostTensor tensor;
  };

  const Settings &settings;
  /// Of the results.
  int32_t dtype;
  std::mt19937_64 generator;
  /// Padded, and in the layout of the files.
  std::array<HostTensor, 3> qkv;
  int64_t headDim = 0, vHeadDim = 0;
  HostTensor dOut, dLse;
  std::array<HostTensor, 2> starts;
  HostTensor pageTable, kvLens;
  std::array<HostTensor, 4> lists;
  std::array<std::optional<Value>, 4> positions;
  std::array<std::optional<Value>, 3> scales;
  std::vector<Value> bindings;
  /// The parameters that get a gradient, with their shapes.
  std::vector<std::pair<std::string, Shape>> learned;

  bool isPacked() const { return starts[0].dtype != 0; }
  bool isPaged() const { return !settings.pageTable.empty() || settings.pageSize > 0; }
  Form form() const;
  int64_t batch() const { return isPacked() ? starts[0].size() - 1 : qkv[0].shape[0]; }
  int64_t heads(size_t side = 0) const { return qkv[side].shape[isSequenceMajor(side) ? 2 : 1]; }
  /// `side` is 0 for queries and 1 for keys.
  int64_t length(size_t side, int64_t sequence) const;
  int64_t longest(size_t side) const;
  /// Whether the rows are the second of four dimensions.
  bool isSequenceMajor(size_t side = 0) const;
  Shape outputShape() const;
  Shape lseShape() const;

private:
  void readStarts(size_t side, const std::string &path);
  void readPages();
  void drawPages();
  HostTensor randomFor(const attnc_parameter &parameter);
  void readGradients();
  void drawGradient();
};

} // namespace attnc::driver

#endif
