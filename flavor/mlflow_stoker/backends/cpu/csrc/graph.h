// Runs a graph. Every thread goes through all of its nodes, and shares each phase with the others.
#ifndef STOKER_GRAPH_H
#define STOKER_GRAPH_H

#include "attention.h"
#include "head_prefilter.h"
#include "linear.h"
#include "recurrences.h"
#include "row_nodes.h"

// One thread's view of one group of spans.
typedef struct {
  const GraphCall *call;
  const Spans *spans, *window_spans;
  const int64_t *selected;
  int64_t first, tokens;                  // among the call's
  int64_t first_selected, selected_count; // likewise
  float *local;
} Frame;

INLINE float *row_of(const Frame *frame, const Operand *operand, int64_t row) {
  const GraphCall *call = frame->call;
  switch (operand->space) {
  case LOCAL:
    return frame->local + operand->offset;
  case CONSTANTS:
    return call->spaces[CONSTANTS] + operand->offset;
  case SCRATCH:
    return call->spaces[SCRATCH] + operand->offset * call->capacity + row * operand->stride;
  case OUTPUT:
    row += call->selects ? frame->first_selected : frame->first;
    return call->spaces[OUTPUT] + row * operand->stride;
  default:
    return call->spaces[operand->space] + (frame->first + row) * operand->stride;
  }
}

INLINE float *input_of(const Frame *frame, const Node *node, int nth) {
  return node->inputs[nth].width ? row_of(frame, node->inputs + nth, 0) : NULL;
}

INLINE int64_t rows_of(const Frame *frame, const Node *node) {
  return node->selected ? frame->selected_count : frame->tokens;
}

INLINE const Spans *spans_of(const Frame *frame, const Node *node) {
  if (frame->call->cross_spans && !node->attention->causal)
    return frame->call->cross_spans;
  return node->attention->window ? frame->window_spans : frame->spans;
}

static void run_row(const Frame *frame, const Node *node, int64_t row) {
  const int64_t source = node->kind == SELECT ? frame->selected[row] - frame->first : row;
  float *inputs[3], *output = row_of(frame, node->outputs, row);
  UNROLL for (int nth = 0; nth < 3; nth++) inputs[nth] = row_of(frame, node->inputs + nth, source);
  switch (node->kind) {
  case POINTWISE:
    pointwise(node, inputs, output);
    break;
  case COPY:
    copy_runs(node, inputs[0], output);
    break;
  case SELECT:
    memcpy(output, inputs[0], (size_t)node->inputs->width * sizeof(float));
    break;
  case SUM:
    sum_groups(node, inputs[0], output);
    break;
  case EMBEDDING:
    for (int64_t at = 0; at < node->inputs->width; at++) {
      if (node->matrices)
        look_up_output(node->matrices, inputs[0][at], output + at * node->size);
      else
        look_up_row(node, inputs[0][at], output + at * node->size, node->size);
    }
    break;
  case STORE:
    store_token(node->attention, slot_of(spans_of(frame, node), row), inputs[0], inputs[1]);
    break;
  default:
    by_group(node, inputs, output);
  }
}

static Linears linears_of(const Frame *frame, const Node *node) {
  const GraphCall *call = frame->call;
  Linears all = {.count = (int)node->count};
  for (int place = 0; place < all.count; place++)
    all.calls[place] = (LinearCall){
        .matrix = node->matrices + place,
        .gate = node->gates,
        .input = input_of(frame, node, 0),
        .residual = input_of(frame, node, 1),
        .output = row_of(frame, node->outputs + place, 0),
        .activation = node->function,
        .rows = {.count = rows_of(frame, node),
                 .lora = node->selected ? NULL : call->lora,
                 .arithmetic = call->arithmetic},
    };
  return all;
}

INLINE int is_prefiltered(const Frame *frame, const Node *node) {
  return node->prefilter && frame->call->greedy && rows_of(frame, node) <= MOST_PREFILTERED;
}

