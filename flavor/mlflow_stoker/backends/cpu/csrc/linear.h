// Linear layers. A task multiplies a block of rows by one strip.
#ifndef STOKER_LINEAR_H
#define STOKER_LINEAR_H

#include "functions.h"
#include "lora.h"
#include "packed_activations.h"
#include "panels.h"
#include "thread_pool.h"

enum {
  BLOCK_ROWS = 192, // at most
  LONGEST_RUN = 12, // strips
  ROWS_AHEAD = 12,
  MOST_WANTED = 1 << 18, // bytes
};

// A strip of a matrix's outputs, for a block of rows.
typedef struct {
  _Alignas(LINE) float sums[BLOCK_ROWS][STRIP], updates[BLOCK_ROWS][STRIP];
  int updated;
} Product;

// Some rows of a call, and one strip of its matrix.
typedef struct {
  const LinearCall *call;
  const Pieces *pieces, *into; // of its inputs, and if their count is not 0 of its outputs
  int64_t place, first, rows, strip;
  const char *next; // the weights that the thread is likely to read after these, or NULL
} Task;

// A phase has up to MOST_MATRICES matrices, each with its own place. A gate follows its matrix.
INLINE float *narrowed_of(const LinearCall *call, int64_t place) {
  return call->rows.owners->narrowed + place * call->rows.count * call->rows.owners->width;
}

static void find_product(const Task *task, const Matrix *matrix, int64_t place, const char *next,
                         Product *product) {
  const LinearCall *call = task->call;
  for (int64_t at = task->strip * STRIP; at < (task->strip + 1) * STRIP; at += LINE / 4) {
    if (matrix->format == INT8)
      __builtin_prefetch(matrix->scales + at);
    if (matrix->bias)
      __builtin_prefetch(matrix->bias + at);
  }
#ifdef DOTS
  const Pieces *pieces = task->pieces;
  if (pieces->count && pieces->format == matrix->format) {
    const char *strip = strip_of(matrix, task->strip);
    // One tile of rows reads a strip once, and so follows close behind what is fetched.
    const int once = task->rows * (matrix->format == INT8 ? DIGITS : 1) <= ROWS_IN_PASS;
    const char *ahead = once ? strip + FETCH_AHEAD : next;
    multiply_pieces(pieces, task->first, task->rows, strip, ahead, product->sums);
  } else
#endif
    multiply(matrix, task->strip, call->input + task->first * matrix->inputs, task->rows,
             product->sums, next);
  if ((product->updated = call->rows.owners && matrix->updates.bounds))
    widen_updates(matrix, call->rows.owners, narrowed_of(call, place), task->strip,
                  least(task->strip + 1, parts(matrix->outputs, STRIP) - 1), task->first,
                  task->rows, product->updates);
}

// Outputs are finished GROUP vectors at a time, so that their long chains of operations overlap.
enum { GROUP = 4 };
#define EACH(v) UNROLL for (int v = 0; v < GROUP; v++)

INLINE void outputs_of(const Matrix *matrix, const Product *product, int64_t row, int64_t start,
                       int64_t column, Floats y[GROUP]) {
  EACH(v) y[v] = load(product->sums[row] + column + v * LANES);
  if (matrix->format == INT8)
    EACH(v) y[v] *= load(matrix->scales + start + column + v * LANES);
  if (matrix->bias)
    EACH(v) y[v] += load(matrix->bias + start + column + v * LANES);
  if (product->updated)
    EACH(v) y[v] += load(product->updates[row] + column + v * LANES);
}

