// The interface of the CPU kernels. structs.py mirrors these structs, and backends/reference
// specifies each kernel in plain torch. Nothing here checks its arguments: the caller does.
//
// Activations and sums are float32. Each output is summed in one fixed order, so its bits do not
// depend on the other rows of a batch or on the number of threads.
#ifndef STOKER_H
#define STOKER_H

#include <stdint.h>

#define STOKER_INTERFACE 8

enum {
  PANEL = 64,             // a matrix is stored in panels of this many outputs
  NF4_GROUP = 64,         // inputs that share one scale
  MAX_WIDTH = 576,        // of an attention head, or of a latent
  MOST_MATRICES = 3,      // that one phase multiplies by
  MOST_BIASES = 2,        // of one attention
  MOST_OPERANDS = 5,      // that a node reads
  MOST_INPUTS = 4,        // of a graph
  KEYS_IN_CHUNK = 64,     // that attention sums together
  OWN_BYTES = 1 << 20,    // of a thread's workspace
  COMMON_BYTES = 3 << 20, // that each thread adds to the workspace of all
};

enum { MOST_OUTLIERS = 8 }; // columns of a matrix that have remainders

enum Format { FLOAT32, FLOAT16, BFLOAT16, INT8, NF4 };
enum Activation { IDENTITY, RELU, SILU, GELU, GELU_TANH };

// What LoRA adapters add to a linear layer. Each has a part of `down` and of `up`, in their order.
typedef struct {
  const float *down;     // of each adapter [inputs, rank]; then PANEL floats, which are not used
  const float *up;       // of each adapter [panels, rank, PANEL]
  const int64_t *bounds; // [adapters + 1], their ranks added up; NULL if there are no adapters
} LoraUpdates;

// Whose updates each row of a call gets.
typedef struct {
  const int64_t *adapters; // [rows], with -1 for none
  float *narrowed;         // scratch memory: [MOST_MATRICES, rows, width]
  int64_t width;           // the largest rank, rounded up to whole panels
} LoraMapping;

// How the rows of a call are multiplied by matrices.
typedef struct {
  // Scratch memory that starts a line of the cache, of (6 * rows + 640) * (inputs + 192) bytes.
  void *packed;
  // Whether a product may round its inputs: to that type, or to integers if its weights are.
  int64_t bfloat16;
} Arithmetic;

typedef struct {
  int64_t count;
  const LoraMapping *lora; // NULL if no row has an adapter
  Arithmetic arithmetic;
} Rows;

// A linear layer. Outputs are padded with zeros to whole panels. Each output's neighbouring inputs
// lie together in a word: two in bfloat16, four in int8, with 128 added to each, and four in nf4's
// 16 bits. Inputs are padded to 16 such words, and in the other formats to an even number.
typedef struct {
  const void *weights; // [panels, words, PANEL]
  const float *scales; // int8: [panels, PANEL]; nf4: [panels, inputs / NF4_GROUP, PANEL]
  const float *levels; // nf4: what the 16 codes stand for; then a unit, and 16 bytes in that unit
  const float *bias;   // [panels, PANEL], or NULL
  int64_t inputs, outputs, format;
  int64_t segment; // the inputs that are summed by themselves, before those sums are added in order
  LoraUpdates updates;
  const int64_t *outliers;    // [outlier_count] inputs, whose weights int8 holds only in part
  const uint16_t *remainders; // [panels, outlier_count, PANEL] in bfloat16: what their codes lack
  int64_t outlier_count;
} Matrix;

// An RMS norm, or with `centred` a layer norm.
typedef struct {
  const float *gain; // [width]
  const float *bias; // [width], or NULL
  int64_t width, centred;
  float epsilon;
} Norm;

// Keys or values. Those of one head in one slot are `width` numbers that lie together.
typedef struct {
  void *data;
  int64_t slot_stride, head_stride, width; // strides are in bytes
  int64_t format;                          // FLOAT32 or BFLOAT16
} Heads;

// The keys that a span has in the same blocks as some others, before any of their tokens.
typedef struct {
  int64_t length;  // in whole chunks; 0 if it shares none
  int64_t place;   // of its first token among the sharers
  int64_t sharers; // the tokens of all those spans, if this is the first of them; or else 0
} Prefix;

