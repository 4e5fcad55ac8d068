#include "runtime/Call.h"

#include "runtime/Bindings.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "runtime/Pooling.h"
#include "runtime/ScaledRow.h"

#include <span>

namespace attnc {
namespace {

using Purpose = Call::Purpose;

class CallReader {
public:
  CallReader(Call &call, const Bundle &bundle, const attnc_call &raw, Purpose purpose,
             Direction direction)
      : call(call), bundle(bundle), problem(bundle.problem), version(bundle.version),
        declared(bundle.parameters), raw(raw), purpose(purpose), direction(direction),
        isBackward(direction == Direction::Backward) {}

  void read() {
    if (isBackward && !problem.backward)
      fail(ATTNC_UNSUPPORTED, "gradients need a bundle compiled with --backward");
    if (direction == Direction::Statistics && !problem.statistics)
      fail(ATTNC_UNSUPPORTED, "statistics need a bundle compiled with --statistics");
    if (direction == Direction::Tangents && !problem.tangents)
      fail(ATTNC_UNSUPPORTED, "tangents need a bundle compiled with --tangents");
    readMatrices();
    readSequences();
    readPages();
    readPositions();
    readBlockLists();
    readBindings(call, declared, raw, {purpose, isBackward, wholeQ, wholeKv});
    readScale();
    readMatrixScale(Role::QScale, raw.q_scale, "q_scale", Role::Q);
    readMatrixScale(Role::KScale, raw.k_scale, "k_scale", Role::K);
    if (direction != Direction::Statistics)
      readMatrixScale(Role::VScale, raw.v_scale, "v_scale", Role::K);
    readDropout();
    readSplitting();
    call.gradients.resize(declared.size());
    if ((isBackward || direction == Direction::Tangents) && computes())
      readDerivatives();
    if (direction == Direction::Statistics)
      readStatistics();
    if (raw.plan && direction < Direction::Statistics)
      call.plan = readStruct(raw.plan, "plan");
    call[Quantity::WorkspaceAddress] = addressOf(raw.workspace);
    call.workspaceBytes = static_cast<int64_t>(std::min<size_t>(raw.workspace_bytes, INT64_MAX));
    call.stream = raw.stream;
  }

private:
  Call &call;
  const Bundle &bundle;
  const Problem &problem;
  int32_t version;
  const std::vector<Parameter> &declared;
  const attnc_call &raw;
  Purpose purpose;
  Direction direction;
  bool isBackward;
  /// The largest whole lengths that the host can see.
  int64_t wholeQ = 0, wholeKv = 0;

  bool computes() const { return purpose >= Purpose::Reference; }

  Operand metadata(const attnc_tensor *from, const char *name, int32_t rank) const {
    return Operand::read(from, name, ATTNC_I32, rank, purpose > Purpose::Sizes);
  }

  //===-- Q, K, V and the results -------------------------------------------------------------===//

  Operand matrix(const attnc_tensor *from, const char *name, int32_t dtype, int64_t dim,
                 bool ofKeys) const {
    require(from != nullptr, name, " is NULL");
    attnc_tensor view = readStruct(from, name);
    if (view.dtype != dtype &&
        (ofKeys ? isFloat8(view.dtype) : from == raw.q && view.dtype == ATTNC_E4M3))
      fail(ATTNC_UNSUPPORTED, name, " in ", dtypeName(view.dtype),
           " needs a bundle compiled with --", ofKeys ? "kv" : "q", "-dtype ",
           dtypeName(view.dtype));
    if (view.rank == 3 && !problem.packed && raw.cu_seqlens_q)
      fail(ATTNC_UNSUPPORTED, "a packed batch needs a bundle compiled with --packed");
    bool isPaged = ofKeys && problem.paged, isPacked = problem.packed && !isPaged;
    Operand x = Operand::read(from, name, dtype, isPacked ? 3 : 4, computes());
    if (isPacked) {
      x.sizes = {1, x.sizes[1], x.sizes[0], x.sizes[2]};
      x.strides = {0, x.strides[1], x.strides[0], x.strides[2]};
    } else if (isPaged) {
      x = x.swapped();
    }
    require(x.sizes[3] == dim, name, "'s head size is ", x.sizes[3], ", but must be ", dim);
    for (int64_t size : x.sizes)
      require(size < kLengthLimit, name, " has a size of ", size, "; the limit is below 2^30");
    if (purpose != Purpose::Launch || x.isEmpty())
      return x;

    constexpr int64_t kStrideLimit = int64_t{1} << 40;
    int64_t alignment = isFloat8(dtype) && !(ofKeys && problem.scaledRows) ? 8 : 16;
    require(x.strides[3] == dtypeBytes(dtype), name, "'s last stride must be 1");
    require(x.address % alignment == 0, name, "'s address must be a multiple of ", alignment,
            " bytes");
    for (int64_t stride : std::span(x.strides).first<3>())
      require(stride % alignment == 0 && stride >= 0 && stride < kStrideLimit, name,
              "'s strides must be multiples of ", alignment,
              " bytes, from 0 to below 2^40, but one is ", stride);
    return x;
  }

