// Runs kernel calls that replay.py sends, in a process that can be built with a sanitizer or for
// another processor. Each region of memory is an allocation of its own, of its exact size.
//
// A request is the kernel's name (32 bytes), the regions of memory (a count, then each one's size
// and bytes) and the pointers among them (a count, then each one's region and offset, and those of
// its target). The call is region 0. The reply is every region's bytes.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stoker.h"

enum { THREADS = 3 };

static void take(void *to, size_t size) {
  if (fread(to, 1, size, stdin) != size)
    exit(0);
}

static int64_t number(void) {
  int64_t value;
  take(&value, sizeof value);
  return value;
}

typedef struct {
  void (*work)(void *);
  void *data;
  int number;
} Start;

static _Thread_local int own_number;

static int thread_num(void) { return own_number; }

static int num_threads(void) { return THREADS; }

static void *start(void *given) {
  own_number = ((Start *)given)->number;
  ((Start *)given)->work(((Start *)given)->data);
  return NULL;
}

static void fork_threads(void (*work)(void *), void *data, unsigned count, unsigned flags) {
  pthread_t threads[THREADS];
  Start starts[THREADS];
  (void)flags;
  for (unsigned index = 0; index < count; index++) {
    starts[index] = (Start){work, data, (int)index};
    pthread_create(threads + index, NULL, start, starts + index);
  }
  for (unsigned index = 0; index < count; index++)
    pthread_join(threads[index], NULL);
}

int main(int count, char **arguments) {
  void *workspace = aligned_alloc(64, THREADS * (OWN_BYTES + COMMON_BYTES));
  const ThreadConfig config = {fork_threads, thread_num, num_threads, workspace, THREADS, NULL};
  while (count == 2) {
    char name[32];
    take(name, sizeof name);
    const int64_t region_count = number();
    char *regions[region_count];
    size_t sizes[region_count];
    for (int64_t index = 0; index < region_count; index++) {
      regions[index] = malloc(sizes[index] = (size_t)number());
      take(regions[index], sizes[index]);
    }
    for (int64_t left = number(); left; left--) {
      int64_t link[4];
      take(link, sizeof link);
      char *target = regions[link[2]] + link[3];
      memcpy(regions[link[0]] + link[1], &target, sizeof target);
    }
    stoker_run(stoker_kernel(arguments[1], name), regions[0], &config);
    for (int64_t index = 0; index < region_count; index++) {
      fwrite(regions[index], 1, sizes[index], stdout);
      free(regions[index]);
    }
    fflush(stdout);
  }
  return 2;
}
