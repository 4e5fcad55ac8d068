/* What a real engine's layers would supply: each token's Q, K and V, here made up, in bf16. */
#ifndef MODEL_H
#define MODEL_H

#include <stdint.h>

enum { HEADS = 4, KV_HEADS = 2, DIM = 64, WINDOW = 150 };
enum Matrix { Q, K, V };

/* Writes [heads, DIM]. */
void project(enum Matrix matrix, int request, int position, uint16_t *row);

/* The largest error of a token's output, [HEADS, DIM], against attention in double. */
double errorOf(int request, int position, const uint16_t *output);

#endif
