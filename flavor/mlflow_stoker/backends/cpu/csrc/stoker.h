// The interface of the CPU kernels. library.py mirrors these structs, and backends/reference
// specifies each kernel in plain torch. Nothing here checks its arguments: the caller does.
//
// Activations and sums are float32. Each output is summed in one fixed order, so its bits do not
// depend on the other rows of a batch or on the number of threads.
#ifndef STOKER_H
#define STOKER_H

#include <stdint.h>

#define STOKER_INTERFACE 4

enum {
  PANEL = 64,        // a matrix is stored in panels of this many outputs
  NF4_GROUP = 64,    // inputs that share one scale
  MAX_WIDTH = 576,   // of an attention head, or of a latent
  MOST_MATRICES = 3, // that one phase multiplies by
};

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
  // Scratch memory that starts a line of the cache, of (6 * rows + 640) * (inputs + 64) bytes.
  void *packed;
  int64_t bfloat16; // whether a product may round its inputs to that type
} Arithmetic;

typedef struct {
  int64_t count;
  const LoraMapping *lora; // NULL if no row has an adapter
  Arithmetic arithmetic;
} Rows;

// A linear layer. Outputs are padded with zeros to whole panels. Each output's neighbouring inputs
// lie together in a word: two in bfloat16, four in int8, and in nf4 two in one byte. Inputs are
// padded to 16 such words in the first two formats, and to an even number in the others.
typedef struct {
  const void *weights; // [panels, words, PANEL]
  const float *scales; // int8: [panels, PANEL]; nf4: [panels, inputs / NF4_GROUP, PANEL]
  const float *levels; // nf4: the 16 values that a code stands for
  const float *bias;   // [panels, PANEL], or NULL
  int64_t inputs, outputs, format;
  LoraUpdates updates;
} Matrix;

// An RMS norm, or with `centred` a layer norm.
typedef struct {
  const float *gain; // [width], or NULL if there is no norm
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

// A step's tokens, in spans that each continue one sequence.
typedef struct {
  const int64_t *query_start_loc; // [count + 1], where each span starts among the tokens
  const int64_t *seq_lens;        // [count], of each sequence at the end of its span
  const int64_t *table; // [count, table_width] blocks; NULL if a token's slot is its own index
  int64_t count, table_width, block_size;
} Spans;

// One layer's attention.
typedef struct {
  Heads keys, values;
  const float *sinks; // [heads], or NULL
  int64_t heads, key_heads, causal;
  int64_t window;   // 0 for none
  int64_t bfloat16; // whether a product may round its inputs to that type
  float scale;
  float softcap; // 0 for none
} Attention;

// RMS norm, attention with rotary positions, RMS norm, gated MLP: the block of Llama and its kin.
typedef struct {
  Norm attention_norm, query_norm, key_norm, mlp_norm;
  Matrix query, key, value, output, gate, up, down;
  int64_t activation;
} DecoderBlock;

typedef struct DecoderLayer {
  DecoderBlock block;
  Attention attention; // its keys and values are the layer's cache
  const struct DecoderLayer *next;
} DecoderLayer;

// Attention, layer norm, MLP, layer norm: the block of BERT and its kin.
typedef struct {
  Norm attention_norm, mlp_norm;
  Matrix query, key, value, output, up, down;
  int64_t activation, heads;
} EncoderBlock;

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

// A LinearCall for each matrix, on its own group of the rows. All the matrices have one shape.
typedef struct {
  const Matrix *matrices, *gates; // [count]; `gates` may be NULL
  const int64_t *sizes;           // [count], the rows of each group
  const float *input;             // [rows, inputs], one group after another
  float *output;                  // [rows, outputs]
  int64_t count, activation;
  Arithmetic arithmetic;
} GroupedCall;

typedef struct {
  const Norm *norm;
  const float *input; // [rows, width], which may be `output`
  float *output;
  int64_t rows;
} NormCall;

typedef struct {
  float *states;          // [tokens, heads, width], rotated in place
  const float *cos, *sin; // [tokens, width]
  int64_t tokens, heads, width;
} RotaryCall;

typedef struct {
  const Attention *attention;
  const Spans *spans;
  const float *queries; // [tokens, heads, keys.width]
  float *output;        // [tokens, heads, values.width]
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
  const float *strength;       // [tokens, heads], or NULL
  float *states;               // [slots, heads, key_width, value_width]
  float *output;               // [tokens, heads, value_width]
  int64_t heads, key_heads, key_width, value_width;
  int64_t kept_width; // 1 or key_width
} ScanCall;

// A block's scratch memory has, for each token, room for the outputs of `query`, `key`, `value`
// and `up`, and for the inputs of `query` and `output`.
typedef struct {
  const DecoderLayer *first;
  const Spans *spans;
  float *hidden_states; // [tokens, hidden], updated in place
  float *cos, *sin;     // [tokens, width]
  float *scratch;
  const LoraMapping *lora; // NULL if no token has an adapter
  Arithmetic arithmetic;
} DecoderCall;

// A head in int8, which finds where the largest logit can be. A logit of the head is within the
// length of its input, times its `errors`, of the prefilter's.
typedef struct {
  Matrix matrix;
  const float *errors; // [panels, PANEL]
} HeadPrefilter;

// From token ids to logits. `blocks` has scratch memory for its states and angles too.
typedef struct {
  DecoderCall blocks;
  const int64_t *tokens;  // [tokens]
  const int64_t *sampled; // [rows], the spans whose last tokens get logits
  const void *table;      // [vocabulary, hidden]
  const float *angles;    // [positions, 2, width]: cosines, then sines
  const Norm *norm;
  const Matrix *head;
  const HeadPrefilter *prefilter; // NULL unless only the largest logit of each row is wanted
  float *logits;                  // [rows, the head's outputs]
  int64_t rows, table_format;
} ModelCall;

typedef struct {
  const EncoderBlock *block;
  const Spans *spans;
  float *hidden_states; // [tokens, hidden], updated in place
  float *scratch;
  Arithmetic arithmetic;
} EncoderCall;

typedef struct Worker Worker;
typedef void (*Kernel)(const void *call, Worker *worker);

// Runs `work(data)` on each of a pool of threads, and returns when all have. This is the
// signature of OpenMP's GOMP_parallel, so the caller can lend the threads that it already has.
typedef void (*Fork)(void (*work)(void *), void *data, unsigned threads, unsigned flags);

#pragma GCC visibility push(default)

int stoker_interface(void);

// The kernel of this name for one of build.py's instruction sets. NULL if this processor cannot run
// it.
Kernel stoker_kernel(const char *instruction_set, const char *name);

// With no `fork`, the calling thread does all the work.
void stoker_run(Kernel kernel, const void *call, Fork fork, int threads);

#pragma GCC visibility pop

#endif
