// A matrix product for operands that are already in cache.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// The columns that one pass over `a` computes. A `b` of this width is read as a single stream.
constexpr int panel_of(Isa isa) { return lanes_of(isa) * (isa == Isa::avx512 ? 4 : 2); }

// c (m, n) = a (m, k) b (k, n), added to c if `accumulate`. Rows of b and c are dense.
struct Product {
  const float *a, *b;
  float* c;
  int64_t m, n, k, a_row, a_column, b_row, c_row;
  bool accumulate;
  // Memory that the next product reads, to be fetched while this one computes.
  const float* next = nullptr;
  int64_t next_count = 0;
};

struct ProductLoops {
  void (*multiply)(const Product&);
};

}  // namespace kancil::simd
