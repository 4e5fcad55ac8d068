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
  /* Called on the launching thread, once for each source line whose index leaves its tensor for a
   * real pair. Both are kept while the device or a module on it lives. Without it, indices are not
   * checked, which is quicker. */
  void (*warn)(void *user, const char *message);
  void *user;
} attnc_simulator_options;

/* Its memory is the host's, streams mean nothing, and a launch returns when it is done. A deadlock,
 * a race in shared memory or an access outside a tensor fails it with ATTNC_DEVICE_ERROR.
 * `options` may be NULL. */
ATTNC_API attnc_status attnc_device_open_simulator(const attnc_simulator_options *options,
                                                   attnc_device **device);

typedef enum attnc_reference_kind {
  /* fp64 throughout, except for floats that the program compares or turns into integers. */
  ATTNC_REFERENCE_TRUTH = 0,
  /* Unfused attention that rounds S, P and O to the bundle's dtype: the yardstick for errors. */
  ATTNC_REFERENCE_PLAIN = 1
} attnc_reference_kind;

/* Computes a call from the bundle's source alone. Every tensor is in host memory, with any strides,
 * and out and lse are ATTNC_F64. */
ATTNC_API attnc_status attnc_reference(const attnc_bundle *bundle, const attnc_call *call,
                                       int32_t kind);
/* Likewise the gradients, all ATTNC_F64. It ignores out and lse. The plain kind also rounds dP, dS
 * and each gradient. */
ATTNC_API attnc_status attnc_reference_backward(const attnc_bundle *bundle, const attnc_call *call,
                                                int32_t kind);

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