// The structs come as copies, which the compiler knows that no store changes.
INLINE void finish(int activation, Task task, LinearCall call, Matrix matrix, Matrix gate,
                   const Product *own, const Product *gates) {
  const int64_t start = task.strip * STRIP, columns = least(STRIP, matrix.outputs - start);
  const Pieces into = *task.into;
  for (int64_t row = 0; row < task.rows; row++) {
    for (int64_t column = 0; column < columns; column += GROUP * LANES) {
      const int64_t at = (task.first + row) * matrix.outputs + start + column;
      const int64_t left = columns - column;
      Floats y[GROUP], gated[GROUP];
      outputs_of(&matrix, own, row, start, column, y);
      if (call.gate) {
        outputs_of(&gate, gates, row, start, column, gated);
        EACH(v) y[v] *= activate(activation, gated[v]);
      } else {
        EACH(v) y[v] = activate(activation, y[v]);
      }
      if (into.count) {
        store_pieces(&into, task.first + row, task.strip, y);
        continue;
      }
      if (row + ROWS_AHEAD < task.rows) // they lie too far apart for the processor to foresee
        EACH(v) __builtin_prefetch(call.output + at + ROWS_AHEAD * matrix.outputs + v * LANES, 1);
      if (call.residual)
        EACH(v) y[v] += load_some(call.residual + at + v * LANES, left - v * LANES);
      EACH(v) store_some(call.output + at + v * LANES, y[v], left - v * LANES);
    }
  }
}

#undef EACH

// A gate is read before its matrix.
INLINE const Matrix *read_first(const LinearCall *call) {
  return call->gate ? call->gate : call->matrix;
}

static void linear_task(Task task) {
  const LinearCall *call = task.call;
  Product own, gates;
  if (call->gate)
    find_product(&task, call->gate, task.place + 1, strip_of(call->matrix, task.strip), &gates);
  find_product(&task, call->matrix, task.place, task.next, &own);
  switch (call->activation) {
#define CASE(activation) \
  case activation: \
    finish(activation, task, *call, *call->matrix, *read_first(call), &own, &gates); \
    break;
    CASE(IDENTITY)
    CASE(RELU)
    CASE(SILU)
    CASE(GELU)
    CASE(GELU_TANH)
#undef CASE
  }
}

static void narrow_all(const LinearCall *calls, int count, Worker *worker) {
  const int64_t rows = calls->rows.count, blocks = parts(rows, 4 * NARROW_ROWS);
  FOR_EACH_TASK(task, worker, (calls->gate ? 2 : count) * blocks) {
    const int64_t place = task / blocks, first = task % blocks * 4 * NARROW_ROWS;
    const LinearCall *call = calls->gate ? calls : calls + place;
    narrow(call->gate && place ? call->gate : call->matrix, call->rows.owners, call->input, first,
           least(first + 4 * NARROW_ROWS, rows), narrowed_of(call, place));
  }
}

// The rows are shared evenly among the fewest blocks, in whole tiles. A block's inputs should stay
// in the second-level cache while the strips pass by.
INLINE int64_t block_rows_of(int64_t rows, const Pieces *pieces) {
  int64_t tile = TILE_ROWS, largest = 22 * TILE_ROWS;
  if (pieces->format == INT8)
    tile = 32 / DIGITS, largest = BLOCK_ROWS / DIGITS;
  else if (pieces->count)
    tile = 32, largest = pieces->count > 1 ? BLOCK_ROWS / 2 : BLOCK_ROWS;
  return tile * parts(rows, parts(rows, largest) * tile);
}

// Several linear layers on the same rows, which make one phase. One that has a gate comes alone.
typedef struct {
  int count;
  LinearCall calls[MOST_MATRICES];
  Pieces from, into; // if their count is not 0, they stand for the inputs, and for the outputs
} Linears;

INLINE int64_t strips_of(const Linears *all) {
  int64_t strips = 0;
  for (int place = 0; place < all->count; place++)
    strips += parts(all->calls[place].matrix->outputs, STRIP);
  return strips;
}

// Which call has this one of all the strips. It becomes the strip's number in that call.
INLINE int place_of(const Linears *all, int64_t *strip) {
  int place = 0;
  for (int64_t own; *strip >= (own = parts(all->calls[place].matrix->outputs, STRIP)); place++)
    *strip -= own;
  return place;
}

