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

static void norm_row(const Norm *norm, const float *input, float *output) {
  const int64_t width = norm->width, whole = width / LANES * LANES;
  float mean = 0;
  if (norm->centred) {
    Floats sums = {0};
    for (int64_t at = 0; at < width; at += LANES)
      sums += load_some(input + at, width - at);
    mean = total(sums) / (float)width;
  }
  Floats squares = {0};
  for (int64_t at = 0; at < whole; at += LANES) {
    Floats x = load(input + at) - mean;
    squares = madd(x, x, squares);
  }
  float sum = total(squares);
  for (int64_t at = whole; at < width; at++)
    sum += (input[at] - mean) * (input[at] - mean);
  const float factor = 1 / __builtin_sqrtf(sum / (float)width + norm->epsilon);
  for (int64_t at = 0; at < width; at += LANES) {
    const int64_t left = width - at;
    Floats y = (load_some(input + at, left) - mean) * factor * load_some(norm->gain + at, left);
    store_some(output + at, norm->bias ? y + load_some(norm->bias + at, left) : y, left);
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
