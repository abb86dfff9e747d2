// The nodes of a graph that take each token alone. Each function here computes one row.
#ifndef STOKER_ROW_NODES_H
#define STOKER_ROW_NODES_H

#include <math.h>

#include "functions.h"
#include "panels.h"
#include "rows.h"
#include "softmax.h"

// An operand of one number stands for a row of that number.
INLINE Floats operand_at(const Node *node, float *const *inputs, int nth, int64_t at) {
  const int64_t width = node->inputs[nth].width;
  return width == 1 ? splat(*inputs[nth]) : load_some(inputs[nth] + at, width - at);
}

INLINE Floats truth(Ints mask) { return where(mask, splat(1), splat(0)); }

static void pointwise(const Node *node, float *const *inputs, float *output) {
  const int64_t width = node->outputs->width;
#define A operand_at(node, inputs, 0, at)
#define B operand_at(node, inputs, 1, at)
#define VECTORS(function, value) \
  case function: \
    for (int64_t at = 0; at < width; at += LANES) \
      store_some(output + at, value, width - at); \
    break;
// Models use these on few numbers, such as the angles of a token's position.
#define NUMBERS(function, value) \
  case function: \
    for (int64_t at = 0; at < width; at++) { \
      const float x = inputs[0][node->inputs->width == 1 ? 0 : at]; \
      output[at] = value; \
    } \
    break;
  switch (node->function) {
    VECTORS(NEG, -A)
    VECTORS(ABS, magnitude(A))
    VECTORS(EXP, exponential(A))
    VECTORS(SIGMOID, sigmoid(A))
    VECTORS(TANH, hyperbolic_tangent(A))
    VECTORS(ADD, A + B)
    VECTORS(SUB, A - B)
    VECTORS(MUL, A * B)
    VECTORS(DIV, A / B)
    VECTORS(LARGER, where((A < B) | (B != B), B, A))
    VECTORS(SMALLER, where((B < A) | (B != B), B, A))
    VECTORS(EQ, truth(A == B))
    VECTORS(NE, truth(A != B))
    VECTORS(LT, truth(A < B))
    VECTORS(LE, truth(A <= B))
    VECTORS(WHERE, where(A != 0.0f, B, operand_at(node, inputs, 2, at)))
    NUMBERS(LOG, logf(x))
    NUMBERS(LOG1P, log1pf(x))
    NUMBERS(SQRT, sqrtf(x))
    NUMBERS(ERF, erff(x))
    NUMBERS(SIN, sinf(x))
    NUMBERS(COS, cosf(x))
    NUMBERS(FLOOR, floorf(x))
    NUMBERS(TRUNC, truncf(x))
    NUMBERS(POW, powf(x, inputs[1][node->inputs[1].width == 1 ? 0 : at]))
  default:
    for (int64_t at = 0; at < width; at += LANES)
      store_some(output + at, activate(node->function, A), width - at);
  }
#undef A
#undef B
#undef VECTORS
#undef NUMBERS
}

static void copy_runs(const Node *node, const float *input, float *output) {
  const Run *runs = node->data;
  for (const Run *run = runs; run < runs + node->count; run++) {
    const float *from = input + run->from;
    float *to = output + run->to;
    if (run->to_step == 1 && (run->from_step == 0 || run->from_step == 1)) {
      for (int64_t at = 0, count = run->count; at < count; at += LANES)
        store_some(to + at, run->from_step ? load_some(from + at, count - at) : splat(*from),
                   count - at);
    } else {
      for (int64_t at = 0; at < run->count; at++)
        to[at * run->to_step] = from[at * run->from_step];
    }
  }
}

// A row is [groups, size, inner], and the middle axis is added up.
static void sum_groups(const Node *node, const float *input, float *output) {
  const int64_t size = node->size, inner = node->outputs->width / node->count;
  for (int64_t group = 0; group < node->count; group++, input += size * inner, output += inner) {
    for (int64_t column = 0; column < inner; column += LANES) {
      Floats sums = {0};
      for (int64_t at = 0; at < size; at += inner == 1 ? LANES : 1)
        sums += load_some(input + at * inner + column, inner == 1 ? size - at : inner - column);
      store_some(output + column, inner == 1 ? splat(total(sums)) : sums, inner - column);
    }
  }
}

// NaN counts as the largest, as in torch, so that it is never hidden.
INLINE int exceeds(float a, float b) { return !(a <= b) && b == b; }

static void largest_of(const float *input, int64_t size, float *output) {
  float peak = *input;
  for (int64_t at = 1; at < size; at++)
    peak = exceeds(input[at], peak) ? input[at] : peak;
  *output = peak;
}

// By insertion. Of equal numbers the earlier comes first.
static void top_indices(const float *input, int64_t size, float *output, int64_t wanted) {
  for (int64_t index = 0; index < size; index++) {
    int64_t at = least(index, wanted);
    for (; at && exceeds(input[index], input[(int64_t)output[at - 1]]); at--)
      if (at < wanted)
        output[at] = output[at - 1];
    if (at < wanted)
      output[at] = (float)index;
  }
}

