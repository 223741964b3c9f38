// The best column of an output layer, found by reading one byte a weight. An int8 copy gives every score an upper
// bound, and only a column whose bound beats the best score so far is multiplied in full. So the result is exact.
//
// A column is scale * (q + e), with whole q up to 127 and |e| <= 1/2. An input is x = coarse * high + fine * low + rest,
// with int8 rows high and low. Their product is therefore at most
//
//     scale * (coarse * high.q + fine * low.q + slack),    slack = 127 * sum|rest| + sum|x| / 2
//
// One int8 row would not do: a few large inputs set its step, and then `rest` lets most columns through.
#pragma once

#include <cmath>
#include <vector>

#include "pack.h"

struct Best {
  float score = -INFINITY;
  int64_t column = 0;
};

class Screen {
 public:
  Screen(const float* x, int64_t rows, int64_t inputs)
      : x_(x), rows_(rows), inputs_(inputs), depth_((inputs + 3) / 4), digits_(2 * rows * depth_), factors_(rows) {
    for (int64_t row = 0; row < rows; ++row) factors_[row] = split(row);
  }

  // Raises best[rows] to the best of this thread's columns. Call it from every thread of a team.
  template <typename Scalar>
  void search(Matrix<Scalar> matrix, const Int8Row* panels, const float* scales, Best* best) const {
    static_assert(BLOCK_ROWS % 2 == 0, "a stretch of `high` must come right before that of its `low`");
    float highs[GROUP], bounds[GROUP];
    multiply(digits_.data(), 2 * rows_, panels, depth_, matrix.columns, [&](int64_t digit, int64_t first, const float* sums, int64_t count) {
      if (digit % 2 == 0) return (void)std::copy_n(sums, count, highs);
      const int64_t row = digit / 2;
      const Factors by = factors_[row];
      const float so_far = best[row].score;
      int contenders = 0;  // seldom any, and counting them runs on whole vectors
#pragma omp simd reduction(+ : contenders)
      for (int64_t j = 0; j < count; ++j) {
        bounds[j] = scales[first + j] * (by.coarse * highs[j] + by.fine * sums[j] + by.slack);
        contenders += bounds[j] > so_far;
      }
      for (int64_t j = 0; contenders && j < count; ++j)
        if (bounds[j] > best[row].score)
          if (const float score = product(row, matrix.values + (first + j) * inputs_); score > best[row].score)
            best[row] = {score, first + j};
    });
  }

 private:
  struct Factors {
    float coarse, fine, slack;
  };

  Factors split(int64_t row) {
    const float* x = x_ + row * inputs_;
    auto *high = reinterpret_cast<uint8_t*>(&digits_[2 * row * depth_]), *low = high + 4 * depth_;
    const float coarse = Matrix<float>{x, 1, inputs_}.scale(0), fine = coarse / 254;
    float size = 0, rest = 0;
#pragma omp simd reduction(+ : size, rest)
    for (int64_t k = 0; k < inputs_; ++k) {
      const float first = x[k] / coarse + ROUND, left = x[k] - (first - ROUND) * coarse, second = left / fine + ROUND;
      high[k] = std::bit_cast<uint32_t>(first), low[k] = std::bit_cast<uint32_t>(second);
      size += std::abs(x[k]), rest += std::abs(left - (second - ROUND) * fine);
    }
    return {coarse, fine, 127 * rest + 0.52f * size};  // a little over a half, for float32's own rounding
  }

  template <typename Scalar>
  float product(int64_t row, const Scalar* weights) const {
    const float* x = x_ + row * inputs_;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t k = 0; k < inputs_; ++k) sum += x[k] * float(weights[k]);
    return sum;
  }

  const float* x_;
  int64_t rows_, inputs_, depth_;
  std::vector<int32_t> digits_;  // [rows, high and low, depth], four inputs a word
  std::vector<Factors> factors_;
};
