/* The attnc runtime: loads bundles and launches their kernels. It needs no LLVM, and opens libcuda
 * only when a CUDA device is asked for.
 *
 * Errors     Every function that can fail returns a status; attnc_last_error() has the message.
 * Structs    Each begins with its own size, so that later versions can add fields. Zero it and set
 *            struct_size first: `attnc_call call = {sizeof call};`. A zero field is the default.
 * Ownership  The caller owns each handle that it is given, and may free handles in any order once
 *            their work on the device has finished. Nothing that it passes in is kept.
 * Threads    Any number of threads may use one handle at once.
 */
#ifndef ATTNC_RUNTIME_H
#define ATTNC_RUNTIME_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define ATTNC_API extern "C" __attribute__((visibility("default")))
#else
#define ATTNC_API extern
#endif

typedef enum attnc_status {
  ATTNC_OK = 0,
  ATTNC_INVALID_ARGUMENT = 1,
  ATTNC_INVALID_PROGRAM = 2, /* the message reads file:line:column: error: ... */
  ATTNC_INVALID_BUNDLE = 3,
  ATTNC_UNSUPPORTED = 4, /* well formed, but this bundle, device or release cannot do it */
  ATTNC_NO_DEVICE = 5,
  ATTNC_DEVICE_ERROR = 6,
  ATTNC_OUT_OF_MEMORY = 7,
  ATTNC_INTERNAL_ERROR = 8
} attnc_status;

/* The message of this thread's last failure. Valid until its next one. */
ATTNC_API const char *attnc_last_error(void);
/* Sets that message. For libraries built on this one. */
ATTNC_API void attnc_set_last_error(const char *message);
ATTNC_API const char *attnc_version(void);

typedef enum attnc_dtype {
  ATTNC_BF16 = 1,
  ATTNC_F16 = 2,
  ATTNC_F32 = 3,
  ATTNC_BOOL = 4, /* one byte */
  ATTNC_I32 = 5,
  ATTNC_I64 = 6,
  ATTNC_F64 = 7,  /* scalars, captured tensors and the reference's results */
  ATTNC_E4M3 = 8, /* one byte: no infinities, 448 at most; for q, k and v only */
  ATTNC_E5M2 = 9  /* one byte: the high half of an f16; for k and v only */
} attnc_dtype;

typedef enum attnc_quantize {
  ATTNC_QUANTIZE_NONE = 0,
  ATTNC_QUANTIZE_INT8 = 1, /* Q and K in INT8 */
  ATTNC_QUANTIZE_FP8 = 2   /* likewise, and P and V in E4M3 */
} attnc_quantize;

/*--- Bundles ------------------------------------------------------------------------------------*/

typedef struct attnc_bundle attnc_bundle;

/* A bundle is code: trust it as you would a library. */
ATTNC_API attnc_status attnc_bundle_load(const void *bytes, size_t size, attnc_bundle **bundle);
ATTNC_API attnc_status attnc_bundle_load_file(const char *path, attnc_bundle **bundle);
ATTNC_API void attnc_bundle_free(attnc_bundle *bundle);

typedef struct attnc_bundle_info {
  size_t struct_size;
  int32_t format_version;
  int32_t arch; /* 90 for sm_90 */
  int32_t dtype;
  int32_t head_dim, v_head_dim;
  int32_t packed;
  int32_t list_block_q, list_block_kv; /* 0 without block lists */
  int32_t block_m, block_n, stages, warps;
  int32_t shared_bytes, shared_limit;
  int32_t parameter_count;
  int32_t dropout, backward, deterministic;
  /* Of the kernel that gives dK; the shared memory is the most that any backward kernel takes. */
  int32_t bwd_block_m, bwd_block_n, bwd_stages, bwd_warps, bwd_shared_bytes;
  /* Whether a pass uses mma.sync, and so also runs on other architectures. */
  int32_t portable, bwd_portable;
  int32_t arch_count;
  int32_t paged, decode;
  /* Of the kernel for calls of at most 16 queries a sequence, which shares block_n. */
  int32_t decode_block_m, decode_stages, decode_warps, decode_shared_bytes;
  int32_t quantize, q_dtype, kv_dtype;
  int32_t token_scales, writer, scaled_rows;
  int32_t max_scores, statistics, tangents;
  /* Whether the program's weights are not divided by their sum. Its LSE is then 0, or NaN. */
  int32_t unnormalized;
} attnc_bundle_info;