// The weights from this one of all the strips on, as far as they are worth fetching early.
static Bytes weights_from(const Linears *all, int64_t strip) {
  const Matrix *matrix = read_first(all->calls + place_of(all, &strip));
  const char *from = strip_of(matrix, strip), *to = strip_of(matrix, parts(matrix->outputs, STRIP));
  return (Bytes){from, from + least(to - from, MOST_WANTED)};
}

// `then` is the next phase that reads weights, or NULL. With few rows a step is bound by reading
// them, so a thread begins on its share of those as soon as it has no task here.
static void linears(const Linears *all, const Linears *then, Worker *worker) {
  const LinearCall *calls = all->calls;
  if (calls->rows.owners)
    narrow_all(calls, all->count, worker);
  const int64_t rows = calls->rows.count, strips = strips_of(all);
  const Pieces pieces =
      all->from.count ? all->from
                      : cut(calls->matrix, calls->input, rows, calls->rows.arithmetic, worker);
  const int64_t block_rows = block_rows_of(rows, &pieces), blocks = parts(rows, block_rows);
  const int64_t share_end = share_start(worker, blocks * strips, worker->own + 1);
  worker->wanted = (Bytes){0};
  if (then) {
    const int64_t later = strips_of(then);
    worker->wanted = weights_from(then, share_start(worker, blocks * later, worker->own) % later);
  }
  FOR_EACH_TASK(task, worker, blocks * strips) {
    int64_t strip = task % strips;
    const int64_t first = task / strips * block_rows, place = place_of(all, &strip);
    const Bytes next =
        task + 1 == share_end ? worker->wanted : weights_from(all, (task + 1) % strips);
    linear_task((Task){calls + place, &pieces, &all->into, place, first,
                       least(block_rows, rows - first), strip, next.from});
  }
}

INLINE Linears only(LinearCall call) { return (Linears){.count = 1, .calls = {call}}; }

static void linear(const void *call, Worker *worker) {
  const Linears all = only(*(const LinearCall *)call);
  linears(&all, NULL, worker);
}

// Two layers of which the second alone reads the first's outputs.
static void feed_forward(Linears up, Linears down, const Linears *then, Worker *worker) {
  const Rows rows = down.calls->rows;
  if (!rows.owners) // adapters read float32
    up.into = down.from =
        in_place_of(up.calls->output, down.calls->matrix, rows.count, rows.arithmetic);
  linears(&up, &down, worker);
  linears(&down, then, worker);
}

// A task is a run of the strips of one group that has rows. With few rows, most groups have none.
static void grouped_linears(const GroupedCall *call, Worker *worker) {
  int64_t rows = 0, used = 0, group = 0, first = 0, passed = 0;
  for (int64_t index = 0; index < call->count; index++)
    rows += call->sizes[index], used += call->sizes[index] > 0;
  if (!rows)
    return;
  const Pieces pieces = cut(call->matrices, call->input, rows, call->arithmetic, worker);
  const int64_t strips = parts(call->matrices->outputs, STRIP);
  const int64_t runs = least(strips, most(parts(strips, LONGEST_RUN), worker->threads));
  FOR_EACH_TASK(task, worker, used * runs) {
    if (task / runs < passed)
      group = first = passed = 0;
    for (; passed < task / runs || !call->sizes[group]; first += call->sizes[group++])
      passed += call->sizes[group] > 0;
    const LinearCall own = {
        .matrix = call->matrices + group,
        .gate = call->gates ? call->gates + group : NULL,
        .input = call->input,
        .output = call->output,
        .activation = call->activation,
    };
    const int64_t end = first + call->sizes[group], size = block_rows_of(end - first, &pieces);
    const int64_t low = task % runs * strips / runs, high = (task % runs + 1) * strips / runs;
    for (int64_t row = first; row < end; row += size) {
      for (int64_t strip = low; strip < high; strip++)
        linear_task((Task){&own, &pieces, &(Pieces){0}, 0, row, least(size, end - row), strip,
                           strip + 1 < high ? strip_of(read_first(&own), strip + 1) : NULL});
    }
  }
}

#endif
