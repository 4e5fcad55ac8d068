#include "options/Choice.h"

#include "runtime/Bundle.h"
#include "runtime/Dtype.h"
#include "runtime/Error.h"
#include "runtime/Operand.h"
#include "runtime/ScaledRow.h"

namespace attnc {
namespace {

// NOLINTBEGIN(bugprone-throwing-static-initialization): the table has these names.
const Option &kStarts = optionNamed("cu_seqlens_q"), &kPageTable = optionNamed("page_table"),
             &kDecode = optionNamed("decode"), &kScale = optionNamed("scale"),
             &kTinyLen = optionNamed("tiny_len");
// NOLINTEND(bugprone-throwing-static-initialization)

bool hasTiles(const Options &options) {
  return options.block_m || options.block_n || options.stages || options.warps;
}

/// Of a sequence at most, or of a whole packed K.
int64_t keysOf(const Options &options, Sizes k) {
  int64_t rows = k[Order::of(options, true).rows];
  if (!isPaged(options) || options.page_table->rank != 2)
    return rows;
  return options.max_kv_len ? options.max_kv_len : rows * options.page_table->shape[1];
}

/// The share of the attention kernel's time that 8 bits save. For sm_90 it is measured.
double savingOf(const attnc_compile_options &request) {
  // Blackwell's mma.sync is no slower than Hopper's, on which 8 bits lose.
  if (request.arch > 90 && request.arch < 120)
    return 0;
  // These have at most half of Hopper's tensor cores beside the same softmax.
  if (request.arch != 90)
    return 0.15;
  // A plan is made without V, and must be for the same kernel.
  int32_t size = request.head_dim;
  // Such heads have a schedule of their own only in 16 bits.
  if (size > 256)
    return 0;
  bool isFp8 = request.quantize == ATTNC_QUANTIZE_FP8, hasFp8Q = isFloat8(request.q_dtype);
  // Without quantising, keys in 8 bits are widened in the kernel, and queries in a copy.
  if (isFloat8(request.kv_dtype) && size >= 128) {
    if (isFp8 && hasFp8Q)
      return 0.43;
    if (!isFp8 && !hasFp8Q && size < 256)
      return 0.13;
  }
  if (isFloat8(request.kv_dtype) || size == 256)
    return 0.22;
  if (size < 128)
    return 0;
  return isFp8 ? 0.07 : 0.05;
}

/// Whether to add the split-KV kernels. It reads no table of lengths, which could be on a GPU.
bool decodes(const Options &options, Sizes q, Sizes k) {
  if (options.decides(kDecode))
    return options.decode != 0;
  if (options.split_size || options.omit_sink)
    return true;
  if (options.statistics || options.tangents)
    return false;
  if (isPaged(options) && !options.quantize)
    return true;
  Order order = Order::of(options, false);
  int64_t queries = q[order.rows], keys = keysOf(options, k);
  int64_t longest = isPacked(options) && options.max_q_len ? options.max_q_len : queries;
  // The tile options would not apply to the kernel for short queries.
  bool isOpen = !options.backward && !hasTiles(options);
  if (longest <= kMostDecodeQueries)
    return (options.splits && !options.backward) || (isOpen && keys > queries);
  // A chunk over a long cache, with no more rows than the largest GPU takes in a wave or two.
  constexpr int64_t kFewRows = int64_t{1} << 15, kLongCache = 2048;
  double rows = static_cast<double>(queries) * static_cast<double>(q[order.heads]) *
                static_cast<double>(order.rank == 4 ? q[0] : 1);
  return isOpen && rows < kFewRows && keys >= kLongCache && keys / 4 >= queries;
}

constexpr int32_t kLongestTiny = 272;

/// Whether there are kernels for tiny sequences with these types and this storage.
bool admitsTiny(const attnc_compile_options &request) {
  auto is16Bit = [](int32_t dtype) { return dtype != ATTNC_F32 && !isFloat8(dtype); };
  return is16Bit(request.dtype) && is16Bit(request.q_dtype) && is16Bit(request.kv_dtype) &&
         !request.quantize && !request.paged && !request.decode && !request.list_block_q &&
         std::max(request.head_dim, request.v_head_dim) <= 128;
}

/// Each length is compiled separately, so there are few where calls tend to differ in theirs.
int32_t tinyLenOf(const Options &options, Sizes q, Sizes k) {
  // With fewer heads in all, a call takes little more than its launches on either route.
  constexpr double kFewestHeads = 128;
  Order order = Order::of(options, false);
  int64_t batch = q[0], longest = std::max(q[order.rows], k[order.rows]);
  if (isPacked(options)) {
    batch = options.cu_seqlens_q->shape[0] - 1;
    longest = options.max_q_len && options.max_kv_len
                  ? std::max(options.max_q_len, options.max_kv_len)
                  : longest;
  }
  if (hasTiles(options) || options.bwd_block_m || options.bwd_block_n || options.bwd_stages ||
      options.bwd_warps || options.splits ||
      static_cast<double>(batch) * static_cast<double>(k[order.heads]) < kFewestHeads)
    return 0;
  if (!isPacked(options) && longest <= 128)
    return static_cast<int32_t>(longest + 15) / 16 * 16;
  // Up to 256 tokens fill the general kernels' tiles, and a few more leave a tile nearly empty.
  if (isPacked(options) || (options.backward && (longest <= 208 || longest > 256)))
    for (int32_t length : {32, 64, 128, 208, kLongestTiny})
      if (longest <= length)
        return length;
  return 0;
}

/// Whether the f32 sums of dQ, which are padded to whole tiles, would pass the workspace's bound.
/// Lists for each query have other sums, and wider heads are hardly padded.
bool sumsTakeTooMuch(const Options &options, const attnc_compile_options &request, Sizes q) {
  if (request.list_block_q == 1 || request.head_dim > 256 || request.dtype == ATTNC_F32)
    return false;
  auto roundedUp = [](int64_t size, int64_t unit) {
    return std::ceil(static_cast<double>(size) / static_cast<double>(unit)) *
           static_cast<double>(unit);
  };
  Order order = Order::of(options, false);
  auto rows = static_cast<double>(q[order.rows]);
  double heads =
      static_cast<double>(q[order.heads]) * static_cast<double>(isPacked(options) ? 1 : q[0]);
  double paddedRows = isPacked(options)
                          ? rows + 64 * static_cast<double>(options.cu_seqlens_q->shape[0])
                          : roundedUp(q[order.rows], 64);
  double sums =
      4 * heads * paddedRows * roundedUp(request.head_dim, request.head_dim > 64 ? 64 : 16);
  // A sixteenth of the bound is for all else.
  return sums > std::max(4 * 2 * heads * rows * request.head_dim, 0x1p27) / 16 * 15;
}

void checkHeadSizes(int64_t headDim, int64_t vHeadDim) {
  require(headDim >= 1 && headDim <= 576, "head size ", headDim,
          " is outside the limit of 1 to 512 (576 for queries and keys)");
  require(vHeadDim >= 1 && vHeadDim <= 512, "the values' head size ", vHeadDim,
          " is outside the limit of 1 to 512");
}

void checkScaledRows(const attnc_compile_options &request) {
  require(request.kv_dtype == ATTNC_E4M3, "rows that hold their scales are in e4m3, not in ",
          dtypeName(request.kv_dtype), "; view the bytes so, or give that as the kv dtype");
  require(request.head_dim == ScaledRow::kColumns && request.v_head_dim == ScaledRow::kValues,
          "rows that hold their scales have the head sizes 576 and 512, not ", request.head_dim,
          " and ", request.v_head_dim);
  if (request.token_scales || request.quantize || request.writer)
    fail(ATTNC_UNSUPPORTED,
         "rows that hold their scales take no other scales, no --quantize and no --writer");
}

void checkEightBits(const attnc_compile_options &request) {
  require(request.quantize >= ATTNC_QUANTIZE_NONE && request.quantize <= ATTNC_QUANTIZE_FP8,
          "quantize is ", request.quantize, ", which is no attnc_quantize");
  require(request.q_dtype == request.dtype || request.q_dtype == ATTNC_E4M3, "q must be in ",
          dtypeName(request.dtype), " or e4m3, not ", dtypeName(request.q_dtype));
  require(request.kv_dtype == request.dtype || isFloat8(request.kv_dtype), "k and v must be in ",
          dtypeName(request.dtype), ", e4m3 or e5m2, not ", dtypeName(request.kv_dtype));
  require(!request.token_scales || isFloat8(request.kv_dtype),
          "scales for each token are only for k and v in e4m3 or e5m2");
  if (!request.quantize && !isFloat8(request.q_dtype) && !isFloat8(request.kv_dtype))
    return;
  if (request.backward || request.tangents)
    fail(ATTNC_UNSUPPORTED, "8-bit attention is forward only, and has no ",
         request.backward ? "gradients" : "forward-mode derivatives");
  if (request.dtype == ATTNC_F32)
    fail(ATTNC_UNSUPPORTED, "8-bit attention goes with bf16 or fp16, not with fp32");
  if (request.quantize && request.decode)
    fail(ATTNC_UNSUPPORTED, "--quantize rewrites all keys at each call, so it excludes --decode\n"
                            "note: --kv-dtype e4m3 reads a cache that is in 8 bits already");
  if (request.quantize && (request.kv_dtype == ATTNC_E5M2 || request.token_scales))
    fail(ATTNC_UNSUPPORTED, "--quantize takes neither e5m2 nor scales for each token");
}

} // namespace

double scaleOf(const Options &options, int64_t headDim) {
  return options.has(kScale) ? options.givenScale : 1 / std::sqrt(static_cast<double>(headDim));
}

bool isPacked(const Options &options) { return options.has(kStarts); }

bool isPaged(const Options &options) { return options.has(kPageTable); }

bool isForEachToken(const attnc_value *scale) {
  return scale && scale->tensor && scale->tensor->rank == 3;
}

Order Order::of(const Options &options, bool ofKeys) {
  if (ofKeys && isPaged(options))
    return options.pagesAreHnd ? Order{4, 2, 1, true, "[pages, heads, page size, dim]"}
                               : Order{4, 1, 2, false, "[pages, page size, heads, dim]"};
  if (isPacked(options))
    return {3, 0, 1, false, "[total, heads, dim] in a packed batch"};
  return options.isBshd ? Order{4, 1, 2, true, "[batch, length, heads, dim]"}
                        : Order{4, 2, 1, false, "[batch, heads, length, dim]"};
}

void Order::check(std::string_view name, Sizes shape) const {
  require(shape.size() == rank, name, " must have ", rank, " dimensions, ", text,
          ", but its shape is ", ShapeText{shape});
}

std::vector<int64_t> lseShapeOf(const Options &options, Sizes q) {
  Order order = Order::of(options, false);
  if (order.rank == 3)
    return {q[order.heads], q[order.rows]};
  return {q[0], q[order.heads], q[order.rows]};
}

attnc_compile_options chooseKernel(const Options &options, Sizes q, Sizes k, Sizes v) {
  attnc_compile_options request = static_cast<const attnc_compile_options &>(options);
  request.scaled_rows = k.back() == ScaledRow::kBytes && q.back() == ScaledRow::kColumns;
  require(request.scaled_rows || k.back() == q.back(), "k's head size is ", k.back(),
          ", but q's is ", q.back());
  setHeadSizes(request, q.back(), v.back());
  request.packed = isPacked(options);
  request.paged = isPaged(options);
  request.decode = decodes(options, q, k);
  request.token_scales = isForEachToken(options.k_scale) || isForEachToken(options.v_scale);
  // Quantising the keys would take longer than attending to them. Types that it refuses are refused
  // at any shape.
  if (request.decode && request.quantize && !options.decides(kDecode)) {
    bool isRefused =
        request.dtype == ATTNC_F32 || request.kv_dtype == ATTNC_E5M2 || request.token_scales;
    (isRefused ? request.decode : request.quantize) = 0;
  }
  request.dropout = options.call().dropout != 0;
  request.deterministic =
      options.backward && (options.deterministic || sumsTakeTooMuch(options, request, q));
  if (!options.has(kTinyLen) && admitsTiny(request) && !options.statistics && !options.tangents)
    request.tiny_len = tinyLenOf(options, q, k);
  return request;
}

bool quantisingPays(const Options &options, const attnc_compile_options &request, Sizes q, Sizes k,
                    bool mayBeSparse) {
  // Each takes as long as attention to so many pairs.
  constexpr double kPerQuery = 250, kPerKey = 280, kPerValue = 270, kPerCall = 25e6;
  Order order = Order::of(options, false);
  auto sequences = static_cast<double>(
      std::max<int64_t>(isPacked(options) ? options.cu_seqlens_q->shape[0] - 1 : q[0], 1));
  auto mean = [&](int64_t rows, bool isTotal) {
    return static_cast<double>(rows) / (isTotal ? sequences : 1);
  };
  double queries = mean(q[order.rows], isPacked(options));
  double keys = mean(keysOf(options, k), isPacked(options) && !isPaged(options));
  double seen =
      mayBeSparse || request.list_block_kv ? keys / 8 : keys - std::min(queries, keys) / 2;
  double ofKey = kPerKey + (request.quantize == ATTNC_QUANTIZE_FP8 ? kPerValue : 0);
  return static_cast<double>(q[order.heads]) * queries * (seen * savingOf(request) - kPerQuery) >
         static_cast<double>(k[Order::of(options, true).heads]) * keys * ofKey +
             kPerCall / sequences;
}

void setHeadSizes(attnc_compile_options &request, int64_t headDim, int64_t vHeadDim) {
  checkHeadSizes(headDim, vHeadDim);
  request.head_dim = static_cast<int32_t>(padded(headDim));
  request.v_head_dim = static_cast<int32_t>(padded(vHeadDim));
}

attnc_compile_options completed(attnc_compile_options request) {
  auto fallBack = [](int32_t &field, int32_t otherwise) { field = field ? field : otherwise; };
  fallBack(request.arch, 90);
  fallBack(request.dtype, ATTNC_BF16);
  fallBack(request.q_dtype, request.dtype);
  fallBack(request.kv_dtype, request.dtype);
  fallBack(request.v_head_dim, request.head_dim);
  fallBack(request.backward, request.learned_count > 0 && !request.tangents);

  if (request.paged && request.backward)
    fail(ATTNC_UNSUPPORTED, "a paged cache has no gradients; --paged excludes --backward");
  if (request.paged && request.tangents)
    fail(ATTNC_UNSUPPORTED,
         "a paged cache has no forward-mode derivatives; --paged excludes --tangents");
  if (request.quantize && request.max_scores)
    fail(ATTNC_UNSUPPORTED, "quantised logits are too rough for max_scores; leave out quantize");
  if (request.dtype < ATTNC_BF16 || request.dtype > ATTNC_F32)
    fail(ATTNC_UNSUPPORTED, "attnc computes in bf16, fp16 and fp32, not in ",
         dtypeName(request.dtype));
  checkHeadSizes(request.head_dim, request.v_head_dim);
  require((request.list_block_q == 0 && request.list_block_kv == 0) ||
              (request.list_block_q > 0 && request.list_block_kv > 0),
          "block lists need a positive block size for both queries and keys");
  if (request.scaled_rows)
    checkScaledRows(request);
  checkEightBits(request);
  require(request.tiny_len >= 0 && request.tiny_len <= kLongestTiny, "tiny_len is ",
          request.tiny_len, ", but a tiny sequence has at most ", kLongestTiny, " tokens");
  request.tiny_len = admitsTiny(request) ? (request.tiny_len + 15) / 16 * 16 : 0;
  return request;
}

void checkBundle(const Options &options, const attnc_bundle_info &info, std::string_view name,
                 Spelling spelling) {
  for (const Option &option : allOptions()) {
    if (!option.fixed)
      continue;
    int32_t wanted = option.in(options), fixed = info.*option.fixed;
    bool isIdle = option.fixed == &attnc_bundle_info::deterministic && !options.backward;
    if (wanted == 0 || wanted == fixed || isIdle)
      continue;
    if (option.kind == Option::Kind::Integer) {
      // A bundle has 0 for the tiles of a pass that it lacks.
      require(fixed == 0, name, " was compiled with ", option.spelled(spelling),
              spelling == Spelling::Flag ? " " : "=", fixed, ", not ", wanted);
      continue;
    }
    auto choice = std::ranges::find_if(option.choices, [&](auto &c) { return c.second == wanted; });
    fail(ATTNC_INVALID_ARGUMENT, name, " was compiled without ", option.spelled(Spelling::Flag),
         choice == option.choices.end() ? "" : " " + choice->first);
  }
}

} // namespace attnc
