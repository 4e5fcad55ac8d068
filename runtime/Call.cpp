#include "runtime/Call.h"

#include "runtime/Dtype.h"
#include "runtime/Error.h"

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
  CallReader(Call &call, const Bundle &bundle, const attnc_call &raw, Purpose purpose)
      : call(call), problem(bundle.problem), declared(bundle.parameters), raw(raw),
        purpose(purpose) {}

  void read() {
    readMatrices();
    readSequences();
    readPositions();
    readBlockLists();
    readBindings();
    readScale();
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
    return tensor(from, name, ATTNC_I32, rank, purpose != Purpose::Sizes);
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
    if (purpose != Purpose::Forward || x.isEmpty())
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

  static void checkWritable(const Operand &x) {
    for (size_t i = 0; i < x.sizes.size() && !x.isEmpty(); ++i)
      require(x.sizes[i] == 1 || x.strides[i] != 0, x.name, " is written, so no stride may be 0");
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
      matchSizes(call[Role::V] = matrix(raw.v, "v", problem.dtype, problem.vHeadDim), k);
    if (!computes())
      return;

    bool exact = purpose == Purpose::Reference;
    call[Role::Out] = matrix(raw.out, "out", exact ? ATTNC_F64 : problem.dtype, problem.vHeadDim);
    matchSizes(call[Role::Out], q);
    checkWritable(call[Role::Out]);
    if (!raw.lse)
      return;
    Operand &lse = call[Role::Lse] =
        tensor(raw.lse, "lse", exact ? ATTNC_F64 : ATTNC_F32, problem.packed ? 2 : 3, true);
    if (problem.packed) {
      std::ranges::rotate(lse.sizes, lse.sizes.end() - 1);
      std::ranges::rotate(lse.strides, lse.strides.end() - 1);
    }
    matchSizes(lse, q);
    checkWritable(lse);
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
    Operand x = tensor(value.tensor, name, parameter.dtype, isScalar ? -1 : rank,
                       purpose != Purpose::Sizes);
    require(!isScalar || std::ranges::count(x.sizes, 1) == 4, "'", name,
            "' is a scalar, but was given a tensor that does not have one element");
    for (size_t i = 0; i < parameter.sizes.size(); ++i)
      checkSize(parameter, i, x.sizes[i]);
    return x;
  }

  void readBindings() {
    call.parameters.resize(declared.size());
    const attnc_value *next = raw.bindings;
    for (size_t i = 0; i < raw.binding_count; ++i) {
      attnc_value value = readStruct(next, "a binding");
      next = reinterpret_cast<const attnc_value *>(pointerTo(addressOf(next)) + value.struct_size);
      require(value.name != nullptr, "a binding's name is NULL");
      auto found = std::ranges::find(declared, value.name, &Parameter::name);
      if (found == declared.end()) {
        std::string known;
        for (const Parameter &parameter : declared)
          known += (known.empty() ? "; it has " : ", ") + parameter.name;
        fail(ATTNC_INVALID_ARGUMENT, "the program has no parameter '", value.name, "'", known);
      }
      Operand &slot = call.parameters[found - declared.begin()];
      require(!slot.given, "'", value.name, "' is bound twice");
      slot = bound(*found, value);
    }
    for (size_t i = 0; i < declared.size(); ++i) {
      const Parameter &parameter = declared[i];
      if (!call.parameters[i].given && parameter.hasDefault)
        call.parameters[i] = number(parameter, parameter.fallback);
      bool needed = computes() || (purpose == Purpose::Plan && parameter.inMask);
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
};

} // namespace

int64_t Operand::field(int64_t index) const {
  constexpr auto kSize = static_cast<int64_t>(Field::Size);
  constexpr auto kStride = static_cast<int64_t>(Field::Stride);
  if (index < kSize)
    return std::array<int64_t, kSize>{given ? 1 : 0, number, address}[index];
  return index < kStride ? sizes[index - kSize] : strides[index - kStride];
}

Call::Call(const Bundle &bundle, const attnc_call *call, Purpose purpose) {
  CallReader(*this, bundle, readStruct(call, "call"), purpose).read();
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
    default:
      values.push_back(combine(kind, values[a], values[b]));
    }
  }
  return values;
}

} // namespace attnc
