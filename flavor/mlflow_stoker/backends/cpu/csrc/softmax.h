// What the forms of attention share: a tile of queries, a chunk of keys, and the online softmax.
//
// A tile has queries that share a key head: some tokens, times the heads of the group. Chunks start
// at fixed positions of the sequence. Each is summed by itself, from its own largest score, and
// they are merged in order. So a query's bits are the same in any tile, whichever thread sums a
// chunk.
#ifndef STOKER_SOFTMAX_H
#define STOKER_SOFTMAX_H

#include "functions.h"

enum {
  MOST_VECTORS = 4, // of a tile's queries
  FEW_QUERIES = LANES / 2,
};

#define NO_PEAK -3e38f // of no keys. It is finite, so that the difference of two is not NaN

// Scores are in base 2, and lanes are queries. In decode those would leave most lanes empty, so a
// tile of FEW_QUERIES has its queries as [queries, width] and its scores as [queries, keys].
typedef struct {
  Floats queries[MAX_WIDTH * MOST_VECTORS];           // [width, vectors]
  Floats scores[(KEYS_IN_CHUNK + 16) * MOST_VECTORS]; // [keys, vectors]
  Floats peak[MOST_VECTORS], mass[MOST_VECTORS];  // the largest score so far, and the weights' sum
  Floats decay[MOST_VECTORS], gain[MOST_VECTORS]; // of the outputs so far, and of the chunk's
  Ints first[MOST_VECTORS], last[MOST_VECTORS];   // the positions that each query sees
  Floats outputs[MAX_WIDTH * MOST_VECTORS];       // [queries, width]
  Floats copy[2 * KEYS_IN_CHUNK * MAX_WIDTH / LANES]; // of a chunk, in the form that is multiplied
  int64_t places[MOST_VECTORS * LANES]; // of each query, among the step's [tokens, heads]
  int64_t count, span, head;
  const Bias *biases;
  int64_t origin; // the step's token at position 0. Rows with biases are whole
} Tile;

// Where a chunk's keys and values are. The last key is repeated, to fill the registers.
typedef struct {
  const void *keys[KEYS_IN_CHUNK + 16], *values[KEYS_IN_CHUNK];
  int64_t position, count;
} Keys;

INLINE float lane_of(const Floats *vectors, int64_t lane) { return ((const float *)vectors)[lane]; }

INLINE char *head_in(const Heads *heads, int64_t slot, int64_t head) {
  return (char *)heads->data + slot * heads->slot_stride + head * heads->head_stride;
}

INLINE int64_t head_bytes(const Heads *heads) {
  return heads->width * (heads->format == BFLOAT16 ? 2 : 4);
}

INLINE void repeat_last_key(Keys *keys) {
  for (int extra = 0; keys->count && extra < 16; extra++)
    keys->keys[keys->count + extra] = keys->keys[keys->count - 1];
}

static void find_keys(const AttentionCall *call, const Tile *tile, int64_t position, int64_t end,
                      Keys *found) {
  const Spans *spans = call->spans;
  const int64_t span = tile->span, head = tile->head;
  const Heads keys = call->attention->keys, values = call->attention->values;
  const int64_t count = least(end, (position / KEYS_IN_CHUNK + 1) * KEYS_IN_CHUNK) - position;
  const int64_t size = spans->table ? spans->block_size : end;
  found->position = position, found->count = count;
  for (int64_t key = 0, block = position / size, within = position % size; key < count; block++) {
    const int64_t start = spans->table ? spans->table[span * spans->table_width + block] * size
                                       : spans->query_start_loc[span];
    const char *own_key = head_in(&keys, start + within, head);
    const char *own_value = head_in(&values, start + within, head);
    for (const int64_t stop = least(count, key + size - within); key < stop; key++) {
      found->keys[key] = own_key, own_key += keys.slot_stride;
      found->values[key] = own_value, own_value += values.slot_stride;
    }
    within = 0;
  }
  repeat_last_key(found);
}

INLINE void prefetch_head(const char *from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += LINE)
    __builtin_prefetch(from + at, 0, 2);
}