/* For the bundle's first architecture, and for any of them. */
ATTNC_API attnc_status attnc_bundle_get_info(const attnc_bundle *bundle, attnc_bundle_info *info);
ATTNC_API attnc_status attnc_bundle_get_arch_info(const attnc_bundle *bundle, int32_t index,
                                                  attnc_bundle_info *info);

/* A scalar or a captured tensor that the program declares. Its strings live as long as the bundle.
 */
typedef struct attnc_parameter {
  size_t struct_size;
  const char *name;
  int32_t dtype;
  int32_t rank;              /* 0 for a scalar */
  int64_t sizes[4];          /* constant sizes, where size_names has NULL */
  const char *size_names[4]; /* "kv_len", or a name of the program's own */
  int32_t in_mask;           /* whether a plan depends on it */
  int32_t has_default;
  double default_value;
  int32_t learned; /* whether the backward pass gives its gradient */
} attnc_parameter;

ATTNC_API attnc_status attnc_bundle_get_parameter(const attnc_bundle *bundle, int32_t index,
                                                  attnc_parameter *parameter);

/*--- Devices ------------------------------------------------------------------------------------*/

typedef struct attnc_device attnc_device;

/* Launches use the calling thread's CUDA context if that is on this GPU, else its primary one. */
ATTNC_API attnc_status attnc_device_open_cuda(int32_t ordinal, attnc_device **device);
ATTNC_API void attnc_device_free(attnc_device *device);

typedef struct attnc_device_info {
  size_t struct_size;
  const char *name; /* lives as long as the device */
  int32_t arch;
  int32_t multiprocessors;
  int32_t shared_limit; /* bytes for one block */
  int32_t compile_arch; /* what to compile for: arch, unless this release does not know that */
} attnc_device_info;

ATTNC_API attnc_status attnc_device_get_info(const attnc_device *device, attnc_device_info *info);

/* Conveniences for programs without CUDA code of their own. Launches never use them. Allocations
 * are aligned to 256 bytes. A copy goes in any direction, after the stream's work, and waits. */
ATTNC_API attnc_status attnc_device_allocate(attnc_device *device, size_t bytes, void **memory);
ATTNC_API void attnc_device_release(attnc_device *device, void *memory);
ATTNC_API attnc_status attnc_device_copy(attnc_device *device, void *to, const void *from,
                                         size_t bytes, void *stream);
/* The device time of whatever `enqueue` puts on the stream. Waits for it. */
ATTNC_API attnc_status attnc_device_time(attnc_device *device, void *stream,
                                         attnc_status (*enqueue)(void *user), void *user,
                                         double *milliseconds);

/*--- Calls --------------------------------------------------------------------------------------*/

/* A strided view of device memory. */
typedef struct attnc_tensor {
  size_t struct_size;
  void *data;
  int32_t dtype;
  int32_t rank; /* 0 to 4 */
  int64_t shape[4];
  int64_t strides[4]; /* in elements */
} attnc_tensor;

/* `number`, or `tensor` if that is not NULL. A scalar given as a tensor of one element is read on
 * the device, at each replay of a graph. */
typedef struct attnc_value {
  size_t struct_size;
  const char *name; /* for bindings and gradients only */
  double number;
  const attnc_tensor *tensor;
} attnc_value;

/* A mask's tile classes and order of work, in the caller's device memory. That of a decode bundle
 * also lists the splits and the shared prefixes. Launches only read it. */
