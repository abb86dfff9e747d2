// Linear layers. A task multiplies a block of rows by one panel. If that would leave threads idle,
// a phase before it multiplies by each segment of each panel, and the task only adds those up.
#ifndef STOKER_LINEAR_H
#define STOKER_LINEAR_H

#include "functions.h"
#include "lora.h"
#include "packed_activations.h"
#include "panels.h"
#include "thread_pool.h"

enum {
  BLOCK_ROWS = 192, // at most
  LONGEST_RUN = 12, // panels
  ROWS_AHEAD = 12,
  MOST_SPLIT_ROWS = 32,
  MOST_WANTED = 1 << 18, // bytes
};

// A panel of a matrix's outputs, for a block of rows.
typedef struct {
  _Alignas(LINE) float sums[BLOCK_ROWS][PANEL], updates[BLOCK_ROWS][PANEL];
  int updated;
} Product;

// Some rows of a call, and one panel of its matrix.
typedef struct {
  const LinearCall *call;
  const PackedActivations *packed; // of its inputs
  const PackedActivations *into;   // what stands for its outputs, or NULL
  const float *places;             // the row of the outputs that each row goes to, or NULL
  int64_t place, first, rows, panel;
  const char *next;      // the weights that the thread is likely to read after these, or NULL
  float (*saved)[PANEL]; // [segments, rows], if each segment's products are there already
} Task;

// A phase has up to MOST_MATRICES matrices, each with its own place. A gate follows its matrix.
INLINE float *narrowed_of(const LinearCall *call, int64_t place) {
  return call->rows.lora->narrowed + place * call->rows.count * call->rows.lora->width;
}

// The bytes of a panel's weights before this input.
INLINE int64_t bytes_before(const Matrix *matrix, int64_t input) {
  return input / group_of(matrix->format) * group_bytes(matrix->format);
}

// sums = the task's rows x the segment of its panel that has the inputs from `begin`.
static void multiply_segment(const Task *task, const Matrix *matrix, int64_t begin,
                             float (*sums)[PANEL], const char *next) {
  const int64_t inputs = matrix->inputs, format = matrix->format;
  Matrix part = *matrix; // with only that panel and segment
  part.weights = panel_of(matrix, task->panel) + bytes_before(matrix, begin);
  part.inputs = least(matrix->segment, inputs - begin);
  if (format == NF4)
    part.scales += (task->panel * inputs + begin) / NF4_GROUP * PANEL;
  if (begin + part.inputs < inputs)
    next = (const char *)part.weights + bytes_before(matrix, part.inputs);
  PackedActivations packed = *task->packed;
  if (packed.count && packed.format == format) {
    packed.lines += begin / depth_of(format) * packed.count * packed.height * LINE;
    packed.steps = parts(part.inputs, depth_of(format));
    if (packed.outliers)
      packed.outliers += begin / CHUNK_INPUTS * packed.height;
    multiply_packed(&part, &packed, task->first, task->rows, sums, next);
  } else {
    multiply(&part, task->call->input + task->first * inputs + begin, inputs, task->rows, sums,
             next);
  }
}

// Outputs are finished GROUP vectors at a time, so that their long chains of operations overlap.
enum { GROUP = 4 };
#define EACH(v) UNROLL for (int v = 0; v < GROUP; v++)

// Adds the products of the matrix's outlier columns with what their codes lack.
static void add_remainders(const Task *task, const Matrix *matrix, float (*sums)[PANEL]) {
  const int64_t count = matrix->outlier_count, inputs = matrix->inputs;
  const uint16_t *remainders = matrix->remainders + task->panel * count * PANEL;
  for (int at = 0; at < PANEL; at += GROUP * LANES) {
    Floats own[MOST_OUTLIERS][GROUP];
    for (int64_t nth = 0; nth < count; nth++)
      EACH(v) own[nth][v] = (Floats)(load_shorts(remainders + nth * PANEL + at + v * LANES) << 16);
    const float *input = task->call->input + task->first * inputs;
    for (int64_t row = 0, rows = task->rows; row < rows; row++, input += inputs) {
      Floats y[GROUP];
      EACH(v) y[v] = load(sums[row] + at + v * LANES);
      for (int64_t nth = 0; nth < count; nth++)
        EACH(v) y[v] += input[matrix->outliers[nth]] * own[nth][v];
      EACH(v) store(sums[row] + at + v * LANES, y[v]);
    }
  }
}

