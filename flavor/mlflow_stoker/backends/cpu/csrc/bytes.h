// The operations on vectors of integers that differ between instruction sets.
//
//   dot_bytes      adds to each lane the four products of its weights and inputs. A weight is held
//                  with 128 added, of which WEIGHT_OFFSET stays in the product. No input is -128
//   to_halves      the lanes of two vectors, in an order that only `to_bytes` needs to know
//   to_bytes       the lanes of the four vectors that made two of those, in order
//   lanes_in_use   a bit for each lane that is not zero
//   look_up_bytes  reads a `byte_table` of 16 by each byte
#ifndef STOKER_BYTES_H
#define STOKER_BYTES_H

#include "simd.h"

typedef uint16_t Pairs __attribute__((vector_size(4 * LANES))); // of bytes
typedef int16_t Halves __attribute__((vector_size(4 * LANES)));

#if defined(__AVX512F__)
#define X86(operation, ...) _mm512_##operation(__VA_ARGS__)
typedef __m512i Raw;
INLINE uint64_t lanes_in_use(Ints x) { return _mm512_test_epi32_mask((Raw)x, (Raw)x); }
INLINE Pairs widen_bytes(const void *from) {
  return (Pairs)_mm512_cvtepu8_epi16(_mm256_loadu_si256(from));
}
INLINE Pairs byte_table(const void *from) {
  return (Pairs)_mm512_broadcast_i32x4(_mm_loadu_si128(from));
}
INLINE Raw with_signs(Raw x, Raw signs) {
  return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), (Raw){0}, x);
}
INLINE Ints in_order(Raw x) {
  const Ints lanes = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Ints)_mm512_permutexvar_epi32((Raw)lanes, x);
}
#elif defined(__AVX2__)
#define X86(operation, ...) _mm256_##operation(__VA_ARGS__)
typedef __m256i Raw;
INLINE uint64_t lanes_in_use(Ints x) { return (uint64_t)_mm256_movemask_ps((Floats)(x != 0)); }
INLINE Pairs widen_bytes(const void *from) {
  return (Pairs)_mm256_cvtepu8_epi16(_mm_loadu_si128(from));
}
INLINE Pairs byte_table(const void *from) {
  return (Pairs)_mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}
INLINE Raw with_signs(Raw x, Raw signs) { return _mm256_sign_epi8(x, signs); }
INLINE Ints in_order(Raw x) {
  return (Ints)_mm256_permutevar8x32_epi32(x, (Raw)(Ints){0, 4, 1, 5, 2, 6, 3, 7});
}
#endif

#ifdef X86
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)X86(max_epi32, (Raw)a, (Raw)b); }
INLINE Pairs look_up_bytes(Pairs table, Pairs x) {
  return (Pairs)X86(shuffle_epi8, (Raw)table, (Raw)x);
}
INLINE Ints nearest_ints(Floats x) { return (Ints)X86(cvtps_epi32, x); }
INLINE Halves to_halves(Ints a, Ints b) { return (Halves)X86(packs_epi32, (Raw)a, (Raw)b); }
INLINE Ints to_bytes(Halves a, Halves b) { return in_order(X86(packs_epi16, (Raw)a, (Raw)b)); }
#else
INLINE uint64_t lanes_in_use(Ints x) { return vaddvq_u32((Bits)(x != 0) & (Bits){1, 2, 4, 8}); }
INLINE Pairs widen_bytes(const void *from) { return vmovl_u8(vld1_u8(from)); }
INLINE Pairs byte_table(const void *from) { return (Pairs)vld1q_u8(from); }
INLINE Ints larger_ints(Ints a, Ints b) { return vmaxq_s32(a, b); }
INLINE Pairs look_up_bytes(Pairs table, Pairs x) {
  return (Pairs)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)x);
}
INLINE Ints nearest_ints(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Halves to_halves(Ints a, Ints b) { return vuzp1q_s16((Halves)a, (Halves)b); }
INLINE Ints to_bytes(Halves a, Halves b) { return (Ints)vuzp1q_s8((int8x16_t)a, (int8x16_t)b); }
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
enum { WEIGHT_OFFSET = 128 };

// As an intrinsic, GCC would copy the sums to another register and back.
INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
#ifdef __AVX512VNNI__
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
#else
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
#endif
  return sums;
}
#elif defined(__ARM_FEATURE_MATMUL_INT8)
enum { WEIGHT_OFFSET = 128 };

INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
  return vusdotq_s32(sums, (uint8x16_t)weights, (int8x16_t)inputs);
}
#else
enum { WEIGHT_OFFSET = 0 };

INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
  const Bits own = (Bits)weights ^ 0x80808080;
#if defined(X86) // a pair's sum fits 16 bits only if the unsigned side is a magnitude
  const Raw pairs = X86(maddubs_epi16, X86(abs_epi8, (Raw)own), with_signs((Raw)inputs, (Raw)own));
  return (Ints)X86(add_epi32, (Raw)sums, X86(madd_epi16, pairs, X86(set1_epi16, 1)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, (int8x16_t)own, (int8x16_t)inputs);
#else
  const int8x16_t a = (int8x16_t)own, b = (int8x16_t)inputs;
  return vpadalq_s16(sums,
                     vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}
#endif

#undef X86

INLINE Ints splat_word(const void *from) {
  int32_t word;
  memcpy(&word, from, sizeof word);
  return (Ints){0} + word;
}

// It wraps around.
INLINE int32_t total_ints(Ints x) {
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    x = (Ints)((Bits)zip((Floats)x, (Floats)x, 0) + (Bits)zip((Floats)x, (Floats)x, 1));
  }
  return x[0];
}

#endif