typedef struct attnc_plan {
  size_t struct_size;
  void *memory; /* aligned to 16 bytes */
  size_t bytes;
  uint64_t identity[4];                /* set by attnc_plan_fill */
  uint64_t list_identity, list_offset; /* likewise */
} attnc_plan;

typedef struct attnc_call {
  size_t struct_size;

  /* [batch, heads, length, dim], or [total, heads, dim] for a packed bundle. The last stride is 1.
   * The address and the other strides are multiples of 16 bytes (8 for 8-bit floats), and not
   * negative. For a paged bundle, k and v are [pages, page size, heads, dim], and strides give any
   * other order. */
  const attnc_tensor *q, *k, *v, *out;
  /* Optional. f32 [batch, heads, q_len], or [heads, total]; any strides. */
  const attnc_tensor *lse;

  /* By value. NULL for 1 / sqrt(head_dim). */
  const attnc_value *scale;
  const attnc_value *bindings;
  size_t binding_count;

  /* For a chunk of a longer sequence. Each is optional: one integer, or i32 [batch]. A whole length
   * defaults to the offset plus the chunk's length. With align_end, the queries are the last
   * positions of the keys' whole sequence, and q_offset and q_whole_len must be NULL. */
  const attnc_value *q_offset, *kv_offset, *q_whole_len, *kv_whole_len;
  int32_t align_end;

  /* For a packed bundle: i32 [batch + 1], and bounds on one sequence's lengths (0: the totals).
   * A sequence past a bound takes a slow path. Query rows after the last sequence see no key. A
   * paged bundle takes no cu_seqlens_kv, and its max_kv_len applies whether or not it is packed. */
  const attnc_tensor *cu_seqlens_q, *cu_seqlens_kv;
  int64_t max_q_len, max_kv_len;

  /* For a bundle with block lists; either pair may be NULL. Counts are i32 [batch, heads, query
   * blocks] and indices i32 [batch, heads, query blocks, any]; batch and heads may be 1, and heads
   * may be those of k. With packed queries and blocks of one query, they may instead be
   * [total, heads] and [total, heads, any]. */
  const attnc_tensor *partial_counts, *partial_indices, *full_counts, *full_indices;

  /* Optional. Without one, the call makes its own in the workspace. */
  const attnc_plan *plan;

  /* Aligned to 16 bytes; its contents do not matter. Calls that may overlap need one each. */
  void *workspace;
  size_t workspace_bytes;
  void *stream; /* a CUstream or cudaStream_t */

  /* For a bundle with dropout: the probability of dropping a weight, from 0 to below 1, and the
   * generator's state. Give both passes the same. `dropout_state`, if not NULL, is i64 [2] with the
   * seed and the offset, and is read on the device in place of the two numbers. */
  double dropout;
  uint64_t dropout_seed, dropout_offset;
  const attnc_tensor *dropout_state;

  /* For the backward pass, which also reads `out` and `lse` as the forward pass left them. Each is
   * shaped and aligned like what it is the gradient of. `dlse` is optional. With lists for each
   * query and a head size above 256, `dv` may be the first columns of `dk`, which then get the sum.
   */
  const attnc_tensor *dout, *dlse, *dq, *dk, *dv;
  /* For each learned parameter: its name, and a tensor of its shape with any strides. That is f32,
   * or of the parameter's own 16-bit type. */
  const attnc_value *gradients;
  size_t gradient_count;
  /* Among how many blocks the backward pass divides each tile's work, and a decode bundle the keys
   * of each sequence of at most 16 queries; 0 lets them choose. */
  int32_t splits;
  /* At wide heads, from about 192, the backward pass on sm_90 keeps tiles of P and dS in the
   * workspace: this many bytes of them at most, or one row of tiles if that is more. 0 keeps the
   * workspace within 4 times Q's bytes or 128 MiB, and the tiles within 1 GiB. */
  int64_t stored_tile_cap;

  /* For a paged bundle: i32 [batch, any] and i32 [batch]. Key j of sequence b is row j % page size
   * of page page_table[b][j / page size]. A query that sees a page outside the cache is a fault. */
  const attnc_tensor *page_table, *kv_lens;

  /* For a decode bundle, in place of `splits`: the most keys in a split, rounded up to whole tiles.
   * With either, a sequence's results do not depend on the rest of the batch, bit for bit. With
   * this one, a row's do not depend on the other queries of its sequence either. */
  int64_t split_size;
  /* For a decode bundle: leaves the sink out. Of results to be merged, all but one must. */
  int32_t omit_sink;

  /* For matrices in 8 bits, which stand for their elements times these. Each is optional: a number,
   * or f32 [heads] or [batch, heads], by that matrix's heads. Either size may be 1.
   * A bundle with token_scales needs k_scale and v_scale as f32 tensors with any strides, shaped
   * like k without its last dimension; for a packed k, [1, total, heads].
   * One with scaled_rows takes neither: its k has whole rows of 656 bytes, and v their first 512.
   */
  const attnc_value *q_scale, *k_scale, *v_scale;

  /* Optional, for the forward pass where head_dim exceeds v_head_dim: the columns of the queries
   * from v_head_dim on, such as the rotary part of latent attention. `q` then has the others. */
  const attnc_tensor *q_tail;

  /* Optional, for the forward pass of a bundle with max_scores: each row's largest logit, like lse.
   */
  const attnc_tensor *max_scores;

  /* The results of attnc_statistics, each optional and with any strides. `entropy` is like lse.
   * The others come from the sums of the weights over blocks of pool_q x pool_kv pairs (0 counts as
   * 1), and over runs of heads: their own heads may be any divisor of q's. `weights` is f32 [batch,
   * heads, query blocks, key blocks]. `top_indices` is i32 [batch, heads, query blocks, k], and
   * gets the k largest of those blocks that have a visible pair, in ascending order, and then -1.
   * `top_counts` lacks that last dimension. A packed batch has as many blocks as max_q_len and
   * max_kv_len need; with a pool_q of 1 it may instead start with [total, heads]. */
  const attnc_tensor *entropy, *weights, *top_indices, *top_counts;
  int64_t pool_q, pool_kv;
} attnc_call;

