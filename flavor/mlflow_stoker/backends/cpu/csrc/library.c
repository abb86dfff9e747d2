// The library's entry points. This file is built for any processor, and kernels.c once for each
// instruction set. HAS_x says that the compiler could build set x.
#include <string.h>

#include "thread_pool.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <unistd.h>

extern const NamedKernel avx2_kernels[], avx512_kernels[], avx512bf16_kernels[], amx_kernels[];
extern const NamedKernel avxvnni_kernels[], avx512vnni_kernels[];

enum { AVX_VNNI = 4, AVX512_BF16 = 5 }; // which older compilers cannot ask about by name

static inline int has_recent(int feature) {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> feature & 1;
}

static inline int has_avx2(void) {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static inline int has_avx512(void) { return __builtin_cpu_supports("avx512bw"); }
static inline int has_vnni(void) { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
static inline int has_bfloat16(void) { return has_vnni() && has_recent(AVX512_BF16); }

#if defined(HAS_amx) && defined(__linux__)
#include <sys/syscall.h>

// Linux lends the tile registers to a process that asks for them, and to its forks.
static int has_amx(void) {
  enum {
    BF16_TILE_INT8 = 1 << 22 | 1 << 24 | 1 << 25,
    REQUEST_PERMISSION = 0x1023,
    TILE_DATA = 18
  };
  unsigned a, b, c, d;
  return has_bfloat16() && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (d & BF16_TILE_INT8) == BF16_TILE_INT8 &&
         !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
#endif

static const NamedKernel *kernels_for(const char *name) {
#if defined(HAS_amx) && defined(__linux__)
  if (!strcmp(name, "amx") && has_amx())
    return amx_kernels;
#endif
#ifdef HAS_avx512bf16
  if (!strcmp(name, "avx512bf16") && has_bfloat16())
    return avx512bf16_kernels;
#endif
#ifdef HAS_avx512vnni
  if (!strcmp(name, "avx512vnni") && has_vnni())
    return avx512vnni_kernels;
#endif
#ifdef HAS_avxvnni
  if (!strcmp(name, "avxvnni") && has_avx2() && has_recent(AVX_VNNI))
    return avxvnni_kernels;
#endif
  if (!strcmp(name, "avx512") && has_avx512())
    return avx512_kernels;
  return !strcmp(name, "avx2") && has_avx2() ? avx2_kernels : NULL;
}
#else
extern const NamedKernel neon_kernels[], neondot_kernels[], neoni8mm_kernels[];

#ifdef __linux__
#include <sys/auxv.h>
#define HAS_SDOT (getauxval(AT_HWCAP) >> 20 & 1)
#elif defined(__APPLE__)
#define HAS_SDOT 1
#else
#define HAS_SDOT 0
#endif

static const NamedKernel *kernels_for(const char *name) {
#if defined(HAS_neoni8mm) && defined(__linux__)
  if (!strcmp(name, "neoni8mm") && HAS_SDOT && getauxval(AT_HWCAP2) >> 13 & 1)
    return neoni8mm_kernels;
#endif
#ifdef HAS_neondot
  if (!strcmp(name, "neondot") && HAS_SDOT)
    return neondot_kernels;
#endif
  return strcmp(name, "neon") ? NULL : neon_kernels;
}
#endif

int stoker_interface(void) { return STOKER_INTERFACE; }

Kernel stoker_kernel(const char *instruction_set, const char *name) {
  for (const NamedKernel *entry = kernels_for(instruction_set); entry && entry->name; entry++)
    if (!strcmp(entry->name, name))
      return entry->kernel;
  return NULL;
}

typedef struct {
  ThreadPool pool;
  Kernel kernel;
  const void *call;
  const ThreadConfig *config;
} Job;

// A thread has the same number in every call, and so the same shares and the same workspace.
static void run_as(Job *job, int64_t own, int64_t threads) {
  char *workspace = job->config->workspace;
  job->kernel(job->call, &(Worker){.pool = &job->pool,
                                   .threads = threads,
                                   .own = own,
                                   .workspace = workspace + own * OWN_BYTES,
                                   .common = workspace + threads * OWN_BYTES,
                                   .trace = own ? NULL : job->config->trace});
}

static void work(void *data) { // OpenMP may start fewer threads than were asked for
  Job *job = data;
  run_as(job, job->config->thread_num(), job->config->num_threads());
}

void stoker_run(Kernel kernel, const void *call, const ThreadConfig *config) {
  Job job = {.kernel = kernel, .call = call, .config = config};
  Counter taken[config->threads];
  job.pool.taken = memset(taken, 0, sizeof taken);
  if (config->threads > 1 && config->parallel)
    config->parallel(work, &job, (unsigned)config->threads, 0);
  else
    run_as(&job, 0, 1);
}
