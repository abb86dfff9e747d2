// Whole blocks, and whole decoders, made of the single operators.
#ifndef STOKER_BLOCKS_H
#define STOKER_BLOCKS_H

#include "attention.h"
#include "head_prefilter.h"
#include "linear.h"
#include "rows.h"

// A block's scratch memory. Each part is [tokens, its width].
typedef struct {
  float *normed, *queries, *keys, *values, *attended, *inner;
} Scratch;

static Scratch divide(float *memory, int64_t tokens, const Matrix *query, const Matrix *key) {
  Scratch parts = {.normed = memory};
  parts.queries = parts.normed + tokens * query->inputs;
  parts.keys = parts.queries + tokens * query->outputs;
  parts.values = parts.keys + tokens * key->outputs;
  parts.attended = parts.values + tokens * key->outputs;
  parts.inner = parts.attended + tokens * query->outputs;
  return parts;
}

// Where a token of the step is, in its sequence and in the cache.
typedef struct {
  int64_t position, slot;
} Place;

static Place locate(const Spans *spans, int64_t token) {
  int64_t span = 0;
  for (int64_t end = spans->count; end - span > 1;) {
    const int64_t middle = (span + end) / 2;
    *(spans->query_start_loc[middle] <= token ? &span : &end) = middle;
  }
  const int64_t position = spans->seq_lens[span] - (spans->query_start_loc[span + 1] - token);
  if (!spans->table)
    return (Place){position, token};
  const int64_t size = spans->block_size, *blocks = spans->table + span * spans->table_width;
  return (Place){position, blocks[position / size] * size + position % size};
}