// A step's tokens, in spans that each continue one sequence.
typedef struct {
  const int64_t *query_start_loc; // [count + 1], where each span starts among the tokens
  const int64_t *seq_lens;        // [count], of each sequence at the end of its span
  const int64_t *table; // [count, table_width] blocks; NULL if a token's slot is its own index
  int64_t count, table_width, block_size;
  const Prefix *prefixes; // [count], if there are any sharers
  const int64_t *sharers; // [sharer_count] tokens. Those that share a prefix lie together
  int64_t sharer_count, longest_sharer; // the second is the longest of their sequences
} Spans;

// A term of the attention scores that depends on how far a query is from a key. It is
// values[token, head, columns[reach + the query's position - the key's]].
typedef struct {
  const float *values;    // [tokens, heads, width]
  const int64_t *columns; // [2 * reach + 1]; NULL if there is no such term
  int64_t stride;         // between tokens, which is 0 if all have the same values
  int64_t width, reach;
  int64_t by_key; // the token is the key's, and not the query's
} Bias;

// One layer's attention. Without a cache, a window that is not causal reaches both ways.
typedef struct {
  Heads keys, values;
  const float *sinks; // [heads], or NULL
  int64_t heads, key_heads, causal;
  int64_t window;   // 0 for none
  int64_t bfloat16; // whether a product may round its inputs to that type
  float scale;
  float softcap; // 0 for none
} Attention;

// The arguments of each kernel.

// output = residual + activation(gate(input)) * matrix(input), or with no gate,
// output = residual + activation(matrix(input))
typedef struct {
  const Matrix *matrix, *gate;
  const float *input;    // [rows, inputs]
  const float *residual; // [rows, outputs], which may be `output`, or NULL
  float *output;         // [rows, outputs]
  int64_t activation;
  Rows rows;
} LinearCall;

// Each token chooses some of the matrices, which all have one shape and format.
typedef struct {
  const Matrix *matrices, *gates; // [count]; `gates` may be NULL
  const float *input;             // [tokens, chosen, inputs], or if `shared` [tokens, inputs]
  const float *choices;           // [tokens, chosen]. One that is out of range gives zeros
  float *output;                  // [tokens, chosen, outputs]
  float *scratch;                 // [tokens * chosen, inputs + 5]
  int64_t count, tokens, chosen, shared, activation;
  int64_t choice_stride; // between tokens
  Arithmetic arithmetic;
} RoutedCall;

typedef struct {
  const Norm *norm;
  const float *input; // [rows, width], which may be `output`
  float *output;
  int64_t rows;
} NormCall;

typedef struct {
  const Attention *attention;
  const Spans *spans;
  const float *queries; // [tokens, heads, keys.width]
  float *output;        // [tokens, heads, values.width]
  Bias biases[MOST_BIASES];
} AttentionCall;

// Tokens that carry a state from one slot to another, or to the same one.
typedef struct {
  int64_t size, source, target;
} StateSegment;

typedef struct {
  const StateSegment *each; // they cover the step's tokens, in order
  int64_t count;
} StateSegments;

typedef struct {
  StateSegments state_segments;
  const float *input; // [tokens, channels]
  const float *taps;  // [count, channels]
  float *states;      // [slots, count - 1, channels]
  float *output;      // [tokens, channels]
  int64_t count, channels;
} ConvolutionCall;

typedef struct {
  StateSegments state_segments;
  const float *queries, *keys; // [tokens, key_heads, key_width]
  const float *values;         // [tokens, heads, value_width]
  const float *kept;           // [tokens, heads, kept_width]: the share that each row keeps
  const float *rates;    // [heads, key_width], or NULL. With them, that share is exp(kept * rates)
  const float *strength; // [tokens, heads], or NULL
  float *states;         // [slots, heads, key_width, value_width]
  float *output;         // [tokens, heads, value_width]
  int64_t heads, key_heads, key_width, value_width;
  int64_t kept_width; // 1 or key_width
} ScanCall;

// A head in int8, which finds where the largest logit can be. A logit of the head is within the
// length of its input, times its `errors`, of the prefilter's.
typedef struct {
  Matrix matrix;
  const float *errors; // [panels, PANEL]
} HeadPrefilter;

// Graphs. graph/ops.py specifies each kind of node, and graph/program.py lays out their buffers.

