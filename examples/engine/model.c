#include "model.h"

#include <math.h>

/* Multiples of 1/64 from -2 to 2, which bf16 holds exactly. */
static float element(enum Matrix matrix, int request, int position, int index) {
  uint32_t hash = ((matrix * 1000U + request) * 100000U + position) * 1000U + index;
  for (int round = 0; round < 3; ++round)
    hash = (hash ^ hash >> 15) * 0x2C1B3C6DU;
  return (float)(hash >> 24) / 64 - 2;
}

union Bits {
  float real;
  uint32_t word;
};

void project(enum Matrix matrix, int request, int position, uint16_t *row) {
  for (int i = 0; i < (matrix == Q ? HEADS : KV_HEADS) * DIM; ++i)
    row[i] = (union Bits){element(matrix, request, position, i)}.word >> 16;
}

double errorOf(int request, int position, const uint16_t *output) {
  double worst = 0;
  for (int head = 0; head < HEADS; ++head) {
    int ofKey = head / (HEADS / KV_HEADS) * DIM;
    double sums[DIM] = {0}, total = 0;
    for (int key = position; key >= 0 && position - key < WINDOW; --key) {
      double score = 0;
      for (int i = 0; i < DIM; ++i)
        score +=
            element(Q, request, position, head * DIM + i) * element(K, request, key, ofKey + i);
      double weight = exp(score / sqrt(DIM));
      total += weight;
      for (int i = 0; i < DIM; ++i)
        sums[i] += weight * element(V, request, key, ofKey + i);
    }
    for (int i = 0; i < DIM; ++i) {
      union Bits ours = {.word = (uint32_t)output[head * DIM + i] << 16};
      worst = isnan(ours.real) ? INFINITY : fmax(worst, fabs(ours.real - sums[i] / total));
    }
  }
  return worst;
}
