// One row of a 3x3 depthwise convolution of channels-last tensors: y = clip(sum + bias).
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

struct Row3x3 {
  const void* x[3];       // null for a row of padding
  const float *w, *bias;  // (vector of channels, tap, lane); and null if there is none
  void* y;
  int64_t channels, width;
  int64_t first, count, stride;  // the first of `count` windows starts at column `first`
  float low, high;
  bool half;
};

struct Depthwise3x3Loops {
  void (*convolve)(const Row3x3&);
};

}  // namespace kancil::simd
