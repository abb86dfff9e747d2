// Attention over a paged cache, read in place. One kernel serves prefill, decode and encoders, and
// a block of the cache may have any size. A task takes one tile of queries through all its keys.
#ifndef STOKER_ATTENTION_H
#define STOKER_ATTENTION_H

#include "attention_float32.h"
#include "thread_pool.h"

#ifdef DOTS
#include "attention_bfloat16.h"
#define ON_DOTS(attention) ((attention)->bfloat16)
#else
#define ON_DOTS(attention) 0
#endif

static void end_by_query(const AttentionCall *call, const Tile *tile) {
  const int64_t width = call->attention->values.width;
  const Floats *outputs = tile->outputs;
  for (int64_t query = 0; query < tile->count; query++) {
    float *to = call->output + tile->places[query] * width;
    const float share = 1 / lane_of(tile->mass, query);
    for (int64_t at = 0; at < width; at += LANES)
      store_some(to + at, *outputs++ * share, width - at);
  }
}

static void end_by_lane(const AttentionCall *call, const Tile *tile) {
  const int64_t width = call->attention->values.width, vectors = parts(tile->count, LANES);
  for (int64_t v = 0; v < vectors; v++) {
    const Floats share = 1 / tile->mass[v];
    for (int64_t at = 0; at < width; at += LANES) {
      Floats square[LANES];
      UNROLL for (int n = 0; n < LANES; n++) square[n] =
          tile->outputs[(at + n) * vectors + v] * share;
      transpose(square);
      for (int64_t lane = 0; lane < least(LANES, tile->count - v * LANES); lane++)
        store_some(call->output + tile->places[v * LANES + lane] * width + at, square[lane],
                   width - at);
    }
  }
}

static void attention_task(const AttentionCall *call, int64_t span, int64_t head, int64_t start,
                           int64_t count) {
  const Attention *attention = call->attention;
  Tile tile;
  begin_tile(call, span, head, start, count, &tile);
#ifdef DOTS
  if (attention->bfloat16)
    pair_queries(attention->keys.width, &tile);
#endif
  const int64_t end = tile.last[(count - 1) / LANES][LANES - 1] + 1;
  Keys chunks[2], *keys = chunks, *next = chunks + 1;
  find_keys(call, span, head, tile.first[0][0], end, keys);
  for (int64_t key = 0; key < keys->count; key++) // each chunk fetches those of the next
    prefetch_head(keys->keys[key], head_bytes(&attention->keys));
  while (keys->count) {
    find_keys(call, span, head, keys->position + keys->count, end, next);
#ifdef DOTS
    if (attention->bfloat16)
      attend_in_bfloat16(attention, keys, next, &tile);
    else
#endif
      attend_in_float32(attention, keys, next, &tile);
    Keys *done = keys;
    keys = next, next = done;
  }
  (ON_DOTS(attention) || count <= FEW_QUERIES ? end_by_query : end_by_lane)(call, &tile);
}

static int64_t queries_of(const AttentionCall *call, int64_t span) {
  const int64_t *query_start_loc = call->spans->query_start_loc + span;
  return (query_start_loc[1] - query_start_loc[0]) *
         (call->attention->heads / call->attention->key_heads);
}

static void attend(const AttentionCall *call, Worker *worker) {
  const int64_t key_heads = call->attention->key_heads;
  const int64_t size = (ON_DOTS(call->attention) ? MOST_VECTORS : QUERY_VECTORS) * LANES;
  int64_t tasks = 0;
  for (int64_t span = 0; span < call->spans->count; span++)
    tasks += key_heads * parts(queries_of(call, span), size);
  int64_t span = 0, before = 0; // the span of this thread's last task, and the tasks before that
  FOR_EACH_TASK(task, worker, tasks) {
    if (task < before)
      span = before = 0;
    int64_t tiles;
    while (task >= before + key_heads * (tiles = parts(queries_of(call, span), size)))
      before += key_heads * tiles, span++;
    const int64_t head = (task - before) / tiles, start = (task - before) % tiles * size;
    attention_task(call, span, head, start, least(size, queries_of(call, span) - start));
  }
}

#endif
