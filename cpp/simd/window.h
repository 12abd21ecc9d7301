// Pooling and resampling: each output position combines a few input positions, on all channels.
#pragma once

#include "simd/simd.h"

namespace kancil::simd {

struct Tap {
  int32_t position;
  float weight;
};

constexpr int kMostPlanes = 4;

// One row of output positions, each of `lanes` elements, in a few planes that lie `in_plane` and
// `out_plane` apart. Position p reads the input positions row.position + column.position, for each
// of `rows` and each of columns[starts[p]..starts[p+1]).
struct WindowRow {
  const void* in;
  void* out;
  const Tap *rows, *columns;
  const int64_t* starts;
  int64_t row_count, width, lanes, planes, in_plane, out_plane;
  bool half;
};

struct WindowLoops {
  void (*weighted_sum)(const WindowRow&);
  // `winners`, laid out like `out`, gets the input position of the first maximum, or of a NaN.
  void (*maximum)(const WindowRow&, int32_t* winners);
  // Sums the inputs whose winner is the output position. The row starts at position `first`.
  void (*route)(const WindowRow&, const int32_t* winners, int32_t first);
};

}  // namespace kancil::simd
