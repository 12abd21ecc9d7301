// Softmax over the middle axis of (outer, classes, inner).
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// `count` adjacent distributions, whose classes lie `step` apart.
struct Distributions {
  int64_t classes, step, count;
};

struct SoftmaxLoops {
  // log(y) = (x - peak) - log_sum. Those two get a value per distribution.
  void (*forward)(const Distributions&, const float* x, float* y, float* peak, float* log_sum);
  void (*backward)(const Distributions&, const float* dy, const float* y, float* dx);
};

}  // namespace kancil::simd