/* A bundle's kernels, loaded on a device. */
typedef struct attnc_module attnc_module;

/* Does all the loading, and checks the shared memory against the device. Without the device's own
 * architecture in the bundle, it takes the nearest one whose kernels are portable and fit. */
ATTNC_API attnc_status attnc_module_load(attnc_device *device, const attnc_bundle *bundle,
                                         attnc_module **module);
/* Unloads the code. Its launches must have finished, and no graph that holds one may run again. */
ATTNC_API void attnc_module_free(attnc_module *module);
/* For the architecture that it took. */
ATTNC_API attnc_status attnc_module_get_info(const attnc_module *module, attnc_bundle_info *info);

/* These three read only the call's shapes, so its addresses may be NULL, and so may v, out and the
 * bindings. A size is enough for every smaller call, and may be 0. If the call has a plan,
 * attnc_supports also matches that against it, and needs what the mask reads. If it has a dout,
 * attnc_supports asks about the backward pass. */
ATTNC_API attnc_status attnc_supports(const attnc_module *module, const attnc_call *call);
ATTNC_API attnc_status attnc_workspace_size(const attnc_module *module, const attnc_call *call,
                                            size_t *bytes);
ATTNC_API attnc_status attnc_plan_size(const attnc_module *module, const attnc_call *call,
                                       size_t *bytes);

/* Enqueues attention on the call's stream. It allocates no device memory, never waits for the
 * device, and can be captured in a CUDA graph. */
ATTNC_API attnc_status attnc_forward(const attnc_module *module, const attnc_call *call);

/* The same for gradients, with a bundle compiled for them. They are written, not added to. The size
 * also needs the shapes of the learned parameters. */