  static void matchSizes(const Operand &x, const Operand &like, bool isPaged = false) {
    std::array names = {isPaged ? "page count" : "batch size", "head count",
                        isPaged ? "page size" : "length"};
    for (size_t i = 0; i < names.size(); ++i)
      require(x.sizes[i] == like.sizes[i], x.name, "'s ", names[i], " is ", x.sizes[i], ", but ",
              like.name, "'s is ", like.sizes[i]);
  }

  static bool startsRowsOf(const Operand &x, const Operand &whole) {
    for (size_t i = 0; i < x.sizes.size(); ++i)
      if (x.sizes[i] > 1 && x.strides[i] != whole.strides[i])
        return false;
    return x.address == whole.address && whole.strides[3] == 1;
  }

  int32_t resultType(int32_t dtype) const {
    return purpose == Purpose::Reference ? ATTNC_F64 : dtype;
  }

  /// A result, or its gradient, with a row for each of `like`'s.
  Operand matrixLike(Role like, const attnc_tensor *from, const char *name, int32_t dtype,
                     int64_t dim) const {
    Operand x = matrix(from, name, dtype, dim, like == Role::K);
    matchSizes(x, call[like], like == Role::K && problem.paged);
    return x;
  }

  /// One number for each query.
  Operand rowValues(const attnc_tensor *from, const char *name, int32_t dtype) const {
    Operand x = Operand::read(from, name, dtype, problem.packed ? 2 : 3, true);
    if (problem.packed) {
      std::ranges::rotate(x.sizes, x.sizes.end() - 1);
      std::ranges::rotate(x.strides, x.strides.end() - 1);
    }
    matchSizes(x, call[Role::Q]);
    return x;
  }

  void readQueries() {
    int64_t tail = problem.headDim - problem.vHeadDim;
    if (!raw.q_tail) {
      Operand q = call[Role::Q] = matrix(raw.q, "q", problem.qDtype, problem.headDim, false);
      q.address += problem.vHeadDim * q.strides[3];
      q.sizes[3] = tail;
      q.given = false;
      if (tail > 0)
        call[Role::QTail] = q;
      return;
    }
    if (tail <= 0 || direction != Direction::Forward || problem.quantize ||
        isFloat8(problem.qDtype) || version == 1)
      fail(ATTNC_UNSUPPORTED,
           version == 1 ? "q_tail needs a bundle of a later format than 1; compile it again"
                        : "q_tail is for the forward pass, with keys that are wider than the "
                          "values, and queries that are not in 8 bits; join it to q");
    call[Role::Q] = matrix(raw.q, "q", problem.qDtype, problem.vHeadDim, false);
    call[Role::QTail] = matrixLike(Role::Q, raw.q_tail, "q_tail", problem.qDtype, tail);
  }

