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

// y = clip((x - mean) * gain + bias + residual), from coefficients (mean, gain, bias).
// `mask` gets a word per vector, with a bit set wherever the gradient passes the clip.
struct NormForward {
  const void *x, *residual;
  void* y;
  uint16_t* mask;
  float low, high;
  float gate_low, gate_high;  // a mask's bit is set strictly between these
  bool streams;               // y is aligned, and too large to stay in cache for its reader
};

// The gradient that reaches the normalization is g = mask * (dy + dy2).
struct NormBackward {
  const void *x, *dy, *dy2;
  const uint16_t* mask;
  void *g, *dx;
  const void* addend = nullptr;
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
  void (*apply)(const NormPiece&, const NormForward&, const float* coefficients);
  // Sets sums to those of (g, g * d, d), for d = x - mean, and writes g if it has a place.
  void (*gradient_sums)(const NormPiece&, const NormBackward&, const float* mean, float* sums);
  // dx = a * g + b * (x - mean) + c, from coefficients (mean, a, b, c); a * g if x is null.
  // It adds the addend, if there is one, and ignores dy2.
  void (*gradient)(const NormPiece&, const NormBackward&, const float* coefficients);

  void (*rows)(const NormRows&, const float* bias, float* y, float* mean, float* variance);
  // Adds to dscale and dbias.
  void (*rows_gradient)(const NormRows&, const float* dy, const float* mean, const float* variance,
                        float* dx, float* dscale, float* dbias);
};

}  // namespace kancil::simd