// A phase for the nodes up to `end`, which take each token alone. If a linear layer comes next, its
// inputs are packed here too, while they are in the nearest cache.
static PackedActivations run_rows(const Frame *frame, const Node *first, const Node *end,
                                  Worker *worker) {
  const int64_t rows = rows_of(frame, first);
  PackedActivations packed = {0};
  if (end < frame->call->nodes + frame->call->count && end->kind == LINEAR &&
      end->selected == first->selected && !is_prefiltered(frame, end))
    packed = packed_for(end->matrices, rows, frame->call->arithmetic);
  FOR_EACH_ROW(row, worker, rows) {
    for (const Node *node = first; node < end; node++)
      run_row(frame, node, row);
    if (packed.count)
      pack_row(&packed, row_of(frame, end->inputs, row), end->inputs->width, row);
  }
  return packed;
}

// `from` and the result are the inputs of this node and of the next, if they are packed already.
static PackedActivations run_linears(const Frame *frame, const Node *node, PackedActivations from,
                                     Worker *worker) {
  const Node *next = node + 1, *end = frame->call->nodes + frame->call->count;
  Linears all = linears_of(frame, node), then;
  if (is_prefiltered(frame, node)) {
    prefiltered_linear(all.calls, node->prefilter, frame->call, row_of(frame, node->outputs + 1, 0),
                       worker);
    return all.into;
  }
  all.from = from;
  if (node->feeds && !all.calls->rows.lora) // adapters read float32
    all.into = in_place_of(all.calls->output, next->matrices, rows_of(frame, node),
                           frame->call->arithmetic);
  while (next < end && next->kind != LINEAR && next->kind != ROUTED_LINEAR)
    next++;
  const int known = next < end && next->kind == LINEAR && !is_prefiltered(frame, next);
  if (known)
    then = linears_of(frame, next);
  linears(&all, known ? &then : NULL, worker);
  return all.into;
}

static void run_routed(const Frame *frame, const Node *node, Worker *worker) {
  const RoutedCall call = {
      .matrices = node->matrices,
      .gates = node->gates,
      .input = input_of(frame, node, 0),
      .choices = input_of(frame, node, 1),
      .output = row_of(frame, node->outputs, 0),
      .scratch = row_of(frame, node->outputs + 1, 0),
      .count = node->count,
      .tokens = rows_of(frame, node),
      .chosen = node->inputs[1].width,
      .shared = node->inputs->width == node->matrices->inputs,
      .activation = node->function,
      .choice_stride = node->inputs[1].stride,
      .arithmetic = frame->call->arithmetic,
  };
  routed_linears(&call, worker);
}

static void run_attention(const Frame *frame, const Node *node, Worker *worker) {
  Attention layer = *node->attention;
  AttentionCall call = {.attention = &layer,
                        .spans = spans_of(frame, node),
                        .queries = input_of(frame, node, 0),
                        .output = row_of(frame, node->outputs, 0)};
  if (!call.spans->table)
    layer.keys.data = input_of(frame, node, 1), layer.values.data = input_of(frame, node, 2);
  for (int nth = 0; node->biases && nth < MOST_BIASES; nth++) {
    call.biases[nth] = node->biases[nth];
    call.biases[nth].values = input_of(frame, node, 3 + nth);
    call.biases[nth].stride = node->inputs[3 + nth].stride;
  }
  attend(&call, worker);
}

static void run_convolution(const Frame *frame, const Node *node, Worker *worker) {
  const ConvolutionCall call = {
      .state_segments = frame->call->state_segments,
      .input = input_of(frame, node, 0),
      .taps = node->data,
      .states = node->states,
      .output = row_of(frame, node->outputs, 0),
      .count = node->count,
      .channels = node->inputs->width,
  };
  convolve(&call, worker);
}

static void run_scan(const Frame *frame, const Node *node, Worker *worker) {
  const ScanCall call = {
      .state_segments = frame->call->state_segments,
      .queries = input_of(frame, node, 0),
      .keys = input_of(frame, node, 1),
      .values = input_of(frame, node, 2),
      .kept = input_of(frame, node, 3),
      .strength = input_of(frame, node, 4),
      .rates = node->data,
      .states = node->states,
      .output = row_of(frame, node->outputs, 0),
      .heads = node->count,
      .key_heads = node->size,
      .key_width = node->inputs[1].width / node->size,
      .value_width = node->inputs[2].width / node->count,
      .kept_width = node->inputs[3].width / node->count,
  };
  scan_heads(&call, worker);
}

