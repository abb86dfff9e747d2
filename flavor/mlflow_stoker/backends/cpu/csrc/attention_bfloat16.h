// The two products of attention on dots.h, with queries, keys, weights and values rounded to
// bfloat16.
#ifndef STOKER_ATTENTION_BFLOAT16_H
#define STOKER_ATTENTION_BFLOAT16_H

#include "dots.h"
#include "softmax.h"

enum { STEP = 2 * STEP_WORDS, VALUE_PANEL = 4 }; // numbers, and vectors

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

// They become [bands, steps, BAND].
static void lay_out_pair_queries(const AttentionCall *call, Tile *tile) {
  const int64_t steps = parts(call->attention->keys.width, STEP);
  for (int64_t query = 0; query < tile->count; query++) {
    Floats *to = tile->queries + query / BAND * BAND * steps + query % BAND;
    for (int64_t step = 0; step < steps; step++)
      to[step * BAND] = line_of(query_of(call, tile, query, step * STEP),
                                query_of(call, tile, query, step * STEP + LANES));
  }
}

// Keys become [pairs of numbers, keys]. Values become panels of up to VALUE_PANEL vectors, each of
// which is [pairs of keys, vectors].
static void lay_out_pairs(const Attention *attention, Keys *keys, const Keys *next, Tile *tile) {
  const Heads heads = attention->keys, values = attention->values;
  const int64_t steps = parts(heads.width, STEP), vectors = parts(keys->count, LANES);
  const int64_t share = parts(LANES, steps), stride = parts(values.width, LANES);
  for (int64_t v = 0; v < vectors; v++) {
    for (int64_t step = 0; step < steps; step++) {
      prefetch_keys(attention, keys, next, v * LANES + step * share, share);
      Floats square[LANES];
      UNROLL for (int k = 0; k < LANES; k++) {
        square[k] = (Floats)step_of(&heads, keys->keys[v * LANES + k], step * STEP);
      }
      transpose(square);
      UNROLL for (int n = 0; n < LANES; n++) {
        tile->keys[(step * LANES + n) * vectors + v] = square[n];
      }
    }
  }
  const int64_t pairs = parts(keys->count, STEP) * STEP_WORDS;
  for (int64_t v = 0; v < stride; v += 2) {
    const int64_t panel = v / VALUE_PANEL * VALUE_PANEL,
                  across = least(VALUE_PANEL, stride - panel);
    Floats *to = tile->values + panel * KEYS_IN_CHUNK / 2 + v - panel;
    for (int64_t pair = 0; pair < pairs; pair++, to += across) {
      const __m512i a = step_of(&values, keys->values[2 * pair], v * LANES);
      const __m512i b = step_of(&values, keys->values[2 * pair + 1], v * LANES);
      to[0] = words_of(a, b, 0, STEP);
      if (v + 1 < stride)
        to[1] = words_of(a, b, LANES, STEP + LANES);
    }
  }
}

static void attend_in_pairs(const AttentionCall *call, const Keys *keys, Band band, Tile *tile) {
  const int64_t key_steps = parts(call->attention->keys.width, STEP),
                steps = parts(band.keys, STEP);
  const int64_t vectors = parts(keys->count, LANES);
  const int64_t stride = parts(call->attention->values.width, LANES);
  dot((Dots){(char *)(tile->queries + band.first * key_steps), (char *)tile->keys, tile->scores,
             band.count, BAND, vectors, key_steps, 0, 1, NULL});
  weigh(call, keys, band, tile);
  Floats weights[KEYS_IN_CHUNK / STEP][BAND], *sums = tile->scores;
  for (int64_t step = 0; step < steps; step++) {
    const Floats *own = tile->scores + 2 * step;
    for (int64_t query = 0; query < band.count; query++, own += vectors)
      weights[step][query] = line_of(own[0], 2 * step + 1 < vectors ? own[1] : splat(0));
  }
  for (int64_t panel = 0; panel < stride; panel += VALUE_PANEL) {
    const int64_t across = least(VALUE_PANEL, stride - panel);
    dot((Dots){(char *)weights, (char *)(tile->values + panel * KEYS_IN_CHUNK / 2), sums,
               band.count, BAND, across, steps, 0, 1, NULL});
    for (int64_t at = 0, query = band.first; at < band.count; at++, query++)
      merge_outputs(tile, query, tile->outputs + query * stride + panel, sums + at * across,
                    across);
  }
}

#endif
