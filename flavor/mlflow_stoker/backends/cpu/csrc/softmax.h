// What the forms of attention share: a tile of queries, a chunk of keys, and the online softmax.
//
// A tile has queries that share a key head: some tokens, times the heads of the group. Chunks start
// at fixed positions of the sequence. Each is summed by itself, from its own largest score, and
// they are merged in order. So a query's bits are the same in any tile, on any thread.
#ifndef STOKER_SOFTMAX_H
#define STOKER_SOFTMAX_H

#include "functions.h"

enum {
  BAND = 48,               // queries that meet a chunk together, in the nearest cache
  MOST_QUERIES = 8 * BAND, // of a tile, for all of which a chunk is laid out once
  QUERY_VECTORS = MOST_QUERIES * 128 / LANES, // so wider heads have fewer
  CHUNK_VECTORS = KEYS_IN_CHUNK / LANES,
  KEY_STEP = 32, // a chunk's keys are padded to whole steps at both ends
};

#define NO_PEAK -3e38f // of no keys. It is finite, so that the difference of two is not NaN

// Scores are in base 2. Where there is one number for each query, lanes are queries.
typedef struct {
  Floats queries[QUERY_VECTORS], outputs[QUERY_VECTORS];                     // [queries, width]
  Floats scores[BAND * CHUNK_VECTORS];                                       // [band, keys]
  Floats keys[MAX_WIDTH * CHUNK_VECTORS], values[MAX_WIDTH * CHUNK_VECTORS]; // a chunk, laid out
  // The largest score so far, and the sum of the weights.
  Floats peak[MOST_QUERIES / LANES], mass[MOST_QUERIES / LANES];
  // The factors of the outputs so far, and of those that are being merged.
  Floats decay[MOST_QUERIES / LANES], gain[MOST_QUERIES / LANES];
  int64_t first[MOST_QUERIES], last[MOST_QUERIES]; // the positions that each query sees
  int64_t places[MOST_QUERIES];                    // of each, among the step's [tokens, heads]
  int64_t count, span, head;
} Tile;

// Some of a tile's queries, and how many of a chunk's keys there are up to the last that they see.
typedef struct {
  int64_t first, count, keys;
} Band;

// Where a chunk's keys and values are. The first and the last are repeated as padding, which no
// query sees. `position` and `count` include that before the first.
typedef struct {
  const void *keys[KEYS_IN_CHUNK], *values[KEYS_IN_CHUNK];
  int64_t position, count;
} Keys;

INLINE float lane_of(const Floats *vectors, int64_t lane) { return ((const float *)vectors)[lane]; }

INLINE char *head_in(const Heads *heads, int64_t slot, int64_t head) {
  return (char *)heads->data + slot * heads->slot_stride + head * heads->head_stride;
}

INLINE int64_t head_bytes(const Heads *heads) {
  return heads->width * (heads->format == BFLOAT16 ? 2 : 4);
}

static void find_keys(const AttentionCall *call, const Tile *tile, int64_t from, int64_t end,
                      Keys *found) {
  const Spans *spans = call->spans;
  const Heads keys = call->attention->keys, values = call->attention->values;
  const int64_t lead = from % KEY_STEP, size = spans->table ? spans->block_size : end;
  const int64_t count = least(end, (from / KEYS_IN_CHUNK + 1) * KEYS_IN_CHUNK) - from + lead;
  found->position = from - lead, found->count = from < end ? count : 0;
  if (!found->count)
    return;
  for (int64_t key = lead, block = from / size, within = from % size; key < count; block++) {
    const int64_t start = spans->table
                              ? spans->table[tile->span * spans->table_width + block] * size
                              : spans->query_start_loc[tile->span];
    const char *own_key = head_in(&keys, start + within, tile->head);
    const char *own_value = head_in(&values, start + within, tile->head);
    for (const int64_t stop = least(count, key + size - within); key < stop; key++) {
      found->keys[key] = own_key, own_key += keys.slot_stride;
      found->values[key] = own_value, own_value += values.slot_stride;
    }
    within = 0;
  }
  for (int64_t key = 0; key < lead; key++)
    found->keys[key] = found->keys[lead], found->values[key] = found->values[lead];
  for (int64_t key = count; key % KEY_STEP; key++)
    found->keys[key] = found->keys[count - 1], found->values[key] = found->values[count - 1];
}