static void sum_spans(const Frame *frame, const Node *node, Worker *worker) {
  const int64_t width = node->inputs->width, *starts = frame->spans->query_start_loc;
  FOR_EACH_TASK(span, worker, frame->spans->count) {
    const int64_t first = starts[span], end = starts[span + 1];
    for (int64_t at = 0; at < width; at += LANES) {
      Floats sums = {0};
      for (int64_t token = first; token < end; token++) {
        if (token >= first + node->size)
          sums += load_some(row_of(frame, node->inputs, token) + at, width - at);
        store_some(row_of(frame, node->outputs, token) + at, sums, width - at);
      }
      if (node->function == MEAN)
        sums /= (float)(end - first - node->size);
      for (int64_t token = first; node->function != RUNNING && token < end; token++)
        store_some(row_of(frame, node->outputs, token) + at, sums, width - at);
    }
  }
}

static void run_nodes(const Frame *frame, Worker *worker) {
  static void (*const phases[])(const Frame *, const Node *, Worker *) = {
      [ROUTED_LINEAR] = run_routed,    [ATTENTION] = run_attention,
      [CONVOLUTION] = run_convolution, [SCAN] = run_scan,
      [SPAN_SUM] = sum_spans,
  };
  const Node *node = frame->call->nodes, *end = node + frame->call->count;
  PackedActivations packed = {0};
  while (node < end && rows_of(frame, node)) {
    const Node *next = node + 1;
    if (node->kind < LINEAR) {
      while (next < end && next->kind < LINEAR && next->selected == node->selected)
        next++;
      packed = run_rows(frame, node, next, worker);
    } else if (node->kind == LINEAR) {
      packed = run_linears(frame, node, packed, worker);
    } else {
      phases[node->kind](frame, node, worker);
    }
    node = next;
  }
}

static void run_group(const GraphCall *call, const Group *group, Worker *worker) {
  const int64_t *starts = call->spans->query_start_loc;
  const int64_t count = group[1].span - group->span;
  int64_t own[count + 1];
  for (int64_t span = 0; span <= count; span++)
    own[span] = starts[group->span + span] - starts[group->span];
  const Spans whole = {
      .query_start_loc = own, .seq_lens = call->spans->seq_lens + group->span, .count = count};
  const int paged = call->spans->table != NULL; // and then there is one group
  const Frame frame = {
      .call = call,
      .spans = paged ? call->spans : &whole,
      .window_spans = paged ? call->window_spans : &whole,
      .selected = call->selected ? call->selected + group->selected : NULL,
      .first = starts[group->span],
      .tokens = own[count],
      .first_selected = group->selected,
      .selected_count = group[1].selected - group->selected,
      .local = call->spaces[LOCAL] + worker->own * call->local_width,
  };
  run_nodes(&frame, worker);
}

// The thread is a pool by itself, so it waits for no other and reads nothing from their caches.
static void run_group_alone(const GraphCall *call, const Group *group, const Worker *worker) {
  GraphCall own = *call;
  own.spaces[LOCAL] += worker->own * call->local_width;
  own.spaces[SCRATCH] += worker->own * call->own_scratch;
  own.arithmetic.packed = (char *)call->arithmetic.packed + worker->own * call->own_packed;
  Counter taken = {0};
  run_group(&own, group,
            &(Worker){.pool = &(ThreadPool){.taken = &taken},
                      .threads = 1,
                      .workspace = worker->workspace,
                      .common = (char *)worker->common + worker->own * COMMON_BYTES});
}

static void run_graph(const GraphCall *call, Worker *worker) {
  if (call->own_packed) {
    FOR_EACH_TASK(task, worker, call->group_count) {
      run_group_alone(call, call->groups + task, worker);
    }
    return;
  }
  for (int64_t nth = 0; nth < call->group_count; nth++)
    run_group(call, call->groups + nth, worker);
}

#endif
