// A vector of floats, and the few operations on it that differ between instruction sets. The
// rest is written with the compiler's vector operators.
#ifndef STOKER_SIMD_H
#define STOKER_SIMD_H

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define OWN_FRAME static __attribute__((noinline)) // so that large buffers never add up on a stack
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, REGISTERS = 16 };
#else
#include <arm_neon.h>
enum { LANES = 4, REGISTERS = 32 };
#endif

enum { LINE = 64 }; // bytes, of the processor's cache

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));

INLINE Floats load(const void *from) {
  Floats x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

// madd(a, b, c) is a * b + c, rounded once. load_shorts does not extend the sign.
// look_up reads a table of 16 by the low four bits of each code. zip takes lanes from `a` and `b`
// in turn, from their first halves or their second.
#if defined(__AVX512F__)
INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
INLINE Floats madd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE Bits load_shorts(const void *from) {
  return (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}
INLINE Floats look_up(const float *table, Ints codes) {
  return _mm512_permutexvar_ps((__m512i)codes, load(table));
}
INLINE Floats zip(Floats a, Floats b, int half) {
  const Ints lanes = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return _mm512_permutex2var_ps(a, (__m512i)(lanes + 8 * half), b);
}
#elif defined(__AVX2__)
INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
INLINE Floats madd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE Bits load_shorts(const void *from) {
  return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}
INLINE Floats look_up(const float *table, Ints codes) {
  Floats low = _mm256_permutevar8x32_ps(load(table), (__m256i)codes);
  Floats high = _mm256_permutevar8x32_ps(load(table + 8), (__m256i)codes);
  return _mm256_blendv_ps(low, high, (Floats)((Bits)codes << 28));
}
INLINE Floats zip(Floats a, Floats b, int half) {
  const Floats low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
  return half ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
}
#else
INLINE Floats splat(float x) { return vdupq_n_f32(x); }
INLINE Floats madd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats load_halves(const void *from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
INLINE Bits load_shorts(const void *from) { return vmovl_u16(vld1_u16(from)); }
INLINE Floats look_up(const float *table, Ints codes) {
  Bits bytes = ((Bits)codes & 15) * 0x04040404 + 0x03020100;
  return (Floats)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (uint8x16_t)bytes);
}
INLINE Floats zip(Floats a, Floats b, int half) {
  return half ? vzip2q_f32(a, b) : vzip1q_f32(a, b);
}
#endif

// These two touch only the first `count` floats, if that is less than a vector. The rest load as 0.
INLINE Floats load_some(const float *from, int64_t count) {
  if (__builtin_expect(count >= LANES, 1))
    return load(from);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__) // which cannot see through a mask
  return _mm512_maskz_loadu_ps(count > 0 ? (1u << count) - 1 : 0, from);
#else
  Floats x = {0};
  for (int lane = 0; lane < count; lane++)
    x[lane] = from[lane];
  return x;
#endif
}

INLINE void store_some(float *to, Floats x, int64_t count) {
  if (__builtin_expect(count >= LANES, 1)) {
    store(to, x);
    return;
  }
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  _mm512_mask_storeu_ps(to, count > 0 ? (1u << count) - 1 : 0, x);
#else
  for (int lane = 0; lane < count; lane++)
    to[lane] = x[lane];
#endif
}

INLINE void transpose(Floats square[LANES]) {
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    Floats zipped[LANES];
    UNROLL for (int at = 0; at < LANES; at++) {
      zipped[at] = zip(square[at / 2], square[at / 2 + LANES / 2], at % 2);
    }
    UNROLL for (int at = 0; at < LANES; at++) square[at] = zipped[at];
  }
}

// `mask` is the result of a comparison.
INLINE Floats where(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// The nearest bfloat16, in the high half of each lane. NaN stays NaN.
INLINE Bits rounded(Floats x) {
  const Bits bits = (Bits)x, nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return (Bits)where(x == x, (Floats)nearest, splat(__builtin_nanf("")));
}

INLINE float total(Floats x) {
  UNROLL for (int round = 1; round < LANES; round *= 2) x = zip(x, x, 0) + zip(x, x, 1);
  return x[0];
}

INLINE float largest(Floats x) {
  UNROLL for (int round = 1; round < LANES; round *= 2) x = larger(zip(x, x, 0), zip(x, x, 1));
  return x[0];
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t parts(int64_t whole, int64_t size) { return (whole + size - 1) / size; }

#endif