  void readMatrices() {
    if (!problem.paged && (raw.page_table || raw.kv_lens))
      fail(ATTNC_UNSUPPORTED, "page_table and kv_lens need a bundle compiled with --paged");
    require(!problem.paged || (raw.page_table && raw.kv_lens),
            "this bundle was compiled with --paged, so the call needs page_table and kv_lens");
    readQueries();
    const Operand &q = call[Role::Q];
    const Operand &k = call[Role::K] =
        matrix(raw.k, "k", problem.kvDtype,
               problem.scaledRows ? ScaledRow::kBytes : problem.headDim, true);
    require(problem.paged || k.sizes[0] == q.sizes[0], "k's batch size is ", k.sizes[0],
            ", but q's is ", q.sizes[0]);
    int64_t heads = call[Quantity::Heads] = q.sizes[1];
    int64_t kvHeads = call[Quantity::KvHeads] = k.sizes[1];
    require(kvHeads == 0 ? heads == 0 : heads % kvHeads == 0, "q's ", heads,
            " heads are not a multiple of k's ", kvHeads);
    if (direction == Direction::Statistics)
      return;
    if (raw.v || computes())
      call[Role::V] = matrixLike(Role::K, raw.v, "v", problem.kvDtype, problem.vHeadDim);
    if (problem.scaledRows && purpose == Purpose::Launch)
      require(k.isEmpty() || startsRowsOf(call[Role::V], k),
              "with rows that hold their scales, v must be a view of k's first 512 bytes");
    require(!isBackward || heads > 0 || kvHeads == 0, "k has heads, but q has none");
    if (!computes() || (isBackward && purpose == Purpose::Reference))
      return;

    auto result = [&](const Operand &x) { return isBackward ? x : x.written(); };
    call[Role::Out] =
        result(matrixLike(Role::Q, raw.out, "out", resultType(problem.dtype), problem.vHeadDim));
    if (raw.lse || isBackward)
      call[Role::Lse] = result(rowValues(raw.lse, "lse", resultType(ATTNC_F32)));
    if (!raw.max_scores || direction != Direction::Forward)
      return;
    if (!problem.maxScores)
      fail(ATTNC_UNSUPPORTED, "max_scores needs a bundle compiled with --max-scores");
    call[Role::MaxScores] =
        rowValues(raw.max_scores, "max_scores", resultType(ATTNC_F32)).written();
  }

  void readStatistics() {
    // That of a quantised pass belongs to other logits.
    if (raw.lse && purpose == Purpose::Launch && !problem.quantize)
      call[Role::Lse] = rowValues(raw.lse, "lse", ATTNC_F32);
    if (raw.entropy && problem.unnormalized)
      fail(ATTNC_UNSUPPORTED, "weights that are not normalised have no entropy");
    if (raw.entropy && computes())
      call[Role::Entropy] = rowValues(raw.entropy, "entropy", resultType(ATTNC_F32)).written();
    readPooling(call, raw, problem.packed);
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
    require(q.sizes[0] > 0 && q.sizes[0] < kLengthLimit,
            "cu_seqlens_q must have batch + 1 entries, but has ", q.sizes[0]);
    call[Quantity::Batch] = q.sizes[0] - 1;
    call[Quantity::QLen] = bounded(qRows, raw.max_q_len);
    if (problem.paged)
      return;
    const Operand &kv = call[Role::KvStarts] = metadata(raw.cu_seqlens_kv, "cu_seqlens_kv", 1);
    require(q.sizes[0] == kv.sizes[0],
            "cu_seqlens_q and cu_seqlens_kv must both have batch + 1 entries, but have ",
            q.sizes[0], " and ", kv.sizes[0]);
    call[Quantity::KvLen] = bounded(kvRows, raw.max_kv_len);
  }

  static int64_t bounded(int64_t rows, int64_t most) {
    require(most >= 0, "max_q_len and max_kv_len cannot be negative");
    return most ? std::min(most, rows) : rows;
  }

