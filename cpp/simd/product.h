// A matrix product for operands that are already in cache.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// c (m, n) = a (m, k) b (k, n), added to c if `accumulate`. Rows of b and c are dense.
struct Product {
  const float *a, *b;
  float* c;
  int64_t m, n, k, a_row, a_column, b_row, c_row;
  bool accumulate;
};

struct ProductLoops {
  void (*multiply)(const Product&);
};

}  // namespace kancil::simd
