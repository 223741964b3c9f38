// Products of a few rows with a large packed matrix. A draft step is bound by reading its weights, and a general
// matrix product repacks them on every call.
//
// Weights come as panels, [panels, depth, PANEL], so that each is one forward stream through memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int PANEL = 2 * LANES;         // columns
constexpr int PANELS_PER_GROUP = 4;      // a thread's unit of work
constexpr int GROUP = PANELS_PER_GROUP * PANEL;
constexpr int TILE_ROWS = 6;             // twelve sums, two weights and an input fit sixteen registers
constexpr int BLOCK_ROWS = 16 * TILE_ROWS;

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// One row of a panel, in each format.
struct FloatMaths {
  using Input = float;
  using Vector = Floats;
  static Floats product(float x, Floats weights) { return x * weights; }
};
struct WideRow : FloatMaths {
  Floats low, high;
  void load(Floats& a, Floats& b) const { a = low, b = high; }
};
struct NarrowRow : FloatMaths {  // bfloat16: a word holds column j and, above it, column LANES + j
  Words pairs;
  void load(Floats& a, Floats& b) const { a = (Floats)(pairs << 16), b = (Floats)(pairs & 0xffff0000u); }
};
struct Int8Row {  // a word holds four steps of the depth, in the input too. Nothing is -128, so no pair overflows
  using Input = int32_t;
  using Vector = Ints;
  Ints low, high;
  void load(Ints& a, Ints& b) const { a = low, b = high; }

  static Ints product(int32_t x, Ints weights) {
#if defined(__AVX2__)
    // The instruction wants one side unsigned, so the input's signs move over to the weights.
    const __m256i inputs = _mm256_set1_epi32(x);
    union { Ints whole; __m256i parts[LANES / 8]; } v{weights};
    for (__m256i& part : v.parts)
      part = _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_abs_epi8(inputs), _mm256_sign_epi8(part, inputs)),
                               _mm256_set1_epi16(1));
    return v.whole;
#else
    Ints sum = {};
    for (int shift = 0; shift < 32; shift += 8) sum += ((weights << shift) >> 24) * ((x << shift) >> 24);
    return sum;
#endif
  }
};

// out[ROWS, PANELS * PANEL] = x[ROWS, depth] times the panels. `ahead` is fetched meanwhile, `step` bytes a row.
template <int ROWS, int PANELS, typename Row>
void tile(const typename Row::Input* x, const Row* weights, int64_t depth, float* out, const char* ahead, int64_t step) {
  typename Row::Vector sums[ROWS][2 * PANELS] = {};
  for (int64_t k = 0; k < depth; ++k, ahead += step) {
#pragma GCC unroll 4
    for (int p = 0; p < PANELS; ++p) {
      __builtin_prefetch(ahead + p * depth * sizeof(Row), 0, 2);
      typename Row::Vector a, b;
      weights[p * depth + k].load(a, b);
#pragma GCC unroll 6
      for (int r = 0; r < ROWS; ++r) {
        sums[r][2 * p] += Row::product(x[r * depth + k], a);
        sums[r][2 * p + 1] += Row::product(x[r * depth + k], b);
      }
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < 2 * PANELS; ++v)
      *(Floats*)(out + r * GROUP + v * LANES) = __builtin_convertvector(sums[r][v], Floats);
}

// out[rows, GROUP], for up to BLOCK_ROWS rows.
template <typename Row>
void multiply_group(const typename Row::Input* x, int rows, const Row* weights, int64_t depth, float* out) {
  constexpr int64_t NEAR = 1024;  // bytes: about what memory delivers during its own latency
  if (rows == 1)                  // one row has too few sums to keep the multipliers busy, so it takes all the panels
    return tile<1, PANELS_PER_GROUP>(x, weights, depth, out, (const char*)weights + NEAR, sizeof(Row));
  static constexpr decltype(&tile<1, 1, Row>) TILES[] = {
      tile<1, 1, Row>, tile<2, 1, Row>, tile<3, 1, Row>, tile<4, 1, Row>, tile<5, 1, Row>, tile<6, 1, Row>};
  const int passes = (rows + TILE_ROWS - 1) / TILE_ROWS;
  const int64_t step = (sizeof(Row) + passes - 1) / passes;
  for (int p = 0; p < PANELS_PER_GROUP; ++p, weights += depth) {
    // Later passes find this panel in the cache, so the passes share the fetching of the next one.
    const char* ahead = passes == 1 ? (const char*)weights + 2 * NEAR : (const char*)(weights + depth);
    for (int pass = 0; pass < passes; ++pass, ahead += step * depth) {
      const int first = rows * pass / passes, count = rows * (pass + 1) / passes - first;
      TILES[count - 1](x + first * depth, weights, depth, out + first * GROUP + p * PANEL, ahead, step);
    }
  }
}

// Hands each stretch of the product to sink(row, column, values, count). Call it from every thread of a team: each
// takes one run of columns, in ascending order.
template <typename Row, typename Sink>
void multiply(const void* input, int64_t rows, const Row* weights, int64_t depth, int64_t columns, Sink sink) {
  const auto* x = static_cast<const typename Row::Input*>(input);
  alignas(64) float out[BLOCK_ROWS * GROUP];
  for (int64_t first = 0; first < rows; first += BLOCK_ROWS) {
    const int count = std::min<int64_t>(BLOCK_ROWS, rows - first);
#pragma omp for schedule(static) nowait
    for (int64_t column = 0; column < columns; column += GROUP) {
      multiply_group(x + first * depth, count, weights + column / PANEL * depth, depth, out);
      for (int r = 0; r < count; ++r) sink(first + r, column, out + r * GROUP, std::min<int64_t>(GROUP, columns - column));
    }
  }
}
