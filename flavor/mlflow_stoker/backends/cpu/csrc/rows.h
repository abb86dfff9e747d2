// What is done to each token alone: norms, and rotary positions.
#ifndef STOKER_ROWS_H
#define STOKER_ROWS_H

#include "simd.h"
#include "thread_pool.h"

INLINE int64_t rows_in_task(const Worker *worker, int64_t rows) {
  return most(1, least(16, rows / worker->threads));
}

#define FOR_EACH_ROW(row, worker, rows) \
  FOR_EACH_TASK(task, worker, parts(rows, rows_in_task(worker, rows))) \
    for (int64_t step = rows_in_task(worker, rows), row = task * step; \
         row < least((task + 1) * step, rows); row++)

// Of a row's numbers, or of the squares of their distances from `mean`.
// Four sums overlap their waits.
INLINE float sum_row(int squares, const float *input, int64_t width, float mean) {
  Floats sums[4] = {0};
  int64_t at = 0;
#define ADD(v, x) sums[v] = squares ? madd(x - mean, x - mean, sums[v]) : sums[v] + x
  for (; at + 4 * LANES <= width; at += 4 * LANES)
    UNROLL for (int v = 0; v < 4; v++) ADD(v, load(input + at + v * LANES));
  for (; at + LANES <= width; at += LANES)
    ADD(0, load(input + at));
#undef ADD
  float sum = total((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; at < width; at++)
    sum += squares ? (input[at] - mean) * (input[at] - mean) : input[at];
  return sum;
}

static void norm_row(const Norm *given, const float *input, float *output) {
  const Norm norm = *given;
  const float width = (float)norm.width;
  const float mean = norm.centred ? sum_row(0, input, norm.width, 0) / width : 0;
  const float factor =
      1 / __builtin_sqrtf(sum_row(1, input, norm.width, mean) / width + norm.epsilon);
  for (int64_t at = 0; at < norm.width; at += LANES) {
    const int64_t left = norm.width - at;
    Floats y = (load_some(input + at, left) - mean) * factor * load_some(norm.gain + at, left);
    store_some(output + at, norm.bias ? y + load_some(norm.bias + at, left) : y, left);
  }
}

static void norm_rows(const NormCall *call, Worker *worker) {
  const int64_t width = call->norm->width;
  FOR_EACH_ROW(row, worker, call->rows) {
    norm_row(call->norm, call->input + row * width, call->output + row * width);
  }
}

// Turns each pair of numbers that lie half a head apart.
static void rotate_head(const float *head, const float *cos, const float *sin, int64_t width,
                        float *to) {
  const int64_t half = width / 2;
  for (int64_t low = 0, high = half; low < half; low += LANES, high += LANES) {
    const int64_t left = half - low;
    Floats a = load_some(head + low, left), b = load_some(head + high, left);
    store_some(to + low, a * load_some(cos + low, left) - b * load_some(sin + low, left), left);
    store_some(to + high, b * load_some(cos + high, left) + a * load_some(sin + high, left), left);
  }
}

#endif
