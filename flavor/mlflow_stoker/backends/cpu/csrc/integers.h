// Products of int8 and nf4 weights in integers. `multiply_integers` in ../integers.py specifies
// them, and every instruction set gives its bits.
//
// A row is rounded to whole units. The unit is so small that most numbers just fit one signed byte.
// The few outliers have a second digit, worth 128 units. The first digits make a dense product with
// no scale inside it, and the second a sparse one beside it.
#ifndef STOKER_INTEGERS_H
#define STOKER_INTEGERS_H

#include "bytes.h"
#include "panels.h"
#ifdef AMX
#include "dots.h"
#endif

enum {
  MOST_UNITS = 128 * 128 - 1, // what two digits hold
  CLASSES = 16,               // a row has so many for each 2048 inputs
  CHUNK_STEPS = 8, // of 64 inputs. A chunk's sum fits 32 bits, and its weights the nearest cache
  CHUNK_INPUTS = CHUNK_STEPS * LINE,
  PANEL_VECTORS = PANEL / LANES,
  WORD_BYTES = 4 * PANEL, // a panel's, for a word of four inputs
};

// What one chunk of a row has besides its first digits.
typedef struct {
  _Alignas(LINE) float unit;
  int32_t offset; // it takes back what WEIGHT_OFFSET adds to each sum
  int32_t count;
  struct {
    int32_t place, digits; // of a word's weights in the chunk, in bytes; and its second digits
  } words[CHUNK_INPUTS / 4];
} Outliers;

// It compares their bits, so that NaN is the largest.
INLINE Floats larger_magnitude(Floats peak, Floats x) {
  return (Floats)larger_ints((Ints)peak, (Ints)x & 0x7fffffff);
}

// Inputs are dealt into classes in turn. A byte reaches a quarter beyond the typical peak of a
// class, which is the mean of their bits. That is near their geometric mean, so that a huge number
// hardly moves it. A row with NaN or infinity gets NaN.
INLINE float find_unit(const float *input, int64_t inputs) {
  const int64_t classes = CLASSES * parts(inputs, 2048);
  Ints sums = {0};
  Floats all = {0};
  for (int64_t first = 0; first < classes; first += LANES) {
    Floats peaks[4] = {0};
    int64_t at = first;
    for (; at + 3 * classes + LANES <= inputs; at += 4 * classes)
      UNROLL for (int v = 0; v < 4; v++) peaks[v] =
          larger_magnitude(peaks[v], load(input + at + v * classes));
    for (; at < inputs; at += classes)
      peaks[0] = larger_magnitude(peaks[0], load_some(input + at, inputs - at));
    const Ints own = larger_ints(larger_ints((Ints)peaks[0], (Ints)peaks[1]),
                                 larger_ints((Ints)peaks[2], (Ints)peaks[3]));
    sums += own >> 16, all = (Floats)larger_ints((Ints)all, own);
  }
  if (lanes_in_use((Ints)all >= 0x7f800000))
    return __builtin_nanf("");
  const Floats typical = (Floats)((Ints){0} + (total_ints(sums) / (int32_t)classes << 16));
  const float smallest = largest(larger(all * (1.0f / MOST_UNITS), splat(1e-37f)));
  return larger(typical * (1.25f / 127), splat(smallest))[0];
}

// Writes the digits of a step's inputs. Returns a bit for each word that has second digits.
INLINE uint64_t round_step(const float *input, float scale, char *line, int32_t *second,
                           Bits *sums) {
  uint64_t used = 0;
  UNROLL for (int at = 0; at < LINE; at += 4 * LANES) {
    Ints whole[4];
    UNROLL for (int v = 0; v < 4; v++) whole[v] =
        nearest_ints(load(input + at + v * LANES) * scale);
    *sums += ((Bits)whole[0] + (Bits)whole[1]) + ((Bits)whole[2] + (Bits)whole[3]);
    const Halves a = to_halves(whole[0], whole[1]), b = to_halves(whole[2], whole[3]);
    const Ints digits = to_bytes(a / 128, b / 128);
    store(line + at, (Floats)to_bytes(a - a / 128 * 128, b - b / 128 * 128));
    store(second + at / 4, (Floats)digits);
    used |= lanes_in_use(digits) << at / 4;
  }
  return used;
}