// While keys are scored, their values are fetched, and as many keys of the next chunk.
INLINE void prefetch_keys(const Attention *attention, const Keys *keys, const Keys *next,
                          int64_t first, int64_t count) {
  for (int64_t key = first; key < least(first + count, keys->count); key++) {
    prefetch_head(keys->values[key], head_bytes(&attention->values));
    if (key < next->count)
      prefetch_head(next->keys[key], head_bytes(&attention->keys));
  }
}

static void clear_states(const Attention *attention, Tile *tile) {
  UNROLL for (int v = 0; v < MOST_VECTORS; v++) tile->peak[v] = splat(NO_PEAK),
                                                tile->mass[v] = splat(0);
  memset(tile->outputs, 0,
         (size_t)(tile->count * parts(attention->values.width, LANES)) * sizeof(Floats));
}

// Merges a chunk's peak and mass, and leaves the factors that `merge_output` needs. Where nothing
// came before, they are 0 and 1, so the chunk's own bits are kept.
INLINE void merge_weights(Tile *tile, int64_t v, Floats peak, Floats mass) {
  const Floats both = larger(tile->peak[v], peak);
  tile->decay[v] = exp2_negative(tile->peak[v] - both), tile->gain[v] = exp2_negative(peak - both);
  tile->peak[v] = both, tile->mass[v] = madd(mass, tile->gain[v], tile->mass[v] * tile->decay[v]);
}

INLINE void merge_output(const Tile *tile, int64_t query, Floats *output, Floats sum) {
  *output = madd(sum, splat(lane_of(tile->gain, query)), *output * lane_of(tile->decay, query));
}

// Fills the tile with `count` of a span's queries, from number `start`. With `sharers`, they are
// the queries of those tokens, which see all of the span's keys. Spare lanes repeat the last.
static void begin_tile(const AttentionCall *call, int64_t span, const int64_t *sharers,
                       int64_t head, int64_t start, int64_t count, Tile *tile) {
  const Attention *attention = call->attention;
  const int64_t *query_start_loc = call->spans->query_start_loc + span,
                length = call->spans->seq_lens[span];
  const int64_t group = attention->heads / attention->key_heads, width = attention->keys.width;
  const int64_t vectors = parts(count, LANES), few = count <= FEW_QUERIES;
  const float scale = attention->scale * LOG2_E;
  int64_t nth = start / group, member = start % group;
  const int64_t ahead = attention->causal                          ? 0
                        : attention->window && !call->spans->table ? attention->window - 1
                                                                   : length;
  tile->count = count, tile->span = span, tile->head = head;
  tile->biases = call->biases, tile->origin = query_start_loc[0];
  for (int64_t lane = 0; lane < vectors * LANES; lane++) {
    const int64_t v = lane / LANES, at = lane % LANES;
    const int64_t token = sharers ? sharers[nth] : query_start_loc[0] + nth;
    const int64_t position = length - (sharers ? 1 : query_start_loc[1] - token);
    tile->places[lane] = token * attention->heads + head * group + member;
    tile->first[v][at] = attention->window ? (int32_t)most(0, position + 1 - attention->window) : 0;
    tile->last[v][at] = (int32_t)least(position + ahead, length - 1);
    if (lane + 1 < count && ++member == group)
      member = 0, nth++;
  }
  clear_states(attention, tile);
  Floats *to = tile->queries;
  for (int64_t query = 0; few && query < count; query++) {
    for (int64_t at = 0; at < width; at += LANES)
      *to++ = load_some(call->queries + tile->places[query] * width + at, width - at) * scale;
  }
  for (int64_t v = 0; !few && v < vectors; v++) {
    for (int64_t at = 0; at < width; at += LANES) {
      Floats square[LANES];
      UNROLL for (int lane = 0; lane < LANES; lane++) {
        const float *query = call->queries + tile->places[v * LANES + lane] * width;
        square[lane] = load_some(query + at, width - at) * scale;
      }
      transpose(square);
      UNROLL for (int n = 0; n < LANES; n++) tile->queries[(at + n) * vectors + v] = square[n];
    }
  }
}

