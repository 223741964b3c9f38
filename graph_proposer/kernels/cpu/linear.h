// Products of a few rows with a large packed matrix. A draft step is bound by reading its weights, and a general
// matrix product repacks them on every call.
//
// Weights come as panels, [panels, depth, PANEL], so that each is one forward stream through memory.
#pragma once

#include <c10/util/Half.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "vectors.h"

// A tile keeps its sums, two a row and panel, in registers beside the weights and an input. AVX-512 has 32, which fit
// eight rows of one panel or six of two. AVX has 16, which fit six rows of one.
// Weights are fetched NEAR bytes ahead, about what memory delivers during its own latency, into cache level 4 - LOCALITY.
#if defined(__AVX512BW__)
constexpr int ONE_PASS_ROWS = 8, TILE_PANELS = 2, NEAR = 2048, LOCALITY = 3;
#else
constexpr int ONE_PASS_ROWS = 6, TILE_PANELS = 1, NEAR = 1024, LOCALITY = 2;
#endif
constexpr int TILE_ROWS = 6;
constexpr int PANEL = 2 * LANES;         // columns
constexpr int PANELS_PER_GROUP = 4;      // at most; a group is a thread's unit of work
constexpr int GROUP = PANELS_PER_GROUP * PANEL;
constexpr int BLOCK_ROWS = 16 * TILE_ROWS;

// One row of a panel, in each format. A row of the input starts its sums at `start`.
struct FloatMaths {
  static constexpr int STEPS = 1;  // of the depth, in one word of the input
  using Input = float;
  using Vector = Floats;
  static float start(const float*, int64_t) { return 0; }
  static Floats add_product(Floats sum, float x, Floats weights) { return sum + x * weights; }
};
struct WideRow : FloatMaths {
  Floats low, high;
  void load(Floats& a, Floats& b) const { a = low, b = high; }
};
struct NarrowRow : FloatMaths {  // bfloat16: a word holds column j and, above it, column LANES + j
  Words pairs;
  void load(Floats& a, Floats& b) const { a = (Floats)(pairs << 16), b = (Floats)(pairs & 0xffff0000u); }
};
struct HalfRow : FloatMaths {  // float16, in the order of the columns
  c10::Half low[LANES], high[LANES];
  void load(Floats& a, Floats& b) const { a = widen(low), b = widen(high); }
  static Floats widen(const c10::Half* halves) {
#if defined(__AVX512BW__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)halves));
#elif defined(__AVX2__) && defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)halves));
#else
    Floats wide;
    for (int j = 0; j < LANES; ++j) wide[j] = halves[j];
    return wide;
#endif
  }
};
// For a model in bfloat16. One instruction multiplies two steps of the depth, and on AMD's cores (only they have SSE4A)
// it costs what one step in float32 does. Intel's have not been measured.
#if defined(__AVX512BF16__) && defined(__SSE4A__)
struct Bfloat16Row {  // a word holds two steps, in the input too
  static constexpr int STEPS = 2;
  using Input = int32_t;
  using Vector = Floats;
  Floats low, high;
  void load(Floats& a, Floats& b) const { a = low, b = high; }
  static int32_t start(const int32_t*, int64_t) { return 0; }
  static Floats add_product(Floats sum, int32_t x, Floats weights) {
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(x));
  }
};
#else
using Bfloat16Row = NarrowRow;
#endif
struct Int8Row {  // a word holds four steps of the depth, in the input too. Nothing is -128, so no pair overflows
  static constexpr int STEPS = 4;
  using Input = int32_t;
  using Vector = Ints;
  Ints low, high;

#if (defined(__AVX512BW__) && defined(__AVX512VNNI__)) || (defined(__AVXVNNI__) && !defined(__AVX512BW__))
  // VNNI wants one side unsigned. So each weight gains 128, and the sums start lower by 128 times the row's inputs.
  // They may wrap around on the way, and still end exact.
  void load(Ints& a, Ints& b) const { a = low ^ int32_t(0x80808080), b = high ^ int32_t(0x80808080); }
  static int32_t start(const int32_t* x, int64_t depth) {
    int32_t total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t k = 0; k < depth; ++k) total += (x[k] << 24 >> 24) + (x[k] << 16 >> 24) + (x[k] << 8 >> 24) + (x[k] >> 24);
    return uint32_t(-total) * 128;
  }
  static Ints add_product(Ints sum, int32_t x, Ints weights) {
#if defined(__AVX512BW__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, _mm512_set1_epi32(x));
#else
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, _mm256_set1_epi32(x));
#endif
  }
