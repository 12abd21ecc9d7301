// Normalization: one pass for sums and one to apply them, in each direction.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// Part of a tensor, seen as rows of `width` in which each column belongs to one channel. It has
// `planes` runs of `length` elements, `step` apart; a run's last row may be short. The channels
// repeat every `lanes` columns. Tables of sums and coefficients are rows of `width` too.
struct NormPiece {
  int64_t offset, planes, step, length, width, lanes;
  bool half;
  int64_t next;  // from this piece to the one that its thread will start soon, or 0
};

// The rows of a table of coefficients. The normalized value is (x - mean) * gain + bias.
enum NormRow { kMean, kGain, kBias, kOfGradient, kOfDistance, kLevel, kNormRows };

// y = clip(normalized + residual).
struct NormForward {
  const void *x, *residual;
  void* y;
  float low, high;
  bool streams;  // y is aligned, and too large to stay in cache for its reader
};

// The gradient that reaches the normalization is g = dy + dy2. If it is `gated`, g is 0 where
// `gate`, or without one the normalized value, is not strictly between the bounds.
struct NormBackward {
  const void *x, *dy, *dy2, *gate;
  bool gated;
  float low, high;
};

// Layer normalization of whole rows, whose scale and bias vary along the row.
struct NormRows {
  const float *x, *scale;
  int64_t rows, width;
  float eps;
};

struct NormLoops {
  // Sets sums to (shift, sum of d, sum of d^2), for d = x - shift. The shift is a sample of the
  // channel, so a large mean costs no precision.
  void (*moments)(const NormPiece&, const void* x, float* sums);
  void (*apply)(const NormPiece&, const NormForward&, const float* table);
  // Normalizes `count` values, which start at x's element `at` and the table's `column`.
  void (*normalize)(const NormPiece&, const void* x, int64_t at, int64_t count, const float* table,
                    int64_t column, float* out);
  // Sets sums to those of (g, g * d, d), for d = x - mean, and writes g if it has a place.
  void (*gradient_sums)(const NormPiece&, const NormBackward&, const float* table, void* g,
                        float* sums);
  // dx = of_gradient * g + of_distance * d + level + addend; without the middle two if `frozen`.
  // It ignores dy2 and `gate`.
  void (*gradient)(const NormPiece&, const NormBackward&, const float* table, bool frozen,
                   const void* addend, void* dx);

  void (*rows)(const NormRows&, const float* bias, float* y, float* mean, float* variance);
  // Adds to dscale and dbias.
  void (*rows_gradient)(const NormRows&, const float* dy, const float* mean, const float* variance,
                        float* dx, float* dscale, float* dbias);
};

}  // namespace kancil::simd
