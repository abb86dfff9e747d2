// Exponentials and activations, accurate to a few parts in ten million. NaN in gives NaN out.
#ifndef STOKER_FUNCTIONS_H
#define STOKER_FUNCTIONS_H

#include "simd.h"
#include "stoker.h"

#define LOG2_E 1.44269504f

// 2 to the power x, for x <= 0. Tiny results become 0, since subnormal numbers are slow.
INLINE Floats exp2_negative(Floats x) {
  Floats shifted = x + 0x1.8p23f; // leaves the nearest integer in the low bits
  Floats whole = shifted - 0x1.8p23f, f = x - whole;
  Floats p = madd(splat(1.53533619e-4f), f, splat(1.33988744e-3f));
  p = madd(p, f, splat(9.61843736e-3f));
  p = madd(p, f, splat(5.55033247e-2f));
  p = madd(p, f, splat(2.40226479e-1f));
  p = madd(p, f, splat(6.93147203e-1f));
  p = madd(p, f, splat(1));
#ifdef __AVX512F__ // the same, in fewer instructions
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100), _CMP_NLT_UQ), p, whole);
#else
  Floats power = (Floats)(((Bits)shifted + 127) << 23);
  return (Floats)(~(x < -100.0f) & (Ints)(p * power));
#endif
}

INLINE Floats exponential(Floats x) {
  const Floats small = exp2_negative(where(x > 0.0f, -x, x) * LOG2_E);
  return where(x > 0.0f, 1 / small, small);
}

INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }

INLINE Floats sigmoid(Floats x) {
  Floats small = exp2_negative(magnitude(x) * -LOG2_E);
  return where(x < 0.0f, small, splat(1)) / (1 + small);
}

INLINE Floats hyperbolic_tangent(Floats x) {
  Floats square = x * x; // near 0 the series is used, where the sigmoid would lose digits
  Floats p = madd(splat(62.0f / 2835), square, splat(-17.0f / 315));
  p = madd(madd(p, square, splat(2.0f / 15)), square, splat(-1.0f / 3));
  return where(square < 0.09f, madd(p * square, x, x), 2 * sigmoid(2 * x) - 1);
}

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
INLINE Floats normal_cdf(Floats x) {
  Floats t = 1 / madd(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1));
  Floats p = madd(splat(1.061405429f), t, splat(-1.453152027f));
  p = madd(p, t, splat(1.421413741f));
  p = madd(p, t, splat(-0.284496736f));
  p = madd(p, t, splat(0.254829592f));
  Floats tail = 0.5f * t * p * exp2_negative(x * x * (-0.5f * LOG2_E));
  return where(x < 0.0f, tail, 1 - tail);
}

// For results that are rounded to 16 bits or fewer. It errs by 2e-6 at most, in half the time: the
// normal distribution's tail is nearly the eighth power of a polynomial.
INLINE Floats rough_gelu(Floats x) {
  const Floats negative = larger((Floats)((Bits)x | 0x80000000), splat(-5.5f));
  Floats p = madd(splat(1.90482324e-4f), negative, splat(1.93748436e-3f));
  p = madd(p, negative, splat(1.10658561e-3f));
  p = madd(p, negative, splat(-3.1717176e-2f));
  p = madd(p, negative, splat(9.14974443e-2f));
  p = madd(p, negative, splat(0.917005478f));
  p *= p, p *= p;
  return madd(p * p, negative, larger(splat(0), x));
}

enum { ROUGH_GELU = -1 }; // as an activation

INLINE Floats activate(int64_t activation, Floats x) {
  switch (activation) {
  case RELU:
    return where(x < 0.0f, splat(0), x);
  case SILU:
    return x * sigmoid(x);
  case GELU:
    return x * normal_cdf(x);
  case ROUGH_GELU:
    return rough_gelu(x);
  case GELU_TANH:
    return x * sigmoid(1.59576912f * madd(0.044715f * x * x, x, x));
  default:
    return x;
  }
}

#endif
