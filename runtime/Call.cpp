#include "runtime/Call.h"

#include "runtime/Dtype.h"
#include "runtime/Error.h"

#include <functional>
#include <span>

namespace attnc {
namespace {

using Purpose = Call::Purpose;

struct ShapeText {
  std::span<const int64_t> sizes;
};

std::ostream &operator<<(std::ostream &out, ShapeText shape) {
  out << '[';
  for (const int64_t &size : shape.sizes)
    out << (&size == shape.sizes.data() ? "" : ", ") << size;
  return out << ']';
}

class CallReader {
public:
  CallReader(Call &call, const Bundle &bundle, const attnc_call &raw, Purpose purpose,
             Direction direction)
      : call(call), problem(bundle.problem), declared(bundle.parameters), raw(raw),
        purpose(purpose), isBackward(direction == Direction::Backward) {}

  void read() {
    if (isBackward && !problem.backward)
      fail(ATTNC_UNSUPPORTED, "gradients need a bundle compiled with --backward");
    readMatrices();
    readSequences();
    readPositions();
    readBlockLists();
    readBindings();
    readScale();
    readDropout();
    readSplitting();
    call.gradients.resize(declared.size());
    if (isBackward && computes())
      readGradients();
    if (raw.plan)
      call.plan = readStruct(raw.plan, "plan");
    call[Quantity::WorkspaceAddress] = addressOf(raw.workspace);
    call.workspaceBytes = static_cast<int64_t>(std::min<size_t>(raw.workspace_bytes, INT64_MAX));
    call.stream = raw.stream;
  }

private:
  Call &call;
  const Problem &problem;
  const std::vector<Parameter> &declared;
  const attnc_call &raw;
  Purpose purpose;
  bool isBackward;
  /// The largest whole lengths that the host can see.
  int64_t wholeQ = 0, wholeKv = 0;
  std::vector<std::pair<std::string_view, int64_t>> namedSizes;

  bool computes() const { return purpose >= Purpose::Reference; }

  /// A rank of -1 accepts any.
  static Operand tensor(const attnc_tensor *from, const char *name, int32_t dtype, int32_t rank,
                        bool needsData) {
    attnc_tensor view = readStruct(from, name);
    require(view.dtype == dtype, name, " must be ", dtypeName(dtype), ", not ",
            dtypeName(view.dtype));
    require(view.rank >= 0 && view.rank <= 4, name, " has rank ", view.rank, "; the most is 4");
    ShapeText shape{{view.shape, static_cast<size_t>(view.rank)}};
    require(rank < 0 || view.rank == rank, name, " must have ", rank,
            " dimension(s), but its shape is ", shape);

    Operand operand{name, true, dtype, 0, addressOf(view.data), {1, 1, 1, 1}};
    int64_t bytes = dtypeBytes(dtype);
    for (int32_t i = 0; i < view.rank; ++i) {
      require(view.shape[i] >= 0, name, " has a negative size: ", shape);
      operand.sizes[i] = view.shape[i];
      if (view.shape[i] <= 1)
        continue;
      constexpr int64_t kFarthest = int64_t{1} << 56;
      int64_t reach = combine(Formula::Kind::Multiply, view.shape[i], view.strides[i]);
      require(reach > -kFarthest && reach < kFarthest, name, "'s strides overflow an address");
      operand.strides[i] = view.strides[i] * bytes;
    }
    if (needsData && !operand.isEmpty()) {
      require(view.data != nullptr, name, "'s data is NULL");
      require(operand.address % bytes == 0, name, "'s address must be a multiple of ", bytes,
              " bytes");
    }
    return operand;
  }

  Operand metadata(const attnc_tensor *from, const char *name, int32_t rank) const {
    return tensor(from, name, ATTNC_I32, rank, purpose > Purpose::Sizes);
  }

  //===-- Q, K, V and the results -------------------------------------------------------------===//

