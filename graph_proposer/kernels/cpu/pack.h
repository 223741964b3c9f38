// Writes a matrix [columns, inputs] into the panels of linear.h. In reinforcement learning that follows every update of
// the weights, so it reads the matrix once and allocates nothing.
#pragma once

#include <atomic>
#include <bit>

#include "linear.h"

constexpr int64_t STRETCH = 128;  // steps of the depth at a time, so that a panel's share stays in the L1 cache

// Fills out[depth, LINES]. `line(j, start, count, words)` gives `count` words of line j, from step `start` on.
template <int LINES, typename Line>
void transpose_into(uint32_t* out, int64_t depth, Line line) {
  alignas(64) uint32_t words[LINES][STRETCH];
  for (int64_t start = 0; start < depth; start += STRETCH) {
    const int64_t count = std::min(STRETCH, depth - start);
    for (int j = 0; j < LINES; ++j) line(j, start, count, words[j]);
    for (int64_t k = 0; k < count; ++k)
#pragma GCC unroll 32
      for (int j = 0; j < LINES; ++j) out[(start + k) * LINES + j] = words[j][k];
  }
}

template <typename Scalar>
struct Matrix {
  const Scalar* values;
  int64_t columns, inputs;

  // The float32 bits of `count` weights of a column. The last panel is padded with columns of zeros.
  void bits(int64_t column, int64_t start, int64_t count, uint32_t* out) const {
    if (column >= columns) return (void)std::fill_n(out, count, 0);
    const Scalar* from = values + column * inputs + start;
#pragma omp simd
    for (int64_t k = 0; k < count; ++k) out[k] = std::bit_cast<uint32_t>(float(from[k]));
  }

  // As bfloat16, unless that would lose something. It gives up at the first weight that shows so.
  bool pack_narrow(uint32_t* out, int64_t panels, int threads) const {
    std::atomic<bool> is_exact = true;
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < panels; ++panel) {
      if (!is_exact) continue;
      uint32_t seen = 0;
      transpose_into<LANES>(out + panel * inputs * LANES, inputs, [&](int j, int64_t start, int64_t count, uint32_t* words) {
        uint32_t upper[STRETCH], all = 0;
        bits(panel * PANEL + j, start, count, words), bits(panel * PANEL + LANES + j, start, count, upper);
#pragma omp simd reduction(| : all)
        for (int64_t k = 0; k < count; ++k) all |= words[k] | upper[k], words[k] = words[k] >> 16 | upper[k];
        seen |= all;
      });
      if (seen & 0xffff) is_exact = false;
    }
    return is_exact;
  }

  void pack_wide(uint32_t* out, int64_t panels, int threads) const {
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < panels; ++panel)
      transpose_into<PANEL>(out + panel * inputs * PANEL, inputs, [&](int j, int64_t start, int64_t count, uint32_t* words) {
        bits(panel * PANEL + j, start, count, words);
      });
  }

  // float16 as it is, two adjacent columns a word.
  void pack_halves(uint32_t* out, int64_t panels, int threads) const {
    const auto* halves = reinterpret_cast<const uint16_t*>(values);
    const auto at = [&](int64_t column, int64_t k) -> uint32_t { return column < columns ? halves[column * inputs + k] : 0; };
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < panels; ++panel)
      transpose_into<LANES>(out + panel * inputs * LANES, inputs, [&](int j, int64_t start, int64_t count, uint32_t* words) {
        const int64_t column = panel * PANEL + 2 * j;
        for (int64_t k = 0; k < count; ++k) words[k] = at(column, start + k) | at(column + 1, start + k) << 16;
      });
  }

  // bfloat16 as it is, two steps of the depth a word.
  void pack_pairs(uint32_t* out, int64_t panels, int threads) const {
    const int64_t depth = (inputs + 1) / 2;
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < panels; ++panel)
      transpose_into<PANEL>(out + panel * depth * PANEL, depth, [&](int j, int64_t start, int64_t count, uint32_t* words) {
        const int64_t column = panel * PANEL + j;
        if (column >= columns) return (void)std::fill_n(words, count, 0);
        words[count - 1] = 0;  // an odd number of inputs fills only half of it
        std::memcpy(words, values + column * inputs + 2 * start, 2 * std::min(2 * count, inputs - 2 * start));
      });
  }

  // With one scale a column, as quantize_rows in round/operators/cpu.py does for the input.
  void pack_int8(uint32_t* out, int64_t panels, int threads, float* scales) const {
    const int64_t depth = (inputs + 3) / 4;
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int64_t first = panel * PANEL;
      for (int64_t column = first; column < std::min(columns, first + PANEL); ++column) scales[column] = scale(column);
      transpose_into<PANEL>(out + panel * depth * PANEL, depth, [&](int j, int64_t start, int64_t count, uint32_t* words) {
        std::fill_n(words, count, 0);
        if (first + j >= columns) return;
        const Scalar* from = values + (first + j) * inputs + 4 * start;
        const int64_t length = std::min(4 * count, inputs - 4 * start);
        const float by = scales[first + j];
        auto* bytes = reinterpret_cast<uint8_t*>(words);
#pragma omp simd
        for (int64_t k = 0; k < length; ++k) bytes[k] = std::bit_cast<uint32_t>(float(from[k]) / by + ROUND);
      });
    }
  }

  float scale(int64_t column) const {
    uint32_t largest = 0;  // without their signs, floats order as their bits do
    const Scalar* from = values + column * inputs;
#pragma omp simd reduction(max : largest)
    for (int64_t k = 0; k < inputs; ++k) largest = std::max(largest, std::bit_cast<uint32_t>(float(from[k])) & 0x7fffffff);
    return std::max(std::bit_cast<float>(largest), 1e-30f) / 127;
  }
};