static void place_head(const Norm *head_norm, float *head, const DecoderCall *call, int64_t token) {
  const int64_t width = call->first->attention.keys.width;
  if (head_norm->gain)
    norm_row(head_norm, head, head);
  rotate_head(head, call->cos + token * width, call->sin + token * width, width);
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

static Linears projections(const Matrix *query, const Matrix *key, const Matrix *value,
                           const float *input, Scratch s, Rows rows) {
  return (Linears){.count = 3,
                   .calls = {{query, NULL, input, NULL, s.queries, IDENTITY, rows},
                             {key, NULL, input, NULL, s.keys, IDENTITY, rows},
                             {value, NULL, input, NULL, s.values, IDENTITY, rows}}};
}

// `then` is the first phase after the block that reads weights, or NULL.
static void decoder_block(const DecoderCall *call, const DecoderLayer *own, const Linears *then,
                          Worker *worker) {
  const DecoderBlock *block = &own->block;
  const Attention *layer = &own->attention;
  const int64_t tokens = call->spans->query_start_loc[call->spans->count],
                width = layer->keys.width;
  const Scratch s = divide(call->scratch, tokens, &block->query, &block->key);
  const Rows rows = {tokens, call->lora, call->arithmetic};
  float *hidden_states = call->hidden_states;
  const Linears inward = projections(&block->query, &block->key, &block->value, s.normed, s, rows);
  const Linears output = only(
      (LinearCall){&block->output, NULL, s.attended, hidden_states, hidden_states, IDENTITY, rows});
  const Linears up = only(
      (LinearCall){&block->up, &block->gate, s.normed, NULL, s.inner, block->activation, rows});
  const Linears down =
      only((LinearCall){&block->down, NULL, s.inner, hidden_states, hidden_states, IDENTITY, rows});

  norm_rows(&(NormCall){&block->attention_norm, hidden_states, s.normed, tokens}, worker);
  linears(&inward, &output, worker);
  FOR_EACH_ROW(token, worker, tokens) {
    const int64_t slot = locate(call->spans, token).slot;
    for (int64_t head = 0; head < layer->heads; head++)
      place_head(&block->query_norm, s.queries + (token * layer->heads + head) * width, call,
                 token);
    for (int64_t head = 0; head < layer->key_heads; head++) {
      const int64_t at = (token * layer->key_heads + head) * width;
      place_head(&block->key_norm, s.keys + at, call, token);
      cache_head(&layer->keys, slot, head, s.keys + at);
      cache_head(&layer->values, slot, head, s.values + at);
    }
  }
  attend(&(AttentionCall){layer, call->spans, s.queries, s.attended}, worker);
  linears(&output, &up, worker);

  norm_rows(&(NormCall){&block->mlp_norm, hidden_states, s.normed, tokens}, worker);
  feed_forward(up, down, then, worker);
}

static void decoder_blocks(const void *arguments, Worker *worker) {
  const DecoderCall *call = arguments;
  const DecoderLayer *layer = call->first;
  for (; layer->next; layer = layer->next) {
    const DecoderBlock *next = &layer->next->block;
    const Linears then = {
        .count = 3,
        .calls = {{.matrix = &next->query}, {.matrix = &next->key}, {.matrix = &next->value}}};
    decoder_block(call, layer, &then, worker);
  }
  decoder_block(call, layer, NULL, worker);
}

static void look_up_token(const ModelCall *call, int64_t token) {
  const int64_t hidden = call->head->inputs, start = call->tokens[token] * hidden;
  float *hidden_states = call->blocks.hidden_states + token * hidden;
  if (call->table_format == FLOAT32) {
    memcpy(hidden_states, (const float *)call->table + start,
           sizeof *hidden_states * (size_t)hidden);
    return;
  }
  for (int64_t at = 0; at < hidden; at += LANES) {
    Shorts some = {0};
    memcpy(&some, (const uint16_t *)call->table + start + at,
           2 * (size_t)least(LANES, hidden - at));
    const int half = call->table_format == FLOAT16;
    store_some(hidden_states + at, half ? load_halves(&some) : (Floats)(load_shorts(&some) << 16),
               hidden - at);
  }
}

// In bfloat16 each single operator's result is rounded. This does the same, to give the same bits.
static void round_row(const ModelCall *call, float *row, int64_t width) {
  for (int64_t at = 0; call->blocks.arithmetic.bfloat16 && at < width; at += LANES)
    store_some(row + at, (Floats)rounded(load_some(row + at, width - at)), width - at);
}

static void decoder_model(const void *arguments, Worker *worker) {
  const ModelCall *call = arguments;
  const DecoderCall *blocks = &call->blocks;
  const int64_t *query_start_loc = blocks->spans->query_start_loc,
                width = blocks->first->attention.keys.width;
  const int64_t hidden = call->head->inputs, outputs = call->head->outputs;
  FOR_EACH_ROW(token, worker, query_start_loc[blocks->spans->count]) {
    const float *angles = call->angles + locate(blocks->spans, token).position * 2 * width;
    memcpy(blocks->cos + token * width, angles, sizeof *angles * (size_t)width);
    memcpy(blocks->sin + token * width, angles + width, sizeof *angles * (size_t)width);
    look_up_token(call, token);
  }
  decoder_blocks(blocks, worker);
  if (!call->rows)
    return;
  FOR_EACH_ROW(row, worker, call->rows) {
    float *last = blocks->scratch + row * hidden;
    memcpy(last, blocks->hidden_states + (query_start_loc[call->sampled[row] + 1] - 1) * hidden,
           sizeof *last * (size_t)hidden);
    round_row(call, last, hidden);
    norm_row(call->norm, last, last);
    round_row(call, last, hidden);
  }
  const Rows rows = {call->rows, NULL, blocks->arithmetic};
  const LinearCall head = {call->head, NULL, blocks->scratch, NULL, call->logits, IDENTITY, rows};
  if (call->prefilter && call->rows <= MOST_PREFILTERED) // the angles have no more use
    prefiltered_linear(&head, call->prefilter, (Bound *)blocks->cos, worker);
  else
    linear(&head, worker);
  FOR_EACH_TASK(row, worker, call->rows) {
    round_row(call, call->logits + row * outputs, outputs);
  }
}

static void encode_spans(const EncoderCall *call, Worker *worker) {
  const EncoderBlock *block = call->block;
  const int64_t tokens = call->spans->query_start_loc[call->spans->count];
  const int64_t all_heads = block->query.outputs, width = all_heads / block->heads;
  const Scratch s = divide(call->scratch, tokens, &block->query, &block->key);
  const Rows rows = {tokens, NULL, call->arithmetic};
  const Attention layer = {
      .keys = {s.keys, 4 * all_heads, 4 * width, width, FLOAT32},
      .values = {s.values, 4 * all_heads, 4 * width, width, FLOAT32},
      .bfloat16 = call->arithmetic.bfloat16,
      .heads = block->heads,
      .key_heads = block->heads,
      .scale = 1 / __builtin_sqrtf((float)width),
  };
  float *hidden_states = call->hidden_states;
  const Linears inward =
      projections(&block->query, &block->key, &block->value, hidden_states, s, rows);
  const Linears output = only(
      (LinearCall){&block->output, NULL, s.attended, hidden_states, hidden_states, IDENTITY, rows});
  const Linears up =
      only((LinearCall){&block->up, NULL, hidden_states, NULL, s.inner, block->activation, rows});
  const Linears down =
      only((LinearCall){&block->down, NULL, s.inner, hidden_states, hidden_states, IDENTITY, rows});

  linears(&inward, &output, worker);
  attend(&(AttentionCall){&layer, call->spans, s.queries, s.attended}, worker);
  linears(&output, &up, worker);
  norm_rows(&(NormCall){&block->attention_norm, hidden_states, hidden_states, tokens}, worker);

  feed_forward(up, down, NULL, worker);
  norm_rows(&(NormCall){&block->mlp_norm, hidden_states, hidden_states, tokens}, worker);
}

// The spans go in even groups of about a block of rows for each thread, so that what one phase
// writes is still in the cache for the next.
static void encoder_block(const void *arguments, Worker *worker) {
  const EncoderCall *call = arguments;
  const int64_t *query_start_loc = call->spans->query_start_loc, count = call->spans->count;
  const int64_t size =
      parts(query_start_loc[count], parts(query_start_loc[count], worker->threads * BLOCK_ROWS));
  for (int64_t first = 0, end = 0; first < count; first = end) {
    while (end < count && query_start_loc[end] < (query_start_loc[first] / size + 1) * size)
      end++;
    int64_t own[end - first + 1];
    for (int64_t span = first; span <= end; span++)
      own[span - first] = query_start_loc[span] - query_start_loc[first];
    EncoderCall group = *call;
    group.spans = &(Spans){
        .query_start_loc = own, .seq_lens = call->spans->seq_lens + first, .count = end - first};
    group.hidden_states += query_start_loc[first] * call->block->up.inputs;
    encode_spans(&group, worker);
  }
}

#endif