  Operand matrix(const attnc_tensor *from, const char *name, int32_t dtype, int64_t dim) const {
    require(from != nullptr, name, " is NULL");
    int32_t rank = readStruct(from, name).rank;
    if (rank == 3 && !problem.packed && raw.cu_seqlens_q)
      fail(ATTNC_UNSUPPORTED, "a packed batch needs a bundle compiled with --packed");
    Operand x = tensor(from, name, dtype, problem.packed ? 3 : 4, computes());
    if (problem.packed) {
      x.sizes = {1, x.sizes[1], x.sizes[0], x.sizes[2]};
      x.strides = {0, x.strides[1], x.strides[0], x.strides[2]};
    }
    require(x.sizes[3] == dim, name, "'s head size is ", x.sizes[3], ", but must be ", dim);
    for (int64_t size : x.sizes)
      require(size < kLengthLimit, name, " has a size of ", size, "; the limit is below 2^30");
    if (purpose != Purpose::Launch || x.isEmpty())
      return x;

    constexpr int64_t kAlignment = 16, kStrideLimit = int64_t{1} << 40;
    require(x.strides[3] == dtypeBytes(dtype), name, "'s last stride must be 1");
    require(x.address % kAlignment == 0, name, "'s address must be a multiple of 16 bytes");
    for (int64_t stride : std::span(x.strides).first<3>())
      require(stride % kAlignment == 0 && stride >= 0 && stride < kStrideLimit, name,
              "'s strides must be multiples of 16 bytes, from 0 to below 2^40, but one is ",
              stride);
    return x;
  }

  static void matchSizes(const Operand &x, const Operand &like) {
    constexpr std::array kNames = {"batch size", "head count", "length"};
    for (size_t i = 0; i < kNames.size(); ++i)
      require(x.sizes[i] == like.sizes[i], x.name, "'s ", kNames[i], " is ", x.sizes[i], ", but ",
              like.name, "'s is ", like.sizes[i]);
  }

  static Operand written(Operand x) {
    for (size_t i = 0; i < x.sizes.size() && !x.isEmpty(); ++i)
      require(x.sizes[i] == 1 || x.strides[i] != 0, x.name, " is written, so no stride may be 0");
    x.isWritten = true;
    return x;
  }

  int32_t resultType(int32_t dtype) const {
    return purpose == Purpose::Reference ? ATTNC_F64 : dtype;
  }

  /// A result, or its gradient, with a row for each of `like`'s.
  Operand matrixLike(Role like, const attnc_tensor *from, const char *name, int32_t dtype,
                     int64_t dim) const {
    Operand x = matrix(from, name, dtype, dim);
    matchSizes(x, call[like]);
    return x;
  }

  /// One number for each query.
  Operand rowValues(const attnc_tensor *from, const char *name, int32_t dtype) const {
    Operand x = tensor(from, name, dtype, problem.packed ? 2 : 3, true);
    if (problem.packed) {
      std::ranges::rotate(x.sizes, x.sizes.end() - 1);
      std::ranges::rotate(x.strides, x.strides.end() - 1);
    }
    matchSizes(x, call[Role::Q]);
    return x;
  }

  void readMatrices() {
    const Operand &q = call[Role::Q] = matrix(raw.q, "q", problem.dtype, problem.headDim);
    const Operand &k = call[Role::K] = matrix(raw.k, "k", problem.dtype, problem.headDim);
    require(k.sizes[0] == q.sizes[0], "k's batch size is ", k.sizes[0], ", but q's is ",
            q.sizes[0]);
    int64_t heads = call[Quantity::Heads] = q.sizes[1];
    int64_t kvHeads = call[Quantity::KvHeads] = k.sizes[1];
    require(kvHeads == 0 ? heads == 0 : heads % kvHeads == 0, "q's ", heads,
            " heads are not a multiple of k's ", kvHeads);
    if (raw.v || computes())
      call[Role::V] = matrixLike(Role::K, raw.v, "v", problem.dtype, problem.vHeadDim);
    require(!isBackward || heads > 0 || kvHeads == 0, "k has heads, but q has none");
    if (!computes() || (isBackward && purpose == Purpose::Reference))
      return;

    auto result = [&](const Operand &x) { return isBackward ? x : written(x); };
    call[Role::Out] =
        result(matrixLike(Role::Q, raw.out, "out", resultType(problem.dtype), problem.vHeadDim));
    if (raw.lse || isBackward)
      call[Role::Lse] = result(rowValues(raw.lse, "lse", resultType(ATTNC_F32)));
  }

