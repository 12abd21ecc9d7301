// A matrix product for operands that are already in cache, and the copies that put them there.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// The most columns that one pass over `a` computes with six of its rows.
constexpr int panel_of(Isa isa) { return lanes_of(isa) * (isa == Isa::avx512 ? 4 : 2); }

// Memory to fetch: `rows` of `count` floats, `pitch` apart.
struct Region {
  const float* first = nullptr;
  int64_t count = 0, rows = 1, pitch = 0;
};

constexpr int kRegions = 4;

// c (m, n) = clip(a (m, k) b (k, n) + bias + addend), where the addend is c if `accumulate`.
// The columns of b and c are dense within each vector.
struct Product {
  const float *a, *b;
  float* c;
  int64_t m, n, k, a_row, a_column, b_row, c_row;
  bool accumulate = false;
  // Memory that the next product reads, to be fetched while this one computes.
  const float* next = nullptr;
  int64_t next_count = 0;
  const float* bias = nullptr;         // added to each row
  int64_t b_vector = 0, c_vector = 0;  // between the vectors of a row, or 0 if it is dense
  // The sum runs over so many stretches of k, which start so far apart.
  int64_t groups = 1, a_group = 0, b_group = 0;
  const float* addend = nullptr;  // stored as c is
  float low = -__builtin_inff(), high = __builtin_inff();
  bool half = false;    // c and the addend are bfloat16
  bool paired = false;  // an element of a or b is two bfloat16, whose products are both summed
  // Floats from a tile of c to a later one that it fetches, on AVX-512, where that pays.
  int64_t c_ahead = 0;
  Region later[kRegions] = {};  // fetched likewise, if there is no `next`
};

// A copy of `rows` of `width` into float32. The steps lead to the next row, and to a row's next
// vector. A product reads b fastest as (n / lanes, k, lanes), which is called packed.
struct Packing {
  const void* from;
  int64_t rows, width, from_row, from_vector;
  float* to;
  int64_t to_row, to_vector;
  bool half = false;
};

struct ProductLoops {
  void (*multiply)(const Product&);
  // For a whose rows are dense, and b whose columns are, `b_row` apart. Of the optional fields
  // it reads the bias, the addend and the bounds.
  void (*dots)(const Product&);
  // These fill whole vectors, with zeros past a row's end. The second writes the transpose.
  void (*pack)(const Packing&);
  void (*pack_turned)(const Packing&);
};

}  // namespace kancil::simd