#else
  void load(Ints& a, Ints& b) const { a = low, b = high; }
  static int32_t start(const int32_t*, int64_t) { return 0; }
  // These instructions want one side unsigned too, and saturate, so that side's signs move over to the other.
  static Ints add_product(Ints sum, int32_t x, Ints weights) {
#if defined(__AVX512BW__)
    const __m512i inputs = _mm512_set1_epi32(x), w = (__m512i)weights;
    // The weights give up theirs, which is then done once for all the rows of a tile.
    const __m512i turned = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(w), _mm512_setzero_si512(), inputs);
    return sum + (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8(w), turned), _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    const __m256i inputs = _mm256_set1_epi32(x), turned = _mm256_sign_epi8((__m256i)weights, inputs);
    return sum + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_abs_epi8(inputs), turned), _mm256_set1_epi16(1));
#else
    for (int shift = 0; shift < 32; shift += 8) sum += ((weights << shift) >> 24) * ((x << shift) >> 24);
    return sum;
#endif
  }
#endif
};

// The panels of Int8Row, for inputs in int16. The caller keeps the sums within int32.
struct Int8ByInt16Row {
  static constexpr int STEPS = 4;
  struct Input {  // steps 0 and 2 of a word of the weights, and steps 1 and 3
    int32_t even, odd;
  };
  using Vector = Ints;
  typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
  Ints low, high;

  void load(Ints& a, Ints& b) const { a = low, b = high; }
  static int32_t start(const Input*, int64_t) { return 0; }
  static Ints add_product(Ints sum, const Input& x, Ints weights) {  // all the rows of a tile share the shifts
    return add_pairs(add_pairs(sum, x.even, (Ints)((Shorts)weights << 8 >> 8)), x.odd, (Ints)((Shorts)weights >> 8));
  }
  static Ints add_pairs(Ints sum, int32_t x, Ints pairs) {
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)pairs, _mm512_set1_epi32(x));
#elif defined(__AVX512BW__)
    return sum + (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi32(x));
#elif defined(__AVXVNNI__)
    return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)pairs, _mm256_set1_epi32(x));
#elif defined(__AVX2__)
    return sum + (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi32(x));
#else
    return sum + (pairs << 16 >> 16) * (x << 16 >> 16) + (pairs >> 16) * (x >> 16);
#endif
  }
};

// That row's weights take twice the registers, so with 16 of them its tiles are shorter.
template <typename Row>
constexpr int MOST_ROWS = std::is_same_v<Row, Int8ByInt16Row> && LANES < 16 ? 4 : ONE_PASS_ROWS;

template <typename Row>
using Start = decltype(Row::start(nullptr, 0));

// Rows of the input, [rows, depth], and where each starts its sums.
template <typename Row>
struct Inputs {
  const typename Row::Input* x;
  const Start<Row>* starts;
  int64_t depth;
  Inputs from(int row) const { return {x + row * depth, starts + row, depth}; }
};

