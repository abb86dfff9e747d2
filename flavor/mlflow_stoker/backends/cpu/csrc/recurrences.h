// Layers that keep one state for each row. A task takes its part of the state through all of a
// step's segments in order, so that a segment may start from what an earlier one left.
#ifndef STOKER_RECURRENCES_H
#define STOKER_RECURRENCES_H

#include "functions.h"
#include "thread_pool.h"

enum {
  CHANNELS_IN_TASK = 256,
  COLUMN_VECTORS = 4, // of a state, whose sums are in registers together
};

// The input at `token` of a segment, where those before its first are in its state.
INLINE const float *input_at(const ConvolutionCall *call, const float *inputs, const float *state,
                             int64_t token) {
  return token < 0 ? state + (call->count - 1 + token) * call->channels
                   : inputs + token * call->channels;
}

static void convolve(const ConvolutionCall *call, Worker *worker) {
  const int64_t channels = call->channels, kept = call->count - 1;
  FOR_EACH_TASK(task, worker, parts(channels, CHANNELS_IN_TASK)) {
    const int64_t low = task * CHANNELS_IN_TASK, width = least(CHANNELS_IN_TASK, channels - low);
    const float *inputs = call->input + low;
    float *output = call->output + low;
    for (int64_t index = 0; index < call->state_segments.count; index++) {
      const StateSegment own = call->state_segments.each[index];
      const float *state = call->states + own.source * kept * channels + low;
      for (int64_t token = 0; token < own.size; token++, output += channels)
        for (int64_t at = 0; at < width; at += LANES) {
          Floats sum = splat(0);
          for (int64_t tap = 0; tap <= kept; tap++)
            sum =
                madd(load_some(input_at(call, inputs, state, token - kept + tap) + at, width - at),
                     load_some(call->taps + tap * channels + low + at, width - at), sum);
          store_some(output + at, sum, width - at);
        }
      for (int64_t tap = 0; tap < kept; tap++)
        memmove(call->states + (own.target * kept + tap) * channels + low,
                input_at(call, inputs, state, own.size - kept + tap),
                (size_t)width * sizeof(float));
      inputs += own.size * channels;
    }
  }
}

// Takes `vectors` vectors of a head's columns, from number `column`, past one token. Only the
// first `left` numbers of a vector exist.
INLINE void scan_token(int vectors, int64_t left, const ScanCall *call, int64_t token, int64_t head,
                       int64_t column, const float *from, float *to) {
  const int64_t rows = call->key_width, width = call->value_width, own = token * call->heads + head;
  const int64_t key_head = token * call->key_heads + head / (call->heads / call->key_heads);
  const float *key = call->keys + key_head * rows, *query = call->queries + key_head * rows;
  const float *kept = call->kept + own * call->kept_width;
  const int64_t by_row = call->kept_width > 1;
  Floats value[COLUMN_VECTORS], sums[COLUMN_VECTORS];
  UNROLL for (int v = 0; v < vectors; v++) {
    value[v] = load_some(call->values + own * width + column + v * LANES, left);
    sums[v] = splat(0);
  }
  if (call->strength) {
    for (int64_t row = 0; row < rows; row++) {
      const Floats weight = splat(key[row] * kept[row * by_row]);
      UNROLL for (int v = 0; v < vectors; v++) {
        sums[v] = madd(weight, load_some(from + row * width + column + v * LANES, left), sums[v]);
      }
    }
    UNROLL for (int v = 0; v < vectors; v++) {
      value[v] = (value[v] - sums[v]) * call->strength[own];
      sums[v] = splat(0);
    }
  }
  for (int64_t row = 0; row < rows; row++) {
    const Floats share = splat(kept[row * by_row]), k = splat(key[row]), q = splat(query[row]);
    UNROLL for (int v = 0; v < vectors; v++) {
      const int64_t at = row * width + column + v * LANES;
      const Floats state = madd(k, value[v], load_some(from + at, left) * share);
      store_some(to + at, state, left);
      sums[v] = madd(q, state, sums[v]);
    }
  }
  UNROLL for (int v = 0; v < vectors; v++) {
    store_some(call->output + own * width + column + v * LANES, sums[v], left);
  }
}

// With rates a head is one channel, so the lanes are the numbers of its key.
static void scan_channel(const ScanCall *call, int64_t token, int64_t head, const float *from,
                         float *to) {
  const int64_t width = call->key_width, own = token * call->heads + head;
  const int64_t key_head = token * call->key_heads + head / (call->heads / call->key_heads);
  Floats sums = {0};
  for (int64_t at = 0; at < width; at += LANES) {
    const int64_t left = width - at, key = key_head * width + at;
    const Floats kept =
        exponential(load_some(call->rates + head * width + at, left) * call->kept[own]);
    const Floats state = madd(load_some(call->keys + key, left), splat(call->values[own]),
                              load_some(from + at, left) * kept);
    store_some(to + at, state, left);
    sums = madd(load_some(call->queries + key, left), state, sums);
  }
  call->output[own] = total(sums);
}

static void scan_head(const ScanCall *call, int64_t head) {
  const int64_t width = call->value_width, size = call->key_width * width;
  int64_t first = 0;
  for (int64_t index = 0; index < call->state_segments.count; index++) {
    const StateSegment own = call->state_segments.each[index];
    const float *source = call->states + (own.source * call->heads + head) * size;
    float *target = call->states + (own.target * call->heads + head) * size;
    if (!own.size)
      memmove(target, source, (size_t)size * sizeof(float));
    // Columns do not affect each other, so a few stay in the nearest cache for all the tokens.
    for (int64_t column = 0; column < width;) {
      const int wide = width - column >= COLUMN_VECTORS * LANES;
      for (int64_t token = first; token < first + own.size; token++) {
        const float *from = token == first ? source : target;
        if (call->rates)
          scan_channel(call, token, head, from, target);
        else if (wide)
          scan_token(COLUMN_VECTORS, LANES, call, token, head, column, from, target);
        else
          scan_token(1, width - column, call, token, head, column, from, target);
      }
      column += wide ? COLUMN_VECTORS * LANES : LANES;
    }
    first += own.size;
  }
}

static void scan_heads(const ScanCall *call, Worker *worker) {
  const int64_t size = call->rates ? LINE : 1; // so that two tasks do not write to one line
  FOR_EACH_TASK(task, worker, parts(call->heads, size)) {
    for (int64_t head = task * size; head < least((task + 1) * size, call->heads); head++)
      scan_head(call, head);
  }
}

#endif
