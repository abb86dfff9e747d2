// Products on the processor's matrix instructions (AMX), or on AVX-512's dot products.
//
// Both work on words of 32 bits, each of which holds neighbouring inputs: two in bfloat16, or with
// AMX four in int8, where `right` is unsigned. A step is a line of such words for each row. A sum
// takes its steps from first to last, whatever the rows and columns beside it.
#ifndef STOKER_DOTS_H
#define STOKER_DOTS_H

#include "simd.h"

enum { STEP_WORDS = 16 };

// sums = left x right. AMX reads and writes rows in whole sixteens.
typedef struct {
  const char *left;  // [steps, layers, height, STEP_WORDS]
  const char *right; // [steps, STEP_WORDS, vectors * LANES]
  Floats *sums;      // [rows, vectors]; int32 if the inputs are int8
  int64_t rows, height, vectors, steps, int8;
  int64_t layers; // 1, or with AMX 3: each is multiplied by `right`, and all add to the same sums
  const char *ahead; // as many bytes as `right` has, to be fetched meanwhile; or NULL
} Dots;

INLINE const char *fetch(const char *ahead, int64_t lines) {
  for (; lines; lines--, ahead += LINE)
    __builtin_prefetch(ahead, 0, 2);
  return ahead;
}

#ifdef AMX

enum { ROWS_IN_PASS = 16 }; // that take `right` from start to end together

// GCC's intrinsics do not say that they touch memory, so these are spelt out.
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile::)
#define TILE_MOVE(instruction, address, stride) \
  __asm__ volatile(instruction::"r"(watched(address, stride)), "r"((int64_t)(stride)) : "memory")
#define TILE_LOAD(tile, from, stride) TILE_MOVE("tileloadd (%0,%1), %%tmm" #tile, from, stride)
#define TILE_STORE(tile, to, stride) TILE_MOVE("tilestored %%tmm" #tile ", (%0,%1)", to, stride)
#define TILE_DOT(sums, left, right) \
  do { \
    if (int8) \
      __asm__ volatile("tdpbsud %%tmm" #right ", %%tmm" #left ", %%tmm" #sums::); \
    else \
      __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums::); \
  } while (0)

// AddressSanitizer cannot see into assembly, so it is shown a tile's first and last bytes.
INLINE const void *watched(const void *tile, int64_t stride) {
#ifdef __SANITIZE_ADDRESS__
  const volatile char *bytes = tile;
  (void)bytes[0], (void)bytes[15 * stride + LINE - 1];
#endif
  (void)stride;
  return tile;
}