// out[ROWS, PANELS * PANEL] = the inputs times the panels. `ahead` is fetched meanwhile, `step` bytes a row.
template <int ROWS, int PANELS, typename Row>
void tile(Inputs<Row> inputs, const Row* weights, float* out, const char* ahead, int64_t step) {
  const auto [x, starts, depth] = inputs;
  using Scalar = std::remove_reference_t<decltype(typename Row::Vector{}[0])>;
  typename Row::Vector sums[ROWS][2 * PANELS];
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < 2 * PANELS; ++v) sums[r][v] = typename Row::Vector{} + Scalar(starts[r]);
  for (int64_t k = 0; k < depth; ++k, ahead += step) {
#pragma GCC unroll 4
    for (int p = 0; p < PANELS; ++p) {
#pragma GCC unroll 2
      for (size_t line = 0; line < sizeof(Row); line += 64)
        __builtin_prefetch(ahead + p * depth * sizeof(Row) + line, 0, LOCALITY);
      typename Row::Vector a, b;
      weights[p * depth + k].load(a, b);
#pragma GCC unroll 8
      for (int r = 0; r < ROWS; ++r) {
        sums[r][2 * p] = Row::add_product(sums[r][2 * p], x[r * depth + k], a);
        sums[r][2 * p + 1] = Row::add_product(sums[r][2 * p + 1], x[r * depth + k], b);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < 2 * PANELS; ++v)
      *(Floats*)(out + r * GROUP + v * LANES) = __builtin_convertvector(sums[r][v], Floats);
}

// `count` panels of out[rows, GROUP], in tiles of PANELS panels and up to as many rows as the sequence is long.
template <int PANELS, typename Row, int... INDEX>
void in_tiles(std::integer_sequence<int, INDEX...>, Inputs<Row> inputs, int rows, const Row* weights, int count, float* out) {
  static constexpr std::array TILES{tile<INDEX + 1, PANELS, Row>...};
  const int passes = (rows + TILES.size() - 1) / TILES.size();
  const int64_t depth = inputs.depth, step = (sizeof(Row) + passes - 1) / passes;
  for (int p = 0; p < count; p += PANELS, weights += PANELS * depth) {
    // Later passes find these panels in the cache, so the passes share the fetching of the next ones.
    const char* ahead = passes == 1 ? (const char*)weights + 2 * NEAR : (const char*)(weights + PANELS * depth);
    for (int pass = 0; pass < passes; ++pass, ahead += step * depth) {
      const int first = rows * pass / passes, height = rows * (pass + 1) / passes - first;
      TILES[height - 1](inputs.from(first), weights, out + first * GROUP + p * PANEL, ahead, step);
    }
  }
}

// `count` panels of out[rows, GROUP], for up to BLOCK_ROWS rows.
template <typename Row>
void multiply_group(Inputs<Row> inputs, int rows, const Row* weights, int count, float* out) {
  static constexpr std::array ONE_ROW{tile<1, 1, Row>, tile<1, 2, Row>, tile<1, 3, Row>, tile<1, PANELS_PER_GROUP, Row>};
  if (rows == 1)  // one row has too few sums to keep the multipliers busy, so it takes all the panels
    return ONE_ROW[count - 1](inputs, weights, out, (const char*)weights + NEAR, sizeof(Row));
  // The panels that go in wide tiles: none if one pass will do, or with half the arithmetic, where fewer passes win.
  const int wide = rows <= MOST_ROWS<Row> || Row::STEPS == 2 ? 0 : count / TILE_PANELS * TILE_PANELS;
  in_tiles<TILE_PANELS>(std::make_integer_sequence<int, std::min(TILE_ROWS, MOST_ROWS<Row>)>(), inputs, rows, weights, wide, out);
  in_tiles<1>(std::make_integer_sequence<int, MOST_ROWS<Row>>(), inputs, rows, weights + wide * inputs.depth, count - wide,
              out + wide * PANEL);
}

// Hands each stretch of the product to sink(row, column, values, count). Call it from every thread of a team. Each
// takes runs of columns in ascending order, and ever shorter ones, so that a faster core ends up with more.
template <typename Row, typename Sink>
void multiply(const void* input, int64_t rows, const Row* weights, int64_t depth, int64_t columns, Sink sink) {
  const auto* x = static_cast<const typename Row::Input*>(input);
  // Every thread can have as many groups as the others. In a small layer, one more would be a large part of its time.
  const int64_t panels = (columns + PANEL - 1) / PANEL, threads = omp_get_num_threads();
  const int64_t groups = std::min(panels, ((panels - 1) / (PANELS_PER_GROUP * threads) + 1) * threads);
  alignas(64) float out[BLOCK_ROWS * GROUP];
  for (int64_t first = 0; first < rows; first += BLOCK_ROWS) {
    const int count = std::min<int64_t>(BLOCK_ROWS, rows - first);
    Start<Row> starts[BLOCK_ROWS];
    for (int r = 0; r < count; ++r) starts[r] = Row::start(x + (first + r) * depth, depth);
#pragma omp for schedule(monotonic : guided) nowait
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t begin = panels * group / groups, end = panels * (group + 1) / groups;
      multiply_group<Row>({x + first * depth, starts, depth}, count, weights + begin * depth, end - begin, out);
      for (int r = 0; r < count; ++r)
        sink(first + r, begin * PANEL, out + r * GROUP, std::min(columns, end * PANEL) - begin * PANEL);
    }
  }
}
