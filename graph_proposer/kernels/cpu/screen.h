// The best column of an output layer, found by reading one byte a weight. An int8 copy gives every score an upper
// bound, and only a column whose bound beats the best score so far is multiplied in full. So the result is exact.
//
// A column is scale * (q + e), with whole q up to 127 and |e| <= 1/2. An input is x = step * whole + rest, with `whole`
// in int16. Their product is therefore at most
//
//     scale * (step * whole.q + slack),    slack = 127 * sum|rest| + sum|x| / 2
//
// An input in int8 would not do: a few large elements set its step, and then `rest` lets most columns through.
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
      : x_(x), rows_(rows), inputs_(inputs), depth_((inputs + 3) / 4), wholes_(rows * depth_), factors_(rows) {
    for (int64_t row = 0; row < rows; ++row) factors_[row] = split(row);
  }

  // Raises best[rows] to the best of this thread's columns. Call it from every thread of a team.
  template <typename Scalar>
  void search(Matrix<Scalar> matrix, const Int8ByInt16Row* panels, const float* scales, Best* best) const {
    float bounds[GROUP];
    multiply(wholes_.data(), rows_, panels, depth_, matrix.columns, [&](int64_t row, int64_t first, const float* sums, int64_t count) {
      const Factors by = factors_[row];
      const float so_far = best[row].score;
      int contenders = 0;  // seldom any, and counting them runs on whole vectors
#pragma omp simd reduction(+ : contenders)
      for (int64_t j = 0; j < count; ++j) {
        bounds[j] = scales[first + j] * (by.step * sums[j] + by.slack);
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
    float step, slack;
  };

  Factors split(int64_t row) {
    const float* x = x_ + row * inputs_;
    float size = 0, rest = 0;
#pragma omp simd reduction(+ : size)
    for (int64_t k = 0; k < inputs_; ++k) size += std::abs(x[k]);
    // Each element must fit int16, and 127 times their sum int32. Rounding adds less to that sum than is left free here.
    const float step = std::max(Matrix<float>{x, 1, inputs_}.scale(0) / 256, size / 16e6f);
    std::vector<uint16_t> whole(4 * depth_);
#pragma omp simd reduction(+ : rest)
    for (int64_t k = 0; k < inputs_; ++k) {
      const float rounded = x[k] / step + ROUND;
      whole[k] = std::bit_cast<uint32_t>(rounded);
      rest += std::abs(x[k] - (rounded - ROUND) * step);
    }
    for (int64_t k = 0; k < depth_; ++k)
      wholes_[row * depth_ + k] = {whole[4 * k] | whole[4 * k + 2] << 16, whole[4 * k + 1] | whole[4 * k + 3] << 16};
    return {step, 127 * rest + 0.52f * size};  // a little over a half, for float32's own rounding
  }

  template <typename Scalar>
  float product(int64_t row, const Scalar* weights) const {
    const float* x = x_ + row * inputs_;
    float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(4 * LANES)
    for (int64_t k = 0; k < inputs_; ++k) sum += x[k] * float(weights[k]);
    return sum;
  }

  const float* x_;
  int64_t rows_, inputs_, depth_;
  std::vector<Int8ByInt16Row::Input> wholes_;  // [rows, depth]
  std::vector<Factors> factors_;
};
