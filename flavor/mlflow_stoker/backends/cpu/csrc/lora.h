// LoRA adapters, each row with its own: a row is narrowed to its adapter's rank, and then widened
// to the layer's outputs. Both sums have one order, whatever the rows beside it.
#ifndef STOKER_LORA_H
#define STOKER_LORA_H

#include "simd.h"
#include "stoker.h"

enum {
  CHAINS = 4, // sums that take the inputs in turn, so that a row alone keeps the multipliers busy
  NARROW_ROWS = REGISTERS / 8,
  WIDE_VECTORS = LANES > 8 ? 4 : 8,
};

// One adapter's part of a layer's updates. Its rank is 0 if it leaves the layer alone.
typedef struct {
  int64_t first, rank;
} Share;

INLINE Share share_of(const Matrix *matrix, int64_t adapter) {
  const int64_t *bounds = matrix->updates.bounds;
  if (adapter < 0 || !bounds)
    return (Share){0, 0};
  return (Share){bounds[adapter], bounds[adapter + 1] - bounds[adapter]};
}

// Lanes are ranks. Those past the adapter's own read its neighbours' weights, and are never used.
INLINE void narrow_tile(int rows, const float *down, int64_t rank, const float *input,
                        int64_t inputs, float *narrowed, int64_t width) {
  for (int64_t lane = 0; lane < rank; lane += LANES) {
    Floats sums[NARROW_ROWS][CHAINS] = {0};
    int64_t at = 0;
    for (; at + CHAINS <= inputs; at += CHAINS) {
      UNROLL for (int chain = 0; chain < CHAINS; chain++) {
        const float *from = down + (at + chain) * rank + lane;
        __builtin_prefetch(from + 32 * rank);
        const Floats weights = load(from);
        UNROLL for (int row = 0; row < rows; row++) {
          const Floats x = splat(input[row * inputs + at + chain]);
          sums[row][chain] = madd(x, weights, sums[row][chain]);
        }
      }
    }
    UNROLL for (int row = 0; row < rows; row++) {
      Floats sum = (sums[row][0] + sums[row][1]) + (sums[row][2] + sums[row][3]);
      for (int64_t rest = at; rest < inputs; rest++)
        sum = madd(splat(input[row * inputs + rest]), load(down + rest * rank + lane), sum);
      store(narrowed + row * width + lane, sum);
    }
  }
}

// For the rows from `row` up to `end`.
static void narrow(const Matrix *matrix, const LoraMapping *lora, const float *input, int64_t row,
                   int64_t end, float *narrowed) {
  const int64_t inputs = matrix->inputs, width = lora->width;
  for (int64_t alike; row < end; row += alike) {
    const int64_t *adapters = lora->adapters + row;
    for (alike = 1; alike < least(NARROW_ROWS, end - row) && adapters[alike] == *adapters;)
      alike++;
    alike = alike == NARROW_ROWS ? alike : 1;
    const Share share = share_of(matrix, *adapters);
    if (!share.rank)
      continue;
    const float *down = matrix->updates.down + share.first * inputs, *from = input + row * inputs;
    if (alike == NARROW_ROWS)
      narrow_tile(NARROW_ROWS, down, share.rank, from, inputs, narrowed + row * width, width);
    else
      narrow_tile(1, down, share.rank, from, inputs, narrowed + row * width, width);
  }
}

INLINE const float *up_of(const Matrix *matrix, Share share, int64_t panel) {
  const int64_t panels = parts(matrix->outputs, PANEL);
  return matrix->updates.up + (share.first * panels + panel * share.rank) * PANEL;
}

// One panel of the updates of `rows` rows from `first`. A row with no adapter gets zeros.
static void widen_updates(const Matrix *matrix, const LoraMapping *lora, const float *narrowed,
                          int64_t panel, int64_t next_panel, int64_t first, int64_t rows,
                          float (*updates)[PANEL]) {
  for (int64_t row = 0; row < rows; row++) {
    const Share share = share_of(matrix, lora->adapters[first + row]);
    const float *up = up_of(matrix, share, panel), *next = up_of(matrix, share, next_panel);
    const float *from = narrowed + (first + row) * lora->width;
    for (int64_t column = 0; column < PANEL; column += WIDE_VECTORS * LANES) {
      Floats sums[WIDE_VECTORS] = {0};
      for (int64_t at = 0; at < share.rank; at++) {
        UNROLL for (int v = 0; v < WIDE_VECTORS; v++) {
          const int64_t place = at * PANEL + column + v * LANES;
          if (v * LANES % 16 == 0)
            __builtin_prefetch(next + place, 0, 2);
          sums[v] = madd(splat(from[at]), load(up + place), sums[v]);
        }
      }
      UNROLL for (int v = 0; v < WIDE_VECTORS; v++)
          store(updates[row] + column + v * LANES, sums[v]);
    }
  }
}

#endif
