#include "tools/attnc/Inputs.h"

#include "runtime/File.h"
#include "runtime/Rounding.h"
#include "tools/attnc/Npy.h"

#include <filesystem>
#include <numeric>
#include <utility>

namespace attnc::command {
namespace {

std::optional<double> numberIn(const std::string &text) {
  if (text == "true" || text == "True" || text == "false" || text == "False")
    return text.ends_with("rue") ? 1 : 0;
  char *end = nullptr;
  double number = std::strtod(text.c_str(), &end);
  return !text.empty() && *end == '\0' ? std::optional(number) : std::nullopt;
}

/// A parameter's floats, which must survive their rounding.
HostTensor decodeRounded(std::string_view bytes, int32_t dtype, const std::string &name,
                         const std::string &path) {
  constexpr double kLargestBf16 = 0x1.FEp127;
  HostTensor tensor = decodeNpy(bytes, dtype, path), wide = decodeNpy(bytes, ATTNC_F64, path);
  std::vector<double> values(wide.size());
  for (int64_t i = 0; i < wide.size(); ++i) {
    values[i] = wide.floatAt(i);
    // A mask of fp32's lowest number must stay finite.
    if (dtype == ATTNC_BF16 && std::isfinite(roundTo(ATTNC_F32, values[i]))) {
      values[i] = std::clamp(values[i], -kLargestBf16, kLargestBf16);
      storeFloat(dtype, tensor.at(i), values[i]);
    }
  }
  requireOrdinaryRounding(name, dtype, values);
  return tensor;
}

Inputs::Value valueFrom(const std::string &name, const std::string &text, int32_t dtype) {
  if (std::optional<double> number = numberIn(text))
    return {name, *number};
  std::error_code error;
  require(text.ends_with(".npy") || std::filesystem::exists(text, error), "'", text,
          "', given for '", name, "', is neither a number nor a .npy file");
  // `readNpy` refuses a device, which has no end.
  if (dtype > ATTNC_F32 || std::filesystem::is_character_file(text, error))
    return {name, 0, readNpy(text, dtype)};
  return {name, 0, decodeRounded(readFile(text), dtype, name, text)};
}

constexpr std::array<std::string_view, 2> kStarts = {"cu_seqlens_q", "cu_seqlens_kv"};

} // namespace

Inputs::Inputs(const Settings &settings, const Options &ofProgram, bool needsData)
    : settings(settings), options(ofProgram), generator(settings.seed) {
  if (!settings.q.empty()) {
    std::array paths = {settings.q, settings.k, settings.v};
    for (size_t i = 0; i < qkv.size(); ++i) {
      qkv[i] = readFloats(paths[i], i == 0 ? options.q_dtype : options.kv_dtype);
      order(i).check(paths[i], qkv[i].shape);
    }
  } else if (!settings.shape.empty()) {
    shapeRandomMatrices();
  } else {
    throw UsageError("give --shape B,H,Q,KV,D, or --q, --k and --v");
  }
  std::array<Shape, 3> unpadded = {qkv[0].shape, qkv[1].shape, qkv[2].shape};
  headDim = qkv[0].shape.back();
  vHeadDim = qkv[2].shape.back();
  for (HostTensor &matrix : qkv) {
    if (settings.q.empty())
      matrix.shape.back() = padded(matrix.shape.back());
    else if (matrix.shape.back() % 8 != 0)
      matrix = matrix.withWidth(padded(matrix.shape.back()));
  }
  if (settings.q.empty() && needsData)
    redraw();
  else if (!settings.dOut.empty())
    readGradients();
  else
    drawGradient();

  readOperands();
  options.max_q_len = std::max<int64_t>(longest(0), 1);
  options.max_kv_len = std::max<int64_t>(longest(1), 1);
  // The choice reads the shapes of operands too.
  std::deque<attnc_tensor> views;
  std::deque<attnc_value> values;
  auto view = [&](HostTensor &tensor, bool) {
    return tensor.dtype ? &views.emplace_back(tensor.viewAt(tensor.bytes.data())) : nullptr;
  };
  kernel = chooseKernel(withOperands(view, values), unpadded[0], unpadded[1], unpadded[2]);
}

Options Inputs::withOperands(const Describe &describe, std::deque<attnc_value> &values) {
  Options whole = options;
  for (auto &[name, operand] : operands) {
    const Option &option = optionNamed(name);
    const attnc_tensor *tensor =
        describe(operand.tensor, isForEachToken(name) && order(1).isSwapped);
    if (option.kind == Option::Kind::Value)
      option.setValue(whole,
                      &values.emplace_back(attnc_value{sizeof(attnc_value), operand.name.c_str(),
                                                       operand.number, tensor}));
    else
      option.setTensor(whole, tensor);
  }
  return whole;
}

bool Inputs::isForEachToken(std::string_view operand) const {
  return (operand == "k_scale" || operand == "v_scale") && operands.contains(operand) &&
         operands.at(operand).tensor.shape.size() == 3;
}

void Inputs::shapeRandomMatrices() {
  const std::vector<int64_t> &s = settings.shape;
  int64_t kvHeads = settings.kvHeads.value_or(s[1]);
  std::array<Shape, 3> shapes = {{{s[0], s[1], s[2], s[4]},
                                  {s[0], kvHeads, s[3], s[4]},
                                  {s[0], kvHeads, s[3], settings.vHeadDim.value_or(s[4])}}};
  for (size_t i = 0; i < qkv.size(); ++i) {
    for (int64_t size : shapes[i])
      require(size >= 0 && size < 1 << 30, "a size of ", size,
              " is outside the limit of 0 to below 2^30");
    if (i > 0 && isPaged())
      shapes[i] = {s[0] * ((s[3] + settings.pageSize - 1) / settings.pageSize), kvHeads,
                   settings.pageSize, shapes[i][3]};
    if (order(i).rows == 1)
      std::swap(shapes[i][1], shapes[i][2]);
    qkv[i].dtype = i == 0 ? options.q_dtype : options.kv_dtype;
    qkv[i].shape = shapes[i];
  }
}

void Inputs::readOperands() {
  for (const auto &[name, text] : settings.operands) {
    const Option &option = optionNamed(name);
    std::string flag = option.spelled(Spelling::Flag);
    operands[name] = option.kind == Option::Kind::Value
                         ? valueFrom(flag, text, option.dtype)
                         : Value{flag, 0, readNpy(text, option.dtype)};
  }
  for (size_t side : {0, 1})
    if (operands.contains(kStarts[side]))
      checkStarts(side);
  require(!operands.contains(kStarts[1]) || starts(0).size() == starts(1).size(),
          "cu_seqlens_q and cu_seqlens_kv must both have batch + 1 entries");
  if (settings.pageSize > 0)
    drawPages();
  else if (isPaged())
    checkPages();
}

const HostTensor &Inputs::starts(size_t side) const { return operands.at(kStarts[side]).tensor; }

void Inputs::redraw() {
  for (size_t i = 0; i < qkv.size(); ++i) {
    Shape shape = qkv[i].shape;
    int64_t width = std::exchange(shape.back(), i == 2 ? vHeadDim : headDim);
    qkv[i] = HostTensor::random(qkv[i].dtype, shape, generator).withWidth(width);
  }
  drawGradient();
}

void Inputs::drawGradient() {
  if (!settings.wantsGradients())
    return;
  Shape shape = outputShape();
  shape.back() = vHeadDim;
  dOut = HostTensor::random(options.dtype, shape, generator).withWidth(padded(vHeadDim));
}

void Inputs::readGradients() {
  Shape shape = outputShape();
  shape.back() = vHeadDim;
  dOut = readFloats(settings.dOut, options.dtype);
  require(dOut.shape == shape, settings.dOut, " has shape ", textOf(dOut.shape),
          ", but the output's is ", textOf(shape));
  dOut = dOut.withWidth(padded(vHeadDim));
  if (!settings.dLse.empty())
    dLse = readFloats(settings.dLse, ATTNC_F32);
}

void Inputs::checkStarts(size_t side) const {
  const HostTensor &table = starts(side);
  const std::string &path = settings.operands.at(kStarts[side]);
  require(table.shape.size() == 1 && table.size() > 0, path, " has shape ", textOf(table.shape),
          ", but must list batch + 1 row numbers");
  int64_t rows = qkv[side].shape[0];
  require(table.intAt(0) == 0 && table.intAt(table.size() - 1) <= rows, path, " runs from ",
          table.intAt(0), " to ", table.intAt(table.size() - 1),
          ", but must run from 0 to at most the ", rows, " rows");
  for (int64_t i = 1; i < table.size(); ++i)
    require(table.intAt(i) >= table.intAt(i - 1), path, " decreases at entry ", i);
}

void Inputs::checkPages() const {
  const HostTensor &pageTable = operands.at("page_table").tensor,
                   &kvLens = operands.at("kv_lens").tensor;
  const std::string &tablePath = settings.operands.at("page_table"),
                    &lengthsPath = settings.operands.at("kv_lens");
  require(pageTable.shape.size() == 2 && pageTable.shape[0] == batch(), tablePath, " has shape ",
          textOf(pageTable.shape), ", but must have a row of pages for each of ", batch(),
          " sequences");
  require(kvLens.shape == Shape{batch()}, lengthsPath, " has shape ", textOf(kvLens.shape),
          ", but must list the lengths of ", batch(), " sequences");
  int64_t room = elementsOf({pageTable.shape[1], qkv[1].shape[order(1).rows]});
  for (int64_t sequence = 0; sequence < batch(); ++sequence)
    require(kvLens.intAt(sequence) >= 0 && kvLens.intAt(sequence) <= room, lengthsPath,
            " gives sequence ", sequence, " a length of ", kvLens.intAt(sequence),
            ", but its pages hold 0 to ", room);
}

void Inputs::drawPages() {
  HostTensor &pageTable = operands["page_table"].tensor, &kvLens = operands["kv_lens"].tensor;
  pageTable = {ATTNC_I32, {batch(), qkv[1].shape[0] / std::max<int64_t>(batch(), 1)}};
  kvLens = {ATTNC_I32, {batch()}};
  std::vector<int32_t> pages(pageTable.size());
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, generator);
  for (int64_t i = 0; i < pageTable.size(); ++i)
    pageTable.setInteger(i, pages[i]);
  for (int64_t sequence = 0; sequence < batch(); ++sequence)
    kvLens.setInteger(sequence, settings.shape[3]);
}

