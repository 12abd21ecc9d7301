// Optimizer steps: one pass over a parameter, its gradient and its state.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// Arrays of `count`: the parameter, then its state. Each `to` may be its `from`. The gradient
// used is gradient_scale * gradient + decay * parameter. Beside its step, the parameter loses the
// share `shrink` of itself.
struct UpdateSpan {
  const float* from[3];
  float* to[3];
  const float* gradient;
  int64_t count;
  float gradient_scale, decay, rate, shrink = 0;
};

struct UpdateLoops {
  // Without state there is no momentum.
  void (*sgd)(const UpdateSpan&, float momentum, float dampening, bool nesterov);
  // `rate` includes the first moment's bias correction; `correction` multiplies sqrt(v).
  void (*adam)(const UpdateSpan&, float beta_1, float beta_2, float correction, float epsilon);
  // The state becomes kept * state + added * g^2, and the direction is g / sqrt(state + epsilon).
  void (*root_scaled)(const UpdateSpan&, float kept, float added, float epsilon);
};

}  // namespace kancil::simd
