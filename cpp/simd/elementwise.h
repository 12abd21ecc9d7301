// Functions of one and two elements, and sums.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// out = f(x), or with `dy`, out = dy * f'. Then `x` is f's output for the functions whose slope
// follows from it, and its input for the others. `a` and `b` are f's constants.
struct UnarySpan {
  const void *x, *dy;
  void* out;
  int64_t count;
  float a, b;
  bool half, streams;
  // With it and `dy`, `x` is always the input, and f(x) goes here, for little more than the cost of
  // the gradient. Either result may overwrite either argument.
  void* value = nullptr;
  // As many floats from each of these are fetched meanwhile, if the first is given.
  const void* ahead[3] = {};
};

// out[row][i] = f(left, right), for dense rows of `count`. An operand moves by `row_step` from row
// to row, and has either a value per element or one for the row. Each has its own element type.
struct Operand {
  const void* data;
  int64_t row_step;
  bool per_element, half;
};
struct BinaryRows {
  Operand left, right;
  void* out;
  int64_t rows, count;
  bool half;
};

enum class Term { identity, abs, square };

// out[i] = scale * the sum over rows of term(x[row * step + i]).
struct SumRows {
  const void* x;
  float* out;
  int64_t rows, step, count;
  float scale;
  bool half;
  Term term = Term::identity;
};

struct ElementwiseLoops {
  using Unary = void (*)(const UnarySpan&);
  using Binary = void (*)(const BinaryRows&);
  // Null for an unknown name.
  Unary (*unary)(const char* name);
  Binary (*binary)(const char* name);
  void (*sum)(const SumRows&);
};

}  // namespace kancil::simd
