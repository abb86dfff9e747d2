// The two products of attention in float32.
#ifndef STOKER_ATTENTION_FLOAT32_H
#define STOKER_ATTENTION_FLOAT32_H

#include "softmax.h"

enum { QUERIES_AT_ONCE = 6, VECTORS_AT_ONCE = REGISTERS / 8 }; // whose sums are in registers
enum { FEW_QUERIES = 8 };

// sums = left x right. With a tile, they are merged as the outputs of its queries from `first`.
typedef struct {
  const Floats *left;       // [queries, stride]
  const void *const *right; // [depth], each of `width` floats
  Floats *sums;             // [queries, width]
  int64_t stride, depth, width;
  const Tile *tile;
  int64_t first;
} Factors;

INLINE void multiply_vectors(int queries, int vectors, Factors own, int64_t first, int64_t at) {
  Floats sums[QUERIES_AT_ONCE][VECTORS_AT_ONCE], x[VECTORS_AT_ONCE];
  UNROLL for (int q = 0; q < queries; q++) {
    UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = splat(0);
  }
  for (int64_t n = 0; n < own.depth; n++) {
    const float *right = (const float *)own.right[n] + at;
    UNROLL for (int v = 0; v < vectors; v++) {
      x[v] = vectors > 1 ? load(right + v * LANES) : load_some(right, own.width - at);
    }
    UNROLL for (int q = 0; q < queries; q++) {
      const Floats left = splat(lane_of(own.left + (first + q) * own.stride, n));
      UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = madd(x[v], left, sums[q][v]);
    }
  }
  UNROLL for (int q = 0; q < queries; q++) {
    Floats *to = own.sums + (first + q) * parts(own.width, LANES) + at / LANES;
    UNROLL for (int v = 0; v < vectors; v++) {
      to[v] =
          own.tile ? merge_output(own.tile, own.first + first + q, to[v], sums[q][v]) : sums[q][v];
    }
  }
}

INLINE void multiply_queries(int queries, Factors own, int64_t first) {
  int64_t at = 0;
  for (; at + VECTORS_AT_ONCE * LANES <= own.width; at += VECTORS_AT_ONCE * LANES)
    multiply_vectors(queries, VECTORS_AT_ONCE, own, first, at);
  for (; VECTORS_AT_ONCE > 2 && at + 2 * LANES <= own.width; at += 2 * LANES)
    multiply_vectors(queries, 2, own, first, at);
  for (; at < own.width; at += LANES)
    multiply_vectors(queries, 1, own, first, at);
}

static void multiply_floats(const Factors *given, int64_t queries) {
  const Factors own = *given;
  int64_t first = 0;
#define CASE(n) \
  for (; first + n <= queries; first += n) \
    multiply_queries(n, own, first);
  CASE(QUERIES_AT_ONCE)
  CASE(4)
  CASE(3)
  CASE(2)
  CASE(1)
#undef CASE
}

static void lay_out_float_queries(const AttentionCall *call, Tile *tile) {
  Floats *to = tile->queries;
  for (int64_t query = 0; query < tile->count; query++)
    for (int64_t at = 0; at < call->attention->keys.width; at += LANES)
      *to++ = query_of(call, tile, query, at);
}

// A cache in bfloat16 is read through a float32 copy, to which `each` then points.
static void widen_heads(const Heads *heads, const void **each, int64_t count, float *to) {
  const int64_t width = heads->width;
  for (int64_t key = 0; heads->format == BFLOAT16 && key < count; each[key++] = to, to += width) {
    const uint16_t *from = each[key];
    int64_t at = 0;
    for (; at + LANES <= width; at += LANES)
      store(to + at, (Floats)(load_shorts(from + at) << 16));
    for (; at < width; at++)
      memcpy(to + at, &(uint32_t){(uint32_t)from[at] << 16}, sizeof *to);
  }
}

// Keys become [width, keys], and values in float32 are read where they are. Few queries are bound
// by memory, so they are scored here, between its requests. Their sums have the same order.
static void lay_out_floats(const Attention *attention, Keys *keys, const Keys *next, Tile *tile) {
  const int64_t width = attention->keys.width, vectors = parts(keys->count, LANES);
  const int64_t stride = parts(width, LANES), share = parts(LANES, stride), count = tile->count;
  widen_heads(&attention->keys, keys->keys, vectors * LANES, (float *)tile->values);
  for (int64_t v = 0; v < vectors; v++) {
    for (int64_t at = 0; at < width; at += LANES) {
      prefetch_keys(attention, keys, next, v * LANES + at / LANES * share, share);
      Floats square[LANES];
      UNROLL for (int k = 0; k < LANES; k++) {
        square[k] = load_some((const float *)keys->keys[v * LANES + k] + at, width - at);
      }
      transpose(square);
      if (count > FEW_QUERIES)
        UNROLL for (int n = 0; n < LANES; n++) tile->keys[(at + n) * vectors + v] = square[n];
      for (int64_t query = 0; count <= FEW_QUERIES && query < count; query++) {
        const Floats *own = tile->queries + query * stride + at / LANES;
        Floats *score = tile->scores + query * vectors + v, sum = at ? *score : splat(0);
        UNROLL for (int n = 0; n < LANES; n++) sum = madd(square[n], splat(lane_of(own, n)), sum);
        *score = sum;
      }
    }
  }
  widen_heads(&attention->values, keys->values, keys->count, (float *)tile->values);
}

static void attend_in_floats(const AttentionCall *call, const Keys *keys, Band band, Tile *tile) {
  const int64_t key_width = call->attention->keys.width, width = call->attention->values.width;
  const int64_t vectors = parts(keys->count, LANES), stride = parts(key_width, LANES);
  if (tile->count > FEW_QUERIES) {
    const void *rows[MAX_WIDTH];
    for (int64_t at = 0; at < key_width; at++)
      rows[at] = tile->keys + at * vectors;
    multiply_floats(&(Factors){tile->queries + band.first * stride, rows, tile->scores, stride,
                               key_width, vectors * LANES, NULL, 0},
                    band.count);
  }
  weigh(call, keys, band, tile);
  Floats *outputs = tile->outputs + band.first * parts(width, LANES);
  multiply_floats(
      &(Factors){tile->scores, keys->values, outputs, vectors, band.keys, width, tile, band.first},
      band.count);
}

#endif
