/* Attention on the CPU: a device for the runtime, and the fp64 reference. Both are in
 * libattnc_compiler. The conventions of attnc/runtime.h apply. */
#ifndef ATTNC_SIMULATOR_H
#define ATTNC_SIMULATOR_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */
#include "attnc/runtime.h"

typedef struct attnc_simulator_options {
  size_t struct_size;
  int32_t arch;            /* default 90 */
  int32_t multiprocessors; /* default 4, so that small problems reuse blocks too */
  int32_t shared_limit;    /* default: the architecture's */
  uint64_t seed;           /* of the order in which warps and blocks take turns */
  /* Called on the launching thread with the cause of a fault, which attnc_take_fault gives too.
   * Both are kept while the device or a module on it lives. */
  void (*warn)(void *user, const char *message);
  void *user;
  /* Called on the launching thread before a pass of 2^33 products or more, which takes the
   * simulator seconds to hours. A result other than 0 fails the call with ATTNC_UNSUPPORTED. */
  int32_t (*on_large_call)(void *user, const char *message);
} attnc_simulator_options;

/* Its memory is the host's, streams mean nothing, and a launch returns when it is done. A deadlock,
 * a race in shared memory or an access outside a tensor fails it with ATTNC_DEVICE_ERROR.
 * `options` may be NULL. */
ATTNC_API attnc_status attnc_device_open_simulator(const attnc_simulator_options *options,
                                                   attnc_device **device);

/* While this thread waits for the simulator, a reference or a judge, it calls `should_stop` about
 * 20 times a second. A result other than 0 fails that call with ATTNC_DEVICE_ERROR, and leaves its
 * results unfinished; all handles stay usable. NULL removes the check. */
ATTNC_API void attnc_set_interrupt_check(int32_t (*should_stop)(void *user), void *user);

typedef enum attnc_reference_kind {
  /* fp64 throughout, except for floats that the program compares or turns into integers. */
  ATTNC_REFERENCE_TRUTH = 0,
  /* Unfused attention that rounds S, P and O to the bundle's dtype: the yardstick for errors. */
  ATTNC_REFERENCE_PLAIN = 1,
  /* The same two on inputs that are quantised as the bundle's kernels do it, if they do. With
   * ATTNC_QUANTIZE_FP8 the second rounds P to E4M3. */
  ATTNC_REFERENCE_QUANTIZED = 2,
  ATTNC_REFERENCE_QUANTIZED_PLAIN = 3
} attnc_reference_kind;

/* Computes a call from the bundle's source alone. Every tensor is in host memory, with any strides,
 * and out and lse are ATTNC_F64. A call with a fault is refused. */
ATTNC_API attnc_status attnc_reference(const attnc_bundle *bundle, const attnc_call *call,
                                       int32_t kind);
/* Likewise the gradients, all ATTNC_F64. It ignores out and lse. The plain kind also rounds dP, dS
 * and each gradient. */
ATTNC_API attnc_status attnc_reference_backward(const attnc_bundle *bundle, const attnc_call *call,
                                                int32_t kind);

/* Likewise what attnc_statistics gives, but for the lists: entropy and weights, as ATTNC_F64. */
ATTNC_API attnc_status attnc_reference_statistics(const attnc_bundle *bundle,
                                                  const attnc_call *call, int32_t kind);
/* Likewise attnc_tangents, whose results are all ATTNC_F64. */
ATTNC_API attnc_status attnc_reference_tangents(const attnc_bundle *bundle, const attnc_call *call,
                                                int32_t kind);

/* Holds results to the accuracy rule, as `attnc check` does. One thread at a time may use it. */
typedef struct attnc_judge attnc_judge;

typedef struct attnc_judge_options {
  size_t struct_size;
  /* Before padding; the default is the bundle's. */
  int32_t head_dim, v_head_dim;
  /* About how many rows of the output to measure. The default is all, up to some seconds of work.
   * The others are searched for gross errors. A call with gradients is measured whole. */
  int64_t rows;
  /* The results are another kernel's, which need not quantise as the bundle does. */
  int32_t foreign;
} attnc_judge_options;

typedef struct attnc_verdict {
  size_t struct_size;
  int32_t passed;
  /* The report in both forms. They live until the judge's next use. */
  const char *text, *json;
} attnc_verdict;

ATTNC_API attnc_status attnc_judge_create(const attnc_bundle *bundle,
                                          const attnc_judge_options *options, attnc_judge **judge);
ATTNC_API void attnc_judge_free(attnc_judge *judge);
/* Computes the references for a call like attnc_reference's; with a dout, for its gradients too. */
ATTNC_API attnc_status attnc_judge_expect(attnc_judge *judge, const attnc_call *call);
/* Counts the errors of such a call's results, which are ATTNC_F64. The inputs are the last ones
 * expected. */
ATTNC_API attnc_status attnc_judge_add(attnc_judge *judge, const attnc_call *call);
/* Over all that was added since the last verdict. */
ATTNC_API attnc_status attnc_judge_finish(attnc_judge *judge, attnc_verdict *verdict);

typedef struct attnc_mask_window {
  size_t struct_size;
  int32_t sequence, head;
  /* Counted from the sequence's first query and key in the call. */
  int64_t first_row, first_column, rows, columns;
} attnc_mask_window;

/* Sets a byte of `visible` to 0 or 1 for each pair of the window, row by row. Of the call it needs
 * the shapes of q and k, and what the mask reads, in host memory. */
ATTNC_API attnc_status attnc_reference_mask(const attnc_bundle *bundle, const attnc_call *call,
                                            const attnc_mask_window *window, uint8_t *visible);

/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */
#endif