// `lines` and `outliers` are the row's first. A step's and a chunk's lie `height` after the last.
static void round_row(const float *input, int64_t inputs, char *lines, Outliers *outliers,
                      int64_t height) {
  const float unit = find_unit(input, inputs), scale = 1 / unit;
  for (int64_t left = inputs; left > 0; outliers += height) {
    int32_t second[CHUNK_INPUTS / 4], count = 0;
    uint64_t used[CHUNK_STEPS / 4] = {0};
    Bits sums = {0};
    float last[LINE];
    UNROLL for (int step = 0; step < CHUNK_STEPS; step++) {
      if (left <= 0)
        break;
      if (left < LINE)
        input = memcpy(memset(last, 0, sizeof last), input, (size_t)left * sizeof(float));
      const uint64_t words = round_step(input, scale, lines, second + step * LINE / 4, &sums);
      used[step / 4] |= words << step % 4 * LINE / 4;
      input += LINE, left -= LINE, lines += height * LINE;
    }
    outliers->unit = unit;
    outliers->offset = total_ints((Ints)(sums * (uint32_t)-WEIGHT_OFFSET));
    for (int32_t part = 0; part < CHUNK_STEPS / 4; part++) {
      for (uint64_t rest = used[part]; rest; rest &= rest - 1, count++) {
        const int32_t word = 64 * part + __builtin_ctzll(rest);
        outliers->words[count].place = word * WORD_BYTES;
        outliers->words[count].digits = second[word];
      }
    }
    outliers->count = count;
  }
}

// Some rows of one chunk, and its weights in one panel.
typedef struct {
  const char *lines, *weights;
  int64_t height, steps;
  const char *ahead;  // weights that are needed later, to be fetched meanwhile
  int64_t ahead_step; // for each word
} Integers;

#ifdef AMX
enum { INTEGER_ROWS = 32 };

static void multiply_digits(Integers *chunk, int64_t rows, Ints (*sums)[PANEL_VECTORS]) {
  const char *ahead = chunk->ahead_step == WORD_BYTES ? chunk->ahead : NULL;
  dot((Dots){chunk->lines, chunk->weights, (Floats *)sums, rows, chunk->height, PANEL_VECTORS,
             chunk->steps, 1, 1, ahead});
  if (!ahead)
    chunk->ahead = fetch(chunk->ahead, chunk->steps * STEP_WORDS * chunk->ahead_step / LINE);
}
#else
enum { INTEGER_ROWS = WEIGHT_OFFSET || LANES == 4 ? 6 : 4 }; // other products need spare registers

#ifdef __ARM_FEATURE_MATMUL_INT8
enum { WORDS_AT_ONCE = 2 };

// Two words for an even number of rows. An instruction takes two outputs and two rows, so
// a pair of the tile's rows holds their sums in turn: first of outputs 0 and 1, then of 2 and 3.
INLINE void digits_in_squares(int rows, int vectors, const char *lines, const char *weights,
                              Ints tile[][ROW_VECTORS]) {
  int8x16_t inputs[INTEGER_ROWS / 2];
  UNROLL for (int row = 0; row < rows; row += 2) {
    const int8_t *own = (const int8_t *)lines + row * LINE;
    inputs[row / 2] = vcombine_s8(vld1_s8(own), vld1_s8(own + LINE));
  }
  UNROLL for (int v = 0; v < vectors; v++, weights += sizeof(Ints)) {
    UNROLL for (int half = 0; half < 2; half++) {
      const Floats both = zip(load(weights), load(weights + WORD_BYTES), half);
      UNROLL for (int row = 0; row < rows; row += 2) {
        tile[row + half][v] = vusmmlaq_s32(tile[row + half][v], (uint8x16_t)both, inputs[row / 2]);
      }
    }
  }
}

INLINE Ints row_of_squares(Ints tile[][ROW_VECTORS], int row, int v) {
  return row % 2 ? vuzp2q_s32(tile[row - 1][v], tile[row][v])
                 : vuzp1q_s32(tile[row][v], tile[row + 1][v]);
}
#else
enum { WORDS_AT_ONCE = 1 };
#define digits_in_squares(...) ((void)0)
#define row_of_squares(...) ((Ints){0})
#endif

