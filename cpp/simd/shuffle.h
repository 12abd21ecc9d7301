// Reordering the channels of a blocked tensor.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

// The vector of the input at `offset`, of which the lanes marked -1 are taken.
struct Pick {
  int64_t offset;
  int32_t taken[16];
};

// Picks that take different lanes. Lane i of the output is their lane from[i], or zero for -1.
struct Shuffle {
  const Pick* picks;
  int64_t count;
  const int32_t* from;
  int64_t ahead;  // the offset of input to fetch for a later call
  bool half, streams;
};

struct ShuffleLoops {
  // Makes one vector at each of `positions`, which are `step` apart. If it `streams`, the caller
  // fences: that takes as long as some hundreds of positions.
  void (*pick)(const void* in, void* out, int64_t positions, int64_t step, const Shuffle&);
};

}  // namespace kancil::simd