  //===-- Lengths and positions ---------------------------------------------------------------===//

  void readSequences() {
    int64_t qRows = call[Role::Q].sizes[2], kvRows = call[Role::K].sizes[2];
    call[Quantity::Batch] = call[Role::Q].sizes[0];
    call[Quantity::QLen] = qRows;
    call[Quantity::KvLen] = kvRows;
    if (!problem.packed) {
      if (raw.cu_seqlens_q || raw.cu_seqlens_kv)
        fail(ATTNC_UNSUPPORTED, "cu_seqlens needs a bundle compiled with --packed");
      return;
    }
    const Operand &q = call[Role::QStarts] = metadata(raw.cu_seqlens_q, "cu_seqlens_q", 1);
    const Operand &kv = call[Role::KvStarts] = metadata(raw.cu_seqlens_kv, "cu_seqlens_kv", 1);
    require(q.sizes[0] == kv.sizes[0] && q.sizes[0] > 0 && q.sizes[0] < kLengthLimit,
            "cu_seqlens_q and cu_seqlens_kv must both have batch + 1 entries, but have ",
            q.sizes[0], " and ", kv.sizes[0]);
    require(raw.max_q_len >= 0 && raw.max_kv_len >= 0,
            "max_q_len and max_kv_len cannot be negative");
    call[Quantity::Batch] = q.sizes[0] - 1;
    call[Quantity::QLen] = raw.max_q_len ? std::min(raw.max_q_len, qRows) : qRows;
    call[Quantity::KvLen] = raw.max_kv_len ? std::min(raw.max_kv_len, kvRows) : kvRows;
  }

  /// Whether it is a number that the host can see.
  bool position(Role role, const attnc_value *from, const char *name) {
    if (!from)
      return false;
    attnc_value value = readStruct(from, name);
    Operand &x = call[role];
    if (value.tensor) {
      x = metadata(value.tensor, name, -1);
      bool fits = x.sizes[0] == 1 || x.sizes[0] == call[Quantity::Batch];
      require(fits && readStruct(value.tensor, name).rank <= 1, name,
              " must be one integer, or one for each of the ", call[Quantity::Batch], " sequences");
      return false;
    }
    require(value.number >= 0 && value.number < kLengthLimit &&
                value.number == std::floor(value.number),
            name, " must be an integer from 0 to below 2^30, not ", value.number);
    x = {name, true, ATTNC_I32, static_cast<int64_t>(value.number)};
    return true;
  }

  int64_t wholeLength(int64_t length, Role offset, Role whole, bool wholeIsKnown) const {
    int64_t start = call[offset].number;
    require(start + length < kLengthLimit, call[offset].name, " plus the length is ",
            start + length, "; the limit is below 2^30");
    if (!wholeIsKnown)
      return start + length;
    // The lengths of a packed batch are only bounds.
    require(problem.packed || call[whole].number >= start + length, call[whole].name, " is ",
            call[whole].number, ", but the chunk ends at ", start + length);
    return call[whole].number;
  }

  void readPositions() {
    require(!raw.align_end || (!raw.q_offset && !raw.q_whole_len),
            "align=end sets q_offset and q_whole_len itself");
    call[Quantity::AlignEnd] = raw.align_end ? 1 : 0;
    position(Role::QOffset, raw.q_offset, "q_offset");
    position(Role::KvOffset, raw.kv_offset, "kv_offset");
    bool qIsKnown = position(Role::QWhole, raw.q_whole_len, "q_whole_len");
    bool kvIsKnown = position(Role::KvWhole, raw.kv_whole_len, "kv_whole_len");
    wholeKv = wholeLength(call[Quantity::KvLen], Role::KvOffset, Role::KvWhole, kvIsKnown);
    wholeQ = raw.align_end
                 ? wholeKv
                 : wholeLength(call[Quantity::QLen], Role::QOffset, Role::QWhole, qIsKnown);
  }