INLINE void prefetch_head(const char *from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += LINE)
    __builtin_prefetch(from + at, 0, 2);
}

// While keys are laid out, their values are fetched, and as many keys of the next chunk.
INLINE void prefetch_keys(const Attention *attention, const Keys *keys, const Keys *next,
                          int64_t first, int64_t count) {
  for (int64_t key = first; key < least(first + count, keys->count); key++) {
    prefetch_head(keys->values[key], head_bytes(&attention->values));
    if (key < next->count)
      prefetch_head(next->keys[key], head_bytes(&attention->keys));
  }
}

static void clear_states(const Attention *attention, Tile *tile) {
  for (int64_t v = 0; v * LANES < tile->count; v++)
    tile->peak[v] = splat(NO_PEAK), tile->mass[v] = splat(0);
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

INLINE Floats merge_output(const Tile *tile, int64_t query, Floats output, Floats sum) {
  return madd(sum, splat(lane_of(tile->gain, query)), output * lane_of(tile->decay, query));
}

INLINE void merge_outputs(const Tile *tile, int64_t query, Floats *restrict outputs,
                          const Floats *sums, int64_t vectors) {
  for (int64_t v = 0; v < vectors; v++)
    outputs[v] = merge_output(tile, query, outputs[v], sums[v]);
}

// Gives the tile `count` of a span's queries, from number `start`. With `sharers`, they are the
// queries of those tokens, which see all of the span's keys.
static void begin_tile(const AttentionCall *call, int64_t span, const int64_t *sharers,
                       int64_t head, int64_t start, int64_t count, Tile *tile) {
  const Attention attention = *call->attention;
  const int64_t begin = call->spans->query_start_loc[span];
  const int64_t end = call->spans->query_start_loc[span + 1], length = call->spans->seq_lens[span];
  const int64_t group = attention.heads / attention.key_heads;
  const int64_t ahead = attention.causal                          ? 0
                        : attention.window && !call->spans->table ? attention.window - 1
                                                                  : length;
  tile->count = count, tile->span = span, tile->head = head;
  for (int64_t query = 0, nth = start / group, member = start % group; query < count; query++) {
    const int64_t token = sharers ? sharers[nth] : begin + nth;
    const int64_t position = length - (sharers ? 1 : end - token);
    tile->places[query] = token * attention.heads + head * group + member;
    tile->first[query] = attention.window ? most(0, position + 1 - attention.window) : 0;
    tile->last[query] = least(position + ahead, length - 1);
    if (++member == group)
      member = 0, nth++;
  }
  clear_states(call->attention, tile);
}

// A query's numbers from number `at`, scaled.
INLINE Floats query_of(const AttentionCall *call, const Tile *tile, int64_t query, int64_t at) {
  const int64_t width = call->attention->keys.width;
  return load_some(call->queries + tile->places[query] * width + at, width - at) *
         (call->attention->scale * LOG2_E);
}

// A bias that all tokens share depends on the distance alone, and so is looked up once for each.
// The band's queries are neighbouring tokens, of which the first is `ahead` of the first key.
static void add_diagonals(const Bias *bias, int64_t ahead, const Keys *keys, Band band,
                          Tile *tile) {
  const float *values = bias->values + tile->head * bias->width;
  const int64_t *columns = bias->columns + bias->reach + ahead + band.count - 1;
  float diagonals[BAND + KEYS_IN_CHUNK];
  for (int64_t at = 0; at < band.count - 1 + band.keys; at++)
    diagonals[at] = values[columns[-at]] * LOG2_E;
  for (int64_t query = 0; query < band.count; query++) {
    Floats *scores = tile->scores + query * parts(keys->count, LANES);
    for (int64_t key = 0; key < band.keys; key += LANES)
      *scores++ += load_some(diagonals + band.count - 1 - query + key, band.keys - key);
  }
}

// Rows with biases by key are whole, so a key's token follows from its position.
static void add_biases(const AttentionCall *call, const Keys *keys, Band band, Tile *tile) {
  const int64_t first = call->spans->query_start_loc[tile->span + 1] -
                        call->spans->seq_lens[tile->span] + keys->position;
  for (const Bias *bias = call->biases; bias < call->biases + MOST_BIASES && bias->columns;
       bias++) {
    if (!bias->stride && call->attention->heads == call->attention->key_heads) {
      add_diagonals(bias, tile->places[band.first] / call->attention->heads - first, keys, band,
                    tile);
      continue;
    }
    const int64_t step = bias->by_key ? bias->stride : 0;
    for (int64_t query = 0; query < band.count; query++) {
      const int64_t token = tile->places[band.first + query] / call->attention->heads;
      const int64_t head = tile->places[band.first + query] % call->attention->heads;
      const float *values =
          bias->values + (bias->by_key ? first : token) * bias->stride + head * bias->width;
      const int64_t *columns = bias->columns + bias->reach + token - first;
      float *scores = (float *)(tile->scores + query * parts(keys->count, LANES));
      for (int64_t key = 0; key < band.keys; key++)
        scores[key] += values[key * step + columns[-key]] * LOG2_E;
    }
  }
}

// Lane n is the largest in vector n, or its sum. Every lane is summed in the same order.
INLINE Floats reduce_each(int sum, Floats square[LANES]) {
  UNROLL for (int half = LANES / 2; half; half /= 2) {
    UNROLL for (int at = 0; at < half; at++) {
      const Floats a = zip(square[at], square[at + half], 0);
      const Floats b = zip(square[at], square[at + half], 1);
      square[at] = sum ? a + b : larger(a, b);
    }
  }
  return square[0];
}

// Turns the scores of up to LANES queries, from number `first`, into weights.
INLINE void weigh_some(int64_t vectors, const Keys *keys, int64_t first, int64_t count,
                       Floats *scores, Tile *tile) {
  Floats square[LANES];
  Ints lanes;
  UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane, square[lane] = splat(0);
  for (int64_t query = 0; query < count; query++) {
    const int32_t from = (int32_t)(tile->first[first + query] - keys->position);
    const int32_t last =
        (int32_t)least(tile->last[first + query] - keys->position, keys->count - 1);
    Floats *own = scores + query * vectors, peak = splat(NO_PEAK);
    for (int v = 0; (from > 0 || last < vectors * LANES - 1) && v < vectors; v++) {
      const Ints key = lanes + v * LANES;
      own[v] = where((key < from) | (key > last), splat(-__builtin_inff()), own[v]);
    }
    _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++) peak = larger(peak, own[v]);
    square[query] = peak;
  }
  const Floats peaks = reduce_each(0, square);
  for (int64_t query = 0; query < count; query++) {
    Floats *own = scores + query * vectors, peak = splat(lane_of(&peaks, query)), mass = {0};
    _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++) {
      mass += own[v] = exp2_negative(own[v] - peak);
    }
    square[query] = mass;
  }
  merge_weights(tile, first / LANES, peaks, reduce_each(1, square));
}

static void weigh(const AttentionCall *call, const Keys *keys, Band band, Tile *tile) {
  const int64_t vectors = parts(keys->count, LANES);
  const float softcap = call->attention->softcap * LOG2_E;
  add_biases(call, keys, band, tile);
  for (int64_t at = 0; softcap && at < band.count * vectors; at++)
    tile->scores[at] = softcap * hyperbolic_tangent(tile->scores[at] / softcap);
  for (int64_t query = 0; query < band.count; query += LANES) {
    const int64_t count = least(LANES, band.count - query);
    Floats *scores = tile->scores + query * vectors;
    if (vectors == CHUNK_VECTORS) // as a constant
      weigh_some(CHUNK_VECTORS, keys, band.first + query, count, scores, tile);
    else
      weigh_some(vectors, keys, band.first + query, count, scores, tile);
  }
}

#endif
