// Forward convolution into channels-last memory, with the bias, a residual sum and a clip.
//
// A word is a float, or in bfloat16 a pair of values whose products are summed in one instruction.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

constexpr int kMostPanelVectors = 4;

// y = clip(sum + bias + addend), for `channels` of each position. Either input may be null.
struct Finish {
  const float* bias;
  const void* addend;
  void* y;
  int64_t channels, step;  // `step` elements lead to the next position
  float low, high;
  bool half;
};

// Position p sums x[p * x_step + tap * tap_step + k * k_step] over taps, and over k < depth. The
// weights are (vector of channels, tap, k, lane). All count words.
struct Panel {
  const float *x, *w;
  int64_t positions, x_step, taps, tap_step, depth, k_step;
  // What later panels will use, to be fetched meanwhile: some memory, and y's distance to theirs.
  const void* next;
  int64_t next_bytes, y_ahead;
};

// A row of a 3x3 depthwise convolution. The weights are (vector of channels, tap, lane) floats.
struct Rows3 {
  const void* x[3];  // null for a row of padding
  const float* w;
  int64_t width, first, count, stride;  // the first of `count` windows starts at column `first`
  int64_t ahead;                        // elements from x[2] to a row to fetch meanwhile
};

struct DirectLoops {
  void (*multiply)(const Panel&, const Finish&);
  // Sets `count` words from columns `first` onwards of a row, or if `half` of two. What lies
  // outside [0, width), or in a null row, is zero. It may spoil a vector past the end.
  void (*pack)(const float* const* rows, int64_t width, int64_t first, int64_t count, bool half,
               float* words);
  void (*depthwise)(const Rows3&, const Finish&);
};

}  // namespace kancil::simd
