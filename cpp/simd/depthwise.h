// Depthwise convolution of one vector of channels, read in place. Padding is skipped, not stored.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// Taps that read neighbouring columns, so that one load serves them all. Tap k of a row's position
// i reads column i * stride + k, which is padding unless it is in [first, end).
struct Line {
  int64_t source, weight;  // of column 0, from the row's source; and of tap 0
  int32_t taps, first, end;
};

// Positions of the target that lie evenly along its last axis.
struct StencilRow {
  int64_t source, target;
  int32_t count, line, lines;
};

// Lines have this many taps, or one fewer.
constexpr int kLineTaps[] = {7, 5, 3, 2};

// The steps are in elements, and lead to the next column, position and tap.
struct Stencil {
  const Line* lines;
  int64_t source_step, target_step, weight_step;
  int taps, stride;  // one of kLineTaps; 1 or 2
  bool half;
};

// Some rows of one map, in `lanes` channels.
struct StencilPart {
  const StencilRow *row, *end;
  const void* source;
  int lanes;
};

// target = clip(sum + bias + addend). The bias is a whole vector. Any pointer may be null. With a
// gate, the target is instead the sum where that is NaN or strictly between the bounds, and else 0.
struct StencilFinish {
  const float* bias;
  const void* addend;
  float low, high;
  const void* gate = nullptr;
};

struct DepthwiseLoops {
  void (*convolve)(const Stencil&, const StencilPart&, const float* weights, const StencilFinish&,
                   void* target);
  // Adds to each tap's weights its sum of products with the target.
  void (*correlate)(const Stencil&, const StencilPart&, float* weights, const void* target);
};

}  // namespace kancil::simd
