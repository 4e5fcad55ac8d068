// A call's inputs, read from files or drawn at random.
#ifndef ATTNC_TOOLS_ATTNC_INPUTS_H
#define ATTNC_TOOLS_ATTNC_INPUTS_H

#include "tools/attnc/HostTensor.h"
#include "tools/attnc/Program.h"

#include <deque>
#include <functional>

namespace attnc::command {

struct Inputs {
  /// Without `needsData`, random Q, K and V get shapes only.
  Inputs(const Settings &settings, const Options &options, bool needsData);
  Inputs(const Inputs &) = delete;
  Inputs &operator=(const Inputs &) = delete;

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
  Options options;
  /// What to compile for these inputs.
  attnc_compile_options kernel{};
  std::mt19937_64 generator;
  /// Padded, and in the layout of the files.
  std::array<HostTensor, 3> qkv;
  int64_t headDim = 0, vHeadDim = 0;
  HostTensor dOut, dLse;
  /// The options that are tensors or may be, by name.
  std::map<std::string_view, Value> operands;
  std::vector<Value> bindings;
  /// The parameters that get a gradient, with their shapes.
  std::vector<std::pair<std::string, Shape>> learned;

  bool isPacked() const { return attnc::isPacked(options); }
  bool isPaged() const { return attnc::isPaged(options); }
  Order order(size_t side = 0) const { return Order::of(options, side > 0); }
  int64_t batch() const { return isPacked() ? starts(0).size() - 1 : qkv[0].shape[0]; }
  int64_t heads(size_t side = 0) const { return qkv[side].shape[order(side).heads]; }
  /// `side` is 0 for queries and 1 for keys.
  int64_t length(size_t side, int64_t sequence) const;
  int64_t longest(size_t side) const;
  Shape outputShape() const;
  using Describe = std::function<const attnc_tensor *(HostTensor &, bool swapsRowsAndHeads)>;
  /// `options` only know which operands were given. This points to them, and to `values`.
  Options withOperands(const Describe &describe, std::deque<attnc_value> &values);

private:
  /// Whether it is a scale for each token, and so has its dimensions in the order of K's.
  bool isForEachToken(std::string_view operand) const;
  const HostTensor &starts(size_t side) const;
  void shapeRandomMatrices();
  void readOperands();
  void checkStarts(size_t side) const;
  void checkPages() const;
  void drawPages();
  HostTensor randomFor(const attnc_parameter &parameter);
  void readGradients();
  void drawGradient();
};

} // namespace attnc::command

#endif