// Eight tiles of 16 lines. torch's own kernels use the same registers, so they are set as needed.
static void shape_tiles(void) {
  static const _Alignas(LINE) struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _Alignas(LINE) char now[LINE];
  __asm__ volatile("sttilecfg %0" : "=m"(now));
  if (memcmp(now, &shapes, LINE))
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

// A load into a tile waits for the products that read it, so it had better not wait for memory too.
INLINE void prefetch_tile(const char *tile, int64_t stride) {
  UNROLL for (int line = 0; line < 16; line++) __builtin_prefetch(tile + line * stride);
}

// Two tiles of rows by one or two vectors, so that each tile that is loaded is used twice or more.
INLINE void dot_square(int int8, int both, Dots *dots, int64_t row, int64_t vector, int64_t lines) {
  const int64_t stride = dots->vectors * LINE, layer = dots->height * LINE;
  const char *left = dots->left + row * LINE, *right = dots->right + vector * LINE;
  const char *ahead = dots->ahead;
  TILE_ZERO(0);
  TILE_ZERO(1);
  TILE_ZERO(2);
  TILE_ZERO(3);
  for (int64_t step = dots->steps; step; step--) {
    TILE_LOAD(6, right, stride);
    if (both)
      TILE_LOAD(7, right + LINE, stride);
    right += STEP_WORDS * stride;
    for (int64_t nth = 0; nth < dots->layers; nth++, left += layer) {
      TILE_LOAD(4, left, LINE);
      TILE_DOT(0, 4, 6);
      if (both)
        TILE_DOT(1, 4, 7);
      if (step > 1 || nth + 1 < dots->layers)
        prefetch_tile(left + layer, LINE);
      if (step > 1 && !nth)
        prefetch_tile(right, stride);
      TILE_LOAD(5, left + 16 * LINE, LINE);
      TILE_DOT(2, 5, 6);
      if (both)
        TILE_DOT(3, 5, 7);
      if (step > 1 || nth + 1 < dots->layers)
        prefetch_tile(left + layer + 16 * LINE, LINE);
      if (step > 1 && nth + 1 == dots->layers && both)
        prefetch_tile(right + LINE, stride);
      ahead = fetch(ahead, (lines + nth) / dots->layers);
    }
  }
  Floats *sums = dots->sums + row * dots->vectors + vector;
  TILE_STORE(0, sums, stride);
  TILE_STORE(2, sums + 16 * dots->vectors, stride);
  if (both) {
    TILE_STORE(1, sums + 1, stride);
    TILE_STORE(3, sums + 16 * dots->vectors + 1, stride);
  }
  dots->ahead = ahead;
}

// One tile of rows by all the vectors, so that `right` is read once, from start to end.
INLINE void dot_line(int int8, Dots *dots, int64_t row, int64_t lines) {
  const int64_t vectors = dots->vectors, stride = vectors * LINE, layer = dots->height * LINE;
  const char *left = dots->left + row * LINE, *right = dots->right, *ahead = dots->ahead;
  TILE_ZERO(0);
  TILE_ZERO(1);
  TILE_ZERO(2);
  TILE_ZERO(3);
  for (int64_t step = dots->steps; step; step--) {
    TILE_LOAD(4, left, LINE);
    if (dots->layers > 1) {
      TILE_LOAD(5, left + layer, LINE);
      TILE_LOAD(6, left + 2 * layer, LINE);
    }
#define COLUMN(vector) \
  if (vector < vectors) { \
    ahead = fetch(ahead, (lines + vector) / 4); \
    TILE_LOAD(7, right + vector * LINE, stride); \
    TILE_DOT(vector, 4, 7); \
    if (dots->layers > 1) { \
      TILE_DOT(vector, 5, 7); \
      TILE_DOT(vector, 6, 7); \
    } \
  }
    COLUMN(0) COLUMN(1) COLUMN(2) COLUMN(3);
#undef COLUMN
    left += dots->layers * layer, right += STEP_WORDS * stride;
  }
#define COLUMN(vector) \
  if (vector < vectors) \
    TILE_STORE(vector, dots->sums + row * vectors + vector, stride);
  COLUMN(0) COLUMN(1) COLUMN(2) COLUMN(3);
#undef COLUMN
}

INLINE void dot_as(int int8, int layers, Dots dots) {
  dots.layers = layers; // now a constant
  const int64_t tiles = parts(dots.rows, 16),
                passes = tiles / 2 * parts(dots.vectors, 2) + tiles % 2;
  const int64_t lines = dots.ahead ? parts(STEP_WORDS * dots.vectors, passes) : 0;
  int64_t row = 0;
  for (; row + 16 < dots.rows; row += 32) {
    int64_t vector = 0;
    for (; vector + 1 < dots.vectors; vector += 2)
      dot_square(int8, 1, &dots, row, vector, lines);
    if (vector < dots.vectors)
      dot_square(int8, 0, &dots, row, vector, lines);
  }
  if (row < dots.rows)
    dot_line(int8, &dots, row, lines);
}

// There are at most four vectors, and exactly four if there is anything `ahead`.
static void dot(Dots dots) {
  shape_tiles();
  if (dots.int8)
    dot_as(1, 1, dots);
  else if (dots.layers == 1)
    dot_as(0, 1, dots);
  else
    dot_as(0, 3, dots);
}

#else

enum { ROWS_IN_PASS = 6 };

INLINE void dot_tile(int rows, int vectors, Dots *dots, int64_t first, int64_t lines) {
  Floats tile[ROWS_IN_PASS][4];
  UNROLL for (int row = 0; row < rows; row++) {
    UNROLL for (int v = 0; v < vectors; v++) tile[row][v] = splat(0);
  }
  const char *left = dots->left + first * LINE, *right = dots->right, *ahead = dots->ahead;
  for (int64_t step = 0; step < dots->steps; step++, left += dots->height * LINE) {
    // The next tile's rows, which another thread may have written, or long ago.
    UNROLL for (int row = 0; row < rows; row++) __builtin_prefetch(left + (rows + row) * LINE);
    // The only pass over a panel is bound by memory, which likes its requests evenly spaced.
    const int evenly = lines == STEP_WORDS * vectors;
    ahead = fetch(ahead, evenly ? 0 : lines);
    for (int word = 0; word < STEP_WORDS; word++, right += vectors * LINE) {
      if (evenly)
        UNROLL for (int v = 0; v < vectors; v++, ahead += LINE) __builtin_prefetch(ahead);
      UNROLL for (int row = 0; row < rows; row++) {
        int32_t inputs;
        memcpy(&inputs, left + row * LINE + 4 * word, sizeof inputs);
        UNROLL for (int v = 0; v < vectors; v++) {
          tile[row][v] = _mm512_dpbf16_ps(tile[row][v], (__m512bh)_mm512_set1_epi32(inputs),
                                          (__m512bh)load(right + v * LINE));
        }
      }
    }
  }
  UNROLL for (int row = 0; row < rows; row++) {
    UNROLL for (int v = 0; v < vectors; v++) dots->sums[(first + row) * vectors + v] = tile[row][v];
  }
  dots->ahead = ahead;
}

INLINE void dot_as(int vectors, Dots dots) {
  const int64_t passes = parts(dots.rows, ROWS_IN_PASS) + (dots.rows % ROWS_IN_PASS == 5);
  const int64_t lines = dots.ahead ? parts(STEP_WORDS * vectors, passes) : 0;
  int64_t row = 0;
#define TILES(rows_in_tile) \
  for (; row + rows_in_tile <= dots.rows; row += rows_in_tile) \
    dot_tile(rows_in_tile, vectors, &dots, row, lines);
  TILES(6) TILES(4) TILES(3) TILES(2) TILES(1)
#undef TILES
}

// There are at most four vectors.
static void dot(Dots dots) {
  if (dots.vectors == 1)
    dot_as(1, dots);
  else if (dots.vectors == 2)
    dot_as(2, dots);
  else if (dots.vectors == 3)
    dot_as(3, dots);
  else
    dot_as(4, dots);
}

#endif

// The nearest bfloat16 of each number: those of `first`, and then those of `second`.
INLINE Floats line_of(Floats first, Floats second) {
  return (Floats)_mm512_cvtne2ps_pbh(second, first);
}

#endif