// Indices are computed by the graph, so the caller cannot check them. A bad one gives NaN.
INLINE int is_index(float index, int64_t size) { return index >= 0 && index < (float)size; }

static void take(const float *input, int64_t size, const float *indices, int64_t count,
                 float *output) {
  for (int64_t at = 0; at < count; at++)
    output[at] = is_index(indices[at], size) ? input[(int64_t)indices[at]] : NAN;
}

static void scatter(const float *indices, const float *values, int64_t count, float *output,
                    int64_t size) {
  int64_t at = 0;
  for (; at < count && is_index(indices[at], size); at++)
    output[(int64_t)indices[at]] = values[at];
  for (int64_t column = 0; at < count && column < size; column++)
    output[column] = NAN;
}

static void look_up_row(const Node *node, float index, float *output, int64_t width) {
  const int known = is_index(index, node->count);
  const int64_t start = known ? (int64_t)index * width : 0;
  for (int64_t at = 0; at < width; at += LANES) {
    Floats numbers;
    if (node->function == FLOAT32) {
      numbers = load_some((const float *)node->data + start + at, width - at);
    } else {
      Shorts some = {0};
      memcpy(&some, (const uint16_t *)node->data + start + at,
             2 * (size_t)least(LANES, width - at));
      numbers = node->function == FLOAT16 ? load_halves(&some) : (Floats)(load_shorts(&some) << 16);
    }
    store_some(output + at, known ? numbers : splat(NAN), width - at);
  }
}

// A table that is tied to a head is read from that head's panels, where a row is one column.
static void look_up_output(const Matrix *head, float index, float *output) {
  const int known = is_index(index, head->outputs);
  const int64_t row = known ? (int64_t)index : 0, column = row % PANEL;
  const char *panel = panel_of(head, row / PANEL);
  for (int64_t at = 0; at < head->inputs; at += LANES) {
    Floats numbers = {0};
    Shorts some = {0};
    for (int64_t lane = 0, input = at; lane < LANES && input < head->inputs; lane++, input++) {
      if (head->format == FLOAT32)
        numbers[lane] = ((const float *)panel)[input * PANEL + column];
      else if (head->format == FLOAT16)
        some[lane] = ((const uint16_t *)panel)[input * PANEL + column];
      else
        some[lane] = ((const uint16_t *)panel)[(input / 2 * PANEL + column) * 2 + input % 2];
    }
    if (head->format != FLOAT32)
      numbers = head->format == FLOAT16 ? load_halves(&some) : (Floats)(load_shorts(&some) << 16);
    store_some(output + at, known ? numbers : splat(NAN), head->inputs - at);
  }
}

static void cache_head(const Heads *cache, int64_t slot, int64_t head, const float *from) {
  void *to = head_in(cache, slot, head);
  if (cache->format == FLOAT32) {
    memcpy(to, from, (size_t)head_bytes(cache));
    return;
  }
  for (int64_t at = 0; at < cache->width; at += LANES) {
    const Bits numbers = rounded(load_some(from + at, cache->width - at)) >> 16;
    const Shorts narrow = __builtin_convertvector(numbers, Shorts);
    if (at + LANES <= cache->width)
      memcpy((uint16_t *)to + at, &narrow, sizeof narrow);
    else
      memcpy((uint16_t *)to + at, &narrow, 2 * (size_t)(cache->width - at));
  }
}

static int64_t slot_of(const Spans *spans, int64_t token) {
  int64_t span = 0;
  for (int64_t end = spans->count; end - span > 1;) {
    const int64_t middle = (span + end) / 2;
    *(spans->query_start_loc[middle] <= token ? &span : &end) = middle;
  }
  const int64_t position = spans->seq_lens[span] - (spans->query_start_loc[span + 1] - token);
  const int64_t size = spans->block_size, *blocks = spans->table + span * spans->table_width;
  return blocks[position / size] * size + position % size;
}

static void store_token(const Attention *layer, int64_t slot, const float *keys,
                        const float *values) {
  for (int64_t head = 0; head < layer->key_heads; head++) {
    cache_head(&layer->keys, slot, head, keys + head * layer->keys.width);
    cache_head(&layer->values, slot, head, values + head * layer->values.width);
  }
}

// For the kinds whose rows are `count` groups, each of which is taken alone.
static void by_group(const Node *node, float *const *inputs, float *output) {
  const int64_t size = node->inputs->width / node->count, made = node->outputs->width / node->count;
  const int64_t indices = node->inputs[1].width / node->count;
  for (int64_t group = 0; group < node->count; group++, output += made) {
    const float *input = inputs[0] + group * size;
    switch (node->kind) {
    case NORM:
      norm_row(node->norm, input, output);
      break;
    case ROTARY:
      rotate_head(input, inputs[1], inputs[2], size, output);
      break;
    case MAXIMUM:
      largest_of(input, size, output);
      break;
    case TOP_K:
      top_indices(input, size, output, made);
      break;
    case TAKE:
      take(input, size, inputs[1] + group * made, made, output);
      break;
    case SCATTER:
      memcpy(output, input, (size_t)size * sizeof(float));
      scatter(inputs[1] + group * indices, inputs[2] + group * indices, indices, output, size);
      break;
    }
  }
}

#endif
