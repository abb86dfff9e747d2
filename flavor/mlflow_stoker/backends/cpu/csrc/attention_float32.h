// One chunk of attention in float32, for a tile of many queries or of few. The two score with other
// things in their lanes, but each sum has the same order in both, and so the same bits.
#ifndef STOKER_ATTENTION_FLOAT32_H
#define STOKER_ATTENTION_FLOAT32_H

#include "softmax.h"

enum {
  QUERY_VECTORS = 3,
  MOST_AT_ONCE = 8,              // keys whose scores are in registers together
  MIXED_AT_ONCE = 6,             // queries whose outputs are
  VALUE_VECTORS = REGISTERS / 8, // of each of those outputs
};

INLINE float number_of(const void *head, int64_t at) { return ((const float *)head)[at]; }

// Lanes are queries, so keys are read a number at a time. It leaves their weights.
INLINE void weigh_many(int vectors, const Attention *attention, const Keys *keys, const Keys *next,
                       Tile *tile) {
  const int at_once = vectors == 1 || REGISTERS > 16 ? 8 : 4;
  const int64_t width = attention->keys.width;
  for (int64_t key = 0; key < keys->count; key += at_once) {
    prefetch_keys(attention, keys, next, key, at_once);
    Floats sums[MOST_AT_ONCE][QUERY_VECTORS];
    UNROLL for (int k = 0; k < at_once; k++) {
      UNROLL for (int v = 0; v < vectors; v++) sums[k][v] = splat(0);
    }
    _Pragma("GCC unroll 2") for (int64_t at = 0; at < width; at++) {
      UNROLL for (int k = 0; k < at_once; k++) {
        Floats x = splat(number_of(keys->keys[key + k], at));
        UNROLL for (int v = 0; v < vectors; v++) {
          sums[k][v] = madd(x, tile->queries[at * vectors + v], sums[k][v]);
        }
      }
    }
    UNROLL for (int k = 0; k < at_once; k++) {
      UNROLL for (int v = 0; v < vectors; v++) tile->scores[(key + k) * vectors + v] = sums[k][v];
    }
  }
  weigh(vectors, attention, keys, tile);
}

// Lanes are keys.
static void score_few(const Attention *attention, const Keys *keys, const Keys *next, Tile *tile) {
  const int64_t width = attention->keys.width, count = tile->count;
  const int64_t stride = parts(width, LANES), vectors = parts(keys->count, LANES);
  const int64_t share = parts(LANES, stride);
  for (int64_t key = 0; key < keys->count; key += LANES) {
    for (int64_t at = 0; at < width; at += LANES) {
      prefetch_keys(attention, keys, next, key + at / LANES * share, share);
      Floats square[LANES];
      UNROLL for (int k = 0; k < LANES; k++) {
        square[k] = load_some((const float *)keys->keys[key + k] + at, width - at);
      }
      transpose(square);
      for (int64_t query = 0; query < count; query++) {
        const Floats *own = tile->queries + query * stride + at / LANES;
        Floats *score = tile->scores + query * vectors + key / LANES, sum = at ? *score : splat(0);
        UNROLL for (int n = 0; n < LANES; n++) {
          sum = madd(square[n], splat(lane_of(own, n)), sum);
        }
        *score = sum;
      }
    }
  }
}

// Lanes are numbers of a value: `vectors` of them from number `at`, for `queries` from `first`.
INLINE void mix_vectors(int queries, int vectors, int64_t first, int64_t at, int64_t width,
                        const Keys *keys, Tile *tile) {
  const int few = tile->count <= FEW_QUERIES;
  const int64_t query_step = few ? parts(keys->count, LANES) * LANES : 1;
  const int64_t key_step = few ? 1 : parts(tile->count, LANES) * LANES;
  const float *weights = (const float *)tile->scores + first * query_step;
  Floats sums[MIXED_AT_ONCE][VALUE_VECTORS];
  UNROLL for (int q = 0; q < queries; q++) {
    UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = splat(0);
  }
  for (int64_t key = 0; key < keys->count; key++, weights += key_step) {
    const float *value = (const float *)keys->values[key] + at;
    Floats x[VALUE_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) {
      x[v] = vectors > 1 ? load(value + v * LANES) : load_some(value, width - at);
    }
    UNROLL for (int q = 0; q < queries; q++) {
      const Floats weight = splat(weights[q * query_step]);
      UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = madd(x[v], weight, sums[q][v]);
    }
  }
  UNROLL for (int q = 0; q < queries; q++) {
    Floats *outputs = tile->outputs + (first + q) * parts(width, LANES) + at / LANES;
    UNROLL for (int v = 0; v < vectors; v++) merge_output(tile, first + q, outputs + v, sums[q][v]);
  }
}

INLINE void mix_queries(int queries, int64_t first, int64_t width, const Keys *keys, Tile *tile) {
  int64_t at = 0;
  for (; at + VALUE_VECTORS * LANES <= width; at += VALUE_VECTORS * LANES)
    mix_vectors(queries, VALUE_VECTORS, first, at, width, keys, tile);
  for (; VALUE_VECTORS > 2 && at + 2 * LANES <= width; at += 2 * LANES)
    mix_vectors(queries, 2, first, at, width, keys, tile);
  for (; at < width; at += LANES)
    mix_vectors(queries, 1, first, at, width, keys, tile);
}

// Merges the weighted values into the outputs.
static void mix_values(int64_t width, const Keys *keys, Tile *tile) {
  int64_t first = 0;
#define QUERIES(n) \
  for (; first + n <= tile->count; first += n) \
    mix_queries(n, first, width, keys, tile);
  QUERIES(MIXED_AT_ONCE) QUERIES(4) QUERIES(3) QUERIES(2) QUERIES(1);
#undef QUERIES
}

static void widen_head(const void **head, int64_t width, float *to) {
  const uint16_t *from = *head;
  int64_t at = 0;
  for (; at + LANES <= width; at += LANES)
    store(to + at, (Floats)(load_shorts(from + at) << 16));
  for (; at < width; at++)
    memcpy(to + at, &(uint32_t){(uint32_t)from[at] << 16}, sizeof *to);
  *head = to;
}

// A cache in bfloat16 is read through a float32 copy of the chunk.
static void attend_in_float32(const Attention *attention, Keys *keys, const Keys *next,
                              Tile *tile) {
  if (attention->keys.format == BFLOAT16) {
    float *copy = (float *)tile->copy;
    const int64_t key_width = attention->keys.width, value_width = attention->values.width;
    for (int64_t key = 0; key < keys->count; key++) {
      widen_head(keys->keys + key, key_width, copy + key * key_width);
      widen_head(keys->values + key, value_width,
                 copy + KEYS_IN_CHUNK * key_width + key * value_width);
    }
    repeat_last_key(keys);
  }
  if (tile->count <= FEW_QUERIES) {
    score_few(attention, keys, next, tile);
    weigh_few(attention, keys, tile);
  } else if (tile->count <= LANES) {
    weigh_many(1, attention, keys, next, tile);
  } else if (tile->count <= 2 * LANES) {
    weigh_many(2, attention, keys, next, tile);
  } else {
    weigh_many(3, attention, keys, next, tile);
  }
  mix_values(attention->values.width, keys, tile);
}

#endif
