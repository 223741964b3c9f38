// Attention over a paged context, read where it lies. The cost follows the real length, not the table's width.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "pages.h"

constexpr float HIDDEN = -1e30f;  // as in attention/reader.py
constexpr int STRIP = 2 * LANES;  // columns of a small product that are summed in registers

// The rows of a small matrix.
struct Rows {
  float* first;
  int64_t stride;

  float* operator[](int64_t row) const { return first + row * stride; }
  Rows from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
};

// sums[ROWS, STRIP] += left[ROWS, depth] times right[depth, STRIP]. `ahead` is fetched meanwhile, `step` bytes a step.
template <int ROWS>
void add_strip(Rows sums, Rows left, Rows right, int64_t depth, const char* ahead, int64_t step) {
  Floats low[ROWS], high[ROWS];
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; ++r) low[r] = *(Floats*)sums[r], high[r] = *(Floats*)(sums[r] + LANES);
  for (int64_t k = 0; k < depth; ++k, ahead += step) {
    __builtin_prefetch(ahead, 0, 2);
    if (STRIP > 16) __builtin_prefetch(ahead + step / 2, 0, 2);  // a step may be two lines then
    const Floats a = *(Floats*)right[k], b = *(Floats*)(right[k] + LANES);
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; ++r) low[r] += left[r][k] * a, high[r] += left[r][k] * b;
  }
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; ++r) *(Floats*)sums[r] = low[r], *(Floats*)(sums[r] + LANES) = high[r];
}

// sums[rows, columns] += left[rows, depth] times right[depth, columns]. As many elements as `right` has are fetched
// from `ahead` on, evenly, so that memory and arithmetic overlap.
inline void add_product(Rows sums, Rows left, Rows right, int64_t rows, int64_t depth, int64_t columns, const char* ahead,
                        int64_t element_size) {
  static constexpr std::array STRIPS{add_strip<1>, add_strip<2>, add_strip<3>, add_strip<4>, add_strip<5>, add_strip<6>};
  const int64_t passes = (rows + STRIPS.size() - 1) / STRIPS.size(), step = (STRIP * element_size + passes - 1) / passes;
  for (int64_t pass = 0; pass < passes; ++pass) {
    const int64_t first = rows * pass / passes, height = rows * (pass + 1) / passes - first;
    for (int64_t column = 0; column < columns; column += STRIP, ahead += depth * step)
      STRIPS[height - 1](sums.from(first, column), left.from(first, 0), right.from(0, column), depth, ahead, step);
  }
}

// The first position that each query sees. The `group` queries of one position are adjacent, and positions rise.
struct WindowStarts {
  const int32_t* starts;  // null if every query sees the whole context
  int64_t group;

  int64_t of(int64_t query) const { return starts ? std::max(0, starts[query / group]) : 0; }
};

// Turns one query's scores [SPAN] into weights, which are 0 outside `begin` to `end`, and adds them to `total`.
// Returns the factor by which its earlier sums must shrink, since the piece may raise the `largest` score.
inline float weigh(Floats* scores, int32_t begin, int32_t end, float& largest, Floats& total) {
  Ints lanes, is_seen[SPAN / LANES];
  for (int p = 0; p < LANES; ++p) lanes[p] = p;
  Floats most = Floats{} + largest;
#pragma GCC unroll 8
  for (int v = 0; v < SPAN / LANES; ++v, lanes += LANES) {
    is_seen[v] = (lanes >= begin) & (lanes < end);
    most = is_seen[v] & (scores[v] > most) ? scores[v] : most;
  }
  float best = largest;
  for (int p = 0; p < LANES; ++p) best = std::max(best, most[p]);
  const float shrink = best > largest ? std::exp(largest - best) : 1;
  largest = best;
  total *= shrink;
#pragma GCC unroll 8
  for (int v = 0; v < SPAN / LANES; ++v) total += scores[v] = is_seen[v] ? exp_of_negative(scores[v] - best) : 0;
  return shrink;
}

// Attends to the positions from `begin` to `end`, a piece at a time, so that its copy stays in the L1 cache.
// queries and out are [count, dim], lse is [count].
template <typename Scalar>
void attend(const float* queries, int64_t count, const Pages<Scalar>& keys, const Pages<Scalar>& values, int64_t begin,
            int64_t end, WindowStarts first, float scale, float* out, float* lse) {
  const int64_t dim = keys.elements.size, width = (dim + STRIP - 1) / STRIP * STRIP;
  std::vector<float> scratch((SPAN + 2 * count) * width + (SPAN + LANES + 1) * count + LANES);
  float* piece = scratch.data() + -reinterpret_cast<uintptr_t>(scratch.data()) / sizeof(float) % LANES;  // aligned
  const Rows query{piece + SPAN * width, width}, sums{query[count], width}, weights{sums[count], SPAN};
  const Rows totals{weights[count], LANES};
  float* largest = totals[count];
  std::fill_n(largest, count, HIDDEN);
  for (int64_t q = 0; q < count; ++q)
    for (int64_t d = 0; d < dim; ++d) query[q][d] = scale * queries[q * dim + d];

  for (int64_t start = begin / SPAN * SPAN; begin < end && start < end; start += SPAN) {
    const int from = std::max<int64_t>(begin - start, 0), to = std::min<int64_t>(end - start, SPAN);
    keys.load_as_columns(start, from, to, piece);
    std::fill_n(weights[0], count * SPAN, 0);
    add_product(weights, query, {piece, SPAN}, count, dim, SPAN, keys.ahead_of(start, end), sizeof(Scalar));
    for (int64_t q = 0; q < count; ++q) {
      const int32_t seen_from = std::max<int64_t>(from, first.of(q) - start);
      const float shrink = weigh((Floats*)weights[q], seen_from, to, largest[q], *(Floats*)totals[q]);
      for (int64_t d = 0; shrink != 1 && d < width; d += LANES) *(Floats*)(sums[q] + d) *= shrink;
    }
    // The other positions may hold NaN, so a weight of 0 would not do for them.
    values.load_as_rows(start, from, to, piece, width);
    add_product(sums, weights.from(0, from), {piece + from * width, width}, count, to - from, width,
                values.ahead_of(start, end), sizeof(Scalar));
  }
  for (int64_t q = 0; q < count; ++q) {
    const float total = std::reduce(totals[q], totals[q + 1]), share = total == 0 ? 0 : 1 / total;
    lse[q] = total == 0 ? HIDDEN : largest[q] + std::log(total);
    for (int64_t d = 0; d < dim; ++d) out[q * dim + d] = share * sums[q][d];
  }
}

// Folds the attention over one more part of a context into `out` [dim] and `lse`.
inline void merge(float* out, float& lse, const float* other, float other_lse, int64_t dim) {
  const float largest = std::max(lse, other_lse), mine = std::exp(lse - largest), theirs = std::exp(other_lse - largest);
  for (int64_t d = 0; d < dim; ++d) out[d] = (mine * out[d] + theirs * other[d]) / (mine + theirs);
  lse = largest + std::log(mine + theirs);
}