// The steps are those between the scores of neighbouring queries, and of neighbouring keys.
static void add_biases(const Attention *attention, const Keys *keys, Tile *tile, int64_t query_step,
                       int64_t key_step) {
  for (const Bias *bias = tile->biases; bias < tile->biases + MOST_BIASES && bias->columns;
       bias++) {
    const int64_t first = tile->origin + keys->position, step = bias->by_key ? bias->stride : 0;
    for (int64_t query = 0; query < tile->count; query++) {
      const int64_t token = tile->places[query] / attention->heads;
      const int64_t head = tile->places[query] % attention->heads;
      const float *values =
          bias->values + (bias->by_key ? first : token) * bias->stride + head * bias->width;
      const int64_t *columns = bias->columns + bias->reach + token - first;
      float *scores = (float *)tile->scores + query * query_step;
      for (int64_t key = 0; key < keys->count; key++)
        scores[key * key_step] += values[key * step + columns[-key]] * LOG2_E;
    }
  }
}

// Turns a chunk's scores into weights.
INLINE void weigh(int vectors, const Attention *attention, const Keys *keys, Tile *tile) {
  const int64_t count = keys->count;
  const float softcap = attention->softcap * LOG2_E;
  Floats *scores = tile->scores, peak[MOST_VECTORS], mass[MOST_VECTORS];
  add_biases(attention, keys, tile, 1, vectors * LANES);
  if (softcap)
    for (int64_t at = 0; at < count * vectors; at++)
      scores[at] = softcap * hyperbolic_tangent(scores[at] / softcap);
  if (keys->position < tile->first[vectors - 1][LANES - 1] ||
      keys->position + count > tile->last[0][0] + 1) { // some query does not see every key
    for (int64_t key = 0; key < count; key++) {
      const int32_t position = (int32_t)(keys->position + key);
      UNROLL for (int v = 0; v < vectors; v++) {
        const Ints hidden = (position < tile->first[v]) | (position > tile->last[v]);
        scores[key * vectors + v] =
            where(hidden, splat(-__builtin_inff()), scores[key * vectors + v]);
      }
    }
  }
  UNROLL for (int v = 0; v < vectors; v++) peak[v] = splat(NO_PEAK), mass[v] = splat(0);
  for (int64_t key = 0; key < count; key++) {
    UNROLL for (int v = 0; v < vectors; v++) peak[v] = larger(peak[v], scores[key * vectors + v]);
  }
  for (int64_t key = 0; key < count; key++, scores += vectors) {
    UNROLL for (int v = 0; v < vectors; v++) {
      mass[v] += scores[v] = exp2_negative(scores[v] - peak[v]);
    }
  }
  UNROLL for (int v = 0; v < vectors; v++) merge_weights(tile, v, peak[v], mass[v]);
}

// The same for few queries, with the same sums.
static void weigh_few(const Attention *attention, const Keys *keys, Tile *tile) {
  const int64_t vectors = parts(keys->count, LANES);
  const float softcap = attention->softcap * LOG2_E;
  Floats peak = {0}, mass = {0};
  add_biases(attention, keys, tile, vectors * LANES, 1);
  Ints lanes;
  UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  for (int64_t query = 0; query < tile->count; query++) {
    const int32_t first = (int32_t)(tile->first[0][query] - keys->position);
    const int32_t last = (int32_t)least(tile->last[0][query] - keys->position, keys->count - 1);
    Floats *scores = tile->scores + query * vectors, peaks = splat(NO_PEAK);
    for (int v = 0; v < vectors; v++) {
      const Ints key = lanes + v * LANES;
      const Floats score = softcap ? softcap * hyperbolic_tangent(scores[v] / softcap) : scores[v];
      scores[v] = where((key < first) | (key > last), splat(-__builtin_inff()), score);
      peaks = larger(peaks, scores[v]);
    }
    const float own = largest(peaks);
    for (int v = 0; v < vectors; v++)
      scores[v] = exp2_negative(scores[v] - own);
    peak = where(lanes == (int32_t)query, splat(own), peak);
  }
  for (int64_t first = 0; first < tile->count; first += 2) { // two sums hide each other's delay
    const int64_t second = least(first + 1, tile->count - 1);
    float a = 0, b = 0;
    for (int64_t key = 0; key < keys->count; key++) {
      a += lane_of(tile->scores + first * vectors, key);
      b += lane_of(tile->scores + second * vectors, key);
    }
    mass =
        where(lanes == (int32_t)first, splat(a), where(lanes == (int32_t)second, splat(b), mass));
  }
  merge_weights(tile, 0, peak, mass);
}

#endif