  //===-- Block lists -------------------------------------------------------------------------===//

  void readList(Role countsRole, const attnc_tensor *rawCounts, const char *countsName,
                Role indicesRole, const attnc_tensor *rawIndices, const char *indicesName) {
    if (!rawCounts && !rawIndices)
      return;
    if (problem.listBlockQ == 0)
      fail(ATTNC_UNSUPPORTED, "block lists need a bundle compiled with --block-lists");
    const Operand &counts = call[countsRole] = metadata(rawCounts, countsName, 3);
    const Operand &indices = call[indicesRole] = metadata(rawIndices, indicesName, 4);
    int64_t blocks = (call[Quantity::QLen] + problem.listBlockQ - 1) / problem.listBlockQ;
    std::array wanted = {call[Quantity::Batch], call[Quantity::Heads], blocks};
    for (const Operand *x : {&counts, &indices}) {
      bool fits = (x->sizes[0] == 1 || x->sizes[0] >= wanted[0]) &&
                  (x->sizes[1] == 1 || x->sizes[1] == wanted[1]) && x->sizes[2] >= blocks;
      require(fits && x->sizes[3] < kLengthLimit, x->name, " must start with the sizes ",
              ShapeText{wanted}, " (batch or 1, heads or 1, query blocks), not ",
              ShapeText{std::span(x->sizes).first<3>()});
    }
  }

  void readBlockLists() {
    readList(Role::PartialCounts, raw.partial_counts, "partial_counts", Role::PartialIndices,
             raw.partial_indices, "partial_indices");
    readList(Role::FullCounts, raw.full_counts, "full_counts", Role::FullIndices, raw.full_indices,
             "full_indices");
    require(problem.listBlockQ == 0 || raw.partial_counts || raw.full_counts,
            "this bundle was compiled with --block-lists, but the call has none");
  }

  //===-- The program's parameters ------------------------------------------------------------===//

  static Operand number(const Parameter &parameter, double value) {
    const char *name = parameter.name.c_str();
    if (parameter.dtype == ATTNC_F32)
      return {name, true, ATTNC_F32, std::bit_cast<int32_t>(static_cast<float>(value))};
    if (parameter.dtype == ATTNC_BOOL)
      require(value == 0 || value == 1, "'", name, "' is a bool, and cannot be ", value);
    require(value >= INT32_MIN && value <= INT32_MAX && value == std::floor(value), "'", name,
            "' is an i32, and cannot be ", value);
    return {name, true, parameter.dtype, static_cast<int64_t>(value)};
  }

  void checkSize(const Parameter &parameter, size_t dimension, int64_t size) {
    const auto &[name, constant] = parameter.sizes[dimension];
    bool atLeast = name == "batch" || name == "q_len" || name == "kv_len";
    int64_t wanted = constant;
    if (atLeast) {
      wanted = name == "batch" ? call[Quantity::Batch] : name == "q_len" ? wholeQ : wholeKv;
    } else if (name == "heads" || name == "kv_heads") {
      wanted = call[name == "heads" ? Quantity::Heads : Quantity::KvHeads];
    } else if (!name.empty()) {
      auto known =
          std::ranges::find_if(namedSizes, [&](auto &entry) { return entry.first == name; });
      wanted =
          known == namedSizes.end() ? namedSizes.emplace_back(name, size).second : known->second;
    }
    require(atLeast ? size >= wanted : size == wanted, "dimension ", dimension, " of '",
            parameter.name, "' has size ", size, ", but must be ", atLeast ? "at least " : "", name,
            name.empty() ? "" : " = ", wanted);
  }

