// The table of kernels: single operators, and graphs that are made of them. Every thread of a
// call runs the same function, and each operator is a phase that they share (see thread_pool.h).
#include "attention.h"
#include "graph.h"
#include "linear.h"
#include "recurrences.h"
#include "rows.h"

static void routed_linear(const void *call, Worker *worker) { routed_linears(call, worker); }

static void norm(const void *call, Worker *worker) { norm_rows(call, worker); }

static void attention(const void *call, Worker *worker) { attend(call, worker); }

static void convolution(const void *call, Worker *worker) { convolve(call, worker); }

static void scan(const void *call, Worker *worker) { scan_heads(call, worker); }

static void graph(const void *call, Worker *worker) { run_graph(call, worker); }

const NamedKernel KERNELS[] = {
    {"linear", linear},
    {"routed_linear", routed_linear},
    {"norm", norm},
    {"attention", attention},
    {"convolution", convolution},
    {"scan", scan},
    {"graph", graph},
    {NULL, NULL},
};
