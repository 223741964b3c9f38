// Where a paged cache keeps each element, and how a piece of it becomes float32 for the attention.
#pragma once

#include <algorithm>
#include <cstdint>

#include "vectors.h"

constexpr int SPAN = 32;  // positions in a piece. The blocks of vLLM's CPU backend hold whole pieces

// An index is cut into runs. Both strides count elements.
struct Axis {
  int64_t size, run, outer_stride, inner_stride;

  int64_t offset(int64_t index) const { return index / run * outer_stride + index % run * inner_stride; }
  bool is_dense() const { return run == size && inner_stride == 1; }
};

template <typename Scalar>
inline void widen(const Scalar* from, int64_t count, float* to) {
#pragma omp simd simdlen(LANES)
  for (int64_t i = 0; i < count; ++i) to[i] = from[i];
}

// Widens a row of one of AMX's tiles, which is 16 pairs of bfloat16.
inline void widen_pairs(const void* from, float* firsts, float* seconds) {
  for (int i = 0; i < 16; i += LANES) {
    const Words pairs = *(const Words*)((const uint32_t*)from + i);
    *(Words*)(firsts + i) = pairs << 16;
    *(Words*)(seconds + i) = pairs & 0xffff0000u;
  }
}

// The keys or the values of one KV head of one request.
template <typename Scalar>
struct Pages {
  Scalar* base;
  const int32_t* table;
  int64_t block_stride;
  Axis positions, elements;  // of a block, and of a position
  bool is_in_tiles;          // as round/attention/cpu_tiles.py describes them

  Scalar* in_block(int64_t block, int64_t position) const { return base + block * block_stride + positions.offset(position); }
  Scalar* at(int64_t position) const { return in_block(table[position / positions.size], position % positions.size); }

  // Both loads take the piece at `start`, a multiple of SPAN. Only its positions from `begin` to `end` are wanted,
  // counted within the piece. The others may get anything.

  // piece is [dim, SPAN].
  void load_as_columns(int64_t start, int begin, int end, float* piece) const {
    if (is_in_tiles) {
      for (int p = 0; p < SPAN; p += 16) {
        const Scalar* from = at(start + p);
        for (int64_t d = 0; d < elements.size; d += 2, from += elements.outer_stride)
          widen_pairs(from, piece + d * SPAN + p, piece + (d + 1) * SPAN + p);
      }
    } else if (positions.is_dense() && positions.size % SPAN == 0) {
      const Scalar* from = at(start);
      for (int64_t d = 0; d < elements.size; ++d) widen(from + d * elements.inner_stride, SPAN, piece + d * SPAN);
    } else {
      for (int p = begin; p < end; ++p) {
        const Scalar* from = at(start + p);
        for (int64_t d = 0; d < elements.size; ++d) piece[d * SPAN + p] = from[d * elements.inner_stride];
      }
    }
  }

  // piece is [SPAN, width].
  void load_as_rows(int64_t start, int begin, int end, float* piece, int64_t width) const {
    if (is_in_tiles) {
      const Scalar* from = at(start);
      for (int64_t d = 0; d < elements.size; d += 16, from += elements.outer_stride)
        for (int p = 0; p < SPAN; p += 2)
          widen_pairs(from + p / 2 * positions.outer_stride, piece + p * width + d, piece + (p + 1) * width + d);
    } else if (positions.size % SPAN == 0) {
      const Scalar* from = at(start);
      for (int p = begin; p < end; ++p) widen(from + p * positions.inner_stride, elements.size, piece + p * width);
    } else {
      for (int p = begin; p < end; ++p) widen(at(start + p), elements.size, piece + p * width);
    }
  }

  // Returns what to fetch while the piece at `start` is worked on: the same share of the next block's bytes. It is a
  // guess that this head has its share of a block in one stretch, and a wrong guess costs only time.
  const char* ahead_of(int64_t start, int64_t length) const {
    const int64_t block = std::min(start / positions.size + 1, (length - 1) / positions.size);
    return (const char*)(in_block(table[block], 0) + start % positions.size * elements.size);
  }

  // Stores row[dim] at block * block_size + position.
  void store(int64_t slot, const Scalar* row) const {
    Scalar* to = in_block(slot / positions.size, slot % positions.size);
    if (elements.is_dense()) return (void)std::copy_n(row, elements.size, to);
    for (int64_t d = 0; d < elements.size; d += elements.run, to += elements.outer_stride)
      for (int64_t i = 0; i < elements.run; ++i) to[i * elements.inner_stride] = row[d + i];
  }
};