  Operand bound(const Parameter &parameter, const attnc_value &value) {
    const char *name = parameter.name.c_str();
    bool isScalar = parameter.sizes.empty();
    if (!value.tensor) {
      require(isScalar, "'", name, "' is a tensor, but was given a number");
      return number(parameter, value.number);
    }
    auto rank = static_cast<int32_t>(parameter.sizes.size());
    Operand x =
        tensor(value.tensor, name, parameter.dtype, isScalar ? -1 : rank, purpose > Purpose::Sizes);
    require(!isScalar || std::ranges::count(x.sizes, 1) == 4, "'", name,
            "' is a scalar, but was given a tensor that does not have one element");
    for (size_t i = 0; i < parameter.sizes.size(); ++i)
      checkSize(parameter, i, x.sizes[i]);
    return x;
  }

  /// Fills the slot of the parameter that each of a list of values names.
  void readNamed(const attnc_value *next, size_t count, const char *what,
                 std::vector<Operand> &slots,
                 const std::function<Operand(size_t, const attnc_value &)> &read) const {
    for (size_t i = 0; i < count; ++i) {
      attnc_value value = readStruct(next, what);
      next = reinterpret_cast<const attnc_value *>(pointerTo(addressOf(next)) + value.struct_size);
      require(value.name != nullptr, what, "'s name is NULL");
      auto found = std::ranges::find(declared, value.name, &Parameter::name);
      if (found == declared.end())
        fail(ATTNC_INVALID_ARGUMENT, noSuchParameter(declared, value.name));
      size_t index = found - declared.begin();
      require(!slots[index].given, "'", value.name, "' is bound twice");
      slots[index] = read(index, value);
    }
  }

  void readBindings() {
    call.parameters.resize(declared.size());
    readNamed(
        raw.bindings, raw.binding_count, "a binding", call.parameters,
        [&](size_t index, const attnc_value &value) { return bound(declared[index], value); });
    for (size_t i = 0; i < declared.size(); ++i) {
      const Parameter &parameter = declared[i];
      if (!call.parameters[i].given && parameter.hasDefault)
        call.parameters[i] = number(parameter, parameter.fallback);
      bool sizesWorkspace = isBackward && parameter.learned && !parameter.sizes.empty();
      bool needed = computes() || (purpose == Purpose::Plan && parameter.inMask) ||
                    (purpose == Purpose::Sizes && sizesWorkspace);
      require(call.parameters[i].given || !needed,
              parameter.sizes.empty() ? "scalar '" : "tensor '", parameter.name, "' is not bound");
    }
  }

  void readScale() {
    call.scale = 1 / std::sqrt(problem.headDim);
    if (raw.scale) {
      attnc_value value = readStruct(raw.scale, "scale");
      require(!value.tensor, "scale goes by value");
      call.scale = value.number;
    }
    auto rounded = static_cast<float>(call.scale);
    require(std::isfinite(rounded), "scale must be finite in fp32, not ", call.scale);
    call[Quantity::ScaleBits] = std::bit_cast<int32_t>(rounded);
  }

  //===-- Training ----------------------------------------------------------------------------===//

  void readDropout() {
    call.dropout = raw.dropout;
    require(raw.dropout >= 0 && raw.dropout < 1, "dropout must be from 0 to below 1, not ",
            raw.dropout);
    if (raw.dropout > 0 && !problem.dropout)
      fail(ATTNC_UNSUPPORTED, "dropout needs a bundle compiled with --dropout");
    call[Quantity::DropoutThreshold] = static_cast<int64_t>(std::ldexp(raw.dropout, 32));
    call[Quantity::DropoutScaleBits] =
        std::bit_cast<int32_t>(static_cast<float>(1 / (1 - raw.dropout)));
    call[Quantity::DropoutSeed] = std::bit_cast<int64_t>(raw.dropout_seed);
    call[Quantity::DropoutOffset] = std::bit_cast<int64_t>(raw.dropout_offset);
    if (!raw.dropout_state)
      return;
    const Operand &state = call[Role::DropoutState] =
        tensor(raw.dropout_state, "dropout_state", ATTNC_I64, 1, computes());
    require(state.sizes[0] == 2, "dropout_state must hold a seed and an offset, but has ",
            state.sizes[0], " elements");
  }

