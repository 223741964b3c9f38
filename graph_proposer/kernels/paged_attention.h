// Attention over a paged context, read where it lies. The cost follows the real length, not the table's width.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

constexpr float HIDDEN = -1e30f;  // as in attention/reader.py

// One KV head of one request. Strides count elements, and a position's `dim` elements are adjacent.
template <typename Scalar>
struct Pages {
  const Scalar* base;
  const int32_t* table;
  int64_t block_size, block_stride, position_stride, dim;

  // Widens `count` positions from `start` on into rows[count, dim].
  void load(int64_t start, int count, float* rows) const {
    for (int p = 0; p < count; ++p) {
      const int64_t position = start + p;
      const Scalar* from = base + table[position / block_size] * block_stride + position % block_size * position_stride;
#pragma omp simd
      for (int64_t d = 0; d < dim; ++d) rows[p * dim + d] = from[d];
    }
  }
};

// queries and out are [count, dim], lse is [count]. Goes through the context in pieces that stay in the L1 cache,
// and rescales its running sums whenever a piece raises the largest score.
template <typename Scalar>
void attend(const float* queries, int64_t count, const Pages<Scalar>& keys, const Pages<Scalar>& values, int64_t length,
            float* out, float* lse) {
  constexpr int PIECE = 16, AT_ONCE = 4;  // positions; several at once share each load of the query or of the sum
  const int64_t dim = keys.dim;
  const float scale = 1 / std::sqrt(float(dim));
  std::vector<float> key(PIECE * dim), value(PIECE * dim), largest(count, HIDDEN), total(count);
  std::fill_n(out, count * dim, 0.f);
  for (int64_t start = 0; start < length; start += PIECE) {
    const int live = std::min<int64_t>(PIECE, length - start);  // rows past it hold zeros or an earlier piece
    keys.load(start, live, key.data());
    values.load(start, live, value.data());
    for (int64_t q = 0; q < count; ++q) {
      const float* query = queries + q * dim;
      float *sum = out + q * dim, weights[PIECE] = {};
      for (int p = 0; p < live; p += AT_ONCE) {
        const float* k = &key[p * dim];
        float a = 0, b = 0, c = 0, e = 0;
#pragma omp simd reduction(+ : a, b, c, e)
        for (int64_t d = 0; d < dim; ++d)
          a += query[d] * k[d], b += query[d] * k[dim + d], c += query[d] * k[2 * dim + d], e += query[d] * k[3 * dim + d];
        weights[p] = a * scale, weights[p + 1] = b * scale, weights[p + 2] = c * scale, weights[p + 3] = e * scale;
      }
      const float best = *std::max_element(weights, weights + live);
      if (best > largest[q]) {
        const float shrink = std::exp(largest[q] - best);
        largest[q] = best, total[q] *= shrink;
        for (int64_t d = 0; d < dim; ++d) sum[d] *= shrink;
      }
      for (int p = 0; p < PIECE; ++p) total[q] += weights[p] = p < live ? std::exp(weights[p] - largest[q]) : 0;
      for (int p = 0; p < live; p += AT_ONCE) {
        const float *v = &value[p * dim], a = weights[p], b = weights[p + 1], c = weights[p + 2], e = weights[p + 3];
#pragma omp simd
        for (int64_t d = 0; d < dim; ++d) sum[d] += a * v[d] + b * v[dim + d] + c * v[2 * dim + d] + e * v[3 * dim + d];
      }
    }
  }
  for (int64_t q = 0; q < count; ++q) {
    lse[q] = length ? largest[q] + std::log(total[q]) : HIDDEN;
    const float share = length ? 1 / total[q] : 0;
    for (int64_t d = 0; d < dim; ++d) out[q * dim + d] *= share;
  }
}
