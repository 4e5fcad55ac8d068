// A call's inputs and results, placed in some memory and described to the runtime.
#ifndef ATTNC_TOOLS_ATTNC_PLACEDCALL_H
#define ATTNC_TOOLS_ATTNC_PLACEDCALL_H

#include "tools/attnc/Inputs.h"

#include <deque>
#include <functional>

namespace attnc::command {

/// What a call gives: the output and LSE, then any gradients. Matrices are padded as inputs are.
struct Results {
  /// With `exact`, all are fp64.
  Results(const Inputs &inputs, bool exact);

  struct Result {
    /// As in reports: "output", "lse", "dq", "dslopes".
    std::string name;
    HostTensor tensor;
    /// Without padding; 0 for what is no matrix.
    int64_t width = 0;

    HostTensor unpadded() const { return width ? tensor.withWidth(width) : tensor; }
  };
  enum Index : uint8_t { kOut, kLse, kDq, kDk, kDv, kLearned };
  std::vector<Result> all;
};

/// An attnc_call, and all that it points to.
class PlacedCall {
public:
  /// Gives the address at which a tensor can be used.
  using Place = std::function<void *(HostTensor &)>;
  static void *inPlace(HostTensor &tensor) { return tensor.bytes.data(); }

  PlacedCall(Inputs &inputs, Place place);
  PlacedCall(const PlacedCall &) = delete;
  PlacedCall &operator=(const PlacedCall &) = delete;

  /// Gives the views, in the results' order.
  std::vector<const attnc_tensor *> addResults(Results &results);

  attnc_call call{sizeof call};

private:
  const Inputs &inputs;
  Place place;
  std::deque<attnc_tensor> tensors;
  std::deque<attnc_value> values;
  std::vector<attnc_value> bindings, gradients;

  const attnc_tensor *tensor(HostTensor &host, bool swapsRowsAndHeads = false);
  attnc_value value(Inputs::Value &from);
};

} // namespace attnc::command

#endif