static void find_product(const Task *task, const Matrix *matrix, int64_t place, const char *next,
                         Product *product) {
  const LinearCall *call = task->call;
  for (int64_t at = task->panel * PANEL; at < (task->panel + 1) * PANEL; at += LINE / 4) {
    if (matrix->format == INT8)
      __builtin_prefetch(matrix->scales + at);
    if (matrix->bias)
      __builtin_prefetch(matrix->bias + at);
  }
  Matrix own_order = *matrix;
  if (task->packed->outliers && task->packed->format == matrix->format && !task->saved &&
      matrix->segment == CHUNK_INPUTS) // integers add up their chunks in the same order
    own_order.segment = matrix->inputs;
  for (int64_t nth = 0; nth * own_order.segment < matrix->inputs; nth++) {
    float (*own)[PANEL] = nth ? product->updates : product->sums;
    if (task->saved)
      memcpy(own, task->saved + nth * task->rows, (size_t)task->rows * sizeof *own);
    else
      multiply_segment(task, &own_order, nth * own_order.segment, own, next);
    for (int64_t row = 0, rows = nth ? task->rows : 0; row < rows; row++)
      UNROLL for (int at = 0; at < PANEL; at += LANES)
          store(product->sums[row] + at, load(product->sums[row] + at) + load(own[row] + at));
  }
  if (matrix->outlier_count)
    add_remainders(task, matrix, product->sums);
  if ((product->updated = call->rows.lora && matrix->updates.bounds))
    widen_updates(matrix, call->rows.lora, narrowed_of(call, place), task->panel,
                  least(task->panel + 1, parts(matrix->outputs, PANEL) - 1), task->first,
                  task->rows, product->updates);
}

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

INLINE void store_outputs(const LinearCall *call, int64_t at, Floats y[GROUP], int64_t count) {
  if (call->residual)
    EACH(v) y[v] += load_some(call->residual + at + v * LANES, count - v * LANES);
  EACH(v) store_some(call->output + at + v * LANES, y[v], count - v * LANES);
}

// The structs come as copies, which the compiler knows that no store changes.
INLINE void finish(int activation, Task task, LinearCall call, Matrix matrix, Matrix gate,
                   const Product *own, const Product *gates) {
  const int64_t start = task.panel * PANEL, columns = least(PANEL, matrix.outputs - start);
  const PackedActivations into = task.into ? *task.into : (PackedActivations){0};
  for (int64_t row = 0; row < task.rows; row++) {
    const int64_t to = task.places ? (int64_t)task.places[task.first + row] : task.first + row;
    for (int64_t column = 0; column < columns; column += GROUP * LANES) {
      const int64_t at = to * matrix.outputs + start + column;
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
        store_packed(&into, task.first + row, task.panel, y);
        continue;
      }
      if (row + ROWS_AHEAD < task.rows) // they lie too far apart for the processor to foresee
        EACH(v) __builtin_prefetch(call.output + at + ROWS_AHEAD * matrix.outputs + v * LANES, 1);
      if (left >= GROUP * LANES) // as a constant
        store_outputs(&call, at, y, GROUP * LANES);
      else
        store_outputs(&call, at, y, left);
    }
  }
}

#undef EACH

// A gate is read before its matrix.
INLINE const Matrix *read_first(const LinearCall *call) {
  return call->gate ? call->gate : call->matrix;
}

_Static_assert(2 * sizeof(Product) <= OWN_BYTES, "products lie in their thread's workspace");

static void linear_task(Worker *worker, Task task) {
  const LinearCall *call = task.call;
  Product *own = worker->workspace, *gates = own + 1;
  if (call->gate)
    find_product(&task, call->gate, task.place + 1, panel_of(call->matrix, task.panel), gates);
  find_product(&task, call->matrix, task.place, task.next, own);
  const int rough = call->activation == GELU && call->rows.arithmetic.bfloat16;
  switch (rough ? ROUGH_GELU : call->activation) {
#define CASE(activation) \
  case activation: \
    finish(activation, task, *call, *call->matrix, *read_first(call), own, gates); \
    break;
    CASE(IDENTITY)
    CASE(RELU)
    CASE(SILU)
    CASE(GELU)
    CASE(ROUGH_GELU)
    CASE(GELU_TANH)
#undef CASE
  }
}

static void narrow_all(const LinearCall *calls, int count, Worker *worker) {
  const int64_t rows = calls->rows.count, blocks = parts(rows, 4 * NARROW_ROWS);
  FOR_EACH_TASK(task, worker, (calls->gate ? 2 : count) * blocks) {
    const int64_t place = task / blocks, first = task % blocks * 4 * NARROW_ROWS;
    const LinearCall *call = calls->gate ? calls : calls + place;
    narrow(call->gate && place ? call->gate : call->matrix, call->rows.lora, call->input, first,
           least(first + 4 * NARROW_ROWS, rows), narrowed_of(call, place));
  }
}