int64_t Inputs::length(size_t side, int64_t sequence) const {
  if (side > 0 && isPaged())
    return operands.at("kv_lens").tensor.intAt(sequence);
  if (!isPacked())
    return qkv[side].shape[order().rows];
  return starts(side).intAt(sequence + 1) - starts(side).intAt(sequence);
}

int64_t Inputs::longest(size_t side) const {
  if (!isPacked() && (side == 0 || !isPaged()))
    return length(side, 0);
  int64_t most = 0;
  for (int64_t sequence = 0; sequence < batch(); ++sequence)
    most = std::max(most, length(side, sequence));
  return most;
}

Shape Inputs::outputShape() const {
  Shape shape = qkv[0].shape;
  shape.back() = padded(vHeadDim);
  return shape;
}

HostTensor Inputs::randomFor(const attnc_parameter &parameter) {
  int64_t qLen = longest(options.align_end ? 1 : 0);
  std::array<std::pair<std::string_view, int64_t>, 5> known = {{{"batch", batch()},
                                                                {"heads", heads()},
                                                                {"kv_heads", heads(1)},
                                                                {"q_len", qLen},
                                                                {"kv_len", longest(1)}}};
  Shape shape(parameter.sizes, parameter.sizes + parameter.rank);
  for (size_t i = 0; i < shape.size(); ++i) {
    const char *name = parameter.size_names[i];
    if (!name)
      continue;
    const auto *found =
        std::ranges::find_if(known, [&](auto &entry) { return entry.first == name; });
    require(found != known.end(), "'", parameter.name,
            "' cannot be random, since only a file can say its size ", name);
    shape[i] = found->second;
  }
  return HostTensor::random(parameter.dtype, shape, generator);
}

void Inputs::bind(const std::vector<attnc_parameter> &parameters) {
  for (const std::string &binding : settings.bindings) {
    size_t equals = binding.find('=');
    if (equals == std::string::npos)
      throw UsageError("--bind takes NAME=VALUE or NAME=FILE.npy, not '" + binding + "'");
    std::string name = binding.substr(0, equals), text = binding.substr(equals + 1);
    auto found =
        std::ranges::find_if(parameters, [&](auto &parameter) { return parameter.name == name; });
    if (found == parameters.end())
      bindings.push_back({name}); // the runtime's refusal lists the names that there are
    else if (text == "random")
      bindings.push_back({name, 0, randomFor(*found)});
    else
      bindings.push_back(valueFrom(name, text, found->dtype));
  }
  for (const attnc_parameter &parameter : parameters) {
    if (!parameter.learned || !settings.wantsGradients())
      continue;
    auto bound = std::ranges::find(bindings, parameter.name, &Value::name);
    learned.emplace_back(parameter.name, parameter.rank > 0 && bound != bindings.end()
                                             ? bound->tensor.shape
                                             : Shape());
  }
}

} // namespace attnc::command
