// Softmax over the middle axis of (outer, classes, inner).
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// `count` adjacent distributions, whose classes lie `step` apart.
struct Distributions {
  int64_t classes, step, count;
};

// A cross-entropy's terms on every class: q = weight * (given / sum(given) * (1 - smoothing) +
// smoothing / classes), times `counted`. `given` and `weights` may be null.
struct Targets {
  const float *given, *weights;
  float smoothing, share;
  // A value per distribution. `elsewhere` is the part of sum(q) that the caller deals with.
  const float *counted, *elsewhere, *peak, *log_sum;
};

struct SoftmaxLoops {
  // log(y) = (x - peak) - log_sum. Those two get a value per distribution.
  void (*forward)(const Distributions&, const float* x, float* y, float* peak, float* log_sum);
  void (*backward)(const Distributions&, const float* dy, const float* y, float* dx);
  // Turns softmax(x) into the gradient share * (sum(q) * softmax(x) - q), and gives each loss.
  void (*cross_entropy)(const Distributions&, const Targets&, const float* x, float* y,
                        float* loss);
};

}  // namespace kancil::simd
