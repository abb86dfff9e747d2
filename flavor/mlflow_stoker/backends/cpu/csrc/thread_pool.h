// How the threads of one call share its work.
//
// Every thread runs the whole kernel, which is a row of phases. A phase's tasks are cut into a
// share for each thread, so that it goes on with neighbouring memory. When its share is empty it
// takes from a few neighbours', and then waits until all are done. If that takes long, it looks in
// every share. So one that wakes late, or runs slowly, only does less.
#ifndef STOKER_THREAD_POOL_H
#define STOKER_THREAD_POOL_H

#include <sched.h>
#include <stdatomic.h>

#include "stoker.h"

enum { NEARBY_SHARES = 4, SPINS_BEFORE_SCAN = 500, SPINS_BEFORE_YIELD = 2000 };

typedef struct {
  _Alignas(128) _Atomic int64_t value;
} Counter;

// Tasks are counted from the start of the call, across its phases.
typedef struct {
  Counter done;
  Counter *taken; // [threads], the task after the last that was taken from each share
} ThreadPool;

typedef struct {
  const char *from, *to;
} Bytes;

struct Worker {
  ThreadPool *pool;
  int64_t threads, own; // `own` is this thread's place among them
  int64_t first, count; // the tasks of the current phase
  int64_t held;         // those of them that this thread has taken
  int64_t emptied;      // the shares, from its own on, that have none left
  int64_t reach;        // the shares that it looks in
  Bytes wanted;         // what it will read in a later phase, and fetches while it waits
  void *workspace;      // OWN_BYTES, for what is too large for a stack
  void *common;         // COMMON_BYTES for each thread, which all of them use
  Trace trace;          // or NULL
};

typedef struct {
  const char *name;
  Kernel kernel;
} NamedKernel;

static inline void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  __asm__ volatile("yield");
#endif
}

// The first of `count` tasks that is in a share.
static inline int64_t share_start(const Worker *worker, int64_t count, int64_t share) {
  return (count * share + worker->threads - 1) / worker->threads;
}

// Returns whether the phase has ended. If not, it is time to look in every share.
static inline int wait_for_all(Worker *worker) {
  _Atomic int64_t *done = &worker->pool->done.value;
  if (worker->held)
    atomic_fetch_add(done, worker->held);
  worker->held = 0;
  for (int64_t spins = 0; atomic_load(done) < worker->first + worker->count;) {
    if (worker->wanted.from < worker->wanted.to)
      for (int line = 0; line < 8; line++, worker->wanted.from += 64)
        __builtin_prefetch(worker->wanted.from, 0, 2);
    else if (spins == SPINS_BEFORE_SCAN && worker->reach < worker->threads)
      return 0;
    else if (spins++ < SPINS_BEFORE_YIELD)
      relax();
    else
      sched_yield(); // the thread that it waits for may have no core
  }
  return 1;
}

// A task from the shares within reach, or -1.
static inline int64_t take_task(Worker *worker) {
  for (; worker->emptied < worker->reach; worker->emptied++) {
    const int64_t share = (worker->own + worker->emptied) % worker->threads;
    const int64_t begin = worker->first + share_start(worker, worker->count, share);
    const int64_t end = worker->first + share_start(worker, worker->count, share + 1);
    _Atomic int64_t *taken = &worker->pool->taken[share].value;
    for (int64_t seen = begin < end ? atomic_load(taken) : end; seen < end;) {
      const int64_t task = seen < begin ? begin : seen;
      if (atomic_compare_exchange_weak(taken, &seen, task + 1)) {
        worker->held++;
        return task - worker->first;
      }
    }
  }
  return -1;
}

// The next task of the phase, or -1 once every thread has finished all of its tasks.
static inline int64_t next_task(Worker *worker) {
  int64_t task;
  while ((task = take_task(worker)) < 0 && !wait_for_all(worker))
    worker->reach = worker->threads;
  return task;
}

static inline int64_t first_task(Worker *worker, int64_t count, const char *phase) {
  if (worker->trace)
    worker->trace(phase, count);
  worker->first += worker->count;
  worker->count = count;
  worker->emptied = 0;
  worker->reach = worker->threads < NEARBY_SHARES ? worker->threads : NEARBY_SHARES;
  return next_task(worker);
}

#define FOR_EACH_TASK(task, worker, count) \
  for (int64_t task = first_task(worker, count, __func__); task >= 0; task = next_task(worker))

#endif
