// One chunk of attention on dots.h, with queries, keys, weights and values rounded to bfloat16.
#ifndef STOKER_ATTENTION_BFLOAT16_H
#define STOKER_ATTENTION_BFLOAT16_H

#include "dots.h"
#include "softmax.h"

enum { STEP = 2 * STEP_WORDS }; // numbers

// Up to STEP numbers of a key or a value, from number `at`, and then zeros.
INLINE __m512i step_of(const Heads *heads, const void *head, int64_t at) {
  const int64_t left = heads->width - at;
  if (heads->format == BFLOAT16)
    return left < STEP ? _mm512_maskz_loadu_epi16((1u << left) - 1, (const uint16_t *)head + at)
                       : (__m512i)load((const uint16_t *)head + at);
  const float *from = (const float *)head + at;
  return (__m512i)line_of(load_some(from, left), load_some(from + LANES, left - LANES));
}

// Word n has number `first + n` of the 64 in `a` and `b`, and then number `second + n`.
INLINE Floats words_of(__m512i a, __m512i b, unsigned first, unsigned second) {
  const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Floats)_mm512_permutex2var_epi16(a, (__m512i)(lanes * 0x10001 + first + (second << 16)),
                                           b);
}

INLINE Floats pairs_of(Floats first, Floats second) {
  const __m512i line = (__m512i)line_of(first, second);
  return words_of(line, line, 0, LANES);
}

// In place: [width, vectors] becomes [whole steps of pairs, vectors]. Few queries are copied to
// [steps, LANES], which starts at MAX_WIDTH.
static void pair_queries(int64_t width, Tile *tile) {
  const int64_t vectors = parts(tile->count, LANES), stride = parts(width, LANES);
  if (tile->count <= FEW_QUERIES) {
    for (int64_t query = 0; query < tile->count; query++) {
      const Floats *own = tile->queries + query * stride;
      for (int64_t v = 0; v < stride; v += 2)
        tile->queries[MAX_WIDTH + v / 2 * LANES + query] =
            line_of(own[v], v + 1 < stride ? own[v + 1] : splat(0));
    }
    return;
  }
  for (int64_t at = 0; at < parts(width, STEP) * STEP; at += 2) {
    for (int64_t v = 0; v < vectors; v++) { // begin_tile has padded the width to whole vectors
      const Floats *own = tile->queries + at * vectors + v;
      tile->queries[at / 2 * vectors + v] = at < width ? pairs_of(own[0], own[vectors]) : splat(0);
    }
  }
}

static void score_pairs(const Attention *attention, const Keys *keys, const Keys *next,
                        Tile *tile) {
  const Heads heads = attention->keys;
  const int64_t steps = parts(heads.width, STEP), count = keys->count;
  Floats *left = tile->copy;
  for (int64_t key = 0; key < count; key++) {
    prefetch_keys(attention, keys, next, key, 1);
    for (int64_t step = 0; step < steps; step++)
      left[step * KEYS_IN_CHUNK + key] = (Floats)step_of(&heads, keys->keys[key], step * STEP);
  }
  dot((Dots){(char *)left, (char *)tile->queries, tile->scores, count, KEYS_IN_CHUNK,
             parts(tile->count, LANES), steps, 0, 1, NULL});
}

static void score_few_pairs(const Attention *attention, const Keys *keys, const Keys *next,
                            Tile *tile) {
  const Heads heads = attention->keys;
  const int64_t steps = parts(heads.width, STEP), vectors = parts(keys->count, LANES);
  const int64_t share = parts(LANES, steps);
  Floats *right = tile->copy;
  for (int64_t v = 0; v < vectors; v++) {
    for (int64_t step = 0; step < steps; step++) {
      prefetch_keys(attention, keys, next, v * LANES + step * share, share);
      Floats square[LANES];
      UNROLL for (int k = 0; k < LANES; k++) {
        square[k] = (Floats)step_of(&heads, keys->keys[v * LANES + k], step * STEP);
      }
      transpose(square);
      UNROLL for (int n = 0; n < LANES; n++) right[(step * LANES + n) * vectors + v] = square[n];
    }
  }
  dot((Dots){(char *)(tile->queries + MAX_WIDTH), (char *)right, tile->scores, tile->count, LANES,
             vectors, steps, 0, 1, NULL});
}