// The first three arguments are constants wherever this is inlined.
INLINE void digits_tile(int rows, int vectors, int fetches, Integers *chunk, int64_t vector,
                        Ints (*sums)[PANEL_VECTORS]) {
  const char *lines = chunk->lines, *weights = chunk->weights + vector * sizeof(Ints);
  const char *ahead = chunk->ahead;
  const int64_t ahead_step = WORDS_AT_ONCE * chunk->ahead_step * vectors / PANEL_VECTORS;
  const int paired = WORDS_AT_ONCE == 2 ? rows / 2 * 2 : 0;
  Ints tile[INTEGER_ROWS][ROW_VECTORS];
  UNROLL for (int row = 0; row < rows; row++) {
    UNROLL for (int v = 0; v < vectors; v++) tile[row][v] = (Ints){0};
  }
  for (int64_t step = chunk->steps; step; step--, lines += chunk->height * LINE) {
    // The next tile's rows, which another thread may have written, or long ago.
    UNROLL for (int row = 0; row < rows; row++) __builtin_prefetch(lines + (rows + row) * LINE);
    for (int at = 0; at < LINE;
         at += 4 * WORDS_AT_ONCE, weights += WORDS_AT_ONCE * WORD_BYTES, ahead += ahead_step) {
      UNROLL for (int line = 0; line < parts(WORDS_AT_ONCE * fetches * vectors, PANEL_VECTORS);
                  line++) {
        __builtin_prefetch(ahead + line * LINE, 0, 2);
      }
      UNROLL for (int word = 0; word < WORDS_AT_ONCE; word++) {
        Ints own[ROW_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) {
          own[v] = (Ints)load(weights + word * WORD_BYTES + v * sizeof(Ints));
        }
        UNROLL for (int row = paired; row < rows; row++) {
          const Ints inputs = splat_word(lines + row * LINE + at + 4 * word);
          UNROLL for (int v = 0; v < vectors; v++) tile[row][v] =
              dot_bytes(tile[row][v], own[v], inputs);
        }
      }
      digits_in_squares(paired, vectors, lines + at, weights, tile);
    }
  }
  UNROLL for (int row = 0; row < rows; row++) {
    UNROLL for (int v = 0; v < vectors; v++) {
      sums[row][vector + v] = row < paired ? row_of_squares(tile, row, v) : tile[row][v];
    }
  }
  chunk->ahead = ahead;
}

static void multiply_digits(Integers *chunk, int64_t rows, Ints (*sums)[PANEL_VECTORS]) {
#define TILES(count, vectors, fetches) \
  for (int64_t vector = 0; vector < PANEL_VECTORS; vector += vectors) \
    digits_tile(least(count, INTEGER_ROWS), vectors, fetches, chunk, vector, sums); \
  break
  switch (rows == INTEGER_ROWS && chunk->ahead_step <= LINE ? 0 : rows) {
  case 0:
    TILES(INTEGER_ROWS, TILE_VECTORS, 1);
  case 1:
    TILES(1, ROW_VECTORS, 4);
  case 2:
    TILES(2, TILE_VECTORS, 4);
  case 3:
    TILES(3, TILE_VECTORS, 4);
  case 4:
    TILES(4, TILE_VECTORS, 4);
  case 5:
    TILES(5, TILE_VECTORS, 4);
  default:
    TILES(6, TILE_VECTORS, 4);
  }
#undef TILES
}
#endif

// Adds a chunk's product with one row to `sums`, given that of its first digits. `scales` may be
// NULL.
INLINE void add_chunk(const Ints *dense, const Outliers *outliers, const char *weights,
                      const Floats *scales, int first, float *sums) {
  for (int vector = 0; vector < PANEL_VECTORS; vector += ROW_VECTORS) {
    Ints sparse[ROW_VECTORS] = {0};
    for (int32_t nth = 0; nth < outliers->count; nth++) {
      const char *own = weights + outliers->words[nth].place + vector * sizeof(Ints);
      const Ints word = splat_word(&outliers->words[nth].digits);
      UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
        sparse[v] = dot_bytes(sparse[v], (Ints)load(own + v * sizeof(Ints)), word);
      }
    }
    Floats y[ROW_VECTORS];
    UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
      const Bits whole =
          (Bits)dense[vector + v] + ((Bits)sparse[v] << 7) + (uint32_t)outliers->offset;
      y[v] = __builtin_convertvector((Ints)whole, Floats);
    }
    float *to = sums + vector * LANES;
    if (scales)
      UNROLL for (int v = 0; v < ROW_VECTORS; v++) y[v] *= scales[vector + v];
    UNROLL for (int v = 0; v < ROW_VECTORS; v++) y[v] *= outliers->unit;
    if (!first)
      UNROLL for (int v = 0; v < ROW_VECTORS; v++) y[v] += load(to + v * LANES);
    UNROLL for (int v = 0; v < ROW_VECTORS; v++) store(to + v * LANES, y[v]);
  }
}