ATTNC_API attnc_status attnc_backward_workspace_size(const attnc_module *module,
                                                     const attnc_call *call, size_t *bytes);
ATTNC_API attnc_status attnc_backward(const attnc_module *module, const attnc_call *call);

/* The same for statistics of the weights, with a bundle compiled for them. It ignores v, out, the
 * plan and dropout. An `lse` is read as the forward pass left it, and saves finding it again. */
ATTNC_API attnc_status attnc_statistics_workspace_size(const attnc_module *module,
                                                       const attnc_call *call, size_t *bytes);
ATTNC_API attnc_status attnc_statistics(const attnc_module *module, const attnc_call *call);

/* Attention and its forward-mode derivative in one pass, with a bundle compiled for tangents. It
 * reads the tangents dq, dk and dv, and in `gradients` an f32 one for each learned parameter. It
 * writes out and its tangent dout, and optionally lse and dlse. It ignores the plan. */
ATTNC_API attnc_status attnc_tangents_workspace_size(const attnc_module *module,
                                                     const attnc_call *call, size_t *bytes);
ATTNC_API attnc_status attnc_tangents(const attnc_module *module, const attnc_call *call);

/* A fault is bad data that only the device can see: an index outside its tensor, a page outside the
 * cache, or an impossible length or position. The rows that depend on it become NaN in every
 * result, the device goes on, and the module remembers the cause. */
typedef struct attnc_fault {
  size_t struct_size;
  const char *cause; /* NULL if there was no fault; lives as long as the module */
  int32_t sequence;  /* one that it affected, or -1 if it is of the whole batch */
} attnc_fault;

/* Waits for the stream, and gives one of the faults that the module's launches in the current CUDA
 * context have met since this was last called. It forgets them all. Not for use during a capture.
 */
ATTNC_API attnc_status attnc_take_fault(const attnc_module *module, void *stream,
                                        attnc_fault *fault);

/* Enqueues the filling of a plan, likewise. Of the call it needs the shapes of q and k, and what
 * the mask reads. The plan then serves any module with the same mask and tiles, for calls with the
 * same lengths and values; a mismatch that the host can see is refused. Refill it after changing
 * device data: a stale plan gives wrong results, but never hangs or reads outside a tensor.
 * A module that has a backward pass fills the tables of both passes. */
ATTNC_API attnc_status attnc_plan_fill(const attnc_module *module, const attnc_call *call,
                                       attnc_plan *plan);

/* Attention over several sets of keys, from the results for each. The two dimensions of rows may
 * mean anything, and strides are free. The results must not overlap the parts. */
typedef struct attnc_merge_call {
  size_t struct_size;
  const attnc_tensor *part_outs; /* [parts, m, n, dim] in the bundle's dtype, for any dim */
  const attnc_tensor *part_lses; /* f32 [parts, m, n]; a part whose LSE is infinite is empty */
  const attnc_tensor *out;       /* [m, n, dim] */
  const attnc_tensor *lse;       /* optional; f32 [m, n] */
  void *stream;

  /* In place of part_outs and part_lses: the parts, each where it lies. `out` then has 1 to 4
   * dimensions, and every LSE has all of them but the last. `out` may be the same view as a part.
   */
  const attnc_tensor *const *outs, *const *lses;
  size_t part_count;
  /* For more than 8 of those. Aligned to 16 bytes; its contents do not matter. */
  void *workspace;
  size_t workspace_bytes;
} attnc_merge_call;

/* Enqueues that, with any decode bundle of the dtype. */
ATTNC_API attnc_status attnc_merge(const attnc_module *module, const attnc_merge_call *call);
/* It reads only shapes, so the addresses may be NULL. */
ATTNC_API attnc_status attnc_merge_workspace_size(const attnc_module *module,
                                                  const attnc_merge_call *call, size_t *bytes);

/* New keys and values, and their places in a cache. All strides are free, and each table of
 * integers may be i32 or i64. Nothing that is written may overlap anything that is read. */
