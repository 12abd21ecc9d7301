// Reordering the channels of a blocked tensor.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// A vector of the input at `offset`. Lane i of the output is its lane from[i], unless that is -1.
struct Pick {
  int64_t offset;
  int32_t from[16];
};

struct ShuffleLoops {
  // Makes one vector at each of `positions`, which are `step` apart. Lanes not picked are zero.
  void (*pick)(const void* in, void* out, int64_t positions, int64_t step, const Pick*,
               int64_t picks, bool half, bool streams);
};

}  // namespace kancil::simd
