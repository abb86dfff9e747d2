// How the threads of one call share its work.
//
// Every thread runs the whole kernel, which is a row of phases. A phase's tasks are cut into a
// share for each thread, so that it goes on with neighbouring memory. When its share is empty it
// takes from the others', and then waits until all are done. One that wakes late, or runs slowly,
// only does less.
#ifndef STOKER_THREAD_POOL_H
#define STOKER_THREAD_POOL_H

#include <sched.h>
#include <stdatomic.h>

#include "stoker.h"

enum { SPINS_BEFORE_YIELD = 2000 };

typedef struct {
  _Alignas(128) _Atomic int64_t value;
} Counter;

// Tasks are counted from the start of the call, across its phases.
typedef struct {
  Counter joined, done;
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
  Bytes wanted;         // what it will read in a later phase, and fetches while it waits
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

static inline void wait_for_all(Worker *worker) {
  _Atomic int64_t *done = &worker->pool->done.value;
  if (worker->held)
    atomic_fetch_add(done, worker->held);
  for (int64_t spins = 0; atomic_load(done) < worker->first + worker->count;) {
    if (worker->wanted.from < worker->wanted.to)
      for (int line = 0; line < 8; line++, worker->wanted.from += 64)
        __builtin_prefetch(worker->wanted.from, 0, 2);
    else if (spins++ < SPINS_BEFORE_YIELD)
      relax();
    else
      sched_yield(); // the thread that it waits for may have no core
  }
}

// The next task of the phase, or -1 once every thread has finished all of its tasks.
static inline int64_t next_task(Worker *worker) {
  for (; worker->emptied < worker->threads; worker->emptied++) {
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
  wait_for_all(worker);
  return -1;
}

static inline int64_t first_task(Worker *worker, int64_t count) {
  worker->first += worker->count;
  worker->count = count;
  worker->held = worker->emptied = 0;
  return next_task(worker);
}

#define FOR_EACH_TASK(task, worker, count) \
  for (int64_t task = first_task(worker, count); task >= 0; task = next_task(worker))

#endif