enum Kind {
  // These take each token alone, so a run of them is one phase.
  POINTWISE,
  COPY,
  SUM,
  MAXIMUM,
  TOP_K,
  TAKE,
  SCATTER,
  EMBEDDING,
  NORM,
  ROTARY,
  STORE,
  SELECT,
  // Each of these has phases of its own.
  LINEAR,
  ROUTED_LINEAR,
  ATTENTION,
  CONVOLUTION,
  SCAN,
  SPAN_SUM,
};

// It begins as `Activation` does.
enum Function {
  NEG = GELU_TANH + 1,
  ABS,
  EXP,
  LOG,
  LOG1P,
  SQRT,
  SIGMOID,
  TANH,
  ERF,
  SIN,
  COS,
  FLOOR,
  TRUNC,
  ADD,
  SUB,
  MUL,
  DIV,
  POW,
  LARGER,
  SMALLER,
  EQ,
  NE,
  LT,
  LE,
  WHERE,
};

enum SpanSum { RUNNING, TOTAL, MEAN };

// LOCAL memory is a thread's own, for what does not outlive the phase in which it is made.
enum Space { LOCAL, CONSTANTS, SCRATCH, OUTPUT, INPUTS, SPACES = INPUTS + MOST_INPUTS };

// A row of floats for each token.
typedef struct {
  int64_t space;
  int64_t offset;        // in SCRATCH, it is multiplied by the call's `capacity`
  int64_t stride, width; // the width is 0 if there is no operand
} Operand;

// Numbers that are evenly spaced, both in a row that is read and in one that is written.
typedef struct {
  int64_t count, from, from_step, to, to_step;
} Run;

typedef struct {
  int64_t kind;
  int64_t function; // a Function, a SpanSum, or the Format of a table
  int64_t count;    // of matrices, runs, groups in a row, rows of a table, taps or heads
  int64_t size;     // of a head, of a scan's key heads, or of the tokens that a sum skips
  int64_t selected; // it runs only on the selected tokens
  int64_t feeds;    // the next node is a linear layer, and the only one to read this one's output
  const Matrix *matrices, *gates;
  const Norm *norm;
  const Attention *attention;
  const Bias *biases;             // [MOST_BIASES], whose values are operands 3 and 4; or NULL
  const HeadPrefilter *prefilter; // or NULL
  const void *data;               // runs, a table, taps or rates
  float *states;
  Operand outputs[MOST_MATRICES], inputs[MOST_OPERANDS];
} Node;

// Where a group of spans begins. Each group goes through the whole graph before the next.
typedef struct {
  int64_t span, selected;
} Group;

typedef struct {
  const Node *nodes;
  const Spans *spans, *window_spans; // the second are for attention with a window
  const Spans *cross_spans;          // for attention that is not causal, if there is a cache
  const Group *groups;               // [group_count + 1]
  const int64_t *selected;           // tokens, in order
  StateSegments state_segments;
  float *spaces[SPACES];
  int64_t count, group_count;
  int64_t capacity;    // the tokens of the largest group
  int64_t local_width; // for each thread
  int64_t selects;     // the output has a row for each selected token, and not for every one
  int64_t greedy;      // only the largest number in each row of the output need be exact
  int64_t banned_count;
  const int64_t *banned;   // [2, banned_count]: rows and places that do not count as the largest
  const LoraMapping *lora; // NULL if no token has an adapter
  Arithmetic arithmetic;
  // Unless they are 0, each group is left to one thread, which has so many of the scratch memory's
  // floats and of the arithmetic's bytes.
  int64_t own_scratch, own_packed;
} GraphCall;

typedef struct Worker Worker;
typedef void (*Kernel)(const void *call, Worker *worker);

// It is told of each phase. Most have the name of the function that they are in.
typedef void (*Trace)(const char *phase, int64_t tasks);

// The threads that the caller lends, through OpenMP's GOMP_parallel, omp_get_thread_num and
// omp_get_num_threads. Without those, the calling thread does all the work.
typedef struct {
  void (*parallel)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
  int (*thread_num)(void), (*num_threads)(void);
  void
      *workspace; // it starts a line of the cache, and has OWN_BYTES + COMMON_BYTES for each thread
  int64_t threads;
  Trace trace; // or NULL
} ThreadConfig;

#pragma GCC visibility push(default)

int stoker_interface(void);

// The kernel of this name for one of build.py's instruction sets. NULL if this processor cannot run
// it.
Kernel stoker_kernel(const char *instruction_set, const char *name);

void stoker_run(Kernel kernel, const void *call, const ThreadConfig *config);

#pragma GCC visibility pop

#endif