// The rows are shared evenly among the fewest blocks, in whole tiles. A block's inputs should stay
// in the second-level cache while the panels pass by. There are `wanted` blocks, if the tiles
// allow.
INLINE int64_t block_rows_of(int64_t rows, int64_t wanted, const PackedActivations *packed) {
  int64_t tile = TILE_ROWS, largest = 22 * TILE_ROWS;
  if (packed->outliers)
    tile = INTEGER_ROWS, largest = BLOCK_ROWS;
  else if (packed->count)
    tile = 32, largest = packed->count > 1 ? BLOCK_ROWS / 2 : BLOCK_ROWS;
  return tile *
         least(parts(rows, parts(rows, largest) * tile), most(1, parts(rows, tile) / wanted));
}

// Several linear layers on the same rows, which make one phase. One that has a gate comes alone.
typedef struct {
  int count;
  LinearCall calls[MOST_MATRICES];
  // If their count is not 0, they stand for the inputs, and for the outputs.
  PackedActivations from, into;
} Linears;

INLINE int64_t panels_of(const Linears *all) {
  int64_t panels = 0;
  for (int place = 0; place < all->count; place++)
    panels += parts(all->calls[place].matrix->outputs, PANEL);
  return panels;
}

// Which call has this one of all the panels. It becomes the panel's number in that call.
INLINE int place_of(const Linears *all, int64_t *panel) {
  int place = 0;
  for (int64_t own; *panel >= (own = parts(all->calls[place].matrix->outputs, PANEL)); place++)
    *panel -= own;
  return place;
}

// The tasks for each panel: its segments, if those even out so much better that a twentieth of the
// time is saved. There are then fewer than 20 panels for each thread.
static int64_t pieces_of(const Linears *all, int64_t threads) {
  const Matrix *first = all->calls->matrix;
  const int64_t panels = panels_of(all), segments = parts(first->inputs, first->segment);
  int split = !all->calls->gate && all->calls->rows.count <= MOST_SPLIT_ROWS &&
              20 * parts(panels * segments, threads) < 19 * segments * parts(panels, threads);
  for (int place = 1; place < all->count; place++)
    split &= all->calls[place].matrix->segment == first->segment;
  return split ? segments : 1;
}

// The weights from this one of all the pieces on, as far as they are worth fetching early.
static Bytes weights_from(const Linears *all, int64_t piece, int64_t pieces) {
  int64_t panel = piece / pieces;
  const Matrix *matrix = read_first(all->calls + place_of(all, &panel));
  const char *from =
      panel_of(matrix, panel) + bytes_before(matrix, piece % pieces * matrix->segment);
  const char *to = panel_of(matrix, parts(matrix->outputs, PANEL));
  return (Bytes){from, from + least(to - from, MOST_WANTED)};
}

_Static_assert(20 * 8 * MOST_SPLIT_ROWS * PANEL * 4 <= COMMON_BYTES, "20 panels of 8 segments fit");

// A phase that saves the products of each segment of each panel.
static void split_linears(const Linears *all, const PackedActivations *packed, int64_t pieces,
                          Worker *worker) {
  const int64_t rows = all->calls->rows.count;
  Product *own = worker->workspace; // as AMX writes more rows than there are
  float (*saved)[PANEL] = worker->common;
  FOR_EACH_TASK(piece, worker, panels_of(all) * pieces) {
    Task task = {.packed = packed, .rows = rows, .panel = piece / pieces};
    task.call = all->calls + place_of(all, &task.panel);
    const Matrix *matrix = task.call->matrix;
    multiply_segment(&task, matrix, piece % pieces * matrix->segment, own->sums,
                     panel_of(matrix, task.panel + 1));
    memcpy(saved + piece * rows, own->sums, (size_t)rows * sizeof *saved);
  }
}

// `then` is the next phase that reads weights, or NULL. With few rows a step is bound by reading
// them, so a thread begins on its share of those as soon as it has no task here.
static void linears(const Linears *all, const Linears *then, Worker *worker) {
  const LinearCall *calls = all->calls;
  if (calls->rows.lora)
    narrow_all(calls, all->count, worker);
  const int64_t rows = calls->rows.count, panels = panels_of(all);
  const PackedActivations packed = all->from.count ? all->from : pack_activations(calls, worker);
  const int64_t pieces = pieces_of(all, worker->threads);
  const int64_t block_rows =
      pieces > 1 ? rows : block_rows_of(rows, parts(worker->threads, panels), &packed);
  const int64_t blocks = parts(rows, block_rows);
  const int64_t share_end = share_start(worker, blocks * panels, worker->own + 1);
  worker->wanted = (Bytes){0};
  if (then) {
    const int64_t each = pieces_of(then, worker->threads), later = panels_of(then) * each;
    const int64_t start = share_start(worker, each > 1 ? later : blocks * later, worker->own);
    worker->wanted = weights_from(then, start % later, each);
  }
  if (pieces > 1)
    split_linears(all, &packed, pieces, worker);
  float (*saved)[PANEL] = worker->common;
  FOR_EACH_TASK(task, worker, blocks * panels) {
    int64_t panel = task % panels;
    const int64_t first = task / panels * block_rows, place = place_of(all, &panel);
    const Bytes next =
        task + 1 == share_end ? worker->wanted : weights_from(all, (task + 1) % panels, 1);
    linear_task(worker, (Task){.call = calls + place,
                               .packed = &packed,
                               .into = &all->into,
                               .place = place,
                               .first = first,
                               .rows = least(block_rows, rows - first),
                               .panel = panel,
                               .next = next.from,
                               .saved = pieces > 1 ? saved + task * pieces * rows : NULL});
  }
}

