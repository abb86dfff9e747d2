// Linear layers on dots.h. Its instructions take only narrow numbers, so each row of float32 is
// cut into narrow rows that add up to it, and so do their products:
//
//   bfloat16 weights   three bfloat16 pieces of 8 bits each, which hold all 24
//   int8 weights       four int8 digits of a 32-bit integer, which counts in units of the row's own
//
// Where the caller allows bfloat16 arithmetic, one rounded piece takes the place of the three.
#ifndef STOKER_PIECES_H
#define STOKER_PIECES_H

#include "panels.h"
#include "rows.h"

enum { DIGITS = 4 };

typedef struct {
  float *units; // [rows], in int8
  char *lines;  // [steps, pieces, height, LINE]; in int8 [steps, height, LINE], a line a digit
  int64_t format, count; // of the weights that they are for, and of the pieces in a row
  int64_t steps, height;
} Pieces;

#ifdef DOTS
#include "dots.h"

INLINE int64_t pieces_for(int64_t format, Arithmetic arithmetic) {
#ifdef AMX
  return format == INT8 ? DIGITS : format != BFLOAT16 ? 0 : arithmetic.bfloat16 ? 1 : 3;
#else
  return format == INT8 ? DIGITS : format == BFLOAT16 && arithmetic.bfloat16;
#endif
}

static void cut_bfloat16(const Pieces *pieces, const float *input, int64_t inputs, int64_t row) {
  const int64_t layer = pieces->height * LINE, count = pieces->count;
  char *line = pieces->lines + row * LINE;
  for (int64_t at = 0; at < inputs; at += 2 * LANES, line += layer) {
    Floats a = load_some(input + at, inputs - at);
    Floats b = load_some(input + at + LANES, inputs - at - LANES);
    for (int piece = 1; piece < count; piece++, line += layer) {
      const Floats top_a = (Floats)((Bits)a & 0xffff0000), top_b = (Floats)((Bits)b & 0xffff0000);
      store(line, line_of(top_a, top_b));
      a -= top_a, b -= top_b;
    }
    store(line, line_of(a, b));
  }
}

static void cut_int8(const Pieces *pieces, const float *input, int64_t inputs, int64_t row) {
  __m512i peak = {0};
  for (int64_t at = 0; at < inputs; at += LANES)
    peak = _mm512_max_epu32(peak, (__m512i)((Bits)load_some(input + at, inputs - at) << 1));
  // The unit is a power of two, and the largest number has just under 2^30 of them.
  const uint32_t exponent = (uint32_t)most(_mm512_reduce_max_epu32(peak) >> 24, 30);
  const Floats unit = (Floats)((Bits){0} + ((exponent - 29) << 23)), scale = 1 / unit;
  pieces->units[row] = exponent == 255 ? __builtin_nanf("") : unit[0];
  char *line = pieces->lines + row * DIGITS * LINE;
  for (int64_t at = 0; at < pieces->steps * LINE; at += LANES) {
    const Bits whole = (Bits)_mm512_cvtps_epi32(load_some(input + at, inputs - at) * scale);
    const Bits digits = (whole + 0x808080) ^ 0x808080; // each from -128 to 127
    UNROLL for (int piece = 0; piece < DIGITS; piece++) {
      char *to = line + (at / LINE * pieces->height + piece) * LINE + at % LINE;
      _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)(digits >> 8 * (3 - piece))));
    }
  }
}

// Their count is 0 if the processor has no use for pieces with this matrix.
static Pieces shape_of(const Matrix *matrix, int64_t rows, Arithmetic arithmetic) {
  const int64_t format = matrix->format, count = pieces_for(format, arithmetic);
  if (!count)
    return (Pieces){0};
  return (Pieces){
      .format = format,
      .count = count,
      .steps = parts(matrix->inputs, depth_of(format)),
      // With this height, neighbouring steps use different sets of the cache.
      .height = parts(rows * (format == INT8 ? DIGITS : 1), 64) * 64 + 32,
  };
}

// Where a row is one piece, the layer before can write that in place of its float32 outputs, if
// their memory has room. Otherwise the count is 0.
static Pieces in_place_of(float *input, const Matrix *matrix, int64_t rows, Arithmetic arithmetic) {
  Pieces pieces = shape_of(matrix, rows, arithmetic);
  pieces.lines = (char *)input;
  const int fits = pieces.steps * pieces.height * LINE <= 4 * rows * matrix->inputs;
  return pieces.count == 1 && fits ? pieces : (Pieces){0};
}

// A row's outputs in one strip, which are two steps. The last strip may have only one.
INLINE void store_pieces(const Pieces *pieces, int64_t row, int64_t strip, const Floats y[4]) {
  char *line = pieces->lines + (2 * strip * pieces->height + row) * LINE;
  store(line, line_of(y[0], y[1]));
  if (2 * strip + 1 < pieces->steps)
    store(line + pieces->height * LINE, line_of(y[2], y[3]));
}

// A phase, if there are any pieces.
static Pieces cut(const Matrix *matrix, const float *input, int64_t rows, Arithmetic arithmetic,
                  Worker *worker) {
  Pieces pieces = shape_of(matrix, rows, arithmetic);
  if (!pieces.count)
    return pieces;
  pieces.units = arithmetic.pieces;
  pieces.lines = (char *)arithmetic.pieces + parts(rows, LANES) * LINE;
  FOR_EACH_ROW(row, worker, rows) {
    (pieces.format == INT8 ? cut_int8 : cut_bfloat16)(&pieces, input + row * matrix->inputs,
                                                      matrix->inputs, row);
  }
  return pieces;
}

// `sums` has room for each digit's, and is given those of the whole rows.
static void multiply_pieces(const Pieces *pieces, int64_t first, int64_t rows, const char *strip,
                            const char *ahead, float (*sums)[STRIP]) {
  enum { VECTORS = STRIP / LANES };
  const int64_t int8 = pieces->format == INT8, digits = int8 ? DIGITS : 1;
  Floats *own = (Floats *)sums;
  dot((Dots){pieces->lines + first * digits * LINE, strip, own, rows * digits, pieces->height,
             VECTORS, pieces->steps, int8, pieces->count / digits, ahead});
  for (int64_t row = 0; int8 && row < rows; row++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      Floats sum = {0};
      UNROLL for (int digit = 0; digit < DIGITS; digit++) {
        const Ints part = (Ints)own[(row * DIGITS + digit) * VECTORS + v];
        sum = madd(sum, splat(256), __builtin_convertvector(part, Floats));
      }
      own[row * VECTORS + v] = sum * pieces->units[first + row];
    }
  }
}

#else

#define in_place_of(...) ((Pieces){0})
#define store_pieces(...) ((void)0)
#define cut(...) ((Pieces){0})

#endif
#endif
