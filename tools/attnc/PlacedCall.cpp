#include "tools/attnc/PlacedCall.h"

#include <cmath>

namespace attnc::driver {

Results::Results(const Inputs &inputs, bool exact) {
  auto add = [&](const std::string &name, int32_t dtype, const Shape &shape, int64_t width = 0) {
    all.push_back({name, {exact ? ATTNC_F64 : dtype, shape}, width});
  };
  int32_t dtype = inputs.dtype;
  add("output", dtype, inputs.outputShape(), inputs.vHeadDim);
  add("lse", ATTNC_F32, inputs.lseShape());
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
  call.q = tensor(inputs.qkv[0], inputs.isSequenceMajor());
  // The runtime takes pages with their rows first, and other keys with their heads first.
  call.k = tensor(inputs.qkv[1], inputs.isSequenceMajor(1) != inputs.isPaged());
  call.v = tensor(inputs.qkv[2], inputs.isSequenceMajor(1) != inputs.isPaged());
  call.page_table = tensor(inputs.pageTable);
  call.kv_lens = tensor(inputs.kvLens);
  call.split_size = inputs.settings.splitSize;
  call.omit_sink = inputs.settings.omitsSink;
  double scale = inputs.settings.scale.value_or(1 / std::sqrt(inputs.headDim));
  call.scale = &values.emplace_back(attnc_value{sizeof(attnc_value), nullptr, scale});
  for (Inputs::Value &binding : inputs.bindings)
    bindings.push_back(value(binding));
  call.bindings = bindings.data();
  call.binding_count = bindings.size();
  call.align_end = inputs.settings.align == "end";
  call.cu_seqlens_q = tensor(inputs.starts[0]);
  call.cu_seqlens_kv = tensor(inputs.starts[1]);
  call.max_q_len = std::max<int64_t>(inputs.longest(0), 1);
  call.max_kv_len = std::max<int64_t>(inputs.longest(1), 1);
  call.dropout = inputs.settings.dropout.value_or(0);
  call.dropout_seed = inputs.settings.dropoutSeed;
  call.dropout_offset = inputs.settings.dropoutOffset;
  call.dout = tensor(inputs.dOut, inputs.isSequenceMajor());
  call.dlse = tensor(inputs.dLse);
  call.splits = inputs.settings.splits;
  call.stored_tile_cap = inputs.settings.storedTileCap;

  std::array positions = {&call.q_offset, &call.kv_offset, &call.q_whole_len, &call.kv_whole_len};
  std::array lists = {&call.partial_counts, &call.partial_indices, &call.full_counts,
                      &call.full_indices};
  for (size_t i = 0; i < positions.size(); ++i) {
    if (std::optional<Inputs::Value> &position = inputs.positions[i])
      *positions[i] = &values.emplace_back(value(*position));
    *lists[i] = tensor(inputs.lists[i]);
  }
  std::array scales = {&call.q_scale, &call.k_scale, &call.v_scale};
  for (size_t i = 0; i < scales.size(); ++i)
    if (std::optional<Inputs::Value> &given = inputs.scales[i])
      *scales[i] = &values.emplace_back(value(*given));
}

std::vector<const attnc_tensor *> PlacedCall::addResults(Results &results) {
  std::array fields = {&call.out, &call.lse, &call.dq, &call.dk, &call.dv};
  std::vector<const attnc_tensor *> views;
  for (Results::Result &result : results.all) {
    size_t index = views.size();
    views.push_back(tensor(result.tensor, result.width > 0 && inputs.isSequenceMajor()));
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

} // namespace attnc::driver
