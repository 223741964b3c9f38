// Attention over a paged context, read where it lies. The cost follows the real length, not the table's width.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "vectors.h"

constexpr float HIDDEN = -1e30f;  // as in attention/reader.py

// One KV head of one request. Strides count elements, and a position's `dim` elements are adjacent.
template <typename Scalar>
struct Pages {
  const Scalar* base;
  const int32_t* table;
  int64_t block_size, block_stride, position_stride, dim;

  const Scalar* at(int64_t position) const {
    return base + table[position / block_size] * block_stride + position % block_size * position_stride;
  }

  // Widens the next LANES positions below `length` into a piece, and fetches the ones after them. A piece is
  // [width / LANES, positions, LANES], so that the vectors which are used together lie together.
  void load(int64_t start, int64_t length, float* piece) const {
    for (int64_t position = start; position < std::min(length, start + LANES); ++position, piece += LANES) {
      const Scalar *from = at(position), *later = at(std::min(length - 1, position + LANES));
      const int64_t whole = dim / LANES * LANES;
      for (int64_t d = 0; d < whole; d += LANES) {
        __builtin_prefetch(later + d);
#pragma omp simd simdlen(LANES)
        for (int j = 0; j < LANES; ++j) piece[d * LANES + j] = from[d + j];
      }
      std::copy(from + whole, from + dim, piece + whole * LANES);
    }
  }
};

// A query [width] times each row of a piece.
inline Floats scores_of(const float* query, const Floats* keys, int64_t width) {
  Floats sums[LANES] = {};
  for (int64_t d = 0; d < width; d += LANES, keys += LANES)
#pragma GCC unroll 16
    for (int p = 0; p < LANES; ++p) sums[p] += *(const Floats*)(query + d) * keys[p];
  return sums_of_runs<LANES>((const float*)sums);
}

// sum[width] = shrink * sum + the rows of a piece, weighted
inline void add_values(float* sum, float shrink, const float* weights, const Floats* values, int64_t width) {
  for (int64_t d = 0; d < width; d += LANES, values += LANES) {
    Floats parts[2] = {shrink * *(Floats*)(sum + d)};  // two, so that an addition need not wait for the last
#pragma GCC unroll 16
    for (int p = 0; p < LANES; ++p) parts[p % 2] += weights[p] * values[p];
    *(Floats*)(sum + d) = parts[0] + parts[1];
  }
}

// The first position that each query sees. The `group` queries of one position are adjacent, and positions rise.
struct WindowStarts {
  const int32_t* starts;  // null if every query sees the whole context
  int64_t group;

  int64_t of(int64_t query) const { return starts ? std::max(0, starts[query / group]) : 0; }
};

// queries and out are [count, dim], lse is [count]. Goes through the context in pieces of one position a lane, which
// stay in the L1 cache, and rescales its running sums whenever a piece raises the largest score.
template <typename Scalar>
void attend(const float* queries, int64_t count, const Pages<Scalar>& keys, const Pages<Scalar>& values, int64_t length,
            WindowStarts first, float scale, float* out, float* lse) {
  const int64_t dim = keys.dim, width = (dim + LANES - 1) / LANES * LANES;  // rows are padded with zeros
  std::vector<float> scratch((2 * LANES + 2 * count) * width + (2 * LANES + 2) * count + LANES);
  float* key = scratch.data() + -reinterpret_cast<uintptr_t>(scratch.data()) / sizeof(float) % LANES;  // aligned
  float *value = key + LANES * width, *query = value + LANES * width, *sum = query + count * width;
  float *totals = sum + count * width, *weights = totals + count * LANES, *largest = weights + count * LANES;
  float* shrink = largest + count;
  for (int64_t q = 0; q < count; ++q) std::copy_n(queries + q * dim, dim, query + q * width), largest[q] = HIDDEN;

  Ints lanes;
  for (int p = 0; p < LANES; ++p) lanes[p] = p;
  for (int64_t start = first.of(0); start < length; start += LANES) {
    const Ints is_live = lanes < int32_t(length - start);  // the other rows hold zeros or an earlier piece
    keys.load(start, length, key), values.load(start, length, value);
    // Three short loops, so that the CPU can overlap one query's steps with the next one's.
    for (int64_t q = 0; q < count; ++q)
      ((Floats*)weights)[q] = is_live ? scores_of(query + q * width, (Floats*)key, width) * scale : HIDDEN;
    if (start < first.of(count - 1))  // some windows start later than this piece
      for (int64_t q = 0; q < count; ++q)
        ((Floats*)weights)[q] = lanes >= int32_t(first.of(q) - start) ? ((Floats*)weights)[q] : HIDDEN;
    for (int64_t q = 0; q < count; ++q) {
      float best = largest[q];
      for (int p = 0; p < LANES; ++p) best = std::max(best, weights[q * LANES + p]);
      shrink[q] = best > largest[q] ? std::exp(largest[q] - best) : 1, largest[q] = best;
      Floats &weight = ((Floats*)weights)[q], &total = ((Floats*)totals)[q];
      weight = exp_of_negative(weight - best), total = shrink[q] * total + weight;
    }
    for (int64_t q = 0; q < count; ++q) add_values(sum + q * width, shrink[q], weights + q * LANES, (Floats*)value, width);
  }
  for (int64_t q = 0; q < count; ++q) {
    const bool sees_any = first.of(q) < length;
    const float total = std::reduce(totals + q * LANES, totals + (q + 1) * LANES), share = sees_any ? 1 / total : 0;
    lse[q] = sees_any ? largest[q] + std::log(total) : HIDDEN;
    for (int64_t d = 0; d < dim; ++d) out[q * dim + d] = share * sum[q * width + d];
  }
}