typedef struct attnc_write_call {
  size_t struct_size;
  /* [tokens, heads, dim] with slots or cu_seqlens, and otherwise [batch, count, heads, dim]. They
   * are in the bundle's dtype, or are already in its kv_dtype. Each may have any head size. */
  const attnc_tensor *k, *v;
  /* [pages, page size, heads, dim] in the bundle's kv_dtype. */
  const attnc_tensor *k_cache, *v_cache;

  /* [tokens]. Slot s is row s % page size of page s / page size, and -1 leaves a token out. */
  const attnc_tensor *slots;

  /* In place of slots: the keys that the sequences have so far, as one integer or [batch]. Sequence
   * b has the pages in row batch_index[b] of page_table, or in row b. Without a page_table, that
   * index is its one page. cu_seqlens is [batch + 1]; tokens after the last sequence are left out.
   */
  const attnc_value *kv_lens;
  const attnc_tensor *page_table, *batch_index, *cu_seqlens;
  /* Optional results, for attention: i32 [batch], which is -1 for a sequence that has no room, and
   * i32 [batch, the columns of page_table, or 1]. */
  const attnc_tensor *new_kv_lens, *new_page_table;

  /* For quantising, as in attnc_call: elements are divided by these. With token_scales, each row's
   * scale is computed, and written to these tensors. */
  const attnc_value *k_scale, *v_scale;

  /* Optional: the rotary embedding of each key's first 2 x pairs elements. The tables are
   * [positions, pairs] of one type: f32, f16 or bf16. Element i is paired with i + pairs, or if
   * interleaved with its neighbour. With slots, `positions` is [tokens]. Otherwise it is optional,
   * and is [batch] with the position of each first new token in place of kv_lens. */
  const attnc_tensor *rotary_cos, *rotary_sin, *positions;
  int32_t rotary_interleaved;
  /* Puts all of a sequence's queries at the position of its first new token. */
  int32_t q_stays;
  /* Optional: queries in the bundle's q_dtype, and where they go once rotated. Their dimensions are
   * as for k, with cu_seqlens_q in place of cu_seqlens. */
  const attnc_tensor *q, *q_out, *cu_seqlens_q;
  void *stream;
} attnc_write_call;

/* Enqueues one kernel that writes them, with a bundle that has a writer. It needs no workspace. A
 * token that has no place in the cache is a fault, and is not written. */
ATTNC_API attnc_status attnc_write_cache(const attnc_module *module, const attnc_write_call *call);

typedef enum attnc_tile_class {
  ATTNC_TILE_EMPTY = 0,
  ATTNC_TILE_FULL = 1,
  ATTNC_TILE_PARTIAL = 3
} attnc_tile_class;

typedef struct attnc_tile_report {
  size_t struct_size;
  /* Results: BLOCK_M x BLOCK_N tiles, summed over sequences and query heads. */
  int64_t full, partial, empty;
  /* If `classes` is not NULL, it receives those of one sequence and head, row by row. */
  uint8_t *classes;
  size_t class_capacity;
  int32_t sequence, head;
  /* Results: the tiles of the kernel that serves the call. */
  int32_t block_m, block_n;
  /* Results: that kernel's order of tokens, as docs/order.md describes it, with the outermost axis
   * first, for the sequence `sequence`. Its tiles then cover q_rows x kv_rows, and its tokens start
   * at the positions q_first and kv_first. All are 0 for the caller's own order. */
  int64_t q_rows, kv_rows;
  int32_t grid_rank, grid_start;
  int32_t grid[8], brick[8];
  int64_t q_first, kv_first;
} attnc_tile_report;

/* Reads the call's plan back, and so waits for the stream. For inspection, not for hot paths. */
ATTNC_API attnc_status attnc_plan_report(const attnc_module *module, const attnc_call *call,
                                         attnc_tile_report *report);

/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */
#endif
