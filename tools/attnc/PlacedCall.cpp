#include "tools/attnc/PlacedCall.h"

namespace attnc::command {

Results::Results(const Inputs &inputs, bool exact) {
  auto add = [&](const std::string &name, int32_t dtype, const Shape &shape, int64_t width = 0) {
    all.push_back({name, {exact ? ATTNC_F64 : dtype, shape}, width});
  };
  int32_t dtype = inputs.options.dtype;
  add("output", dtype, inputs.outputShape(), inputs.vHeadDim);
  add("lse", ATTNC_F32, lseShapeOf(inputs.options, inputs.qkv[0].shape));
  if (!inputs.settings.wantsGradients())
    return;
  add("dq", dtype, inputs.qkv[0].shape, inputs.headDim);
  add("dk", dtype, inputs.qkv[1].shape, inputs.headDim);
  add("dv", dtype, inputs.qkv[2].shape, inputs.vHeadDim);
  for (const auto &[name, shape] : inputs.learned)
    add("d" + name, ATTNC_F32, shape);
}

PlacedCall::PlacedCall(Inputs &inputs, Place placeTensor)
    : inputs(inputs), place(std::move(placeTensor)) {
  Options options = inputs.withOperands(std::bind_front(&PlacedCall::tensor, this), values);
  call = options.call();
  call.q = tensor(inputs.qkv[0], inputs.order(0).isSwapped);
  call.k = tensor(inputs.qkv[1], inputs.order(1).isSwapped);
  call.v = tensor(inputs.qkv[2], inputs.order(1).isSwapped);
  call.dout = tensor(inputs.dOut, inputs.order(0).isSwapped);
  call.dlse = tensor(inputs.dLse);
  call.scale = &values.emplace_back(
      attnc_value{sizeof(attnc_value), nullptr, scaleOf(options, inputs.headDim)});
  for (Inputs::Value &binding : inputs.bindings)
    bindings.push_back(value(binding));
  call.bindings = bindings.data();
  call.binding_count = bindings.size();
}

std::vector<const attnc_tensor *> PlacedCall::addResults(Results &results) {
  std::array fields = {&call.out, &call.lse, &call.dq, &call.dk, &call.dv};
  std::vector<const attnc_tensor *> views;
  for (Results::Result &result : results.all) {
    size_t index = views.size();
    views.push_back(tensor(result.tensor, result.width > 0 && inputs.order().isSwapped));
    if (index < Results::kLearned)
      *fields[index] = views.back();
    else
      gradients.push_back({sizeof(attnc_value),
                           inputs.learned[index - Results::kLearned].first.c_str(), 0,
                           views.back()});
  }
  call.gradients = gradients.data();
  call.gradient_count = gradients.size();
  return views;
}

const attnc_tensor *PlacedCall::tensor(HostTensor &host, bool swapsRowsAndHeads) {
  if (host.dtype == 0)
    return nullptr;
  attnc_tensor &view = tensors.emplace_back(host.viewAt(place(host)));
  if (swapsRowsAndHeads) {
    std::swap(view.shape[1], view.shape[2]);
    std::swap(view.strides[1], view.strides[2]);
  }
  return &view;
}

attnc_value PlacedCall::value(Inputs::Value &from) {
  return {sizeof(attnc_value), from.name.c_str(), from.number, tensor(from.tensor)};
}

} // namespace attnc::command
