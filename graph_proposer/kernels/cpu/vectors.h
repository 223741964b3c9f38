// Vectors as wide as this CPU's registers, in the compiler's own notation, so that one source serves every CPU.
#pragma once

#include <cstdint>

#if defined(__AVX512BW__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

constexpr float ROUND = 0x1.8p23f;  // adding it rounds to an integer, which then stands in the lowest bits

// Lane j is the sum of the j-th run of COUNT numbers. Adding neighbours keeps all lanes busy until the end.
template <int COUNT>
inline Floats sums_of_runs(const float* numbers) {
  if constexpr (COUNT == 1) {
    return *(const Floats*)numbers;
  } else {
    alignas(64) float pairs[LANES * COUNT / 2];
#pragma omp simd simdlen(LANES)
    for (int i = 0; i < LANES * COUNT / 2; ++i) pairs[i] = numbers[2 * i] + numbers[2 * i + 1];
    return sums_of_runs<COUNT / 2>(pairs);
  }
}

// For x <= 0, as 2^n * e^r with a small r. The C library's takes whole vectors only under -ffast-math, which loses NaN.
inline Floats exp_of_negative(Floats x) {
  const Floats rounded = x * 1.44269504f + ROUND, n = rounded - ROUND;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first of which multiplies exactly
  const Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return x < -87 ? 0 : series * (Floats)(((Words)rounded + 127) << 23);
}
