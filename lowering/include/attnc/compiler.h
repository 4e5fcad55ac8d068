/* The attnc compiler: from source text to a bundle. The conventions of attnc/runtime.h apply. */
#ifndef ATTNC_COMPILER_H
#define ATTNC_COMPILER_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */
#include "attnc/runtime.h"

typedef enum attnc_emit {
  ATTNC_EMIT_BUNDLE = 0,
  ATTNC_EMIT_SIMULATOR_BUNDLE = 1, /* without GPU code, and so much quicker to make */
  ATTNC_EMIT_ATTN = 2,             /* the rest are text, whose form may change between releases */
  ATTNC_EMIT_TILE = 3,
  ATTNC_EMIT_LLVM = 4,
  ATTNC_EMIT_PTX = 5
} attnc_emit;

typedef struct attnc_compile_options {
  size_t struct_size;
  const char *file_name; /* for messages */
  int32_t emit;
  int32_t arch;  /* default 90 */
  int32_t dtype; /* default ATTNC_BF16 */
  int32_t head_dim;
  int32_t v_head_dim; /* default head_dim */
  int32_t packed;
  /* The queries and keys in a block of the caller's block lists. */
  int32_t list_block_q, list_block_kv;
  /* Each is honoured or refused. The planner picks those left at 0; with all four at 0, tiles that
   * attnc_remember_tiles stored come first. */
  int32_t block_m, block_n, stages, warps;
  int32_t dropout;
  /* Adds the backward pass; `deterministic` makes its results repeat bit for bit. */
  int32_t backward, deterministic;
  /* The float parameters whose gradients it gives too. Naming any implies `backward`, unless
   * `tangents` is set. */
  const char *const *learned;
  size_t learned_count;
  /* Of the kernel that gives dK. bwd_block_m counts queries, as block_m does. */
  int32_t bwd_block_m, bwd_block_n, bwd_stages, bwd_warps;
  /* Architectures besides `arch`. */
  const int32_t *more_archs;
  size_t more_arch_count;
  int32_t ignore_tuning;
  /* Keys and values are in pages. That excludes `backward`. */
  int32_t paged;
  /* Adds kernels that split the keys of short queries among multiprocessors, and attnc_merge. */
  int32_t decode;
  /* Looks for the bundle in the kernel cache on disk, and stores it there. */
  int32_t use_cache;
  /* An attnc_quantize. It excludes `backward`, `paged` and `decode`. */
  int32_t quantize;
  /* Each is `dtype`, the default, or ATTNC_E4M3; kv_dtype may also be ATTNC_E5M2. Those exclude
   * `backward`. */
  int32_t q_dtype, kv_dtype;
  /* Puts line information in the PTX, for profilers and debuggers. */
  int32_t line_info;
  /* Each key and each value of an 8-bit kv_dtype has a scale of its own. */
  int32_t token_scales;
  /* Adds the kernels of attnc_write_cache. */
  int32_t writer;
  /* K and V are a latent cache in ATTNC_E4M3 whose rows of 656 bytes hold their own scales. */
  int32_t scaled_rows;
  /* Adds kernels for calls whose sequences have at most this many queries and keys. */
  int32_t tiny_len;
  /* The forward pass can give each row's largest logit. That excludes `quantize`. */
  int32_t max_scores;
  /* Add the kernels of attnc_statistics and of attnc_tangents. The latter excludes `paged` and 8
   * bits, and takes the tangents of what is `learned`. */
  int32_t statistics, tangents;
} attnc_compile_options;

typedef struct attnc_output attnc_output;

ATTNC_API attnc_status attnc_compile(const char *source, size_t source_size,
                                     const attnc_compile_options *options, attnc_output **output);
ATTNC_API void attnc_output_free(attnc_output *output);

/* What `emit` asked for. It lives as long as the output, and a NUL follows it. */
ATTNC_API const void *attnc_output_data(const attnc_output *output, size_t *size);
/* The same as a handle, which lives as long as the output. For text it has no GPU code. */
ATTNC_API const attnc_bundle *attnc_output_bundle(const attnc_output *output);
/* Whether it came from the kernel cache. */
ATTNC_API int32_t attnc_output_was_cached(const attnc_output *output);

/* Stores the tiles of one pass of a bundle's first architecture, for later compiles of the same
 * source with the same options. `path`, if not NULL, receives the file's name, which is valid until
 * this thread's next call. docs/architectures.md says where the files are. */
ATTNC_API attnc_status attnc_remember_tiles(const attnc_bundle *bundle, int32_t backward,
                                            const char **path);

/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */
#endif