// Rounds a chunk of nf4 weights to int8, and gives each output's scale. A level is a byte, and a
// group's scale is so many 256ths of the chunk's largest.
static void requantize(const Matrix *matrix, int64_t step, int64_t steps, char *to,
                       Floats *scales) {
  const float *groups = matrix->scales + step * PANEL;
  const char *codes = (const char *)matrix->weights + step * (NF4_GROUP / 2 * PANEL);
  const uint8_t *levels = (const uint8_t *)(matrix->levels + 17);
  Floats inverses[PANEL_VECTORS];
  for (int v = 0; v < PANEL_VECTORS; v++) {
    Floats peak = splat(1e-30f);
    for (int64_t group = 0; group < steps; group++)
      peak = larger_magnitude(peak, load(groups + group * PANEL + v * LANES));
    inverses[v] = 256 / peak, scales[v] = peak * matrix->levels[16];
  }
  for (; steps; steps--, groups += PANEL) {
    Pairs ratios[PANEL_VECTORS], addends[PANEL_VECTORS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
      const Bits ratio = (Bits)(load(groups + v * LANES) * inverses[v] + 0x1.8p23f);
      ratios[v] = (Pairs)((ratio & 0xffff) | ratio << 16);
      // A level comes with 128 added, and the first level above it. The weight gets 128 too.
      addends[v] = 0x8080 - ratios[v] * (uint16_t)(128 + 256 * levels[0]);
      __builtin_prefetch(groups + CHUNK_STEPS * PANEL + v * LANES);
    }
    const Pairs table = byte_table(levels);
    for (int word = 0; word < NF4_GROUP / 4; word++) {
      UNROLL for (int at = 0; at < 2 * PANEL; at += LINE)
          __builtin_prefetch(codes + FETCH_AHEAD + at);
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++, codes += 2 * LANES, to += sizeof(Ints)) {
        const Pairs both = widen_bytes(codes);
        const Pairs even = look_up_bytes(table, both >> 4) * ratios[v] + addends[v];
        const Pairs odd = look_up_bytes(table, both & 15) * ratios[v] + addends[v];
        store(to, (Floats)(even >> 8 | (odd & 0xff00)));
      }
    }
  }
}

// sums = rounded rows x a matrix's first panel, before int8's scales and the bias. `next` is read
// after it, or NULL.
OWN_FRAME void multiply_integers(const Matrix *matrix, const char *lines, const Outliers *outliers,
                                 int64_t height, int64_t rows, float (*sums)[PANEL],
                                 const char *next) {
  const int64_t steps = parts(matrix->inputs, LINE), tiles = parts(rows, INTEGER_ROWS);
  const int64_t nf4 = matrix->format == NF4, word_bytes = WORD_BYTES >> nf4;
  _Alignas(LINE) char copy[CHUNK_INPUTS * PANEL];
  Floats scales[PANEL_VECTORS];
  const char *weights = matrix->weights;
  for (int64_t step = 0; step < steps; step += CHUNK_STEPS, outliers += height) {
    Integers chunk = {.weights = nf4 ? copy : weights,
                      .height = height,
                      .steps = least(CHUNK_STEPS, steps - step)};
    if (nf4)
      requantize(matrix, step, chunk.steps, copy, scales);
    // One tile of rows reads the weights once, and so follows close behind what is fetched.
    const char *end = weights + chunk.steps * (LINE / 4) * word_bytes;
    const int last = step + chunk.steps == steps;
    chunk.ahead = tiles == 1 && !nf4 ? weights + FETCH_AHEAD : last && next ? next : end;
    const int64_t coming =
        tiles == 1 ? chunk.steps : least(CHUNK_STEPS, last ? steps : steps - step - CHUNK_STEPS);
    chunk.ahead_step = least(WORD_BYTES, parts(word_bytes * coming, tiles * chunk.steps));
    for (int64_t row = 0; row < rows; row += INTEGER_ROWS) {
      const int64_t count = least(INTEGER_ROWS, rows - row);
      Ints dense[INTEGER_ROWS][PANEL_VECTORS];
      chunk.lines = lines + (step * height + row) * LINE;
      UNROLL for (int own = 0; own < INTEGER_ROWS; own++) __builtin_prefetch(outliers + row + own);
      multiply_digits(&chunk, count, dense);
      for (int64_t own = 0; own < count; own++)
        add_chunk(dense[own], outliers + row + own, chunk.weights, nf4 ? scales : NULL, !step,
                  sums[row + own]);
    }
    weights = end;
  }
}

#endif