  void readSplitting() {
    constexpr int32_t kMostSplits = 1024;
    require(raw.splits >= 0 && raw.splits <= kMostSplits, "splits must be from 1 to ",
            withCommas(kMostSplits), ", not ", raw.splits);
    call[Quantity::Splits] = raw.splits;
    require(raw.stored_tile_cap >= 0, "stored_tile_cap cannot be negative");
    call[Quantity::StoredTileCap] = raw.stored_tile_cap ? raw.stored_tile_cap : int64_t{1} << 30;
  }

  Operand gradientOf(size_t index, const attnc_value &value) const {
    const Parameter &parameter = declared[index];
    const char *name = parameter.name.c_str();
    if (!parameter.learned)
      fail(ATTNC_UNSUPPORTED, "the gradient of '", name, "' needs a bundle compiled with --grad ",
           name);
    try {
      Operand x = tensor(value.tensor, "it", resultType(ATTNC_F32), -1, true);
      std::array<int64_t, 4> wanted = {1, 1, 1, 1};
      std::copy_n(call.parameters[index].sizes.begin(), parameter.sizes.size(), wanted.begin());
      require(x.sizes == wanted, "it must have the shape ",
              ShapeText{{wanted.data(), parameter.sizes.size()}});
      x = written(x);
      x.name = name;
      return x;
    } catch (const Error &error) {
      fail(error.status, "the gradient of '", name, "': ", error.what());
    }
  }

  void readGradients() {
    int32_t dtype = resultType(problem.dtype);
    call[Role::DOut] = matrixLike(Role::Q, raw.dout, "dout", problem.dtype, problem.vHeadDim);
    if (raw.dlse)
      call[Role::DLse] = rowValues(raw.dlse, "dlse", ATTNC_F32);
    call[Role::DQ] = written(matrixLike(Role::Q, raw.dq, "dq", dtype, problem.headDim));
    call[Role::DK] = written(matrixLike(Role::K, raw.dk, "dk", dtype, problem.headDim));
    call[Role::DV] = written(matrixLike(Role::K, raw.dv, "dv", dtype, problem.vHeadDim));
    readNamed(raw.gradients, raw.gradient_count, "a gradient", call.gradients,
              [&](size_t index, const attnc_value &value) { return gradientOf(index, value); });
    for (size_t i = 0; i < declared.size(); ++i)
      require(call.gradients[i].given || !declared[i].learned, "'", declared[i].name,
              "' is learned, but the call has no tensor for its gradient");
  }
};

} // namespace

int64_t Operand::field(int64_t index) const {
  constexpr auto kSize = static_cast<int64_t>(Field::Size);
  constexpr auto kStride = static_cast<int64_t>(Field::Stride);
  if (index < kSize)
    return std::array<int64_t, kSize>{given ? 1 : 0, number, address}[index];
  return index < kStride ? sizes[index - kSize] : strides[index - kStride];
}

Call::Call(const Bundle &bundle, const attnc_call *call, Purpose purpose, Direction direction) {
  CallReader(*this, bundle, readStruct(call, "call"), purpose, direction).read();
}

std::vector<int64_t> Call::evaluate(const std::vector<Formula> &formulas) const {
  std::vector<int64_t> values;
  values.reserve(formulas.size());
  for (auto [kind, a, b] : formulas) {
    switch (kind) {
    case Formula::Kind::Constant:
      values.push_back(a);
      break;
    case Formula::Kind::Quantity:
      values.push_back(quantities[a]);
      break;
    case Formula::Kind::Role:
      values.push_back(roles[a].field(b));
      break;
    case Formula::Kind::Parameter:
      values.push_back(parameters[a].field(b));
      break;
    case Formula::Kind::Gradient:
      values.push_back(gradients[a].field(b));
      break;
    default:
      values.push_back(combine(kind, values[a], values[b]));
    }
  }
  return values;
}

} // namespace attnc
