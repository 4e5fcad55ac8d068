// Every option of Python and of the attnc command. A row gives its keyword, its flag, its checks,
// its part in the cache keys and its entry in docs/options.md.
#include "options/Options.h"

namespace attnc {

static std::vector<Option> makeTable() {
  using enum Option::Kind;
  using enum Option::User;
  using Call = attnc_call;
  using Compiled = attnc_compile_options;
  using Info = attnc_bundle_info;
  constexpr int kCalls = Python | Run | Show, kAll = kCalls | Compile;
  const decltype(Option::choices) floats = {{"bf16", ATTNC_BF16},
                                            {"fp16", ATTNC_F16},
                                            {"fp32", ATTNC_F32},
                                            {"f16", ATTNC_F16},
                                            {"f32", ATTNC_F32}};
  decltype(Option::choices) inputs = {{"e4m3", ATTNC_E4M3}};
  inputs.insert(inputs.end(), floats.begin(), floats.begin() + 3);
  decltype(Option::choices) caches = inputs;
  caches.insert(caches.begin() + 1, {"e5m2", ATTNC_E5M2});

  // clang-format off
  return {
    // Shapes and types
    {.name = "layout", .kind = Choice, .field = &Options::isBshd, .users = kCalls,
     .help = "The order of batch, heads, sequence and head size in Q, K, V and the output. The "
             "default is bhsd.",
     .choices = {{"bhsd", 0}, {"bshd", 1}}},
    {.name = "dtype", .kind = Choice, .field = &Compiled::dtype, .users = kAll,
     .help = "The type that the inputs are rounded to and computed in. The default is the "
             "inputs' own in Python, and bf16 for the command.",
     .page = "architectures.md#fp32", .choices = floats},
    {.name = "head_dim", .kind = Integer, .field = &Compiled::head_dim, .users = Compile,
     .help = "The head size of queries and keys.",
     .least = 0},
    {.name = "v_head_dim", .kind = Integer, .field = &Compiled::v_head_dim, .users = Compile,
     .help = "The head size of values. The default is that of the keys."},
    {.name = "scale", .kind = Real, .field = &Options::givenScale, .users = kCalls,
     .help = "The factor of the scores. The default is 1 / sqrt(head size).",
     .page = "results.md"},

    // Positions
    {.name = "align", .kind = Choice, .field = &Call::align_end, .users = kCalls,
     .help = "With end, the queries are the last positions of the keys' sequence. The default is "
             "start.",
     .page = "language.md#positions", .choices = {{"start", 0}, {"end", 1}}},
    {.name = "q_offset", .kind = Value, .field = &Call::q_offset, .users = kCalls,
     .help = "The position of the first query, for all sequences or for each.",
     .page = "language.md#positions", .inMask = true},
    {.name = "kv_offset", .kind = Value, .field = &Call::kv_offset, .users = kCalls,
     .help = "The position of the first key, for all sequences or for each.",
     .page = "language.md#positions", .inMask = true},
    {.name = "q_whole_len", .kind = Value, .field = &Call::q_whole_len, .users = kCalls,
     .help = "The q_len that the program sees, for all sequences or for each.",
     .page = "language.md#positions", .inMask = true},
    {.name = "kv_whole_len", .kind = Value, .field = &Call::kv_whole_len, .users = kCalls,
     .help = "The kv_len that the program sees, for all sequences or for each.",
     .page = "language.md#positions", .inMask = true},

    // Packed batches
    {.name = "packed", .kind = Flag, .field = &Compiled::packed, .users = Compile,
     .help = "Compiles for batches that are packed with cu_seqlens."},
    {.name = "cu_seqlens_q", .kind = Tensor, .field = &Call::cu_seqlens_q, .users = kCalls,
     .help = "The first row of each sequence, and the end of the last. Q is then packed as "
             "[total, heads, dim].",
     .inMask = true, .needs = {"cu_seqlens_kv", "page_table"}},
    {.name = "cu_seqlens_kv", .kind = Tensor, .field = &Call::cu_seqlens_kv, .users = kCalls,
     .help = "The first row of each sequence in packed K and V, and the end of the last.",
     .inMask = true, .needs = {"cu_seqlens_q"}, .excludes = {"page_table"}},
    {.name = "max_q_len", .kind = Integer, .field = &Call::max_q_len, .users = Python,
     .help = "A bound on the queries of a packed sequence. It shrinks the plan and lets short "
             "sequences share tiles. A longer sequence takes a slow path.",
     .page = "faults.md#the-slow-path", .least = 0},
    {.name = "max_kv_len", .kind = Integer, .field = &Call::max_kv_len, .users = Python,
     .help = "A bound on the keys of a packed or paged sequence. It shrinks the plan. A "
             "longer sequence takes a slow path.",
     .page = "faults.md#the-slow-path", .least = 0},

    // Inference
    {.name = "paged", .kind = Flag, .field = &Compiled::paged, .users = Compile,
     .help = "Compiles for keys and values in a paged cache.",
     .page = "inference.md#pages"},
    {.name = "page_table", .kind = Tensor, .field = &Call::page_table, .users = kCalls,
     .help = "The pages of each sequence, as [batch, any]. K and V are then paged caches.",
     .page = "inference.md#pages", .needs = {"kv_lens"}},
    {.name = "kv_lens", .kind = Tensor, .field = &Call::kv_lens, .users = kCalls,
     .help = "The number of keys in each paged sequence.",
     .page = "inference.md#pages", .inMask = true, .needs = {"page_table"}},
    {.name = "page_layout", .kind = Choice, .field = &Options::pagesAreHnd, .users = kCalls,
     .help = "The default, nhd, is [pages, page size, heads, dim]. With hnd, the heads come "
             "before the page size.",
     .page = "inference.md#pages", .choices = {{"nhd", 0}, {"hnd", 1}}},
    {.name = "decode", .kind = Flag, .field = &Compiled::decode, .users = kAll,
     .help = "Adds the split-KV kernels. By default, a call's shapes decide.",
     .page = "inference.md", .fixed = &Info::decode},
    {.name = "splits", .kind = Integer, .field = &Call::splits, .users = Python | Run,
     .help = "The number of thread blocks that share a decoded sequence's keys, or a tile's work "
             "in the backward pass.",
     .page = "inference.md#splits"},
    {.name = "split_size", .kind = Integer, .field = &Call::split_size, .users = kCalls,
     .help = "Splits keys at its multiples, for the same bits in any batch. It implies decoding.",
     .page = "inference.md#splits"},
    {.name = "omit_sink", .kind = Flag, .field = &Call::omit_sink, .users = kCalls,
     .help = "Leaves the sink out of a result that will be merged. It implies decoding.",
     .page = "inference.md#merging"},
    {.name = "writer", .kind = Flag, .field = &Compiled::writer, .users = Compile,
     .help = "Adds the kernels that write new keys and values to a cache.",
     .page = "cache.md#in-c"},
    {.name = "q_tail", .kind = Tensor, .field = &Call::q_tail, .users = Python,
     .help = "The columns of the queries from V's head size on, which `q` then lacks.",
     .page = "inference.md#latent-attention", .dtype = 0},

    // Plans and block lists
    {.name = "keep_plan", .kind = Flag, .field = &Options::keepsPlan, .users = Python,
     .help = "Lets a call that has no plan reuse that of a recent call like it. The default is "
             "true.",
     .page = "python.md#plans"},
    {.name = "list_block_q", .kind = Integer, .field = &Compiled::list_block_q, .users = Lists,
     .help = "The queries in a block of the block lists. The flag takes QUERIES,KEYS, or one "
             "number for both.",
     .page = "sparsity.md#block-lists", .fixed = &Info::list_block_q, .ownFlag = "--block-lists"},
    {.name = "list_block_kv", .kind = Integer, .field = &Compiled::list_block_kv, .users = Lists,
     .help = "The keys in a block of the block lists.",
     .page = "sparsity.md#block-lists", .fixed = &Info::list_block_kv, .ownFlag = "--block-lists"},
    {.name = "partial_counts", .kind = Tensor, .field = &Call::partial_counts,
     .users = Lists | Run | Show,
     .help = "For each block of queries, the number of blocks to which the mask applies, as "
             "[batch, heads, query blocks].",
     .page = "sparsity.md#block-lists", .inMask = true},
    {.name = "partial_indices", .kind = Tensor, .field = &Call::partial_indices,
     .users = Lists | Run | Show,
     .help = "The blocks to which the mask applies, as [batch, heads, query blocks, any].",
     .page = "sparsity.md#block-lists", .inMask = true},
    {.name = "full_counts", .kind = Tensor, .field = &Call::full_counts,
     .users = Lists | Run | Show,
     .help = "For each block of queries, the number of blocks that are visible whatever the mask "
             "says.",
     .page = "sparsity.md#block-lists", .inMask = true},
    {.name = "full_indices", .kind = Tensor, .field = &Call::full_indices,
     .users = Lists | Run | Show,
     .help = "The blocks that are visible whatever the mask says.",
     .page = "sparsity.md#block-lists", .inMask = true},

    // 8 bits
    {.name = "quantize", .kind = Choice, .field = &Compiled::quantize, .users = kAll,
     .help = "Lets the call quantise Q and K to INT8, and with fp8 also P and V to E4M3.",
     .page = "precision.md",
     .choices = {{"int8", ATTNC_QUANTIZE_INT8}, {"fp8", ATTNC_QUANTIZE_FP8}},
     .excludes = {"split_size", "omit_sink"}, .fixed = &Info::quantize},
    {.name = "always_quantize", .kind = Flag, .field = &Options::alwaysQuantises, .users = Python,
     .help = "Quantises even where 16 bits would be faster. The default is true only in the "
             "simulator.",
     .page = "precision.md#calls-that-stay-in-16-bits", .needs = {"quantize"}},
    {.name = "q_dtype", .kind = Choice, .field = &Compiled::q_dtype, .users = kAll,
     .help = "With e4m3, Q is read in that type. Python also sees this from the tensor.",
     .page = "precision.md#inputs-in-fp8", .choices = inputs},
    {.name = "kv_dtype", .kind = Choice, .field = &Compiled::kv_dtype, .users = kAll,
     .help = "With e4m3 or e5m2, K and V are read in that type. Python also sees this from the "
             "tensors.",
     .page = "precision.md#inputs-in-fp8", .choices = caches},
    {.name = "token_scales", .kind = Flag, .field = &Compiled::token_scales, .users = Compile,
     .help = "Compiles for an 8-bit K and V with a scale for each token and head.",
     .page = "precision.md#a-scale-for-each-token"},
    {.name = "scaled_rows", .kind = Flag, .field = &Compiled::scaled_rows, .users = Compile,
     .help = "Compiles for a latent cache in E4M3 whose rows of 656 bytes hold their own scales.",
     .page = "inference.md#rows-in-fp8"},
    {.name = "q_scale", .kind = Value, .field = &Call::q_scale, .users = kCalls,
     .help = "The factor of a Q in E4M3, for all heads or for each.",
     .page = "precision.md#inputs-in-fp8", .dtype = ATTNC_F32},
    {.name = "k_scale", .kind = Value, .field = &Call::k_scale, .users = kCalls,
     .help = "The factor of an 8-bit K: for all heads, for each, or for each token and head.",
     .page = "precision.md#inputs-in-fp8", .dtype = ATTNC_F32},
    {.name = "v_scale", .kind = Value, .field = &Call::v_scale, .users = kCalls,
     .help = "The factor of an 8-bit V: for all heads, for each, or for each token and head.",
     .page = "precision.md#inputs-in-fp8", .dtype = ATTNC_F32},

    // Training
    {.name = "backward", .kind = Flag, .field = &Compiled::backward, .users = Compile | Run,
     .help = "Adds the gradients of Q, K and V.",
     .page = "training.md", .fixed = &Info::backward},
    {.name = "deterministic", .kind = Flag, .field = &Compiled::deterministic,
     .users = Python | Compile | Run,
     .help = "Makes gradients repeat bit for bit. In Python, the default is PyTorch's setting.",
     .page = "training.md#determinism", .fixed = &Info::deterministic},
    {.name = "stored_tile_cap", .kind = Bytes, .field = &Call::stored_tile_cap,
     .users = Python | Run,
     .help = "The most bytes of P and dS that the backward pass stores at wide heads. By "
             "default, the workspace's bound limits them, and they take at most 1GiB.",
     .page = "architectures.md#wide-heads"},
    {.name = "dropout", .kind = Real, .field = &Call::dropout, .users = Python | Run,
     .help = "The probability of dropping an attention weight.",
     .page = "training.md#dropout"},
    {.name = "dropout", .kind = Flag, .field = &Compiled::dropout, .users = Compile,
     .help = "Compiles for calls with dropout.",
     .page = "training.md#dropout"},
    {.name = "dropout_seed", .kind = Integer, .field = &Call::dropout_seed, .users = Python | Run,
     .help = "The seed of dropout's generator. By default Python draws one, and the command "
             "takes 0.",
     .page = "training.md#dropout", .least = 0},
    {.name = "dropout_offset", .kind = Integer, .field = &Call::dropout_offset,
     .users = Python | Run,
     .help = "The offset of dropout's generator. The default is 0.",
     .page = "training.md#dropout", .least = 0},
    {.name = "dropout_state", .kind = Tensor, .field = &Call::dropout_state, .users = Python,
     .help = "The seed and the offset as two int64, which are read on the device.",
     .page = "training.md#dropout", .dtype = ATTNC_I64},

    {.name = "tangents", .kind = Flag, .field = &Compiled::tangents,
     .users = Compile | Wanted,
     .help = "Adds the kernel for forward-mode derivatives.",
     .page = "training.md#forward-mode", .fixed = &Info::tangents},

    // Statistics
    {.name = "max_scores", .kind = Flag, .field = &Compiled::max_scores,
     .users = Compile | Wanted,
     .help = "Lets the forward pass give each row's largest logit.",
     .page = "statistics.md", .fixed = &Info::max_scores},
    {.name = "statistics", .kind = Flag, .field = &Compiled::statistics,
     .users = Compile | Wanted,
     .help = "Adds the kernels for entropy, for pooled weights and for choosing keys.",
     .page = "statistics.md", .fixed = &Info::statistics},

    // Code generation
    {.name = "arch", .kind = Integer, .field = &Compiled::arch, .users = Python,
     .help = "The architecture to compile source for: 89 in Python, and sm_89 for the command, "
             "whose compile takes several. The default is the GPU's, or else sm_90.",
     .page = "architectures.md", .ownFlag = "--arch"},
    {.name = "block_m", .kind = Integer, .field = &Compiled::block_m, .users = kAll,
     .help = "The queries in a tile. By default, tuning results or the planner choose all "
             "tile options.",
     .page = "command.md#tiles", .fixed = &Info::block_m},
    {.name = "block_n", .kind = Integer, .field = &Compiled::block_n, .users = kAll,
     .help = "The keys in a tile.",
     .page = "command.md#tiles", .fixed = &Info::block_n},
    {.name = "stages", .kind = Integer, .field = &Compiled::stages, .users = kAll,
     .help = "The tiles of K and of V that shared memory holds at once.",
     .page = "command.md#tiles", .fixed = &Info::stages},
    {.name = "warps", .kind = Integer, .field = &Compiled::warps, .users = kAll,
     .help = "The warps that compute.",
     .page = "command.md#tiles", .fixed = &Info::warps},
    {.name = "bwd_block_m", .kind = Integer, .field = &Compiled::bwd_block_m, .users = kAll,
     .help = "The queries in a tile of the backward kernel that gives dK.",
     .page = "command.md#tiles", .fixed = &Info::bwd_block_m},
    {.name = "bwd_block_n", .kind = Integer, .field = &Compiled::bwd_block_n, .users = kAll,
     .help = "The keys in a tile of the backward kernel that gives dK.",
     .page = "command.md#tiles", .fixed = &Info::bwd_block_n},
    {.name = "bwd_stages", .kind = Integer, .field = &Compiled::bwd_stages, .users = kAll,
     .help = "The tiles of Q and of dO that the backward pass holds in shared memory at once.",
     .page = "command.md#tiles", .fixed = &Info::bwd_stages},
    {.name = "bwd_warps", .kind = Integer, .field = &Compiled::bwd_warps, .users = kAll,
     .help = "The warps that compute in the backward kernel that gives dK.",
     .page = "command.md#tiles", .fixed = &Info::bwd_warps},
    {.name = "tiny_len", .kind = Integer, .field = &Compiled::tiny_len, .users = kAll,
     .help = "Adds kernels for calls whose sequences have at most this many tokens; 0 adds none. "
             "By default, a call's shapes decide.",
     .page = "architectures.md#tiny-sequences", .least = 0},
    {.name = "line_info", .kind = Flag, .field = &Compiled::line_info, .users = kAll,
     .help = "Puts line information in the PTX, for profilers and debuggers.",
     .page = "debugging.md#profiling"},
  };
  // clang-format on
}

std::span<const Option> allOptions() {
  // Never destroyed, since a daemon thread may still make calls while the process exits.
  static const auto &table = *new std::vector(makeTable());
  return table;
}

} // namespace attnc
