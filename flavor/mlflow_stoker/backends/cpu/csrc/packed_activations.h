// Linear layers on dots.h. Its instructions take only narrow numbers, so each row of float32 is
// cut into narrow rows that add up to it, and so do their products:
//
//   bfloat16 weights   three bfloat16 terms of 8 bits each, which hold all 24
//   int8 weights       four int8 digits of a 32-bit integer, which counts in units of the row's own
//
// Where the caller allows bfloat16 arithmetic, one rounded term takes the place of the three.
#ifndef STOKER_PACKED_ACTIVATIONS_H
#define STOKER_PACKED_ACTIVATIONS_H

#include "panels.h"
#include "rows.h"

enum { DIGITS = 4 };

typedef struct {
  float *units; // [rows], in int8
  char *lines;  // [steps, terms, height, LINE]; in int8 [steps, height, LINE], a line a digit
  int64_t format, count; // of the weights that they are for, and of the terms in a row
  int64_t steps, height;
} PackedActivations;

#ifdef DOTS
#include "dots.h"

INLINE int64_t terms_for(int64_t format, Arithmetic arithmetic) {
#ifdef AMX
  return format == INT8 ? DIGITS : format != BFLOAT16 ? 0 : arithmetic.bfloat16 ? 1 : 3;
#else
  return format == INT8 ? DIGITS : format == BFLOAT16 && arithmetic.bfloat16;
#endif
}

static void pack_bfloat16(const PackedActivations *packed, const float *input, int64_t inputs,
                          int64_t row) {
  const int64_t layer = packed->height * LINE, count = packed->count;
  char *line = packed->lines + row * LINE;
  for (int64_t at = 0; at < inputs; at += 2 * LANES, line += layer) {
    Floats a = load_some(input + at, inputs - at);
    Floats b = load_some(input + at + LANES, inputs - at - LANES);
    for (int term = 1; term < count; term++, line += layer) {
      const Floats top_a = (Floats)((Bits)a & 0xffff0000), top_b = (Floats)((Bits)b & 0xffff0000);
      store(line, line_of(top_a, top_b));
      a -= top_a, b -= top_b;
    }
    store(line, line_of(a, b));
  }
}

static void pack_int8(const PackedActivations *packed, const float *input, int64_t inputs,
                      int64_t row) {
  __m512i peak = {0};
  for (int64_t at = 0; at < inputs; at += LANES)
    peak = _mm512_max_epu32(peak, (__m512i)((Bits)load_some(input + at, inputs - at) << 1));
  // The unit is a power of two, and the largest number has just under 2^30 of them.
  const uint32_t exponent = (uint32_t)most(_mm512_reduce_max_epu32(peak) >> 24, 30);
  const Floats unit = (Floats)((Bits){0} + ((exponent - 29) << 23)), scale = 1 / unit;
  packed->units[row] = exponent == 255 ? __builtin_nanf("") : unit[0];
  char *line = packed->lines + row * DIGITS * LINE;
  for (int64_t at = 0; at < packed->steps * LINE; at += LANES) {
    const Bits whole = (Bits)_mm512_cvtps_epi32(load_some(input + at, inputs - at) * scale);
    const Bits digits = (whole + 0x808080) ^ 0x808080; // each from -128 to 127
    UNROLL for (int term = 0; term < DIGITS; term++) {
      char *to = line + (at / LINE * packed->height + term) * LINE + at % LINE;
      _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)(digits >> 8 * (3 - term))));
    }
  }
}

// Their count is 0 if the processor has no use for terms with this matrix.
static PackedActivations shape_of(const Matrix *matrix, int64_t rows, Arithmetic arithmetic) {
  const int64_t format = matrix->format, count = terms_for(format, arithmetic);
  if (!count)
    return (PackedActivations){0};
  return (PackedActivations){
      .format = format,
      .count = count,
      .steps = parts(matrix->inputs, depth_of(format)),
      // With this height, neighbouring steps use different sets of the cache.
      .height = parts(rows * (format == INT8 ? DIGITS : 1), 64) * 64 + 32,
  };
}

// Where a row is one term, the layer before can write that in place of its float32 outputs, if
// their memory has room. Otherwise the count is 0.
static PackedActivations in_place_of(float *input, const Matrix *matrix, int64_t rows,
                                     Arithmetic arithmetic) {
  PackedActivations packed = shape_of(matrix, rows, arithmetic);
  packed.lines = (char *)input;
  const int fits = packed.steps * packed.height * LINE <= 4 * rows * matrix->inputs;
  return packed.count == 1 && fits ? packed : (PackedActivations){0};
}

// A row's outputs in one panel, which are two steps. The last panel may have only one.
INLINE void store_packed(const PackedActivations *packed, int64_t row, int64_t panel,
                         const Floats y[4]) {
  char *line = packed->lines + (2 * panel * packed->height + row) * LINE;
  store(line, line_of(y[0], y[1]));
  if (2 * panel + 1 < packed->steps)
    store(line + packed->height * LINE, line_of(y[2], y[3]));
}

// In the call's scratch memory, and still to be filled.
static PackedActivations packed_for(const Matrix *matrix, int64_t rows, Arithmetic arithmetic) {
  PackedActivations packed = shape_of(matrix, rows, arithmetic);
  packed.units = arithmetic.packed;
  packed.lines = (char *)arithmetic.packed + parts(rows, LANES) * LINE;
  return packed;
}

INLINE void pack_row(const PackedActivations *packed, const float *input, int64_t inputs,
                     int64_t row) {
  (packed->format == INT8 ? pack_int8 : pack_bfloat16)(packed, input, inputs, row);
}

// `sums` has room for each digit's, and is given those of the whole rows.
static void multiply_packed(const PackedActivations *packed, int64_t first, int64_t rows,
                            const char *panel, const char *ahead, float (*sums)[PANEL]) {
  enum { VECTORS = PANEL / LANES };
  const int64_t int8 = packed->format == INT8, digits = int8 ? DIGITS : 1;
  Floats *own = (Floats *)sums;
  dot((Dots){packed->lines + first * digits * LINE, panel, own, rows * digits, packed->height,
             VECTORS, packed->steps, int8, packed->count / digits, ahead});
  for (int64_t row = 0; int8 && row < rows; row++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      Floats sum = {0};
      UNROLL for (int digit = 0; digit < DIGITS; digit++) {
        const Ints part = (Ints)own[(row * DIGITS + digit) * VECTORS + v];
        sum = madd(sum, splat(256), __builtin_convertvector(part, Floats));
      }
      own[row * VECTORS + v] = sum * packed->units[first + row];
    }
  }
}

#else

#define in_place_of(...) ((PackedActivations){0})
#define store_packed(...) ((void)0)
#define packed_for(...) ((PackedActivations){0})
#define pack_row(...) ((void)0)

#endif

// A phase, if there are any terms.
static PackedActivations pack_activations(const LinearCall *call, Worker *worker) {
  const PackedActivations packed =
      packed_for(call->matrix, call->rows.count, call->rows.arithmetic);
  if (packed.count)
    FOR_EACH_ROW(row, worker, call->rows.count) {
      pack_row(&packed, call->input + row * call->matrix->inputs, call->matrix->inputs, row);
    }
  return packed;
}

#endif