  void readPages() {
    if (!problem.paged)
      return;
    require(!raw.cu_seqlens_kv, "a paged cache takes kv_lens, not cu_seqlens_kv");
    const Operand &table = call[Role::PageTable] = metadata(raw.page_table, "page_table", 2);
    const Operand &lengths = call[Role::KvLens] = metadata(raw.kv_lens, "kv_lens", 1);
    for (const Operand *x : {&table, &lengths})
      require(x->sizes[0] == call[Quantity::Batch], x->name, " is for ", x->sizes[0],
              " sequences, but the batch has ", call[Quantity::Batch]);
    int64_t pageSize = call[Role::K].sizes[2];
    require(pageSize > 0, "k's page size must be at least 1");
    int64_t longest = call[Quantity::KvLen] =
        bounded(combine(Formula::Kind::Multiply, table.sizes[1], pageSize), raw.max_kv_len);
    require(longest < kLengthLimit, "page_table has room for ", longest,
            " keys in a sequence; the limit is below 2^30");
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
    bool isOnlyBound = problem.packed || (problem.paged && whole == Role::KvWhole);
    require(isOnlyBound || call[whole].number >= start + length, call[whole].name, " is ",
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
    bool isPacked = problem.packed && problem.listBlockQ == 1 && rawIndices &&
                    readStruct(rawIndices, indicesName).rank == 3;
    call[countsRole] = list(rawCounts, countsName, 3, isPacked);
    call[indicesRole] = list(rawIndices, indicesName, 4, isPacked);
  }

  /// As [batch, heads, query blocks, any]. Its number is 1 if the batch is packed, and counts as
  /// one.
  Operand list(const attnc_tensor *from, const char *name, int32_t rank, bool isPacked) const {
    Operand x = metadata(from, name, isPacked ? rank - 1 : rank);
    int64_t heads = call[Quantity::Heads], rows = call[Role::Q].sizes[2];
    auto hasHeads = [&](int64_t count) {
      return count == 1 || count == heads || count == call[Quantity::KvHeads];
    };
    if (isPacked) {
      require(x.sizes[0] == rows && hasHeads(x.sizes[1]), name, " must start with the sizes ",
              ShapeText{std::array{rows, heads}}, " (all queries; heads, key heads or 1), not ",
              ShapeText{std::span(x.sizes).first<2>()});
      x.sizes = {1, x.sizes[1], x.sizes[0], x.sizes[2]};
      x.strides = {0, x.strides[1], x.strides[0], x.strides[2]};
      x.number = 1;
    } else {
      int64_t blocks = (call[Quantity::QLen] + problem.listBlockQ - 1) / problem.listBlockQ;
      std::array wanted = {call[Quantity::Batch], heads, blocks};
      require((x.sizes[0] == 1 || x.sizes[0] >= wanted[0]) && hasHeads(x.sizes[1]) &&
                  x.sizes[2] >= blocks,
              name, " must start with the sizes ", ShapeText{wanted},
              " (batch or 1; heads, key heads or 1; query blocks), not ",
              ShapeText{std::span(x.sizes).first<3>()});
    }
    require(x.sizes[3] < kLengthLimit, name, " has lists of ", x.sizes[3],
            " blocks; the limit is below 2^30");
    if (version == 1 && (isPacked || (x.sizes[1] != 1 && x.sizes[1] != heads)))
      fail(ATTNC_UNSUPPORTED, "packed lists and lists for each key head need a bundle of a later "
                              "format than 1; compile it again");
    return x;
  }

  void readBlockLists() {
    readList(Role::PartialCounts, raw.partial_counts, "partial_counts", Role::PartialIndices,
             raw.partial_indices, "partial_indices");
    readList(Role::FullCounts, raw.full_counts, "full_counts", Role::FullIndices, raw.full_indices,
             "full_indices");
    require(problem.listBlockQ == 0 || raw.partial_counts || raw.full_counts,
            "this bundle was compiled with --block-lists, but the call has none");
  }

  //===-- Scales ------------------------------------------------------------------------------===//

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

  void readMatrixScale(Role role, const attnc_value *from, const char *name, Role matrix) {
    if (!isFloat8(call[matrix].dtype))
      require(!from, name, " is only for a matrix in e4m3 or e5m2");
    else if (matrix != Role::Q && problem.scaledRows)
      require(!from, "rows that hold their scales take no ", name);
    else if (matrix == Role::Q || !problem.tokenScales)
      call[role] =
          Operand::readScale(from, name, call[Quantity::Batch], call[matrix].sizes[1], computes());
    else if (from || computes())
      call[role] = tokenScales(from, name);
  }

  Operand tokenScales(const attnc_value *from, const char *name) const {
    const attnc_tensor *tensor = from ? readStruct(from, name).tensor : nullptr;
    require(tensor && readStruct(tensor, name).rank == 3,
            "with scales for each token, k_scale and v_scale must both have 3 dimensions");
    Operand x = Operand::read(tensor, name, ATTNC_F32, 3, computes());
    if (problem.packed || problem.paged)
      x = x.swapped();
    matchSizes(x, call[Role::K], problem.paged);
    return x;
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
        Operand::read(raw.dropout_state, "dropout_state", ATTNC_I64, 1, computes());
    require(state.sizes[0] == 2, "dropout_state must hold a seed and an offset, but has ",
            state.sizes[0], " elements");
  }

  void readSplitting() {
    constexpr int32_t kMostSplits = 1024;
    if (raw.splits < 0 || raw.splits > kMostSplits)
      fail(ATTNC_INVALID_ARGUMENT, "splits must be from 1 to ", withCommas(kMostSplits), ", not ",
           raw.splits);
    call[Quantity::Splits] = raw.splits;
    require(raw.split_size >= 0, "split_size cannot be negative");
    if (!problem.decode && (raw.split_size || raw.omit_sink))
      fail(ATTNC_UNSUPPORTED, "split_size and omit_sink need a bundle compiled with --decode");
    if (isBackward && raw.omit_sink)
      fail(ATTNC_UNSUPPORTED, "the backward pass cannot omit the sink");
    call[Quantity::SplitSize] = std::min(raw.split_size, kLengthLimit);
    call[Quantity::OmitSink] = raw.omit_sink ? 1 : 0;
    require(raw.stored_tile_cap >= 0, "stored_tile_cap cannot be negative");
    int64_t budget = 4 * dtypeBytes(call[Role::Q].dtype);
    for (int64_t size : call[Role::Q].sizes)
      budget = combine(Formula::Kind::Multiply, budget, size);
    call[Quantity::WorkspaceBudget] = std::max(budget, int64_t{128} << 20);
    call[Quantity::StoredTileCap] = raw.stored_tile_cap ? raw.stored_tile_cap : int64_t{1} << 30;
    call[Quantity::StoredTileCapIsGiven] = raw.stored_tile_cap ? 1 : 0;
  }

  /// The backward pass reads those of the results and writes the others. Tangents go the other way.
  void readDerivatives() {
    auto typeOf = [&](bool isResult, int32_t dtype) {
      return isResult ? resultType(dtype) : dtype;
    };
    auto marked = [](bool isResult, const Operand &x) { return isResult ? x.written() : x; };
    auto read = [&](bool isResult, Role like, const attnc_tensor *from, const char *name,
                    int64_t dim) {
      return marked(isResult, matrixLike(like, from, name, typeOf(isResult, problem.dtype), dim));
    };
    call[Role::DOut] = read(!isBackward, Role::Q, raw.dout, "dout", problem.vHeadDim);
    if (raw.dlse)
      call[Role::DLse] =
          marked(!isBackward, rowValues(raw.dlse, "dlse", typeOf(!isBackward, ATTNC_F32)));
    call[Role::DQ] = read(isBackward, Role::Q, raw.dq, "dq", problem.headDim);
    call[Role::DK] = read(isBackward, Role::K, raw.dk, "dk", problem.headDim);
    call[Role::DV] = read(isBackward, Role::K, raw.dv, "dv", problem.vHeadDim);
    readLearnedDerivatives(call, bundle, raw, typeOf(isBackward, ATTNC_F32), isBackward);
  }
};

} // namespace

Call::Call(const Bundle &bundle, const attnc_call *call, Purpose purpose, Direction direction)
    : purpose(purpose) {
  CallReader(*this, bundle, readStruct(call, "call"), purpose, direction).read();
}

[[gnu::always_inline]] static inline int64_t valueOf(const Formula &formula, const Call &call,
                                                     const int64_t *earlier) {
  auto [kind, a, b] = formula;
  switch (kind) {
  case Formula::Kind::Constant:
    return a;
  case Formula::Kind::Quantity:
    return call.quantities[a];
  case Formula::Kind::Role:
    return call.roles[a].field(b);
  case Formula::Kind::Parameter:
    return call.parameters[a].field(b);
  case Formula::Kind::Gradient:
    return call.gradients[a].field(b);
  default:
    return combine(kind, earlier[a], earlier[b]);
  }
}

std::vector<int64_t> Call::evaluate(const std::vector<Formula> &formulas) const {
  std::vector<int64_t> values(formulas.size());
  for (size_t id = 0; id < values.size(); ++id)
    values[id] = valueOf(formulas[id], *this, values.data());
  return values;
}

void Call::update(const std::vector<Formula> &formulas, std::span<const FormulaId> which,
                  std::vector<int64_t> &values) const {
  for (FormulaId id : which)
    values[id] = valueOf(formulas[id], *this, values.data());
}

} // namespace attnc