// A key's place in a step follows from its position, wherever its chunk starts.
static void mix_pairs(const Attention *attention, const Keys *keys, Tile *tile) {
  enum { HEIGHT = MOST_VECTORS * LANES };
  const Heads heads = attention->values;
  const int64_t vectors = parts(tile->count, LANES), stride = parts(heads.width, LANES);
  const int64_t lead = keys->position % STEP, steps = parts(lead + keys->count, STEP);
  const uint64_t count = (uint64_t)keys->count;
  Floats left[KEYS_IN_CHUNK / STEP][HEIGHT], right[KEYS_IN_CHUNK / 2 * 4], sums[HEIGHT * 4];
  const int few = tile->count <= FEW_QUERIES;
  for (int64_t query = 0; few && query < tile->count; query++) {
    const int64_t size = parts(keys->count, LANES);
    _Alignas(LINE) float row[KEYS_IN_CHUNK + LANES] = {0};
    for (int64_t v = 0; v < size; v++)
      store(row + lead + v * LANES, tile->scores[query * size + v]);
    for (int64_t step = 0; step < steps; step++)
      left[step][query] = line_of(load(row + step * STEP), load(row + step * STEP + LANES));
  }
  for (int64_t step = 0; !few && step < steps; step++) {
    for (int64_t v = 0; v < vectors; v++) {
      Floats square[LANES];
      UNROLL for (int pair = 0; pair < LANES; pair++) {
        const uint64_t key = (uint64_t)(step * STEP + 2 * pair - lead);
        square[pair] = pairs_of(key < count ? tile->scores[key * vectors + v] : splat(0),
                                key + 1 < count ? tile->scores[(key + 1) * vectors + v] : splat(0));
      }
      transpose(square);
      UNROLL for (int lane = 0; lane < LANES; lane++) left[step][v * LANES + lane] = square[lane];
    }
  }
  for (int64_t first = 0; first < stride; first += 4) {
    const int64_t across = least(4, stride - first);
    for (int64_t pair = 0; pair < steps * STEP_WORDS; pair++) {
      const uint64_t key = (uint64_t)(2 * pair - lead);
      for (int64_t v = 0; v < across; v += 2) {
        const int64_t at = (first + v) * LANES;
        const __m512i a = key < count ? step_of(&heads, keys->values[key], at) : (__m512i){0};
        const __m512i b =
            key + 1 < count ? step_of(&heads, keys->values[key + 1], at) : (__m512i){0};
        right[pair * across + v] = words_of(a, b, 0, STEP);
        if (v + 1 < across)
          right[pair * across + v + 1] = words_of(a, b, LANES, STEP + LANES);
      }
    }
    dot((Dots){(char *)left, (char *)right, sums, tile->count, HEIGHT, across, steps, 0, 1, NULL});
    for (int64_t query = 0; query < tile->count; query++) {
      Floats *outputs = tile->outputs + query * stride + first;
      for (int64_t v = 0; v < across; v++)
        merge_output(tile, query, outputs + v, sums[query * across + v]);
    }
  }
}

static void attend_in_bfloat16(const Attention *attention, const Keys *keys, const Keys *next,
                               Tile *tile) {
  const int few = tile->count <= FEW_QUERIES;
  (few ? score_few_pairs : score_pairs)(attention, keys, next, tile);
  switch (few ? 0 : parts(tile->count, LANES)) {
  case 0:
    weigh_few(attention, keys, tile);
    break;
#define CASE(n) \
  case n: \
    weigh(n, attention, keys, tile); \
    break;
    CASE(1)
    CASE(2)
    CASE(3)
    CASE(4)
#undef CASE
  }
  mix_pairs(attention, keys, tile);
}

#endif
