// Pooling and resampling: each output position combines a few input positions, on all channels.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

struct Tap {
  int32_t position;
  float weight;
};

// Output i reads the input positions taps[starts[i]..starts[i + 1]) along one axis.
struct Taps {
  const Tap* taps;
  const int64_t* starts;
};

// A sum over more rows of the input than this is stored, and so rounded, along the way.
constexpr int kMostRows = 4;

// Rows [first, end) of one slice of the output, whose positions have `lanes` elements each.
struct Windowing {
  const void* in;
  void* out;
  const Tap *slices, *slices_end;
  Taps rows, columns;
  int64_t first, end, width, in_height, in_width, lanes;
  bool half, streams;
};

struct WindowLoops {
  void (*weighted_sum)(const Windowing&);
  // `winners`, laid out like `out`, gets the input position of the first maximum, or of a NaN.
  void (*maximum)(const Windowing&, int32_t* winners);
  // Sums the inputs whose winner is the output position. The slice starts at position `first`.
  void (*route)(const Windowing&, const int32_t* winners, int32_t first);
};

}  // namespace kancil::simd