static void linear(const void *call, Worker *worker) {
  const Linears all = {.count = 1, .calls = {*(const LinearCall *)call}};
  linears(&all, NULL, worker);
}

// A routed call's rows, sorted by their matrix. The indices are held as floats, like all scratch.
typedef struct {
  float *input;  // [rows, inputs]
  float *places; // [rows], where each was before the sort
  float *groups; // [the matrices that have rows, 3]: the matrix, its first row and their number
} Sorted;

INLINE int64_t choice_of(const RoutedCall *call, int64_t row) {
  const float choice = call->choices[row / call->chosen * call->choice_stride + row % call->chosen];
  return choice >= 0 && choice < (float)call->count ? (int64_t)choice : call->count;
}

static void sort_rows(const RoutedCall *call, Sorted sorted, int64_t most_groups) {
  const int64_t rows = call->tokens * call->chosen;
  int64_t next[call->count + 1], first = 0, used = 0;
  memset(next, 0, sizeof next);
  for (int64_t row = 0; row < rows; row++)
    next[choice_of(call, row)]++;
  memset(sorted.groups, 0, 3 * (size_t)most_groups * sizeof(float));
  for (int64_t matrix = 0; matrix <= call->count; matrix++) {
    const int64_t size = next[matrix];
    if (size && matrix < call->count)
      memcpy(sorted.groups + 3 * used++, (float[]){matrix, first, size}, 3 * sizeof(float));
    next[matrix] = first, first += size;
  }
  for (int64_t row = 0; row < rows; row++)
    sorted.places[next[choice_of(call, row)]++] = (float)row;
}

// A task is a run of the panels of one matrix, so one that no token chose is not read.
static void routed_linears(const RoutedCall *call, Worker *worker) {
  const int64_t rows = call->tokens * call->chosen, groups = least(rows, call->count);
  const int64_t inputs = call->matrices->inputs, outputs = call->matrices->outputs;
  float *indices = call->scratch + rows * inputs;
  const Sorted sorted = {.input = call->scratch, .places = indices, .groups = indices + rows};
  FOR_EACH_TASK(task, worker, 1) {
    sort_rows(call, sorted, groups);
  }
  const PackedActivations packed = packed_for(call->matrices, rows, call->arithmetic);
  FOR_EACH_ROW(row, worker, rows) {
    const int64_t place = (int64_t)sorted.places[row];
    const float *input = call->input + (call->shared ? place / call->chosen : place) * inputs;
    if (choice_of(call, place) == call->count)
      memset(call->output + place * outputs, 0, (size_t)outputs * sizeof(float));
    else if (packed.count)
      pack_row(&packed, input, inputs, row);
    else
      memcpy(sorted.input + row * inputs, input, (size_t)inputs * sizeof(float));
  }
  const int64_t panels = parts(outputs, PANEL);
  const int64_t runs = least(panels, most(parts(panels, LONGEST_RUN), worker->threads));
  FOR_EACH_TASK(task, worker, groups * runs) {
    const float *group = sorted.groups + 3 * (task / runs);
    const int64_t matrix = (int64_t)group[0], first = (int64_t)group[1];
    const int64_t end = first + (int64_t)group[2];
    if (first == end)
      continue;
    const LinearCall own = {
        .matrix = call->matrices + matrix,
        .gate = call->gates ? call->gates + matrix : NULL,
        .input = sorted.input,
        .output = call->output,
        .activation = call->activation,
    };
    const int64_t size = block_rows_of(end - first, 1, &packed);
    const int64_t low = task % runs * panels / runs, high = (task % runs + 1) * panels / runs;
    for (int64_t row = first; row < end; row += size) {
      for (int64_t panel = low; panel < high; panel++)
        linear_task(worker, (Task){.call = &own,
                                   .packed = &packed,
                                   .places = sorted.places,
                                   .first = row,
                                   .rows = least(size, end - row),
                                   .panel = panel,
                                   .next = panel + 1 < high ? panel_of(read_first(&own), panel + 1)
                                                            : NULL});
    }
  }
}

#endif
