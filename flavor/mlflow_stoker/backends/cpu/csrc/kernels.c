// The table of kernels: single operators, and whole blocks that are made of them. Every thread of a
// call runs the same function, and each operator is a phase that they share (see thread_pool.h).
#include "attention.h"
#include "blocks.h"
#include "linear.h"
#include "recurrences.h"
#include "rows.h"

static void grouped_linear(const void *call, Worker *worker) { grouped_linears(call, worker); }

static void norm(const void *call, Worker *worker) { norm_rows(call, worker); }

static void attention(const void *call, Worker *worker) { attend(call, worker); }

static void convolution(const void *call, Worker *worker) { convolve(call, worker); }

static void scan(const void *call, Worker *worker) { scan_heads(call, worker); }

static void rotary(const void *arguments, Worker *worker) {
  const RotaryCall *call = arguments;
  const int64_t width = call->width;
  FOR_EACH_ROW(token, worker, call->tokens) {
    for (int64_t head = 0; head < call->heads; head++)
      rotate_head(call->states + (token * call->heads + head) * width, call->cos + token * width,
                  call->sin + token * width, width);
  }
}

const NamedKernel KERNELS[] = {
    {"linear", linear},
    {"grouped_linear", grouped_linear},
    {"norm", norm},
    {"rotary", rotary},
    {"attention", attention},
    {"convolution", convolution},
    {"scan", scan},
    {"decoder_blocks", decoder_blocks},
    {"encoder_block", encoder_block},
    {"decoder_model", decoder_model},
    {NULL, NULL},
};
